"""A keeper: a process within a run that serves one pbsdsh, pbs_tmrsh or qsub -I.

It starts that client's tasks, or holds the job's terminal, and keeps their bytes while the client
cannot be reached. It is the user's, and is contained, counted and killed with the rest of the run.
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
from torsion.system.launch_process import Limit, ProcessSpec, launcher_for

TICKET_BYTES = 16
_PIECE_BYTES = 64 * 1024
_MOST_UNWRITTEN_BYTES = 256 * 1024
_PICK_UP_WITHIN_S = 10.0
# Longer than an outage of the network that a job should outlast. Tasks wait for ever.
_ABANDONED_AFTER_S = 900.0
_LAST_WORDS_WITHIN_S = 1.5


class TaskDefaults(NamedTuple):
    """What this node gives each task, whatever the client sends."""

    socket_path: str
    variables: dict[bytes, bytes]
    commands_folder: bytes
    home: bytes
    limits: tuple[Limit, ...]
    niceness: int


def set_size(terminal: int, rows: int, columns: int) -> None:
    size = struct.pack("4H", min(rows, 0xFFFF), min(columns, 0xFFFF), 0, 0)
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)


class TaskServer:
    def __init__(
        self, setting: TaskDefaults, tickets: int, terminal: int | None, display: Display | None
    ) -> None:
        self._setting = setting
        self._tickets = tickets
        self._terminal = self._input = terminal
        self._tether = resumable_stream.ResumableStream()
        self._tunnels = DisplayTunnels(self._tether, display) if display else None
        self._wakeups = signal_pipe()
        self._variables: dict[bytes, bytes] = {}
        self._tasks: dict[int, int] = {}  # The client's numbers, by pid.
        self._outputs: dict[int, tuple[int, int]] = {}  # Task and stream, by descriptor.
        self._unwritten = bytearray()
        self._input_ended = False
        self._leave_by: float | None = None
        self._last_ticket = b""
        self._attached_at = boot_clock()
        if terminal is not None:
            os.set_blocking(terminal, False)
            self._outputs[terminal] = (0, 1)
        self._told_to_leave = False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_told_to_leave", True))

    def serve(self) -> None:
        while not self._finished():
            ready = [descriptor for descriptor, _ in self._poll()]
            if self._tunnels:
                self._tunnels.move(ready)
            for descriptor in ready:
                if descriptor == self._tickets:
                    self._pick_up()
                elif descriptor == self._wakeups:
                    os.read(descriptor, 4096)
                elif descriptor in self._outputs and not self._holding_back():
                    self._forward(descriptor)
            self._reap()
            self._write_input()
            gone = self._tether.peer_gone
            room = len(self._unwritten) < _MOST_UNWRITTEN_BYTES
            for kind, *fields in self._tether.exchange(acknowledge=room):
                self._obey(kind, fields)
            if self._tether.peer_gone and not gone:
                self._signal_tasks(signal.SIGHUP)
                self._unwritten.clear()
                self._input_ended = True

    def _finished(self) -> bool:
        now, link = boot_clock(), self._tether
        if link.line:
            self._attached_at = now
        abandoned = link.peer_gone or now - self._attached_at > _ABANDONED_AFTER_S
        if self._terminal is not None:
            over = not self._outputs
        else:
            # What a task left in the background must not find its output closed.
            over = self._told_to_leave and not self._tasks
            abandoned = abandoned and not self._tasks and not self._outputs
        if over and self._leave_by is None:
            self._leave_by = now + _LAST_WORDS_WITHIN_S
        return abandoned or (over and (link.drained or now > (self._leave_by or now)))

    def _holding_back(self) -> bool:
        return self._tether.congested and not self._tether.peer_gone

    def _poll(self) -> list[tuple[int, int]]:
        poll = select.poll()
        masks = dict.fromkeys((self._tickets, self._wakeups), select.POLLIN)
        if not self._holding_back():
            masks |= dict.fromkeys(self._outputs, select.POLLIN)
        if self._unwritten and self._input is not None:
            masks[self._input] = masks.get(self._input, 0) | select.POLLOUT
        for descriptor, mask in masks.items():
            poll.register(descriptor, mask)
        self._tether.watch(poll)
        if self._tunnels:
            self._tunnels.watch(poll)
        unread = self._tether.line and self._tether.line.frames
        return poll.poll(0 if unread else 200 if self._leave_by else 60_000)

    def _pick_up(self) -> None:
        tickets = os.read(self._tickets, 256 * TICKET_BYTES)
        if not tickets:
            os._exit(1)  # Whoever tended the run has been killed.
        ticket = tickets[-TICKET_BYTES:]
        if ticket == self._last_ticket or self._tether.peer_gone:
            return
        with suppress(OSError, PbsError):
            line = BrokeredConnection(
                self._setting.socket_path, {"type": "pickup", "ticket": ticket}, _PICK_UP_WITHIN_S
            )
            line.await_connection()
            self._tether.attach(line)
            self._last_ticket = ticket

    def _forward(self, descriptor: int) -> int:
        """Returns how much it read."""
        try:
            data = os.read(descriptor, _PIECE_BYTES)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""  # A terminal that nothing holds open any more.
        if data and not self._tether.peer_gone:
            self._tether.send(resumable_stream.OUTPUT, *self._outputs[descriptor], data)
        elif not data:
            del self._outputs[descriptor]
            if descriptor == self._terminal:
                self._tether.send(resumable_stream.EXIT, 0, 0)
            else:
                os.close(descriptor)
        return len(data)

    def _reap(self) -> None:
        while self._tasks and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            task = self._tasks.pop(ended[0])
            for descriptor in [it for it, (owner, _) in self._outputs.items() if owner == task]:
                # All that the task itself wrote is in the pipe by now.
                left = fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ)
                while left > 0 and (size := self._forward(descriptor)):
                    left -= size
            code = os.waitstatus_to_exitcode(ended[1])
            self._tether.send(resumable_stream.EXIT, task, exit_status.from_exit_code(code))

    def _write_input(self) -> None:
        if self._input is None:
            self._unwritten.clear()
            return
        try:
            if self._unwritten:
                del self._unwritten[: os.write(self._input, self._unwritten[:_PIECE_BYTES])]
        except BlockingIOError:
            return
        except OSError:
            self._unwritten.clear()
        if self._input_ended and not self._unwritten and self._terminal is None:
            os.close(self._input)
            self._input = None

    def _obey(self, kind: str, fields: list[Any]) -> None:
        if kind == resumable_stream.INPUT:
            self._unwritten += fields[0]
            self._input_ended = not fields[0]
            self._write_input()
        elif kind == resumable_stream.SIGNAL:
            self._signal_tasks(fields[0])
        elif self._terminal is not None:
            if kind == resumable_stream.RESIZE:
                set_size(self._terminal, *fields)
            elif kind == resumable_stream.TUNNEL and self._tunnels:
                self._tunnels.obey(*fields)
        elif kind == resumable_stream.SURROUNDINGS:
            self._adopt(*fields)
        elif kind == resumable_stream.START:
            self._start(*fields)

    def _signal_tasks(self, number: int) -> None:
        for pid in self._tasks:
            with suppress(OSError):
                os.killpg(pid, number)

    def _adopt(self, variables: dict[bytes, bytes], folder: bytes, umask: int) -> None:
        setting = self._setting
        self._variables = variables | setting.variables
        folders = [*variables.get(b"PATH", b"/usr/bin:/bin").split(b":"), setting.commands_folder]
        self._variables[b"PATH"] = b":".join(dict.fromkeys(folders))
        os.umask(umask)
        for choice in (folder, setting.home, b"/"):
            with suppress(OSError):
                os.chdir(choice)
                self._variables[b"PWD"] = choice
                break

    def _start(
        self, task: int, arguments: list[bytes], variables: dict[bytes, bytes], fed: bool
    ) -> None:
        pipes: list[tuple[int, int]] = []
        try:
            if self._told_to_leave:
                raise OSError(errno.ESRCH, "the job is ending")
            for _ in range(2 + fed):
                pipes.append(os.pipe())
            streams = (pipes[2][0] if fed else 0, pipes[0][1], pipes[1][1])
            program, variables = self._find(arguments[0]), self._variables | variables
            limits, niceness = self._setting.limits, self._setting.niceness
            launch = ProcessSpec(program, arguments, variables, streams, limits, niceness=niceness)
            self._tasks[launcher_for(launch)(launch)] = task
        except OSError as error:
            for pair in pipes:
                os.close(pair[0])
                os.close(pair[1])
            complaint = f"PBS: {one_line(arguments[0])}: {error.strerror}\n"
            self._tether.send(resumable_stream.OUTPUT, task, 2, complaint.encode())
            self._tether.send(resumable_stream.EXIT, task, exit_status.NO_SHELL)
            return
        for stream, (reading, writing) in enumerate(pipes, 1):
            ours, theirs = (reading, writing) if stream < 3 else (writing, reading)
            os.close(theirs)
            os.set_blocking(ours, False)
            if stream < 3:
                self._outputs[ours] = (task, stream)
            else:
                self._input = ours

    def _find(self, program: bytes) -> bytes:
        if b"/" in program:
            return program
        for folder in self._variables[b"PATH"].split(b":"):
            if os.path.isfile(path := os.path.join(folder, program)) and os.access(path, os.X_OK):
                return path
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
