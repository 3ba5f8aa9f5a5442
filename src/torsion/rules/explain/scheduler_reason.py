"""Why the scheduler has not started a job that is free to start, and when it should."""

from math import inf

from torsion.model.job import Job
from torsion.model.resource_request import RequestGroup
from torsion.model.scheduler_records import ANY_RESERVATION
from torsion.pbs.escaping import counted
from torsion.pbs.ids import format_id
from torsion.pbs.units import format_duration
from torsion.rules.explain import resource_reason
from torsion.rules.state import Cluster
from torsion.scheduler.backfill.availability import keeps_out
from torsion.scheduler.backfill.forecast import Forecast
from torsion.scheduler.backfill.job_reservations import BackfillReservation
from torsion.scheduler.backfill.plan import BackfillPlan
from torsion.scheduler.backfill.start_estimates import StartEstimate, is_open_ended
from torsion.scheduler.placement import fit
from torsion.scheduler.placement.node_resources import NodeResources, Span
from torsion.scheduler.policy import usage_limits
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.policy.usage_limits import Work

ABOUT_TO_START = "it is about to start, unless earlier jobs take the free slots"
_REVIEWING = "the scheduler is applying a change of settings or nodes to the waiting jobs"


def explain(cluster: Cluster, job: Job, element: int | None, known: dict[RequestGroup, str]) -> str:
    """`known` has what was found for other jobs of the same listing."""
    forecast = cluster.foresee()
    if cluster.scheduler.is_reviewing:
        return why_blocked(cluster, job) or _REVIEWING
    if cluster.scheduler.is_over_idle_limit(job):
        return why_blocked(cluster, job)
    prospect = prospect_of(forecast, job, element)
    if prospect.booking and forecast.is_promised(prospect):
        return "it starts as soon as the jobs that give way to it have left"
    if job.shape not in known:
        known[job.shape] = why_blocked(cluster, job) or _with_preemption(
            cluster, job.shape, _why_not_now(cluster, forecast, job.shape)
        )
    ahead = _who_is_ahead(cluster, forecast.first, job, prospect)
    return "; ".join(filter(None, (known[job.shape], ahead, _when(prospect, cluster.now.wall))))


def prospect_of(forecast: Forecast, job: Job, element: int | None) -> StartEstimate:
    earlier = 0
    if job.array and element is not None:
        earlier = job.array.ready().count_below(job.array.position(element))
    return forecast.prospect(job, earlier)


def why_blocked(cluster: Cluster, job: Job) -> str:
    """Empty if the policy lets it compete for nodes."""
    scheduler, now, terms = cluster.scheduler, cluster.now.wall, cluster.terms(job.shape)
    if scheduler.is_over_idle_limit(job) and (excess := scheduler.idle_excess(terms)):
        return usage_limits.describe(excess, idle=True)
    if cause := scheduler.why_ineligible(job, now):
        return cause
    excess = scheduler.running_excess(Work(terms, terms.nodes, now + terms.duration_s), now)
    return usage_limits.describe(excess) if excess else ""


def _with_preemption(cluster: Cluster, shape: RequestGroup, reason: str) -> str:
    if reason == ABOUT_TO_START or not cluster.terms(shape).preempts:
        return reason
    return f"{reason}; it has found no jobs to preempt that would make room"


