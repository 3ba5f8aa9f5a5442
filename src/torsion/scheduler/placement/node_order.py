"""The order in which a job is offered nodes."""

from collections.abc import Callable, Mapping, Sequence
from math import inf

from torsion.scheduler.backfill.availability import keeps_out
from torsion.scheduler.placement.node_resources import NodeResources, Span
from torsion.scheduler.policy.job_policy import EffectivePolicy


def ordered(
    rooms: list[NodeResources],
    policy: str,
    terms: EffectivePolicy,
    booked: Mapping[NodeResources, Sequence[Span]],
    now: float,
) -> list[NodeResources]:
    """`rooms` are by name, and stay as they are."""
    if len(rooms) < 2 or (policy == "FIRSTAVAILABLE" and not terms.reservations):
        return rooms

    def next_need(room: NodeResources) -> float:
        spans = (*booked.get(room, ()), *room.reserved)
        return min((span.start for span in spans if span.start > now), default=inf)

    def score(room: NodeResources) -> float:
        facts = _facts(room) | {"RESAFFINITY": _affinity(room, terms, now)}
        return sum(weight * facts[name] for name, weight in room.rules.formula)

    keys: dict[str, Callable[[NodeResources], float | tuple[float, ...]]] = {
        "LASTAVAILABLE": next_need,
        "MINRESOURCE": lambda it: (it.gpus, it.memory_bytes or 0, it.slots, len(it.free_slots)),
        "CPULOAD": lambda it: max(it.load, len(it.taken)) - it.slots,
        "FASTEST": lambda it: -it.rules.speed,
        "PRIORITY": lambda it: -score(it),
    }
    if policy in keys:
        # Maui goes through its table of nodes backwards.
        backwards = policy in ("LASTAVAILABLE", "MINRESOURCE")
        rooms = sorted(reversed(rooms) if backwards else rooms, key=keys[policy])
    if terms.reservations:
        rooms = sorted(rooms, key=lambda room: -_affinity(room, terms, now))
    return rooms


def _affinity(room: NodeResources, terms: EffectivePolicy, now: float) -> int:
    """1 where the job would use a reservation of its own, and -1 where that is its last resort."""
    for span in room.reserved:
        if span.reservation and span.start < now + terms.duration_s and not keeps_out(span, terms):
            if not set(span.reservation.neutral).isdisjoint(terms.holders):
                return 0
            return 1 if set(span.reservation.last_resort).isdisjoint(terms.holders) else -1
    return 0


def _facts(room: NodeResources) -> dict[str, float]:
    memory_mb = (room.memory_bytes or 0) / 2**20
    return {
        "APROCS": len(room.free_slots),
        "CPROCS": room.slots,
        "AMEM": memory_mb - room.taken_bytes / 2**20,
        "CMEM": memory_mb,
        "LOAD": room.load,
        "JOBCOUNT": len(room.running),
        "SPEED": room.rules.speed,
        "PRIORITY": room.rules.priority,
    }
