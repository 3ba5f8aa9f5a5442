"""Tracks the runs, and keeps the nodes' timelines, the usage limits and fairshare in step."""

from collections.abc import Collection, Iterable
from math import inf
from operator import attrgetter

from torsion.model.resource_request import RequestGroup
from torsion.model.run import Allocation
from torsion.scheduler.placement.node_resources import ClusterResources, NodeResources, Occupancy
from torsion.scheduler.policy.default_priority import DefaultPriority
from torsion.scheduler.policy.fairshare import Fairshare
from torsion.scheduler.policy.job_policy import FOREVER_S, EffectivePolicy
from torsion.scheduler.policy.policy_cache import PolicyCache
from torsion.scheduler.policy.usage_limits import LimitUsage, Work

_START = attrgetter("start")


class RunningJob:
    """A run, as the scheduler sees it.

    A run that is suspended, or whose job has moved on, has no `job_policy`. It only holds
    resources, and counts toward no limit and no fairshare.
    """

    __slots__ = (
        "allocations",
        "element",
        "evicted_at",
        "job_policy",
        "kept",
        "number",
        "occupancies",
        "start",
        "walltime_s",
        "work",
    )

    def __init__(
        self,
        number: int,
        element: int | None,
        allocations: tuple[Allocation, ...],
        start: float,
        walltime_s: int,
    ) -> None:
        self.number = number
        self.element = element
        self.allocations = allocations
        self.start = start
        self.walltime_s = walltime_s
        self.job_policy: EffectivePolicy | None = None
        self.work: Work | None = None  # What it counts toward the usage limits.
        self.occupancies: dict[NodeResources, Occupancy] = {}  # On the nodes and pools it holds.
        self.evicted_at = inf
        # The generic resources that it keeps while it is suspended. None if it is not suspended.
        self.kept: tuple[tuple[str, int], ...] | None = None

    def make_occupancies(
        self,
        held: list[Allocation],
        end: float,
        nodes: dict[str, NodeResources],
        pools: dict[str, NodeResources],
    ) -> None:
        self.occupancies = {}
        for allocation in held:
            self.occupancies[nodes[allocation.node]] = Occupancy(
                end,
                self.start,
                len(allocation.slots),
                allocation.memory_bytes,
                len(allocation.gpus),
                allocation.exclusive,
                self.job_policy,
                self.number,
                self.element,
            )
        generic_resources = self.kept or ()
        if self.job_policy:
            generic_resources = self.job_policy.request.generic
        for name, count in generic_resources:
            if pool := pools.get(name):
                self.occupancies[pool] = Occupancy(
                    end, self.start, count, number=self.number, element=self.element
                )