def _why_not_now(cluster: Cluster, forecast: Forecast, shape: RequestGroup) -> str:
    """Finds out by adding one constraint after another."""
    scheduler, terms, now = cluster.scheduler, cluster.terms(shape), cluster.now.wall
    rooms, plan = cluster.capacity.open, scheduler.empty_plan(now)
    lacks = [
        resource_reason.why_no_room(cluster, terms),
        resource_reason.why_none_counted(cluster, terms),
    ]
    if any(lacks):
        lacks.append(_reservation_ahead(cluster, terms) or _endless_ahead(cluster, terms))
        return "; ".join(filter(None, lacks))
    if (allotments := plan.allot_now(terms, rooms)) is None:
        return _what_keeps_it_out(cluster, plan, terms)
    work = Work(terms, len(allotments), now + terms.duration_s)
    if excess := scheduler.running_excess(work, now):
        return usage_limits.describe(excess)
    planned = []
    for booking in forecast.reserved.bookings:
        if booking.terms.shape == shape:
            continue
        plan.add(booking)
        if plan.lacking_now(terms) or plan.allot_now(terms, rooms) is None:
            what, whose = (
                plan.lacking_now(terms) or _contested(plan, terms, booking),
                title(cluster, booking.job),
            )
            return f"it would hold the free {what} into the time reserved for {whose}{_hint(terms)}"
        if booking.start < work.end:
            planned.append(Work(booking.terms, booking.nodes, now + booking.terms.duration_s))
            if excess := scheduler.running_excess(work, now, planned):
                return f"{usage_limits.describe(excess)}, counting {title(cluster, booking.job)}"
    if forecast.first and forecast.first.shape != shape:
        if scheduler.policy.backfill == "NONE":
            return "no job overtakes another (BACKFILLPOLICY NONE)"
        if not terms.backfills:
            return f"jobs of the QOS {terms.qos} overtake no other (NOBF)"
        if depth := scheduler.policy.backfill_depth:
            return f"backfill tries only {counted(depth, 'job')} behind the first (BACKFILLDEPTH)"
    return ABOUT_TO_START


def _contested(plan: BackfillPlan, terms: EffectivePolicy, booking: BackfillReservation) -> str:
    """What the booking leaves too little of."""
    chunk, memory_bytes = terms.pieces[0]
    for room in booking.spans:
        if room.names and room.has_free(chunk.slots, memory_bytes, chunk.gpus):
            slots, free_bytes, gpus = plan.free_now(room, terms)
            if slots >= chunk.slots and (gpus < chunk.gpus or free_bytes < memory_bytes):
                return "GPUs" if gpus < chunk.gpus else "memory"
    return "slots"


def _what_keeps_it_out(cluster: Cluster, plan: BackfillPlan, terms: EffectivePolicy) -> str:
    """From nodes that have enough free."""
    if terms.reservation:
        return _why_not_within(cluster, terms)
    for room in fit.allowed(terms.request, cluster.capacity.open):
        suits = any(
            it.suits(room.names) and room.has_free(it.slots, memory, it.gpus)
            for it, memory in terms.pieces
        )
        if suits and plan.free_now(room, terms)[0] < len(room.free_slots):
            if span := _first_in_the_way(room, terms, plan.now):
                return _about(cluster, span, terms, f" on {room.name}")
            if cause := _node_rule(room, terms):
                return cause
    return "it waits for runs that are over their time to be cleared away"


def _reservation_ahead(cluster: Cluster, terms: EffectivePolicy) -> str:
    """One that will keep the job out of every node that could take it."""
    if terms.reservation:
        return _why_not_within(cluster, terms)
    if not cluster.scheduler.context(cluster.now.wall).reservations:
        return ""
    rooms = fit.allowed(terms.request, cluster.capacity.in_service())
    spans = {room: _first_in_the_way(room, terms, cluster.now.wall) for room in rooms}
    clear = [room for room, span in spans.items() if not (span and span.exclusive)]
    if fit.fits_when_idle(terms.request, clear) or len(clear) == len(spans):
        return ""
    return _about(cluster, next(it for it in spans.values() if it and it.exclusive), terms, "")


def _endless_ahead(cluster: Cluster, terms: EffectivePolicy) -> str:
    if terms.memo.hopeless_at != cluster.capacity.epoch:
        return ""
    for room in fit.allowed(terms.request, cluster.capacity.in_service()):
        if room.running and (span := room.running[-1]).end == inf and span.slots:
            job_id = format_id(span.number, cluster.server.name, span.element)
            return (
                f"no slots are kept idle for it, because job {job_id} has no walltime"
                " and has run for longer than STARVATIONTIME"
            )
    return ""


def _first_in_the_way(room: NodeResources, terms: EffectivePolicy, now: float) -> Span | None:
    spans = (
        it for it in room.reserved if keeps_out(it, terms) and it.start < now + terms.duration_s
    )
    return min(spans, key=lambda span: span.start, default=None)


