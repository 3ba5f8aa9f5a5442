"""The scheduler's interface. The server and `torsion simulate` both drive it through this class."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from math import inf

from torsion.model.job import Job
from torsion.model.resource_request import RequestGroup
from torsion.model.scheduler_records import FairshareUsage, SchedulerConfig
from torsion.model.settings import Queue, Server
from torsion.scheduler import scheduling_loop, scheduling_pass
from torsion.scheduler.backfill.forecast import Forecast
from torsion.scheduler.backfill.plan import BackfillPlan
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.pending_queue import PendingQueue
from torsion.scheduler.placement.node_resources import NodeResources
from torsion.scheduler.policy.fairshare import FairshareStanding, ImportedUsage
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

    The caller reports changes to `settings`, to the nodes in `resources`, and to jobs and runs.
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
        self.resources = self.state.resources
        self.exclusions = self.state.exclusions
        self.fairshare = self.state.fairshare
        self._forecast: Forecast | None = None

    # Settings, and what follows from them.

    @property
    def policy(self) -> Policy:
        return self.settings.policy

    def context(self, now: float) -> PolicyContext:
        """Returns the reservations, generic resources and totals that follow from the settings."""
        self.state.refresh(now)
        return self.state.context

    def effective_policy(self, request_group: RequestGroup, now: float) -> EffectivePolicy:
        self.state.refresh(now)
        return self.state.policies.formula(request_group).job_policy

    def priority_formula(self, request_group: RequestGroup, now: float) -> Formula:
        self.state.refresh(now)
        return self.state.policies.formula(request_group)

    @property
    def is_reviewing(self) -> bool:
        """Whether a change of settings has reached some pending queues, but not all of them.

        No job starts until the review is done.
        """
        return self.state.waiting.is_reviewing

    def has_applied_settings(self, now: float) -> bool:
        """Whether the latest settings have reached every pending queue."""
        self.state.refresh(now)
        return not self.is_reviewing

    def continue_review(self, now: float) -> None:
        """Applies the settings to one more slice of the pending queues, if any are left."""
        if self.state.waiting.is_reviewing:
            self.state.refresh(now)  # Work on settings that have changed again would be wasted.
            self.state.waiting.continue_review(now, slices=1)

    def tick(self) -> None:
        """Drops conclusions that a change in the nodes' free memory may have made wrong.

        Nodes report their memory often, so this is done once a second and not for each report.
        """
        self.state.refresh_memory_findings()

    # Waiting jobs.

    def enqueue(self, job: Job) -> None:
        """Adds a waiting job, or takes note that an array's ready elements have changed."""
        self.state.waiting.add(job)

    def withdraw(self, job: Job) -> None:
        self.state.waiting.remove(job)

    def pending_queues(self) -> list[PendingQueue]:
        """Returns all of them, including those whose jobs a limit on idle work blocks."""
        return self.state.waiting.all_queues()

    def is_over_idle_limit(self, job: Job) -> bool:
        return job.number in self.state.waiting.over_idle_limit

    def wait_s(self, job: Job, now: float) -> float:
        """Returns the waiting time that counts toward the job's priority."""
        self.state.refresh(now)
        return self.state.waiting.wait_s(job, now)

    def priority(self, job: Job, now: float) -> float:
        self.state.refresh(now)
        return self.state.waiting.priority(job, now)

    # Runs. A run's parts are identified by their indices in its allocations.

    def begin(
        self,
        run: RunningJob,
        request_group: RequestGroup,
        now: float,
        parts: Collection[int] | None = None,
    ) -> None:
        """Takes the resources of a run that starts or resumes. Its job is withdrawn afterwards.

        `parts` is needed only if some of the run's nodes are gone.
        """
        state = self.state
        state.refresh(now)
        # A run that an operator starts may take the nodes of this reservation.
        state.last_pass.starvation_reservation = None
        if parts is None:
            parts = range(len(run.allocations))
        state.runs.begin(run, request_group, parts, now)

    def keep(self, run: RunningJob, parts: Collection[int], now: float) -> None:
        """Takes the resources that a run keeps while it is suspended."""
        self.state.runs.add(run, None, parts, now)
        self.resources.advance_epoch()

    def adopt(
        self,
        run: RunningJob,
        request_group: RequestGroup | None,
        parts: Collection[int],
        now: float,
    ) -> None:
        """Takes the resources of a run that an earlier server began, and that still has `parts`."""
        state = self.state
        job_policy = state.policies.formula(request_group).job_policy if request_group else None
        state.runs.add(run, job_policy, parts, now)
        state.invalidate()  # The rebuild starts the run's fairshare usage.

    def release(self, run: RunningJob, part: int) -> None:
        """Frees what the run holds on one of its nodes."""
        self.state.runs.release_part(run, part)

    def finish(
        self, run: RunningJob, now: float, ended_at: float, cpu_s: float, *, typical: bool
    ) -> None:
        """Stops counting the run toward limits and fairshare. Each part is released separately.

        `typical` says that the runtime is a guide to those of the owner's later jobs.
        """
        self.state.refresh(now)
        self.state.runs.finish(run, now, ended_at, cpu_s, typical=typical)

    def change_walltime(self, run: RunningJob, walltime_s: int, now: float) -> None:
        """Changes a run's walltime. This also undoes `set_evicted`."""
        self.state.runs.replan(run, walltime_s, inf, now)

    def set_evicted(self, run: RunningJob, evicted: bool, now: float) -> None:
        """Plans an evicted run as if it had ended, like a run that is over its walltime."""
        self.state.runs.replan(run, run.walltime_s, now if evicted else inf, now)

    def running_jobs(self, now: float) -> Collection[RunningJob]:
        self.state.refresh(now)
        return self.state.runs.all

    # Scheduling.

    def starts(
        self,
        now: float,
        on_admitted: Callable[[Job], None] = lambda job: None,
        *,
        one_slice: bool = False,
    ) -> Iterator[scheduling_pass.Start]:
        """Yields each job to start, with its allocations.

        The caller must begin the job's run, and withdraw the job, before it asks for the next.
        `on_admitted` is called for each job whose `eligible_at` has changed because it got past a
        limit on idle work. With `one_slice`, only a bounded amount of work is done, and the caller
        comes back for as long as `has_work_left` is true.
        """
        self.state.refresh(now)
        return scheduling_loop.starts(self.state, now, on_admitted, one_slice=one_slice)

    def evictions(self, now: float, assess: preempt.AssessRun) -> Iterator[tuple[Victim, Job]]:
        """Yields each run to preempt, with the job that it gives way to.

        The caller must evict the run before it asks for the next, and calls `starts` afterwards.
        """
        self.state.refresh(now)
        return preempt.evictions(self.state, now, assess)

    @property
    def may_preempt(self) -> bool:
        """Whether `evictions` has anything to do."""
        preemption = self.state.preemption
        return bool(self.policy.preempts or preemption.reservations or preemption.unfinished)

    @property
    def may_start_later(self) -> bool:
        """Whether a waiting job could come to start merely because time passes."""
        has_resources = self.resources.open or self.state.runs.preemptible
        return bool(self.state.waiting.admitted.queues and has_resources)

    @property
    def has_work_left(self) -> bool:
        """Whether the last slice of scheduling stopped short, so the next should follow at once."""
        return self.state.has_work_left

    @property
    def due_at(self) -> float:
        """When a pass may start a job even though nothing has happened."""
        return self.state.last_pass.due_at

    def next_reservation_change(self, now: float) -> float:
        """Returns when a reservation next begins or ends."""
        reservations = self.context(now).reservations
        times = (time for each in reservations for time in (each.start, each.end))
        return min((time for time in times if time > now), default=inf)

    def is_reserved_for_preemptor(self, node: NodeResources) -> bool:
        return any(node in reservation.shares for reservation in self.state.preemption.reservations)

    # Explaining.

    def forecast(self, now: float) -> Forecast:
        """Returns the backfill reservations that a pass would make now, and start estimates."""
        self.state.refresh(now)
        if self._forecast is None or not self._forecast.is_current(now):
            self._forecast = Forecast(self.state, now, self._forecast)
        return self._forecast

    def empty_plan(self, now: float) -> BackfillPlan:
        """Returns a plan with no backfill reservations, on which a caller can try placements."""
        self.state.refresh(now)
        return BackfillPlan(self.state, now)

    def why_ineligible(self, job: Job, now: float) -> str:
        """Says why the policy keeps the job from competing for nodes, usage limits aside."""
        self.state.refresh(now)
        formula = self.state.policies.formula(job.request_group)
        return scheduling_pass.why_ineligible(self.state, job, formula, now)

    def idle_excess(self, job_policy: EffectivePolicy) -> Excess | None:
        """Returns a limit on idle work that one more such job would exceed."""
        return self.state.waiting.idle_excess(job_policy)

    def running_excess(
        self, work: Work, now: float, planned: Collection[Work] = ()
    ) -> Excess | None:
        """Returns a limit on running work that `work` would exceed, counting `planned` too."""
        return self.state.runs.usage.excess(work.job_policy.limits.running, work, now, planned)

    def is_giving_way(self, job: Job, now: float) -> bool:
        """Whether the job's owner is a bulk submitter whose turn it is to let others go first."""
        self.state.refresh(now)
        return self.state.default_priority.gives_way(job.request_group.user)

    # Fairshare.

    def fairshare_standings(self, now: float) -> Iterator[FairshareStanding]:
        self.state.refresh(now)
        return self.fairshare.standings(now)

    def seed_fairshare(self, usage: Iterable[ImportedUsage], now: float) -> float:
        """Adds another system's usage. See `Fairshare.seed`."""
        self.state.refresh(now)
        return self.fairshare.seed(usage, now)

    def purge_fairshare(self, now: float) -> None:
        """Deletes the ledgers that have no usage left that counts."""
        self.state.refresh(now)
        self.fairshare.purge(now)
