"""The checks of `torsion doctor` that this host makes itself, without the server."""

import os
import pwd
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress

from torsion.commands.pbs.momctl import ask_local_mom
from torsion.commands.torsion.service import process_control
from torsion.commands.torsion.service.server_probe import own_name
from torsion.daemon import host_report, logind
from torsion.daemon.cluster_membership import Membership
from torsion.daemon.own_user import own_account
from torsion.model.settings import NO_CRIU
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import one_line
from torsion.protocol.addresses import SERVER_NAME, parse_address
from torsion.protocol.api_types import Finding
from torsion.state_directory import StateDirectory, host_name

_CONNECT_TIMEOUT_S = 3.0
_LOG_TAIL_BYTES = 8192
_MAX_LOG_MESSAGE_LENGTH = 300
_MAX_SYSTEM_UID = 999
_REMOVE_IPC_CAUSE = (
    "systemd-logind has RemoveIPC=yes, so it deletes a running job's files in /dev/shm, and its"
    " semaphores, when the job's owner logs out there"
)
_REMOVE_IPC_REMEDY = "set RemoveIPC=no in /etc/systemd/logind.conf, and restart systemd-logind"


def problem(cause: str, remedy: str, *, subject: str | None = None) -> Finding:
    """A serious finding. Its subject is this host unless another is given."""
    return Finding(True, subject or host_name(), cause, remedy)


def note(cause: str, remedy: str, *, subject: str | None = None) -> Finding:
    """A finding that is only worth knowing. Its subject is this host unless another is given."""
    return Finding(False, subject or host_name(), cause, remedy)


def is_privileged(state_dir: StateDirectory) -> bool:
    """Whether this user is root or owns the state directory, and so may read the daemons' files."""
    return os.geteuid() in (0, os.stat(state_dir.path).st_uid)


def disk_findings(host: str, shortage: str) -> Iterator[Finding]:
    """`shortage` says how the host is short of disk space, and is empty if it is not."""
    if shortage:
        yield problem(shortage, "make room there", subject=host)


def checkup_findings(host: str, lines: list[str]) -> Iterator[Finding]:
    """Judges the report that another host's pbs_mom has made of its host.

    The first line is the shortage of disk space. The others are the host's users, as NAME:UID, and
    perhaps `host_report.REMOVES_IPC`.
    """
    if lines:
        yield from disk_findings(host, lines[0])
    for line in lines[1:]:
        if line != host_report.REMOVES_IPC:
            yield from _user_findings(host, line)
    if host_report.REMOVES_IPC in lines:
        yield note(_REMOVE_IPC_CAUSE, _REMOVE_IPC_REMEDY, subject=host)


def logind_findings(state_dir: StateDirectory) -> Iterator[Finding]:
    """Notes it if this host runs jobs, and systemd-logind would delete their shared memory."""
    if not logind.removes_ipc():
        return
    if "node" in state_dir.roles():
        name = own_name(state_dir) if is_privileged(state_dir) else host_name()
        yield note(_REMOVE_IPC_CAUSE, _REMOVE_IPC_REMEDY, subject=name)
    elif not state_dir.roles() and not _is_spared_by_logind():
        remedy = f"run `torsion up --at-boot`, or have root {_REMOVE_IPC_REMEDY}"
        yield note(_REMOVE_IPC_CAUSE, remedy)


def stopped_daemons(state_dir: StateDirectory) -> Iterator[Finding]:
    """Yields a finding for each daemon that is not running. Its cause starts with the name."""
    for daemon in process_control.daemons_of(state_dir):
        if daemon.pid():
            continue
        cause = f"{daemon.name} is not running"
        if os.path.exists(state_dir.stopped_file):
            cause += ", because it was told to stop"
        elif log_ending := _describe_log_ending(daemon.log_directory):
            cause += f"; {log_ending}"
        yield problem(cause, "start it with `torsion up`; running jobs go on")


def findings_without_server(state_dir: StateDirectory) -> Iterator[Finding]:
    """Finds out why this host cannot reach the server, and what the server would say of it."""
    if state_dir.front_daemon() == "pbs_mom":
        yield from _membership_findings(state_dir)
    if process_control.mom_of(state_dir).pid():
        yield from _mom_findings(state_dir)


def _is_spared_by_logind() -> bool:
    """logind spares the system's own users, and users who linger."""
    lingers = os.path.exists(f"/var/lib/systemd/linger/{own_account().user}")
    return lingers or os.geteuid() <= _MAX_SYSTEM_UID


