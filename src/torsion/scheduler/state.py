"""Holds the parts of the scheduler's state together, and keeps them in step with the settings.

Effective policies, the nodes' policies and the reservations on the timelines are all derived from
the settings and from the nodes' sizes. `refresh` compares version numbers to find out whether they
are out of date. A change to a PBS queue rebuilds what belongs to that queue. A change to the
policy, a reservation, a node's size or the server's limits rebuilds everything, and a change to
any other setting rebuilds nothing. Runs are brought up to date at once, and waiting jobs in slices.
"""

from math import inf

from torsion.model.scheduler_records import FairshareUsage
from torsion.scheduler.pass_memory import PassMemory, PreemptionMemory
from torsion.scheduler.pending_queue import PendingJobs
from torsion.scheduler.placement.node_exclusions import Exclusions
from torsion.scheduler.placement.node_resources import ClusterResources
from torsion.scheduler.policy.default_priority import DefaultPriority
from torsion.scheduler.policy.fairshare import Fairshare
from torsion.scheduler.policy.node_policy import apply_to_nodes
from torsion.scheduler.policy.policy_cache import PolicyCache
from torsion.scheduler.policy.policy_context import PolicyContext
from torsion.scheduler.running_job import RunningJobs
from torsion.scheduler.settings import SchedulerSettings
from torsion.scheduler.waiting_jobs import WaitingJobs

# A clock that goes back by more than this may bring reservations back that had ended.
_CLOCK_SLACK_S = 60


class SchedulerState:
    """All that passes, forecasts and preemption work on. `Scheduler` refreshes it for them."""

    def __init__(
        self, settings: SchedulerSettings, ledgers: dict[str, FairshareUsage] | None
    ) -> None:
        self.resources = ClusterResources()
        self.exclusions = Exclusions(self.resources)
        self.fairshare = Fairshare(settings.policy, ledgers or {})
        self.default_priority = DefaultPriority()
        self.context = PolicyContext(settings, self.resources.nodes)
        admitted = PendingJobs()
        unadmitted = PendingJobs()
        self.policies = PolicyCache(
            self.context, self.fairshare, self.default_priority, (admitted, unadmitted)
        )
        self.waiting = WaitingJobs(admitted, unadmitted, self.policies, self.default_priority)
        self.runs = RunningJobs(
            self.resources, self.policies, self.fairshare, self.default_priority
        )
        self.last_pass = PassMemory()
        self.preemption = PreemptionMemory()

        self._settings = settings
        self._always_counts_usage = ledgers is not None
        self._policy_allows_first_fit = False
        # What the derived state was last brought up to date with.
        self._settings_version = -1
        self._size_version = -1
        self._memory_version = 0
        self._valid_from = inf

    @property
    def allows_first_fit(self) -> bool:
        """Whether any job may simply have the first nodes that have enough free."""
        return self._policy_allows_first_fit and not self.runs.with_sharing_constraints

    @property
    def has_work_left(self) -> bool:
        return self.last_pass.unfinished or self.preemption.unfinished

    @property
    def version(self) -> tuple[int, int, int, int]:
        """A value that changes whenever a forecast could come out differently."""
        return (
            self.waiting.version,
            self.runs.version,
            self.preemption.round_count,
            self.resources.epoch,
        )

    def refresh(self, now: float) -> None:
        """Brings all derived state up to date. It costs little when nothing has changed."""
        is_valid_now = self._valid_from <= now < self.context.valid_until
        if not is_valid_now or self._size_version != self.resources.size_version:
            self._rebuild(now)
        elif self._settings_version != self._settings.version:
            self._apply_changed_settings(now)
        self.fairshare.refresh(now, self.context.slots)
        if self.runs.open_ended:
            self.runs.mark_endless_runs(now)

    def invalidate(self) -> None:
        """Makes the next `refresh` rebuild everything."""
        self._valid_from = inf

    def refresh_memory_findings(self) -> None:
        """Drops the findings about jobs that reserve memory, if the free memory has changed."""
        if self._memory_version == self.resources.memory_version:
            return
        self._memory_version = self.resources.memory_version
        for job_policy in self.policies.job_policies():
            if job_policy.memory_bytes:
                job_policy.pass_findings.hopeless_at = -1
        reservation = self.last_pass.starvation_reservation
        if reservation and reservation.job_policy.memory_bytes:
            self.last_pass.starvation_reservation = None

    def _apply_changed_settings(self, now: float) -> None:
        self._settings_version = self._settings.version
        if not self.context.still_matches(self._settings, now):
            self._rebuild(now)
        elif queue_names := self.context.update_queues(self._settings.queues):
            self._rebuild_queues(queue_names, now)

    def _rebuild(self, now: float) -> None:
        settings = self._settings
        self._settings_version = settings.version
        self._size_version = self.resources.size_version
        self._valid_from = now - _CLOCK_SLACK_S
        self.runs.detach_all()
        to_review = self.waiting.detach_all()

        counts_usage = self._always_counts_usage or bool(settings.policy.fairshare)
        earlier_occurrences = self.context.standing
        self.context = PolicyContext(settings, self.resources.nodes, counts_usage=counts_usage)
        self.context.load_reservations(settings, now, earlier_occurrences)
        apply_to_nodes(self.resources, settings.policy, self.context.reservations)
        self._policy_allows_first_fit = self._check_first_fit()
        self.policies.replace_context(self.context)
        self.fairshare.configure(settings.policy, now)
        self._drop_pass_caches()

        self.runs.attach_all(now)
        self.waiting.begin_review(to_review, now)
        self.resources.advance_epoch()

    def _rebuild_queues(self, queue_names: set[str], now: float) -> None:
        """Rebuilds what belongs to these PBS queues, and leaves other jobs and runs alone."""
        to_review = self.waiting.detach(queue_names)
        self.policies.forget_queues(queue_names)
        self._drop_pass_caches()
        self.runs.renew_policies(queue_names, now)
        self.waiting.begin_review(to_review, now)
        self.resources.advance_epoch()

    def _drop_pass_caches(self) -> None:
        self.last_pass.openings = {}
        self.preemption.offers = {}

    def _check_first_fit(self) -> bool:
        policy = self.context.policy
        if policy.node_allocation != "FIRSTAVAILABLE" or policy.reservation_policy == "HIGHEST":
            return False
        if policy.rejects_negative or policy.preempts:
            return False
        return not any(
            node.reserved or node.restricts or node.policy.max_load
            for node in self.resources.nodes.values()
        )
