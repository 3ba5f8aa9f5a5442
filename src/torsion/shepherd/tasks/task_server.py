"""The task server: a process within a run that serves one `pbsdsh`, `pbs_tmrsh` or `qsub -I`.

It starts that client's tasks, or holds the job's terminal, and keeps their output while the client
cannot be reached. It runs as the user, and is contained, counted and killed with the whole run.
"""

import errno
import fcntl
import os
import select
import signal
import struct
import termios
from contextlib import suppress
from typing import Any, NamedTuple

from torsion.pbs import exit_status
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import one_line
from torsion.protocol.streams import resumable_stream
from torsion.protocol.streams.brokered_connection import BrokeredConnection
from torsion.shepherd.tasks.x11 import Display, DisplayTunnels
from torsion.system.clock import boot_clock
from torsion.system.descriptors import signal_pipe
from torsion.system.launch_process import Limit, ProcessSpec, find_program, launch

_TICKET_BYTES = 16
_CHUNK_BYTES = 64 * 1024
_MAX_PENDING_INPUT_BYTES = 256 * 1024
_CONNECT_WITHIN_S = 10.0
# This is longer than any outage of the network that a job should survive. A task server whose
# tasks are still running waits for its client for ever.
_ABANDONED_AFTER_S = 900.0
_FLUSH_WITHIN_S = 1.5
_TERMINAL_HOLDS_BYTES = 256 * 1024  # This is more than any kernel's pseudo-terminal holds.
STDOUT, STDERR = 1, 2
_TERMINAL_TASK = 0  # The task number under which the terminal's output is sent.


class JobContext(NamedTuple):
    """What a job's script starts with, and so what `torsion attach` gives to its process."""

    variables: dict[bytes, bytes]  # PWD is the directory in which the script starts.
    umask: int
    limits: tuple[Limit, ...]
    shell: bytes


class TaskDefaults(NamedTuple):
    """What this node gives each task, whatever the client sends."""

    socket_path: str  # Of this host's daemon.
    variables: dict[bytes, bytes]
    commands_directory: bytes
    home_directory: bytes
    limits: tuple[Limit, ...]
    niceness: int
    job_context: JobContext | None  # None before the script has started, and after it has exited.


def set_terminal_size(terminal: int, rows: int, columns: int) -> None:
    size = struct.pack("4H", min(rows, 0xFFFF), min(columns, 0xFFFF), 0, 0)
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)


