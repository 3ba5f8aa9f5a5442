"""Which running jobs to preempt for one job, so that the least work is lost."""

from bisect import bisect_left
from collections.abc import Callable, Collection
from math import inf
from typing import NamedTuple

from torsion.scheduler.capacity import Room, Span
from torsion.scheduler.claim import Claim
from torsion.scheduler.plan import Plan
from torsion.scheduler.terms import Terms

# Up to so many nodes, each victim is tried for whether the job could do without it.
_FEW_ROOMS = 16


class Victim(NamedTuple):
    claim: Claim
    manner: str  # As PREEMPTPOLICY. Empty for a run that is leaving already.
    loss: float  # In slot-seconds.

    @property
    def slots(self) -> int:
        return sum(span.slots for room, span in self.claim.spans.items() if room.names)


class Search:
    """It tries victims out on the nodes' own timelines, and leaves those as it found them."""

    def __init__(self, plan: Plan, terms: Terms, rooms: Collection[Room]) -> None:
        self._plan, self._terms, self._rooms = plan, terms, rooms
        self._ended: dict[Claim, dict[Room, Span]] = {}
        self._on: dict[Room, list[Victim]] = {}

    def cheapest(self, candidates: list[Victim]) -> list[Victim] | None:
        """None if even all of them would not make room."""
        for victim in sorted(candidates, key=_loss_per_slot):
            for room in victim.claim.spans:
                self._on.setdefault(room, []).append(victim)
        rooms = sorted(
            (room for room in self._rooms if room in self._on or room.is_open), key=self._estimate
        )
        try:
            if not self._suffice(rooms):
                return None
            count = bisect_left(range(len(rooms)), True, key=lambda it: self._suffice(rooms[:it]))
            # A few more nodes than it needs, since their order is only a guess.
            rooms = rooms[: max(count, min(2 * count + 3, _FEW_ROOMS))]
            choices = [self._pruned(rooms, order) for order in (_loss, _loss_per_slot)]
            return min(choices, key=lambda victims: (sum(map(_loss, victims)), len(victims)))
        finally:
            self._end_only([])

    def _estimate(self, room: Room) -> float:
        """What it would cost to free one piece's slots there."""
        lacking = min(chunk.slots for chunk, _ in self._terms.pieces) - len(room.free_slots)
        loss = 0.0
        for victim in self._on.get(room, ()):
            if lacking > 0:
                loss, lacking = loss + victim.loss, lacking - victim.claim.spans[room].slots
        return inf if lacking > 0 else loss

    def _victims_on(self, rooms: list[Room]) -> list[Victim]:
        wanted = dict(self._terms.request.counted)
        pools = [room for room in self._on if not room.names and room.name in wanted]
        return list({it: None for room in (*rooms, *pools) for it in self._on.get(room, ())})

    def _suffice(self, rooms: list[Room]) -> bool:
        self._end_only(self._victims_on(rooms))
        return self._fit(rooms) is not None

    def _fit(self, rooms: list[Room]) -> dict[Room, tuple[int, int, int]] | None:
        return self._plan.fit_at(self._terms, rooms, self._plan.now)

    def _pruned(self, rooms: list[Room], order: Callable[[Victim], float]) -> list[Victim]:
        """Spares each victim that can be spared, from the dearest down."""
        victims = self._victims_on(rooms)
        self._end_only(victims)
        shares, needed = self._fit(rooms), []
        assert shares is not None
        # Among equals, the higher rank and then the older run is spared.
        victims.sort(key=lambda it: (order(it), _rank(it), -it.claim.start), reverse=True)
        for victim in victims:
            self._spare(victim.claim)
            if len(rooms) <= _FEW_ROOMS:
                fits = self._fit(rooms) is not None
            else:
                fits = self._plan.still_fits(self._terms, shares, victim.claim.spans)
            if not fits:
                self._end(victim)
                needed.append(victim)
        return needed

    def _end_only(self, victims: list[Victim]) -> None:
        wanted = {victim.claim for victim in victims}
        for claim in [claim for claim in self._ended if claim not in wanted]:
            self._spare(claim)
        for victim in victims:
            if victim.claim not in self._ended:
                self._end(victim)

    def _end(self, victim: Victim) -> None:
        self._ended[victim.claim] = ended = {}
        for room, span in victim.claim.spans.items():
            ended[room] = span._replace(end=self._plan.now)
            if victim.manner == "SUSPEND":  # It gives up nothing but slots.
                slots = span.slots if room.names else 0
                ended[room] = ended[room]._replace(slots=slots, memory_bytes=0, gpus=0)
            room.remove_run(span)
            room.add_run(ended[room])
            room.running_slots += span.slots - ended[room].slots

    def _spare(self, claim: Claim) -> None:
        for room, span in self._ended.pop(claim).items():
            room.running_slots -= claim.spans[room].slots - span.slots
            room.remove_run(span)
            room.add_run(claim.spans[room])


def _loss(victim: Victim) -> float:
    return victim.loss


def _loss_per_slot(victim: Victim) -> float:
    return victim.loss / max(1, victim.slots)


def _rank(victim: Victim) -> tuple[float, float]:
    assert victim.claim.terms is not None
    return victim.claim.terms.rank
