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
from torsion.scheduler.placement.node_resources import NodeResources, Span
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
    cluster: Cluster, resources: NodeResources, span: Span, preemptor_rank: tuple[float, float]
) -> Victim | None:
    """Says how the run in a span would be preempted, and at what cost. None means that it cannot.

    A run that is about to leave anyway is a victim with no manner and no cost.
    """
    live = cluster.live_run(span.number, span.element)
    if live is None or live.claim.spans.get(resources) is not span:
        return None
    for part in live.parts.values():
        if not part.node.answering:
            return None
    if _is_leaving(live.record) or span.end <= cluster.now.wall + _IMMINENT_S:
        return Victim(live.claim, "", span.slots, 0)
    policy = live.claim.terms
    if not (policy and policy.preemption and policy.rank < preemptor_rank):
        return None
    if _is_protected(cluster, live, policy):
        return None
    return _as_victim(cluster, live, policy)


def _as_victim(cluster: Cluster, live: LiveRun, policy: EffectivePolicy) -> Victim | None:
    run, manner, slots = live.record, policy.preemption, policy.slots
    if not run.launched:
        return Victim(live.claim, "REQUEUE", slots, 0)
    job = cluster.jobs[run.number]
    can_checkpoint = job.shape.checkpointing and run.checkpoints
    if manner == "REQUEUE" or (manner == "CHECKPOINT" and not can_checkpoint):
        if job.rerunnable is False:
            return None
        image = cluster.image_of(run.number, run.element)
        lost_s = run.used_s(cluster.now.wall) - (image.usage.walltime_s if image else 0)
        return Victim(live.claim, "REQUEUE", slots, slots * max(0, lost_s))
    return Victim(live.claim, manner, slots, slots * _NOMINAL_COST_S[manner])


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
    live = cluster.live_run(victim.claim.number, victim.claim.element)
    assert live is not None
    run = live.record
    job = cluster.jobs[run.number]
    title = scheduler_reason.title(cluster, preemptor)
    if victim.manner == "SUSPEND":
        suspend_run.suspend(cluster, live, f"to make room for {title}", resumable=True)
        return
    cluster.scheduler.set_evicted(victim.claim, True, cluster.now.wall)
    if not victim.manner:
        return
    run.preempted = True
    cluster.record(HistoryKind.NOTED, run, f"Job preempted by {title}")
    if victim.manner == "CHECKPOINT":
        checkpoint_requests.demand(cluster, live, f"to make room for {title}", stop=True)
    elif run.launched:
        end_run.stop_for_rerun(cluster, live, f"preempted by {title}")
    else:
        end_run.undo(cluster, live, f"preempted by {title}")
    lifecycle.refresh(cluster, job)
