"""What the policy makes of one shape of job."""

from collections.abc import Collection

from msgspec.structs import replace

from torsion.model.resource_request import RequestGroup, ResourceRequest
from torsion.model.scheduler_records import ANY_RESERVATION, Credential, CredentialKind, Reservation
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.placement.fit import memory_by_chunk
from torsion.scheduler.placement.node_resources import NodeResources, name_in
from torsion.scheduler.policy import job_limits, qos_and_partitions
from torsion.scheduler.policy.credential_policy import holders_of
from torsion.scheduler.policy.policy_context import PolicyContext
from torsion.scheduler.reservations.access import admits

# How long a job without a walltime is planned to take: longer than any that has one.
FOREVER_S = 100 * 365 * 24 * 3600


class PassFindings:
    """What earlier passes found out about a shape."""

    __slots__ = (
        "bypassed",
        "candidates",
        "checked_at",
        "hopeless_at",
        "last_start",
        "stuck",
        "vain_until",
    )

    def __init__(self) -> None:
        # The rooms that could take a piece of it, as of so many gains, and whether they fell short.
        self.candidates: list[NodeResources] = []
        self.checked_at = -1
        self.stuck = False
        self.hopeless_at = -1  # The epoch in which it was found to fit at no time.
        self.bypassed = 0  # How many jobs have overtaken the head of its line.
        self.last_start = 0.0
        self.vain_until = 0.0  # No victims are looked for before then.


class EffectivePolicy:
    def __init__(self, shape: RequestGroup, site: PolicyContext) -> None:
        policy, asked = site.policy, shape.request
        self.shape, self.user = shape, shape.user
        credentials = site.credentials_of(shape)
        flags, queue = credentials.flags, credentials.queue
        self.open_qoses, self.qos = credentials.open_qoses, credentials.qos
        self.holders, self.ledgers = credentials.holders, credentials.ledgers
        self.preempts, self.preemption = credentials.preempts, credentials.preemption
        self.safe_for_s, self.rank = credentials.safe_for_s, credentials.rank
        # The only place where it may run, whether the job or the policy says so.
        self.reservation = _required_reservation(flags, shape.reservation)
        self.backfills = "NOBF" not in flags
        self.books = "NORESERVATION" not in flags and policy.reservation_policy != "NEVER"
        self.always_books = "RESERVEALWAYS" in flags
        self.own_rooms: list[
            NodeResources
        ] = []  # Those of a suspended job, which can use no others.
        if shape.stand_in and shape.stand_in.suspended:
            self.books = self.always_books = True
            names = (name_in(chunk.names[0]) for chunk in asked.chunks)
            self.own_rooms = [site.rooms[name] for name in names if name in site.rooms]
        self.group, self.depth = credentials.group, credentials.depth
        if self.reservation:
            self.group = f"reservation {self.reservation}"

        self.request = _as_planned(asked, site, shape.queue, flags)
        self._partition_nodes = credentials.partition_nodes
        if self._partition_nodes and not self.own_rooms:
            among = (*self.request.among, self._partition_nodes)
            self.request = replace(self.request, among=among)
        self.slots, self.duration_s = asked.slots, asked.walltime_s or FOREVER_S
        self.gpus = asked.gpus
        # Each chunk, with the memory of one piece.
        self.pieces = list(zip(self.request.chunks, memory_by_chunk(asked), strict=True))
        self.memory_bytes = sum(chunk.count * memory for chunk, memory in self.pieces)
        # At least. Chunks that name nodes may name the same one.
        apart = (it for it in self.request.chunks if it.scattered)
        self.nodes = max(1, sum(it.count for it in apart if it.count > 1 or not it.names))
        # Processor equivalents: its largest share of anything, as slots.
        shares = ((self.memory_bytes, site.memory_bytes), (self.gpus, site.gpus))
        self.equivalents: float = max(
            [self.slots, *(site.slots * part / whole for part, whole in shares if whole)]
        )
        self.limits = credentials.limits
        if shape.stand_in:
            self.limits = self.limits._replace(idle=())
        self.reservations = site.index.open_to(
            self.holders, asked, self.reservation, preemptee=bool(self.preemption)
        )
        self.refusal = self._refusal(site)
        self.barred = (
            f"queue {queue.name} is stopped" if queue and not queue.started else self.refusal
        )
        # Whether it matters which reservations or users a node has.
        self.is_particular = bool(self.reservation or self.request.single_user)
        self.memo = PassFindings()

    def may_use(self, reservation: Reservation) -> bool:
        request, preemptee = self.shape.request, bool(self.preemption)
        return admits(reservation, self.holders, request, self.reservation, preemptee=preemptee)

    def _refusal(self, site: PolicyContext) -> str:
        """What it asks for and may not have."""
        policy, asked = site.policy, self.reservation
        if self.qos not in self.open_qoses and has_qoses(policy):
            return f"it may not use the QOS {self.qos}, only {', '.join(self.open_qoses)}"
        for name, count in self.request.counted:
            if name not in policy.counted:
                known = ", ".join(policy.counted) or "none"
                return f"there is no counted resource {name}; NODECFG[GLOBAL] GRES has {known}"
            if count > policy.counted[name]:
                return f"it needs {count} of {name}, and there are {policy.counted[name]} in all"
        if self._partition_nodes == () and not self.own_rooms:
            return "it has access to no partition that has a node; see PLIST"
        # A limit that came after a job began does not keep it from resuming.
        if not self.shape.stand_in and (
            cause := job_limits.why_too_large(policy, self.holders, self.shape.request)
        ):
            return cause
        if asked == ANY_RESERVATION:
            return "" if self.reservations else "it needs a reservation, and has access to none"
        named = [reservation.name for reservation in site.index.called(asked)]
        if asked and not named:
            return f"there is no reservation {asked}"
        if asked and self.reservations.isdisjoint(named):
            return f"it has no access to reservation {asked}"
        return ""


