"""Choosing the CPUs to which each run is pinned.

A node of a shared cluster has its machine to itself, so each slot has a fixed CPU. Personal
clusters may share a workstation, so they lock each CPU that they use. The lock is a name in the
abstract socket namespace, which every user sees, which needs no file, and which is released when
its process ends.
"""

import os
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain

from torsion.model.run import RunId


class CpuPinning:
    """Maps the slots of this node's runs to CPUs."""

    def __init__(self, slot_count: Callable[[], int], *, shared: bool) -> None:
        self._slot_count = slot_count
        self._shared = shared
        allowed = sorted(os.sched_getaffinity(0))
        first_threads = [cpu for cpu in allowed if not _is_extra_thread(cpu)]
        # One thread of each core comes first, so a node with a slot for each core uses them all.
        self.cpus = list(dict.fromkeys(first_threads + allowed))
        self.cores = len(first_threads) or len(allowed)
        self._lock_by_cpu: dict[int, socket.socket] = {}
        self._cpus_by_run: dict[RunId, list[int]] = {}

    @property
    def is_possible(self) -> bool:
        """Whether there is a CPU for each slot."""
        return self._slot_count() <= len(self.cpus)

    def take(self, run: RunId, slots: tuple[int, ...]) -> list[int]:
        """Returns the run's own CPUs. If there are too few, it returns [], which means all CPUs."""
        if not self.is_possible:
            return []
        usual_cpus = sorted(self.cpus[slot] for slot in slots if slot < len(self.cpus))
        if self._shared:
            return usual_cpus
        if run not in self._cpus_by_run:
            # Shepherds are reused by slot, so trying the usual CPUs first saves moving a shepherd.
            self._lock(run, chain(usual_cpus, self.cpus), len(slots))
        return self._cpus_by_run.get(run, [])

    def suspend_or_resume(
        self, run: RunId, suspension_serial: int, slots: tuple[int, ...]
    ) -> list[int]:
        """Releases the CPUs of a run that is being suspended, or returns CPUs to resume it on."""
        is_suspension = suspension_serial % 2 == 1
        if is_suspension:
            self.release(run)
            return []
        return self.take(run, slots) or sorted(self.cpus)

    def restore(self, run: RunId, cpus: tuple[int, ...]) -> None:
        """Locks the CPUs again that a run had under an earlier pbs_mom."""
        if cpus and not self._shared:
            self._lock(run, cpus, len(cpus))

    def release(self, run: RunId) -> None:
        for cpu in self._cpus_by_run.pop(run, ()):
            self._lock_by_cpu.pop(cpu).close()

    def _lock(self, run: RunId, candidates: Iterable[int], count: int) -> None:
        """Locks `count` of the candidate CPUs for the run, or none if too few are free."""
        locked: list[int] = []
        self._cpus_by_run[run] = locked
        for cpu in candidates:
            if cpu not in self._lock_by_cpu and (lock := _try_lock(cpu)):
                self._lock_by_cpu[cpu] = lock
                locked.append(cpu)
                if len(locked) == count:
                    locked.sort()
                    return
        self.release(run)


def _try_lock(cpu: int) -> socket.socket | None:
    """Returns a socket that holds the CPU's lock. It never listens, so nobody can connect to it."""
    try:
        lock = socket.socket(socket.AF_UNIX)
    except OSError:
        return None
    try:
        lock.bind(f"\0torsion-cpu-{cpu}")
    except OSError:
        lock.close()
        return None
    return lock


def _is_extra_thread(cpu: int) -> bool:
    """Returns whether the CPU is a hardware thread of a core, and is not that core's first."""
    path = f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
    with suppress(OSError, ValueError), open(path) as file:
        first_sibling = file.read().replace("-", ",").split(",")[0]
        return cpu != int(first_sibling)
    return False
