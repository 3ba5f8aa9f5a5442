"""The table of the cluster's hosts: its nodes, which run jobs, and its login hosts."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, ValuesView
from math import inf
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from torsion.model.node_fault import NodeFault
from torsion.model.run import RunId
from torsion.model.settings import Node
from torsion.protocol.node_messages import NodeLoad, NodeSettings
from torsion.rules.tables.base import Table
from torsion.rules.tables.failures import StartFailures
from torsion.scheduler.placement.node_exclusions import NodeAccess

if TYPE_CHECKING:
    from torsion.rules.tables.runs import RunPart

_MAX_INCIDENTS = 24
_MAX_RETRIED_RUNS = 10
_MAX_REFUSALS = 200


class Incident(Struct, frozen=True):
    """Something notable that happened to a host, which the diagnostic commands show."""

    at: float
    kind: Literal["down", "up", "unhealthy", "healthy", "warning", "user"]
    text: str
    user: str = ""  # The user for whom the host could not act.


class RetriedRun(Struct, frozen=True):
    """A run that failed on a node, although its job has not failed, because it gets a retry."""

    job_id: str
    user: str
    at: float
    exit_status: int


class HostRefusal(Struct, frozen=True):
    """Why the server last refused a connection that was made under some host name."""

    at: float
    address: str
    cause: str


class LiveNode(Struct, eq=False):
    """A node or a login host. Only `record` is stored. Times are uptimes unless they say wall."""

    record: Node
    parts: dict[RunId, "RunPart"] = {}

    # The host's connection, and what the host has said on it.
    connection_id: int | None = None  # The number of the connection, or None if there is none.
    serial: int = 0  # The serial number of the last order on this connection.
    ready: bool = False  # Whether the host has sent a report on this connection.
    boot: str = ""
    pid: int = 0
    protocol: int = 0  # The version that the server and the host agreed on.
    filesystem_view: str = ""  # Hosts with the same view see the same files.
    settings: NodeSettings | None = None  # The settings last sent on this connection.
    seen: bool = False  # Whether the host has been ready since this server started.
    lagging: bool = False  # Whether an answer from the host is overdue.
    heard_at: float = 0.0
    asked_at: float = 0.0  # When a Stop order was last repeated to get an answer.
    reported_wall: float = 0.0
    # The host's boot clock minus the server's uptime. It is never overestimated.
    clock_offset: float = 0.0
    clock_skew_s: float = 0.0  # How far the host's wall clock is ahead of the server's.
    load: NodeLoad = NodeLoad()
    # The node has refused a run for lack of memory, so better figures are ignored until then.
    short_of_memory_until: float = 0.0
    strays: tuple[RunId, ...] = ()  # The node's runs that a restored store knows nothing of.
    # The latest of each since this server started.
    incidents: tuple[Incident, ...] = ()
    retried: tuple[RetriedRun, ...] = ()

    # The back-off, during which the node gets no work because it could not start jobs.
    back_off_until: float | None = None
    back_off_s: float = 0.0  # The length of the last back-off.
    back_off_reason: str = ""  # The reason for the last back-off.

    # The evidence on whether jobs fail here.
    starts: int = 0
    # The last two jobs that the node could not start, since it last started one.
    failed_jobs: tuple[int, ...] = ()
    excluded_users: dict[str, tuple[float, str]] = {}  # By excluded user: until when, and why.
    start_failures: dict[str, StartFailures] = {}  # By user.
    restrictions: dict[str, dict[Hashable, NodeAccess]] = {}  # By user, then source of evidence.
    # The wall time at which its latest good run started, or at which it was last withdrawn.
    # Faults older than this cannot withdraw the node.
    faults_count_from: float = -inf
    # Until when, and why, the node is out of service because several users' jobs failed on it.
    withdrawal: tuple[float, str] | None = None

    # The figures that checknode shows, which are counted up to `counted_at`.
    last_state: str = ""
    in_state_s: float = 0.0
    known_s: float = 0.0
    up_s: float = 0.0
    active_s: float = 0.0
    counted_at: float = 0.0
    was_busy: bool = False

    def note(self, incident: Incident) -> None:
        """Adds an incident. A repeated warning replaces its earlier copy, to crowd nothing out."""
        kept = self.incidents
        if incident.kind in ("warning", "user"):
            kept = tuple(earlier for earlier in kept if earlier.text != incident.text)
        self.incidents = (*kept, incident)[-_MAX_INCIDENTS:]

    def note_retried(self, run: RetriedRun) -> None:
        self.retried = (*self.retried, run)[-_MAX_RETRIED_RUNS:]

    @property
    def faults(self) -> dict[str, NodeFault]:
        return self.record.faults

    @property
    def answering(self) -> bool:
        return self.ready and not self.lagging

    @property
    def healthy(self) -> bool:
        """Whether the node is healthy: it answers, and is neither backing off nor withdrawn."""
        is_withdrawn = self.load.trouble or self.withdrawal
        return self.answering and self.back_off_until is None and not is_withdrawn

    @property
    def in_service(self) -> bool:
        """Whether the node may be given work."""
        return self.healthy and not self.record.offline


class HostIndex(Table[str, LiveNode]):
    """Some of the hosts, by name."""

    def add(self, host: LiveNode) -> None:
        self._rows[host.record.name] = host

    def discard(self, host: LiveNode) -> None:
        self._rows.pop(host.record.name, None)

    def clear(self) -> None:
        self._rows.clear()


class RefusalTable(Table[str, HostRefusal]):
    """The latest refusal for each host name. The names need not belong to the cluster."""

    def put(self, name: str, refusal: HostRefusal) -> None:
        """Adds or replaces a refusal. A full table drops its oldest one."""
        self.discard(name)
        if len(self._rows) >= _MAX_REFUSALS:
            del self._rows[next(iter(self._rows))]
        self._rows[name] = refusal

    def discard(self, name: str) -> None:
        self._rows.pop(name, None)


class HostTable(Table[str, LiveNode]):
    """All nodes and login hosts, by name.

    The indexes spare the periodic tick from looking at every host.
    """

    def __init__(self) -> None:
        super().__init__()
        self._nodes: dict[str, LiveNode] = {}
        self._connected: OrderedDict[str, LiveNode] = OrderedDict()
        self.backing_off = HostIndex()  # The nodes in a back-off, or that exclude some user.
        self.faulty = HostIndex()  # The nodes that have recorded faults.
        self.with_failed_starts = HostIndex()
        self.changed = HostIndex()  # The nodes whose state for checknode may have changed.
        self.refusals = RefusalTable()

    @property
    def nodes(self) -> Mapping[str, LiveNode]:
        """The hosts that run jobs, by name."""
        return self._nodes

    def define(self, record: Node, uptime: float) -> LiveNode:
        """Adds a host, or gives an existing host its changed record."""
        host = self._rows.get(record.name)
        if host is None:
            host = self._rows[record.name] = LiveNode(record, heard_at=uptime, counted_at=uptime)
        host.record = record
        if not record.submit_only:
            self._nodes[record.name] = host
        if record.faults:
            self.faulty.add(host)
        return host

    def remove(self, host: LiveNode) -> None:
        name = host.record.name
        del self._rows[name]
        self._nodes.pop(name, None)
        self._connected.pop(name, None)
        for index in (self.backing_off, self.faulty, self.with_failed_starts, self.changed):
            index.discard(host)

    def connected(self) -> ValuesView[LiveNode]:
        """Returns the connected hosts. The one that has been silent for longest comes first."""
        return self._connected.values()

    def note_heard(self, host: LiveNode, uptime: float) -> None:
        """Notes that a message has come on the host's current connection."""
        host.heard_at = uptime
        self._connected[host.record.name] = host
        self._connected.move_to_end(host.record.name)

    def disconnect(self, host: LiveNode) -> None:
        host.connection_id = None
        host.ready = False
        host.settings = None
        self._connected.pop(host.record.name, None)

    def copy_timers_from(self, old: "HostTable") -> None:
        """Keeps the times of hosts' last messages when the server reads its state again."""
        for name, old_host in old._connected.items():
            if host := self._connected.get(name):
                self.note_heard(host, old_host.heard_at)
