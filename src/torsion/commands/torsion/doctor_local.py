"""What `torsion doctor` can tell from this host alone."""

import os
import pwd
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress

from torsion.commands.pbs.momctl import ask_own_mom
from torsion.commands.torsion.service import process_control
from torsion.commands.torsion.service.server_probe import own_name
from torsion.daemon import host_report, logind, pid_lock
from torsion.daemon.cluster_membership import Membership
from torsion.daemon.own_user import own_account
from torsion.model.settings import NO_CRIU
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import one_line
from torsion.protocol.addresses import SERVER_NAME, parse_address
from torsion.protocol.api_types import Finding
from torsion.state_directory import StateDirectory, host_name

_CONNECT_WITHIN_S = 3.0
_LOG_TAIL_BYTES = 8192
_LAST_SYSTEM_UID = 999


def may_look(home: StateDirectory) -> bool:
    return os.geteuid() in (0, os.stat(home.path).st_uid)


def cramped(host: str, causes: list[str]) -> Iterator[Finding]:
    return (Finding(True, host, cause, "make room there") for cause in causes if cause)


def of_checkup(host: str, lines: list[str]) -> Iterator[Finding]:
    """From what another host says of itself."""
    yield from cramped(host, lines[:1])
    yield from differing_users(
        host, [line for line in lines[1:] if line != host_report.REMOVES_IPC]
    )
    if host_report.REMOVES_IPC in lines:
        yield _loses_shared_memory(host)


def of_logind(home: StateDirectory) -> Iterator[Finding]:
    """For this host, if it runs jobs."""
    if not logind.removes_ipc():
        return
    if "node" in home.roles():
        yield _loses_shared_memory(own_name(home) if may_look(home) else host_name())
    elif not home.roles() and _is_subject_to_logind():
        yield _loses_shared_memory(host_name(), "run `torsion up --at-boot`, or have root ")


def _is_subject_to_logind() -> bool:
    """logind spares the system's own users, and those who linger."""
    lingers = os.path.exists(f"/var/lib/systemd/linger/{own_account().user}")
    return os.geteuid() > _LAST_SYSTEM_UID and not lingers


def _loses_shared_memory(host: str, first_remedy: str = "") -> Finding:
    cause = (
        "systemd-logind has RemoveIPC=yes, so it deletes a running job's files in /dev/shm, and its"
        " semaphores, when the job's owner logs out there"
    )
    remedy = "set RemoveIPC=no in /etc/systemd/logind.conf, and restart systemd-logind"
    return Finding(False, host, cause, first_remedy + remedy)


def stopped_daemons(home: StateDirectory) -> Iterator[Finding]:
    for daemon in process_control.held_in(home):
        if not pid_lock.holder(daemon.lock):
            cause = f"{daemon.name} is not running{_last_words(home, daemon.logs)}"
            yield Finding(
                True, host_name(), cause, "start it with `torsion up`; running jobs go on"
            )


def without_the_server(home: StateDirectory) -> Iterator[Finding]:
    """What the server would have said of this host, and what stands between the two."""
    if home.front_daemon() == "pbs_mom":
        yield from _of_membership(home)
    if not pid_lock.holder(home.mom_lock):
        return
    try:
        trouble, containment, no_criu = ask_own_mom(home, "state")
    except (OSError, PbsError):
        remedy = "restart it with `torsion down` and `torsion up`; running jobs go on"
        yield Finding(True, host_name(), "its pbs_mom does not answer", remedy)
        return
    if trouble:
        yield Finding(True, host_name(), f"it has withdrawn itself: {trouble}", "mend that")
    if "node" in home.roles() and not containment.startswith("cgroup"):
        cause = f"it holds jobs to their limits only by {containment}"
        cause += "; so memory protection is best effort"
        yield Finding(False, host_name(), cause, "run pbs_mom as root, in a cgroup of its own")
    if "node" in home.roles() and no_criu not in ("", NO_CRIU):
        cause = f"CRIU cannot checkpoint every job: {no_criu}"
        yield Finding(False, host_name(), cause, "mend that, and restart its pbs_mom")


def differing_users(host: str, entries: list[str]) -> Iterator[Finding]:
    """Between that host's own accounts and those that this one knows."""
    for name, _, uid in (entry.rpartition(":") for entry in entries):
        cause = ""
        with suppress(KeyError):
            if (other := pwd.getpwuid(int(uid)).pw_name) != name:
                cause = f"uid {uid} is {name} there, and {other} on {host_name()}"
        with suppress(KeyError):
            own = pwd.getpwnam(name).pw_uid
            cause = f"{name} has uid {uid} there, and {own} on {host_name()}" * (own != int(uid))
        if cause:
            yield Finding(True, host, cause, f"give {name} the same name and uid on every host")


def _of_membership(home: StateDirectory) -> Iterator[Finding]:
    from cryptography import x509

    rejoin = f"`torsion join` again, with a token from `torsion token --rejoin {own_name(home)}`"
    try:
        membership = Membership.load(home)
        context = membership.context(home)
        with open(home.host_identity, "rb") as file:
            expires_at = x509.load_pem_x509_certificate(file.read()).not_valid_after_utc
    except (OSError, ValueError, PbsError) as error:
        yield Finding(True, host_name(), one_line(getattr(error, "text", str(error))), rejoin)
        return
    if expires_at.timestamp() < time.time():
        cause = f"its certificate expired at {expires_at:%Y-%m-%d %H:%M:%S} UTC"
        yield Finding(True, host_name(), cause, f"if its clock is right, {rejoin}")
    failures = []
    for address in membership.addresses:
        try:
            with socket.create_connection(parse_address(address), _CONNECT_WITHIN_S) as connection:
                has_another_authority = _has_another_authority(connection, context)
            if has_another_authority:
                cause = f"the server at {address} does not have the authority that this host trusts"
                remedy = f"if that was replaced, {rejoin}"
                yield Finding(True, host_name(), cause, remedy)
            return
        except OSError as error:
            failures.append((address, error))
    for address, failure in failures:
        refused = isinstance(failure, ConnectionRefusedError)
        remedy = "run `torsion doctor` on the server, which seems to be down"
        if not refused:
            remedy = "check the route, the name and the firewalls between here and the server"
        cause = f"it cannot connect to {address}: {failure.strerror or failure}"
        yield Finding(True, host_name(), cause, remedy)


def _has_another_authority(connection: socket.socket, context: ssl.SSLContext) -> bool:

    try:
        context.wrap_socket(connection, server_hostname=SERVER_NAME).close()
    except OSError as error:
        return isinstance(error, ssl.SSLCertVerificationError)
    return False


def _last_words(home: StateDirectory, folder: str) -> str:
    if os.path.exists(home.stopped_file):
        return ", because it was told to stop"
    with suppress(OSError, ValueError, IndexError):
        # Not the last by name, which may be from a time when the clock was wrong.
        newest = max(os.scandir(folder), key=lambda entry: entry.stat().st_mtime)
        with open(newest, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_TAIL_BYTES))
            last = file.read().splitlines()[-1]
        fields = one_line(last).split(";", 5)
        return f"; its log ends at {fields[0]} with: {fields[-1][:300]}"
    return ""
