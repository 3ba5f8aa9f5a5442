"""The transfer server: a process of a job's owner, on a host that the job's files use.

That host's daemon starts one for each brokered connection. The paths come from the server, and the
client names them only by their keys. The exception is a user who reads a whole array's output, and
who could link any file to an output's name anyway. A request is a list: a verb, a key, and the
verb's fields.
"""

import os
import re
import signal
import stat
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from torsion.pbs import output_paths
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import describe_error
from torsion.pbs.spool import PARTIAL_SUFFIX
from torsion.protocol.streams.brokered_connection import BrokeredConnection
from torsion.shepherd.files import (
    collected_files,
    output_destination,
    read_output,
    transfer_protocol,
)
from torsion.shepherd.files.output_stream import ProgressCallback
from torsion.shepherd.files.transfer_protocol import CopyFailed
from torsion.state_directory import StateDirectory
from torsion.system import switch_user
from torsion.system.files import is_special, remove_file, status_of

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import AcceptAttachDict

# The verbs. A request that fails is answered with a string that says why.
COPY = "move"  # Stage a file in or out, or receive output.
PROBE = "probe"  # Say whether a marker file is beside the path.
COLLECT = "collect"  # Receive a sweep's output, and append it to this host's file.
SEARCH = "search"  # Say where in a sweep's output a run's stream is.
READ = "read"  # Send one chunk of the file, for `torsion logs`.
READ_MANY = "readmany"  # Send a chunk of each of several files, for the output of a whole array.

_VALID_SUFFIX = re.compile(rb"(\.[a-z0-9]+)?")
# Output that comes later than this after its run's end may find that a newer file has its name.
_LATE_AFTER_S = 1.0


class Naming(NamedTuple):
    """What a run tells the transfer server, so that it can choose the name for the output."""

    suffix: bytes = b""
    drops_partial: bool = False  # It replaces what an earlier run delivered at a checkpoint.
    since_end_s: float = 0.0
    since_beginning_s: float | None = None
    job_number: int = 0


def main(socket_path: str, user: str, uid: str, limit_s: str) -> None:
    """Claims the connection that $TORSION_TICKET names, and serves it until it closes."""
    # The alarm is not caught, so it ends this process even in a call that a file system has hung.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    restart_alarm = partial(signal.alarm, int(limit_s))
    restart_alarm()
    ticket = bytes.fromhex(os.environ["TORSION_TICKET"])
    request: AcceptAttachDict = {"type": "pickup", "ticket": ticket}
    try:
        _become_user(user, int(uid))
    except (switch_user.UserNotValid, OSError) as error:
        request["failure"] = str(error)
    with suppress(OSError, PbsError):
        connection = BrokeredConnection(socket_path, request, int(limit_s))
        grant = connection.await_connection()
        os.umask(grant["umask"])
        spool = read_output.spool_of(StateDirectory(os.path.dirname(socket_path)), user)
        while True:
            verb, key, *fields = connection.receive()
            path = grant["paths"][key]
            if verb == PROBE:
                marker = os.path.join(os.path.dirname(path), os.path.basename(fields[0]))
                connection.send(os.path.exists(marker))
            elif verb == READ:
                restart_alarm()
                connection.send(read_output.read_chunk(spool, path, fields[0]))
            elif verb == READ_MANY and os.environ.get("TORSION_READS"):
                restart_alarm()
                connection.send(read_output.read_chunks(spool, fields[0]))
            elif verb == COLLECT:
                connection.send(_collect(connection, path, fields[0], restart_alarm))
            elif verb == SEARCH:
                connection.send(collected_files.search(path, fields[0], restart_alarm))
            else:
                _copy(connection, key, path, fields, grant["start_count"], restart_alarm)


def _become_user(user: str, uid: int) -> None:
    if uid == os.geteuid():
        return
    account, gid = switch_user.look_up(user, uid)
    # A user whose account has expired may not read files, but their output is still delivered.
    if os.environ.get("TORSION_READS"):
        switch_user.require_not_expired(account)
    switch_user.become(account, gid)