def has_qoses(policy: Policy) -> bool:
    return "QOSCFG" in policy.sections


def default_walltime_s(policy: Policy, shape: RequestGroup) -> int:
    """For a job that has no walltime from its owner, its queue or the server. 0 for none."""
    holders = holders_of(shape)
    qos = shape.qos or qos_and_partitions.open_qoses(policy, holders)[0]
    return job_limits.default_walltime_s(policy, [*holders, Credential(CredentialKind.QOS, qos)])


def _required_reservation(flags: Collection[str], asked: str) -> str:
    """A reservation that the policy names overrides the one that the job asks for."""
    for flag, _, name in (flag.partition(":") for flag in flags):
        if flag in ("USERESERVED", "ADVRES"):
            asked = name or asked or ANY_RESERVATION
    return asked


def _as_planned(
    request: ResourceRequest, site: PolicyContext, queue: str, flags: Collection[str]
) -> ResourceRequest:
    policy = site.policy
    if not policy.exact_nodes and not request.spread and not request.exclusive:
        chunks = tuple(replace(it, scattered=False) for it in request.chunks)
        request = (
            request if len(chunks) == chunks[0].count == 1 else replace(request, chunks=chunks)
        )
    if policy.partitions and request.among:
        request = replace(request, among=tuple(map(site.partitions.with_nodes, request.among)))
    of_queue = policy.of(Credential(CredentialKind.CLASS, queue))
    if features := of_queue.get("DEFAULT.FEATURES"):
        request = replace(request, among=(*request.among, *((name,) for name in features)))
    if hosts := of_queue.get("HOSTLIST"):
        names = site.hosts(tuple(hosts))
        request = replace(request, among=(*request.among, names or hosts))
    sharing = of_queue.get("NODEACCESSPOLICY")
    if sharing == "SINGLEUSER":
        request = replace(request, single_user=True)
    dedicated = any(flag in flags for flag in ("DEDICATED", "DEDICATEDNODE", "NASINGLETASK"))
    if dedicated or sharing in ("SINGLEJOB", "SINGLETASK"):
        request = replace(request, exclusive=True)
    return request
