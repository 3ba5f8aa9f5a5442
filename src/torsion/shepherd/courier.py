"""A courier: a process of a job's owner, on a host that the job's files come from or go to."""

import os
import signal
import stat
from contextlib import suppress
from functools import partial

from torsion.home import Home
from torsion.pbs import streams
from torsion.pbs.errors import PbsError
from torsion.pbs.text import describe_error
from torsion.shepherd import identity, trees
from torsion.shepherd.streams import open_in_place
from torsion.wire.line import Line

MOVE, PROBE, READ = "move", "probe", "read"
_PIECE_BYTES = 1 << 18


def main(socket_path: str, user: str, uid: str, limit_s: str) -> None:
    # The alarm is not caught, so it ends even a call that a file system has hung.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    progress = partial(signal.alarm, int(limit_s))
    progress()
    request: dict[str, object] = {"type": "pickup"}
    request["ticket"] = bytes.fromhex(os.environ["TORSION_TICKET"])
    try:
        if int(uid) != os.geteuid():
            identity.become(*identity.look_up(user, int(uid)))
    except (identity.Unwelcome, OSError) as error:
        request["failure"] = str(error)
    with suppress(OSError, PbsError):
        line = Line(socket_path, request, int(limit_s))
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
            elif key.startswith(streams.STAGE_IN):
                trees.send(line, trees.matching(path), progress)
            elif key.startswith(streams.STAGE_OUT):
                line.send(trees.receive(line, path, progress, nests=True))
            else:
                # What a broken copy left is not an earlier run's output.
                opening = partial(open_in_place, path, 1 if fields[0] else errand["start_count"])
                line.send(trees.receive(line, path, progress, opening))


def _read(path: bytes, home_path: str, user: str, offset: int) -> tuple[bytes, int] | str:
    """A piece and the file's size, or why not. A path that is not absolute is in the spool."""
    home = Home(home_path)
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
