"""Preempting the runs that the scheduler picks, and telling it what each run would lose."""

from functools import partial

from torsion.model.changes import HistoryKind
from torsion.model.job import Job
from torsion.model.run import Run, RunPhase
from torsion.rules.checkpoint import checkpoint_requests
from torsion.rules.explain import scheduler_reason
from torsion.rules.jobs import lifecycle
from torsion.rules.runs import end_run, suspend_run
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun
from torsion.scheduler.placement.node_resources import NodeResources, Occupancy
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.preemption.candidates import Victim

# A run whose walltime ends within this time is waited for, and not preempted.
_IMMINENT_S = 3
# A job that has been interrupted before is left alone for a while, and each time for longer.
_FIRST_GRACE_S = 5
_MAX_GRACE_S = 600
# The cost for each slot of a preemption that loses no work. It makes small victims preferable.
_NOMINAL_COST_S = {"SUSPEND": 0.01, "CHECKPOINT": 0.02}


def preempt(cluster: Cluster) -> None:
    """Preempts whichever runs the scheduler picks to make room for waiting jobs."""
    evictions = cluster.scheduler.evictions(cluster.now.wall, partial(_assess, cluster))
    for victim, preemptor in evictions:
        _evict(cluster, victim, preemptor)


def _assess(
    cluster: Cluster,
    resources: NodeResources,
    occupancy: Occupancy,
    preemptor_level: tuple[float, float],
) -> Victim | None:
    """Says how the run that has this occupancy would be preempted, and at what cost.

    Returns None if the run cannot be preempted. A run that is about to leave anyway is a victim
    with no preempt policy and no cost.
    """
    live = cluster.live_run(occupancy.number, occupancy.element)
    if live is None or live.running_job.occupancies.get(resources) is not occupancy:
        return None
    for part in live.parts.values():
        if not part.node.answering:
            return None
    if _is_leaving(live.record) or occupancy.end <= cluster.now.wall + _IMMINENT_S:
        return Victim(live.running_job, "", occupancy.slots, 0)
    policy = live.running_job.job_policy
    if not (policy and policy.preemption and policy.preemption_level < preemptor_level):
        return None
    if _is_protected(cluster, live, policy):
        return None
    return _as_victim(cluster, live, policy)


def _as_victim(cluster: Cluster, live: LiveRun, policy: EffectivePolicy) -> Victim | None:
    run, preempt_policy, slots = live.record, policy.preemption, policy.slots
    if not run.launched:
        return Victim(live.running_job, "REQUEUE", slots, 0)
    job = cluster.jobs[run.number]
    can_checkpoint = job.request_group.checkpointing and run.checkpoints
    if preempt_policy == "REQUEUE" or (preempt_policy == "CHECKPOINT" and not can_checkpoint):
        if job.rerunnable is False:
            return None
        image = cluster.image_of(run.number, run.element)
        lost_s = run.used_s(cluster.now.wall) - (image.usage.walltime_s if image else 0)
        return Victim(live.running_job, "REQUEUE", slots, slots * max(0, lost_s))
    return Victim(live.running_job, preempt_policy, slots, slots * _NOMINAL_COST_S[preempt_policy])


def _is_leaving(run: Run) -> bool:
    if run.phase is not RunPhase.ACTIVE or run.script_ended:
        return True
    request = run.checkpoints.last_request if run.checkpoints else None
    return request is not None and request.stop


def _is_protected(cluster: Cluster, live: LiveRun, policy: EffectivePolicy) -> bool:
    """Whether the run has not yet had its minimum time, or has just failed a checkpoint."""
    run = live.record
    protected_s = policy.safe_for_s
    if interruptions := run.start_count - 1 + run.times_resumed:
        grace_s = min(_FIRST_GRACE_S << min(interruptions - 1, 10), _MAX_GRACE_S)
        protected_s = max(protected_s, grace_s)
    ran_s = max(0, cluster.now.wall - run.running_since)
    return ran_s < protected_s or cluster.now.uptime < live.spared_until


def _evict(cluster: Cluster, victim: Victim, preemptor: Job) -> None:
    live = cluster.live_run(victim.running_job.number, victim.running_job.element)
    assert live is not None
    run = live.record
    job = cluster.jobs[run.number]
    title = scheduler_reason.title(cluster, preemptor)
    if victim.preempt_policy == "SUSPEND":
        suspend_run.suspend(cluster, live, f"to make room for {title}", resumable=True)
        return
    cluster.scheduler.set_evicted(victim.running_job, True, cluster.now.wall)
    if not victim.preempt_policy:
        return
    run.preempted = True
    cluster.record(HistoryKind.NOTED, run, f"Job preempted by {title}")
    if victim.preempt_policy == "CHECKPOINT":
        checkpoint_requests.demand(cluster, live, f"to make room for {title}", stop=True)
    elif run.launched:
        end_run.stop_for_rerun(cluster, live, f"preempted by {title}")
    else:
        end_run.undo(cluster, live, f"preempted by {title}")
    lifecycle.refresh(cluster, job)
