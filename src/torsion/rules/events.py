"""What goes into the server's rules, and what comes out of them."""

from typing import NamedTuple

from msgspec import Struct

from torsion.model.changes import Changes
from torsion.model.clock import ClockJump, doubted_s
from torsion.model.delivery import Delivery
from torsion.model.job import SERVER_HOST, Job, JobBody, JobSpec
from torsion.model.run import Run
from torsion.protocol.handshake import Join
from torsion.protocol.node_messages import Delivered, FromNode, ToNode
from torsion.protocol.replies import Reply
from torsion.protocol.requests import Change


class Now(NamedTuple):
    wall: float  # For records.
    uptime: float  # For deadlines. It counts only the time that this server was running.
    jumps: tuple[ClockJump, ...] = ()  # Of the wall clock, that are not yet believed.

    @property
    def trusted(self) -> float:
        """The time by which things expire for good. It leaves out a jump of the clock."""
        return self.wall - doubted_s(self.jumps)

    def ago(self, age_s: float) -> float:
        """Whatever is dated before this time has that age, even if the clock is wrong."""
        return self.wall - age_s - doubted_s(self.jumps, age_s)


class Caller(Struct, frozen=True):
    user: str
    uid: int
    group: str
    host: str
    manager: bool
    operator: bool = False  # True of managers too.
    via: str = SERVER_HOST
    barred: str = ""  # Why this caller may have no jobs.
    other_groups: tuple[str, ...] = ()
    token: str = ""  # The name of the API token that it came with.

    @property
    def title(self) -> str:
        return f"{self.user}@{self.host}"


class CertificateIdentity(Struct, frozen=True):
    """What a certificate from the cluster's CA says."""

    name: str
    key: bytes
    expires_at: float


class FinishedJobs(Struct):
    """From the store: the finished jobs that a request names, and elements' last runs."""

    jobs: dict[int, Job] = {}
    runs: dict[tuple[int, int], Run] = {}
    # Of the jobs that are to be altered or moved.
    specs: dict[int, JobSpec] = {}
    variables: dict[int, bytes] = {}
    # Why the request must be refused: the store has no room for it, or a record is damaged.
    failure: str = ""

    def clear(self) -> None:
        self.jobs, self.runs, self.specs, self.variables, self.failure = {}, {}, {}, {}, ""


class RequestReceived(Struct):
    client: int
    caller: Caller
    request_id: bytes
    request: Change
    recalled: FinishedJobs


class RoutingDue(Struct):
    """A job in a routing queue may try its destinations again."""

    number: int
    spec: JobSpec


class DeliveryDue(Struct):
    delivery: Delivery
    found: tuple[Job, Run, JobBody] | None  # None if the job has been forgotten.


class DeliveryAnswered(Struct):
    delivery: Delivery
    answer: Delivered
    job: Job
    run: Run


class NodeMessageReceived(Struct):
    link: int
    node: str
    message: FromNode
    key: bytes | None = None  # From its certificate.


class JoinRequested(Struct):
    client: int
    request: Join
    key: bytes
    address: str


class HostRefused(Struct):
    """A host was turned away at the door."""

    name: str
    address: str
    cause: str


class NodeDisconnected(Struct):
    link: int
    node: str


class Tick(Struct):
    pass


Event = (
    RequestReceived
    | RoutingDue
    | DeliveryDue
    | DeliveryAnswered
    | NodeMessageReceived
    | JoinRequested
    | HostRefused
    | NodeDisconnected
    | Tick
)


class SendReply(Struct):
    client: int
    reply: Reply


class SendOrder(Struct):
    link: int
    order: ToNode


class DisconnectNode(Struct):
    link: int


class JobFinished(Struct):
    """A job is complete or, if not `whole`, some of its elements are."""

    number: int
    whole: bool


class RunSettled(Struct):
    """A node has done, or failed to do, what someone may be waiting for about this job."""

    number: int


class LogNotice(Struct):
    """For the server's log."""

    text: str
    warning: bool = False


Effect = SendReply | SendOrder | DisconnectNode | JobFinished | RunSettled | LogNotice


class Batch(Struct):
    """No effect may be performed until the changes are committed."""

    changes: Changes
    effects: list[Effect]
