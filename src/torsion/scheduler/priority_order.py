"""Puts the waiting jobs in order of priority, for one pass or one forecast.

The jobs of one pending queue start in order, so only the head of each queue competes. The order is
a heap with one entry for each queue, and its cost grows with the number of queues. When a head
starts, or is given a backfill reservation, the job behind it enters the heap.

This module also finds the job that has waited longest, which gets the starvation reservation.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from copy import copy
from heapq import heapify, heappop, heappush
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from torsion.model.job import Job
from torsion.scheduler.pending_queue import PendingQueue
from torsion.scheduler.policy.default_priority import OVERDUE_URGENCY
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.policy.priority import Formula
from torsion.scheduler.state import SchedulerState

# Added to the priority of a job that keeps its reservation under RESERVATIONPOLICY HIGHEST.
_KEPT_AHEAD_BONUS = 10**10
# The oldest job's deadline, as a share of STARVATIONTIME. The rest of that time is left for the
# next oldest job to get its turn.
_DEADLINE_SHARE = 2 / 3


class PriorityEntry(NamedTuple):
    """One job in the order. Entries sort with the job that goes first at the front."""

    negated_priority: float
    tie_break: int  # Usually the job's place.
    negated_user_priority: int  # From `qsub -p`.
    place: int
    position: int  # In its pending queue, where 0 is the head.
    pending: PendingQueue
    job: Job
    formula: Formula


# The heap holds plain tuples with the same fields, which are much faster to make. In such a
# tuple, index 4 is `position`, 5 is `pending` and 7 is `formula`.
_RawEntry = tuple[float, int, int, int, int, PendingQueue, Job, Formula]


class PriorityOrder:
    """The eligible jobs that a pass has yet to look at."""

    def __init__(self, state: SchedulerState, now: float, kept_ahead: Container[int] = ()) -> None:
        """The jobs whose numbers are in `kept_ahead` go before all others."""
        self._state = state
        self._now = now
        self._kept_ahead = kept_ahead
        # During a review only some queues are eligible, and an order of those would mislead.
        self.eligible = {} if state.waiting.is_reviewing else state.waiting.eligible
        # The users who have used `qsub -p`, each with the PBS queue in which they have.
        self._with_user_priorities = {
            _owner_and_queue(pending) for pending in self.eligible if pending.request_group.priority
        }
        self._heap: list[_RawEntry] = []
        self._is_outdated = False
        self._ages: _AgeOrder | None = None
        self.effort = 0  # How many queues have been put in order, counting each time.
        self._build_heap(self.eligible)

    def __bool__(self) -> bool:
        return bool(self._heap)

    def copy(self) -> "PriorityOrder":
        duplicate = copy(self)
        duplicate._heap = list(self._heap)
        return duplicate

    def head_entries(self) -> dict[PendingQueue, _RawEntry]:
        """Returns each queue's entry. It must be called before any entry is popped."""
        return {entry[5]: entry for entry in self._heap}

    def pop(self) -> PriorityEntry:
        if self._is_outdated:
            self._reorder()
        return PriorityEntry._make(heappop(self._heap))

    def put_back(self, entries: Iterable[_RawEntry]) -> None:
        for entry in entries:
            heappush(self._heap, entry)

    def clear(self) -> None:
        self._heap = []

    def keep_only(self, test: Callable[[EffectivePolicy], bool]) -> None:
        self._heap = [entry for entry in self._heap if test(entry[7].job_policy)]
        heapify(self._heap)

    def sort_largest_first(self) -> None:
        """Orders the remaining jobs by their slots, and jobs of equal size as before."""
        if self._is_outdated:
            self._reorder()
        by_priority = map(PriorityEntry._make, sorted(self._heap))
        self._heap = sorted(
            entry._replace(negated_priority=-entry.formula.job_policy.slots, tie_break=index)
            for index, entry in enumerate(by_priority)
        )

    def push_successor(self, entry: PriorityEntry) -> None:
        """Enters the job behind one that stays in its pending queue."""
        position = entry.position + 1
        job = entry.pending.job_at(position) if position < entry.pending.size else None
        if job is None:
            return
        wait_s = self._state.waiting.wait_s(job, self._now)
        key = (-entry.formula.priority(wait_s), job.place_in_queue)
        was_kept_ahead = entry.negated_priority <= -_KEPT_AHEAD_BONUS / 2
        if not was_kept_ahead:
            # A job never sorts before the one in front of it.
            key = max(key, (entry.negated_priority, entry.tie_break))
        successor = entry._replace(
            negated_priority=key[0],
            tie_break=key[1],
            place=job.place_in_queue,
            position=position,
            job=job,
        )
        heappush(self._heap, successor)

    def note_start(self, pending: PendingQueue, *, reorder: bool = False) -> None:
        """Enters the new head of a queue whose head has started.

        `reorder` is needed if other priorities have changed too, or if the old head was not popped.
        """
        if reorder or _owner_and_queue(pending) in self._with_user_priorities:
            # The work is put off, because a start often fills the cluster and ends the pass.
            self._is_outdated = True
        if self._ages:
            self._ages.note_start(pending)
        if reorder:
            self._heap = [entry for entry in self._heap if entry[5] is not pending]
        if pending.size:
            heappush(self._heap, self._entries_of_heads([pending])[0])

    def deadlines(self, top: PriorityEntry) -> Iterator[tuple[float, PendingQueue]]:
        """Yields the time by which each queue's head should start, soonest first.

        A queue has no deadline if the admin's priorities put it further behind `top` than any
        waiting could make up.
        """
        policy = self._state.context.policy
        if not policy.starvation_s:
            return
        urgency_weight = policy.weights["SERVICE"].weight * policy.weights["URGENCY"].weight
        min_base_priority = top.formula.base_priority() - OVERDUE_URGENCY * max(1, urgency_weight)
        giving_way = self._state.default_priority.users_giving_way()
        if self._with_user_priorities or not (self._ages and self._ages.is_valid(giving_way)):
            delays = self._user_priority_delays() if self._with_user_priorities else {}
            self._ages = _AgeOrder(self.eligible, self._now, giving_way, delays)
            self.effort += len(self.eligible)

        def has_deadline(formula: Formula) -> bool:
            job_policy = formula.job_policy
            if not job_policy.may_reserve or not job_policy.reservation_depth:
                return False
            return formula.base_priority() > min_base_priority

        allowed_wait_s = policy.starvation_s * _DEADLINE_SHARE
        for waiting_since, pending in self._ages.oldest_first(has_deadline):
            yield waiting_since + allowed_wait_s, pending

    def _user_priority_delays(self) -> dict[PendingQueue, float]:
        """Returns how much later the deadline is of each queue that `qsub -p` holds back."""
        highest: dict[tuple[str, str], int] = {}
        for pending in self.eligible:
            key = _owner_and_queue(pending)
            priority = pending.request_group.priority
            highest[key] = max(priority, highest.get(key, priority))
        return {
            pending: self._state.context.policy.starvation_s
            for pending in self.eligible
            if pending.request_group.priority < highest[_owner_and_queue(pending)]
        }

    def _reorder(self) -> None:
        """Works out the heads' priorities again. Their successors keep theirs."""
        self._is_outdated = False
        successors = [entry for entry in self._heap if entry[4]]
        self._build_heap([entry[5] for entry in self._heap if not entry[4]])
        self.put_back(successors)

    def _build_heap(self, queues: Iterable[PendingQueue]) -> None:
        entries = self._entries_of_heads(queues)
        self.effort += len(entries)
        self._heap = _apply_user_priorities(entries) if self._with_user_priorities else entries
        heapify(self._heap)

    def _entries_of_heads(self, queues: Iterable[PendingQueue]) -> list[_RawEntry]:
        now = self._now
        eligible = self.eligible
        entries = []
        for pending in queues:
            job = pending.head
            place = pending.head_place
            formula = eligible[pending]
            since = job.eligible_at
            priority = formula.priority(0 if since is None or since > now else now - since)
            if self._kept_ahead and job.number in self._kept_ahead:
                priority += _KEPT_AHEAD_BONUS
            user_priority = pending.request_group.priority
            entries.append((-priority, place, -user_priority, place, 0, pending, job, formula))
        return entries


