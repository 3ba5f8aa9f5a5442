"""Making room for jobs that may preempt. It comes before each pass, which then starts them."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from math import inf

from torsion.model.job import Job
from torsion.scheduler import placement
from torsion.scheduler.claim import Claim
from torsion.scheduler.passes import IMMINENT_S, Pass, why_ineligible
from torsion.scheduler.plan import Booking
from torsion.scheduler.state import Scheduler
from torsion.scheduler.terms import Terms
from torsion.scheduler.victims import Search, Victim
from torsion.scheduler.waiting import Line

_MOST_AT_ONCE = 64
_MOST_CANDIDATES_TRIED = 20_000
_PAUSE_S_PER_CANDIDATE = 0.0005

# None for a run that cannot be preempted now.
Assess = Callable[[Claim], Victim | None]


def evictions(scheduler: Scheduler, now: float, assess: Assess) -> Iterator[tuple[Victim, Job]]:
    """Each victim, and whom it gives way to. The caller evicts it before it asks for more."""
    scheduler.catch_up(now)
    lines = [line for line, it in scheduler.contenders.items() if it.terms.preempts]
    if lines:
        yield from _Round(scheduler, now, assess).run(lines)
    else:
        scheduler.preemptors = {}


class _Round:
    def __init__(self, scheduler: Scheduler, now: float, assess: Assess) -> None:
        self._scheduler, self._now, self._assess = scheduler, now, assess
        self._rehearsal = rehearsal = Pass(scheduler, now, rehearsal=True)
        deque(rehearsal.run(), 0)
        self._plan, self._promised = rehearsal.plan, rehearsal.promised
        self._tried, self._pause_s = 0, 0.0

    def run(self, lines: list[Line]) -> Iterator[tuple[Victim, Job]]:
        scheduler, now = self._scheduler, self._now
        counts = Counter(scheduler.waiting.lines[it.job.shape] for it in self._promised)
        scheduler.preemptors = counts
        treatments = dict(scheduler.contenders)
        lines.sort(key=lambda it: it.place)
        lines.sort(
            key=lambda it: (treatments[it].terms.rank, scheduler.priority(it.head, now)),
            reverse=True,
        )
        for line in lines:
            terms = treatments[line].terms
            if not line.size or why_ineligible(scheduler, line.head, treatments[line], now):
                continue
            self._overrule_bookings(line.head, terms)
            while len(self._promised) < _MOST_AT_ONCE and (job := line.nth(counts[line])):
                if self._rehearsal.excess(job, terms):
                    break
                if (booking := self._book(job, terms)) is None:
                    for victim in self._victims(terms):
                        yield victim, job
                    if (booking := self._book(job, terms)) is None:
                        break
                self._promised.append(booking)
                counts[line] += 1
        if self._pause_s:
            scheduler.vain_until = now + self._pause_s

    def _overrule_bookings(self, job: Job, terms: Terms) -> None:
        """Those of jobs that it outranks. The others, it must not delay."""
        priority = self._scheduler.priority(job, self._now)
        for it in self._plan.bookings:
            if any(it is promised for promised in self._promised):
                continue
            outranked = it.terms is terms or (it.terms.preemption and it.terms.rank < terms.rank)
            behind = self._scheduler.priority(it.job, self._now) < priority
            if outranked or (behind and it is not self._rehearsal.ward):
                self._plan.cancel(it)

    def _book(self, job: Job, terms: Terms) -> Booking | None:
        """Only if it can start within moments."""
        booking = self._plan.book(job, terms, self._now)
        if booking and booking.start > self._now + IMMINENT_S:
            self._plan.cancel(booking)
            return None
        return booking

    def _victims(self, terms: Terms) -> list[Victim]:
        scheduler, now = self._scheduler, self._now
        if now < scheduler.vain_until < now + 60 or self._tried > _MOST_CANDIDATES_TRIED:
            return []
        candidates = [
            victim
            for claim in scheduler.preemptible
            if claim.terms and claim.terms.rank < terms.rank and claim.evicted_at == inf
            if (victim := self._assess(claim))
        ]
        self._tried += len(candidates)
        rooms = placement.allowed(terms.request, scheduler.capacity.bookable(terms.user))
        victims = Search(self._plan, terms, rooms).cheapest(candidates) if candidates else None
        if victims is None and len(candidates) > _MOST_AT_ONCE:
            self._pause_s += len(candidates) * _PAUSE_S_PER_CANDIDATE
        return victims or []
