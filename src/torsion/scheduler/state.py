"""All that the scheduler knows. The server and the replay of a log both keep one up to date."""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from heapq import heapify, heappop, heappush
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from torsion.model.job import Job
from torsion.model.resource_request import RequestGroup
from torsion.model.run import Allocation
from torsion.model.scheduler_records import Credential, FairshareUsage, Reservation
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.pending_queue import PendingJobs, PendingQueue
from torsion.scheduler.placement.node_exclusions import Exclusions
from torsion.scheduler.placement.node_resources import ClusterResources, NodeResources, Span
from torsion.scheduler.policy.default_priority import DefaultPriority
from torsion.scheduler.policy.fairshare import Fairshare
from torsion.scheduler.policy.job_policy import FOREVER_S, EffectivePolicy
from torsion.scheduler.policy.node_policy import furnish, make_pools
from torsion.scheduler.policy.policy_context import PolicyContext
from torsion.scheduler.policy.priority import Formula, Weighting
from torsion.scheduler.policy.usage_limits import Excess, Limit, LimitUsage, Work
from torsion.scheduler.preemption.candidates import Offers
from torsion.scheduler.running_job import RunningJob
from torsion.scheduler.settings import SchedulerSettings

if TYPE_CHECKING:
    from torsion.scheduler.backfill.plan import BackfillReservation, Known

_MOST_IDLE_TERMS = 2000
_SEARCH_S_PER_NODE = 0.005
# A clock that goes back by more than this may bring reservations back.
_CLOCK_SLACK_S = 60
# A review's work is counted in jobs moved or access lists checked. Making terms counts for more.
_WORK_PER_SLICE, _WORK_PER_SHAPE = 2000, 20
_FIRST_SLICES = 3  # Enough for most clusters, which then never pause.
# Settings that keep changing begin a review again and again, but stop starts for no longer.
_LONGEST_REVIEW_S = 60


class Treatment(NamedTuple):
    terms: EffectivePolicy
    formula: Formula


class PreemptorReservation(NamedTuple):
    """What is kept for a preemptor while its victims leave. Any job of that shape may take it."""

    shape: RequestGroup
    shares: dict[NodeResources, tuple[int, int, int]]


