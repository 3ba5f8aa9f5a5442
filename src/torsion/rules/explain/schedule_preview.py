"""The schedule that the dashboard draws: the largest runs, the next jobs, and the reservations."""

from collections.abc import Iterator
from heapq import nlargest
from math import inf

from torsion.model.job import Job
from torsion.protocol.api_types import Planned
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.rules.state import Cluster
from torsion.scheduler.backfill.forecast import Forecast

_MAX_ENTRIES_OF_A_KIND = 100


def planned(cluster: Cluster, caller: Caller) -> Iterator[Planned]:
    """Yields the schedule's entries. A job that the caller may not see has no id and no user."""
    forecast = cluster.forecast()
    yield from _largest_runs(cluster, caller)
    yield from _next_jobs(cluster, caller, forecast)
    yield from _reservations(cluster, forecast)


def _largest_runs(cluster: Cluster, caller: Caller) -> Iterator[Planned]:
    runs = cluster.scheduler.running_jobs(cluster.now.wall)
    with_slots = ((run, run.job_policy.slots) for run in runs if run.job_policy)
    for run, slots in nlargest(_MAX_ENTRIES_OF_A_KIND, with_slots, key=lambda pair: pair[1]):
        if job := cluster.jobs.get(run.number):
            job_id, user = _id_and_user(cluster, caller, job, run.element)
            end = run.start + run.walltime_s if run.walltime_s else None
            yield Planned("running", job_id, user, slots, run.start, end)


def _next_jobs(cluster: Cluster, caller: Caller, forecast: Forecast) -> Iterator[Planned]:
    """Yields every job that has a backfill reservation, and the first of the others."""
    for position, (plan, is_reserved) in enumerate(forecast.ahead()):
        is_shown = is_reserved or position < _MAX_ENTRIES_OF_A_KIND
        if not is_shown or _known_time(forecast, plan.start) is None:
            continue
        placeholder = plan.job.request_group.placeholder
        element = placeholder.element if placeholder else None
        job_id, user = _id_and_user(cluster, caller, cluster.jobs[plan.job.number], element)
        end = _known_time(forecast, plan.start + plan.job_policy.duration_s)
        yield Planned(
            "booked" if is_reserved else "expected",
            job_id,
            user,
            plan.job_policy.slots,
            plan.start,
            end,
        )


def _reservations(cluster: Cluster, forecast: Forecast) -> Iterator[Planned]:
    now, nodes = cluster.now.wall, cluster.resources.nodes
    reservations = cluster.scheduler.context(now).reservations
    not_ended = [reservation for reservation in reservations if reservation.end > now]
    not_ended.sort(key=lambda reservation: reservation.start)
    for reservation in not_ended[:_MAX_ENTRIES_OF_A_KIND]:
        names = nodes if reservation.nodes is None else reservation.nodes
        slots = sum(reservation.slots or nodes[name].slots for name in names if name in nodes)
        end = _known_time(forecast, reservation.end)
        yield Planned("reservation", reservation.name, "", slots, reservation.start, end)


def _id_and_user(
    cluster: Cluster, caller: Caller, job: Job, element: int | None
) -> tuple[str, str]:
    if not permissions.may_see(cluster.server, caller, job):
        return "", ""
    return cluster.job_id(job, element), job.request_group.user


def _known_time(forecast: Forecast, time: float) -> float | None:
    """Returns the time, or None if it never comes or depends on a job that has no walltime."""
    return None if time == inf or forecast.is_open_ended(time) else time
