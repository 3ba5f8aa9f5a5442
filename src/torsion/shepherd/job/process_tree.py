"""All the processes of one run. As their subreaper, the shepherd has a child while any is left."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress

from torsion.system import processes
from torsion.system.clock import boot_clock

# Most jobs are one process group, and are gone by now. Only the rest cost a search of /proc.
_GROUP_DIES_WITHIN_S = 0.05
# For the likes of `exec > >(tee log)`, which finish their work just after the script.
_STRAGGLERS_FINISH_WITHIN_S = 0.2
UNKILLABLE_AFTER_S = 30.0


def members() -> list[processes.Process]:
    """Parents first."""
    return processes.ProcessTable(processes.all_processes()).descendants(os.getpid())


class ProcessTree:
    def __init__(self, pause: Callable[[float], None]) -> None:
        self._pause = pause
        self.leader = 0
        self.leader_status: int | None = None
        self.empty = True
        self.cpu_s = 0.0
        self.largest_kb = 0
        self.ended: set[int] = set()  # Of the pids in `watched`.
        self.watched: set[int] = set()
        self.stragglers = 0  # How many were still running after the leader's own end.

    def follow(self, pid: int) -> None:
        self.leader, self.leader_status, self.empty = pid, None, False

    def look_for_more(self) -> None:
        """After starting something that is not the leader."""
        self.empty = False
        self.reap()

    def reap(self) -> None:
        try:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                self.cpu_s += usage.ru_utime + usage.ru_stime
                self.largest_kb = max(self.largest_kb, usage.ru_maxrss)
                if pid in self.watched:
                    self.ended.add(pid)
                if pid == self.leader and self.leader_status is None:
                    self.leader_status = status
        except ChildProcessError:
            self.empty = True

    def deliver(self, number: int, keepers: list[int]) -> None:
        """Once to each of the job's own processes, parents first."""
        for process in members():
            if process.pid not in keepers and process.name not in processes.TASK_COMMANDS:
                with suppress(OSError):
                    processes.send(process, number)

    def signal_leader(self, number: int) -> None:
        """Its pid is safe to use until it has been reaped."""
        if self.leader and self.leader_status is None:
            with suppress(OSError):
                os.kill(self.leader, number)

    def clear(self, kill_delay_s: float, *, hang_up: bool = False) -> None:
        """TERM, then KILL after the delay. Returns with `empty` false only if that did not work."""
        if self.leader_status is not None:
            self._wait_until(boot_clock() + _STRAGGLERS_FINISH_WITHIN_S)
        if self.empty:
            return
        kill_at = boot_clock() + kill_delay_s
        signalled = self._signal_all(signal.SIGTERM, *[signal.SIGHUP] * hang_up, signal.SIGCONT)
        if self.leader_status is not None:
            self.stragglers += signalled
        self._wait_until(kill_at)
        self.kill()

    def kill(self) -> None:
        give_up_at = boot_clock() + UNKILLABLE_AFTER_S
        interval_s = 0.01
        while not self.empty and boot_clock() < give_up_at:
            self._signal_all(signal.SIGKILL)
            self._wait_until(boot_clock() + interval_s)
            interval_s = min(interval_s * 2, 1.0)

    def _signal_all(self, *numbers: signal.Signals) -> int:
        """Each process gets each signal once. Returns how many had to be searched for."""
        # The group's id is safe to use only while its leader's pid is still ours to reap.
        group = self.leader if self.leader_status is None else None
        if group:
            with suppress(ProcessLookupError, PermissionError):
                for number in numbers:
                    os.killpg(group, number)
            self._wait_until(boot_clock() + _GROUP_DIES_WITHIN_S)
        if self.empty:
            return 0
        found = members()
        for process in found:
            if process.group != group:
                for number in numbers:
                    processes.send(process, number)
        return sum(not (process.is_helper or process.dead) for process in found)

    def _wait_until(self, moment: float) -> None:
        while not self.empty and (left_s := moment - boot_clock()) > 0:
            self._pause(left_s)
            self.reap()
