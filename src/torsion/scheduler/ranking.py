"""The waiting jobs in order of priority. It costs by lines, for only their heads are compared."""

from collections.abc import Container
from heapq import heapify, heappop, heappush
from itertools import groupby
from typing import NamedTuple

from torsion.model.job import Job
from torsion.scheduler.state import Scheduler, Treatment
from torsion.scheduler.terms import Terms
from torsion.scheduler.urgency import OVERDUE
from torsion.scheduler.waiting import Line

_KEPT_AHEAD = 10**10


class Entry(NamedTuple):
    """The first four fields order it."""

    lowness: float
    turn: int
    meekness: int
    place: int
    position: int  # In its line, counting arrays' elements.
    job: Job
    line: Line
    treatment: Treatment


class Ranking:
    def __init__(self, scheduler: Scheduler, now: float, kept_ahead: Container[int] = ()) -> None:
        self._scheduler, self._now, self._kept_ahead = scheduler, now, kept_ahead
        treatment = scheduler.treatment
        self.lines = {
            line: found
            for shape, line in scheduler.waiting.lines.items()
            if not (found := treatment(shape)).terms.barred
        }
        self._personal = {(it.shape.user, it.shape.queue) for it in self.lines if it.shape.priority}
        self.heap: list[Entry] = []
        self._rank([(line, 0) for line in self.lines])

    def pop(self) -> Entry:
        return heappop(self.heap)

    def put_back(self, entry: Entry) -> None:
        heappush(self.heap, entry)

    def follow(self, entry: Entry) -> None:
        """Enters the job behind one that stays in its line."""
        if following := self._entry(entry.line, entry.position + 1):
            heappush(
                self.heap,
                max(following, following._replace(lowness=entry.lowness, turn=entry.turn)),
            )

    def renew(self, line: Line, *, anew: bool = False) -> None:
        """After the head of a line has started. `anew` if other priorities have changed too."""
        if anew or (self._personal and (line.shape.user, line.shape.queue) in self._personal):
            others = [(it.line, it.position) for it in self.heap if it.line is not line]
            self._rank([*others, (line, 0)])
        elif entry := self._entry(line, 0):
            heappush(self.heap, entry)

    def deadlines(self, top: Entry) -> list[tuple[float, int, Line]]:
        """By when each line's head should start, as a heap.

        A line that the admin's priorities put out of reach of the top has no deadline.
        """
        scheduler = self._scheduler
        starvation_s, urgency = scheduler.policy.starvation_s, scheduler.urgency
        weights = scheduler.policy.weights
        reach = OVERDUE * max(1, weights["SERVICE"].weight * weights["URGENCY"].weight)
        least = top.treatment.formula.standing() - reach
        found, giving_way = [], []
        for line, (terms, formula) in self.lines.items() if starvation_s else ():
            if line.size and terms.books and terms.depth and formula.standing() > least:
                job = line.head
                since = self._now if job.eligible_at is None else job.eligible_at
                if self._personal and (terms.user, terms.shape.queue) in self._personal:
                    since += self._modesty(terms)
                if urgency.gives_way(terms):
                    giving_way.append(
                        (max(since, terms.memo.last_start) + starvation_s, job.place_in_line, line)
                    )
                else:
                    found.append((since + starvation_s, job.place_in_line, line))
        heapify(found := found or giving_way)
        return found

    def _modesty(self, terms: Terms) -> float:
        """A job lets its owner's more urgent ones go first for a second spell of starvation."""
        shape = terms.shape
        rivals = (it.shape for it in self.lines if it.size and it.shape.priority > shape.priority)
        beaten = any((it.user, it.queue) == (shape.user, shape.queue) for it in rivals)
        return self._scheduler.policy.starvation_s * beaten

    def _entry(self, line: Line, position: int) -> Entry | None:
        if position >= line.size or (job := line.nth(position) if position else line.head) is None:
            return None
        treatment, since, place = self.lines[line], job.eligible_at, job.place_in_line
        priority = treatment.formula.priority(
            0 if since is None or since > self._now else self._now - since
        )
        if job.number in self._kept_ahead and not position:
            priority += _KEPT_AHEAD
        return Entry(-priority, place, -line.shape.priority, place, position, job, line, treatment)

    def _rank(self, positions: list[tuple[Line, int]]) -> None:
        entries = [entry for line, position in positions if (entry := self._entry(line, position))]
        heapify(entries := _behind_own(entries) if self._personal else entries)
        self.heap = entries


def _behind_own(entries: list[Entry]) -> list[Entry]:
    """A job waits behind those of its owner's in its queue that have a higher `qsub -p`.

    Only ever moving back means that `-p` gains nothing on other users.
    """

    def whose(entry: Entry) -> tuple[str, str]:
        return entry.line.shape.user, entry.line.shape.queue

    ordered = []
    for _, own in groupby(sorted(entries, key=lambda it: (whose(it), it.meekness)), whose):
        last: tuple[float, int] | None = None
        for _, equals in groupby(own, lambda it: it.meekness):
            level = [
                it._replace(lowness=last[0], turn=last[1]) if last and it[:2] < last else it
                for it in equals
            ]
            last = max((it.lowness, it.turn) for it in level)
            ordered += level
    return ordered
