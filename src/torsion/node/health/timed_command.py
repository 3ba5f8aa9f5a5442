"""Running a health check's command with a time limit, without blocking the event loop."""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import Callable
from typing import NamedTuple

from torsion.pbs.escaping import one_line

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MIN_POLL_S = 0.002
_MAX_POLL_S = 0.05
_KEPT_OUTPUT_BYTES = 64 * 1024  # From each end of a long output.


class CommandResult(NamedTuple):
    """How a command ended, and what it printed."""

    exit_code: int | None  # None if the command was killed for taking too long.
    lines: list[str]


async def run(
    command: list[str], limit_s: float, on_timeout: Callable[[list[str]], None]
) -> CommandResult:
    """Runs the command. At the limit, it calls `on_timeout` with the output so far and kills it.

    It returns only when the process is gone, so that processes which cannot die do not pile up.
    """
    give_up_at = time.monotonic() + limit_s
    process = subprocess.Popen(
        command,
        env=os.environ | {"PATH": SYSTEM_PATH},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    assert process.stdout is not None
    os.set_blocking(process.stdout.fileno(), False)
    output = b""
    timed_out = False
    pause_s = _MIN_POLL_S
    try:
        while True:
            exit_code = process.poll()
            output += process.stdout.read() or b""
            if len(output) > 2 * _KEPT_OUTPUT_BYTES:
                # A script's error line comes first, and the file system probe's result comes last.
                output = output[:_KEPT_OUTPUT_BYTES] + output[-_KEPT_OUTPUT_BYTES:]
            if exit_code is not None:
                return CommandResult(None if timed_out else exit_code, _lines(output))
            if not timed_out and time.monotonic() > give_up_at:
                timed_out = True
                on_timeout(_lines(output))
                os.killpg(process.pid, signal.SIGKILL)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _MAX_POLL_S)
    finally:
        process.stdout.close()
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def _lines(output: bytes) -> list[str]:
    return [one_line(line) for line in output.splitlines()]
