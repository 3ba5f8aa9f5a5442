"""What pbsdsh and pbs_tmrsh share: running tasks on the nodes of the job that they are in."""

import os
import resource
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from torsion.client import task_client
from torsion.pbs.bounded_input import MEGABYTE, read_all
from torsion.pbs.environment import split_variables
from torsion.pbs.errors import PbsError
from torsion.protocol.streams import resumable_stream
from torsion.system.descriptors import signal_pipe

# As ssh exits when it loses its connection.
LOST = 255
_LARGEST_NODE_FILE_BYTES = 256 * MEGABYTE  # It has a line for each slot.
_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class Task(NamedTuple):
    number: int
    node: str
    arguments: list[str]
    variables: dict[bytes, bytes]


def job_nodes() -> list[str]:
    """One for each line of the node file."""
    _job_id()
    path = os.environ.get("PBS_NODEFILE", os.devnull)
    with open(path, "rb") as file:
        return os.fsdecode(read_all(file, _LARGEST_NODE_FILE_BYTES, path)).split()


class TaskLauncher:
    """They get this process's variables, directory and umask, and the signals sent to it."""

    def __init__(
        self, name: str, write: Callable[[int, int, bytes], None], *, feeds_input: bool
    ) -> None:
        self._job = _job_id()
        # qsig passes over processes of these names, or their tasks would get its signal twice.
        with suppress(OSError), open("/proc/self/comm", "w") as file:
            file.write(name)
        self._write = write
        self._feeds_input = self._input_open = feeds_input
        self._remotes: dict[str, task_client.TaskClient] = {}
        self._running: dict[int, str] = {}
        self._wakeups = signal_pipe()
        self.interrupted = False
        for number in _FORWARDED:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def start(self, task: Task) -> None:
        if task.node not in self._remotes or self._remotes[task.node].tether.peer_gone:
            attempt = os.environ.get("TORSION_ATTEMPT", "")
            fields = {"node": task.node, "attempt": int(attempt) if attempt.isdigit() else None}
            self._remotes[task.node] = task_client.TaskClient(self._job, **fields)
            self._remotes[task.node].tether.send(resumable_stream.SURROUNDINGS, *_surroundings())
        arguments = [os.fsencode(word) for word in task.arguments]
        message = (
            resumable_stream.START,
            task.number,
            arguments,
            task.variables,
            self._feeds_input,
        )
        self._remotes[task.node].tether.send(*message)
        self._running[task.number] = task.node

    def exits(self) -> Iterator[tuple[int, int]]:
        """Each task's number and exit status, as it ends."""
        while self._running:
            remotes = self._remotes.values()
            reading = self._input_open and not any(it.tether.congested for it in remotes)
            ready = task_client.wait(remotes, [self._wakeups, *[0] * reading])
            if self._wakeups in ready:
                self._forward_signals()
            if reading and 0 in ready and (data := task_client.read_in(0)) is not None:
                self._input_open = bool(data)
                self._send_to_all(resumable_stream.INPUT, data)
            for node, each in self._remotes.items():
                yield from self._take_news(node, each)

    def _take_news(self, node: str, each: task_client.TaskClient) -> Iterator[tuple[int, int]]:
        for kind, number, *fields in each.exchange():
            if kind == resumable_stream.OUTPUT:
                self._write(number, *fields)
            elif self._running.pop(number, None) is not None:
                yield number, fields[0]
        if each.tether.peer_gone:
            for number in [number for number, where in self._running.items() if where == node]:
                del self._running[number]
                self._write(number, 2, f"PBS: the task on {node} was lost\n".encode())
                yield number, LOST

    def _forward_signals(self) -> None:
        for number in os.read(self._wakeups, 4096):
            ending = number not in (signal.SIGUSR1, signal.SIGUSR2)
            # With no way to the tasks, nothing else would ever end this process.
            if ending and not all(it.tether.line for it in self._remotes.values()):
                self._send_to_all(resumable_stream.SIGNAL, number)
                for each in self._remotes.values():
                    each.tether.exchange()
                raise PbsError(128 + number, f"ended by {signal.Signals(number).name}")
            self.interrupted = self.interrupted or ending
            self._send_to_all(resumable_stream.SIGNAL, number)

    def _send_to_all(self, *message: object) -> None:
        for each in self._remotes.values():
            each.tether.send(*message)


def _job_id() -> str:
    if not (job := os.environ.get("PBS_JOBID")):
        raise PbsError(1, "not executing under PBS")
    return job


def _surroundings() -> tuple[dict[bytes, bytes], bytes, int]:
    with open("/proc/self/environ", "rb") as file:
        variables = split_variables(file.read())
    try:
        folder = os.getcwdb()
    except OSError:
        folder = b""
    return variables, folder, _umask()


def _umask() -> int:
    os.umask(umask := os.umask(0o077))
    return umask
