"""A run's side of moving its files: it asks the server for a courier on the other host."""

import os
from collections.abc import Callable
from contextlib import closing, suppress

from torsion.home import Home
from torsion.pbs import streams
from torsion.pbs.errors import PbsError
from torsion.pbs.text import describe_error
from torsion.shepherd import courier, trees
from torsion.shepherd.journal import boot_clock
from torsion.shepherd.orders import Task, Template
from torsion.wire.line import Line, NotYet

# While the server is away, the run's end could not be recorded anyway. A missing host must not
# hold the run's slots for long.
_SERVER_PATIENCE_S = 24 * 3600.0
_HOST_PATIENCE_S = 30.0
# The host is well, and its couriers are busy with the owner's other files.
_QUEUED_FOR_LIMITS = 20
_MOST_BREAKS = 4
_REPLY_WITHIN_S = 40.0
_PROBE_WITHIN_S = 2.0
_PAUSES_S = (0.05, 2.0)

# Hosts and folders. A deputy lives for so short a time that these never go stale.
_unshared_folders: set[tuple[str, bytes]] = set()


class Shipping:
    def __init__(
        self,
        template: Template,
        task: Task,
        pause: Callable[[float], None],
        progress: trees.Progress,
    ) -> None:
        self._template = template
        self._task = task
        self._pause = pause
        self._progress = progress
        self._begun: set[str] = set()

    def is_shared(self, host: str, key: str, path: bytes) -> bool:
        """Whether that host sees a file that is made beside this path. In doubt, it does not."""
        folder = os.path.dirname(path)
        if (host, folder) not in _unshared_folders:
            marker = b"%s/.torsion-probe-%s" % (folder, os.urandom(12).hex().encode())
            with suppress(OSError, PbsError):
                os.close(os.open(marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
                try:
                    with closing(self._open(host, _PROBE_WITHIN_S)) as line:
                        line.await_connection()
                        line.send((courier.PROBE, key, marker))
                        if line.receive():
                            return True
                        _unshared_folders.add((host, folder))
                finally:
                    os.unlink(marker)
        return False

    def move(self, files: dict[str, tuple[str, bytes]]) -> dict[str, str]:
        """Takes each file's host and local path by key, and returns why those failed that did."""
        failures: dict[str, str] = {}
        for host in dict.fromkeys(host for host, _ in files.values()):
            remaining = {key: path for key, (other, path) in files.items() if other == host}
            cause = self._move_with(host, remaining, failures)
            failures.update(dict.fromkeys(remaining, cause))
        return failures

    def _move_with(self, host: str, remaining: dict[str, bytes], failures: dict[str, str]) -> str:
        """Returns why it gave up on what remains."""
        began = reached_since = boot_clock()
        pause_s, breaks = _PAUSES_S[0], 0
        while True:
            connected = False
            try:
                with closing(self._open(host, _REPLY_WITHIN_S)) as line:
                    self._progress()
                    line.await_connection()
                    connected = True
                    line.socket.settimeout(self._template.setup_limit_s)
                    for key, path in list(remaining.items()):
                        if failure := self._move_one(line, key, path):
                            failures[key] = failure
                        del remaining[key]
                return ""
            except PbsError as error:
                return str(error)
            except OSError as error:
                now, breaks = boot_clock(), breaks + connected
                if not (isinstance(error, NotYet) and error.reached) or (
                    error.queued and now - began < _QUEUED_FOR_LIMITS * self._template.setup_limit_s
                ):
                    reached_since = now
                if breaks >= _MOST_BREAKS:
                    return "the copy was broken off again and again"
                patience_s = min(_HOST_PATIENCE_S, self._template.setup_limit_s)
                if now - reached_since > patience_s or now - began > _SERVER_PATIENCE_S:
                    return describe_error(error)
            self._progress()
            self._pause(pause_s)
            pause_s = min(pause_s * 2, _PAUSES_S[1])

    def _move_one(self, line: Line, key: str, path: bytes) -> str:
        line.send((courier.MOVE, key, key in self._begun))
        self._begun.add(key)
        if key.startswith(streams.STAGE_IN):
            return trees.receive(line, path, self._progress)
        trees.send(line, trees.matching(path), self._progress)
        return str(line.receive())

    def _open(self, host: str, timeout_s: float) -> Line:
        request: dict[str, object] = {
            "type": "send",
            "job": self._task.variables[b"PBS_JOBID"].decode(),
            "attempt": self._task.attempt,
            "node": self._template.final_variables[b"PBS_MSHOST"].decode(),
            "host": host,
        }
        return Line(Home(self._template.home).client_socket, request, timeout_s)
