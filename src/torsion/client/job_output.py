"""Reading a job's output, from its node's spool or from where it is written or delivered."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

from torsion.pbs.errors import PbsError
from torsion.protocol.api_types import Job
from torsion.protocol.streams.brokered_connection import BrokeredConnection
from torsion.state_directory import StateDirectory

_REPLY_TIMEOUT_S = 40.0
_MIN_PAUSE_S = 0.05
_MAX_PAUSE_S = 0.5
# This much is read twice, to notice a rerun whose new file has already outgrown the old one.
_OVERLAP_BYTES = 1024


class _FileUnreadable(Exception):
    """The transfer server was reached, but cannot read the file."""


class OutputReader:
    """Reads one stream of a job, through a transfer server on the host that has the file.

    An offset stays valid when the job ends, because the delivered file is the spooled one.
    """

    def __init__(self, state_dir: StateDirectory, token: bytes | None, letter: str) -> None:
        """`letter` is `o` for standard output, or `e` for standard error."""
        self._socket_path = state_dir.client_socket
        self._token = token
        self._letter = letter
        self._connection: BrokeredConnection | None = None
        # The job's starts and state when the connection last worked. The file moves if they change.
        self._connected_stage: tuple[int, str] | None = None

    def read(self, job: Job, offset: int) -> tuple[bytes, int]:
        """Returns some output from the offset, and the file's size.

        Raises OSError if the file's host cannot be reached at present.
        """
        is_starting = job.state in ("running", "suspended") and not job.session
        if not job.starts or is_starting:
            return b"", 0  # The file may still be that of an earlier job.
        stage = (job.starts, job.state)
        if self._connection and self._connected_stage == stage:
            # The transfer server may have exited, or the file may have moved.
            with suppress(OSError, _FileUnreadable):
                return self._read_at(offset)
        # The spool comes first, because a file under the final name may be an earlier job's.
        ended = job.state == "complete"
        in_spool = not ended or bool(job.output_spool if self._letter == "o" else job.error_spool)
        cause = ""
        for spooled in (in_spool, not in_spool):
            self._connect(job, spooled=spooled)
            try:
                result = self._read_at(offset)
            except _FileUnreadable as error:
                if not spooled:
                    cause = str(error)
            else:
                self._connected_stage = stage
                return result
        if ended:
            raise PbsError(1, f"cannot read the output of {job.id}", cause)
        return b"", 0

    def read_all(self, look_up_job: Callable[[], Job], *, follow: bool) -> Iterator[bytes]:
        """Yields the output so far or, with `follow`, until the job is complete."""
        offset, tail, pause_s = 0, b"", _MIN_PAUSE_S
        with closing(self):
            while True:
                job = look_up_job()
                is_last_round = job.state == "complete" or not follow
                try:
                    data, size = self.read(job, offset - len(tail))
                    if size and not data.startswith(tail):
                        # The job was run again, so its output starts over.
                        offset, tail = 0, b""
                        continue
                    data = data[len(tail) :]
                    while data:
                        yield data
                        offset += len(data)
                        pause_s = _MIN_PAUSE_S
                        tail = (tail + data)[-_OVERLAP_BYTES:]
                        data = self.read(job, offset)[0] if offset < size else b""
                except OSError as error:
                    if not follow:
                        raise unreachable_error(job, error) from None
                    is_last_round = False
                if is_last_round:
                    return
                time.sleep(pause_s)
                pause_s = min(2 * pause_s, _MAX_PAUSE_S)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _connect(self, job: Job, *, spooled: bool) -> None:
        self.close()
        self._connected_stage = None
        self._connection = connect_for_reading(
            self._socket_path, self._token, job.id, self._letter, spooled=spooled
        )

    def _read_at(self, offset: int) -> tuple[bytes, int]:
        assert self._connection is not None
        self._connection.send(("read", self._letter, offset))
        answer = self._connection.receive()
        if isinstance(answer, str):
            raise _FileUnreadable(answer)
        return answer[0], answer[1]


def connect_for_reading(
    socket_path: str, token: bytes | None, job_id: str, letter: str, *, spooled: bool
) -> BrokeredConnection:
    """Connects to a transfer server on the host that has a stream. Raises OSError or PbsError."""
    connection = BrokeredConnection(
        socket_path,
        {"type": "read", "job": job_id, "stream": letter, "spooled": spooled},
        _REPLY_TIMEOUT_S,
        token,
    )
    try:
        connection.await_connection()
    except (OSError, PbsError):
        connection.close()
        raise
    return connection


def unreachable_error(job: Job, error: OSError) -> PbsError:
    return PbsError(1, f"cannot read the output of {job.id} just now", error.strerror or str(error))
