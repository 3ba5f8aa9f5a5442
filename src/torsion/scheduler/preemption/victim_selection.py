"""Which running jobs to preempt for one job, so that the least work is lost."""

from collections.abc import Callable, Collection
from math import inf
from operator import attrgetter
from typing import NamedTuple

from torsion.scheduler.backfill.availability import keeps_out
from torsion.scheduler.backfill.plan import BackfillPlan, Shares
from torsion.scheduler.placement import fit
from torsion.scheduler.placement.node_resources import NodeResources, Span
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.preemption.candidates import Offer, Victim, VictimsOn
from torsion.scheduler.running_job import RunningJob

# More nodes than a job needs are compared, up to so many nodes or runs.
_FEW_ROOMS, _FEW_RUNS = 16, 48
_LOSS, _LOSS_PER_SLOT = attrgetter("loss"), attrgetter("loss_per_slot")
_EFFORT_PER_TRIAL = 3


class VictimChoice(NamedTuple):
    victims: list[Victim]
    shares: Shares  # What the job can have once they are gone.


class VictimSearch:
    """It tries victims out on the nodes' own timelines, and leaves those as it found them."""

    def __init__(
        self,
        plan: BackfillPlan,
        terms: EffectivePolicy,
        offers: dict[NodeResources, Offer],
        victims_on: VictimsOn,
    ) -> None:
        self._plan, self._terms, self._offers = plan, terms, offers
        self._assess = victims_on
        self._on: dict[NodeResources, list[Victim]] = {}
        self._ended: dict[RunningJob, dict[NodeResources, Span]] = {}
        self._versions: dict[NodeResources, int] = {}
        self._licensed: list[Victim] = []
        self.effort = 0

    def cheapest(
        self, rooms: Collection[NodeResources], pools: dict[NodeResources, int]
    ) -> VictimChoice | None:
        """`pools` has how many licences it needs of each. None if no victims would make room."""
        if not all(self._frees_licences(pool, count) for pool, count in pools.items()):
            return None
        self.effort += len(rooms)
        estimates = {room: loss for room in rooms if (loss := self._estimate(room)) < inf}
        promising = sorted(estimates, key=estimates.__getitem__)
        hoped = fit.amounts(self._terms.request, promising, self._could_have)
        if hoped is None:
            return None
        count = max(position for position, room in enumerate(promising, 1) if room in hoped)
        try:
            while not (choices := self._choices(promising, count)) and count < len(promising):
                count = max(2 * count, _FEW_ROOMS)
            return min(choices, key=_cost, default=None)
        finally:
            self._end_only([])
            for room, version in self._versions.items():
                room.version = version  # So that all that is remembered of it still holds.

    def _frees_licences(self, pool: NodeResources, count: int) -> bool:
        """Notes the holders that are worth trying."""
        lacking = count - self._plan.pool_free(pool, self._terms, self._plan.now)
        if lacking <= 0:
            return True
        self.effort += len(pool.running)
        holders = sorted((it for it in self._assess(pool) if it.manner != "SUSPEND"), key=_LOSS)
        self._licensed += holders[: lacking + _FEW_RUNS]
        return sum(it.claim.spans[pool].slots for it in holders) >= lacking

    def _estimate(self, room: NodeResources) -> float:
        """What it would cost to make room for one piece there."""
        least = inf
        for chunk, memory_bytes in self._terms.pieces:
            if chunk.suits(room.names):
                least = min(least, self._loss(room, chunk.slots, memory_bytes, chunk.gpus))
        return least

    def _could_have(self, room: NodeResources, slots: int, memory_bytes: int, gpus: int) -> bool:
        return self._loss(room, slots, memory_bytes, gpus) < inf

    def _loss(self, room: NodeResources, slots: int, memory_bytes: int, gpus: int) -> float:
        """Quick, and errs on the side of hope."""
        terms, now, booked = self._terms, self._plan.now, self._plan.booked.get(room, ())
        if terms.request.exclusive or room.rules.single_job:
            slots = max(slots, room.slots)
        if terms.reservation and not any(
            it.start <= now and not keeps_out(it, terms) for it in room.reserved
        ):
            return inf
        if booked or room.reserved:
            end = now + terms.duration_s
            for span in (*booked, *(it for it in room.reserved if keeps_out(it, terms))):
                in_the_way = span.start < end and span.end > now
                if in_the_way and (span.exclusive or span.slots + slots > room.slots):
                    return inf
            slots += sum(span.slots for span in booked if span.start <= now)
        # Its load would fall too late for the job.
        if room.rules.most_load and room.overloaded:
            return inf
        return self._offers[room].loss((slots, memory_bytes, gpus), now)

    def _choices(self, promising: list[NodeResources], count: int) -> list[VictimChoice]:
        """The first `count` nodes should do, but their order is only a guess."""
        self._end_only([])
        rooms, runs = promising[:count], 0
        for room in promising[count:_FEW_ROOMS]:
            if (runs := runs + len(room.running)) <= _FEW_RUNS:
                rooms.append(room)
        for room in rooms:
            if room not in self._on:
                self._on[room] = self._assess(room)
                self.effort += len(room.running)
        if sum(chunk.count for chunk, _ in self._terms.pieces) == 1:
            groups = [[room] for room in rooms]
        else:
            groups = [rooms, rooms[:count]] if len(rooms) > count else [rooms]
        choices = []
        for group in groups:
            found = (*self._licensed, *(it for room in group for it in self._on[room]))
            victims = list({it.claim: it for it in found}.values())
            alike = len({it.slots for it in victims}) < 2
            for order in (_LOSS,) if alike else (_LOSS, _LOSS_PER_SLOT):
                if choice := self._pruned(group, victims, order):
                    choices.append(choice)
        return choices

    def _pruned(
        self, rooms: list[NodeResources], victims: list[Victim], order: Callable[[Victim], float]
    ) -> VictimChoice | None:
        """Spares each victim that can be spared, from the dearest down."""
        self._end_only(victims)
        plan, terms, needed = self._plan, self._terms, []
        if (shares := plan.fit_at(terms, rooms, plan.now)) is None:
            return None
        # Among equals, the higher rank and then the older run is spared.
        for victim in sorted(
            victims, key=lambda it: (order(it), _rank(it), -it.claim.start), reverse=True
        ):
            self._spare(victim.claim)
            if plan.still_fits(terms, shares, victim.claim.spans):
                continue
            if 1 < len(rooms) <= _FEW_ROOMS and (other := plan.fit_at(terms, rooms, plan.now)):
                shares = other
                continue
            self._end(victim)
            needed.append(victim)
        # Unlike chunks fit again only on nodes in the same order.
        return VictimChoice(needed, {room: shares[room] for room in rooms if room in shares})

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
            self.effort += _EFFORT_PER_TRIAL + len(room.running) // 4
            self._versions.setdefault(room, room.version)
            freed = span._replace(end=self._plan.now)
            if victim.manner == "SUSPEND":  # It gives up nothing but slots.
                freed = freed._replace(slots=span.slots * bool(room.names), memory_bytes=0, gpus=0)
            ended[room] = freed
            room.remove_run(span)
            room.add_run(freed)
            room.running_slots += span.slots - freed.slots

    def _spare(self, claim: RunningJob) -> None:
        for room, span in self._ended.pop(claim).items():
            room.running_slots -= claim.spans[room].slots - span.slots
            room.remove_run(span)
            room.add_run(claim.spans[room])


def _cost(choice: VictimChoice) -> tuple[float, int, list[tuple[float, float]]]:
    victims = [it for it in choice.victims if it.manner]
    return sum(map(_LOSS, victims)), len(victims), sorted(map(_rank, victims), reverse=True)


def _rank(victim: Victim) -> tuple[float, float]:
    terms = victim.claim.terms
    return terms.rank if terms and victim.manner else (-inf, -inf)
