"""Waiting for the readers of a script's last output, such as the gzip of `> >(gzip > file)`.

The shell does not wait for such processes, and killing them would cut their files short.
"""

import os
import stat
from contextlib import suppress

from torsion.shepherd.job import process_tree
from torsion.shepherd.job.wait_loop import WaitLoop
from torsion.system.clock import boot_clock
from torsion.system.processes import Process

_POLL_S = 0.2
# A process that does nothing for this long is not finishing anything.
_IDLE_AFTER_S = 2.0
# A process that the script has only just forked may not have its pipe in place yet.
_STARTS_WITHIN_S = 1.0


def wait_for_readers(loop: WaitLoop, limit_s: float) -> None:
    """Waits while a reader is at work. The walltime and requests to stop still apply."""
    began_at = boot_clock()
    busy_at = began_at
    earlier_cpu_ticks = 0
    while not (loop.process_tree.empty or loop.kill_reason):
        members = [
            member for member in process_tree.members() if not (member.dead or member.is_helper)
        ]
        cpu_ticks = sum(member.cpu_ticks for member in members)
        now = boot_clock()
        if cpu_ticks != earlier_cpu_ticks or any(member.state == b"D" for member in members):
            busy_at = now
        earlier_cpu_ticks = cpu_ticks
        if now > min(busy_at + _IDLE_AFTER_S, began_at + limit_s):
            return
        is_early = now < began_at + _STARTS_WITHIN_S
        may_be_starting = is_early and any(member.state in (b"R", b"D") for member in members)
        if not (may_be_starting or _any_is_draining_a_pipe(members)):
            return
        loop.wait_until(lambda: loop.process_tree.empty, now + _POLL_S)


def _any_is_draining_a_pipe(members: list[Process]) -> bool:
    """Whether the standard input of one process is a pipe to which none of them can write."""
    input_pipes = set()
    written_files = set()
    for member in members:
        directory = f"/proc/{member.pid}/fd"
        with suppress(OSError):
            for number in os.listdir(directory):
                with suppress(FileNotFoundError):
                    target = os.readlink(f"{directory}/{number}")
                    # The mode of the link itself says how the file was opened.
                    if os.lstat(f"{directory}/{number}").st_mode & stat.S_IWUSR:
                        written_files.add(target)
                    elif number == "0" and target.startswith("pipe:"):
                        input_pipes.add(target)
    return bool(input_pipes - written_files)
