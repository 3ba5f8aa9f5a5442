"""Running a command or a shell inside a running job, for `torsion attach` and the Python API."""

import math
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

from torsion.client import task_client
from torsion.client.task_client import EXIT_LOST, TaskClient
from torsion.pbs import errors
from torsion.pbs.errors import PbsError, UsageError
from torsion.pbs.escaping import listed
from torsion.protocol.api_types import Job
from torsion.protocol.streams import resumable_stream
from torsion.state_directory import StateDirectory

if TYPE_CHECKING:
    from torsion.client.api import Client

_CONNECT_WITHIN_S = 30.0
_CHUNK_BYTES = 64 * 1024
_STDOUT, _STDERR = 1, 2
_PROBE_TASK = 1


class CommandResult(NamedTuple):
    """How a command ended that was run inside a job."""

    exit_status: int  # As a shell reports it: 127 if it was not found, and 128 + N for signal N.
    output: bytes
    error: bytes


def run_in_job(
    client: "Client",
    state_dir: StateDirectory,
    token: bytes | None,
    job_id: str,
    command: Sequence[str],
    *,
    node: str,
    input: bytes,
    timeout_s: float | None,
) -> CommandResult:
    """Runs a program with its arguments inside your own running job, and waits for it to end.

    After `timeout_s`, the program gets SIGHUP and TimeoutError is raised. `token` is the client's
    API token, if it has one, which the server then refuses.
    """
    if isinstance(command, str) or not command or any("\0" in word for word in command):
        raise UsageError("the command must be a list of words, such as ['ls', '-l']")
    give_up_at = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
    job = job_to_attach_to(client, job_id)
    received = {_STDOUT: bytearray(), _STDERR: bytearray()}
    input_chunks = (input[at : at + _CHUNK_BYTES] for at in range(0, len(input), _CHUNK_BYTES))
    input_is_open = True
    with closing(AttachedProcess(job, node, state_dir, token)) as process:
        process.connect(give_up_at)
        process.start(command, {}, terminal_size=None)
        while True:
            for stream_number, data in process.exchange():
                received[stream_number] += data
            if process.exit_status is not None:
                output, error = bytes(received[_STDOUT]), bytes(received[_STDERR])
                return CommandResult(process.exit_status, output, error)
            while input_is_open and not process.stream.congested:
                chunk = next(input_chunks, b"")
                process.stream.send(resumable_stream.INPUT, chunk)
                input_is_open = bool(chunk)
            if (left_s := give_up_at - time.monotonic()) <= 0:
                raise TimeoutError(f"{command[0]} is still running in job {job.id}")
            process.wait([], left_s)


def job_to_attach_to(client: "Client", job_id: str) -> Job:
    """Returns the job if it is the caller's and is running. Otherwise PbsError says why not."""
    job = client.job(job_id)
    # The server enforces this too. It comes first here, because no other advice would help.
    if job.user != client.identity().user:
        text = f"job {job.id} belongs to {job.user}"
        raise PbsError(errors.UNAUTHORIZED[0], text, "only a job's owner may attach to it")
    if job.elements:
        cause = "none of its elements is running"
        if job.elements.running:
            running = (element for element in client.elements(job.id) if element.state == "running")
            if example := next(running, None):
                cause = f"name one of its running elements, such as {example.id}"
        raise UsageError(f"{job.id} is an array", cause)
    if job.state == "running":
        return job
    if job.state in ("exiting", "complete"):
        text, cause = f"job {job.id} has ended", f"`torsion why {job.id}` says how"
    elif job.state == "suspended":
        text, cause = f"job {job.id} is suspended", "attach to it when it has resumed"
    else:
        text, cause = f"job {job.id} is not running yet", job.reason or f"it is {job.state}"
    raise PbsError(errors.BAD_STATE[0], text, cause)


class AttachedProcess:
    """One process inside a job. Call `connect`, `start`, and then `exchange` until it has ended.

    Input, signals and window sizes are sent on `stream`.
    """

    def __init__(
        self, job: Job, node: str, state_dir: StateDirectory, token: bytes | None = None
    ) -> None:
        self._job = job
        self._task_client = TaskClient(
            job.id,
            state_dir=state_dir,
            token=token,
            session_prefix=resumable_stream.ATTACH_SESSION_PREFIX,
            node=node,
        )
        self.stream = self._task_client.stream
        self.exit_status: int | None = None
        self.ended_with_job = False  # Whether the job was ending when the process ended.

    def connect(self, give_up_at: float = math.inf) -> None:
        """Waits for the job's node. Raises PbsError, or TimeoutError at `give_up_at`."""
        unreachable_at = time.monotonic() + _CONNECT_WITHIN_S
        while not self.stream.connection:
            now = time.monotonic()
            text = f"job {self._job.id} does not answer"
            if now >= give_up_at:
                raise TimeoutError(text)
            if now >= unreachable_at:
                raise PbsError(EXIT_LOST, text, self._task_client.wait_reason)
            self.wait([], min(give_up_at, unreachable_at) - now)
            self._connect_if_needed()

    def start(
        self,
        command: Sequence[str],
        variables: dict[bytes, bytes],
        terminal_size: tuple[int, int] | None,
    ) -> None:
        """Starts the command or, if that is empty, a shell. With a size, it gets a terminal."""
        arguments = [os.fsencode(word) for word in command]
        self.stream.send(resumable_stream.START_ATTACHED, arguments, variables, terminal_size)
        # A shepherd of release 0.1.0 silently ignores that message. But unlike an attach server,
        # it answers this one, by saying that a directory cannot be run.
        self.stream.send(resumable_stream.START, _PROBE_TASK, [b"/"], {}, False)

    def wait(self, readers: Iterable[int], timeout_s: float = 60) -> set[int]:
        """Waits until there is something to do, and returns the descriptors that are ready."""
        return task_client.wait([self._task_client], readers, timeout_s)

    def exchange(self) -> list[tuple[int, bytes]]:
        """Sends what it can, and returns the new output, each piece with its stream (1 or 2)."""
        self._connect_if_needed()
        pieces = []
        for kind, *fields in self.stream.exchange():
            if kind == resumable_stream.JOB_ENDING:
                self.ended_with_job = True
            elif kind == resumable_stream.OUTPUT:
                self._require_attach_server(fields)
                pieces.append((fields[1], fields[2]))
            elif kind == resumable_stream.EXIT:
                self.exit_status = fields[1]
        if self.stream.peer_gone and self.exit_status is None:
            text = f"the connection to job {self._job.id} was closed"
            raise PbsError(EXIT_LOST, text, "the job may have ended")
        return pieces

    def close(self) -> None:
        """Hangs up. A process that is still running gets SIGHUP."""
        self._task_client.close()

    def _connect_if_needed(self) -> None:
        """Words the server's refusals, whose texts are TORQUE's, for this command."""
        job = self._job
        try:
            self._task_client.connect()
        except PbsError as error:
            if error.code == errors.BAD_STATE[0]:
                raise PbsError(error.code, f"job {job.id} is no longer running") from None
            if error.code == errors.BAD_REQUEST[0] and self._task_client.request["node"]:
                raise PbsError(error.code, error.cause, f"it runs on {listed(job.nodes)}") from None
            raise

    def _require_attach_server(self, output_fields: list[Any]) -> None:
        if output_fields[0] == _PROBE_TASK:
            text = f"job {self._job.id} was started by Torsion 0.1.0"
            cause = "you can attach to jobs that start after its node has been upgraded"
            raise PbsError(errors.NOT_SUPPORTED[0], text, cause)
