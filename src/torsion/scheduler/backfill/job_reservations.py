"""The reservations that the scheduler makes for waiting jobs. They are not stored."""

from typing import NamedTuple

from torsion.model.job import Job
from torsion.model.resource_request import RequestGroup
from torsion.scheduler.placement.node_resources import NodeResources, Occupancy, Shares
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.policy.usage_limits import Work


class PreemptorReservation(NamedTuple):
    """What is kept for a preemptor while its victims leave. Any job of the group may take it."""

    request_group: RequestGroup
    shares: Shares


class BackfillReservation(NamedTuple):
    """Resources that are kept for a waiting job, from its planned start."""

    job: Job
    job_policy: EffectivePolicy
    start: float
    occupancies: dict[NodeResources, Occupancy]  # On its nodes, and in its pools.

    @property
    def nodes(self) -> int:
        return len(self.occupancies) - len(self.job_policy.request.generic)

    @property
    def shares(self) -> Shares:
        """The slots, bytes and GPUs on each node, without the pools."""
        return {node: occupancy[2:5] for node, occupancy in self.occupancies.items() if node.names}

    @property
    def work(self) -> Work:
        return Work(self.job_policy, self.nodes, self.start + self.job_policy.duration_s)

    def for_preemptor(self) -> PreemptorReservation:
        """Returns the form in which a preemptor's reservation is kept between passes."""
        return PreemptorReservation(self.job_policy.request_group, self.shares)
