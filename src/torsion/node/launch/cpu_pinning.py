"""Which CPUs each run is held to.

A shared node has its machine to itself, so each slot has a fixed CPU. Personal clusters may share a
workstation, so they lock each CPU that they use. The lock is a name in the abstract socket
namespace, which every user sees, which needs no file, and which ends with its process.
"""

import os
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain

from torsion.model.run import RunId


class CpuPinning:
    def __init__(self, slot_count: Callable[[], int], *, shared: bool) -> None:
        self._slot_count = slot_count
        self._shared = shared
        allowed = sorted(os.sched_getaffinity(0))
        first_threads = [cpu for cpu in allowed if not _is_extra_thread(cpu)]
        # One thread of each core comes first, so a node with a slot for each core uses them all.
        self.cpus = list(dict.fromkeys(first_threads + allowed))
        self.cores = len(first_threads) or len(allowed)
        self._locks: dict[int, socket.socket] = {}
        self._held: dict[RunId, list[int]] = {}

    @property
    def is_possible(self) -> bool:
        return self._slot_count() <= len(self.cpus)

    def take(self, run: RunId, slots: tuple[int, ...]) -> list[int]:
        """The run's CPUs. Empty, which means all, if there are too few to give it its own."""
        if not self.is_possible:
            return []
        usual = sorted(self.cpus[slot] for slot in slots if slot < len(self.cpus))
        if self._shared:
            return usual
        if run not in self._held:
            # Shepherds are reused by slot, so the usual CPUs save moving one.
            self._lock(run, chain(usual, self.cpus), len(slots))
        return self._held.get(run, [])

    def move(self, run: RunId, turn: int, slots: tuple[int, ...]) -> list[int]:
        """The CPUs of a run that is being resumed. One that is being suspended gives its own up."""
        if turn % 2:
            self.release(run)
            return []
        return self.take(run, slots) or sorted(self.cpus)

    def restore(self, run: RunId, cpus: tuple[int, ...]) -> None:
        """Locks again what a run had under an earlier pbs_mom."""
        if cpus and not self._shared:
            self._lock(run, cpus, len(cpus))

    def release(self, run: RunId) -> None:
        for cpu in self._held.pop(run, ()):
            self._locks.pop(cpu).close()

    def _lock(self, run: RunId, candidates: Iterable[int], count: int) -> None:
        """Takes so many of these CPUs, or none."""
        held = self._held[run] = []
        for cpu in candidates:
            if cpu not in self._locks and (lock := _try_lock(cpu)):
                self._locks[cpu] = lock
                held.append(cpu)
                if len(held) == count:
                    held.sort()
                    return
        self.release(run)


def _try_lock(cpu: int) -> socket.socket | None:
    """The socket never listens, so nobody can connect to it."""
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
    path = f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
    with suppress(OSError, ValueError), open(path) as file:
        return cpu != int(file.read().replace("-", ",").split(",")[0])
    return False
