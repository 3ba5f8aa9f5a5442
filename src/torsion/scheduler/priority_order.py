"""The waiting jobs in order of priority. It costs by lines, for only their heads are compared."""

from collections.abc import Callable, Container, Iterable, Iterator
from copy import copy
from heapq import heapify, heappop, heappush
from itertools import groupby
from typing import NamedTuple

from torsion.model.job import Job
from torsion.scheduler.pending_queue import PendingQueue
from torsion.scheduler.policy.default_priority import OVERDUE
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.policy.seniority import Seniority
from torsion.scheduler.state import SchedulerState, Treatment

_KEPT_AHEAD = 10**10
# Of STARVATIONTIME. The rest is for the job behind the oldest to get its turn in time.
_DEADLINE_SHARE = 2 / 3
# Minus the priority; the place that breaks a tie; minus `qsub -p`; the job's own place; its
# position in its line, counting arrays' elements; its line; the job; and its treatment.
_Entry = tuple[float, int, int, int, int, PendingQueue, Job, Treatment]


class PriorityEntry(NamedTuple):
    lowness: float
    turn: int
    meekness: int
    place: int
    position: int
    line: PendingQueue
    job: Job
    treatment: Treatment


class PriorityOrder:
    def __init__(
        self, scheduler: SchedulerState, now: float, kept_ahead: Container[int] = ()
    ) -> None:
        self._scheduler, self._now, self._kept_ahead = scheduler, now, kept_ahead
        # An order of only some of the lines would mislead.
        self.lines = {} if scheduler.is_reviewing else scheduler.contenders
        self._personal = {(it.shape.user, it.shape.queue) for it in self.lines if it.shape.priority}
        self._heap: list[_Entry] = []
        self._outdated = False
        self._seniority: Seniority | None = None
        self.effort = 0  # How many lines it has put in order, counting each time.
        self._rank(self.lines)

    def __bool__(self) -> bool:
        return bool(self._heap)

    def copy(self) -> "PriorityOrder":
        twin = copy(self)
        twin._heap = list(self._heap)
        return twin

    def entries(self) -> list[PriorityEntry]:
        self._catch_up()
        return list(map(PriorityEntry._make, sorted(self._heap)))

    def head_orders(self) -> dict[PendingQueue, _Entry]:
        """Before any entry is taken: each line's, whose first two fields give its order."""
        return {entry[5]: entry for entry in self._heap}

    def pop(self) -> PriorityEntry:
        self._catch_up()
        return PriorityEntry._make(heappop(self._heap))

    def put_back(self, entries: Iterable[PriorityEntry]) -> None:
        for entry in entries:
            heappush(self._heap, entry)

    def keep(self, test: Callable[[EffectivePolicy], bool]) -> None:
        heapify(heap := [entry for entry in self._heap if test(entry[7][0])])
        self._heap = heap

    def largest_first(self) -> None:
        entries = enumerate(self.entries())
        heap: list[_Entry] = [
            it._replace(lowness=-it.treatment.terms.slots, turn=turn) for turn, it in entries
        ]
        self._heap = sorted(heap)

    def follow(self, entry: PriorityEntry) -> None:
        """Enters the job behind one that stays in its line."""
        position = entry.position + 1
        if position < entry.line.size and (job := entry.line.nth(position)):
            wait_s = self._scheduler.wait_s(job, self._now)
            own = (-entry.treatment.formula.priority(wait_s), job.place_in_line)
            lowness, turn = (
                max(own, (entry.lowness, entry.turn)) if entry.lowness > -_KEPT_AHEAD / 2 else own
            )
            heappush(
                self._heap,
                entry._replace(
                    lowness=lowness, turn=turn, place=own[1], position=position, job=job
                ),
            )

    def renew(self, line: PendingQueue, *, anew: bool = False) -> None:
        """After the head of a line has started. `anew` if other priorities have changed too."""
        self._outdated |= anew or (line.shape.user, line.shape.queue) in self._personal
        if self._seniority:
            self._seniority.note_start(line)
        if anew:
            self._heap = [entry for entry in self._heap if entry[5] is not line]
        if line.size:
            heappush(self._heap, self._heads([line])[0])

    def _catch_up(self) -> None:
        """Not before it is needed, for a start often fills the cluster and ends the pass."""
        if self._outdated:
            self._outdated, followers = False, [it for it in self._heap if it[4]]
            self._rank([it[5] for it in self._heap if not it[4]])
            self.put_back(map(PriorityEntry._make, followers))

    def deadlines(self, top: PriorityEntry) -> Iterator[tuple[float, PendingQueue]]:
        """By when each line's head should start, soonest first.

        A line that the admin's priorities put out of reach of the top has no deadline.
        """
        scheduler, now = self._scheduler, self._now
        policy, urgency = scheduler.policy, scheduler.urgency
        if not policy.starvation_s:
            return
        reach = OVERDUE * max(
            1, policy.weights["SERVICE"].weight * policy.weights["URGENCY"].weight
        )
        allowed_s = policy.starvation_s * _DEADLINE_SHARE
        least = top.treatment.formula.standing() - reach
        giving_way = urgency.users_giving_way()
        if self._personal or not (self._seniority and self._seniority.holds(giving_way)):
            delays = self._modesty() if self._personal else {}
            self._seniority = Seniority(self.lines, now, giving_way, delays)
            self.effort += len(self.lines)

        def has_deadline(treatment: Treatment) -> bool:
            terms, formula = treatment
            return bool(terms.books and terms.depth and formula.standing() > least)

        for since, line in self._seniority.oldest_first(has_deadline):
            yield since + allowed_s, line

    def _modesty(self) -> dict[PendingQueue, float]:
        """A job lets its owner's more urgent ones go first for a while longer: so much, by line."""
        highest: dict[tuple[str, str], int] = {}
        for line in self.lines:
            whose, priority = (line.shape.user, line.shape.queue), line.shape.priority
            highest[whose] = max(priority, highest.get(whose, priority))
        return {
            line: self._scheduler.policy.starvation_s
            for line in self.lines
            if line.shape.priority < highest[line.shape.user, line.shape.queue]
        }

    def _heads(self, lines: Iterable[PendingQueue]) -> list[_Entry]:
        now, treatments, entries = self._now, self.lines, []
        for line in lines:
            job, place, treatment = line.head, line.place, treatments[line]
            since = job.eligible_at
            priority = treatment[1].priority(0 if since is None or since > now else now - since)
            if self._kept_ahead and job.number in self._kept_ahead:
                priority += _KEPT_AHEAD
            entries.append((-priority, place, -line.shape.priority, place, 0, line, job, treatment))
        return entries

    def _rank(self, lines: Iterable[PendingQueue]) -> None:
        entries = self._heads(lines)
        self.effort += len(entries)
        self._heap = _behind_own(entries) if self._personal else entries
        heapify(self._heap)


def _behind_own(entries: list[_Entry]) -> list[_Entry]:
    """A job waits behind those of its owner's in its queue that have a higher `qsub -p`.

    Only ever moving back means that `-p` gains nothing on other users.
    """

    def whose(entry: PriorityEntry) -> tuple[str, str]:
        return entry.line.shape.user, entry.line.shape.queue

    ordered: list[_Entry] = []
    by_owner = sorted(map(PriorityEntry._make, entries), key=lambda it: (whose(it), it.meekness))
    for _, own in groupby(by_owner, whose):
        last: tuple[float, int] | None = None
        for _, equals in groupby(own, lambda it: it.meekness):
            level = [
                it._replace(lowness=last[0], turn=last[1]) if last and it[:2] < last else it
                for it in equals
            ]
            last = max((it.lowness, it.turn) for it in level)
            ordered += level
    return ordered
