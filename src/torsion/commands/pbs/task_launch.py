"""What pbsdsh and pbs_tmrsh share: running tasks on the nodes of the current job."""

import os
import resource
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from torsion.client import task_client
from torsion.client.task_client import EXIT_LOST, TaskClient
from torsion.pbs.bounded_input import MEGABYTE, read_all
from torsion.pbs.environment import split_variables
from torsion.pbs.errors import PbsError
from torsion.protocol.streams import resumable_stream
from torsion.system.descriptors import signal_pipe

_MAX_NODE_FILE_BYTES = 256 * MEGABYTE  # The file has a line for each slot.
_FORWARDED_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_STDIN = 0
_STDERR = 2


class Task(NamedTuple):
    """One program to run on one of the job's nodes."""

    number: int
    node: str
    arguments: list[str]
    variables: dict[bytes, bytes]  # They are added to this process's environment.


def job_nodes() -> list[str]:
    """Returns the node on each line of the current job's node file."""
    _current_job_id()  # This raises if there is no current job.
    path = os.environ.get("PBS_NODEFILE", os.devnull)
    with open(path, "rb") as file:
        return os.fsdecode(read_all(file, _MAX_NODE_FILE_BYTES, path)).split()


class TaskLauncher:
    """Starts tasks on the current job's nodes, and relays their input, output and exit statuses.

    The tasks get this process's environment, directory and umask, and the signals sent to it.
    """

    def __init__(
        self,
        process_name: str,
        write_output: Callable[[int, int, bytes], None],
        *,
        forward_input: bool,
    ) -> None:
        """`write_output` is called with a task's number, the stream (1 or 2) and the data."""
        self._job_id = _current_job_id()
        # qsig skips processes that are named pbsdsh or pbs_tmrsh. Otherwise their tasks would get
        # the signal twice.
        with suppress(OSError), open("/proc/self/comm", "w") as file:
            file.write(process_name)
        self._write_output = write_output
        self._forward_input = forward_input
        self._input_is_open = forward_input
        self._client_by_node: dict[str, TaskClient] = {}
        self._node_by_running_task: dict[int, str] = {}
        self._signal_pipe = signal_pipe()
        self.interrupted = False  # Whether a signal has asked the tasks to end.
        for number in _FORWARDED_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        # Each node takes one connection.
        _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))

    def start(self, task: Task) -> None:
        client = self._client_for(task.node)
        arguments = [os.fsencode(word) for word in task.arguments]
        client.stream.send(
            resumable_stream.START, task.number, arguments, task.variables, self._forward_input
        )
        self._node_by_running_task[task.number] = task.node

    def wait_for_exits(self) -> Iterator[tuple[int, int]]:
        """Yields each running task's number and exit status when the task ends."""
        while self._node_by_running_task:
            clients = self._client_by_node.values()
            descriptors = [self._signal_pipe]
            reading = self._input_is_open and not any(client.stream.congested for client in clients)
            if reading:
                descriptors.append(_STDIN)
            ready = task_client.wait(clients, descriptors)
            if self._signal_pipe in ready:
                self._forward_signals()
            if reading and _STDIN in ready:
                self._forward_some_input()
            for node, client in self._client_by_node.items():
                yield from self._handle_messages(node, client)

    def _client_for(self, node: str) -> TaskClient:
        """Returns the connection to a node's task server, and makes one if there is none."""
        client = self._client_by_node.get(node)
        if client is None or client.stream.peer_gone:
            attempt_text = os.environ.get("TORSION_ATTEMPT", "")
            attempt = int(attempt_text) if attempt_text.isdigit() else None
            client = TaskClient(self._job_id, node=node, attempt=attempt)
            client.stream.send(resumable_stream.PROCESS_CONTEXT, *_process_context())
            self._client_by_node[node] = client
        return client

    def _handle_messages(self, node: str, client: TaskClient) -> Iterator[tuple[int, int]]:
        """Writes out one node's output, and yields the number and status of each ended task."""
        running = self._node_by_running_task
        for kind, task_number, *fields in client.exchange():
            if kind == resumable_stream.OUTPUT:
                self._write_output(task_number, *fields)
            elif task_number in running:
                del running[task_number]
                yield task_number, fields[0]
        if client.stream.peer_gone:
            lost_tasks = [number for number, task_node in running.items() if task_node == node]
            for task_number in lost_tasks:
                del running[task_number]
                message = f"PBS: the task on {node} was lost\n"
                self._write_output(task_number, _STDERR, message.encode())
                yield task_number, EXIT_LOST

    def _forward_some_input(self) -> None:
        data = task_client.read_in(_STDIN)
        if data is not None:
            self._input_is_open = bool(data)
            self._send_to_all(resumable_stream.INPUT, data)

    def _forward_signals(self) -> None:
        clients = self._client_by_node.values()
        for number in os.read(self._signal_pipe, 4096):
            ends_tasks = number not in (signal.SIGUSR1, signal.SIGUSR2)
            all_connected = all(client.stream.connection for client in clients)
            self._send_to_all(resumable_stream.SIGNAL, number)
            if not ends_tasks:
                continue
            if not all_connected:
                # Some tasks are out of reach, so waiting for their exits would never end.
                for client in clients:
                    client.stream.exchange()
                raise PbsError(128 + number, f"ended by {signal.Signals(number).name}")
            self.interrupted = True

    def _send_to_all(self, *message: object) -> None:
        for client in self._client_by_node.values():
            client.stream.send(*message)


def _current_job_id() -> str:
    job_id = os.environ.get("PBS_JOBID")
    if not job_id:
        raise PbsError(1, "not executing under PBS")
    return job_id


def _process_context() -> tuple[dict[bytes, bytes], bytes, int]:
    """The environment that this process started with, its working directory and its umask."""
    with open("/proc/self/environ", "rb") as file:
        variables = split_variables(file.read())
    try:
        directory = os.getcwdb()
    except OSError:
        directory = b""
    # The only way to read the umask is to set it.
    umask = os.umask(0o077)
    os.umask(umask)
    return variables, directory, umask
