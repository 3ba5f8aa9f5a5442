"""Finding this node's shepherds and jobs in /proc, when the journals cannot identify them."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from torsion.model.run import RunId
from torsion.node.monitor import run_processes
from torsion.node.monitor.journals import JournalClaim, JournalContents, JournalDirectory
from torsion.pbs import job_variables
from torsion.state_directory import StateDirectory
from torsion.system import processes
from torsion.system.processes import SHEPHERD_NAME, Process

log = logging.getLogger(__name__)

# A shepherd that has lost its pbs_mom checks its journal twice a second, unless it is busy.
_REWRITE_WITHIN_S = 15.0
_POLL_S = 0.05
_OWN_MOUNT_NAMESPACE = "/proc/self/ns/mnt"


async def wait_for_journals(state_dir: StateDirectory) -> None:
    """Waits until each shepherd of an earlier pbs_mom is named in a usable journal, or is gone.

    A shepherd rewrites its journal if that is damaged. One that does not is killed, with its run.
    """
    journals = JournalDirectory(state_dir.journal)
    give_up_at = time.monotonic() + _REWRITE_WITHIN_S
    unnamed = _without_journal(shepherds_of(state_dir), journals)
    while unnamed:
        all_stopped = all(shepherd.state == b"T" for shepherd in unnamed)
        if all_stopped or time.monotonic() > give_up_at:
            break
        await asyncio.sleep(_POLL_S)
        unnamed = _without_journal(unnamed, journals)
    for shepherd in unnamed:
        log.warning("killing shepherd %d and its job, whose journal is damaged", shepherd.pid)
    await _kill_with_their_runs(unnamed)


async def kill_all_runs(state_dir: StateDirectory) -> None:
    """Kills every run while pbs_mom is down, even if the state directory has been removed."""
    await _kill_with_their_runs(shepherds_of(state_dir))
    if not os.path.isdir(state_dir.mom_priv):
        return
    journals = JournalDirectory(state_dir.journal)
    for run, boot, journal in journals.recover():
        if journals.is_since_reboot(boot) and journal.end is None:
            belongs = membership_test(state_dir, run, journal.claim)
            run_processes.stop_shepherd(journal.claim)
            await run_processes.kill_all(journal.claim, journal.leader, belongs)


def shepherds_of(state_dir: StateDirectory) -> list[Process]:
    """Returns the live shepherds that a pbs_mom of this state directory has started."""
    candidates = {
        process.pid: process
        for process in processes.all_processes()
        if process.name == SHEPHERD_NAME and not process.dead
    }
    # A shepherd's child has the shepherd's name too, for a moment after the fork.
    return [
        process
        for process in candidates.values()
        if process.parent not in candidates and _is_shepherd_of(process, state_dir)
    ]


def membership_test(
    state_dir: StateDirectory, run: RunId, claim: JournalClaim
) -> Callable[[Process], bool]:
    """Returns a function that recognises a run's processes by their environment variables.

    That function accepts no process unless the run's cookie, which is a better test, was lost.
    """

    def belongs(process: Process) -> bool:
        return not claim.cookie and _run_of(process, state_dir) == (run.number, run.attempt)

    return belongs


class Survivors:
    """The runs of a state directory that are still alive. /proc is read once, on first use."""

    def __init__(self, state_dir: StateDirectory) -> None:
        self._state_dir = state_dir

    def has(self, run: RunId, claim: JournalClaim) -> bool:
        """Returns whether the run's shepherd or any of its processes is alive."""
        shepherd = (claim.shepherd_pid, claim.shepherd_start_ticks)
        return shepherd in self._shepherds or (run.number, run.attempt) in self._runs

    @cached_property
    def _shepherds(self) -> set[tuple[int, int]]:
        return {(shepherd.pid, shepherd.start_ticks) for shepherd in shepherds_of(self._state_dir)}

    @cached_property
    def _runs(self) -> set[tuple[int, int] | None]:
        return {_run_of(process, self._state_dir) for process in processes.all_processes()}


def _without_journal(shepherds: list[Process], journals: JournalDirectory) -> list[Process]:
    """Returns fresh readings of the shepherds that are alive and that no usable journal names."""
    if not shepherds:
        return []
    named = {
        (journal.claim.shepherd_pid, journal.claim.shepherd_start_ticks)
        for _, _, journal in journals.recover()
        if _can_reattach(journal)
    }
    unnamed = {(shepherd.pid, shepherd.start_ticks) for shepherd in shepherds} - named
    readings = [processes.find(pid, start_ticks) for pid, start_ticks in unnamed]
    return [process for process in readings if process]


def _can_reattach(journal: JournalContents) -> bool:
    # A run that has ended does not count, because its shepherd may have taken another since.
    return journal.end is None and (not journal.damage or journal.leader is not None)


async def _kill_with_their_runs(shepherds: list[Process]) -> None:
    claims = [
        JournalClaim(shepherd_pid=shepherd.pid, shepherd_start_ticks=shepherd.start_ticks)
        for shepherd in shepherds
    ]
    for claim in claims:
        run_processes.stop_shepherd(claim)
    kills = [run_processes.kill_all(claim, leader=None) for claim in claims]
    await asyncio.gather(*kills)


def _is_shepherd_of(process: Process, state_dir: StateDirectory) -> bool:
    if processes.status(process.pid).get(b"Uid", [])[:1] != [b"%d" % os.geteuid()]:
        return False
    # A shepherd has the command line of its fork server, which names pbs_mom's socket.
    socket_suffix = state_dir.shepherd_socket.removeprefix(state_dir.path)
    for argument in _read_proc_list(process, "cmdline"):
        if argument.endswith(socket_suffix):
            directory = argument.removesuffix(socket_suffix)
            if _names_state_dir(process, directory, state_dir):
                return True
    return False


def _run_of(process: Process, state_dir: StateDirectory) -> tuple[int, int] | None:
    """Returns the job number and attempt, if the process's variables place it in a run here."""
    variables = {}
    for entry in _read_proc_list(process, "environ"):
        name, _, value = entry.partition("=")
        variables[name] = value
    # Any user can set these variables, so no path but the state directory's own is looked up.
    if variables.get("TORSION_HOME") != state_dir.path:
        return None
    number = re.match(r"[0-9]{1,20}", variables.get(job_variables.JOB_ID.decode(), ""))
    attempt = re.fullmatch(r"[0-9]{1,20}", variables.get("TORSION_ATTEMPT", ""))
    if number and attempt and _names_state_dir(process, state_dir.path, state_dir):
        return int(number[0]), int(attempt[0])
    return None


def _names_state_dir(process: Process, path: str, state_dir: StateDirectory) -> bool:
    """Returns whether the path leads that process, perhaps in a container, to `state_dir`."""
    namespace = f"/proc/{process.pid}/ns/mnt"
    with suppress(OSError):
        if path == state_dir.path and os.path.samefile(namespace, _OWN_MOUNT_NAMESPACE):
            return True
        return os.path.samefile(f"/proc/{process.pid}/root{path}", state_dir.path)
    return False


def _read_proc_list(process: Process, file_name: str) -> list[str]:
    """Reads one of the process's files in /proc whose entries are separated by NUL bytes."""
    with suppress(OSError), open(f"/proc/{process.pid}/{file_name}", "rb") as file:
        return os.fsdecode(file.read()).split("\0")
    return []