def _about(cluster: Cluster, span: Span, terms: EffectivePolicy, where: str) -> str:
    assert span.reservation is not None
    name, now = span.reservation.name, cluster.now.wall
    if span.start > now:
        begins = f"begins in {format_duration(span.start - now)}"
        return f"it would run into reservation {name}{where}, which {begins}{_hint(terms)}"
    ends = f"ends in {format_duration(span.end - now)}" if span.end < inf else "has no end"
    return f"it has no access to reservation {name}{where}, which {ends}"


def _why_not_within(cluster: Cluster, terms: EffectivePolicy) -> str:
    reservations, now = cluster.scheduler.context(cluster.now.wall).reservations, cluster.now.wall
    own = [
        each
        for each in reservations
        if each.name in terms.reservations and each.answers_to(terms.reservation)
    ]
    name = own[0].name if own and terms.reservation == ANY_RESERVATION else terms.reservation
    if not (long_enough := [it for it in own if max(now, it.start) + terms.duration_s <= it.end]):
        return f"it would not end within reservation {name}{_hint(terms)}"
    if (start := min(it.start for it in long_enough)) > now:
        return f"its reservation {name} begins in {format_duration(start - now)}"
    return f"it waits for room in reservation {name}"


def _node_rule(room: NodeResources, terms: EffectivePolicy) -> str:
    rules, users = room.rules, [it.terms and it.terms.user for it in room.running if it.slots]
    if room.overloaded:
        return f"the load on {room.name} is {room.load:.1f}, and its MAXLOAD is {rules.most_load:g}"
    if rules.single_job and users:
        return f"{room.name} runs one job at a time (SINGLEJOB)"
    if 0 < rules.most_jobs <= len(users):
        return f"{room.name} runs at most {counted(rules.most_jobs, 'job')} (NODECFG MAXJOB)"
    if 0 < rules.most_jobs_per_user <= users.count(terms.user):
        most = counted(rules.most_jobs_per_user, "job")
        return f"{room.name} runs at most {most} of one user (NODECFG MAXJOBPERUSER)"
    if (room.restricts or terms.request.single_user) and set(users) - {terms.user}:
        return f"{room.name} has another user's job, and they may not share it (SINGLEUSER)"
    return ""


def _hint(terms: EffectivePolicy) -> str:
    return (
        ""
        if terms.shape.request.walltime_s
        else ", for it has no walltime (give one with qalter -l walltime=)"
    )


def title(cluster: Cluster, job: Job) -> str:
    element = job.shape.stand_in.element if job.shape.stand_in else None
    return f"job {cluster.job_id(cluster.jobs[job.number], element)}"


def _who_is_ahead(cluster: Cluster, first: Job | None, job: Job, prospect: StartEstimate) -> str:
    if first is None or first is job or prospect.booking or prospect.start == inf:
        return ""
    scheduler, now = cluster.scheduler, cluster.now.wall
    ahead = f"{title(cluster, first)} is first in line"
    if cluster.terms(first.shape).own_rooms:
        return f"{ahead}, to be resumed"
    if prospect.rough and first.shape == job.shape:
        return ahead
    theirs, own = scheduler.priority(first, now), scheduler.priority(job, now)
    if scheduler.is_giving_way(job, now) and first.shape.user != job.shape.user:
        return f"{ahead}, because {job.shape.user}'s flood of jobs takes turns with others"
    return (
        f"{ahead}, with priority {theirs:.0f} against {own:.0f}"
        if round(theirs) > round(own)
        else ahead
    )


def _when(prospect: StartEstimate, now: float) -> str:
    if prospect.start == inf:
        return ""
    if is_open_ended(prospect.start, now):
        kept = "nodes are reserved for it, but " * prospect.reserved
        return f"{kept}its start depends on jobs that have no walltime"
    left = format_duration(max(0, prospect.start - now))
    if prospect.reserved:
        return f"its start is reserved, within {left}"
    return f"it should start in {'about ' * prospect.rough}{left}"
