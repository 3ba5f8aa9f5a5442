"""What the policy says about a job's user, group, account, queue and QOS, whatever it requests."""

from torsion.model.resource_request import RequestGroup
from torsion.model.scheduler_records import Credential, CredentialKind
from torsion.model.settings import Queue, Server
from torsion.scheduler.config.parameters import NEAREST_SUPPORTED
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.policy import fairshare, limit_settings, qos_and_partitions
from torsion.scheduler.policy.qos_and_partitions import Partitions

# The priority of a job's QOS, and then that of its queue and owner. A job preempts only jobs of a
# lower level. A level never changes with time, so no two jobs can take turns to preempt each other.
PreemptionLevel = tuple[float, float]


class CredentialPolicy:
    """The part of an effective policy that depends on the job's credentials alone.

    All request groups that have the same credentials share one, so many groups cost little.
    """

    def __init__(
        self,
        request_group: RequestGroup,
        policy: Policy,
        server: Server,
        queue: Queue | None,
        partitions: Partitions,
        *,
        counts_usage: bool,
    ) -> None:
        without_qos = credentials_without_qos(request_group)
        self.allowed_qoses = qos_and_partitions.allowed_qoses(policy, without_qos)
        self.qos = request_group.qos or self.allowed_qoses[0]
        # The user is first, the queue is last but one, and the QOS is last.
        self.credentials = (*without_qos, Credential(CredentialKind.QOS, self.qos))
        self.ledgers = fairshare.ledger_names(self.credentials) if counts_usage else ()
        self.flags = [flag for each in self.credentials for flag in policy.flags_of(each)]
        self.queue = queue
        self.depth_group, self.reservation_depth = policy.reservation_depth_of(self.qos)
        self.partition_nodes = partitions.allowed_nodes(without_qos)
        self.limits = limit_settings.limits_for(self.credentials, self.flags, policy, server, queue)
        self._read_preemption_settings(policy, request_group.queue)

    def _read_preemption_settings(self, policy: Policy, queue_name: str) -> None:
        of_qos = policy.of(self.credentials[-1])
        overrides = policy.of(self.credentials[-2]) | of_qos
        self.is_preemptor = "PREEMPTOR" in self.flags
        self.preempt_policy = ""  # How the job is preempted. Empty if it never is.
        if "PREEMPTEE" in self.flags:
            configured: str = overrides.get("PREEMPTPOLICY", policy.preempt_policy)
            self.preempt_policy = NEAREST_SUPPORTED.get(configured, configured)
        self.preempt_min_time_s: int = overrides.get("PREEMPTMINTIME", policy.preempt_min_time_s)

        priority = policy.queue_priority(queue_name, self.queue.priority if self.queue else 0)
        of_owners = [policy.of(credential) for credential in self.credentials[:-2]]
        priority += sum(each.get("PRIORITY", 0) for each in of_owners if "JOBFLAGS" in each)
        self.preemption_level: PreemptionLevel = (of_qos.get("PRIORITY", 0), priority)


def credentials_without_qos(request_group: RequestGroup) -> list[Credential]:
    """Returns the user, group, account and queue, in that order, without those that are empty."""
    names = (
        (CredentialKind.USER, request_group.user),
        (CredentialKind.GROUP, request_group.group),
        (CredentialKind.ACCOUNT, request_group.account),
        (CredentialKind.CLASS, request_group.queue),
    )
    return [Credential(kind, name) for kind, name in names if name]
