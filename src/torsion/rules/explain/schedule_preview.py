"""The schedule ahead: the largest runs, the first jobs in line, and reservations."""

from collections.abc import Iterator
from heapq import nlargest
from math import inf

from torsion.model.job import Job
from torsion.protocol.api_types import Planned
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.rules.state import Cluster

_MOST_OF_A_KIND = 100


def planned(cluster: Cluster, caller: Caller) -> Iterator[Planned]:
    forecast, now, rooms = cluster.foresee(), cluster.now.wall, cluster.capacity.rooms

    def whose(job: Job, element: int | None) -> tuple[str, str]:
        seen = permissions.may_see(cluster.server, caller, job := cluster.jobs[job.number])
        return (cluster.job_id(job, element), job.shape.user) if seen else ("", "")

    def until(time: float) -> float | None:
        return None if time == inf or forecast.is_open_ended(time) else time

    claims = ((it, it.terms) for it in cluster.scheduler.running_jobs(now) if it.terms)
    for claim, terms in nlargest(_MOST_OF_A_KIND, claims, key=lambda it: it[1].slots):
        if job := cluster.jobs.get(claim.number):
            end = claim.start + claim.walltime_s if claim.walltime_s else None
            yield Planned("running", *whose(job, claim.element), terms.slots, claim.start, end)
    for position, (booking, reserved) in enumerate(forecast.ahead()):
        if (reserved or position < _MOST_OF_A_KIND) and until(booking.start) is not None:
            stand_in, terms = booking.job.shape.stand_in, booking.terms
            name, user = whose(booking.job, stand_in.element if stand_in else None)
            end = until(booking.start + terms.duration_s)
            yield Planned(
                "booked" if reserved else "expected", name, user, terms.slots, booking.start, end
            )
    ahead = sorted(
        (it for it in cluster.scheduler.context(now).reservations if it.end > now),
        key=lambda it: it.start,
    )
    for it in ahead[:_MOST_OF_A_KIND]:
        names = rooms if it.nodes is None else it.nodes
        slots = sum(it.slots or rooms[name].slots for name in names if name in rooms)
        yield Planned("reservation", it.name, "", slots, it.start, until(it.end))
