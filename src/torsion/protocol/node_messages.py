"""What the server and a host say on the host's one control connection.

The host opens with Hello, and says no more until Welcome. Any other message may be lost, late or
repeated, because each Report gives the node's whole state and the server answers the difference.
"""

from msgspec import Struct

from torsion.model.bounds import Amount, Int32, Seconds
from torsion.model.checkpoint import PendingDeletion
from torsion.model.job import JobBody
from torsion.model.resource_request import Checkpointing, ProcessLimits
from torsion.model.run import Allocation, Image, OutputState, RunEnd, RunId, Usage
from torsion.model.settings import Hardware, RetiredServer


class NodeMessage(Struct, array_like=True):
    """Each subclass has a tag, which is sent and stored in place of its name. Never change one."""


class Hello(NodeMessage, tag="hello"):
    version: int  # The newest protocol that it speaks.
    name: str
    boot: str
    pid: int
    hardware: Hardware
    view: str = ""  # Equal for daemons that see the very same files.
    oldest_version: int = 1


class RunStatus(Struct, array_like=True):
    run: RunId
    session: Int32 = 0  # 0 until the run is known to have begun.
    stopping: bool = False
    usage: Usage | None = None
    end: RunEnd | None = None
    prepared: bool = False
    script_ended: bool = False  # Told only of a parallel run.
    walltime_s: int | None = None  # The limit in force. None from a restart until it is known.
    turn: Amount = 0  # Of the last Pause that holds.
    answer: tuple[Amount, str] = (0, "")  # To the last Checkpoint: its number, and why it failed.
    image: Image | None = None  # The last that it took.

    def is_plausible(self) -> bool:
        end, image = self.end, self.image
        usages = (self.usage, end and end.usage, image and image.usage)
        return all(it.is_plausible for it in usages if it)


class NodeLoad(Struct, frozen=True, array_like=True):
    average: Seconds = 0.0  # No load comes near that bound either.
    available_bytes: Amount = 0
    trouble: str = ""  # Why the node will start nothing.
    # The memory in use that no run has reserved: by the system, other programs and other runs.
    unreserved_bytes: Amount = 0


class Report(NodeMessage, tag="report"):
    """Every run that the node has. One that is absent, and was ordered by `serial`, never began."""

    serial: int
    boot_clock: Seconds
    load: NodeLoad
    runs: list[RunStatus]
    wall_clock: Seconds = 0.0


class Update(NodeMessage, tag="update"):
    status: RunStatus


class Purged(NodeMessage, tag="purged"):
    litter: list[PendingDeletion]


class Delivered(NodeMessage, tag="delivered"):
    """The answer to Deliver. The state is UNKNOWN if nothing was in the spool."""

    run: RunId
    state: OutputState
    note: str
    suffixes: dict[str, bytes] = {}  # By stream: what was added to its file's name.


class NodeWarning(NodeMessage, tag="complaint"):
    """A warning from the node's log. It is sent once."""

    at: Seconds
    text: str
    run: RunId | None = None


FromNode = Hello | Report | Update | Purged | NodeWarning


class NodeSettings(Struct, frozen=True):
    report_every_s: float = 5.0
    silent_after_s: float = 30.0
    slots: int = 1
    gpus: int = 0
    tmpdir: str | None = None
    usecp: tuple[str, ...] = ()
    setup_limit_s: int = 300
    check_script: str | None = None
    check_every_s: int = 30
    least_memory_bytes: int = 0
    least_disk_bytes: int | None = None  # None: a small share of each disk.
    keep_logs_days: int = 0
    checkpoint_limit_s: int = 600
    checkpoint_script: str | None = None
    restart_script: str | None = None
    standbys: tuple[str, ...] = ()  # The addresses of the other servers.
    check_at: tuple[str, ...] = ()  # The moments of a job at which the check script runs too.
    spool_dir: str | None = None
    retired_servers: tuple[RetiredServer, ...] = ()  # Their certificates no longer count.


class Order(NodeMessage, tag="order"):
    """Numbered on each connection. A node drops one that is not above all that it has seen."""

    serial: int


class Welcome(Order, tag="welcome"):
    """Sent again whenever the settings change."""

    settings: NodeSettings
    server: str = ""
    term: tuple[str, int] = ("", 0)  # The store's incarnation, and the leader's epoch.
    protocol: int = 1  # As agreed for this connection.


class Refuse(Order, tag="refuse"):
    cause: str


