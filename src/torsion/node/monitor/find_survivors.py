"""Finding a home's shepherds and jobs in /proc, for when a journal cannot name them."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from torsion.model.run import RunId
from torsion.node.monitor import process_usage
from torsion.node.monitor.journals import JournalClaim, JournalContents, JournalReader
from torsion.pbs import job_variables
from torsion.state_directory import StateDirectory
from torsion.system import processes
from torsion.system.processes import SHEPHERD_NAME, Process

log = logging.getLogger(__name__)
# A shepherd that has lost its pbs_mom looks at its journal twice a second, unless it is busy.
_REWRITE_WITHIN_S = 15.0
_POLL_S = 0.05
_OWN_MOUNTS = "/proc/self/ns/mnt"


async def await_journals(home: StateDirectory) -> None:
    """Returns when each shepherd of an earlier pbs_mom has a journal that names it, or is gone.

    A shepherd writes a damaged journal again. One that does not is killed, with its run.
    """
    claims, give_up_at = JournalReader(home.journal), time.monotonic() + _REWRITE_WITHIN_S
    unnamed = shepherds_of(home)
    while unnamed := _without_journal(unnamed, claims):
        all_stopped = all(shepherd.state == b"T" for shepherd in unnamed)
        if all_stopped or time.monotonic() > give_up_at:
            break
        await asyncio.sleep(_POLL_S)
    for shepherd in unnamed:
        log.warning("killing shepherd %d and its job, whose journal is damaged", shepherd.pid)
    await _kill_shepherds(unnamed)


async def kill_all_runs(home: StateDirectory) -> None:
    """For when pbs_mom is down. The home itself may be gone."""
    await _kill_shepherds(shepherds_of(home))
    if not os.path.isdir(home.mom_priv):
        return
    claims = JournalReader(home.journal)
    for run, boot, progress in claims.recover():
        if claims.is_since_reboot(boot) and progress.end is None:
            claim = progress.claim
            process_usage.stop_shepherd(claim)
            await process_usage.kill_run(claim, progress.leader, recogniser(home, run, claim))


def shepherds_of(home: StateDirectory) -> list[Process]:
    named = {
        process.pid: process
        for process in processes.all_processes()
        if process.name == SHEPHERD_NAME and not process.dead
    }
    # A shepherd's child has its name too, for a moment after the fork.
    return [
        process
        for process in named.values()
        if process.parent not in named and _is_shepherd_of(process, home)
    ]


def recogniser(home: StateDirectory, run: RunId, claim: JournalClaim) -> Callable[[Process], bool]:
    """Tells a run's processes by their variables, if the claim with its cookie is lost."""
    return lambda process: not claim.cookie and _run_of(process, home) == (run.number, run.attempt)


class Survivors:
    """What is alive of a home's runs. It reads /proc once, and only if it is asked."""

    def __init__(self, home: StateDirectory) -> None:
        self._home = home

    def has(self, run: RunId, claim: JournalClaim) -> bool:
        shepherd = (claim.shepherd_pid, claim.shepherd_start_ticks)
        return shepherd in self._shepherds or (run.number, run.attempt) in self._runs

    @cached_property
    def _shepherds(self) -> set[tuple[int, int]]:
        return {(shepherd.pid, shepherd.start_ticks) for shepherd in shepherds_of(self._home)}

    @cached_property
    def _runs(self) -> set[tuple[int, int] | None]:
        return {_run_of(process, self._home) for process in processes.all_processes()}


def _without_journal(shepherds: list[Process], claims: JournalReader) -> list[Process]:
    """Those that are still alive, as they are now."""
    if not shepherds:
        return []
    named = {
        (progress.claim.shepherd_pid, progress.claim.shepherd_start_ticks)
        for _, _, progress in claims.recover()
        if _can_go_on(progress)
    }
    unnamed = {(shepherd.pid, shepherd.start_ticks) for shepherd in shepherds} - named
    return [process for pid, ticks in unnamed if (process := processes.find(pid, ticks))]


def _can_go_on(progress: JournalContents) -> bool:
    """A run that has ended does not count, because its shepherd may have had another since."""
    return progress.end is None and (not progress.damage or progress.leader is not None)


async def _kill_shepherds(shepherds: list[Process]) -> None:
    claims = [
        JournalClaim(shepherd_pid=shepherd.pid, shepherd_start_ticks=shepherd.start_ticks)
        for shepherd in shepherds
    ]
    for claim in claims:
        process_usage.stop_shepherd(claim)
    await asyncio.gather(*(process_usage.kill_run(claim, None) for claim in claims))


def _is_shepherd_of(process: Process, home: StateDirectory) -> bool:
    """A shepherd has the command line of its nursery, which names pbs_mom's socket."""
    if processes.status(process.pid).get(b"Uid", [])[:1] != [b"%d" % os.geteuid()]:
        return False
    ending = home.shepherd_socket.removeprefix(home.path)
    return any(
        word.endswith(ending) and _is_home(process, word.removesuffix(ending), home)
        for word in _words_in(process, "cmdline")
    )


def _run_of(process: Process, home: StateDirectory) -> tuple[int, int] | None:
    """The job's number and the attempt, if its variables say that it belongs to a run here."""
    variables = dict(word.partition("=")[::2] for word in _words_in(process, "environ"))
    # Any user can set these, so only the home's own path is ever looked up.
    if variables.get("TORSION_HOME") != home.path:
        return None
    number = re.match(r"[0-9]{1,20}", variables.get(job_variables.JOB_ID.decode(), ""))
    attempt = re.fullmatch(r"[0-9]{1,20}", variables.get("TORSION_ATTEMPT", ""))
    if number and attempt and _is_home(process, home.path, home):
        return int(number[0]), int(attempt[0])
    return None


def _is_home(process: Process, path: str, home: StateDirectory) -> bool:
    """Whether the path names this home for that process, which may be in another container."""
    with suppress(OSError):
        if path == home.path and os.path.samefile(f"/proc/{process.pid}/ns/mnt", _OWN_MOUNTS):
            return True
        return os.path.samefile(f"/proc/{process.pid}/root{path}", home.path)
    return False


def _words_in(process: Process, file_name: str) -> list[str]:
    with suppress(OSError), open(f"/proc/{process.pid}/{file_name}", "rb") as file:
        return os.fsdecode(file.read()).split("\0")
    return []
