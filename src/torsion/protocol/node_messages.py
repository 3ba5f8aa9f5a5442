"""The messages that the server and a host exchange on the host's one control connection.

The host opens with `Hello`, and sends nothing more until it receives `Welcome`. Any other message
may be lost, late or repeated. That is safe because each `Report` gives the node's whole state, and
the server answers with orders for whatever differs from what it expects.

These messages are encoded by position, so a new field goes at the end and has a default.
"""

from msgspec import Struct, field

from torsion.model.bounds import Amount, Int32, Seconds
from torsion.model.checkpoint import PendingDeletion
from torsion.model.job import JobBody
from torsion.model.resource_request import Checkpointing, ProcessLimits
from torsion.model.run import Allocation, Image, OutputState, RunEnd, RunId, Usage
from torsion.model.settings import Hardware, RetiredServer


class NodeMessage(Struct, array_like=True):
    """The base class of the messages between the server and a host.

    Each subclass has a tag, which is sent and stored in place of its name. Never change a tag.
    """


# From a node to the server.


class Hello(NodeMessage, tag="hello"):
    """A host introduces itself when it connects. The server answers `Welcome` or `Refuse`."""

    version: int  # The newest protocol version that the host speaks.
    name: str
    # This changes at every reboot, and also when the host may have lost the journals of its runs.
    boot: str
    pid: int  # The pid of the host's pbs_mom.
    hardware: Hardware
    filesystem_view: str = ""  # Two daemons have the same value if they see exactly the same files.
    oldest_version: int = 1


class RunStatus(Struct, array_like=True):
    """What a node knows about its part of one run."""

    run: RunId
    session: Int32 = 0  # The run's session id. It is 0 until the run is known to have begun.
    stopping: bool = False  # The node has been told to stop the run.
    usage: Usage | None = None
    end: RunEnd | None = None
    prepared: bool = False  # The node is ready for the script of a parallel run to begin.
    script_ended: bool = False  # This is reported only for a parallel run.
    # The walltime limit in force. After pbs_mom restarts, it is None until pbs_mom has learned it.
    walltime_s: int | None = None
    suspension_serial: Amount = 0  # The number of the last `SetSuspension` that has taken effect.
    # The number of the last `TakeCheckpoint` that was answered, and why it failed, if it did.
    answer: tuple[Amount, str] = (0, "")
    image: Image | None = None  # The run's latest checkpoint image.
    # The most memory that the run has held since the previous `Report`. It is 0 if that is not
    # known yet, and None from a node of release 0.1.0.
    recent_memory_kb: Amount | None = None

    def is_plausible(self) -> bool:
        """Returns whether all the usage figures are within sensible bounds."""
        if self.usage and not self.usage.is_plausible:
            return False
        if self.end and self.end.usage and not self.end.usage.is_plausible:
            return False
        return not self.image or self.image.usage.is_plausible


class NodeLoad(Struct, frozen=True, array_like=True):
    """How busy and how healthy a node is."""

    average: Seconds = 0.0  # The load average. The type is used only for its generous bound.
    available_bytes: Amount = 0  # The memory that is available.
    trouble: str = ""  # If this is set, it says why the node will start no runs.
    # The memory that is in use although no run has reserved it. The system, other programs and
    # runs that reserved no memory all contribute.
    unreserved_bytes: Amount = 0


class Report(NodeMessage, tag="report"):
    """A node tells the server about every run that it has, when it connects and periodically.

    If a run is missing although its `Start` was numbered `serial` or lower, the run never began.
    """

    serial: int  # The number of the last order that the node has accepted.
    boot_clock: Seconds  # The time since the node booted.
    load: NodeLoad
    runs: list[RunStatus]
    wall_clock: Seconds = 0.0


class Update(NodeMessage, tag="update"):
    """A node tells the server that one run has changed, without waiting for the next `Report`."""

    status: RunStatus


class Purged(NodeMessage, tag="purged"):
    """A node answers `Purge` with the deletions that it has carried out."""

    pending_deletions: list[PendingDeletion]


class Delivered(NodeMessage, tag="delivered"):
    """A node answers `Deliver` with what became of the output."""

    run: RunId
    state: OutputState  # UNKNOWN if nothing was in the spool.
    note: str  # Where the output is, if that is not its destination.
    suffixes: dict[str, bytes] = {}  # For each stream, what was added to the name of its file.


class NodeWarning(NodeMessage, tag="complaint"):
    """A node passes a warning from its log to the server. The message is never repeated."""

    at: Seconds
    text: str
    run: RunId | None = None  # The run that the warning concerns, if any.


