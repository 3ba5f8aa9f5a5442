"""Signalling, suspending and resuming running jobs, as qsig does."""

from functools import partial

from torsion.model.changes import HistoryKind
from torsion.model.job import Job
from torsion.model.run import RunPhase
from torsion.pbs import errors
from torsion.pbs.signals import parse_signal
from torsion.protocol.node_messages import SignalRun
from torsion.protocol.requests import Signal, WaitForRunChange
from torsion.rules.events import Caller, StoredRecords
from torsion.rules.explain import resource_reason
from torsion.rules.jobs import selection
from torsion.rules.jobs.job_action import FollowUp, JobAction
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.runs import suspend_run
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun


def signal(cluster: Cluster, caller: Caller, request: Signal, stored: StoredRecords) -> JobAction:
    """Returns the action of qsig. The names `suspend` and `resume` stand for no real signal."""
    match request.signal.lower():
        case "suspend":
            return _suspend(cluster, caller)
        case "resume":
            return _resume(cluster, caller)
        case _:
            return _send_signal(cluster, caller, request.signal)


def check_nodes_answer(cluster: Cluster, runs: list[LiveRun], advice: str) -> None:
    """Refuses a request if a node of these runs is not answering. `advice` ends the message."""
    for live in runs:
        for part in live.parts.values():
            if not part.node.answering:
                state = resource_reason.why_unhealthy(cluster, part.node)
                cause = f"{part.node.record.name} is {state}; {advice}"
                raise errors.refusal(errors.BAD_STATE, cause)


def _send_signal(cluster: Cluster, caller: Caller, name: str) -> JobAction:
    follow_up = FollowUp()

    def act(target: SelectedJob) -> None:
        number = parse_signal(name)
        runs = _require_active_runs(cluster, target)
        check_nodes_answer(cluster, runs, "no signal was sent")
        if number == 0:
            return  # As with kill(2), signal 0 only checks that a signal could be sent.
        follow_up.for_runs(runs, lambda live: _order_signal(cluster, live, number))
        detail = f"Job sent signal {name} at request of {caller.title}"
        selection.record(cluster, target, HistoryKind.NOTED, detail)

    return JobAction(act, partial(selection.is_running, cluster), follow_up)


def _order_signal(cluster: Cluster, live: LiveRun, number: int) -> None:
    run_id = cluster.run_id(live.record)
    for part in live.parts.values():
        cluster.send_order(part.node, SignalRun(cluster.next_serial(part.node), run_id, number))


def _suspend(cluster: Cluster, caller: Caller) -> JobAction:
    follow_up = FollowUp()

    def act(target: SelectedJob) -> None:
        if not caller.operator:
            raise errors.refusal(errors.UNAUTHORIZED)
        runs = _require_active_runs(cluster, target)
        check_nodes_answer(cluster, runs, "nothing was changed")
        # The greatest of the texts is empty only if every run can be suspended.
        if obstacle := max(suspend_run.why_not(live.record) for live in runs):
            raise errors.refusal(errors.BAD_STATE, obstacle)
        follow_up.for_runs(runs, suspend_one)

    def suspend_one(live: LiveRun) -> WaitForRunChange:
        suspend_run.suspend(cluster, live, f"at request of {caller.title}", resumable=False)
        return _change_to_await(cluster, live)

    return JobAction(act, partial(selection.is_running, cluster), follow_up)


def _resume(cluster: Cluster, caller: Caller) -> JobAction:
    reason = f"at request of {caller.title}"
    follow_up = FollowUp()

    def act(target: SelectedJob) -> str | None:
        if not caller.operator:
            raise errors.refusal(errors.UNAUTHORIZED)
        runs = [live for live in _require_active_runs(cluster, target) if live.record.suspension]
        if not runs:
            raise errors.refusal(errors.BAD_STATE, "it is not suspended")
        check_nodes_answer(cluster, runs, "nothing was changed")
        follow_up.for_runs(runs, resume_one)
        if any(live.record.suspension for live in runs):
            job_id = cluster.job_id(target.job, target.element)
            return f"{job_id} will resume as soon as its slots are free"
        return None

    def resume_one(live: LiveRun) -> WaitForRunChange | None:
        if live.record.suspension and suspend_run.ask_to_resume(cluster, live, reason):
            return _change_to_await(cluster, live)
        return None

    def applies(job: Job) -> bool:
        runs = selection.runs_in(cluster, SelectedJob.whole(job), RunPhase.ACTIVE)
        return any(live.record.suspension for live in runs)

    return JobAction(act, applies, follow_up)


def _require_active_runs(cluster: Cluster, target: SelectedJob) -> list[LiveRun]:
    """Returns the target's active runs, and refuses the request if there are none."""
    runs = selection.runs_in(cluster, target, RunPhase.ACTIVE)
    if not runs:
        raise errors.refusal(errors.BAD_STATE)
    return runs


def _change_to_await(cluster: Cluster, live: LiveRun) -> WaitForRunChange:
    """Returns what the client asks next, to wait until the run's nodes have obeyed."""
    run = live.record
    job_id = cluster.job_id(cluster.jobs[run.number], run.element)
    return WaitForRunChange(job_id, run.attempt, suspension_serial=run.suspension_serial)
