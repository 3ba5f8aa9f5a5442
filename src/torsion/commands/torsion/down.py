"""`torsion down`. What is slow to import is imported where it is needed."""

import os
import time
from contextlib import closing, suppress

from torsion.client.session import Session, peers_of
from torsion.commands.torsion.service import process_control
from torsion.commands.torsion.service.server_probe import ask, hosts_now, running_jobs
from torsion.daemon import pid_lock, state_directory_setup
from torsion.daemon.own_user import own_account
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted
from torsion.state_directory import StateDirectory


def down(home: StateDirectory, *, kill_jobs: bool) -> int:
    if home.owning_host() is None:
        _clear_after_removal(home, kill_jobs=kill_jobs)
        return 0
    state_directory_setup.check_ownership(home)
    with pid_lock.in_turn(home.lifecycle_lock):
        if kill_jobs:
            _kill_jobs(home)
        running = len(running_jobs(home))
        with suppress(OSError), open(home.stopped_file, "w"):
            pass
        for daemon in process_control.held_in(home):
            process_control.stop(daemon)
        if kill_jobs:
            _kill_jobs_here(home)  # Those that a restored store knows nothing of.
        saved = running and _saved_at_shutdown(home)
    print("Torsion is down.")
    if saved:
        print(f"{counted(saved, 'job')} checkpointed, to be restarted by `torsion up`.")
    if (running := running - saved) > 0 and peers_of(home):
        print(f"{counted(running, 'job')} still running will go on, under whichever server is up.")
    elif running > 0:
        print(
            f"{counted(running, 'job')} still running will be picked up by `torsion up`."
            " To end them, use `torsion down --kill-jobs`."
        )
    return 0


def _clear_after_removal(home: StateDirectory, *, kill_jobs: bool) -> None:
    """Daemons and jobs can outlast the files of their home."""
    from torsion.node.monitor import find_survivors

    for daemon in (process_control.server_of(home), process_control.mom_of(home)):
        if pid_lock.holder(daemon.lock):
            process_control.stop(daemon)
    print(f"There is no cluster in {home.path}.")
    if not find_survivors.shepherds_of(home):
        return
    if kill_jobs:
        _kill_jobs_here(home)
        print("The jobs of the cluster that was there have been killed.")
    else:
        print("Jobs of the cluster that was there go on. `torsion down --kill-jobs` ends them.")


def _saved_at_shutdown(home: StateDirectory) -> int:
    from torsion.model.run import Ending
    from torsion.node.monitor.journals import JournalReader

    if not os.path.isdir(home.journal):
        return 0
    ends = (
        it.end for _, _, it in JournalReader(home.journal).recover() if it.claim.saves_at_shutdown
    )
    return sum(end is not None and end.ending is Ending.CHECKPOINTED for end in ends)


def _kill_jobs(home: StateDirectory) -> None:
    """Only the daemons can do it, so any that is down is started for the purpose."""
    server, mom = process_control.server_of(home), process_control.mom_of(home)
    if server not in process_control.held_in(home):
        _kill_jobs_here(home)
        return
    process_control.ensure(home, server, lambda: hosts_now(home) is not None)
    keeps_waiting_jobs = bool(home.roles()) and _others_have_waiting_jobs(home)
    if keeps_waiting_jobs:
        # Otherwise they would start in the freed slots, and be killed in their turn.
        ask(home, "manage", verb="set", kind="server", assignments=[("scheduling", "=", "False")])
        print(
            "Other users have jobs that wait, so waiting jobs are kept and scheduling is off."
            " After `torsion up`, use `qmgr -c 'set server scheduling = True'`."
        )
    chosen = {"everything": True, "all_users": True, "running_only": keeps_waiting_jobs}
    ask(home, "delete", jobs=[], **chosen)
    if running_jobs(home) and mom in process_control.held_in(home):
        process_control.ensure(home, mom, lambda: True)
    give_up_at = time.monotonic() + process_control.START_WITHIN_S
    while running := _jobs_that_can_end(home):
        if time.monotonic() > give_up_at:
            complaint = (
                f"{counted(running, 'job')} did not end in {process_control.START_WITHIN_S:.0f} s"
            )
            raise PbsError(1, complaint, "the daemons are left running; see `qstat -f`")
        # Until they are gone, they could still submit more.
        ask(home, "delete", jobs=[], **chosen)
        time.sleep(5 * process_control.POLL_S)


def _others_have_waiting_jobs(home: StateDirectory) -> bool:
    request: dict[str, object] = {"type": "listjobs", "elements": True, "states": "QHW"}
    own = own_account().user
    with closing(Session(home)) as session:
        rows = (row for page in session.pages(request) for row in page["rows"])
        return any(row.split("\0")[2] != own for row in rows)


def _jobs_that_can_end(home: StateDirectory) -> int:
    """Those on a shared cluster's silent nodes are killed when the nodes return."""
    hosts = (hosts_now(home) or {}).values()
    return sum(it.get("jobs", "").count("/") for it in hosts if "status" in it or not home.roles())


def _kill_jobs_here(home: StateDirectory) -> None:
    """This host has no right to delete others' jobs. It reports them lost when it is next up."""
    import asyncio

    from torsion.node.monitor import find_survivors

    # First, or each job that ends would be followed by another.
    process_control.stop(process_control.mom_of(home))
    asyncio.run(find_survivors.kill_all_runs(home))