FromNode = Hello | Report | Update | Purged | NodeWarning


# Orders, from the server's rules to a node.


class NodeSettings(Struct, frozen=True):
    """The settings that the server gives a node. Unlike the messages, they are encoded by name."""

    report_every_s: float = 5.0
    silent_after_s: float = 30.0  # How long the connection may be silent before it counts as dead.
    slots: int = 1
    gpus: int = 0
    tmpdir: str | None = None  # The directory in which each job's TMPDIR is made.
    usecp: tuple[str, ...] = ()  # TORQUE's rules that map other hosts' paths to local paths.
    setup_limit_s: int = 300  # The time limit for a prologue, for staging and for a user look-up.
    check_script: str | None = None  # The site's health check.
    check_every_s: int = 30
    # The node is unhealthy while it has less free memory or disk space than these two. For the
    # disk space, None means a small share of each disk.
    min_memory_bytes: int = field(name="least_memory_bytes", default=0)
    min_disk_bytes: int | None = field(name="least_disk_bytes", default=None)
    keep_logs_days: int = 0
    checkpoint_limit_s: int = 600
    checkpoint_script: str | None = None
    restart_script: str | None = None
    standbys: tuple[str, ...] = ()  # The addresses of the other servers.
    check_at: tuple[str, ...] = ()  # Whether the health check also runs at "jobstart" and "jobend".
    spool_dir: str | None = None
    retired_servers: tuple[RetiredServer, ...] = ()  # The node refuses these servers' certificates.


class Order(NodeMessage, tag="order"):
    """The base class of the messages with which the server tells a node to do something."""

    # Orders are numbered on each connection. A node ignores an order unless its number is higher
    # than every number that the node has seen.
    serial: int


class Welcome(Order, tag="welcome"):
    """The server accepts a host's `Hello`. It sends this again whenever the settings change."""

    settings: NodeSettings
    server: str = ""  # The server's name.
    # The store's incarnation and the leader's epoch, by which a node recognises a former leader.
    term: tuple[str, int] = ("", 0)
    protocol: int = 1  # As agreed for this connection.


class Refuse(Order, tag="refuse"):
    """The server rejects a host, which then closes the connection."""

    cause: str


class Ping(Order, tag="ping"):
    """The server shows a node that it is alive."""


class Start(Order, tag="start"):
    """The server tells a node to start its part of a run.

    If the run has several nodes, each node only prepares, and the first node waits for `Launch`.
    """

    run: RunId
    boot: str  # The node ignores the order unless this equals the `boot` in its `Hello`.
    expires_at: float  # After this time on its boot clock, the node must not start the run.
    server: str  # The server's name, which is part of the job's id.
    element: int | None
    queue: str
    allocations: tuple[Allocation, ...]  # What the run has on each of its nodes.
    rank: int  # This node's index among the run's nodes. Node 0 runs the script.
    walltime_s: int
    kill_delay_s: int  # The time between SIGTERM and SIGKILL.
    login_shell: str  # The job gets a login shell unless this is "never".
    start_count: int  # How many times the job or element has started, including this time.
    account: str = ""
    process_limits: ProcessLimits = ProcessLimits()
    enforce_memory: bool = True
    pin_cores: bool = True
    # The job's spec, script and variables. It is None if the node already holds the body under
    # `body_number`, as it does for most elements of an array.
    body: JobBody | None = None
    # Of the hosts that the job's files go to, those that see the same files as this node.
    local_hosts: tuple[str, ...] = ()
    checkpointing: Checkpointing | None = None
    origin: Image | None = None  # The checkpoint image from which the run restarts.
    # A signal to send to the job, and how many seconds before the end of its walltime to send it.
    warning: tuple[int, int] | None = None
    spool_dir: str = ""  # Empty means the node's own spool.
    in_place: bool = True  # Whether output is written under its final name from the start.
    requeue_on_oom: bool = (
        False  # The job runs again if it is killed because the node lacks memory.
    )
    # The groups that the job's owner has on the server. Each is a name, a gid, and whether the
    # node must know the name.
    groups: tuple[tuple[str, int, bool], ...] = ()
    # The number under which the node caches the body, and the numbers of the cached bodies that it
    # must drop. See `peer_cache`.
    body_number: int = 0
    dropped_bodies: list[int] = []
    # From protocol 2 on, the order for a parallel run carries only the node's own allocation. This
    # field then lists all the nodes, packed by `node_list`, without the numbers of their slots.
    node_list: bytes = b""
    retry_count: int = 0  # How many attempts have failed and were retried before this run.
    has_retry_left: bool = False  # The job runs again if this run fails.
    row: tuple[bytes, ...] = ()  # The values of a sweep's element, for the run's first node.