def _owner_and_queue(pending: PendingQueue) -> tuple[str, str]:
    return pending.request_group.user, pending.request_group.queue


def _apply_user_priorities(raw_entries: list[_RawEntry]) -> list[_RawEntry]:
    """Moves each job behind its owner's jobs in the same PBS queue that have a higher `qsub -p`.

    Jobs only ever move back, so `-p` gains nothing on other users.
    """
    entries = sorted(
        map(PriorityEntry._make, raw_entries),
        key=lambda entry: (_owner_and_queue(entry.pending), entry.negated_user_priority),
    )
    result: list[_RawEntry] = []
    for _, of_owner in groupby(entries, lambda entry: _owner_and_queue(entry.pending)):
        # The sort key of the last job that has a higher user priority.
        last: tuple[float, int] | None = None
        for _, equals in groupby(of_owner, attrgetter("negated_user_priority")):
            level = []
            for entry in equals:
                if last and entry[:2] < last:
                    entry = entry._replace(negated_priority=last[0], tie_break=last[1])
                level.append(entry)
            last = max(entry[:2] for entry in level)
            result += level
    return result


# Since when the head of a queue counts as waiting, the head's place, and the queue.
_Age = tuple[float, int, PendingQueue]


class _AgeOrder:
    """The pending queues in order of how long their heads have waited.

    It must be told of every start, and is valid for as long as the same bulk submitters give way.
    """

    def __init__(
        self,
        eligible: dict[PendingQueue, Formula],
        now: float,
        giving_way: set[str],
        delays: dict[PendingQueue, float],
    ) -> None:
        """`delays` makes some queues count as younger than they are."""
        self._eligible = eligible
        self._now = now
        self._giving_way = giving_way
        self._delays = delays
        self._ages: dict[PendingQueue, _Age] = {}
        # These heaps keep a queue's outdated ages until those come to the top.
        self._bulk_heap: list[_Age] = []
        self._other_heap: list[_Age] = []
        self._popped: list[tuple[list[_Age], _Age]] = []  # By the last search, with their heaps.
        for pending in eligible:
            self._heap_for(pending).append(self._record_age(pending))
        heapify(self._bulk_heap)
        heapify(self._other_heap)

    def is_valid(self, giving_way: set[str]) -> bool:
        return giving_way == self._giving_way and len(self._ages) == len(self._eligible)

    def note_start(self, pending: PendingQueue) -> None:
        self._ages.pop(pending, None)
        if pending in self._eligible:
            heappush(self._heap_for(pending), self._record_age(pending))

    def oldest_first(self, test: Callable[[Formula], bool]) -> Iterator[tuple[float, PendingQueue]]:
        """Yields the queues that pass the test, each with the time since when it has waited.

        The queues of bulk submitters who are giving way come only if no other queue passes.
        """
        while self._popped:
            heappush(*self._popped.pop())
        found = False
        for heap in (self._other_heap, self._bulk_heap):
            while heap:
                age = heappop(heap)
                since, _, pending = age
                if self._ages.get(pending) is not age or pending not in self._eligible:
                    continue
                self._popped.append((heap, age))
                if test(self._eligible[pending]):
                    found = True
                    yield since, pending
            if found:
                return

    def _heap_for(self, pending: PendingQueue) -> list[_Age]:
        is_giving_way = pending.request_group.user in self._giving_way
        return self._bulk_heap if is_giving_way else self._other_heap

    def _record_age(self, pending: PendingQueue) -> _Age:
        since = self._now if pending.head.eligible_at is None else pending.head.eligible_at
        if self._delays:
            since += self._delays.get(pending, 0)
        if pending.request_group.user in self._giving_way:
            # A bulk submitter's queue is starving only if it gets no turn at all.
            since = max(since, self._eligible[pending].job_policy.pass_findings.last_start_at)
        age = self._ages[pending] = (since, pending.head_place, pending)
        return age
