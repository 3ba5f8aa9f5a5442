"""One scheduling pass: start jobs by priority, reserve nodes for those that must wait, backfill.

A pass works on a `BackfillPlan`, which it fills afresh, in this order:

1. The preemptors' reservations are entered, and preemptors whose victims have left start.
2. The job that has waited longest gets the starvation reservation, for its deadline.
3. Jobs are taken in order of priority. A job starts if it fits now without delaying anything in
   the plan. If not, it is *blocked*, and gets a backfill reservation at the earliest time that it
   fits, until RESERVATIONDEPTH jobs have one. Jobs that start behind a blocked one are backfill.
4. Jobs that are over a soft limit, but within the hard one, take what is left.

A *dry run* makes the same reservations, but starts nothing and leaves the last pass's results as
they are. Forecasts and preemption begin with one, so they cannot disagree with real passes.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from math import inf

from torsion.model.job import Job
from torsion.model.run import Allocation
from torsion.scheduler.backfill.job_reservations import BackfillReservation, PreemptorReservation
from torsion.scheduler.backfill.plan import BackfillPlan
from torsion.scheduler.backfill.shortcuts import Headroom, NoFitCache
from torsion.scheduler.pending_queue import PendingQueue
from torsion.scheduler.placement.node_resources import NodeResources
from torsion.scheduler.policy.default_priority import FRESH_FOR_S
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.policy.priority import Formula
from torsion.scheduler.policy.usage_limits import Excess, Work
from torsion.scheduler.priority_order import PriorityEntry, PriorityOrder
from torsion.scheduler.state import SchedulerState

Allocations = tuple[Allocation, ...]
Start = tuple[Job, Allocations]

# With no more open nodes than this, looking at all of them is cheaper than `NoFitCache`.
_FEW_NODES = 4
# With this many open nodes, adding up their free slots costs more than it is likely to save.
_MAX_NODES_COUNTED = 64
# With more pending queues than this, it pays to rule out those that cannot start beforehand.
_MANY_QUEUES = 100
# With more reservations than this, a suspended job gets one only if another job could take its
# slots now.
_MANY_RESERVATIONS = 64
# Ordering this many pending queues costs as much as one start. Every slice has to order them all,
# so it may spend as much again on starts.
QUEUES_PER_START = 40


def why_ineligible(state: SchedulerState, job: Job, formula: Formula, now: float) -> str:
    """Says why the policy keeps the job from competing for nodes, usage limits aside."""
    rejects_negative = state.context.policy.rejects_negative
    if rejects_negative and formula.priority(state.waiting.wait_s(job, now)) < 0:
        return "its priority is below 0 (REJECTNEGPRIOJOBS)"
    if formula.job_policy.block_reason:
        return formula.job_policy.block_reason
    return formula.why_over_fairshare_cap() if formula.fairshare_caps else ""


def any_could_fit(state: SchedulerState, now: float) -> bool:
    """False only if no eligible job can start now, in which case a pass is not worth making."""
    nodes = state.resources.open
    if not nodes:
        return False
    formulas = state.waiting.eligible.values()
    if len(formulas) > _MANY_QUEUES:
        may_fit = Headroom(nodes, now).may_fit
        return any(may_fit(formula.job_policy) for formula in formulas)
    free_slots = _count_free_slots(nodes) if len(nodes) < _MAX_NODES_COUNTED else inf
    return any(formula.job_policy.slots <= free_slots for formula in formulas)


def _count_free_slots(nodes: list[NodeResources]) -> int:
    return sum([len(node.free_slots) for node in nodes])


class SchedulingPass:
    """One pass over the eligible jobs, or one dry run."""

    def __init__(self, state: SchedulerState, now: float, *, dry_run: bool = False) -> None:
        self._state = state
        self._now = now
        self._dry_run = dry_run
        self._policy = state.context.policy
        self._resources = state.resources
        # The last pass's reservations, by job number. For an array, the first one counts.
        self._previous = {each.job.number: each for each in reversed(state.last_pass.reservations)}
        # Under this policy, a job keeps its reservation even when other jobs come to outrank it.
        self._keeps_reservations = self._policy.reservation_policy == "HIGHEST"

        self.plan = BackfillPlan(state, now, state.last_pass.openings)
        self.order = self._new_order()
        self._no_fit_cache = NoFitCache(state, self.plan)
        self._depth_used: Counter[str] = Counter()  # The reservations made, by depth group.
        # Each blocked head of a queue, with the number of jobs that had started before it.
        self._blocked: list[tuple[EffectivePolicy, int]] = []
        self._over_soft_limit: list[PriorityEntry] = []
        self._started = 0
        self._backfill_tries = 0
        self._allocations_left = inf

        self.starvation_reservation: BackfillReservation | None = None
        self._starvation_settled = False  # The oldest job needs no more attention in this pass.
        self._oldest_is_on_top = False  # The oldest job is the one that is being looked at.

        self.preemptor_reservations: list[BackfillReservation] = []
        # How many jobs at the front of each queue have a preemptor's reservation.
        self._preemptor_counts: Counter[PendingQueue] = Counter()

    def run(self, max_allocations: float = inf) -> Iterator[Start]:
        """Yields the starts. After `max_allocations`, it leaves the other jobs to the next pass."""
        self._allocations_left = max_allocations
        self._enter_preemptor_reservations(self._state.preemption.reservations)
        if self.preemptor_reservations and not self._dry_run:
            yield from self._start_preemptors()
        yield from self._schedule_by_priority()
        if self._dry_run:
            return
        if self._over_soft_limit and not (self._blocked and self._policy.backfill == "NONE"):
            yield from self._start_over_soft_limits()
        self._save_results()

    def make_reservations(self) -> None:
        """Carries out a dry run."""
        for _ in self.run():
            pass

    def excess(self, job: Job, job_policy: EffectivePolicy, node_count: int = 0) -> Excess | None:
        """Returns a limit on running work that the job would exceed if it started now.

        Jobs that have reservations count too, or a later job could use up a limit that they need.
        """
        if not job_policy.limits.running:
            return None
        now = self._now
        end = now + job_policy.duration_s
        planned = [
            Work(each.job_policy, each.nodes, now + each.job_policy.duration_s)
            for each in self.plan.reservations
            if each.start < end and not (each is self.starvation_reservation and each.job is job)
        ]
        work = Work(job_policy, node_count or job_policy.nodes, end)
        return self._state.runs.usage.excess(job_policy.limits.running, work, now, planned)

    def _new_order(self) -> PriorityOrder:
        kept_ahead = self._previous if self._keeps_reservations else ()
        return PriorityOrder(self._state, self._now, kept_ahead)

    # Preemptors.

    def _enter_preemptor_reservations(self, reservations: list[PreemptorReservation]) -> None:
        """Enters those that still hold. They come first, so no other job gets what is freed."""
        state = self._state
        for request_group, shares in reservations:
            pending = state.waiting.admitted.queues.get(request_group)
            if pending is None or pending not in state.waiting.eligible:
                continue
            formula = state.waiting.eligible[pending]
            job_policy = formula.job_policy
            job = pending.job_at(self._preemptor_counts[pending])
            if job is None or not job_policy.preempts:
                continue
            if why_ineligible(state, job, formula, self._now):
                continue
            pools = [state.context.pools[name] for name, _ in job_policy.request.generic]
            if (
                all(node.admits(job_policy.user) for node in shares)
                and state.exclusions.closed_to(job_policy).isdisjoint(shares)
                and self.plan.still_fits(job_policy, shares, (*shares, *pools))
                and not self.excess(job, job_policy, len(shares))
            ):
                reservation = self.plan.reserve_at(job, job_policy, self._now, shares)
                self.preemptor_reservations.append(reservation)
                self._preemptor_counts[pending] += 1

    def _start_preemptors(self) -> Iterator[Start]:
        """Starts the preemptors whose victims have left."""
        plan = self.plan
        still_waiting = []
        for reservation in self.preemptor_reservations:
            plan.cancel(reservation)
            job_policy = reservation.job_policy
            pending = self._state.waiting.admitted.queues.get(job_policy.request_group)
            if pending is None:
                continue  # The start of another element has taken the array to its slot limit.
            if allocations := plan.allocate_within(job_policy, reservation.shares):
                yield pending.head, allocations
                self._started += 1
            elif any(node.has_overdue_run(self._now) for node in reservation.occupancies):
                plan.add(reservation)
                still_waiting.append(reservation)
        if len(still_waiting) < len(self.preemptor_reservations):
            # The queues have moved up, so the remaining reservations belong to other jobs.
            plan.cancel(*still_waiting)
            self.preemptor_reservations = []
            self._preemptor_counts = Counter()
            self._enter_preemptor_reservations([each.for_preemptor() for each in still_waiting])
            self.order = self._new_order()

    def _start_preemptor_elsewhere(self, entry: PriorityEntry) -> Iterator[Start]:
        """Starts a preemptor on other nodes, if its turn comes before its victims have left."""
        job_policy = entry.formula.job_policy
        if not entry.position and not self._dry_run and self._may_overtake(job_policy):
            latest_first = reversed(self.preemptor_reservations)
            reservation = next(each for each in latest_first if each.job_policy is job_policy)
            self.plan.cancel(reservation)
            allocations, excess = self._try_to_allocate(entry.job, job_policy)
            if allocations and not excess:
                self.preemptor_reservations = [
                    each for each in self.preemptor_reservations if each is not reservation
                ]
                self._preemptor_counts[entry.pending] -= 1
                yield from self._start(entry.pending, allocations)
                return
            self.plan.add(reservation)
        if not entry.position:
            self._blocked.append((job_policy, self._started))
        self.order.push_successor(entry)

    # Starting jobs by priority, and by backfill.

    def _schedule_by_priority(self) -> Iterator[Start]:
        order = self.order
        is_strict = self._policy.backfill == "NONE"  # No job may overtake a blocked one.
        reserves_when_full = self._dry_run or self._keeps_reservations
        while order and (self._resources.open or reserves_when_full):
            if self._allocations_left <= 0:
                return
            entry = order.pop()
            job = entry.job
            job_policy = entry.formula.job_policy
            is_head = not entry.position
            if why_ineligible(self._state, job, entry.formula, self._now):
                continue
            if job_policy.own_nodes and self._can_skip_suspended(job_policy):
                continue
            awaits_victims = (
                bool(self.preemptor_reservations)
                and entry.position < self._preemptor_counts[entry.pending]
            )
            excess = None if awaits_victims else self.excess(job, job_policy)
            if excess:
                if is_head and not excess.hard:
                    self._over_soft_limit.append(entry)
                continue

            # Beside a suspended job's priority, every other job would seem out of reach.
            if not self._starvation_settled and not job_policy.own_nodes:
                overdue = self._protect_oldest_job(entry)
                if overdue:
                    order.put_back([entry])
                    yield from self._start(*overdue, reorder=True)
                    continue
            if awaits_victims:
                yield from self._start_preemptor_elsewhere(entry)
                if is_strict and self._blocked:
                    return
                continue

            allocations = None
            if is_head and self._may_overtake(job_policy):
                # Limits are checked again, because only the placement says how many nodes it takes.
                allocations, excess = self._try_to_allocate(job, job_policy)
            if excess:
                if not excess.hard:
                    self._over_soft_limit.append(entry)
            elif allocations and not self._dry_run:
                yield from self._start(entry.pending, allocations)
            else:
                holds_others_up = self._note_blocked(entry)
                if holds_others_up and is_strict:
                    return

    def _start_over_soft_limits(self) -> Iterator[Start]:
        self.order.clear()
        self.order.put_back(self._over_soft_limit)
        while self.order and self._resources.open and self._allocations_left > 0:
            entry = self.order.pop()
            job_policy = entry.formula.job_policy
            if not entry.pending.size or entry.pending.head is not entry.job:
                continue
            if job_policy.backfills or not self._blocked:
                allocations, excess = self._try_to_allocate(entry.job, job_policy)
                if allocations and not (excess and excess.hard):
                    yield from self._start(entry.pending, allocations)

    def _can_skip_suspended(self, job_policy: EffectivePolicy) -> bool:
        has_many = len(self.plan.reservations) > _MANY_RESERVATIONS
        return has_many and not any(node.is_open for node in job_policy.own_nodes)

    def _may_overtake(self, job_policy: EffectivePolicy) -> bool:
        """Whether the job may start before the blocked ones. Asking uses up one backfill try."""
        if not self._blocked or job_policy.own_nodes:
            return True
        self._backfill_tries += 1
        is_out_of_tries = 0 < self._policy.backfill_depth < self._backfill_tries
        return job_policy.backfills and not is_out_of_tries

    def _try_to_allocate(
        self, job: Job, job_policy: EffectivePolicy
    ) -> tuple[Allocations | None, Excess | None]:
        """Returns where the job could start now, and a limit that it would exceed there."""
        plan = self.plan
        nodes = self._resources.open
        if job_policy.own_nodes:
            nodes = [node for node in job_policy.own_nodes if node.is_open]
        # A job's own starvation reservation must not stand in its way.
        own_reservation = self.starvation_reservation
        if own_reservation and own_reservation.job is job:
            plan.cancel(own_reservation)
        else:
            own_reservation = None

        allocations = excess = None
        if not (job_policy.request.generic and plan.lacking_now(job_policy)):
            if len(nodes) <= _FEW_NODES:
                if not self._blocked or any(plan.takes_a_piece(node, job_policy) for node in nodes):
                    allocations = plan.allocate_now(job_policy, nodes)
            elif own_reservation or self._dry_run or job_policy.own_nodes or not self._blocked:
                allocations = plan.allocate_now(job_policy, nodes)
            else:
                allocations = self._no_fit_cache.allocate_now(job_policy)
            if not allocations and len(job_policy.pieces) > 1 and self._may_reserve(job_policy):
                allocations = plan.allocate_as_reserved(job_policy, self._previous.get(job.number))
        if allocations and self.excess(job, job_policy, len(allocations)):
            allocations = plan.allocate_on_fewest_nodes(job_policy, nodes) or allocations
            excess = self.excess(job, job_policy, len(allocations))

        if own_reservation:
            plan.add(own_reservation)
        return allocations, excess

    def _start(
        self, pending: PendingQueue, allocations: Allocations, *, reorder: bool = False
    ) -> Iterator[Start]:
        job = pending.head
        if self._cancel_starvation_reservation(job):
            self._starvation_settled = bool(self._blocked)
            if self._blocked:
                # The next oldest job must be planned before the blocked ones, which takes a pass.
                self._state.last_pass.due_at = self._now
        default_priority = self._state.default_priority
        gave_way = default_priority.bulk_submitters_give_way
        yield job, allocations
        self._started += 1
        if self._started > 1:
            # Some starts change every queue's priority, and a slice has time for fewer of those.
            self._allocations_left -= self.order.effort / QUEUES_PER_START
        self._allocations_left -= len(allocations)
        self.order.effort = 0
        turns_changed = gave_way != default_priority.bulk_submitters_give_way
        self.order.note_start(pending, reorder=reorder or turns_changed)

    # Backfill reservations.

    def _may_reserve(self, job_policy: EffectivePolicy) -> bool:
        return job_policy.may_reserve and (
            job_policy.always_reserves
            or self._depth_used[job_policy.depth_group] < job_policy.reservation_depth
        )

    def _note_blocked(self, entry: PriorityEntry) -> bool:
        """Gives a job that cannot start a reservation, if it is due one.

        Returns False if the job holds no other job up.
        """
        job = entry.job
        job_policy = entry.formula.job_policy
        if job_policy.own_nodes:
            self._reserve(job, job_policy, self._now)
            return False  # The job is suspended, and waits for its own nodes alone.
        if self._may_reserve(job_policy) or self._policy.backfill == "NONE":
            replaced = None if entry.position else self._cancel_starvation_reservation(job)
            if self._reserve(job, job_policy, self._now) is None:
                if replaced:
                    self.plan.add(replaced)
                    self.starvation_reservation = replaced
                return False  # The job fits at no time.
            if self._oldest_is_on_top:
                self._starvation_settled = True
            if not job_policy.always_reserves:
                self._depth_used[job_policy.depth_group] += 1
            if not job_policy.always_reserves and self._may_reserve(job_policy):
                self.order.push_successor(entry)
            else:
                self._narrow_to_backfill_candidates()
        if not entry.position:
            self._blocked.append((job_policy, self._started))
        return True

    def _reserve(
        self, job: Job, job_policy: EffectivePolicy, not_before: float
    ) -> BackfillReservation | None:
        """Reserves the earliest time at which the job fits, and remembers if there is none."""
        epoch = self._resources.epoch
        if job_policy.pass_findings.hopeless_at == epoch:
            return None
        is_unhindered = not_before == self._now and not self.plan.reservations
        previous = self._previous.get(job.number)
        reservation = self.plan.reserve_earliest(job, job_policy, not_before, previous)
        # Before or within an administrative or standing reservation, it may be other jobs'
        # backfill reservations that leave no time, and those change from pass to pass.
        if reservation is None and (is_unhindered or not self._state.context.reservations):
            job_policy.pass_findings.hopeless_at = epoch
        return reservation

    def _narrow_to_backfill_candidates(self) -> None:
        """Drops the jobs that can neither start nor get a reservation in this pass."""
        if self._dry_run:
            self.order.keep_only(self._may_reserve)
            return
        # With a BYPASSWEIGHT, every job that is overtaken has to be seen, in order to be counted.
        if not self._policy.weights["BYPASS"].weight:
            may_fit = self._quick_fit_test()
            depth_used = self._depth_used.get

            def is_candidate(job_policy: EffectivePolicy) -> bool:
                return (
                    may_fit(job_policy)
                    or depth_used(job_policy.depth_group, 0) < job_policy.reservation_depth
                    or job_policy.always_reserves
                )

            self.order.keep_only(is_candidate)
        if self._policy.backfill == "BESTFIT":
            self.order.sort_largest_first()

    def _quick_fit_test(self) -> Callable[[EffectivePolicy], bool]:
        """Returns a test that fails only for jobs that cannot start now."""
        nodes = self._resources.open
        # Under BACKFILLDEPTH, even a job that cannot start uses up a try, so the stricter test
        # would change which jobs start.
        if (
            len(self.order.eligible) <= _MANY_QUEUES
            or self._policy.backfill_depth
            or self.preemptor_reservations
        ):
            free_slots = _count_free_slots(nodes)
            return lambda job_policy: job_policy.slots <= free_slots
        return Headroom(nodes, self._now, self._ordinary_reservations()).may_fit

    def _ordinary_reservations(self) -> list[BackfillReservation]:
        return [each for each in self.plan.reservations if each is not self.starvation_reservation]

    # The starvation reservation.

    def _protect_oldest_job(self, top: PriorityEntry) -> tuple[PendingQueue, Allocations] | None:
        """Reserves nodes for the job that has waited longest, for its deadline.

        If that job is overdue and can start now, it is returned instead. If it is `top`, it is
        about to get its turn anyway, and needs no reservation yet.
        """
        self._oldest_is_on_top = len(self.order.eligible) == 1
        if self._oldest_is_on_top:
            return None
        for deadline, pending in self.order.deadlines(top):
            job = pending.head
            formula = self.order.eligible[pending]
            job_policy = formula.job_policy
            if job_policy.own_nodes or self._preemptor_counts[pending]:
                continue  # The job has a reservation anyway.
            if job_policy.pass_findings.hopeless_at == self._resources.epoch:
                continue
            if self.excess(job, job_policy) or why_ineligible(self._state, job, formula, self._now):
                continue
            if pending is top.pending:
                self._oldest_is_on_top = True
                return None
            if deadline <= self._now:
                deadline = self._now
                allocations, excess = self._try_to_allocate(job, job_policy)
                if excess:
                    continue
                if allocations and not self._dry_run:
                    return pending, allocations
            reservation = self._reuse_starvation_reservation(job, job_policy, deadline)
            self.starvation_reservation = reservation or self._reserve(job, job_policy, deadline)
            if self.starvation_reservation:
                break
        self._starvation_settled = True
        return None

    def _reuse_starvation_reservation(
        self, job: Job, job_policy: EffectivePolicy, deadline: float
    ) -> BackfillReservation | None:
        """Enters the last pass's reservation again, if it was for the deadline itself.

        Such a reservation cannot be improved on, and the starts since then have respected it.
        """
        last_pass = self._state.last_pass
        reservation = last_pass.starvation_reservation
        if reservation is None or self._started:
            return None
        if last_pass.starvation_epoch != self._resources.epoch or reservation.start != deadline:
            return None
        if reservation.job is not job or reservation.job_policy is not job_policy:
            return None
        for node in reservation.occupancies:
            if node.names and (not node.in_service or node.excluded_users):
                return None
        self.plan.add(reservation)
        return reservation

    def _cancel_starvation_reservation(self, job: Job) -> BackfillReservation | None:
        """Cancels and returns the reservation, if it is for this job."""
        reservation = self.starvation_reservation
        if reservation is None or reservation.job is not job:
            return None
        self.plan.cancel(reservation)
        self.starvation_reservation = None
        return reservation

    # The end of the pass.

    def _save_results(self) -> None:
        if self._started:
            for job_policy, started_before in self._blocked:
                job_policy.pass_findings.bypassed += self._started - started_before
        self._state.preemption.reservations = [
            reservation.for_preemptor() for reservation in self.preemptor_reservations
        ]
        last_pass = self._state.last_pass
        last_pass.reservations = self._ordinary_reservations()
        if self._allocations_left <= 0:
            last_pass.unfinished = True
            # The jobs that this pass did not reach must not lose their reservations.
            reached = {reservation.job.number for reservation in self.plan.reservations}
            last_pass.reservations += (
                reservation
                for number, reservation in self._previous.items()
                if number not in reached
            )
        last_pass.starvation_reservation = self.starvation_reservation
        last_pass.starvation_epoch = self._resources.epoch
        if self._blocked and self._policy.weights["URGENCY"].weight:
            last_pass.due_at = min(last_pass.due_at, self._next_change_of_order())

    def _next_change_of_order(self) -> float:
        """Returns when a job stops being fresh, or the starvation reservation comes due."""
        fresh_since = self._now - FRESH_FOR_S
        oldest_fresh = inf
        for pending in self.order.eligible:
            since = pending.head.eligible_at or 0
            if fresh_since < since < oldest_fresh:
                oldest_fresh = since
        times = [oldest_fresh + FRESH_FOR_S]
        if self.starvation_reservation:
            times.append(self.starvation_reservation.start)
        return min([time for time in times if time > self._now], default=inf)