def _copy(
    connection: BrokeredConnection,
    key: str,
    path: bytes,
    fields: list[Any],
    start_count: int,
    progress: ProgressCallback,
) -> None:
    """Serves a COPY request.

    The reply to a file that was received is "", or else the two suffixes from `_receive_output`.
    """
    if key.startswith(output_paths.STAGE_IN):
        transfer_protocol.send(connection, transfer_protocol.expand_glob(path), progress)
        return
    reply: str | tuple[bytes, bytes] = ""
    try:
        if key.startswith(output_paths.STAGE_OUT):
            transfer_protocol.receive(connection, path, progress, nests=True)
        else:
            is_retry, naming = fields[0], Naming(*fields[1:])
            # What a broken copy left at the path must not be set aside as an earlier run's output.
            start_count = 1 if is_retry else start_count
            suffixes = _receive_output(connection, path, naming, start_count, progress)
            if any(suffixes):
                reply = suffixes
    except CopyFailed as failure:
        reply = str(failure)
    connection.send(reply)


def _receive_output(
    connection: BrokeredConnection,
    path: bytes,
    naming: Naming,
    start_count: int,
    progress: ProgressCallback,
) -> tuple[bytes, bytes]:
    """Receives a run's output without losing a newer file that is at its path.

    Returns what was added to the output's name, and to the name of a file that was in the way.
    """
    if not _VALID_SUFFIX.fullmatch(naming.suffix):
        raise OSError(0, "not a suffix", naming.suffix)
    wanted = path if is_special(status_of(path)) else path + naming.suffix
    now = time.time()
    ended_at = now - naming.since_end_s if naming.since_end_s > _LATE_AFTER_S else None
    began_at = None if naming.since_beginning_s is None else now - naming.since_beginning_s
    # An empty file with a suffix is only a placeholder for this run's output.
    is_superseded = _was_written_since(wanted, ended_at, even_if_empty=not naming.suffix)
    target = b"%s.job%d" % (wanted, naming.job_number) if is_superseded else wanted
    if target == path:
        output_destination.set_aside(path, start_count)
    file = output_destination.PartialFile(target)
    displaced_suffix = b""
    if target == path and _was_written_since(path, began_at, even_if_empty=False):
        displaced_suffix = output_destination.keep_copy(path, naming.job_number, progress)
    try:
        transfer_protocol.receive(connection, target, progress, file.open)
        try:
            file.commit(ended_at)
        except OSError as error:
            raise CopyFailed(error.strerror or "it failed") from None
    finally:
        file.discard()
    if naming.drops_partial and not naming.suffix:
        remove_file(path + PARTIAL_SUFFIX)
    # The other file may be this very output, from a delivery whose reply was lost.
    if is_superseded and output_destination.remove_if_same(target, wanted):
        target = wanted
    if displaced_suffix and output_destination.remove_if_same(path + displaced_suffix, path):
        displaced_suffix = b""
    return target.removeprefix(path), displaced_suffix


def _was_written_since(path: bytes, moment: float | None, *, even_if_empty: bool) -> bool:
    status = status_of(path)
    if moment is None or status is None or not stat.S_ISREG(status.st_mode):
        return False
    return status.st_mtime > moment and (even_if_empty or status.st_size > 0)


def _collect(
    connection: BrokeredConnection, directory: bytes, label: bytes, progress: ProgressCallback
) -> bytes | str:
    """Serves a COLLECT request. Returns the output's place, or why it could not be collected."""
    # The output is gathered first, because each piece must be appended with a single write.
    with ExitStack() as cleanup:
        files: list[IO[bytes]] = []

        def open_temporary_file() -> int:
            os.makedirs(directory, exist_ok=True)
            files.append(cleanup.enter_context(tempfile.TemporaryFile(dir=directory)))
            return os.dup(files[0].fileno())

        try:
            transfer_protocol.receive(connection, directory, progress, open_temporary_file)
        except CopyFailed as failure:
            return str(failure)
        try:
            return collected_files.append(directory, files[0].fileno(), label, progress)
        except OSError as error:
            return describe_error(error)
