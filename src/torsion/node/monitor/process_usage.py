"""Looking at runs' processes from outside: measuring them, and killing what a shepherd cannot."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from torsion.model.run import Usage
from torsion.node.monitor.journals import JournalClaim
from torsion.pbs import job_variables
from torsion.system import cgroups, processes
from torsion.system.processes import EXECUTOR_NAME, TICKS_PER_S, Process, ProcessTable

_PROCESSES_PER_TURN = 40
_UNKILLABLE_AFTER_S = 15.0
_SHARES, _SIZES = (b"Pss_Anon:", b"Pss_Shmem:"), (b"RssAnon:", b"RssShmem:")


async def survey() -> dict[int, Process]:
    """One reading of /proc serves every run. It gives way to other work as it goes."""
    found = {}
    for process in processes.all_processes():
        found[process.pid] = process
        if len(found) % _PROCESSES_PER_TURN == 0:
            await asyncio.sleep(0)
    return found


def members_beneath(family: ProcessTable, shepherd: int, claim: JournalClaim) -> list[Process]:
    """The work on an image is not the job's."""
    if not claim.scratch:
        return family.descendants(shepherd)
    children = [
        it for it in family.children(shepherd) if it.name != processes.CHECKPOINT_WORKER_NAME
    ]
    return children + [it for child in children for it in family.descendants(child.pid)]


def measure(members: list[Process], walltime_s: float, memory_limit_bytes: int) -> Usage:
    memory_kb = sum(process.resident_kb for process in members if not process.is_helper)
    if 0 < memory_limit_bytes < memory_kb * 1024:
        # Resident sizes count mapped files, and a shared page once for each process.
        memory_kb = sum(_held_kb(process) for process in members if not process.is_helper)
    # A deputy's figure includes earlier runs.
    cpu_s = sum(it.cpu_ticks for it in members if it.name != EXECUTOR_NAME) / TICKS_PER_S
    virtual_kb = sum(process.virtual_kb for process in members if not process.is_helper)
    return Usage(walltime_s, cpu_s, memory_kb, virtual_kb)


def held_bytes(
    members: list[Process], claim: JournalClaim, layout: cgroups.CgroupLayout | None
) -> int:
    """The memory that a run holds just now, and that the kernel cannot take back."""
    if claim.contained and layout:
        name = cgroups.group_name(layout, claim.shepherd_pid, claim.shepherd_start_ticks)
        with suppress(OSError):
            return cgroups.memory_held(f"{layout.memory}/{name}")
    statuses = (processes.status(process.pid) for process in members)
    names = [name.rstrip(b":") for name in _SIZES]
    return (
        sum(int(status[name][0]) for status in statuses for name in names if name in status) << 10
    )


def stop_shepherd(claim: JournalClaim) -> Process | None:
    """Before a kill from outside, which it would journal as the way that the job ended."""
    if shepherd := processes.find(claim.shepherd_pid, claim.shepherd_start_ticks):
        processes.send(shepherd, signal.SIGSTOP)
    return shepherd


async def kill_run(
    claim: JournalClaim,
    leader: tuple[int, float] | None,
    belongs: Callable[[Process], bool] = lambda process: False,
) -> bool:
    """Kills the run's processes and then its shepherd. False if some would not die.

    `belongs` recognises processes that a damaged journal cannot name.
    """
    give_up_at = time.monotonic() + _UNKILLABLE_AFTER_S
    pause_s = 0.005
    while time.monotonic() < give_up_at:
        shepherd = processes.find(claim.shepherd_pid, claim.shepherd_start_ticks)
        # The shepherd goes last: while it lives, no orphan can get out from under it.
        doomed = await _members(claim, shepherd, leader, belongs) or list(filter(None, [shepherd]))
        if not doomed:
            return True
        for process in doomed:
            processes.send(process, signal.SIGKILL)
        await asyncio.sleep(pause_s)
        pause_s = min(pause_s * 2, 1.0)
    if shepherd := processes.find(claim.shepherd_pid, claim.shepherd_start_ticks):
        processes.send(shepherd, signal.SIGKILL)
    return False


async def _members(
    claim: JournalClaim,
    shepherd: Process | None,
    leader: tuple[int, float] | None,
    belongs: Callable[[Process], bool],
) -> list[Process]:
    everyone = await survey()
    family = ProcessTable(everyone.values())
    if shepherd:
        found = family.descendants(shepherd.pid)
    else:
        # The nursery kills these too, unless it died with the shepherd.
        roots = [
            process
            for process in everyone.values()
            if _is_leader(process, leader) or _has_cookie(process, claim) or belongs(process)
        ]
        found = roots + [child for root in roots for child in family.descendants(root.pid)]
    return [process for process in found if not process.dead and process.pid != os.getpid()]


def _is_leader(process: Process, leader: tuple[int, float] | None) -> bool:
    return bool(
        leader and process.pid == leader[0] and process.start_ticks <= leader[1] * TICKS_PER_S
    )


def _has_cookie(process: Process, claim: JournalClaim) -> bool:
    if not claim.cookie or process.start_ticks < claim.shepherd_start_ticks:
        return False
    with suppress(OSError), open(f"/proc/{process.pid}/environ", "rb") as file:
        return b"%s=%s\0" % (job_variables.COOKIE, claim.cookie) in file.read()
    return False


def _held_kb(process: Process) -> int:
    """Its share of the memory that the kernel cannot take back."""
    for name, fields in (("smaps_rollup", _SHARES), ("status", _SIZES)):
        with suppress(OSError), open(f"/proc/{process.pid}/{name}", "rb") as file:
            if sizes := [int(line.split()[1]) for line in file if line.startswith(fields)]:
                return sum(sizes)
    return process.resident_kb if processes.find(process.pid, process.start_ticks) else 0
