"""Stopping all of a run's processes on this node, and letting them go on."""

import signal
import time

from torsion.shepherd import flock, processes
from torsion.shepherd.processes import Process

_STOPPED = (b"T", b"t")
# One that is stuck in the kernel stops as soon as it comes out.
_STOP_WITHIN_S = 1.0


class Freezer:
    """Parents stop first and go on last, so that no shell sees its child stop."""

    def __init__(self, spared: int | None) -> None:
        self._spared = spared
        self._stopped: dict[tuple[int, int], Process] = {}

    def freeze(self) -> None:
        """Again and again, for a process may fork before it stops."""
        give_up_at = time.monotonic() + _STOP_WITHIN_S
        while time.monotonic() < give_up_at:
            moving = [it for it in flock.members() if it.pid != self._spared and _moves(it)]
            if not moving:
                return
            for process in moving:
                self._stopped.setdefault((process.pid, process.start_ticks), process)
                processes.send(process, signal.SIGSTOP)
            time.sleep(0.002)

    def enforce(self) -> None:
        """Its owner could send CONT from outside, and compute without slots or walltime."""
        if any((found := processes.find(*key)) and _moves(found) for key in self._stopped):
            self.freeze()

    def thaw(self, cpus: list[int]) -> None:
        """Those that were stopped already stay so. `cpus` is empty if they are the same."""
        if cpus:
            processes.pin(cpus)
            for process in flock.members():
                processes.move(process, cpus)
        for process in reversed(self._stopped.values()):
            processes.send(process, signal.SIGCONT)


def _moves(process: Process) -> bool:
    return process.state not in _STOPPED and not process.dead
