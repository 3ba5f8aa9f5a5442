"""Preempting the runs that the scheduler picks, and what each would lose by it."""

from functools import partial

from torsion.model.changes import HistoryKind
from torsion.model.job import Job
from torsion.model.run import RunPhase
from torsion.rules.checkpoint import checkpoint_requests
from torsion.rules.explain import scheduler_reason
from torsion.rules.jobs import lifecycle
from torsion.rules.runs import end_run, suspend_run
from torsion.rules.state import Cluster, LiveRun
from torsion.scheduler.placement.node_resources import NodeResources, Span
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.preemption.candidates import Victim

# A run whose walltime ends within this is waited for.
_IMMINENT_S = 3
# A job that has been interrupted before is left alone for a while, and each time for longer.
_FIRST_RESPITE_S, _LONGEST_RESPITE_S = 5, 600
# What it is taken to lose, for each slot, if it loses no work.
_NUISANCE_S = {"SUSPEND": 0.01, "CHECKPOINT": 0.02}


def make_room(cluster: Cluster) -> None:
    rounds = cluster.scheduler.evictions(cluster.now.wall, partial(_assess, cluster))
    for victim, job in rounds:
        _evict(cluster, victim, job)


def _assess(
    cluster: Cluster, room: NodeResources, span: Span, rank: tuple[float, float]
) -> Victim | None:
    live = cluster.live_run(span.number, span.element)
    if live is None or live.claim.spans.get(room) is not span:
        return None
    run, claim, terms = live.record, live.claim, live.claim.terms
    for part in live.parts.values():
        if not part.node.answering:
            return None
    leaving = (
        run.phase is not RunPhase.ACTIVE or run.script_ended or (run.demand and run.demand.stop)
    )
    if leaving or span.end <= cluster.now.wall + _IMMINENT_S:
        return Victim(claim, "", span.slots, 0)
    if not (terms and terms.preemption and terms.rank < rank) or _is_safe(cluster, live, terms):
        return None
    if not run.launched:
        return Victim(claim, "REQUEUE", terms.slots, 0)
    job, manner = cluster.jobs[run.number], terms.preemption
    if manner == "REQUEUE" or (manner == "CHECKPOINT" and not _can_be_saved(job, live)):
        if job.rerunnable is False:
            return None
        image = cluster.image_of(run.number, run.element)
        lost_s = run.used_s(cluster.now.wall) - (image.usage.walltime_s if image else 0)
        return Victim(claim, "REQUEUE", terms.slots, terms.slots * max(0, lost_s))
    return Victim(claim, manner, terms.slots, terms.slots * _NUISANCE_S[manner])


def _can_be_saved(job: Job, live: LiveRun) -> bool:
    return bool(job.shape.checkpointing and live.record.checkpointing)


def _is_safe(cluster: Cluster, live: LiveRun, terms: EffectivePolicy) -> bool:
    run, safe_for_s = live.record, terms.safe_for_s
    if interruptions := run.start_count - 1 + run.turn // 2:
        respite_s = min(_FIRST_RESPITE_S << min(interruptions - 1, 10), _LONGEST_RESPITE_S)
        safe_for_s = max(safe_for_s, respite_s)
    ran_s = max(0, cluster.now.wall - run.running_since)
    return ran_s < safe_for_s or cluster.now.uptime < live.spared_until


def _evict(cluster: Cluster, victim: Victim, preemptor: Job) -> None:
    claim = victim.claim
    live = cluster.live_run(claim.number, claim.element)
    assert live is not None
    run, job = live.record, cluster.jobs[claim.number]
    whom = scheduler_reason.title(cluster, preemptor)
    if victim.manner == "SUSPEND":
        suspend_run.suspend(cluster, live, f"to make room for {whom}", resumable=True)
        return
    cluster.scheduler.set_evicted(claim, True, cluster.now.wall)
    if not victim.manner:
        return
    run.preempted = True
    cluster.record(HistoryKind.NOTED, run, f"Job preempted by {whom}")
    if victim.manner == "CHECKPOINT":
        checkpoint_requests.demand(cluster, live, f"to make room for {whom}", stop=True)
    elif run.launched:
        run.rerun_reason = f"preempted by {whom}"
        end_run.stop(cluster, live)
    else:
        end_run.undo(cluster, live, f"preempted by {whom}")
    lifecycle.refresh(cluster, job)
