"""`torsion attach`: open a shell, or run a command, inside one's own running job."""

import os
import signal
import time
from argparse import Namespace
from contextlib import closing, nullcontext

from torsion.client.api import Client
from torsion.client.attach import AttachedProcess, job_to_attach_to
from torsion.client.task_client import read_in, write_out
from torsion.commands.common.terminal import CTRL_C, raw_terminal, terminal_size
from torsion.pbs import exit_status
from torsion.pbs.errors import PbsError
from torsion.protocol.streams import resumable_stream
from torsion.state_directory import StateDirectory
from torsion.system.descriptors import signal_pipe

_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_STDIN = 0
_STDOUT = 1
_INTERRUPT_ARRIVES_WITHIN_S = 2.0


def main(arguments: Namespace) -> int:
    with Client() as client:
        job = job_to_attach_to(client, arguments.job)
    command: list[str] = arguments.program
    # A terminal would change the line ends of a command's output, on its way to a file or a pipe.
    has_terminal = os.isatty(_STDIN) and (not command or os.isatty(_STDOUT))
    variables = {b"TERM": os.environb[b"TERM"]} if b"TERM" in os.environb else {}
    with closing(AttachedProcess(job, arguments.node, StateDirectory.find())) as process:
        process.connect()
        relay = _Relay(process, has_terminal=has_terminal, is_shell=not command)
        process.start(command, variables, terminal_size() if has_terminal else None)
        with raw_terminal() if has_terminal else nullcontext():
            status = relay.run()
    if process.ended_with_job and status:
        raise PbsError(status, f"job {job.id} has ended")
    return status


class _Relay:
    """Passes this process's input and signals to the attached process, and its output back."""

    def __init__(self, process: AttachedProcess, *, has_terminal: bool, is_shell: bool) -> None:
        self._process = process
        self._stream = process.stream
        self._has_terminal = has_terminal
        # An interactive shell ignores most signals, so nothing could end this command.
        self._signals_hang_up = has_terminal and is_shell
        self._input_is_open = True
        self._interrupted_at: float | None = None  # Set until the interrupt has arrived.
        self._signal_pipe = signal_pipe()
        for number in (*_ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda *_: None)

    def run(self) -> int:
        """Returns the process's exit status."""
        while True:
            for stream_number, data in self._process.exchange():
                write_out(stream_number, data)
            if self._process.exit_status is not None:
                return self._process.exit_status
            if self._stream.drained:
                self._interrupted_at = None
            readers = [self._signal_pipe]
            if self._input_is_open and not self._stream.congested:
                readers.append(_STDIN)
            ready = self._process.wait(readers)
            if self._signal_pipe in ready:
                for number in os.read(self._signal_pipe, 4096):
                    self._forward_signal(number)
            if _STDIN in ready:
                self._forward_input()

    def _forward_input(self) -> None:
        data = read_in(_STDIN)
        if data is None:
            return
        if self._has_terminal and not data:
            raise _hung_up(signal.SIGHUP)
        if self._has_terminal and CTRL_C in data:
            self._leave_if_job_is_silent(signal.SIGINT)
        self._input_is_open = bool(data)
        self._stream.send(resumable_stream.INPUT, data)

    def _forward_signal(self, number: int) -> None:
        if number == signal.SIGWINCH:
            self._stream.send(resumable_stream.RESIZE, *terminal_size())
            return
        if number in _ENDING_SIGNALS:
            if self._signals_hang_up:
                raise _hung_up(number)
            self._leave_if_job_is_silent(number)
        self._stream.send(resumable_stream.SIGNAL, number)

    def _leave_if_job_is_silent(self, number: int) -> None:
        """Lets an interrupt end this command while the job is unreachable or suspended."""
        now = time.monotonic()
        if self._interrupted_at is None:
            self._interrupted_at = now
        if not self._stream.connection or now - self._interrupted_at > _INTERRUPT_ARRIVES_WITHIN_S:
            raise _hung_up(number)


def _hung_up(number: int) -> PbsError:
    text = f"ended by {signal.Signals(number).name}"
    return PbsError(exit_status.SIGNAL_BASE + number, text, "the job has not been deleted")