class RunningJobs:
    """All runs that hold resources. A run's parts are identified by their indices in `allocations`.

    The dictionaries whose values are None are ordered sets.
    """

    def __init__(
        self,
        resources: ClusterResources,
        policies: PolicyCache,
        fairshare: Fairshare,
        default_priority: DefaultPriority,
    ) -> None:
        self.all: dict[RunningJob, None] = {}
        self.preemptible: dict[RunningJob, None] = {}
        # The runs that have no walltime but are still expected to end, oldest first.
        self.open_ended: dict[RunningJob, None] = {}
        self.with_sharing_constraints: dict[RunningJob, None] = {}
        self.usage = LimitUsage()  # What the runs use of the limits on running work.
        self.version = 0  # Raised by every change.

        self._resources = resources
        self._policies = policies
        self._fairshare = fairshare
        self._default_priority = default_priority

    def begin(
        self, run: RunningJob, request_group: RequestGroup, parts: Iterable[int], now: float
    ) -> None:
        job_policy = self._policies.formula(request_group).job_policy
        self._default_priority.note_start(job_policy)
        job_policy.pass_findings.bypassed = 0
        job_policy.pass_findings.last_start_at = now
        self._fairshare.change_rate(job_policy.ledgers, self._usage_rate(job_policy), now, now)
        self.add(run, job_policy, parts, now)

    def add(
        self, run: RunningJob, job_policy: EffectivePolicy | None, parts: Iterable[int], now: float
    ) -> None:
        """Takes the resources of these parts of the run. It does not charge fairshare."""
        held = [run.allocations[index] for index in parts]
        self._resources.take(held)
        if job_policy:
            self._default_priority.owner(job_policy.user).running_slots += job_policy.slots
        run.job_policy = job_policy
        self.all[run] = None
        self._attach(run, now, held)

    def release_part(self, run: RunningJob, part: int) -> None:
        self.version += 1
        allocation = run.allocations[part]
        node = self._resources.nodes[allocation.node]
        occupancy = run.occupancies.pop(node)
        node.remove_run(occupancy)
        if occupancy.end == inf:
            self._resources.advance_epoch()
        self._resources.release(allocation)
        self._drop_if_done(run)

    def finish(
        self, run: RunningJob, now: float, ended_at: float, cpu_s: float, *, typical: bool
    ) -> None:
        self.version += 1
        job_policy = run.job_policy
        if job_policy is None:
            self._detach(run)
            run.kept = ()
            self._attach(run, now)
            self._drop_if_done(run)
            return
        ledgers = job_policy.ledgers
        self._fairshare.change_rate(ledgers, -self._usage_rate(job_policy), ended_at, now)
        if self._policies.context.policy.fairshare.startswith("UTILIZED"):
            self._fairshare.charge(ledgers, cpu_s, now)
        if typical:
            self._default_priority.note_runtime(job_policy, ended_at - run.start)
        self._default_priority.owner(job_policy.user).running_slots -= job_policy.slots
        self._detach(run)
        run.job_policy = None
        if run.occupancies:
            self._attach(run, now)
        self._drop_if_done(run)

    def replan(self, run: RunningJob, walltime_s: int, evicted_at: float, now: float) -> None:
        """Moves the run's end on the timelines."""
        self._detach(run)
        run.walltime_s = walltime_s
        run.evicted_at = evicted_at
        self._attach(run, now)
        self._resources.advance_epoch()

    def mark_endless_runs(self, now: float) -> None:
        """Stops expecting an end of the runs that have gone on for too long without a walltime."""
        while self.open_ended:
            oldest = next(iter(self.open_ended))
            if not self._is_endless(oldest, now):
                return
            self._detach(oldest)
            self._attach(oldest, now)

    # Changes of settings.

    def detach_all(self) -> None:
        """Takes every run off the timelines, before the settings change."""
        for run in self.all:
            self._detach(run)
        self.usage = LimitUsage()

    def attach_all(self, now: float) -> None:
        """Puts every run back under the new settings, and starts its fairshare usage again."""
        for run in sorted(self.all, key=_START):
            if run.job_policy:
                run.job_policy = self._policies.formula(run.job_policy.request_group).job_policy
                self._fairshare.resume(run.job_policy.ledgers, self._usage_rate(run.job_policy))
            self._attach(run, now)

    def renew_policies(self, queue_names: Collection[str], now: float) -> None:
        """Applies the new settings of these PBS queues to their runs."""
        for run in self.all:
            if run.job_policy and run.job_policy.request_group.queue in queue_names:
                self._detach(run)
                run.job_policy = self._policies.formula(run.job_policy.request_group).job_policy
                self._attach(run, now)
        self.open_ended = dict.fromkeys(sorted(self.open_ended, key=_START))

    def _attach(self, run: RunningJob, now: float, held: list[Allocation] | None = None) -> None:
        """Enters the run on the timelines of the nodes in `held`, or else of those it was on."""
        self.version += 1
        job_policy = run.job_policy
        nodes = self._resources.nodes
        if held is None:
            held = [each for each in run.allocations if nodes.get(each.node) in run.occupancies]
        end = walltime_end = run.start + (run.walltime_s or FOREVER_S)
        is_suspended = run.kept is not None
        if run.evicted_at < inf:
            end = run.evicted_at
        elif is_suspended or (not run.walltime_s and self._is_endless(run, now)):
            end = inf
        elif not run.walltime_s and job_policy:
            self.open_ended[run] = None
        run.make_occupancies(held, end, nodes, self._policies.context.pools)
        if job_policy and job_policy.preemption:
            self.preemptible[run] = None
        if job_policy and job_policy.has_sharing_constraints:
            self.with_sharing_constraints[run] = None
        if job_policy and job_policy.limits.scopes:
            run.work = Work(job_policy, len(run.allocations), walltime_end)
            self.usage.add(run.work, 1)
        for node, occupancy in run.occupancies.items():
            node.add_run(occupancy)

    def _detach(self, run: RunningJob) -> None:
        """Undoes `_attach`. The run keeps its slots."""
        self.open_ended.pop(run, None)
        self.preemptible.pop(run, None)
        self.with_sharing_constraints.pop(run, None)
        for node, occupancy in run.occupancies.items():
            node.remove_run(occupancy)
            self._resources.note_gain(node, lasting=occupancy.end == inf)
        if run.work:
            self.usage.add(run.work, -1)
            run.work = None

    def _drop_if_done(self, run: RunningJob) -> None:
        if not run.occupancies and not run.job_policy:
            self.all.pop(run, None)

    def _is_endless(self, run: RunningJob, now: float) -> bool:
        """Whether a run without a walltime has lasted too long to keep slots idle for its end."""
        return 0 < self._policies.context.policy.starvation_s < now - run.start

    def _usage_rate(self, job_policy: EffectivePolicy) -> float:
        """Returns the fairshare usage of one second of the run."""
        measure = self._policies.context.policy.fairshare.rstrip("%")
        if measure == "UTILIZEDPS":
            return 0  # The CPU time is charged when the run ends.
        if measure == "DEDICATEDPES":
            return job_policy.equivalents
        return job_policy.slots
