"""What goes into the server's rules (events and notices), and what comes out (effects)."""

from typing import NamedTuple

from msgspec import Struct

from torsion.model.changes import Changes, Pruning
from torsion.model.clock import ClockJump, doubted_s
from torsion.model.damage import Damage
from torsion.model.delivery import Delivery
from torsion.model.job import SERVER_HOST, Job, JobBody, JobSpec
from torsion.model.run import Run, RunId
from torsion.protocol.api_types import ServerHost
from torsion.protocol.handshake import Join
from torsion.protocol.node_messages import Delivered, FromNode, ToNode
from torsion.protocol.replies import Reply
from torsion.protocol.requests import Change


class Now(NamedTuple):
    """The time of an event. Rules read no clock, so each event brings this along."""

    wall: float  # For records.
    uptime: float  # For deadlines. It counts only the time for which this server has been running.
    jumps: tuple[ClockJump, ...] = ()  # The wall clock's recent jumps, which are not believed yet.

    @property
    def trusted(self) -> float:
        """The wall time without its recent jumps. Whatever expires for good goes by this time."""
        return self.wall - doubted_s(self.jumps)

    def ago(self, age_s: float) -> float:
        """Returns a wall time before which every record is that old, even if the clock jumped."""
        return self.wall - age_s - doubted_s(self.jumps, age_s)


class Caller(Struct, frozen=True):
    """The authenticated user behind a request, and that user's rights."""

    user: str
    uid: int
    group: str
    host: str
    manager: bool
    operator: bool = False  # Every manager is an operator too.
    via: str = SERVER_HOST  # The host that relayed the request.
    barred: str = ""  # Why this caller may have no jobs, or empty.
    other_groups: tuple[str, ...] = ()
    token: str = ""  # The name of the API token that came with the request, if one did.

    @property
    def title(self) -> str:
        return f"{self.user}@{self.host}"


class CertificateIdentity(Struct, frozen=True):
    """What a certificate from the cluster's CA says about its host."""

    name: str
    key: bytes
    expires_at: float


class StoredRecords(Struct):
    """The records from the store that a request needs, since rules cannot read the store."""

    jobs: dict[int, Job] = {}  # The finished jobs that the request names.
    runs: dict[tuple[int, int], Run] = {}  # The last run of each element that it names.
    # These two are only for the jobs that are to be altered, moved or resubmitted.
    specs: dict[int, JobSpec] = {}
    variables: dict[int, bytes] = {}
    # These two are only for a job that is to be resubmitted.
    scripts: dict[int, bytes] = {}
    # For that job and its parents: each one's original and all the reruns of that, newest first.
    families: dict[int, list[Job]] = {}
    uploaded_values: dict[bytes, int] = {}  # By table: how many values of it the store has.
    # Why the request must be refused: the store has no room for it, or a record is damaged.
    failure: str = ""

    def clear(self) -> None:
        self.jobs = {}
        self.runs = {}
        self.specs = {}
        self.variables = {}
        self.scripts = {}
        self.families = {}
        self.uploaded_values = {}
        self.failure = ""


# Events happen at some time, and may start or end jobs. They go to `dispatch.apply`.


class RequestReceived(Struct):
    """A client asks for a change that takes one step."""

    client: int
    caller: Caller
    request_id: bytes
    request: Change
    stored: StoredRecords


class NodeMessageReceived(Struct):
    """A host has sent a message on the connection numbered `connection_id`."""

    connection_id: int
    node: str
    message: FromNode
    key: bytes | None = None  # The public key in the host's certificate, on a shared cluster.


class NodeDisconnected(Struct):
    """A host's connection has closed."""

    connection_id: int
    node: str


class JoinRequested(Struct):
    """A host asks to join the cluster with a token."""

    client: int
    request: Join
    key: bytes
    address: str


class HostRefused(Struct):
    """The TLS listener has refused a host's connection."""

    name: str
    address: str
    cause: str