class TaskServer:
    """The event loop of a task server.

    Each time that the client connects, a ticket comes through `ticket_pipe`. With that ticket, the
    task server claims the client's connection from the server's stream broker.
    """

    def __init__(
        self,
        defaults: TaskDefaults,
        ticket_pipe: int,
        terminal: int | None,
        display: Display | None,
    ) -> None:
        self._defaults = defaults
        self._ticket_pipe = ticket_pipe
        self._last_ticket = b""
        self._terminal = terminal
        self._stream = resumable_stream.ResumableStream()
        self._tunnels = DisplayTunnels(self._stream, display) if display else None
        self._wakeups = signal_pipe()
        self._variables: dict[bytes, bytes] = {}
        self._tasks: dict[int, int] = {}  # The client's number for each task, by pid.
        self._outputs: dict[int, tuple[int, int]] = {}  # The task and its stream, by descriptor.
        self._input = terminal  # The descriptor to which the client's input goes.
        self._pending_input = bytearray()
        self._input_ended = False
        self._exit_by: float | None = None
        self._last_connected_at = boot_clock()
        if terminal is not None:
            os.set_blocking(terminal, False)
            self._outputs[terminal] = (_TERMINAL_TASK, STDOUT)
        self._job_is_ending = False
        signal.signal(signal.SIGTERM, self._note_job_is_ending)

    def serve(self) -> None:
        while not self._is_finished():
            ready = self._poll()
            if self._tunnels:
                self._tunnels.move(ready)
            for descriptor in ready:
                if descriptor == self._ticket_pipe:
                    self._connect_to_client()
                elif descriptor == self._wakeups:
                    os.read(descriptor, 4096)
                elif descriptor in self._outputs and not self._must_hold_output():
                    self._forward_output(descriptor)
            self._reap_tasks()
            self._write_input()
            self._exchange_with_client()

    def _note_job_is_ending(self, *_: object) -> None:
        self._job_is_ending = True

    def _is_finished(self) -> bool:
        now, stream = boot_clock(), self._stream
        is_abandoned = self._client_has_left()
        if self._terminal is not None:
            is_over = not self._outputs
        else:
            is_over = self._job_is_ending and not self._tasks
            # A process that a task left in the background must not find its output closed.
            is_abandoned = is_abandoned and not self._tasks and not self._outputs
        if not is_over:
            return is_abandoned
        if self._exit_by is None:
            self._exit_by = now + _FLUSH_WITHIN_S
        return is_abandoned or stream.drained or now > self._exit_by

    def _client_has_left(self) -> bool:
        now = boot_clock()
        if self._stream.connection:
            self._last_connected_at = now
        return self._stream.peer_gone or now - self._last_connected_at > _ABANDONED_AFTER_S

    def _must_hold_output(self) -> bool:
        return self._stream.congested and not self._stream.peer_gone

    def _poll(self) -> list[int]:
        """Waits, and returns the descriptors that are ready."""
        poll = select.poll()
        masks = dict.fromkeys((self._ticket_pipe, self._wakeups), select.POLLIN)
        if not self._must_hold_output():
            masks |= dict.fromkeys(self._outputs, select.POLLIN)
        if self._pending_input and self._input is not None:
            masks[self._input] = masks.get(self._input, 0) | select.POLLOUT
        for descriptor, mask in masks.items():
            poll.register(descriptor, mask)
        self._stream.watch(poll)
        if self._tunnels:
            self._tunnels.watch(poll)
        if self._stream.connection and self._stream.connection.frames:
            timeout_ms = 0  # Some messages have been read, and not yet handled.
        else:
            timeout_ms = 200 if self._exit_by else 60_000
        return [descriptor for descriptor, _ in poll.poll(timeout_ms)]

    def _connect_to_client(self) -> None:
        """Claims the client's connection with the newest ticket in the pipe."""
        tickets = os.read(self._ticket_pipe, 256 * _TICKET_BYTES)
        if not tickets:
            os._exit(1)  # The shepherd or executor that forked this process has been killed.
        ticket = tickets[-_TICKET_BYTES:]
        if ticket == self._last_ticket or self._stream.peer_gone:
            return
        with suppress(OSError, PbsError):
            connection = BrokeredConnection(
                self._defaults.socket_path, {"type": "pickup", "ticket": ticket}, _CONNECT_WITHIN_S
            )
            connection.await_connection()
            self._stream.attach(connection)
            self._last_ticket = ticket

    def _exchange_with_client(self) -> None:
        was_gone = self._stream.peer_gone
        # A client that gets no acknowledgements stops sending input.
        wants_input = len(self._pending_input) < _MAX_PENDING_INPUT_BYTES
        for kind, *fields in self._stream.exchange(acknowledge=wants_input):
            self._handle_message(kind, fields)
        if self._stream.peer_gone and not was_gone:
            self._hang_up()

    def _hang_up(self) -> None:
        self._signal_tasks(signal.SIGHUP)
        self._pending_input.clear()
        self._input_ended = True

    def _forward_output(self, descriptor: int) -> int:
        """Sends the client what one read brings, and returns how many bytes that was."""
        try:
            data = os.read(descriptor, _CHUNK_BYTES)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""  # This is how a terminal ends, when nothing holds it open any more.
        if not data:
            del self._outputs[descriptor]
            if descriptor == self._terminal:
                self._stream.send(resumable_stream.EXIT, _TERMINAL_TASK, 0)
            else:
                os.close(descriptor)
        elif not self._stream.peer_gone:
            task, stream_number = self._outputs[descriptor]
            self._stream.send(resumable_stream.OUTPUT, task, stream_number, data)
        return len(data)

    def _reap_tasks(self) -> None:
        while self._tasks:
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            self._report_exit(self._tasks.pop(pid), wait_status)

    def _report_exit(self, task: int, wait_status: int) -> None:
        for descriptor, (writing_task, _) in list(self._outputs.items()):
            if writing_task == task:
                self._drain(descriptor)
        status = exit_status.from_exit_code(os.waitstatus_to_exitcode(wait_status))
        self._stream.send(resumable_stream.EXIT, task, status)

    def _drain(self, descriptor: int) -> None:
        """Forwards all that an ended task wrote, which is no more than its output can hold."""
        if os.isatty(descriptor):
            left_bytes = _TERMINAL_HOLDS_BYTES
        else:
            left_bytes = fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ)
        while left_bytes > 0 and (size := self._forward_output(descriptor)):
            left_bytes -= size

    def _write_input(self) -> None:
        if self._input is None:
            self._pending_input.clear()
            return
        try:
            if self._pending_input:
                written = os.write(self._input, self._pending_input[:_CHUNK_BYTES])
                del self._pending_input[:written]
        except BlockingIOError:
            return
        except OSError:
            self._pending_input.clear()
        if self._input_ended and not self._pending_input and self._terminal is None:
            os.close(self._input)
            self._input = None

    def _handle_message(self, kind: str, fields: list[Any]) -> None:
        if kind == resumable_stream.INPUT:
            data = fields[0]
            self._pending_input += data
            self._input_ended = not data
            self._write_input()
        elif kind == resumable_stream.SIGNAL:
            self._signal_tasks(fields[0])
        elif self._terminal is not None:
            if kind == resumable_stream.RESIZE:
                set_terminal_size(self._terminal, *fields)
            elif kind == resumable_stream.TUNNEL and self._tunnels:
                self._tunnels.handle(*fields)
        elif kind == resumable_stream.PROCESS_CONTEXT:
            self._take_environment(*fields)
        elif kind == resumable_stream.START:
            self._start_task(*fields)

    def _signal_tasks(self, number: int) -> None:
        for pid in self._tasks:
            with suppress(OSError):
                os.killpg(pid, number)

    def _take_environment(
        self, variables: dict[bytes, bytes], directory: bytes, umask: int
    ) -> None:
        """Adopts the client's variables, working directory and umask, for its tasks to inherit."""
        defaults = self._defaults
        self._variables = variables | defaults.variables
        path_entries = variables.get(b"PATH", b"/usr/bin:/bin").split(b":")
        path_entries.append(defaults.commands_directory)
        self._variables[b"PATH"] = b":".join(dict.fromkeys(path_entries))
        os.umask(umask)
        self._enter_directory(directory)

    def _enter_directory(self, directory: bytes) -> None:
        for candidate in (directory, self._defaults.home_directory, b"/"):
            with suppress(OSError):
                os.chdir(candidate)
                self._variables[b"PWD"] = candidate
                break

    def _start_task(
        self, task: int, arguments: list[bytes], variables: dict[bytes, bytes], gets_input: bool
    ) -> None:
        try:
            process = self._process_spec(arguments, variables, self._defaults.limits)
            self._launch_on_pipes(task, process, gets_input)
        except OSError as error:
            error_text = f"PBS: {one_line(arguments[0])}: {error.strerror}\n"
            self._report_failure(task, error_text, exit_status.NO_SHELL)

    def _report_failure(self, task: int, error_text: str, status: int) -> None:
        self._stream.send(resumable_stream.OUTPUT, task, STDERR, error_text.encode())
        self._stream.send(resumable_stream.EXIT, task, status)

    def _process_spec(
        self, arguments: list[bytes], variables: dict[bytes, bytes], limits: tuple[Limit, ...]
    ) -> ProcessSpec:
        """Returns how to start a task, apart from its streams. Raises OSError if it cannot be."""
        if self._job_is_ending:
            raise OSError(errno.ESRCH, "the job is ending")
        return ProcessSpec(
            find_program(arguments[0], self._variables[b"PATH"]),
            arguments,
            self._variables | variables,
            (0, 1, 2),
            limits,
            niceness=self._defaults.niceness,
        )

    def _launch_on_pipes(self, task: int, process: ProcessSpec, gets_input: bool) -> None:
        pipes: list[tuple[int, int]] = []  # For its output, its error, and perhaps its input.
        try:
            for _ in range(3 if gets_input else 2):
                pipes.append(os.pipe())
            streams = (pipes[2][0] if gets_input else 0, pipes[0][1], pipes[1][1])
            self._tasks[launch(process._replace(streams=streams))] = task
        except OSError:
            for reading, writing in pipes:
                os.close(reading)
                os.close(writing)
            raise
        for stream_number, (reading, writing) in ((STDOUT, pipes[0]), (STDERR, pipes[1])):
            os.close(writing)
            os.set_blocking(reading, False)
            self._outputs[reading] = (task, stream_number)
        if gets_input:
            reading, writing = pipes[2]
            os.close(reading)
            os.set_blocking(writing, False)
            self._input = writing
