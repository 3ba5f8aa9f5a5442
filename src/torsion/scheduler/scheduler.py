"""The scheduler's interface. The server and `torsion simulate` both drive it through this class."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from math import inf

from torsion.model.job import Job
from torsion.model.resource_request import RequestGroup
from torsion.model.scheduler_records import FairshareUsage, SchedulerConfig
from torsion.model.settings import Queue, Server
from torsion.scheduler import scheduling_pass
from torsion.scheduler.backfill.forecast import Forecast
from torsion.scheduler.backfill.plan import BackfillPlan
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.pending_queue import PendingQueue
from torsion.scheduler.placement.node_resources import NodeResources
from torsion.scheduler.policy.fairshare import FairshareStanding
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.policy.policy_context import PolicyContext
from torsion.scheduler.policy.priority import Formula
from torsion.scheduler.policy.usage_limits import Excess, Work
from torsion.scheduler.preemption import preempt
from torsion.scheduler.preemption.candidates import Victim
from torsion.scheduler.reservations.standing import Zone
from torsion.scheduler.running_job import RunningJob
from torsion.scheduler.settings import SchedulerSettings
from torsion.scheduler.state import SchedulerState


class Scheduler:
    """Decides which waiting jobs start, and where, and explains its decisions.

    The caller reports changes to `settings`, to the nodes in `capacity`, and to jobs and runs.
    Each method whose answer depends on the settings takes `now`, and first brings the scheduler's
    caches up to date, so calls may come in any order.
    """

    def __init__(
        self,
        configuration: SchedulerConfig,
        server: Server,
        queues: Mapping[str, Queue],
        zone: Zone,
        ledgers: dict[str, FairshareUsage] | None = None,
    ) -> None:
        """Without `ledgers`, usage is counted only while the policy uses fairshare."""
        self.settings = SchedulerSettings(Policy(configuration), server, queues, zone)
        self.state = SchedulerState(self.settings, ledgers)  # For this package and for tests.
        self.capacity = self.state.capacity
        self.exclusions = self.state.exclusions
        self.fairshare = self.state.fairshare
        self._forecast: Forecast | None = None

    # Settings, and what follows from them.

    @property
    def policy(self) -> Policy:
        return self.settings.policy

    def context(self, now: float) -> PolicyContext:
        """Returns the reservations, generic resources and totals that follow from the settings."""
        self.state.catch_up(now)
        return self.state.site

    def effective_policy(self, request_group: RequestGroup, now: float) -> EffectivePolicy:
        self.state.catch_up(now)
        return self.state.treatment(request_group).terms

    def priority_formula(self, request_group: RequestGroup, now: float) -> Formula:
        self.state.catch_up(now)
        return self.state.treatment(request_group).formula

    @property
    def is_reviewing(self) -> bool:
        """Whether a change of settings has reached some pending queues, but not all of them.

        No job starts until the review is done.
        """
        return self.state.is_reviewing

    def has_applied_settings(self, now: float) -> bool:
        """Whether the latest settings have reached every pending queue."""
        self.state.catch_up(now)
        return not self.is_reviewing

    def continue_review(self, now: float) -> None:
        """Applies the settings to one more slice of the pending queues, if any are left."""
        self.state.review_more_lines(now)

    def tick(self) -> None:
        """Drops conclusions that a change in the nodes' free memory may have made wrong.

        Nodes report their memory often, so this is done once a second and not for each report.
        """
        self.state.note_memory_changes()

    # Waiting jobs.

    def enqueue(self, job: Job) -> None:
        """Adds a waiting job, or takes note that an array's ready elements have changed."""
        self.state.enqueue(job)

    def withdraw(self, job: Job) -> None:
        self.state.withdraw(job)

    def pending_queues(self) -> list[PendingQueue]:
        """Returns all of them, including those whose jobs a limit on idle work blocks."""
        return self.state.all_lines()

    def is_over_idle_limit(self, job: Job) -> bool:
        return job.number in self.state.turned_away

    def wait_s(self, job: Job, now: float) -> float:
        """Returns the waiting time that counts toward the job's priority."""
        return self.state.wait_s(job, now)

    def priority(self, job: Job, now: float) -> float:
        self.state.catch_up(now)
        return self.state.priority(job, now)

    # Runs.

    def begin(
        self,
        claim: RunningJob,
        shape: RequestGroup,
        now: float,
        ranks: Collection[int] | None = None,
    ) -> None:
        self.state.begin(claim, shape, now, ranks)

    def keep(self, claim: RunningJob, ranks: Collection[int], now: float) -> None:
        self.state.keep(claim, ranks, now)

    def resume(
        self, claim: RunningJob, shape: RequestGroup | None, ranks: Collection[int], now: float
    ) -> None:
        self.state.resume(claim, shape, ranks, now)

    def release(self, claim: RunningJob, rank: int) -> None:
        self.state.release(claim, rank)

    def finish(
        self, claim: RunningJob, now: float, ended_at: float, cpu_s: float, *, typical: bool
    ) -> None:
        self.state.finish(claim, now, ended_at, cpu_s, typical=typical)

    def amend(self, claim: RunningJob, walltime_s: int, now: float) -> None:
        self.state.amend(claim, walltime_s, now)

    def set_evicted(self, claim: RunningJob, evicted: bool, now: float) -> None:
        self.state.set_evicted(claim, evicted, now)

    def running_jobs(self, now: float) -> Collection[RunningJob]:
        self.state.catch_up(now)
        return self.state.claims

    # Scheduling.

    def starts(
        self,
        now: float,
        on_admitted: Callable[[Job], None] = lambda job: None,
        *,
        one_slice: bool = False,
    ) -> Iterator[scheduling_pass.Start]:
        return scheduling_pass.starts(self.state, now, on_admitted, one_slice=one_slice)

    def evictions(self, now: float, assess: preempt.Assess) -> Iterator[tuple[Victim, Job]]:
        return preempt.evictions(self.state, now, assess)

    @property
    def may_preempt(self) -> bool:
        """Whether `evictions` has anything to do."""
        state = self.state
        return bool(self.policy.preempts or state.promises or state.preemption_unfinished)

    @property
    def may_start_later(self) -> bool:
        """Whether a waiting job could come to start merely because time passes."""
        state = self.state
        return bool(state.waiting.lines and (self.capacity.open or state.preemptible))

    @property
    def has_work_left(self) -> bool:
        """Whether the last slice of scheduling stopped short, so the next should follow at once."""
        return self.state.has_work_left

    @property
    def due_at(self) -> float:
        """When a pass may start a job even though nothing has happened."""
        return self.state.due_at

    def next_reservation_change(self, now: float) -> float:
        """Returns when a reservation next begins or ends."""
        reservations = self.context(now).reservations
        times = (time for each in reservations for time in (each.start, each.end))
        return min((time for time in times if time > now), default=inf)

    def is_reserved_for_preemptor(self, node: NodeResources) -> bool:
        return any(node in reservation.shares for reservation in self.state.promises)

    # Explaining.

    def forecast(self, now: float) -> Forecast:
        self.state.catch_up(now)
        if self._forecast is None or not self._forecast.is_current(now):
            self._forecast = Forecast(self.state, now, self._forecast)
        return self._forecast

    def empty_plan(self, now: float) -> BackfillPlan:
        """Returns a plan with no backfill reservations, on which a caller can try placements."""
        self.state.catch_up(now)
        return BackfillPlan(self.state, now)

    def why_ineligible(self, job: Job, now: float) -> str:
        """Says why the policy keeps the job from competing for nodes, usage limits aside."""
        self.state.catch_up(now)
        treatment = self.state.treatment(job.shape)
        return scheduling_pass.why_ineligible(self.state, job, treatment, now)

    def idle_excess(self, job_policy: EffectivePolicy) -> Excess | None:
        """Returns a limit on idle work that one more such job would exceed."""
        return self.state.idle_excess(job_policy)

    def running_excess(
        self, work: Work, now: float, planned: Collection[Work] = ()
    ) -> Excess | None:
        """Returns a limit on running work that `work` would exceed, counting `planned` too."""
        return self.state.running.excess(work.terms.limits.running, work, now, planned)

    def is_giving_way(self, job: Job, now: float) -> bool:
        """Whether the job's owner is a bulk submitter whose turn it is to let others go first."""
        return self.state.urgency.gives_way(self.effective_policy(job.shape, now))

    # Fairshare.

    def fairshare_standings(self, now: float) -> Iterator[FairshareStanding]:
        self.state.catch_up(now)
        return self.fairshare.standings(now)

    def seed_fairshare(
        self, usage: Iterable[tuple[tuple[str, ...], int, int]], now: float
    ) -> float:
        """Adds another system's usage. See `Fairshare.seed`."""
        self.state.catch_up(now)
        return self.fairshare.seed(usage, now)

    def purge_fairshare(self, now: float) -> None:
        """Deletes the ledgers that have no usage left that counts."""
        self.state.catch_up(now)
        self.fairshare.forget_idle(now)
