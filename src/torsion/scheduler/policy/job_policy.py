"""A job's effective policy: all that the settings make of its request group."""

from collections.abc import Collection

from msgspec.structs import replace

from torsion.model.resource_request import Chunk, RequestGroup, ResourceRequest
from torsion.model.scheduler_records import ANY_RESERVATION, Credential, CredentialKind, Reservation
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.placement.fit import memory_by_chunk
from torsion.scheduler.placement.node_resources import NodeResources, plain_name
from torsion.scheduler.policy import job_limits
from torsion.scheduler.policy.policy_context import PolicyContext
from torsion.scheduler.reservations.access import admits

# How long a job without a walltime is planned to take: longer than any job that has one.
FOREVER_S = 100 * 365 * 24 * 3600


class PassFindings:
    """What earlier passes found out about a request group."""

    __slots__ = (
        "bypassed",
        "candidate_nodes",
        "checked_at_gain",
        "did_not_fit",
        "hopeless_at",
        "last_start_at",
        "no_victim_search_until",
    )

    def __init__(self) -> None:
        # For `NoFitCache`: the nodes that could take a piece, the cluster's `gains` when they were
        # listed, and whether they were too few for the whole job.
        self.candidate_nodes: list[NodeResources] = []
        self.checked_at_gain = -1
        self.did_not_fit = False

        self.hopeless_at = -1  # The epoch in which the job was found to fit at no time.
        self.bypassed = 0  # How many jobs have overtaken the head of the pending queue.
        self.last_start_at = 0.0
        self.no_victim_search_until = 0.0


class EffectivePolicy:
    """What the jobs of one request group may do, and what they need in order to start."""

    def __init__(self, request_group: RequestGroup, context: PolicyContext) -> None:
        shared = context.credential_policy(request_group)
        flags = shared.flags
        asked = request_group.request
        placeholder = request_group.placeholder
        self.request_group = request_group
        self.pass_findings = PassFindings()

        # Whose job it is.
        self.user = request_group.user
        self.qos = shared.qos
        self.allowed_qoses = shared.allowed_qoses
        self.credentials = shared.credentials
        self.ledgers = shared.ledgers
        # An interrupted job has been admitted once, so limits on idle work do not apply to it.
        self.limits = shared.limits._replace(idle=()) if placeholder else shared.limits

        # Preemption.
        self.preempts = shared.is_preemptor
        self.preemption = shared.preempt_policy
        self.safe_for_s = shared.preempt_min_time_s
        self.preemption_level = shared.preemption_level

        # Administrative and standing reservations, by name.
        self.reservation = _required_reservation(flags, request_group.reservation)
        self.reservations = context.index.open_to(
            self.credentials, asked, self.reservation, preemptee=bool(self.preemption)
        )

        # Backfill. The jobs of one depth group share `reservation_depth` backfill reservations.
        self.backfills = "NOBF" not in flags
        self.may_reserve = (
            "NORESERVATION" not in flags and context.policy.reservation_policy != "NEVER"
        )
        self.always_reserves = "RESERVEALWAYS" in flags
        self.reservation_depth = shared.reservation_depth
        self.depth_group = shared.depth_group
        if self.reservation:
            self.depth_group = f"reservation {self.reservation}"

        # The nodes of a suspended job, which can use no others.
        self.own_nodes: list[NodeResources] = []
        if placeholder and placeholder.suspended:
            self.may_reserve = self.always_reserves = True
            names = (plain_name(chunk.names[0]) for chunk in asked.chunks)
            self.own_nodes = [context.nodes[name] for name in names if name in context.nodes]

        # The request as it is planned, and its size.
        self.request = _planned_request(asked, context, request_group.queue, flags)
        if shared.partition_nodes and not self.own_nodes:
            among = (*self.request.among, shared.partition_nodes)
            self.request = replace(self.request, among=among)
        self.slots = asked.slots
        self.gpus = asked.gpus
        self.duration_s = asked.walltime_s or FOREVER_S
        # Each chunk, with the bytes that one of its pieces needs.
        self.pieces = list(zip(self.request.chunks, memory_by_chunk(asked), strict=True))
        self.memory_bytes = sum(chunk.count * memory for chunk, memory in self.pieces)
        self.nodes = _min_nodes(self.request.chunks)
        self.equivalents = self._processor_equivalents(context)
        # Whether it matters to the job which reservations or users a node has.
        self.has_sharing_constraints = bool(self.reservation or self.request.single_user)

        # Why the job may not have what it asks for, and why it cannot run. Both are usually empty.
        self.refusal = self._find_refusal(context, shared.partition_nodes)
        self.block_reason = self.refusal
        if shared.queue and not shared.queue.started:
            self.block_reason = f"queue {shared.queue.name} is stopped"

    def may_use(self, reservation: Reservation) -> bool:
        return admits(
            reservation,
            self.credentials,
            self.request_group.request,
            self.reservation,
            preemptee=bool(self.preemption),
        )

    def _processor_equivalents(self, context: PolicyContext) -> float:
        """Returns the job's largest share of the cluster's slots, memory or GPUs, in slots."""
        largest: float = self.slots
        if context.memory_bytes:
            largest = max(largest, context.slots * self.memory_bytes / context.memory_bytes)
        if context.gpus:
            largest = max(largest, context.slots * self.gpus / context.gpus)
        return largest

    def _find_refusal(self, context: PolicyContext, partition_nodes: tuple[str, ...] | None) -> str:
        policy = context.policy
        if self.qos not in self.allowed_qoses and has_qoses(policy):
            return f"it may not use the QOS {self.qos}, only {', '.join(self.allowed_qoses)}"
        available = policy.generic_resources
        for name, count in self.request.generic:
            if name not in available:
                known = ", ".join(available) or "none"
                return f"there is no generic resource {name}; NODECFG[GLOBAL] GRES has {known}"
            if count > available[name]:
                return f"it needs {count} of {name}, and there are {available[name]} in all"
        if partition_nodes == () and not self.own_nodes:
            return "it has access to no partition that has a node; see PLIST"
        # A limit that was set after a job began does not keep the job from resuming.
        if not self.request_group.placeholder:
            request = self.request_group.request
            if cause := job_limits.why_too_large(policy, self.credentials, request):
                return cause
        return self._find_reservation_refusal(context)

    def _find_reservation_refusal(self, context: PolicyContext) -> str:
        required = self.reservation
        if not required:
            return ""
        if required == ANY_RESERVATION:
            has_one = bool(self.reservations)
            return "" if has_one else "it needs a reservation, and has access to none"
        names = [reservation.name for reservation in context.index.called(required)]
        if not names:
            return f"there is no reservation {required}"
        if self.reservations.isdisjoint(names):
            return f"it has no access to reservation {required}"
        return ""


