"""qsub -I: this terminal, joined to the job's."""

import os
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torsion.client import task_client, x11
from torsion.client.session import Session
from torsion.commands.common.command import say
from torsion.pbs import errors
from torsion.protocol.streams import resumable_stream
from torsion.system.descriptors import signal_pipe

_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_END_OF_INPUT, _INTERRUPT = b"\x04", b"\x03"
_END_AGAIN_S = 1.0
_DELETE_WITHIN_S = 5.0


class _Left(Exception):
    """The user has gone, or has given up."""

    def __init__(self, number: int) -> None:
        self.number = number


def check_display() -> None:
    """Raises PbsError unless this process can open a window, before a job waits for its turn."""
    x11.Screen().check()


def attach_terminal(job_id: str, *, forwards_x11: bool = False) -> None:
    """Returns when the job's terminal closes. If this process is ended first, so is the job."""
    wakeups = signal_pipe()
    for number in (*_ENDING_SIGNALS, signal.SIGWINCH):
        signal.signal(number, lambda *_: None)
    job = task_client.TaskClient(job_id, terminal=_size())
    try:
        print(f"qsub: waiting for job {job_id} to start", flush=True)
        _await_start(job, wakeups)
        print(f"qsub: job {job_id} ready\n", flush=True)
        with _raw_terminal():
            _converse(job, wakeups, x11.ScreenTunnels(job.tether) if forwards_x11 else None)
    except errors.PbsError as error:
        if error.code != errors.BAD_STATE[0]:
            raise
    except (_Left, OSError) as reason:
        with suppress(errors.PbsError):
            Session(patience_s=_DELETE_WITHIN_S).ask({"type": "delete", "jobs": [job_id]})
        cause = reason.number if isinstance(reason, _Left) else signal.SIGHUP
        raise errors.PbsError(128 + cause, f"job {job_id} is being deleted") from None
    finally:
        job.close()
        for number in _ENDING_SIGNALS:
            signal.signal(number, signal.SIG_DFL)


def _await_start(job: task_client.TaskClient, wakeups: int) -> None:
    said, said_at = "", 0.0
    while not job.tether.line:
        if wakeups in task_client.wait([job], [wakeups]):
            _take_signals(job, wakeups)
        job.connect()
        # A reason that only counts seconds would fill the screen.
        if job.why_not.rstrip("0123456789 s)") != said and time.monotonic() - said_at > 5:
            said, said_at = job.why_not.rstrip("0123456789 s)"), time.monotonic()
            say("qsub", job.why_not)


def _converse(job: task_client.TaskClient, wakeups: int, tunnels: x11.ScreenTunnels | None) -> None:
    input_open, end_again_at = True, 0.0
    while not job.tether.peer_gone:
        for kind, *fields in job.exchange():
            if kind == resumable_stream.EXIT:
                return
            if kind == resumable_stream.OUTPUT:
                task_client.write_out(1, fields[2])
            elif kind == resumable_stream.TUNNEL and tunnels:
                tunnels.obey(*fields)
        if job.tether.peer_gone:
            return
        reading = input_open and not job.tether.congested
        # A terminal has no lasting end of input, and a shell that is starting may swallow one.
        if not input_open and job.tether.drained and time.monotonic() >= end_again_at:
            job.tether.send(resumable_stream.INPUT, _END_OF_INPUT)
            end_again_at = time.monotonic() + _END_AGAIN_S
        most_s = 60 if input_open else _END_AGAIN_S
        ready = task_client.wait([job], [wakeups, *[0] * reading], most_s, tunnels)
        if tunnels:
            tunnels.move(ready)
        if wakeups in ready:
            _take_signals(job, wakeups)
        if reading and 0 in ready and (data := task_client.read_in(0)) is not None:
            if not job.tether.line and _INTERRUPT in data:
                raise _Left(signal.SIGINT)  # The only way out while the job cannot be reached.
            input_open = bool(data)
            job.tether.send(resumable_stream.INPUT, data or b"\n")


def _take_signals(job: task_client.TaskClient, wakeups: int) -> None:
    for number in os.read(wakeups, 4096):
        if number != signal.SIGWINCH:
            raise _Left(number)
        job.request["terminal"] = _size()
        job.tether.send(resumable_stream.RESIZE, *_size())


def _size() -> tuple[int, int]:
    for descriptor in range(3):
        with suppress(termios.error):
            return termios.tcgetwinsize(descriptor)
    return 24, 80


@contextmanager
def _raw_terminal() -> Iterator[None]:
    """Every key, Ctrl-C among them, goes to the job."""
    if not sys.stdin.isatty():
        yield
        return
    modes = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, modes)