class SchedulerState:
    def __init__(
        self, settings: SchedulerSettings, ledgers: dict[str, FairshareUsage] | None
    ) -> None:
        self.settings, self._keeps_usage = settings, ledgers is not None
        self._settings_version = -1

        self.capacity = ClusterResources()
        self.exclusions = Exclusions(self.capacity)
        self.waiting = PendingJobs()
        self.contenders: dict[
            PendingQueue, Treatment
        ] = {}  # Those of its lines that are not barred.
        self.outside = PendingJobs()  # The jobs that have yet to get past a limit on idle work.
        self.turned_away = set[int]()
        self.running, self.idle = LimitUsage(), LimitUsage()
        self.fairshare = Fairshare(self.policy, ledgers or {})
        self.urgency = DefaultPriority()
        self.site = PolicyContext(
            self.policy, settings.server, settings.queues, self.capacity.rooms
        )
        self.claims: dict[RunningJob, None] = {}
        self.preemptible: dict[RunningJob, None] = {}
        self.promises: list[PreemptorReservation] = []
        self.offers: dict[tuple[float, float], Offers] = {}  # By the preemptors' rank.
        self.preemption_unfinished = False
        self.pass_unfinished = False  # The last slice of scheduling has left work for the next.
        self.changes = 0
        self.reviews = 0  # How many changes of settings have reached it.
        # What one pass leaves for the next.
        self.bookings: list[BackfillReservation] = []
        self.booked: dict[NodeResources, tuple[Span, ...]] = {}
        self.known: dict[EffectivePolicy, Known] = {}
        self.due_at = inf  # When a pass may start a job although nothing has happened.
        self.ward: tuple[int, BackfillReservation] | None = (
            None  # With the epoch in which it was booked.
        )

        self._treatments: dict[RequestGroup, Treatment] = {}
        self._weightings: dict[tuple[Credential, ...], Weighting] = {}
        self._open_ended: dict[RunningJob, None] = {}  # Oldest first.
        self._good_from = inf  # The site holds from then on.
        # The lines that the last rebuild has yet to reach. They neither contend nor count as idle.
        self._unreviewed: OrderedDict[PendingQueue, None] = OrderedDict()
        self._reviewing_since = inf
        self._unrestricted, self._particular_runs = False, 0
        self._searched_at = -inf

    @property
    def policy(self) -> Policy:
        return self.settings.policy

    @property
    def pools(self) -> dict[str, NodeResources]:
        return self.site.pools

    @property
    def is_permissive(self) -> bool:
        """Whether any job may have the first nodes that have room for it."""
        return self._unrestricted and not self._particular_runs

    @property
    def is_reviewing(self) -> bool:
        """Whether a change of settings has yet to reach some lines. No job starts until it has."""
        return bool(self._unreviewed)

    @property
    def has_work_left(self) -> bool:
        """Whether the last batch stopped short, so that the next should follow at once."""
        return self.pass_unfinished or self.preemption_unfinished

    def treatment(self, shape: RequestGroup) -> Treatment:
        if found := self._treatments.get(shape):
            return found
        lines = len(self.waiting.lines) + len(self.outside.lines)
        if len(self._treatments) > _MOST_IDLE_TERMS + 2 * lines:
            self._treatments = {
                known: treatment
                for known, treatment in self._treatments.items()
                if known in self.waiting.lines or known in self.outside.lines
            }
            self._weightings.clear()
            self.site.credentials.clear()
            self.urgency.configure(self.site.slots, self.policy.starvation_s)
        terms = EffectivePolicy(shape, self.site)
        if (weighting := self._weightings.get(terms.holders)) is None:
            weighting = Weighting(terms.holders, self.site, self.fairshare, self.urgency)
            self._weightings[terms.holders] = weighting
        return self._treatments.setdefault(shape, Treatment(terms, Formula(terms, weighting)))

    def catch_up(self, now: float) -> None:
        if self.capacity.resized or not self._good_from <= now < self.site.good_until:
            self._rebuild(now)
        elif self._settings_version != self.settings.version:
            self._settings_version = self.settings.version
            if not self.site.still_holds(
                self.policy, self.settings.server, self._administrative(now)
            ):
                self._rebuild(now)
            elif queues := self.site.take_changed_queues(self.settings.queues):
                self._rebuild_queues(queues, now)
        self.fairshare.catch_up(now, self.site.slots)
        while self._open_ended and self._is_endless(claim := next(iter(self._open_ended)), now):
            self._withdraw(claim)
            self._lay(claim, now)

    def review_more_lines(self, now: float, slices: float = 1) -> None:
        """Does some of the work that a rebuild has left."""
        if self._unreviewed:
            self.catch_up(now)  # Work on settings that have changed again would be wasted.
            self._review_lines(now, slices)

    def _review_lines(self, now: float, slices: float) -> None:
        self.changes += 1
        overdue = not 0 <= now - self._reviewing_since < _LONGEST_REVIEW_S
        work, index = 0, self.site.index
        most_work = inf if overdue else slices * _WORK_PER_SLICE + index.checks
        while self._unreviewed and work + index.checks < most_work:
            work += self._review(next(iter(self._unreviewed)))

    def note_memory_changes(self) -> None:
        """Drops what passes have found out about jobs that reserve memory, if that has changed."""
        if not self.capacity.memory_changed:
            return
        self.capacity.memory_changed = False
        for terms, _ in self._treatments.values():
            if terms.memory_bytes:
                terms.memo.hopeless_at = -1
        if self.ward and self.ward[1].terms.memory_bytes:
            self.ward = None

    def searched_lately(self, now: float, nodes: int) -> bool:
        """Spaces out the searches that cost by the size of the cluster."""
        lately = nodes > 16 and 0 <= now - self._searched_at < nodes * _SEARCH_S_PER_NODE
        self._searched_at = self._searched_at if lately else now
        return lately

    # Waiting jobs.

    def enqueue(self, job: Job) -> None:
        """Also when an array's ready elements have changed."""
        line = self.waiting.lines.get(job.shape)
        if line and line.holds(job):
            self.changes += 1
            self._count_waiting(job, self.waiting.add(job), 0)
        elif self.treatment(job.shape).terms.limits.idle:
            self.changes += 1
            self.outside.add(job)
        else:
            self._join(job)

    def withdraw(self, job: Job) -> None:
        self.changes += 1
        if self.outside.lines and self.outside.discard(job):
            self.turned_away.discard(job.number)
        elif (line := self.waiting.lines.get(job.shape)) and (shrunk := self.waiting.discard(job)):
            self._count_waiting(job, shrunk, 0 if line in self._unreviewed else -1)
            if not line.size:
                self.contenders.pop(line, None)
                self._unreviewed.pop(line, None)

    def idle_excess(self, terms: EffectivePolicy) -> Excess | None:
        excess = self.idle.excess(terms.limits.idle, _idle_work(terms), 0)
        # One that is too large alone would otherwise never get in.
        return excess if excess and excess.used else None

    def admit(self, now: float, most: float = inf) -> list[Job]:
        """Lets jobs past their idle limits, by priority. Returns those that now start to age.

        If more than `most` could come in, it leaves the rest, and sets `pass_unfinished`.
        """
        admitted: list[Job] = []
        # Those that no job can pass, whatever it asks for. Most lines are turned away by these.
        reached = set[Limit]()

        def entry(line: PendingQueue) -> tuple[float, int, PendingQueue]:
            return -self.priority(line.head, now), line.head.place_in_line, line

        def has_room(line: PendingQueue) -> bool:
            terms = self.treatment(line.shape).terms
            if not line.size or not reached.isdisjoint(terms.limits.idle):
                return False
            if (excess := self.idle_excess(terms)) and excess.limit.counts_jobs:
                reached.add(excess.limit)
            return not excess

        heapify(heads := [entry(line) for line in self.outside.lines.values() if has_room(line)])
        while heads:
            if not has_room(line := heappop(heads)[2]):
                continue
            if most <= 0:
                self.pass_unfinished = True
                return admitted
            job, most = line.head, most - 1
            if job.number in self.turned_away and not self.policy.blocked_jobs_age:
                job.eligible_at = now
                admitted.append(job)
            self.withdraw(job)
            self._join(job)
            if line.size:
                heappush(heads, entry(line))
        for line in self.outside.lines.values():
            for job in line.newest(self.turned_away):
                self.turned_away.add(job.number)
        return admitted

    def priority(self, job: Job, now: float) -> float:
        return self.treatment(job.shape).formula.priority(self.wait_s(job, now))

    def all_lines(self) -> list[PendingQueue]:
        """Those that a limit on idle work keeps outside are included."""
        return [*self.waiting.lines.values(), *self.outside.lines.values()]

    def wait_s(self, job: Job, now: float) -> float:
        """The time that counts toward its priority."""
        blocked = job.number in self.turned_away and not self.policy.blocked_jobs_age
        return 0 if blocked or job.eligible_at is None else max(0, now - job.eligible_at)

    # Runs.

    def begin(
        self,
        claim: RunningJob,
        shape: RequestGroup,
        now: float,
        ranks: Collection[int] | None = None,
    ) -> None:
        """Before its job leaves the line. On all its nodes, unless some are gone."""
        self.catch_up(now)
        terms = self.treatment(shape).terms
        self.ward = None  # Its nodes may just have been taken.
        self.urgency.note_start(terms)
        terms.memo.bypassed, terms.memo.last_start = 0, now
        self.fairshare.change_rate(terms.ledgers, self._rate(terms), now, now)
        self._hold(claim, terms, range(len(claim.allotments)) if ranks is None else ranks, now)

    def keep(self, claim: RunningJob, ranks: Collection[int], now: float) -> None:
        """For a run that has just been suspended."""
        self._hold(claim, None, ranks, now)
        self.capacity.epoch += 1

    def resume(
        self, claim: RunningJob, shape: RequestGroup | None, ranks: Collection[int], now: float
    ) -> None:
        """For a run that an earlier server began, and that still holds these of its nodes."""
        self._hold(claim, self.treatment(shape).terms if shape else None, ranks, now)
        self._good_from = inf  # A rebuild counts it for fairshare.

    def release(self, claim: RunningJob, rank: int) -> None:
        self.changes += 1
        room = self.capacity.rooms[claim.allotments[rank].node]
        room.remove_run(span := claim.spans.pop(room))
        self.capacity.epoch += span.end == inf
        self.capacity.release(claim.allotments[rank])
        self._drop_if_done(claim)

    def finish(
        self, claim: RunningJob, now: float, ended_at: float, cpu_s: float, *, typical: bool
    ) -> None:
        """Its job is done with it. `typical`: its runtime says something of later jobs'."""
        self.catch_up(now)
        if (terms := claim.terms) is None:
            self._withdraw(claim)
            claim.kept, self.changes = (), self.changes + 1
            self._lay(claim, now)
            self._drop_if_done(claim)
            return
        self.fairshare.change_rate(terms.ledgers, -self._rate(terms), ended_at, now)
        if self.policy.fairshare.startswith("UTILIZED"):
            self.fairshare.charge(terms.ledgers, cpu_s, now)
        if typical:
            self.urgency.note_runtime(terms, ended_at - claim.start)
        self.urgency.owner(terms.user).running_slots -= terms.slots
        self._particular_runs -= terms.is_particular
        self._withdraw(claim)
        claim.terms, self.changes = None, self.changes + 1
        if claim.spans:
            self._lay(claim, now)
        self._drop_if_done(claim)

    def amend(self, claim: RunningJob, walltime_s: int, now: float) -> None:
        self._withdraw(claim)
        claim.walltime_s, claim.evicted_at = walltime_s, inf  # It may not be about to end now.
        self._lay(claim, now)
        self.capacity.epoch += 1

    def set_evicted(self, claim: RunningJob, evicted: bool, now: float) -> None:
        """An evicted run is planned to have ended, like one that is over its time."""
        self._withdraw(claim)
        claim.evicted_at = now if evicted else inf
        self._lay(claim, now)
        self.capacity.epoch += 1

    def _hold(
        self, claim: RunningJob, terms: EffectivePolicy | None, ranks: Iterable[int], now: float
    ) -> None:
        held = [claim.allotments[rank] for rank in ranks]
        self.capacity.take(held)
        if terms:
            self.urgency.owner(terms.user).running_slots += terms.slots
            self._particular_runs += terms.is_particular
        claim.terms, self.claims[claim] = terms, None
        self._lay(claim, now, held)

    def _lay(self, claim: RunningJob, now: float, held: list[Allocation] | None = None) -> None:
        """Enters it on its nodes' timelines: those of `held`, or else those that it was on."""
        self.changes += 1
        terms, start, rooms = claim.terms, claim.start, self.capacity.rooms
        if held is None:
            held = [it for it in claim.allotments if rooms.get(it.node) in claim.spans]
        end = limit_end = start + (claim.walltime_s or FOREVER_S)
        if claim.evicted_at < inf:
            end = claim.evicted_at
        elif claim.kept is not None or (not claim.walltime_s and self._is_endless(claim, now)):
            end = inf
        elif not claim.walltime_s and terms:
            self._open_ended[claim] = None
        claim.make_spans(held, end, rooms, self.pools)
        if terms and terms.preemption:
            self.preemptible[claim] = None
        if terms and terms.limits.scopes:
            claim.work = Work(terms, len(claim.allotments), limit_end)
            self.running.add(claim.work, 1)
        for room, span in claim.spans.items():
            room.add_run(span)

    def _withdraw(self, claim: RunningJob) -> None:
        self._open_ended.pop(claim, None)
        self.preemptible.pop(claim, None)
        for room, span in claim.spans.items():
            room.remove_run(span)
            self.capacity.note_gain(room, lasting=span.end == inf)
        if claim.work:
            self.running.add(claim.work, -1)
            claim.work = None

    def _drop_if_done(self, claim: RunningJob) -> None:
        if not claim.spans and not claim.terms:
            self.claims.pop(claim, None)

    def _is_endless(self, claim: RunningJob, now: float) -> bool:
        """Keeping slots idle until a job ends that has no walltime is worth only so long a wait."""
        return 0 < self.policy.starvation_s < now - claim.start

    def _rate(self, terms: EffectivePolicy) -> float:
        kind = self.policy.fairshare.rstrip("%")
        return (
            0
            if kind == "UTILIZEDPS"
            else terms.equivalents
            if kind == "DEDICATEDPES"
            else terms.slots
        )

    def _join(self, job: Job) -> None:
        self.changes += 1
        grown = self.waiting.add(job)
        line, treatment = self.waiting.lines[job.shape], self.treatment(job.shape)
        self._count_waiting(job, grown, 0 if line in self._unreviewed else 1)
        if not treatment.terms.barred and line not in self._unreviewed:
            self.contenders[line] = treatment

    def _count_waiting(self, job: Job, elements: int, jobs: int) -> None:
        terms = self.treatment(job.shape).terms
        self.urgency.note_waiting(terms, elements)
        if jobs and terms.limits.scopes:
            self.idle.add(_idle_work(terms), jobs)

    def _administrative(self, now: float) -> list[Reservation]:
        return self.settings.unexpired_reservations(now)

    def _rebuild(self, now: float) -> None:
        capacity, policy = self.capacity, self.policy
        rooms = capacity.rooms.values()
        self._settings_version, capacity.resized = self.settings.version, False
        for claim in self.claims:
            self._withdraw(claim)
        keeps_usage = self._keeps_usage or bool(policy.fairshare)
        series = self.site.series
        self.site = PolicyContext(
            policy,
            self.settings.server,
            self.settings.queues,
            capacity.rooms,
            keeps_usage=keeps_usage,
        )
        self.site.reserve(self._administrative(now), now, self.settings.zone, series)
        self._good_from = now - _CLOCK_SLACK_S
        furnish(capacity, policy, self.site.reservations)
        self.site.pools = make_pools(policy)
        self._unrestricted = (
            (policy.allocation, policy.rejects_negative) == ("FIRSTAVAILABLE", False)
            and policy.reservation_policy != "HIGHEST"
            and not policy.preempts
            and not any(room.reserved or room.restricts or room.rules.most_load for room in rooms)
        )
        self._treatments, self.known, self.running, self.idle = {}, {}, LimitUsage(), LimitUsage()
        self.offers, self._weightings = {}, {}
        self.fairshare.configure(policy, now)
        self.urgency.configure(self.site.slots, policy.starvation_s)
        for claim in sorted(self.claims, key=lambda it: it.start):
            if claim.terms:
                claim.terms = self.treatment(claim.terms.shape).terms
                self.fairshare.resume(claim.terms.ledgers, self._rate(claim.terms))
            self._lay(claim, now)
        self.contenders = {}
        # Lines outside come too, or the next pass would have to make all their terms at once.
        self._begin_review(self.all_lines(), now)

    def _rebuild_queues(self, queues: set[str], now: float) -> None:
        """Leaves other queues' jobs and runs alone."""
        lines = [line for line in self.waiting.lines.values() if line.shape.queue in queues]
        for line in lines:
            if line not in self._unreviewed:
                self.idle.add(_idle_work(self.treatment(line.shape).terms), -line.job_count())
                self.contenders.pop(line, None)
        lines += (line for line in self.outside.lines.values() if line.shape.queue in queues)
        for shape in [shape for shape in self._treatments if shape.queue in queues]:
            del self._treatments[shape]
        self.known, self.offers, self._weightings = {}, {}, {}
        self.urgency.configure(self.site.slots, self.policy.starvation_s)
        for claim in self.claims:
            if claim.terms and claim.terms.shape.queue in queues:
                self._withdraw(claim)
                claim.terms = self.treatment(claim.terms.shape).terms
                self._lay(claim, now)
        self._open_ended = dict.fromkeys(sorted(self._open_ended, key=lambda claim: claim.start))
        self._begin_review(lines, now)

    def _begin_review(self, lines: list[PendingQueue], now: float) -> None:
        if not self._unreviewed:
            self._reviewing_since = now
        self._unreviewed.update(dict.fromkeys(lines))
        self.reviews += 1
        self._review_lines(now, _FIRST_SLICES)
        self.capacity.epoch += 1
        self.changes += 1

    def _review(self, line: PendingQueue) -> int:
        """Applies the present settings to a line, or to a part of it. Returns the work done."""
        work = 1 if line.shape in self._treatments else _WORK_PER_SHAPE
        terms = (treatment := self.treatment(line.shape)).terms
        if self.waiting.lines.get(line.shape) is line:
            if terms.limits.idle:
                # Each job must get past the limit again. The line is done with when it is empty.
                self.withdraw(job := line.head)
                self.outside.add(job)
                return work + 1
            if not terms.barred:
                self.contenders[line] = treatment
            self.idle.add(_idle_work(terms), line.job_count())
        del self._unreviewed[line]
        return work


def _idle_work(terms: EffectivePolicy) -> Work:
    return Work(terms, terms.nodes, terms.duration_s)
