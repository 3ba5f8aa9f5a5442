"""Waiting for the readers of a script's last output, such as the gzip of `> >(gzip > file)`.

The shell does not wait for those, and killing them would cut their files short.
"""

import os
import stat
from contextlib import suppress

from torsion.shepherd.job import process_tree
from torsion.shepherd.job.wait_loop import WaitLoop
from torsion.system.clock import boot_clock
from torsion.system.processes import Process

_LOOK_EVERY_S = 0.2
# A process that does nothing for this long is not finishing anything.
_IDLE_AFTER_S = 2.0
_STARTS_WITHIN_S = 1.0


def let_finish(watch: WaitLoop, limit_s: float) -> None:
    """The walltime and orders to stop hold meanwhile."""
    busy_at = began_at = boot_clock()
    cpu_ticks = 0
    while not (watch.flock.empty or watch.verdict):
        members = [
            member for member in process_tree.members() if not (member.dead or member.is_helper)
        ]
        earlier_ticks, cpu_ticks = cpu_ticks, sum(member.cpu_ticks for member in members)
        now = boot_clock()
        if cpu_ticks != earlier_ticks or any(member.state == b"D" for member in members):
            busy_at = now
        if now > min(busy_at + _IDLE_AFTER_S, began_at + limit_s):
            return
        # A process that the script has only just forked may not have its pipe in place yet.
        is_early = now < began_at + _STARTS_WITHIN_S
        may_be_starting = is_early and any(member.state in (b"R", b"D") for member in members)
        if not (may_be_starting or _any_finishing(members)):
            return
        watch.until(lambda: watch.flock.empty, now + _LOOK_EVERY_S)


def _any_finishing(members: list[Process]) -> bool:
    """Whether one of them has a pipe for its input, to which none of them can write any more."""
    inputs, written = set(), set()
    for member in members:
        with suppress(OSError):
            for number in os.listdir(folder := f"/proc/{member.pid}/fd"):
                with suppress(FileNotFoundError):
                    target = os.readlink(f"{folder}/{number}")
                    # The link's own mode says how the file was opened.
                    if os.lstat(f"{folder}/{number}").st_mode & stat.S_IWUSR:
                        written.add(target)
                    elif number == "0" and target.startswith("pipe:"):
                        inputs.add(target)
    return bool(inputs - written)
