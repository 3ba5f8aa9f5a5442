"""A job as Maui's commands see it. It is made from the same view as qstat's rows."""

from math import inf

from msgspec import json

from torsion.model.job import JobState
from torsion.model.resource_request import RequestGroup
from torsion.pbs.escaping import one_line
from torsion.protocol.maui_types import JobDiagnosis, JobStatus, PriorityPart
from torsion.rules.explain import scheduler_reason
from torsion.rules.state import Cluster
from torsion.scheduler.backfill.start_estimates import StartEstimate
from torsion.scheduler.policy.priority import Formula, expansion_factor
from torsion.server.formats.qstat_attributes import elapsed_s
from torsion.server.queries import job_view
from torsion.server.queries.job_view import JobView

_HOLDS = {"s": "System", "o": "Batch", "u": "User"}
_STATES = {
    JobState.QUEUED: "Idle",
    JobState.HELD: "Hold",
    JobState.WAITING: "Idle",
    JobState.RUNNING: "Running",
    JobState.SUSPENDED: "Suspended",
    JobState.EXITING: "Running",
    JobState.COMPLETE: "Completed",
}
_encode = json.Encoder().encode


class MauiRows:
    def __init__(self, cluster: Cluster, *, diagnosing: bool) -> None:
        self._cluster, self._diagnosing = cluster, diagnosing
        self._forecast = cluster.foresee()
        self._reasons: dict[RequestGroup, str] = {}
        self._blocks: dict[RequestGroup, str] = {}
        self._reserved = {it.job.number for it in self._forecast.reserved.bookings}

    def row(self, view: JobView, count: int = 1) -> str:
        """With a `count` above 1, the row stands for so many elements like this one."""
        cluster, job, shape = self._cluster, view.job, view.job.shape
        scheduler, now = cluster.scheduler, cluster.now.wall
        formula = scheduler.priority_formula(shape, now)
        run = view.run and job_view.latest(cluster, view.run)
        waits = not (run or view.outcome)
        waited_s = run.started_at - run.eligible_at if run else 0.0
        if view.state is JobState.QUEUED or (waits and view.state is JobState.RUNNING):
            waited_s = scheduler.wait_s(job, now)
        priority = formula.priority(waited_s)
        deferral = (
            setback.cause
            if waits
            and cluster.jobs.is_deferred(job)
            and (setback := cluster.jobs.start_failures[job.number])
            else ""
        )
        job_id, prospect = (
            cluster.job_id(job, view.element if count == 1 else None),
            StartEstimate(inf),
        )
        contender = cluster.contender(job, view.element)
        resumes = view.state is JobState.SUSPENDED and contender is not job
        if (waits or resumes) and (self._diagnosing or job.number in self._reserved):
            prospect = scheduler_reason.prospect_of(self._forecast, contender, view.element)
        # What stands for a damaged run has no slots.
        given_slots = sum(len(allotment.slots) for allotment in run.allotments) if run else 0
        status = JobStatus(
            job_id.partition(".")[0],
            job_id,
            "Deferred"
            if deferral
            else "Starting"
            if run and not (run.launched or run.outcome)
            else _STATES[view.state],
            self._why_blocked(view) if waits else "",
            *(shape.user, shape.group, shape.account, shape.queue, formula.job_policy.qos),
            given_slots or formula.job_policy.slots,
            run.walltime_s if run else shape.request.walltime_s,
            job.created_at,
            waited_s,
            priority,
            bool(shape.system_priority),
            self._forecast.order_of(job, priority, view.element or 0),
            expansion_factor(
                formula.job_policy, waited_s, scheduler.policy.least_xfactor_walltime_s
            ),
            prospect.reserved,
            ended_at=view.outcome.at if view.outcome else None,
            title=view.name if count == 1 else view.name.rpartition("-")[0],
            count=count,
            node_count=len(run.allotments) if run else formula.job_policy.nodes,
            exit_status=view.outcome.exit_status if view.outcome else None,
        )
        if view.state is JobState.HELD:
            status.holds = [_HOLDS[kind] for kind in job_view.holds_of(view)]
        if run:
            status.host = run.allotments[0].node
            status.started_at, status.used_s = run.started_at, elapsed_s(cluster, run)
            status.cpu_s = run.usage.cpu_s if run.usage else 0
        if self._diagnosing:
            status.diagnosis = self._diagnosis(view, formula, waited_s, prospect, deferral)
        return _encode(status).decode()

    def _why_blocked(self, view: JobView) -> str:
        cluster, job = self._cluster, view.job
        queue = cluster.queues.get(job.shape.queue)
        if view.state is JobState.HELD:
            return "Hold"
        if view.state is JobState.WAITING:
            return "its start time has not come"
        if cluster.jobs.is_deferred(job):
            return "its start has failed"
        if queue is None or queue.routes:
            return "it waits to be routed"
        if cluster.scheduler.is_over_idle_limit(job):
            return scheduler_reason.why_blocked(cluster, job)
        if job.shape not in self._blocks:
            self._blocks[job.shape] = scheduler_reason.why_blocked(cluster, job)
        return self._blocks[job.shape]

    def _diagnosis(
        self,
        view: JobView,
        formula: Formula,
        waited_s: float,
        prospect: StartEstimate,
        deferral: str,
    ) -> JobDiagnosis:
        job, terms = view.job, formula.job_policy
        request, known = terms.request, prospect.start < inf and self._cluster.server.scheduling
        nodes = [(it.node, len(it.slots)) for it in view.run.allotments] if view.run else []
        if prospect.reserved and prospect.booking:
            nodes = [
                (room.name, it.slots) for room, it in prospect.booking.spans.items() if room.names
            ]
        open_ended = known and self._forecast.is_open_ended(prospect.start)
        return JobDiagnosis(
            reason=one_line(job_view.comment(self._cluster, view, self._reasons)),
            holds=[_HOLDS[kind] for kind in job_view.holds_of(view)] + ["Defer"] * bool(deferral),
            deferral=deferral,
            start=prospect.start if known and not open_ended else None,
            rough=prospect.rough,
            open_ended=open_ended,
            nodes=nodes,
            node_count=len(nodes) or terms.nodes,
            features=[*dict.fromkeys(it for chunk in request.chunks for it in chunk.names)]
            + ["|".join(names) for names in job.shape.request.among],
            memory_bytes=terms.memory_bytes,
            gpus=request.gpus,
            counted=list(request.counted),
            exclusive=request.exclusive,
            rerunnable=job.rerunnable is not False,
            starts=job_view.start_count(view),
            bypassed=0 if view.run else terms.memo.bypassed,
            equivalents=terms.equivalents,
            components={it.name: it.of(terms, waited_s) for it in formula.components},
            parts=[
                PriorityPart(
                    component.name,
                    name,
                    amount := min(cap, value(terms, waited_s)),
                    weight * amount,
                )
                for component in formula.components
                for name, weight, cap, value in component.factors
            ],
        )
