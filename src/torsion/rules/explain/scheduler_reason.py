"""Saying why the scheduler has not started a job that is free to start, and when it will."""

from math import inf

from torsion.model.job import Job
from torsion.model.resource_request import RequestGroup
from torsion.model.scheduler_records import ANY_RESERVATION
from torsion.pbs.escaping import counted
from torsion.pbs.ids import format_id
from torsion.rules.explain import resource_reason
from torsion.rules.explain.moments import time_until
from torsion.rules.explain.resource_reason import join_reasons
from torsion.rules.state import Cluster
from torsion.scheduler.backfill.availability import keeps_out
from torsion.scheduler.backfill.forecast import Forecast
from torsion.scheduler.backfill.job_reservations import BackfillReservation
from torsion.scheduler.backfill.plan import BackfillPlan
from torsion.scheduler.backfill.start_estimates import StartEstimate, is_open_ended
from torsion.scheduler.placement import fit
from torsion.scheduler.placement.node_resources import NodeResources, Occupancy
from torsion.scheduler.policy import usage_limits
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.policy.usage_limits import Work

_ABOUT_TO_START = "it is about to start, unless earlier jobs take the free slots"
_REVIEWING = "the scheduler is applying a change of settings or nodes to the waiting jobs"


def explain(cluster: Cluster, job: Job, element: int | None, cache: dict[RequestGroup, str]) -> str:
    """Says what the job waits for, which job is ahead of it, and when it should start.

    The jobs of a request group all wait for the same thing, so that reason is kept in `cache`.
    """
    forecast, group = cluster.forecast(), job.request_group
    if cluster.scheduler.is_reviewing:
        return why_blocked(cluster, job) or _REVIEWING
    if cluster.scheduler.is_over_idle_limit(job):
        return why_blocked(cluster, job)
    estimate = start_estimate_of(forecast, job, element)
    if estimate.reservation and forecast.is_for_preemptor(estimate):
        return "it starts as soon as the jobs that it has preempted have left"
    if group not in cache:
        cache[group] = why_blocked(cluster, job) or _why_group_waits(cluster, forecast, group)
    return join_reasons(
        cache[group],
        _who_is_ahead(cluster, forecast.first, job, estimate),
        _describe_estimate(cluster, estimate),
    )


def start_estimate_of(forecast: Forecast, job: Job, element: int | None) -> StartEstimate:
    """Returns the estimate of when a job or element will start."""
    earlier_elements = 0
    if job.array and element is not None:
        earlier_elements = job.array.ready().count_below(job.array.position(element))
    return forecast.start_estimate(job, earlier_elements)


def why_blocked(cluster: Cluster, job: Job) -> str:
    """Says why the policy does not let the job compete for nodes, as when it is over a limit."""
    scheduler, now = cluster.scheduler, cluster.now.wall
    job_policy = cluster.effective_policy(job.request_group)
    if scheduler.is_over_idle_limit(job) and (excess := scheduler.idle_excess(job_policy)):
        return usage_limits.describe(excess, idle=True)
    if cause := scheduler.why_ineligible(job, now):
        return cause
    work = Work(job_policy, job_policy.nodes, now + job_policy.duration_s)
    excess = scheduler.running_excess(work, now)
    return usage_limits.describe(excess) if excess else ""


def title(cluster: Cluster, job: Job) -> str:
    """Returns "job ID" for an entry in the pending queue, which may be a resume placeholder."""
    placeholder = job.request_group.placeholder
    element = placeholder.element if placeholder else None
    return f"job {cluster.job_id(cluster.jobs[job.number], element)}"


# What a request group waits for.


def _why_group_waits(cluster: Cluster, forecast: Forecast, group: RequestGroup) -> str:
    cause = _first_obstacle(cluster, forecast, group)
    if not cause:
        return _ABOUT_TO_START
    if cluster.effective_policy(group).preempts:
        return f"{cause}; it has found no jobs to preempt that would make room"
    return cause


def _first_obstacle(cluster: Cluster, forecast: Forecast, group: RequestGroup) -> str:
    """Applies the scheduler's constraints one by one, and names the first that the group fails."""
    scheduler, now = cluster.scheduler, cluster.now.wall
    job_policy = cluster.effective_policy(group)
    plan = scheduler.empty_plan(now)

    # Is enough free at all?
    shortage = join_reasons(
        resource_reason.why_no_fit_now(cluster, job_policy),
        resource_reason.why_generic_resources_lack(cluster, job_policy),
    )
    if shortage:
        outlook = _reservation_ahead(cluster, job_policy) or _endless_job_ahead(cluster, job_policy)
        return join_reasons(shortage, outlook)

    # Do admins' reservations and the nodes' own limits let the job use what is free?
    allocations = plan.allocate_now(job_policy, cluster.resources.open)
    if allocations is None:
        return _why_kept_off_free_nodes(cluster, plan, job_policy)

    # Would the job exceed a limit, now that its number of nodes is known?
    work = Work(job_policy, len(allocations), now + job_policy.duration_s)
    if excess := scheduler.running_excess(work, now):
        return usage_limits.describe(excess)

    # Would it delay a job that is ahead of it?
    if cause := _why_it_would_delay_another(cluster, forecast, plan, group, work):
        return cause
    if forecast.first and forecast.first.request_group != group:
        return _why_no_backfill(cluster, job_policy)
    return ""


