"""The most that the open nodes could give a job now. It rules out many shapes at little cost."""

from collections.abc import Iterable
from math import inf

from torsion.scheduler.backfill.plan import BackfillReservation
from torsion.scheduler.placement.node_resources import NodeResources
from torsion.scheduler.policy.job_policy import EffectivePolicy


class Headroom:
    def __init__(
        self, rooms: list[NodeResources], now: float, bookings: Iterable[BackfillReservation] = ()
    ) -> None:
        """The bookings are those that no job may delay."""
        booked_from: dict[NodeResources, float] = {}
        for booking in bookings:
            for room, span in booking.spans.items():
                if span.exclusive or span.slots >= room.slots:
                    booked_from[room] = min(span.start, booked_from.get(room, inf))
        self._slots = self._gpus = 0
        self._memory_bytes = 0.0
        # For how long some node stays open: to any job, and to one that may use reservations.
        self._longest_s = self._longest_with_access_s = 0.0
        for room in rooms:
            self._slots += len(room.free_slots)
            self._gpus += max(0, room.gpus - len(room.taken_gpus))
            memory_bytes = inf if room.memory_bytes is None else room.memory_bytes
            self._memory_bytes += max(0, memory_bytes - room.unavailable_bytes)
            until = booked_from.get(room, inf)
            self._longest_with_access_s = max(self._longest_with_access_s, until - now)
            for span in room.reserved:
                if span.exclusive and span.start < until:
                    until = span.start
            self._longest_s = max(self._longest_s, until - now)

    def may_fit(self, terms: EffectivePolicy) -> bool:
        """False only if the job certainly cannot start now."""
        longest_s = self._longest_with_access_s if terms.reservations else self._longest_s
        return (
            terms.duration_s <= longest_s + 1  # The second is for rounding.
            and terms.slots <= self._slots
            and terms.memory_bytes <= self._memory_bytes
            and terms.gpus <= self._gpus
        )
