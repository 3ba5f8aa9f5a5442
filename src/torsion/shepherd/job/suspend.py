"""Stopping all of a run's processes on this node, and letting them go on."""

import signal
import time

from torsion.shepherd.job import process_tree
from torsion.system import processes
from torsion.system.processes import Process

_STOPPED = (b"T", b"t")
# One that is stuck in the kernel stops as soon as it comes out.
_STOP_WITHIN_S, _PARENT_STOPS_WITHIN_S = 1.0, 0.25
_LOOK_EVERY_S = 0.001

_Key = tuple[int, int]  # A pid and its start time.


class Freezer:
    """Parents stop first and go on last, so that no shell sees its child stop."""

    def __init__(self, spared: int | None) -> None:
        self._spared = spared
        self._stopped: dict[_Key, Process] = {}
        self._at_rest: list[_Key] = []  # With those that were stopped already.

    def freeze(self) -> None:
        """Again and again, for a process may fork before it stops."""
        give_up_at = time.monotonic() + _STOP_WITHIN_S
        while True:
            members = [
                it for it in process_tree.members() if it.pid != self._spared and not it.dead
            ]
            self._at_rest = list(map(_key, members))
            if not (moving := {it.pid: it for it in members if _moves(it)}):
                return
            for process in moving.values():
                if parent := moving.get(process.parent):
                    _await_stop(parent, min(give_up_at, time.monotonic() + _PARENT_STOPS_WITHIN_S))
                self._stopped.setdefault(_key(process), process)
                processes.send(process, signal.SIGSTOP)
            if time.monotonic() >= give_up_at:
                return
            time.sleep(_LOOK_EVERY_S)

    def enforce(self) -> None:
        """Its owner could send CONT from outside, and compute without slots or walltime."""
        found = (processes.find(*key) for key in self._at_rest)
        # One that has gone may have left a child.
        if any(it is None or _moves(it) for it in found):
            self.freeze()

    def thaw(self, cpus: list[int]) -> None:
        """Those that were stopped already stay so. `cpus` is empty if they are the same."""
        if cpus:
            processes.pin(cpus)
            for process in process_tree.members():
                processes.move(process, cpus)
        for process in reversed(self._stopped.values()):
            processes.send(process, signal.SIGCONT)


def _key(process: Process) -> _Key:
    return process.pid, process.start_ticks


def _await_stop(process: Process, give_up_at: float) -> None:
    while time.monotonic() < give_up_at and (found := processes.find(*_key(process))):
        if not _moves(found):
            return
        time.sleep(_LOOK_EVERY_S)


def _moves(process: Process) -> bool:
    return process.state not in _STOPPED and not process.dead