def _user_findings(host: str, entry: str) -> Iterator[Finding]:
    """Compares one of another host's users, given as NAME:UID, with this host's users."""
    name, _, uid = entry.rpartition(":")
    cause = ""
    try:
        local_uid = pwd.getpwnam(name).pw_uid
    except KeyError:
        with suppress(KeyError):
            local_name = pwd.getpwuid(int(uid)).pw_name
            if local_name != name:
                cause = f"uid {uid} is {name} there, and {local_name} on {host_name()}"
    else:
        if local_uid != int(uid):
            cause = f"{name} has uid {uid} there, and {local_uid} on {host_name()}"
    if cause:
        yield problem(cause, f"give {name} the same name and uid on every host", subject=host)


def _mom_findings(state_dir: StateDirectory) -> Iterator[Finding]:
    try:
        health_problem, containment, criu_problem = ask_local_mom(state_dir, "state")
    except (OSError, PbsError):
        remedy = "restart it with `torsion down` and `torsion up`; running jobs go on"
        yield problem("its pbs_mom does not answer", remedy)
        return
    if health_problem:
        yield problem(f"it has withdrawn itself: {health_problem}", "fix that")
    if "node" not in state_dir.roles():
        return
    if not containment.startswith("cgroup"):
        cause = (
            f"it holds jobs to their limits only by {containment};"
            " so memory protection is best effort"
        )
        yield note(cause, "run pbs_mom as root, in a cgroup of its own")
    if criu_problem not in ("", NO_CRIU):
        cause = f"CRIU cannot checkpoint every job: {criu_problem}"
        yield note(cause, "fix that, and restart its pbs_mom")


def _membership_findings(state_dir: StateDirectory) -> Iterator[Finding]:
    """Checks this host's certificate, and then its way to the server."""
    from cryptography import x509

    name = own_name(state_dir)
    rejoin = f"`torsion join` again, with a token from `torsion token --rejoin {name}`"
    try:
        membership = Membership.load(state_dir)
        context = membership.context(state_dir)
        with open(state_dir.host_identity, "rb") as file:
            expires_at = x509.load_pem_x509_certificate(file.read()).not_valid_after_utc
    except (OSError, ValueError, PbsError) as error:
        yield problem(one_line(error.text if isinstance(error, PbsError) else str(error)), rejoin)
        return
    if expires_at.timestamp() < time.time():
        cause = f"its certificate expired at {expires_at:%Y-%m-%d %H:%M:%S} UTC"
        yield problem(cause, f"if its clock is right, {rejoin}")
    yield from _connection_findings(membership.addresses, context, rejoin)


def _connection_findings(
    addresses: list[str], context: ssl.SSLContext, rejoin_advice: str
) -> Iterator[Finding]:
    """Checks the CA of the first server that accepts a connection, or says why none accepts one."""
    failures = []
    for address in addresses:
        try:
            with socket.create_connection(parse_address(address), _CONNECT_TIMEOUT_S) as connection:
                has_other_authority = _has_other_authority(connection, context)
        except OSError as error:
            failures.append(_connection_failure(address, error))
            continue
        if has_other_authority:
            cause = f"the server at {address} does not have the authority that this host trusts"
            yield problem(cause, f"if that was replaced, {rejoin_advice}")
        return
    yield from failures


def _connection_failure(address: str, error: OSError) -> Finding:
    if isinstance(error, ConnectionRefusedError):
        remedy = "run `torsion doctor` on the server, which seems to be down"
    else:
        remedy = "check the route, the name and the firewalls between here and the server"
    return problem(f"it cannot connect to {address}: {error.strerror or error}", remedy)


def _has_other_authority(connection: socket.socket, context: ssl.SSLContext) -> bool:
    try:
        context.wrap_socket(connection, server_hostname=SERVER_NAME).close()
    except OSError as error:
        return isinstance(error, ssl.SSLCertVerificationError)
    return False


def _describe_log_ending(log_directory: str) -> str:
    """Quotes the last line of a daemon's log. It is empty if there is none."""
    with suppress(OSError, ValueError, IndexError):
        # The last file by name may be from a time when the clock was wrong.
        newest = max(os.scandir(log_directory), key=lambda entry: entry.stat().st_mtime)
        with open(newest, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_TAIL_BYTES))
            last_line = file.read().splitlines()[-1]
        # As in TORQUE, a line has six fields. The first is the time, and the last is the message.
        fields = one_line(last_line).split(";", 5)
        return f"its log ends at {fields[0]} with: {fields[-1][:_MAX_LOG_MESSAGE_LENGTH]}"
    return ""
