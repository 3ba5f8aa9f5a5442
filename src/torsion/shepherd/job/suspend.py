"""Suspending all of a run's processes on this node with SIGSTOP, and resuming them."""

import signal
import time

from torsion.shepherd.job import process_tree
from torsion.system import processes
from torsion.system.processes import Process

_STOPPED_STATES = (b"T", b"t")
# The wait is short, because a process that is stuck in the kernel stops as soon as it comes out.
_STOP_WITHIN_S = 1.0
_PARENT_STOPS_WITHIN_S = 0.25
_POLL_S = 0.001

_ProcessKey = tuple[int, int]  # A pid and its start time.


class Freezer:
    """One suspension of a run.

    Parents stop first and continue last, so that no shell sees its child stop.
    """

    def __init__(self, spared_pid: int | None) -> None:
        self._spared_pid = spared_pid
        self._signalled: dict[_ProcessKey, Process] = {}  # The processes that this object stopped.
        self._frozen: list[_ProcessKey] = []  # Those, and the ones that were stopped already.

    def freeze(self) -> None:
        """Stops every process. It takes several rounds, since a process may fork as it stops."""
        give_up_at = time.monotonic() + _STOP_WITHIN_S
        while True:
            members = [
                process
                for process in process_tree.members()
                if process.pid != self._spared_pid and not process.dead
            ]
            self._frozen = [_key(process) for process in members]
            active = {process.pid: process for process in members if _is_active(process)}
            if not active:
                return
            for process in active.values():
                if parent := active.get(process.parent):
                    _await_stop(parent, min(give_up_at, time.monotonic() + _PARENT_STOPS_WITHIN_S))
                self._signalled.setdefault(_key(process), process)
                processes.send(process, signal.SIGSTOP)
            if time.monotonic() >= give_up_at:
                return
            time.sleep(_POLL_S)

    def enforce(self) -> None:
        """Stops the processes again if any has been continued.

        The job's owner could send SIGCONT from outside, and compute without slots or walltime.
        """
        for key in self._frozen:
            process = processes.find(*key)
            # A process that has gone may have left a child.
            if process is None or _is_active(process):
                self.freeze()
                return

    def thaw(self, new_cpus: list[int]) -> None:
        """Continues the processes that `freeze` stopped, on `new_cpus` unless that is empty."""
        if new_cpus:
            processes.pin_to_cpus(new_cpus)
            for process in process_tree.members():
                processes.move_to_cpus(process, new_cpus)
        for process in reversed(self._signalled.values()):
            processes.send(process, signal.SIGCONT)


def _key(process: Process) -> _ProcessKey:
    return process.pid, process.start_ticks


def _await_stop(process: Process, give_up_at: float) -> None:
    while time.monotonic() < give_up_at:
        current = processes.find(*_key(process))
        if current is None or not _is_active(current):
            return
        time.sleep(_POLL_S)


def _is_active(process: Process) -> bool:
    return process.state not in _STOPPED_STATES and not process.dead
