"""A job as Maui's commands show it. It is made from the same view as qstat's rows."""

from math import inf

from msgspec import json

from torsion.model.job import JobState
from torsion.model.resource_request import RequestGroup
from torsion.model.run import Run
from torsion.pbs.escaping import one_line
from torsion.protocol.maui_types import JobDiagnosis, JobStatus, PriorityPart
from torsion.rules.explain import scheduler_reason
from torsion.rules.state import Cluster
from torsion.scheduler.backfill.start_estimates import StartEstimate
from torsion.scheduler.policy.priority import Formula, expansion_factor
from torsion.server.formats.qstat_attributes import elapsed_s
from torsion.server.queries import job_view
from torsion.server.queries.job_view import JobView

_HOLD_NAMES = {"s": "System", "o": "Batch", "u": "User"}
_STATE_NAMES = {
    JobState.QUEUED: "Idle",
    JobState.HELD: "Hold",
    JobState.WAITING: "Idle",
    JobState.RUNNING: "Running",
    JobState.SUSPENDED: "Suspended",
    JobState.EXITING: "Running",
    JobState.COMPLETE: "Completed",
}
_NO_ESTIMATE = StartEstimate(inf)
_encode = json.Encoder().encode


class MauiRows:
    """Formats the rows of one page as JSON. A diagnosis adds the details that checkjob shows."""

    def __init__(self, cluster: Cluster, *, with_diagnosis: bool) -> None:
        self._cluster = cluster
        self._with_diagnosis = with_diagnosis
        self._forecast = cluster.forecast()
        self._reasons: job_view.ReasonCache = {}
        self._block_reasons: dict[RequestGroup, str] = {}
        reservations = self._forecast.reserved.reservations
        self._reserved_numbers = {reservation.job.number for reservation in reservations}

    def row(self, view: JobView, count: int = 1) -> str:
        """Returns one row. With a `count` above 1, it stands for that many similar elements."""
        cluster = self._cluster
        scheduler = cluster.scheduler
        job = view.job
        group = job.request_group
        formula = scheduler.priority_formula(group, cluster.now.wall)
        job_policy = formula.job_policy
        run = job_view.with_live_usage(cluster, view.run) if view.run else None
        outcome = view.outcome
        is_waiting = not (run or outcome)
        # An array that is running may still have elements that wait.
        if view.state is JobState.QUEUED or (is_waiting and view.state is JobState.RUNNING):
            waited_s = scheduler.wait_s(job, cluster.now.wall)
        else:
            waited_s = run.started_at - run.eligible_at if run else 0.0
        priority = formula.priority(waited_s)
        deferral = ""
        if is_waiting and cluster.jobs.is_deferred(job):
            deferral = cluster.jobs.start_failures[job.number].cause
        estimate = _NO_ESTIMATE
        if self._with_diagnosis or job.number in self._reserved_numbers:
            estimate = self._start_estimate(view, is_waiting=is_waiting)
        job_id = cluster.job_id(job, view.element if count == 1 else None)
        # The substitute for a damaged run has no slots, so the request is shown for it too.
        allocated_slots = sum(len(allocation.slots) for allocation in run.allocations) if run else 0
        status = JobStatus(
            name=job_id.partition(".")[0],
            job_id=job_id,
            state="Deferred" if deferral else _state_name(view, run),
            blocked=self._why_blocked(view) if is_waiting else "",
            user=group.user,
            group=group.group,
            account=group.account,
            queue=group.queue,
            qos=job_policy.qos,
            slots=allocated_slots or job_policy.slots,
            walltime_s=run.walltime_s if run else group.request.walltime_s,
            created_at=job.created_at,
            waited_s=waited_s,
            priority=priority,
            system_priority=bool(group.system_priority),
            order=self._forecast.order_of(job, priority, view.element or 0),
            xfactor=expansion_factor(job_policy, waited_s, scheduler.policy.min_xfactor_walltime_s),
            reserved=estimate.reserved,
            ended_at=outcome.at if outcome else None,
            title=view.name if count == 1 else view.name.rpartition("-")[0],
            node_count=len(run.allocations) if run else job_policy.nodes,
            exit_status=outcome.exit_status if outcome else None,
            count=count,
        )
        if view.state is JobState.HELD:
            status.holds = _hold_names(view)
        if run:
            status.host = run.allocations[0].node
            status.started_at = run.started_at
            status.used_s = elapsed_s(cluster, run)
            status.cpu_s = run.usage.cpu_s if run.usage else 0
        if self._with_diagnosis:
            status.diagnosis = self._diagnosis(view, formula, waited_s, estimate, deferral)
        return _encode(status).decode()

    def _start_estimate(self, view: JobView, *, is_waiting: bool) -> StartEstimate:
        """Estimates when a waiting job starts, or when a suspended one resumes."""
        pending_entry = self._cluster.pending_entry(view.job, view.element)
        waits_to_resume = view.state is JobState.SUSPENDED and pending_entry is not view.job
        if is_waiting or waits_to_resume:
            return scheduler_reason.start_estimate_of(self._forecast, pending_entry, view.element)
        return _NO_ESTIMATE

    def _why_blocked(self, view: JobView) -> str:
        """Says why a waiting job does not count as idle, or returns an empty string if it does."""
        cluster = self._cluster
        job = view.job
        if view.state is JobState.HELD:
            return "Hold"
        if view.state is JobState.WAITING:
            return "its start time has not come"
        if cluster.jobs.is_deferred(job):
            return "its start has failed"
        queue = cluster.queues.get(job.request_group.queue)
        if queue is None or queue.routes:
            return "it waits to be routed"
        if cluster.scheduler.is_over_idle_limit(job):
            # This reason is the job's own. Any other is shared by its whole request group.
            return scheduler_reason.why_blocked(cluster, job)
        if job.request_group not in self._block_reasons:
            self._block_reasons[job.request_group] = scheduler_reason.why_blocked(cluster, job)
        return self._block_reasons[job.request_group]

    def _diagnosis(
        self,
        view: JobView,
        formula: Formula,
        waited_s: float,
        estimate: StartEstimate,
        deferral: str,
    ) -> JobDiagnosis:
        job = view.job
        job_policy = formula.job_policy
        request = job_policy.request
        has_estimate = estimate.start < inf and self._cluster.server.scheduling
        is_open_ended = has_estimate and self._forecast.is_open_ended(estimate.start)
        nodes = _slots_by_node(view, estimate)
        holds = _hold_names(view)
        if deferral:
            holds.append("Defer")
        features = list(dict.fromkeys(name for chunk in request.chunks for name in chunk.names))
        features += ("|".join(alternatives) for alternatives in job.request_group.request.among)
        return JobDiagnosis(
            reason=one_line(job_view.comment(self._cluster, view, self._reasons)),
            holds=holds,
            deferral=deferral,
            start=estimate.start if has_estimate and not is_open_ended else None,
            rough=estimate.rough,
            open_ended=is_open_ended,
            nodes=nodes,
            node_count=len(nodes) or job_policy.nodes,
            features=features,
            memory_bytes=job_policy.memory_bytes,
            gpus=request.gpus,
            generic=list(request.generic),
            exclusive=request.exclusive,
            rerunnable=job.rerunnable is not False,
            starts=job_view.start_count(view),
            bypassed=0 if view.run else job_policy.pass_findings.bypassed,
            equivalents=job_policy.equivalents,
            components={
                component.name: component.of(job_policy, waited_s)
                for component in formula.components
            },
            parts=_priority_parts(formula, waited_s),
        )


def _state_name(view: JobView, run: Run | None) -> str:
    if run and not (run.launched or run.outcome):
        return "Starting"
    return _STATE_NAMES[view.state]


def _hold_names(view: JobView) -> list[str]:
    return [_HOLD_NAMES[kind] for kind in job_view.holds_of(view)]


def _slots_by_node(view: JobView, estimate: StartEstimate) -> list[tuple[str, int]]:
    """Returns the nodes that are reserved for the job, or else those of its run."""
    if estimate.reserved and estimate.reservation:
        occupancies = estimate.reservation.occupancies.items()
        return [(node.name, occupancy.slots) for node, occupancy in occupancies if node.names]
    if view.run:
        return [(allocation.node, len(allocation.slots)) for allocation in view.run.allocations]
    return []


def _priority_parts(formula: Formula, waited_s: float) -> list[PriorityPart]:
    parts = []
    for component in formula.components:
        for name, weight, cap, measure in component.factors:
            amount = min(cap, measure(formula.job_policy, waited_s))
            parts.append(PriorityPart(component.name, name, amount, weight * amount))
    return parts
