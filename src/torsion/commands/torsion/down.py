"""`torsion down`: stop this host's daemons, and perhaps its jobs.

The node's code is slow to import, so each function here imports it only when it is needed.
"""

import os
import time
from argparse import Namespace
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from torsion.client.session import Session, peers_of
from torsion.commands.torsion.service import process_control, server_probe
from torsion.daemon import pid_lock, state_directory_setup
from torsion.daemon.own_user import own_account
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted
from torsion.state_directory import StateDirectory

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import DeleteDict

_KILL_TIMEOUT_S = 120.0
_KILL_POLL_S = 0.05


def main(arguments: Namespace) -> int:
    state_dir = StateDirectory.find()
    if state_dir.owning_host() is None:
        _clean_up_removed_cluster(state_dir, kill_jobs=arguments.kill_jobs)
        return 0
    state_directory_setup.check_ownership(state_dir)
    with pid_lock.exclusive_lock(state_dir.lifecycle_lock):
        if arguments.kill_jobs:
            _kill_all_jobs(state_dir)
        running = len(server_probe.running_jobs(state_dir))
        # This file tells other commands that the server is not merely restarting.
        with suppress(OSError), open(state_dir.stopped_file, "w"):
            pass
        for daemon in process_control.daemons_of(state_dir):
            process_control.stop(daemon)
        if arguments.kill_jobs:
            _kill_local_jobs(state_dir)  # A restored store may know nothing of some jobs.
        checkpointed = _count_checkpointed_jobs(state_dir) if running else 0
    print("Torsion is down.")
    _report_remaining_jobs(state_dir, checkpointed, running - checkpointed)
    return 0


def _report_remaining_jobs(state_dir: StateDirectory, checkpointed: int, running: int) -> None:
    if checkpointed:
        print(f"{counted(checkpointed, 'job')} checkpointed, to be restarted by `torsion up`.")
    if running <= 0:
        return
    if peers_of(state_dir):
        print(f"{counted(running, 'job')} still running will go on, under whichever server is up.")
    else:
        print(
            f"{counted(running, 'job')} still running will be picked up by `torsion up`."
            " To end running jobs, use `torsion down --kill-jobs`."
        )


def _clean_up_removed_cluster(state_dir: StateDirectory, *, kill_jobs: bool) -> None:
    """Deals with daemons and jobs that have outlasted the files of their state directory."""
    from torsion.node.monitor import find_survivors

    for daemon in (process_control.server_of(state_dir), process_control.mom_of(state_dir)):
        if daemon.pid():
            process_control.stop(daemon)
    print(f"There is no cluster in {state_dir.path}.")
    if not find_survivors.shepherds_of(state_dir):
        return
    if kill_jobs:
        _kill_local_jobs(state_dir)
        print("The jobs of the cluster that was there have been killed.")
    else:
        print("Jobs of the cluster that was there go on. `torsion down --kill-jobs` ends them.")


def _count_checkpointed_jobs(state_dir: StateDirectory) -> int:
    """Counts the jobs with `-c shutdown` that pbs_mom checkpointed as it stopped."""
    from torsion.model.run import Ending
    from torsion.node.monitor.journals import JournalDirectory

    if not os.path.isdir(state_dir.journal):
        return 0
    count = 0
    for _, _, contents in JournalDirectory(state_dir.journal).recover():
        was_checkpointed = contents.end is not None and contents.end.ending is Ending.CHECKPOINTED
        if contents.claim.saves_at_shutdown and was_checkpointed:
            count += 1
    return count


def _kill_all_jobs(state_dir: StateDirectory) -> None:
    """Deletes the cluster's jobs and waits for them to end or, on a node, kills the local ones.

    Only the daemons can delete jobs, so a daemon that is down is started for the purpose.
    """
    if not process_control.has_server(state_dir):
        _kill_local_jobs(state_dir)
        return
    process_control.ensure_running(
        process_control.server_of(state_dir),
        lambda: server_probe.try_fetch_hosts(state_dir) is not None,
    )
    keep_waiting_jobs = bool(state_dir.roles()) and _others_have_waiting_jobs(state_dir)
    if keep_waiting_jobs:
        # Otherwise those jobs would start in the freed slots, and then be killed too.
        _turn_scheduling_off(state_dir)
    delete_all: DeleteDict = {
        "type": "delete",
        "jobs": [],
        "everything": True,
        "all_users": True,
        "running_only": keep_waiting_jobs,
    }
    server_probe.ask(state_dir, delete_all)
    if server_probe.running_jobs(state_dir) and process_control.has_mom(state_dir):
        process_control.ensure_running(process_control.mom_of(state_dir))
    give_up_at = time.monotonic() + _KILL_TIMEOUT_S
    while running := _count_jobs_to_wait_for(state_dir):
        if time.monotonic() > give_up_at:
            text = f"{counted(running, 'job')} did not end in {_KILL_TIMEOUT_S:.0f} s"
            raise PbsError(1, text, "the daemons are left running; see `qstat -f`")
        # Until the jobs are gone, they could still submit more.
        server_probe.ask(state_dir, delete_all)
        time.sleep(_KILL_POLL_S)


def _others_have_waiting_jobs(state_dir: StateDirectory) -> bool:
    own_user = own_account().user
    with closing(Session(state_dir)) as session:
        for page in session.pages({"type": "listjobs", "elements": True, "states": "QHW"}):
            for row in page["rows"]:
                _job_id, _name, user, *_ = row.split("\0")
                if user != own_user:
                    return True
    return False


def _turn_scheduling_off(state_dir: StateDirectory) -> None:
    assignments = [("scheduling", "=", "False")]
    server_probe.ask(
        state_dir, {"type": "manage", "verb": "set", "kind": "server", "assignments": assignments}
    )
    print(
        "Other users have jobs that wait, so waiting jobs are kept and scheduling is off."
        " After `torsion up`, use `qmgr -c 'set server scheduling = True'`."
    )


def _count_jobs_to_wait_for(state_dir: StateDirectory) -> int:
    """Leaves out a shared cluster's silent nodes, whose jobs are killed when the nodes return."""
    is_personal = not state_dir.roles()
    count = 0
    for attributes in (server_probe.try_fetch_hosts(state_dir) or {}).values():
        if is_personal or "status" in attributes:
            count += attributes.get("jobs", "").count("/")  # Each entry is SLOTS/JOB.
    return count


def _kill_local_jobs(state_dir: StateDirectory) -> None:
    """Kills the processes of the jobs on this host.

    A node has no right to delete other users' jobs. It reports them as lost when it is next up.
    """
    import asyncio

    from torsion.node.monitor import find_survivors

    # pbs_mom is stopped first, or it would start another job for each one that is killed.
    process_control.stop(process_control.mom_of(state_dir))
    asyncio.run(find_survivors.kill_all_runs(state_dir))
