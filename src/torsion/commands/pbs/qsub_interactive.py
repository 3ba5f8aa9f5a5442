"""qsub -I: connecting this terminal to the job's."""

import os
import signal
import time
from contextlib import suppress

from torsion.client import task_client, x11
from torsion.client.session import Session
from torsion.client.task_client import TaskClient
from torsion.commands.common.command import say
from torsion.commands.common.terminal import CTRL_C, raw_terminal, terminal_size
from torsion.pbs import errors
from torsion.protocol.streams import resumable_stream
from torsion.system.descriptors import signal_pipe

_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_STDIN = 0
_STDOUT = 1
_CTRL_D = b"\x04"
_REPEAT_CTRL_D_S = 1.0
_IDLE_TIMEOUT_S = 60
_MIN_TIME_BETWEEN_REASONS_S = 5
_DELETE_PATIENCE_S = 5.0


class _UserLeft(Exception):
    """The user has hung up or given up, with this signal."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def check_display() -> None:
    """Raises PbsError unless this process can open a window, so that no job waits in vain."""
    x11.Display().check()


def attach_terminal(job_id: str, *, forwards_x11: bool = False) -> None:
    """Relays the job's terminal until it closes. If the user leaves first, the job is deleted."""
    signals = signal_pipe()
    for number in (*_ENDING_SIGNALS, signal.SIGWINCH):
        signal.signal(number, lambda *_: None)
    client = TaskClient(job_id, terminal=terminal_size())
    try:
        print(f"qsub: waiting for job {job_id} to start", flush=True)
        _await_start(client, signals)
        print(f"qsub: job {job_id} ready\n", flush=True)
        with raw_terminal():
            _relay(client, signals, x11.DisplayTunnels(client.stream) if forwards_x11 else None)
    except errors.PbsError as error:
        # This code means that the job has ended, which the caller reports.
        if error.code != errors.BAD_STATE[0]:
            raise
    except (_UserLeft, OSError) as error:
        with suppress(errors.PbsError):
            Session(patience_s=_DELETE_PATIENCE_S).ask({"type": "delete", "jobs": [job_id]})
        signal_number = error.signal_number if isinstance(error, _UserLeft) else signal.SIGHUP
        raise errors.PbsError(128 + signal_number, f"job {job_id} is being deleted") from None
    finally:
        client.close()
        for number in _ENDING_SIGNALS:
            signal.signal(number, signal.SIG_DFL)


def _await_start(client: TaskClient, signals: int) -> None:
    """Waits until the job's terminal is connected, and says meanwhile why the job waits."""
    last_reason, last_said_at = "", 0.0
    while not client.stream.connection:
        if signals in task_client.wait([client], [signals]):
            _handle_signals(client, signals)
        client.connect()
        # A reason that changes only in its count of seconds would fill the screen.
        reason = client.wait_reason.rstrip("0123456789 s)")
        if reason != last_reason and time.monotonic() - last_said_at > _MIN_TIME_BETWEEN_REASONS_S:
            last_reason, last_said_at = reason, time.monotonic()
            say("qsub", client.wait_reason)


def _relay(client: TaskClient, signals: int, tunnels: x11.DisplayTunnels | None) -> None:
    """Passes input, output and X11 traffic along until the job's terminal closes."""
    stream = client.stream
    input_is_open, next_ctrl_d_at = True, 0.0
    while not stream.peer_gone:
        for kind, *fields in client.exchange():
            if kind == resumable_stream.EXIT:
                return
            if kind == resumable_stream.OUTPUT:
                task_client.write_out(_STDOUT, fields[2])
            elif kind == resumable_stream.TUNNEL and tunnels:
                tunnels.handle(*fields)
        if stream.peer_gone:
            return
        wants_input = input_is_open and not stream.congested
        # A terminal has no lasting end of input, and a shell that is starting may swallow one.
        if not input_is_open and stream.drained and time.monotonic() >= next_ctrl_d_at:
            stream.send(resumable_stream.INPUT, _CTRL_D)
            next_ctrl_d_at = time.monotonic() + _REPEAT_CTRL_D_S
        readers = [signals, _STDIN] if wants_input else [signals]
        timeout_s = _IDLE_TIMEOUT_S if input_is_open else _REPEAT_CTRL_D_S
        ready = task_client.wait([client], readers, timeout_s, tunnels)
        if tunnels:
            tunnels.move(ready)
        if signals in ready:
            _handle_signals(client, signals)
        if wants_input and _STDIN in ready:
            input_is_open = _forward_input(client)


def _forward_input(client: TaskClient) -> bool:
    """Sends what the user has typed, and returns whether more may come."""
    data = task_client.read_in(_STDIN)
    if data is None:
        return True
    if not client.stream.connection and CTRL_C in data:
        raise _UserLeft(signal.SIGINT)  # It is the only way out while the job cannot be reached.
    client.stream.send(resumable_stream.INPUT, data or b"\n")
    return bool(data)


def _handle_signals(client: TaskClient, signals: int) -> None:
    for number in os.read(signals, 4096):
        if number != signal.SIGWINCH:
            raise _UserLeft(number)
        client.request["terminal"] = terminal_size()
        client.stream.send(resumable_stream.RESIZE, *terminal_size())
