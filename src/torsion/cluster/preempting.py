"""Preempting the runs that the scheduler picks, and what each would lose by it."""

from functools import partial

from torsion.cluster import checkpoints, jobs, runs, suspension
from torsion.cluster.state import Cluster
from torsion.model.job import Job
from torsion.model.records import Happening
from torsion.model.run import RunPhase
from torsion.scheduler import preemption
from torsion.scheduler.claim import Claim
from torsion.scheduler.victims import Victim

# A job that has been interrupted before is left alone for a while, and each time for longer.
_FIRST_RESPITE_S, _LONGEST_RESPITE_S = 5, 600
# What it is taken to lose, for each slot, if it loses no work.
_NUISANCE_S = {"SUSPEND": 0.01, "CHECKPOINT": 0.02}


def make_room(cluster: Cluster) -> None:
    rounds = preemption.evictions(cluster.scheduler, cluster.now.wall, partial(_assess, cluster))
    for victim, job in rounds:
        _evict(cluster, victim, job)


def _assess(cluster: Cluster, claim: Claim) -> Victim | None:
    live, terms = cluster.live_run(claim.number, claim.element), claim.terms
    if live is None or terms is None or not all(it.node.answering for it in live.parts.values()):
        return None
    run, job, now = live.record, cluster.jobs[claim.number], cluster.now.wall
    if run.phase is not RunPhase.ACTIVE or run.script_ended or (run.demand and run.demand.stop):
        return Victim(claim, "", 0)
    interruptions = run.start_count - 1 + run.turn // 2
    respite_s = interruptions and min(
        _FIRST_RESPITE_S << min(interruptions - 1, 10), _LONGEST_RESPITE_S
    )
    if now - run.running_since < max(respite_s, terms.safe_for_s):
        return None
    if cluster.now.uptime < live.spared_until:
        return None
    if not run.launched:
        return Victim(claim, "REQUEUE", 0)
    manner = terms.preemption
    if manner == "SUSPEND" and suspension.why_not(run):
        return None
    if manner == "REQUEUE" or (manner == "CHECKPOINT" and checkpoints.why_not(cluster, job, live)):
        image = cluster.image_of(run.number, run.element)
        lost_s = run.used_s(now) - (image.usage.walltime_s if image else 0)
        return None if job.rerunnable is False else Victim(claim, "REQUEUE", terms.slots * lost_s)
    return Victim(claim, manner, terms.slots * _NUISANCE_S[manner])


def _evict(cluster: Cluster, victim: Victim, preemptor: Job) -> None:
    claim = victim.claim
    live = cluster.live_run(claim.number, claim.element)
    assert live is not None
    run, job = live.record, cluster.jobs[claim.number]
    whom = f"job {cluster.job_id(preemptor)}"
    if victim.manner == "SUSPEND":
        suspension.suspend(cluster, live, f"to make room for {whom}", resumable=True)
        return
    cluster.scheduler.set_evicted(claim, True, cluster.now.wall)
    if not victim.manner:
        return
    run.preempted = True
    cluster.record(Happening.NOTED, run, f"Job preempted by {whom}")
    if victim.manner == "CHECKPOINT":
        checkpoints.demand(cluster, live, f"to make room for {whom}", stop=True)
    elif run.launched:
        run.rerun_reason = f"preempted by {whom}"
        runs.stop(cluster, live)
    else:
        runs.undo(cluster, live, f"preempted by {whom}")
    jobs.refresh(cluster, job)
