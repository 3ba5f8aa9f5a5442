"""Making room for jobs that may preempt. It comes before each pass, which then starts them."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial

from torsion.model.job import Job
from torsion.scheduler.backfill.plan import BackfillReservation
from torsion.scheduler.pending_queue import PendingQueue
from torsion.scheduler.placement import fit
from torsion.scheduler.placement.node_resources import NodeResources, Span
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.preemption.candidates import Offers, Victim
from torsion.scheduler.preemption.victim_selection import VictimChoice, VictimSearch
from torsion.scheduler.scheduling_pass import SchedulingPass, why_ineligible
from torsion.scheduler.state import PreemptorReservation, SchedulerState

_MOST_PROMISED = 128
# A unit of effort is a look at one run or node. What a round leaves undone, the next takes up.
_EFFORT = 3000
# After a costly round, the shapes that it could not help are not searched for again at once.
_COSTLY, _LEAST_PAUSE_S, _PAUSE_S_PER_EFFORT, _LONGEST_PAUSE_S = _EFFORT // 4, 0.5, 1e-4, 60

# None for a run that will not give way now to a job of that rank.
Assess = Callable[[NodeResources, Span, tuple[float, float]], Victim | None]


def evictions(
    scheduler: SchedulerState, now: float, assess: Assess
) -> Iterator[tuple[Victim, Job]]:
    """Each victim, and whom it gives way to. The caller evicts it before it asks for more."""
    scheduler.catch_up(now)
    scheduler.preemption_unfinished = False
    if scheduler.is_reviewing:
        return
    lines = [line for line, it in scheduler.contenders.items() if it.terms.preempts]
    if lines:
        yield from _Round(scheduler, now, assess).run(lines)
    else:
        scheduler.promises = []


class _Round:
    def __init__(self, scheduler: SchedulerState, now: float, assess: Assess) -> None:
        self._scheduler, self._now, self._assess = scheduler, now, assess
        self._rehearsal = rehearsal = SchedulingPass(scheduler, now, rehearsal=True)
        deque(rehearsal.run(), 0)
        self._plan, self._promised = rehearsal.plan, rehearsal.promised
        self._counts = Counter(booking.terms for booking in self._promised)
        self._others = self._plan.bookings[len(self._promised) :]
        self._effort = 0
        self._in_vain: dict[EffectivePolicy, int] = {}  # And at what effort.

    def run(self, lines: list[PendingQueue]) -> Iterator[tuple[Victim, Job]]:
        scheduler, now = self._scheduler, self._now
        treatments = {line: scheduler.contenders[line] for line in lines}
        lines.sort(key=lambda it: it.place)
        lines.sort(
            key=lambda it: (treatments[it].terms.rank, scheduler.priority(it.head, now)),
            reverse=True,
        )
        for line in lines:
            if line.size and not why_ineligible(scheduler, line.head, treatments[line], now):
                yield from self._serve(line, treatments[line].terms)
        scheduler.promises = [
            PreemptorReservation(it.terms.shape, it.shares) for it in self._promised
        ]
        scheduler.changes += 1
        for terms, effort in self._in_vain.items() if self._effort > _COSTLY else ():
            pause_s = max(_LEAST_PAUSE_S, effort * len(lines) * _PAUSE_S_PER_EFFORT)
            terms.memo.vain_until = now + min(pause_s, _LONGEST_PAUSE_S)

    def _serve(self, line: PendingQueue, terms: EffectivePolicy) -> Iterator[tuple[Victim, Job]]:
        counts, plan = self._counts, self._plan
        if counts[terms] >= line.size or not (self._scheduler.capacity.open or self._seeks(terms)):
            return
        overruled, taken = self._overrule_bookings(line.head, terms), set[NodeResources]()
        while len(self._promised) < _MOST_PROMISED and (job := line.nth(counts[terms])):
            if self._rehearsal.excess(job, terms):
                break
            effort = self._effort
            choice = self._without_victims(terms) or self._with_victims(terms)
            if choice is None or self._rehearsal.excess(job, terms, len(choice.shares)):
                if self._effort > effort and self._scheduler.offers[terms.rank].complete:
                    self._in_vain[terms] = self._effort - effort
                break
            for victim in choice.victims:
                yield victim, job
            self._promised.append(plan.enter(job, terms, self._now, choice.shares))
            counts[terms] += 1
            taken.update(choice.shares)
        # Later preemptors may have to respect them.
        for booking in overruled:
            served = booking.terms is terms and counts[terms] >= line.size
            if not served and taken.isdisjoint(booking.spans):
                plan.add(booking)
                self._others.append(booking)

    def _overrule_bookings(self, job: Job, terms: EffectivePolicy) -> list[BackfillReservation]:
        """Those of jobs that it outranks. The others, it must not delay."""
        priority = self._scheduler.priority(job, self._now)
        kept: list[BackfillReservation] = []
        overruled: list[BackfillReservation] = []
        for it in self._others:
            outranked = it.terms is terms or (it.terms.preemption and it.terms.rank < terms.rank)
            behind = self._scheduler.priority(it.job, self._now) < priority
            gives_way = outranked or (behind and it is not self._rehearsal.ward)
            (overruled if gives_way else kept).append(it)
        self._plan.cancel(*overruled)
        self._others = kept
        return overruled

    def _without_victims(self, terms: EffectivePolicy) -> VictimChoice | None:
        """It too is promised its place, or a job would take it only to be preempted."""
        capacity = self._scheduler.capacity
        if not capacity.open or self._plan.lacking_now(terms):
            return None
        if (allotments := self._plan.allot_now(terms, capacity.open)) is None:
            return None
        shares = {
            capacity.rooms[it.node]: (len(it.slots), it.memory_bytes, len(it.gpus))
            for it in allotments
        }
        return VictimChoice([], shares)

    def _seeks(self, terms: EffectivePolicy) -> bool:
        """Whether victims are looked for in this round."""
        if self._now < terms.memo.vain_until <= self._now + _LONGEST_PAUSE_S:
            return False
        self._scheduler.preemption_unfinished |= self._effort > _EFFORT
        return not self._scheduler.preemption_unfinished

    def _with_victims(self, terms: EffectivePolicy) -> VictimChoice | None:
        scheduler, capacity = self._scheduler, self._scheduler.capacity
        if not scheduler.preemptible or not self._seeks(terms):
            return None
        victims_on = partial(self._victims_on, terms.rank)
        offers = scheduler.offers.setdefault(terms.rank, Offers())
        self._effort += offers.renew(capacity.in_service(), self._now, victims_on)
        if not offers.complete:
            scheduler.preemption_unfinished = True
            return None
        search = VictimSearch(self._plan, terms, offers.by_room, victims_on)
        choice = search.cheapest(
            fit.allowed(terms.request, scheduler.exclusions.bookable(terms)),
            {scheduler.pools[name]: count for name, count in terms.request.counted},
        )
        self._effort += 1 + search.effort
        return choice

    def _victims_on(self, rank: tuple[float, float], room: NodeResources) -> list[Victim]:
        assess, now = self._assess, self._now
        return [it for span in room.running if span.end > now and (it := assess(room, span, rank))]
