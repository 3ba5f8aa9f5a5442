"""What the policy makes of a job's user, group, account, queue and QOS, whatever it requests."""

from typing import TYPE_CHECKING

from torsion.model.resource_request import RequestGroup
from torsion.model.scheduler_records import Credential, CredentialKind
from torsion.scheduler.config.parameters import NEAREST
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.policy import fairshare, qos_and_partitions, usage_limits

if TYPE_CHECKING:
    from torsion.scheduler.policy.policy_context import PolicyContext


class CredentialPolicy:
    """The shapes that have the same ones share it, so that many shapes cost little."""

    def __init__(self, shape: RequestGroup, site: "PolicyContext") -> None:
        policy, holders = site.policy, holders_of(shape)
        self.open_qoses = qos_and_partitions.open_qoses(policy, holders)
        self.qos = shape.qos or self.open_qoses[0]
        self.holders = (*holders, Credential(CredentialKind.QOS, self.qos))
        self.ledgers = fairshare.ledger_names(self.holders) if site.keeps_usage else ()
        self.flags = [flag for holder in self.holders for flag in policy.flags_of(holder)]
        self.queue = site.queue(shape.queue)
        self.group, self.depth = policy.depth_of(self.qos)
        self.partition_nodes = site.partitions.open_nodes(holders)
        self.limits = usage_limits.applying(
            self.holders, self.flags, policy, site.server, self.queue
        )
        self._take_preemption(policy, shape.queue)

    def _take_preemption(self, policy: Policy, queue_name: str) -> None:
        queue, flags = self.queue, self.flags
        of_qos, of_queue = policy.of(self.holders[-1]), policy.of(self.holders[-2])
        own = of_queue | of_qos
        self.preempts = "PREEMPTOR" in flags
        # How it is preempted. Empty if it never is.
        manner: str = own.get("PREEMPTPOLICY", policy.preemption)
        self.preemption = NEAREST.get(manner, manner) if "PREEMPTEE" in flags else ""
        self.safe_for_s: int = own.get("PREEMPTMINTIME", policy.safe_for_s)
        # It never changes with time, so no two jobs can take turns to preempt each other.
        people = [policy.of(holder) for holder in self.holders[:-2]]
        standing = policy.queue_priority(queue_name, queue.priority if queue else 0)
        standing += sum(each.get("PRIORITY", 0) for each in people if "JOBFLAGS" in each)
        self.rank = (of_qos.get("PRIORITY", 0), standing)


def holders_of(shape: RequestGroup) -> list[Credential]:
    """All but its QOS. The queue is last."""
    kinds = (
        CredentialKind.USER,
        CredentialKind.GROUP,
        CredentialKind.ACCOUNT,
        CredentialKind.CLASS,
    )
    names = (shape.user, shape.group, shape.account, shape.queue)
    return [Credential(kind, name) for kind, name in zip(kinds, names, strict=True) if name]
