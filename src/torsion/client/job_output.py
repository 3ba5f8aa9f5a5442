"""Reading a job's output, from its node's spool or from where it is written or delivered."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing

from torsion.pbs.errors import PbsError
from torsion.protocol.api_types import Job
from torsion.protocol.streams.brokered_connection import BrokeredConnection
from torsion.state_directory import StateDirectory

_REPLY_WITHIN_S = 40.0
_PAUSES_S = (0.05, 0.5)
# This much is read twice, to notice a rerun whose new file has already outgrown the old one.
_OVERLAP_BYTES = 1024


class OutputReader:
    """Offsets hold throughout, for the file that is delivered is the one that was spooled."""

    def __init__(self, home: StateDirectory, token: bytes | None, letter: str) -> None:
        self._socket_path, self._token, self._letter = home.client_socket, token, letter
        self._line: BrokeredConnection | None = None
        self._line_is_for: object = None

    def piece(self, job: Job, offset: int) -> tuple[bytes, int]:
        """And the file's size. Raises OSError if its host cannot be reached just now."""
        ended, running = job.state == "complete", job.state in ("running", "suspended")
        # Until then, the file may be that of an earlier job.
        if not job.starts or (running and not job.session):
            return b"", 0
        stage = (job.starts, job.state)
        if self._line and self._line_is_for == stage:
            try:
                if not isinstance(found := self._read(offset), str):
                    return found
            except OSError:
                pass  # Its courier has left.
        failures = []
        # A file under its name may be an earlier job's, while this one's is in the spool.
        in_spool = not ended or bool(job.output_spool if self._letter == "o" else job.error_spool)
        for spooled in (in_spool, not in_spool):
            self.close()
            self._line = line = BrokeredConnection(
                self._socket_path,
                {"type": "read", "job": job.id, "stream": self._letter, "spooled": spooled},
                _REPLY_WITHIN_S,
                self._token,
            )
            self._line_is_for = None
            line.await_connection()
            if not isinstance(found := self._read(offset), str):
                self._line_is_for = stage
                return found
            failures += [found] * (not spooled)
        if ended:
            raise PbsError(1, f"cannot read the output of {job.id}", failures[0])
        return b"", 0

    def pieces(self, look_up: Callable[[], Job], *, follow: bool) -> Iterator[bytes]:
        offset, seen, pause_s = 0, b"", _PAUSES_S[0]
        with closing(self):
            while True:
                job = look_up()
                last = job.state == "complete" or not follow
                try:
                    data, size = self.piece(job, offset - len(seen))
                    if size and not data.startswith(seen):
                        offset, seen = 0, b""
                        continue
                    data = data[len(seen) :]
                    while data:
                        yield data
                        offset, pause_s = offset + len(data), _PAUSES_S[0]
                        seen = (seen + data)[-_OVERLAP_BYTES:]
                        data = self.piece(job, offset)[0] if offset < size else b""
                except OSError as error:
                    if not follow:
                        raise unreadable(job, error) from None
                    last = False
                if last:
                    return
                time.sleep(pause_s)
                pause_s = min(2 * pause_s, _PAUSES_S[1])

    def close(self) -> None:
        if self._line:
            self._line.close()
            self._line = None

    def _read(self, offset: int) -> tuple[bytes, int] | str:
        assert self._line is not None
        self._line.send(("read", self._letter, offset))
        found = self._line.receive()
        return found if isinstance(found, str) else (found[0], found[1])


def unreadable(job: Job, error: OSError) -> PbsError:
    return PbsError(1, f"cannot read the output of {job.id} just now", error.strerror or str(error))