def _why_it_would_delay_another(
    cluster: Cluster, forecast: Forecast, plan: BackfillPlan, group: RequestGroup, work: Work
) -> str:
    """Adds other groups' backfill reservations to the plan, until one of them is in the way."""
    now, job_policy = cluster.now.wall, cluster.effective_policy(group)
    overlapping_work = []
    for reserved in forecast.reserved.reservations:
        if reserved.job_policy.request_group == group:
            continue
        plan.add(reserved)
        contested = plan.lacking_now(job_policy)
        if not contested and plan.allocate_now(job_policy, cluster.resources.open) is None:
            contested = _contested_resource(plan, job_policy, reserved)
        if contested:
            return (
                f"it would still be using the free {contested} at the time reserved for"
                f" {title(cluster, reserved.job)}{_walltime_hint(job_policy)}"
            )
        if reserved.start < work.end:
            end = now + reserved.job_policy.duration_s
            overlapping_work.append(Work(reserved.job_policy, reserved.nodes, end))
            if excess := cluster.scheduler.running_excess(work, now, overlapping_work):
                return f"{usage_limits.describe(excess)}, counting {title(cluster, reserved.job)}"
    return ""


def _contested_resource(
    plan: BackfillPlan, job_policy: EffectivePolicy, reserved: BackfillReservation
) -> str:
    """Returns the name of the resource of which a backfill reservation leaves too little."""
    chunk, memory_bytes = job_policy.pieces[0]
    for node in reserved.occupancies:
        # A generic resource is planned as a node that has no names.
        if not node.names or not node.has_free(chunk.slots, memory_bytes, chunk.gpus):
            continue
        free_slots, free_bytes, free_gpus = plan.free_now(node, job_policy)
        if free_slots < chunk.slots:
            continue
        if free_gpus < chunk.gpus:
            return "GPUs"
        if free_bytes < memory_bytes:
            return "memory"
    return "slots"


def _why_no_backfill(cluster: Cluster, job_policy: EffectivePolicy) -> str:
    policy = cluster.scheduler.policy
    if policy.backfill == "NONE":
        return "no job overtakes another (BACKFILLPOLICY NONE)"
    if not job_policy.backfills:
        return f"jobs of the QOS {job_policy.qos} may not overtake other jobs (NOBF)"
    if depth := policy.backfill_depth:
        return f"backfill tries only {counted(depth, 'job')} behind the first (BACKFILLDEPTH)"
    return ""


def _why_kept_off_free_nodes(
    cluster: Cluster, plan: BackfillPlan, job_policy: EffectivePolicy
) -> str:
    """Says why the job may not use nodes that have enough free for it."""
    if job_policy.reservation:
        return _why_not_in_own_reservation(cluster, job_policy)
    for node in fit.allowed(job_policy.request, cluster.resources.open):
        has_enough_free = any(
            chunk.suits(node.names) and node.has_free(chunk.slots, memory_bytes, chunk.gpus)
            for chunk, memory_bytes in job_policy.pieces
        )
        if not has_enough_free:
            continue
        usable_slots, _, _ = plan.free_now(node, job_policy)
        if usable_slots < len(node.free_slots):
            if occupancy := _first_reservation_in_the_way(node, job_policy, plan.now):
                return _describe_reservation(cluster, occupancy, job_policy, f" on {node.name}")
            if cause := _why_node_policy_refuses(node, job_policy):
                return cause
    return "it waits for runs that have passed their walltime to end"


def _why_node_policy_refuses(node: NodeResources, job_policy: EffectivePolicy) -> str:
    policy, name = node.policy, node.name
    # This has one entry for each running job.
    users = [run.job_policy.user if run.job_policy else None for run in node.running if run.slots]
    if node.overloaded:
        return f"the load on {name} is {node.load:.1f}, and its MAXLOAD is {policy.max_load:g}"
    if policy.single_job and users:
        return f"{name} runs one job at a time (SINGLEJOB)"
    if 0 < policy.max_jobs <= len(users):
        return f"{name} runs at most {counted(policy.max_jobs, 'job')} (NODECFG MAXJOB)"
    if 0 < policy.max_jobs_per_user <= users.count(job_policy.user):
        limit = counted(policy.max_jobs_per_user, "job")
        return f"{name} runs at most {limit} of one user (NODECFG MAXJOBPERUSER)"
    has_other_user = any(user != job_policy.user for user in users)
    if has_other_user and (node.restricts or job_policy.request.single_user):
        return f"{name} has another user's job, and they may not share it (SINGLEUSER)"
    return ""