def has_qoses(policy: Policy) -> bool:
    return "QOSCFG" in policy.sections


def _min_nodes(chunks: tuple[Chunk, ...]) -> int:
    # Single pieces that name their nodes are not counted, because they may name the same node.
    separate = (
        chunk.count for chunk in chunks if chunk.scattered and (chunk.count > 1 or not chunk.names)
    )
    return max(1, sum(separate))


def _required_reservation(flags: Collection[str], asked: str) -> str:
    """Returns the only reservation in which the job may run, or "" if it may run anywhere.

    A reservation that the policy names overrides the one that the job asks for.
    """
    for entry in flags:
        flag, _, name = entry.partition(":")
        if flag in ("USERESERVED", "ADVRES"):
            asked = name or asked or ANY_RESERVATION
    return asked


def _planned_request(
    request: ResourceRequest, context: PolicyContext, queue: str, flags: Collection[str]
) -> ResourceRequest:
    """Returns the request, changed as the policy and the queue's CLASSCFG demand."""
    policy = context.policy
    may_pack = not (policy.exact_nodes or request.spread or request.exclusive)
    is_one_piece = len(request.chunks) == 1 and request.chunks[0].count == 1
    if may_pack and not is_one_piece:
        chunks = tuple(replace(chunk, scattered=False) for chunk in request.chunks)
        request = replace(request, chunks=chunks)
    if policy.partitions and request.among:
        request = replace(request, among=tuple(map(context.partitions.expand, request.among)))
    of_queue = policy.of(Credential(CredentialKind.CLASS, queue))
    if features := of_queue.get("DEFAULT.FEATURES"):
        each_feature = [(feature,) for feature in features]
        request = replace(request, among=(*request.among, *each_feature))
    if patterns := of_queue.get("HOSTLIST"):
        names = context.matching_node_names(tuple(patterns))
        request = replace(request, among=(*request.among, names or patterns))
    node_access = of_queue.get("NODEACCESSPOLICY")
    if node_access == "SINGLEUSER":
        request = replace(request, single_user=True)
    dedicated = any(flag in flags for flag in ("DEDICATED", "DEDICATEDNODE", "NASINGLETASK"))
    if dedicated or node_access in ("SINGLEJOB", "SINGLETASK"):
        request = replace(request, exclusive=True)
    return request
