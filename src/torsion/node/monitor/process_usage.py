"""Measuring the CPU time and memory of running jobs, by reading /proc."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from torsion.model.run import RunId, Usage
from torsion.node import events
from torsion.node.host_info import HostInfo
from torsion.node.monitor.journals import JournalClaim
from torsion.node.monitor.run_processes import read_all_processes
from torsion.node.monitor.supervised_run import SupervisedRun
from torsion.system import cgroups, processes
from torsion.system.clock import boot_clock
from torsion.system.processes import EXECUTOR_NAME, TICKS_PER_S, Process, ProcessTable

_MIN_PAUSE_S = 1.0
_MAX_PAUSE_S = 10.0
_MIN_RUN_AGE_S = 0.5
# With many processes the pause grows, so that measuring takes only this share of the time.
_MAX_TIME_SHARE = 0.02
# These lines in /proc give the memory that the kernel cannot take back. The proportional sizes
# divide a shared page among the processes that share it.
_PROPORTIONAL_FIELDS = (b"Pss_Anon:", b"Pss_Shmem:")
_RESIDENT_FIELDS = (b"RssAnon:", b"RssShmem:")


class UsageSampler:
    """Emits a UsageSampled event for each run about once a second.

    It also notices a shepherd that has been stopped by a signal, and so cannot watch its run.
    """

    def __init__(
        self, host: HostInfo, runs: dict[RunId, SupervisedRun], emit: Callable[[events.Event], None]
    ) -> None:
        """`runs` is the supervisor's own table, which changes as runs come and go."""
        self._host = host
        self._runs = runs
        self._emit = emit

    async def sample_forever(self) -> None:
        pause_s = _MIN_PAUSE_S
        while True:
            await asyncio.sleep(pause_s)
            began_before = boot_clock() - _MIN_RUN_AGE_S
            run_ids = [run_id for run_id, run in self._runs.items() if run.since < began_before]
            cpu_before_s = time.process_time()
            if run_ids:
                self._sample(run_ids, await read_all_processes())
            cost_s = time.process_time() - cpu_before_s
            pause_s = max(_MIN_PAUSE_S, min(_MAX_PAUSE_S, cost_s / _MAX_TIME_SHARE))

    def _sample(self, run_ids: list[RunId], by_pid: dict[int, Process]) -> None:
        table = ProcessTable(by_pid.values())
        now = boot_clock()
        for run_id in run_ids:
            run = self._runs.get(run_id)
            if run is None:
                continue
            shepherd = by_pid.get(run.claim.shepherd_pid)
            if shepherd is None or shepherd.start_ticks != run.claim.shepherd_start_ticks:
                continue
            # It takes two samples in a row, so that pausing the whole system harms nothing.
            is_stopped = shepherd.state == b"T"
            if is_stopped and run.shepherd_was_stopped:
                self._emit(events.ShepherdFailed(run_id, "stopped"))
            run.shepherd_was_stopped = is_stopped
            members = _job_processes(table, run.claim)
            self._emit(self._measure(run_id, run.claim, members, run.used_walltime_s(now)))

    def _measure(
        self, run_id: RunId, claim: JournalClaim, members: list[Process], walltime_s: float
    ) -> events.UsageSampled:
        users_processes = [process for process in members if not process.is_helper]
        virtual_kb = sum(process.virtual_kb for process in users_processes)
        # An executor's CPU time includes that of earlier runs.
        cpu_ticks = sum(process.cpu_ticks for process in members if process.name != EXECUTOR_NAME)
        memory_kb = sum(process.resident_kb for process in users_processes)
        if claim.contained:
            reported_kb = 0  # The shepherd reports a better figure, from the run's cgroup.
        elif 0 < claim.limits.memory_bytes < memory_kb * 1024:
            # Resident sizes count mapped files, and count a shared page once for each process. So
            # a run that seems to be over its limit is measured again, more slowly and exactly.
            reported_kb = sum(_proportional_kb(process) for process in users_processes)
        else:
            reported_kb = memory_kb
        held_bytes = memory_kb * 1024
        if claim.limits.memory_bytes or claim.contained:
            held_bytes = _held_bytes(members, claim, self._host.cgroups)
        usage = Usage(walltime_s, cpu_ticks / TICKS_PER_S, reported_kb, virtual_kb)
        present_kb = held_bytes >> 10 if claim.contained else reported_kb
        return events.UsageSampled(run_id, usage, held_bytes=held_bytes, memory_kb=present_kb)


def _job_processes(table: ProcessTable, claim: JournalClaim) -> list[Process]:
    """Returns the shepherd's descendants, without a checkpoint worker and its children."""
    if not claim.scratch:
        return table.descendants(claim.shepherd_pid)
    members = []
    for child in table.children(claim.shepherd_pid):
        if child.name != processes.CHECKPOINT_WORKER_NAME:
            members += [child, *table.descendants(child.pid)]
    return members


def _held_bytes(
    members: list[Process], claim: JournalClaim, layout: cgroups.CgroupLayout | None
) -> int:
    """Returns the memory that a run holds at this moment, and that the kernel cannot take back."""
    if claim.contained and layout:
        name = cgroups.group_name(layout, claim.shepherd_pid, claim.shepherd_start_ticks)
        with suppress(OSError):
            return cgroups.memory_held(f"{layout.memory}/{name}")
    names = [field.rstrip(b":") for field in _RESIDENT_FIELDS]
    held_kb = 0
    for process in members:
        status = processes.status(process.pid)
        held_kb += sum(int(status[name][0]) for name in names if name in status)
    return held_kb * 1024


def _proportional_kb(process: Process) -> int:
    """Returns the process's share of the memory that the kernel cannot take back."""
    for name, fields in (("smaps_rollup", _PROPORTIONAL_FIELDS), ("status", _RESIDENT_FIELDS)):
        with suppress(OSError), open(f"/proc/{process.pid}/{name}", "rb") as file:
            if sizes_kb := [int(line.split()[1]) for line in file if line.startswith(fields)]:
                return sum(sizes_kb)
    return process.resident_kb if processes.find(process.pid, process.start_ticks) else 0