class Launch(Order, tag="go"):
    """The server tells a parallel run's first node to run the script, as all nodes are ready."""

    run: RunId
    expires_at: float  # After this time on its boot clock, the node ignores the order.


class Stop(Order, tag="stop"):
    """The server tells a node to kill its part of a run."""

    run: RunId
    kill_delay_s: int  # The time between SIGTERM and SIGKILL.
    requeues: bool = False  # The job is going to run again.


class SetWalltime(Order, tag="amend"):
    """The server changes a run's walltime. It repeats the order until the node reports it."""

    run: RunId
    walltime_s: int  # Counted from the beginning of the run.


class SignalRun(Order, tag="signal"):
    """The server tells a node to signal a run's processes there. The order is never repeated."""

    run: RunId
    number: int  # The signal's number.


class SetSuspension(Order, tag="pause"):
    """The server suspends or resumes a run. It repeats the order until the node reports it."""

    run: RunId
    # A run's suspensions and resumptions are numbered together. An odd number suspends the run,
    # and an even number resumes it.
    suspension_serial: int
    slots: tuple[int, ...]  # The slots on which the run resumes.


class TakeCheckpoint(Order, tag="checkpoint"):
    """The server asks for a checkpoint of a run. It repeats the order until the node answers."""

    run: RunId
    number: int  # The checkpoint's number, which the node's answer repeats.
    stop: bool  # The run ends once the checkpoint has been taken.


class Purge(Order, tag="purge"):
    """The server tells a node to delete checkpoint files, until the node answers `Purged`."""

    pending_deletions: list[PendingDeletion]


class Deliver(Order, tag="deliver"):
    """The server tells a node to deliver the output that a run has left in the spool.

    The server repeats the order until the node answers `Delivered`.
    """

    run: RunId
    user: str
    uid: int
    job_id: str
    start_count: int
    spool_stem: bytes  # What the names of the run's files in the spool start with.
    streams: dict[str, tuple[str, bytes]]  # For each stream, the destination's host and path.
    suffix: bytes  # What to add to the name of each delivered file.
    drops_partial: bool  # The output replaces what an earlier run delivered at a checkpoint.
    collected: bool = False  # The paths are directories, in which a sweep's output is collected.
    in_doubt: bool = False  # A stream that is not in the spool may have been collected already.


class Forget(Order, tag="forget"):
    """The server has committed the ends of these runs, so the node may discard its records."""

    runs: list[RunId]


# The orders that pbs_mom passes on to a run's shepherd.
ForShepherd = Launch | SetWalltime | SignalRun | SetSuspension | TakeCheckpoint
ToNode = Welcome | Refuse | Ping | Start | Stop | Purge | Deliver | Forget | ForShepherd


# Messages that bypass the server's rules, and have no serial number.


class AttachRun(NodeMessage, tag="callrun"):
    """The server tells a node that a client is waiting for a stream to one of its runs.

    The run's task server then connects to the server, and sends the ticket in `AcceptAttach`.
    """

    ticket: bytes
    run: RunId
    session: bytes  # From the client's `AttachToJob`.
    terminal: tuple[int, int] | None  # Rows and columns, if the client wants the job's terminal.
    elapsed_s: float  # How much of its walltime the run has used.


class StartTransferServer(NodeMessage, tag="callcourier"):
    """The server tells a host to start a transfer server as a user, for a waiting client.

    The transfer server then connects to the server, and sends the ticket in `AcceptAttach`.
    """

    ticket: bytes
    user: str
    uid: int
    limit_s: int  # The transfer server's time limit.
    reads: bool = False  # The client is a user who reads a job's output, and not a shepherd.


class Renewal(NodeMessage, tag="renewal"):
    """The server gives a host a new certificate."""

    certificate: bytes


class MomctlQuestion(NodeMessage, tag="question"):
    """The server passes a `requests.Momctl` on to a host. The message is never repeated."""

    ticket: bytes  # The answer repeats this value.
    action: str
    level: int
    subject: str
    asker: str  # The user who made the request.


class MomctlAnswer(NodeMessage, tag="finding"):
    """A host answers a `MomctlQuestion`."""

    ticket: bytes
    lines: list[str]
    failure: str = ""  # If this is set, it says why the host could not do what was asked.


# The server repeats each of these, except `MomctlQuestion`, for as long as it needs to.
AuxiliaryOrder = AttachRun | StartTransferServer | Renewal | MomctlQuestion
