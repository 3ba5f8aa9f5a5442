"""All the processes of one run: reaping them, signalling them and killing them.

The process that executes the run is their subreaper. So all of them are its descendants, and it has
a child for as long as any of them is left.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress

from torsion.system import processes
from torsion.system.clock import boot_clock

UNKILLABLE_AFTER_S = 30.0
# Most jobs are one process group, and are gone this soon after a signal to the group. Only the
# other jobs cost a search of /proc.
_GROUP_DIES_WITHIN_S = 0.05
# A process such as the `tee` of `exec > >(tee log)` finishes its work just after the script.
_LEFTOVERS_FINISH_WITHIN_S = 0.2
# After SIGHUP, an attached shell gets this long to save its history.
_ATTACHED_EXIT_WITHIN_S = 0.1
# An attach server then gets this long to tell its client that the job has ended.
_ATTACH_SERVERS_EXIT_WITHIN_S = 0.3
# These commands pass a signal on to their tasks, which would then get it twice.
_SIGNAL_FORWARDERS = (b"pbsdsh", b"pbs_tmrsh")


def members() -> list[processes.Process]:
    """Returns the descendants of this process, with parents before their children."""
    return processes.ProcessTable(processes.all_processes()).descendants(os.getpid())


class ProcessTree:
    """What is known of a run's processes. Its leader is the login shell, and then the script."""

    def __init__(self, pause: Callable[[float], None]) -> None:
        self._pause = pause
        self.leader = 0
        self.leader_status: int | None = None  # Its wait status, once it has been reaped.
        self.empty = True
        self.cpu_s = 0.0  # Of the reaped processes.
        self.largest_kb = 0  # Of the reaped processes.
        self.watched_pids: set[int] = set()
        self.ended_pids: set[int] = set()  # Those of `watched_pids` that have been reaped.
        # The task servers of `torsion attach` that have not been reaped. What runs beneath them is
        # "attached": it shares the job's limits, but is not the job's own work.
        self.attach_server_pids: set[int] = set()
        self.leftover_count = 0  # How many processes had to be killed after the leader's own end.

    def set_leader(self, pid: int) -> None:
        self.leader = pid
        self.leader_status = None
        self.empty = False

    def watch(self, pid: int) -> None:
        """Adds a new child, whose end will show in `ended_pids`."""
        self.watched_pids.add(pid)
        self.empty = False

    def stop_watching(self, pid: int) -> None:
        self.watched_pids.discard(pid)
        self.ended_pids.discard(pid)

    def note_other_child(self) -> None:
        """Updates `empty` after something other than the leader may have started processes."""
        self.empty = False
        self.reap()

    def reap(self) -> None:
        """Reaps the children that have ended, without waiting for any."""
        try:
            while True:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
                if not pid:
                    return
                self.cpu_s += usage.ru_utime + usage.ru_stime
                self.largest_kb = max(self.largest_kb, usage.ru_maxrss)
                self.attach_server_pids.discard(pid)
                if pid in self.watched_pids:
                    self.ended_pids.add(pid)
                if pid == self.leader and self.leader_status is None:
                    self.leader_status = status
        except ChildProcessError:
            self.empty = True

    def own_members(self) -> list[processes.Process]:
        """Like `members`, but without the attach servers and the attached processes."""
        excluded_pids = set(self.attach_server_pids)
        own = []
        for process in members():
            if process.pid in excluded_pids or process.parent in excluded_pids:
                excluded_pids.add(process.pid)
            else:
                own.append(process)
        return own

    def signal_job(self, number: int, spared_pids: list[int]) -> None:
        """Sends a signal once to each of the job's own processes, parents first."""
        for process in self.own_members():
            if process.pid not in spared_pids and process.name not in _SIGNAL_FORWARDERS:
                with suppress(OSError):
                    processes.send(process, number)

    def signal_leader(self, number: int) -> None:
        # The leader's pid cannot be reused until the leader has been reaped.
        if self.leader and self.leader_status is None:
            with suppress(OSError):
                os.kill(self.leader, number)

    def end_attached(self) -> None:
        """Ends all that `torsion attach` has started, without waiting for the job's kill delay."""
        if not self.attach_server_pids:
            return
        self._signal_attach_servers(signal.SIGTERM, signal.SIGCONT)
        self._signal_attached(signal.SIGHUP, signal.SIGCONT)
        self._wait_for_attach_servers(_ATTACHED_EXIT_WITHIN_S)
        # The servers die last, because their orphans would look like the script's.
        give_up_at = boot_clock() + _ATTACH_SERVERS_EXIT_WITHIN_S
        while self.attach_server_pids and boot_clock() < give_up_at:
            self._signal_attached(signal.SIGKILL)
            self._wait_for_attach_servers(_GROUP_DIES_WITHIN_S)
        self._signal_attach_servers(signal.SIGKILL)
        self._wait_for_attach_servers(_GROUP_DIES_WITHIN_S)

    def terminate(self, kill_delay_s: float, *, hang_up: bool = False) -> None:
        """Sends SIGTERM to all the processes, and SIGKILL after the delay.

        Afterwards, `empty` is false only if some process could not be killed.
        """
        if self.leader_status is not None:
            self._wait_until_empty(boot_clock() + _LEFTOVERS_FINISH_WITHIN_S)
        if self.empty:
            return
        kill_at = boot_clock() + kill_delay_s
        if hang_up:
            signalled_count = self._signal_all(signal.SIGTERM, signal.SIGHUP, signal.SIGCONT)
        else:
            signalled_count = self._signal_all(signal.SIGTERM, signal.SIGCONT)
        if self.leader_status is not None:
            self.leftover_count += signalled_count
        self._wait_until_empty(kill_at)
        self.kill()

    def kill(self) -> None:
        """Sends SIGKILL again and again, until no process is left or the time is up."""
        give_up_at = boot_clock() + UNKILLABLE_AFTER_S
        interval_s = 0.01
        while not self.empty and boot_clock() < give_up_at:
            self._signal_all(signal.SIGKILL)
            self._wait_until_empty(boot_clock() + interval_s)
            interval_s = min(interval_s * 2, 1.0)

    def _signal_all(self, *numbers: signal.Signals) -> int:
        """Sends each signal once to each process.

        Returns how many of the job's processes a search of /proc found alive, if one was needed.
        """
        # The id of the leader's process group is safe to use only until the leader is reaped.
        group = self.leader if self.leader_status is None else None
        if group:
            with suppress(ProcessLookupError, PermissionError):
                for number in numbers:
                    os.killpg(group, number)
            self._wait_until_empty(boot_clock() + _GROUP_DIES_WITHIN_S)
        if self.empty:
            return 0
        found = members()
        for process in found:
            if process.group != group:
                for number in numbers:
                    processes.send(process, number)
        return sum(not (process.is_helper or process.dead) for process in found)

    def _signal_attach_servers(self, *numbers: signal.Signals) -> None:
        # Their pids cannot be reused, because they have not been reaped.
        for pid in self.attach_server_pids:
            for number in numbers:
                os.kill(pid, number)

    def _signal_attached(self, *numbers: signal.Signals) -> None:
        table = processes.ProcessTable(processes.all_processes())
        for pid in self.attach_server_pids:
            for process in table.descendants(pid):
                for number in numbers:
                    processes.send(process, number)

    def _wait_for_attach_servers(self, seconds: float) -> None:
        self._wait_until(lambda: not self.attach_server_pids, boot_clock() + seconds)

    def _wait_until_empty(self, give_up_at: float) -> None:
        self._wait_until(lambda: self.empty, give_up_at)

    def _wait_until(self, is_done: Callable[[], bool], give_up_at: float) -> None:
        while not is_done() and (left_s := give_up_at - boot_clock()) > 0:
            self._pause(left_s)
            self.reap()
