"""Finding a run's processes in /proc and killing them, when the run's shepherd cannot do that."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from torsion.node.monitor.journals import JournalClaim
from torsion.pbs import job_variables
from torsion.system import processes
from torsion.system.processes import TICKS_PER_S, Process, ProcessTable

_PROCESSES_BETWEEN_YIELDS = 40
_UNKILLABLE_AFTER_S = 15.0
_MIN_PAUSE_S = 0.005
_MAX_PAUSE_S = 1.0


async def read_all_processes() -> dict[int, Process]:
    """Returns every process on the machine by pid, and lets other tasks run while it reads."""
    by_pid = {}
    for process in processes.all_processes():
        by_pid[process.pid] = process
        if len(by_pid) % _PROCESSES_BETWEEN_YIELDS == 0:
            await asyncio.sleep(0)
    return by_pid


def stop_shepherd(claim: JournalClaim) -> Process | None:
    """Sends SIGSTOP to the run's shepherd, and returns the shepherd if it is alive.

    Call this before `kill_all`, or the shepherd would journal the kill as the job's own end.
    """
    shepherd = claim.find_shepherd()
    if shepherd:
        processes.send(shepherd, signal.SIGSTOP)
    return shepherd


async def kill_all(
    claim: JournalClaim,
    leader: tuple[int, float] | None,
    belongs: Callable[[Process], bool] = lambda process: False,
) -> bool:
    """Kills the run's processes and then its shepherd. Returns False if some would not die.

    `leader` is from the run's journal. `belongs` recognises the processes that a damaged journal
    cannot identify.
    """
    give_up_at = time.monotonic() + _UNKILLABLE_AFTER_S
    pause_s = _MIN_PAUSE_S
    while time.monotonic() < give_up_at:
        shepherd = claim.find_shepherd()
        targets = await _live_members(claim, shepherd, leader, belongs)
        # The shepherd is killed last, because it adopts the run's orphans while it lives.
        if not targets and shepherd:
            targets = [shepherd]
        if not targets:
            return True
        for process in targets:
            processes.send(process, signal.SIGKILL)
        await asyncio.sleep(pause_s)
        pause_s = min(pause_s * 2, _MAX_PAUSE_S)
    if shepherd := claim.find_shepherd():
        processes.send(shepherd, signal.SIGKILL)
    return False


async def _live_members(
    claim: JournalClaim,
    shepherd: Process | None,
    leader: tuple[int, float] | None,
    belongs: Callable[[Process], bool],
) -> list[Process]:
    by_pid = await read_all_processes()
    table = ProcessTable(by_pid.values())
    if shepherd:
        members = table.descendants(shepherd.pid)
    else:
        # The fork server kills these orphans too, unless it died together with the shepherd.
        roots = [
            process
            for process in by_pid.values()
            if _is_leader(process, leader) or _has_cookie(process, claim) or belongs(process)
        ]
        members = list(roots)
        for root in roots:
            members += table.descendants(root.pid)
    return [process for process in members if not process.dead and process.pid != os.getpid()]


def _is_leader(process: Process, leader: tuple[int, float] | None) -> bool:
    if leader is None:
        return False
    pid, started_by = leader
    # A process that started later has only reused the pid.
    return process.pid == pid and process.start_ticks <= started_by * TICKS_PER_S


def _has_cookie(process: Process, claim: JournalClaim) -> bool:
    """Returns whether the process has the run's secret cookie in its environment."""
    if not claim.cookie or process.start_ticks < claim.shepherd_start_ticks:
        return False
    with suppress(OSError), open(f"/proc/{process.pid}/environ", "rb") as file:
        return b"%s=%s\0" % (job_variables.COOKIE, claim.cookie) in file.read()
    return False