class RoutingDue(Struct):
    """A job in a routing queue may try its destinations again."""

    number: int
    spec: JobSpec


class DeliveryDue(Struct):
    """Output that waits in a node's spool may be delivered now."""

    delivery: Delivery
    found: tuple[Job, Run, JobBody] | None  # None if the store no longer has the job.


class DeliveryAnswered(Struct):
    """A node has answered an order to deliver output."""

    delivery: Delivery
    answer: Delivered
    job: Job
    run: Run


class ScriptUnreadable(Struct):
    """A Start order was not sent to a node, because the job's stored submission is damaged."""

    node: str
    run: RunId
    cause: str


class OwnerAccountClosed(Struct):
    """A Start order was not sent to a node, because its owner's account has expired or is gone."""

    node: str
    run: RunId
    user: str
    uid: int
    cause: str


class AccountClosed(Struct):
    """The server's user database says that this user's jobs may not start."""

    user: str
    uid: int
    cause: str


class AccountReopened(Struct):
    """A closed account is back, or its user has no jobs left."""

    user: str


class Tick(Struct):
    """Some time has passed."""


Event = (
    RequestReceived
    | NodeMessageReceived
    | NodeDisconnected
    | JoinRequested
    | HostRefused
    | RoutingDue
    | DeliveryDue
    | DeliveryAnswered
    | ScriptUnreadable
    | OwnerAccountClosed
    | AccountClosed
    | AccountReopened
    | Tick
)


# Notices are facts from the server's own bookkeeping. They carry no time, and they start and end
# no job, so the server may give one in the middle of other work. They go to `dispatch.take_notice`.


class ServersListed(Struct):
    """These servers share the store on PostgreSQL."""

    servers: list[ServerHost]


class SendmailSearched(Struct):
    """The server has looked for a sendmail program."""

    found: bool


class CursorMoved(Struct):
    """A follower of the history, such as accounting or mail, wants its position stored."""

    name: str
    cursor: bytes


class PruningDue(Struct):
    """The next commit should also delete some old records."""

    pruning: Pruning


class DamageFound(Struct):
    """Some records could not be read, or the rules raised an exception."""

    damage: list[Damage]


class SchedulingKeepsFailing(Struct):
    """Scheduling has raised exceptions again and again, and must be turned off."""


class HostKeepsFailing(Struct):
    """A host's messages have raised exceptions again and again, so its connection must close."""

    connection_id: int
    node: str


class ParentLoaded(Struct):
    """A starting server has read a job that other jobs depend on."""

    number: int
    job: Job | None  # None if the store no longer has the job.
    last_runs: dict[int, Run]  # By element, for the awaited elements that have had a run.


class NodeInspected(Struct):
    """checknode is about to show how long a node has been up and busy."""

    node: str


Notice = (
    ServersListed
    | SendmailSearched
    | CursorMoved
    | PruningDue
    | DamageFound
    | SchedulingKeepsFailing
    | HostKeepsFailing
    | ParentLoaded
    | NodeInspected
)


# Effects are what the server does once their batch is committed.


class SendReply(Struct):
    """Answer a client's request."""

    client: int
    reply: Reply


class SendOrder(Struct):
    """Send an order on a host's connection."""

    connection_id: int
    order: ToNode


class DisconnectNode(Struct):
    """Close a host's connection."""

    connection_id: int


class JobFinished(Struct):
    """Wake the clients that wait for a job. If not `whole`, only some elements have finished."""

    number: int
    whole: bool


class RunSettled(Struct):
    """Wake the clients that wait for a job's checkpoint, suspension or resumption."""

    number: int


class LogNotice(Struct):
    """Write a line in the server's log."""

    text: str
    warning: bool = False


Effect = SendReply | SendOrder | DisconnectNode | JobFinished | RunSettled | LogNotice


class Batch(Struct):
    """What the rules have decided. No effect may be performed until the changes are committed."""

    changes: Changes
    effects: list[Effect]
