"""Looking at runs' processes from outside: measuring them, and killing what a shepherd cannot."""

import asyncio
import os
import signal
import time
from contextlib import suppress

import psutil

from torsion.model.run import Usage
from torsion.node.claims import Claim
from torsion.shepherd import processes
from torsion.shepherd.processes import TICKS_PER_S, Family, Process

_PROCESSES_PER_TURN = 40
_UNKILLABLE_AFTER_S = 15.0


async def survey() -> dict[int, Process]:
    """One reading of /proc serves every run. It gives way to other work as it goes."""
    found = {}
    for process in processes.everyone():
        found[process.pid] = process
        if len(found) % _PROCESSES_PER_TURN == 0:
            await asyncio.sleep(0)
    return found


def measure(members: list[Process], walltime_s: float, memory_limit_bytes: int) -> Usage:
    memory_kb = sum(process.resident_kb for process in members)
    if 0 < memory_limit_bytes < memory_kb * 1024:
        # Resident sizes count a shared page once for each process. Look closer before a kill.
        memory_kb = sum(map(_proportional_kb, members))
    cpu_s = sum(process.cpu_ticks for process in members) / TICKS_PER_S
    return Usage(walltime_s, cpu_s, memory_kb, sum(process.virtual_kb for process in members))


async def kill_run(claim: Claim, leader: tuple[int, float] | None) -> bool:
    """Kills the run's processes and then its shepherd. False if some would not die."""
    give_up_at = time.monotonic() + _UNKILLABLE_AFTER_S
    pause_s = 0.005
    while time.monotonic() < give_up_at:
        shepherd = processes.find(claim.shepherd_pid, claim.shepherd_start_ticks)
        # The shepherd goes last: while it lives, no orphan can get out from under it.
        doomed = await _members(claim, shepherd, leader) or list(filter(None, [shepherd]))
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
    claim: Claim, shepherd: Process | None, leader: tuple[int, float] | None
) -> list[Process]:
    everyone = await survey()
    family = Family(everyone.values())
    if shepherd:
        found = family.descendants(shepherd.pid)
    else:
        # The nursery kills these too, unless it died with the shepherd.
        roots = [
            process
            for process in everyone.values()
            if _is_leader(process, leader) or _has_cookie(process, claim)
        ]
        found = roots + [child for root in roots for child in family.descendants(root.pid)]
    return [process for process in found if not process.dead and process.pid != os.getpid()]


def _is_leader(process: Process, leader: tuple[int, float] | None) -> bool:
    return bool(
        leader and process.pid == leader[0] and process.start_ticks <= leader[1] * TICKS_PER_S
    )


def _has_cookie(process: Process, claim: Claim) -> bool:
    if not claim.cookie or process.start_ticks < claim.shepherd_start_ticks:
        return False
    with suppress(OSError), open(f"/proc/{process.pid}/environ", "rb") as file:
        return b"PBS_JOBCOOKIE=%s\0" % claim.cookie in file.read()
    return False


def _proportional_kb(process: Process) -> int:
    try:
        return psutil.Process(process.pid).memory_full_info().pss // 1024
    except psutil.NoSuchProcess:
        return 0
    except (psutil.Error, OSError):
        return process.resident_kb