def _endless_job_ahead(cluster: Cluster, job_policy: EffectivePolicy) -> str:
    """Says that no nodes are reserved for the job, because a run there may never end."""
    if job_policy.pass_findings.hopeless_at != cluster.resources.epoch:
        return ""
    for node in fit.allowed(job_policy.request, cluster.resources.in_service()):
        if not node.running:
            continue
        last_to_end = node.running[-1]
        if last_to_end.end == inf and last_to_end.slots:
            job_id = format_id(last_to_end.number, cluster.server.name, last_to_end.element)
            return (
                f"no slots are kept idle for it, because job {job_id} has no walltime"
                " and has run for longer than STARVATIONTIME"
            )
    return ""


# Admins' reservations, which are administrative or standing.


def _reservation_ahead(cluster: Cluster, job_policy: EffectivePolicy) -> str:
    """Names a reservation that would keep the job from starting even if the nodes were idle."""
    if job_policy.reservation:
        return _why_not_in_own_reservation(cluster, job_policy)
    now = cluster.now.wall
    if not cluster.scheduler.context(now).reservations:
        return ""
    unreserved_nodes = []
    in_the_way = []
    for node in fit.allowed(job_policy.request, cluster.resources.in_service()):
        occupancy = _first_reservation_in_the_way(node, job_policy, now)
        if occupancy and occupancy.exclusive:
            in_the_way.append(occupancy)
        else:
            unreserved_nodes.append(node)
    if not in_the_way or fit.fits_when_idle(job_policy.request, unreserved_nodes):
        return ""
    return _describe_reservation(cluster, in_the_way[0], job_policy, where="")


def _first_reservation_in_the_way(
    node: NodeResources, job_policy: EffectivePolicy, now: float
) -> Occupancy | None:
    """Returns the node's earliest reservation that the job would run into, and may not use."""
    end = now + job_policy.duration_s
    in_the_way = [
        occupancy
        for occupancy in node.reserved
        if keeps_out(occupancy, job_policy) and occupancy.start < end
    ]
    return min(in_the_way, key=lambda occupancy: occupancy.start, default=None)


def _describe_reservation(
    cluster: Cluster, occupancy: Occupancy, job_policy: EffectivePolicy, where: str
) -> str:
    assert occupancy.reservation is not None
    subject = f"reservation {occupancy.reservation.name}{where}"
    now = cluster.now.wall
    if occupancy.start > now:
        left = time_until(cluster, occupancy.start)
        return f"it would run into {subject}, which begins in {left}{_walltime_hint(job_policy)}"
    if occupancy.end == inf:
        return f"it has no access to {subject}, which has no end"
    return f"it has no access to {subject}, which ends in {time_until(cluster, occupancy.end)}"


def _why_not_in_own_reservation(cluster: Cluster, job_policy: EffectivePolicy) -> str:
    """Says why a job that must run within a reservation has not started there."""
    now, wanted = cluster.now.wall, job_policy.reservation
    usable = [
        reservation
        for reservation in cluster.scheduler.context(now).reservations
        if reservation.name in job_policy.reservations and reservation.answers_to(wanted)
    ]
    name = usable[0].name if usable and wanted == ANY_RESERVATION else wanted
    long_enough = [
        reservation
        for reservation in usable
        if max(now, reservation.start) + job_policy.duration_s <= reservation.end
    ]
    if not long_enough:
        return f"it would not end within reservation {name}{_walltime_hint(job_policy)}"
    start = min(reservation.start for reservation in long_enough)
    if start > now:
        return f"its reservation {name} begins in {time_until(cluster, start)}"
    return f"it waits for room in reservation {name}"


def _walltime_hint(job_policy: EffectivePolicy) -> str:
    if job_policy.request_group.request.walltime_s:
        return ""
    return ", because it has no walltime (give one with qalter -l walltime=)"


# The job's place in the queue, and its start.


def _who_is_ahead(cluster: Cluster, first: Job | None, job: Job, estimate: StartEstimate) -> str:
    """Names the first of all waiting jobs, and says why that job comes before this one."""
    if first is None or first is job or estimate.reservation or estimate.start == inf:
        return ""
    scheduler, now, user = cluster.scheduler, cluster.now.wall, job.request_group.user
    text = f"{title(cluster, first)} is first in line"
    if cluster.effective_policy(first.request_group).own_nodes:
        return f"{text}, and is waiting to resume"
    if estimate.rough and first.request_group == job.request_group:
        return text
    first_priority = scheduler.priority(first, now)
    own_priority = scheduler.priority(job, now)
    if scheduler.is_giving_way(job, now) and first.request_group.user != user:
        return f"{text}, because {user}'s large batch of jobs takes turns with other users' jobs"
    if round(first_priority) > round(own_priority):
        return f"{text}, with priority {first_priority:.0f} against {own_priority:.0f}"
    return text


def _describe_estimate(cluster: Cluster, estimate: StartEstimate) -> str:
    if estimate.start == inf:
        return ""
    if is_open_ended(estimate.start, cluster.now.wall):
        text = "its start depends on jobs that have no walltime"
        return f"nodes are reserved for it, but {text}" if estimate.reserved else text
    left = time_until(cluster, estimate.start)
    if estimate.reserved:
        return f"its start is reserved, and is due within {left}"
    if estimate.rough:
        return f"it should start in about {left}"
    return f"it should start in {left}"
