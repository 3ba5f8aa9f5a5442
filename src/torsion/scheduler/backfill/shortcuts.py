"""Two ways to find out cheaply that a job cannot start now. Neither changes any decision."""

from collections.abc import Iterable
from math import inf
from operator import attrgetter

from torsion.model.run import Allocation
from torsion.scheduler.backfill.job_reservations import BackfillReservation
from torsion.scheduler.backfill.plan import BackfillPlan
from torsion.scheduler.placement import fit
from torsion.scheduler.placement.node_resources import NodeResources, Occupancy
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.state import SchedulerState

_ROUNDING_S = 1
_AMOUNTS_AND_JOB = slice(2, 8)  # An occupancy's fields from `slots` to `number`.


class Headroom:
    """An upper bound on what the open nodes could give any job now."""

    def __init__(
        self,
        nodes: list[NodeResources],
        now: float,
        reservations: Iterable[BackfillReservation] = (),
    ) -> None:
        """`reservations` are those that no job may delay."""
        fully_reserved_from: dict[NodeResources, float] = {}
        for reservation in reservations:
            for node, occupancy in reservation.occupancies.items():
                if occupancy.exclusive or occupancy.slots >= node.slots:
                    earliest = fully_reserved_from.get(node, inf)
                    fully_reserved_from[node] = min(occupancy.start, earliest)
        self._slots = self._gpus = 0
        self._memory_bytes = 0.0
        # For how long some node stays open: to any job, and to a job that may use reservations.
        self._longest_s = self._longest_with_access_s = 0.0
        for node in nodes:
            self._slots += len(node.free_slots)
            self._gpus += max(0, node.gpus - len(node.taken_gpus))
            memory_bytes = inf if node.memory_bytes is None else node.memory_bytes
            self._memory_bytes += max(0, memory_bytes - node.unavailable_bytes)
            open_until = fully_reserved_from.get(node, inf)
            self._longest_with_access_s = max(self._longest_with_access_s, open_until - now)
            for occupancy in node.reserved:
                if occupancy.exclusive and occupancy.start < open_until:
                    open_until = occupancy.start
            self._longest_s = max(self._longest_s, open_until - now)

    def may_fit(self, job_policy: EffectivePolicy) -> bool:
        """False only if the job certainly cannot start now."""
        has_access = job_policy.reservations
        longest_s = self._longest_with_access_s if has_access else self._longest_s
        return (
            job_policy.duration_s <= longest_s + _ROUNDING_S
            and job_policy.slots <= self._slots
            and job_policy.memory_bytes <= self._memory_bytes
            and job_policy.gpus <= self._gpus
        )


class NoFitCache:
    """Tries a job again only on the nodes where something has become free since its last try.

    Each request group's `PassFindings` list the nodes that could take a piece of it. A job that did
    not fit on those can fit later only if some node has gained, so most tries look at no node.
    One of these objects serves one pass, and the findings carry over to the next.
    """

    def __init__(self, state: SchedulerState, plan: BackfillPlan) -> None:
        self._state = state
        self._plan = plan
        self._plan_version = -1
        # For a value of the cluster's `gains`: the open nodes that have gained since.
        self._gained_since: dict[int, list[NodeResources]] = {}

    def allocate_now(self, job_policy: EffectivePolicy) -> tuple[Allocation, ...] | None:
        """Gives the same result as `BackfillPlan.allocate_now` on all open nodes."""
        resources = self._state.resources
        findings = job_policy.pass_findings
        plan = self._plan
        if self._plan_version != plan.version:
            self._note_gains_from_changed_reservations()
        checked_at = findings.checked_at_gain
        gained = self._gained_since.get(checked_at)
        if gained is None:
            gained = [node for node in resources.open if node.last_gain > checked_at]
            self._gained_since[checked_at] = gained
        if restricted := self._state.exclusions.by_user.get(job_policy.user):
            # These open to the job without any gain, when the other nodes that suit it go away.
            gained = [*gained, *restricted]
        findings.checked_at_gain = resources.gains

        new = [node for node in gained if node.is_open and plan.takes_a_piece(node, job_policy)]
        if new:
            new = list(fit.allowed(job_policy.request, new))
        if new:
            old = findings.candidate_nodes
            kept = [node for node in old if node.is_open and plan.takes_a_piece(node, job_policy)]
            findings.candidate_nodes = sorted({*new, *kept}, key=attrgetter("name"))
        elif findings.did_not_fit:
            return None
        candidates = [node for node in findings.candidate_nodes if node.is_open]
        allocations = plan.allocate_now(job_policy, candidates)
        findings.did_not_fit = allocations is None
        return allocations

    def _note_gains_from_changed_reservations(self) -> None:
        last_pass = self._state.last_pass
        planned = self._plan.reserved_by_node
        for node, old in last_pass.planned.items():
            new = planned.get(node, ())
            if node.is_open and old != new and not _frees_nothing(node, old, new):
                self._state.resources.note_gain(node)
        last_pass.planned = dict(planned)
        self._plan_version = self._plan.version
        self._gained_since.clear()


def _frees_nothing(
    node: NodeResources, old: tuple[Occupancy, ...], new: tuple[Occupancy, ...]
) -> bool:
    """Whether this change of a node's backfill reservations certainly lets no job start now."""
    if all(occupancy in new for occupancy in old):
        return True
    if len(old) != 1 or node.reserved:
        return False
    # The usual change is that a node's only reservation has come forward.
    (only,) = old
    return any(
        occupancy.start <= only.start and occupancy[_AMOUNTS_AND_JOB] == only[_AMOUNTS_AND_JOB]
        for occupancy in new
    )
