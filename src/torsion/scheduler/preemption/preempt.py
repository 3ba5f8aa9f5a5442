"""One round of preemption, which frees nodes for the waiting jobs that may preempt.

A round comes before each scheduling pass. It starts from a dry run, so that it knows the
reservations that a preemptor must not delay. It then goes through the preemptors, from the highest
level down, and finds each one a place, with victims if need be. That place is kept as a
preemptor's reservation, and a later pass starts the job when the victims have left.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from torsion.model.job import Job
from torsion.scheduler.backfill.job_reservations import BackfillReservation
from torsion.scheduler.pending_queue import PendingQueue
from torsion.scheduler.placement import fit
from torsion.scheduler.placement.node_resources import NodeResources, Occupancy
from torsion.scheduler.policy.credential_policy import PreemptionLevel
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.preemption.candidates import Offers, Victim
from torsion.scheduler.preemption.victim_selection import VictimChoice, VictimSearch
from torsion.scheduler.scheduling_pass import SchedulingPass, why_ineligible
from torsion.scheduler.state import SchedulerState

_MAX_RESERVATIONS = 128
# A unit of effort is a look at one run or node. What one round leaves undone, the next takes up.
_MAX_EFFORT = 3000
# After a costly round, the search pauses for each request group for which it found no victims.
_COSTLY_EFFORT = _MAX_EFFORT // 4
_PAUSE_S_PER_EFFORT = 1e-4
_MIN_PAUSE_S = 0.5
_MAX_PAUSE_S = 60

# Assesses the run that has an occupancy of a node. It returns None if the run will not give way
# now to a job of that level.
AssessRun = Callable[[NodeResources, Occupancy, PreemptionLevel], Victim | None]


def evictions(state: SchedulerState, now: float, assess: AssessRun) -> Iterator[tuple[Victim, Job]]:
    """Carries out one round. See `Scheduler.evictions`."""
    state.preemption.unfinished = False
    if state.waiting.is_reviewing:
        return
    eligible = state.waiting.eligible.items()
    queues = [pending for pending, formula in eligible if formula.job_policy.preempts]
    if queues:
        yield from _Round(state, now, assess).run(queues)
    else:
        state.preemption.reservations = []


class _Round:
    def __init__(self, state: SchedulerState, now: float, assess: AssessRun) -> None:
        self._state = state
        self._now = now
        self._assess = assess
        self._dry_run = SchedulingPass(state, now, dry_run=True)
        self._dry_run.make_reservations()
        self._plan = self._dry_run.plan
        # The preemptors' reservations come first in the plan.
        self._reservations = self._dry_run.preemptor_reservations
        self._other_reservations = self._plan.reservations[len(self._reservations) :]
        self._jobs_served = Counter(reservation.job_policy for reservation in self._reservations)
        self._effort = 0
        self._failed_searches: dict[EffectivePolicy, int] = {}  # With the effort that each took.

    def run(self, queues: list[PendingQueue]) -> Iterator[tuple[Victim, Job]]:
        state = self._state
        now = self._now
        # Evictions can change which queues are eligible.
        formulas = {pending: state.waiting.eligible[pending] for pending in queues}

        def level_and_priority(pending: PendingQueue) -> tuple[PreemptionLevel, float]:
            level = formulas[pending].job_policy.preemption_level
            return level, state.waiting.priority(pending.head, now)

        queues.sort(key=lambda pending: pending.head_place)
        queues.sort(key=level_and_priority, reverse=True)
        for pending in queues:
            if pending.size and not why_ineligible(state, pending.head, formulas[pending], now):
                yield from self._serve(pending, formulas[pending].job_policy)

        state.preemption.reservations = [each.for_preemptor() for each in self._reservations]
        state.preemption.round_count += 1
        if self._effort > _COSTLY_EFFORT:
            for job_policy, effort in self._failed_searches.items():
                pause_s = max(_MIN_PAUSE_S, effort * len(queues) * _PAUSE_S_PER_EFFORT)
                job_policy.pass_findings.no_victim_search_until = now + min(pause_s, _MAX_PAUSE_S)

    def _serve(
        self, pending: PendingQueue, job_policy: EffectivePolicy
    ) -> Iterator[tuple[Victim, Job]]:
        """Finds places for as many of the queue's jobs as possible."""
        served = self._jobs_served
        if served[job_policy] >= pending.size:
            return
        if not self._state.resources.open and not self._may_search(job_policy):
            return
        overruled = self._overrule_reservations(pending.head, job_policy)
        taken_nodes = set[NodeResources]()
        while len(self._reservations) < _MAX_RESERVATIONS:
            job = pending.job_at(served[job_policy])
            choice = self._find_place(job, job_policy) if job else None
            if job is None or choice is None:
                break
            for victim in choice.victims:
                yield victim, job
            reservation = self._plan.reserve_at(job, job_policy, self._now, choice.shares)
            self._reservations.append(reservation)
            served[job_policy] += 1
            taken_nodes.update(choice.shares)
        # Later preemptors may have to respect the reservations that this one did not disturb.
        for reservation in overruled:
            is_replaced = (
                reservation.job_policy is job_policy and served[job_policy] >= pending.size
            )
            if not is_replaced and taken_nodes.isdisjoint(reservation.occupancies):
                self._plan.add(reservation)
                self._other_reservations.append(reservation)

    def _overrule_reservations(
        self, job: Job, job_policy: EffectivePolicy
    ) -> list[BackfillReservation]:
        """Cancels and returns the reservations that the job may delay.

        Those are its own queue's, those of jobs that it could preempt, and those of jobs with a
        lower priority, except for the starvation reservation.
        """
        waiting = self._state.waiting
        priority = waiting.priority(job, self._now)
        kept: list[BackfillReservation] = []
        overruled: list[BackfillReservation] = []
        for reservation in self._other_reservations:
            other = reservation.job_policy
            is_preemptible = (
                other.preemption and other.preemption_level < job_policy.preemption_level
            )
            is_behind = (
                waiting.priority(reservation.job, self._now) < priority
                and reservation is not self._dry_run.starvation_reservation
            )
            if other is job_policy or is_preemptible or is_behind:
                overruled.append(reservation)
            else:
                kept.append(reservation)
        self._plan.cancel(*overruled)
        self._other_reservations = kept
        return overruled

    def _find_place(self, job: Job, job_policy: EffectivePolicy) -> VictimChoice | None:
        """Returns a place for the job within its limits, and remembers a search that failed."""
        if self._dry_run.excess(job, job_policy):
            return None
        effort_before = self._effort
        choice = self._place_without_victims(job_policy) or self._place_with_victims(job_policy)
        if choice and not self._dry_run.excess(job, job_policy, len(choice.shares)):
            return choice
        effort = self._effort - effort_before
        if effort > 0 and self._state.preemption.offers[job_policy.preemption_level].complete:
            self._failed_searches[job_policy] = effort
        return None

    def _place_without_victims(self, job_policy: EffectivePolicy) -> VictimChoice | None:
        """Finds a place that is free already.

        That place is reserved too, or another job could take it, only to be preempted.
        """
        resources = self._state.resources
        if not resources.open or self._plan.lacking_now(job_policy):
            return None
        allocations = self._plan.allocate_now(job_policy, resources.open)
        if allocations is None:
            return None
        shares = {
            resources.nodes[each.node]: (len(each.slots), each.memory_bytes, len(each.gpus))
            for each in allocations
        }
        return VictimChoice([], shares)

    def _may_search(self, job_policy: EffectivePolicy) -> bool:
        """Whether victims are sought for the job in this round. If not, work may be left over."""
        if self._now < job_policy.pass_findings.no_victim_search_until <= self._now + _MAX_PAUSE_S:
            return False
        if self._effort > _MAX_EFFORT:
            self._state.preemption.unfinished = True
        return not self._state.preemption.unfinished

    def _place_with_victims(self, job_policy: EffectivePolicy) -> VictimChoice | None:
        state = self._state
        if not state.runs.preemptible or not self._may_search(job_policy):
            return None
        victims_on = partial(self._victims_on, job_policy.preemption_level)
        offers = state.preemption.offers.setdefault(job_policy.preemption_level, Offers())
        self._effort += offers.renew(state.resources.in_service(), self._now, victims_on)
        if not offers.complete:
            state.preemption.unfinished = True
            return None
        search = VictimSearch(self._plan, job_policy, offers.by_node, victims_on)
        choice = search.cheapest(
            fit.allowed(job_policy.request, state.exclusions.reservable(job_policy)),
            {state.context.pools[name]: count for name, count in job_policy.request.generic},
        )
        self._effort += 1 + search.effort
        return choice

    def _victims_on(self, level: PreemptionLevel, node: NodeResources) -> list[Victim]:
        victims = []
        for occupancy in node.running:
            if occupancy.end > self._now and (victim := self._assess(node, occupancy, level)):
                victims.append(victim)
        return victims