class Ping(Order, tag="ping"):
    pass


class Start(Order, tag="start"):
    """With more than one allotment, the node only prepares, and the first waits for Go."""

    run: RunId
    boot: str
    expires_at: float  # On the node's boot clock.
    server: str
    element: int | None
    queue: str
    allotments: tuple[Allocation, ...]
    rank: int  # Which of the allotments is this node's.
    walltime_s: int
    kill_delay_s: int
    login_shell: str  # Anything but "never" is a login.
    start_count: int
    account: str = ""
    ceilings: ProcessLimits = ProcessLimits()
    enforce_memory: bool = True
    pin_cores: bool = True
    # None where the node holds it already, under `body_number`, as for most of an array.
    body: JobBody | None = None
    # Those of the hosts that the job's files go to whose files are this node's own.
    local_hosts: tuple[str, ...] = ()
    checkpointing: Checkpointing | None = None
    origin: Image | None = None
    warning: tuple[int, int] | None = None
    spool_dir: str = ""  # Empty for the node's own.
    in_place: bool = True  # Whether output is written under its final name from the start.
    requeue_on_oom: bool = False  # The job runs again if the node runs out of memory under it.
    # Its owner's groups on the server: the name, the id, and whether the node must know the name.
    groups: tuple[tuple[str, int, bool], ...] = ()
    # As in torsion.protocol.peer_cache.
    body_number: int = 0
    dropped_bodies: list[int] = []
    # From protocol 2, a parallel run's order travels with only the node's own allotment, and with
    # this, from torsion.protocol.node_list. A node never learns the other nodes' slots.
    node_list: bytes = b""


class Launch(Order, tag="go"):
    run: RunId
    expires_at: float


class Stop(Order, tag="stop"):
    run: RunId
    kill_delay_s: int
    requeues: bool = False


class SetWalltime(Order, tag="amend"):
    """A new walltime, from the run's beginning. Repeated until the node reports it."""

    run: RunId
    walltime_s: int


class SignalRun(Order, tag="signal"):
    """For the run's processes on this node. Never repeated."""

    run: RunId
    number: int


class SetSuspension(Order, tag="pause"):
    """Suspends a run if `turn` is odd, and resumes it on these slots if not. Repeated as Amend."""

    run: RunId
    turn: int
    slots: tuple[int, ...]


class TakeCheckpoint(Order, tag="checkpoint"):
    """Repeated until the node answers it."""

    run: RunId
    number: int
    stop: bool


class Purge(Order, tag="purge"):
    """Repeated until the node says Purged."""

    litter: list[PendingDeletion]


class Deliver(Order, tag="deliver"):
    """Output that a run has left in the spool. Repeated until the node says Delivered."""

    run: RunId
    user: str
    uid: int
    job_id: str
    start_count: int
    spool_stem: bytes
    streams: dict[str, tuple[str, bytes]]  # By key: the host, and the path there.
    suffix: bytes
    drops_partial: bool


class Forget(Order, tag="forget"):
    """These runs' ends are committed."""

    runs: list[RunId]


ForShepherd = Launch | SetWalltime | SignalRun | SetSuspension | TakeCheckpoint
ToNode = Welcome | Refuse | Ping | Start | Stop | Purge | Deliver | Forget | ForShepherd


class AttachRun(NodeMessage, tag="callrun"):
    """Asks a run to connect to the server with the ticket, where its owner is waiting."""

    ticket: bytes
    run: RunId
    session: bytes
    terminal: (
        tuple[int, int] | None
    )  # Rows and columns, if it is the job's terminal that is wanted.
    elapsed_s: float  # Of the run's walltime.


class StartTransferServer(NodeMessage, tag="callcourier"):
    """Asks a host to start a process as the user, which will connect with the ticket."""

    ticket: bytes
    user: str
    uid: int
    limit_s: int
    reads: bool = False


class Renewal(NodeMessage, tag="renewal"):
    certificate: bytes


class MomctlQuestion(NodeMessage, tag="question"):
    """From momctl, as in torsion.protocol.requests.Momctl. It is asked once."""

    ticket: bytes
    action: str
    level: int
    subject: str
    asker: str


class MomctlAnswer(NodeMessage, tag="finding"):
    """The answer to a Question."""

    ticket: bytes
    lines: list[str]
    failure: str = ""


# These pass the server's rules by. It repeats all but a Question for as long as it needs to.
Aside = AttachRun | StartTransferServer | Renewal | MomctlQuestion
