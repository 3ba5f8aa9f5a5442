"""A courier: a process of a job's owner, on a host that the job's files come from or go to."""

import os
import re
import signal
import stat
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from torsion.pbs import output_paths
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import describe_error
from torsion.pbs.spool import PARTIAL_SUFFIX
from torsion.protocol.streams.brokered_connection import BrokeredConnection
from torsion.shepherd.files import output_delivery, transfer_protocol
from torsion.shepherd.files.inode_cache import remove_file
from torsion.state_directory import StateDirectory
from torsion.system import switch_user

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import AcceptAttachDict

MOVE, PROBE, READ = "move", "probe", "read"
_PIECE_BYTES = 1 << 18
_SUFFIX = re.compile(rb"(\.[a-z0-9]+)?")
# Output that comes later than this after its run's end may find that a newer file has its name.
_LATE_AFTER_S = 1.0


class Naming(NamedTuple):
    """How a run wants its output named. The path itself comes from the server."""

    suffix: bytes = b""
    drops_partial: bool = False
    age_s: float = 0.0  # Since the run ended.
    ran_s: float | None = None  # Since it began.
    job_number: int = 0


def main(socket_path: str, user: str, uid: str, limit_s: str) -> None:
    # The alarm is not caught, so it ends even a call that a file system has hung.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    progress = partial(signal.alarm, int(limit_s))
    progress()
    ticket = bytes.fromhex(os.environ["TORSION_TICKET"])
    request: AcceptAttachDict = {"type": "pickup", "ticket": ticket}
    try:
        if int(uid) != os.geteuid():
            account, gid = switch_user.look_up(user, int(uid))
            if os.environ.get("TORSION_READS"):  # An expired account's output is still delivered.
                switch_user.require_open(account)
            switch_user.become(account, gid)
    except (switch_user.UserNotValid, OSError) as error:
        request["failure"] = str(error)
    with suppress(OSError, PbsError):
        line = BrokeredConnection(socket_path, request, int(limit_s))
        errand = line.await_connection()
        os.umask(errand["umask"])
        while True:
            verb, key, *fields = line.receive()
            path = errand["paths"][key]
            if verb == PROBE:
                marker = os.path.join(os.path.dirname(path), os.path.basename(fields[0]))
                line.send(os.path.exists(marker))
            elif verb == READ:
                progress()
                line.send(_read(path, os.path.dirname(socket_path), user, fields[0]))
            elif key.startswith(output_paths.STAGE_IN):
                transfer_protocol.send(line, transfer_protocol.matching(path), progress)
            elif key.startswith(output_paths.STAGE_OUT):
                line.send(transfer_protocol.receive(line, path, progress, nests=True))
            else:
                # What a broken copy left is not an earlier run's output.
                start_count = 1 if fields[0] else errand["start_count"]
                line.send(_receive(line, path, Naming(*fields[1:]), start_count, progress))


def _receive(
    line: BrokeredConnection,
    path: bytes,
    naming: Naming,
    start_count: int,
    progress: transfer_protocol.Progress,
) -> str | tuple[bytes, bytes]:
    """Returns why it failed, or what was added to its name and to that of a file it displaced."""
    if not _SUFFIX.fullmatch(naming.suffix):
        raise OSError(0, "not a suffix", naming.suffix)
    wanted = (
        path
        if output_delivery.is_special(output_delivery.status_of(path))
        else path + naming.suffix
    )
    ended_at = time.time() - naming.age_s if naming.age_s > _LATE_AFTER_S else None
    began_at = None if naming.ran_s is None else time.time() - naming.ran_s
    # An empty file with a suffix only holds the place for this run.
    is_late = _is_written_since(wanted, ended_at, even_if_empty=not naming.suffix)
    target = b"%s.job%d" % (wanted, naming.job_number) if is_late else wanted
    if target == path:
        output_delivery.set_aside(path, start_count)
    draft, displaced = output_delivery.PartialFile(target), b""
    if target == path and _is_written_since(path, began_at, even_if_empty=False):
        displaced = output_delivery.keep_copy(path, naming.job_number, progress)
    try:
        if failure := transfer_protocol.receive(line, target, progress, draft.open):
            return failure
        try:
            draft.commit(ended_at)
        except OSError as error:
            return error.strerror or "it failed"
    finally:
        draft.discard()
    if naming.drops_partial and not naming.suffix:
        remove_file(path + PARTIAL_SUFFIX)
    # The other file may be this very output, from a delivery whose answer was lost.
    if is_late and output_delivery.remove_if_same(target, wanted):
        target = wanted
    if displaced and output_delivery.remove_if_same(path + displaced, path):
        displaced = b""
    return (target.removeprefix(path), displaced) if target != path or displaced else ""


def _is_written_since(path: bytes, moment: float | None, *, even_if_empty: bool) -> bool:
    status = output_delivery.status_of(path)
    if moment is None or status is None or not stat.S_ISREG(status.st_mode):
        return False
    return status.st_mtime > moment and (even_if_empty or status.st_size > 0)


def _read(path: bytes, home_path: str, user: str, offset: int) -> tuple[bytes, int] | str:
    """A piece and the file's size, or why not. A path that is not absolute is in the spool."""
    home = StateDirectory(home_path)
    spool = f"{home.undelivered}/{user}" if home.roles() else home.undelivered
    try:
        descriptor = os.open(os.path.join(os.fsencode(spool), path), os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        return describe_error(error)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            return describe_error(OSError(0, "it is not a plain file", path))
        return os.pread(descriptor, _PIECE_BYTES, offset), status.st_size
    finally:
        os.close(descriptor)
