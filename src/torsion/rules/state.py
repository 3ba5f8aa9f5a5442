"""All that the server holds in memory, and the batch that its rules are filling."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from math import inf
from typing import Literal

from msgspec import Struct

from torsion.model.changes import Changes, HistoryEvent, HistoryKind
from torsion.model.checkpoint import CheckpointProgress, PendingDeletion
from torsion.model.damage import Damage
from torsion.model.delivery import Delivery
from torsion.model.job import Job
from torsion.model.node_fault import NodeFault
from torsion.model.ranges import Ranges
from torsion.model.resource_request import RequestGroup
from torsion.model.run import Image, Run, RunId, Usage
from torsion.model.scheduler_records import FairshareUsage, SchedulerConfig
from torsion.model.settings import ApiToken, Node, Queue, Server, Token
from torsion.model.sister_release import SisterRelease
from torsion.pbs.ids import format_id
from torsion.protocol.api_types import ServerHost
from torsion.protocol.node_messages import NodeLoad, NodeSettings, ToNode
from torsion.rules.events import Batch, Effect, Now, SendOrder
from torsion.rules.jobs.bulk_request import BulkRequests
from torsion.rules.jobs.dependency_index import DependencyIndex
from torsion.rules.jobs.job_counts import JobCounts
from torsion.rules.nodes.failure_records import Series, StartFailures
from torsion.rules.nodes.silence_records import Silences
from torsion.scheduler.backfill.forecast import Forecast
from torsion.scheduler.pending_queue import PendingJobs
from torsion.scheduler.placement.node_exclusions import NodeAccess
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.reservations.standing import Zone
from torsion.scheduler.running_job import RunningJob
from torsion.scheduler.scheduler import Scheduler

_MOST_INTERNED_SHAPES = 10_000
_MOST_INCIDENTS = 24


class LiveRun(Struct, eq=False, gc=False):
    """A run that holds slots. What is not in `record` is learnt again after a restart."""

    record: Run
    claim: RunningJob
    parts: dict[int, "RunPart"] = {}  # By rank: those that are not released.
    began_at: float | None = None  # Never before the script really began.
    phase_since: float = 0.0
    unprepared: int = 0
    running_sisters_usage: Usage | None = None
    checkpoint_tried_s: float = 0.0  # Of its walltime.
    spared_until: float = 0.0  # From preemption.
    judged: bool = False  # It has counted for or against its nodes.
    releases: list[SisterRelease] = []  # Those that are stored apart from the record.

    @property
    def began(self) -> bool:
        return self.began_at is not None

    def usage(self) -> Usage | None:
        run = self.record
        if run.outcome or (len(run.allotments) == 1 and not run.origin):
            return run.usage
        usage = (run.usage or Usage()).plus(run.sisters_usage).plus(self.running_sisters_usage)
        return usage.after(run.origin.usage) if run.origin else usage


class RunPart(Struct, eq=False, gc=False):
    """A run on one of its nodes."""

    live: LiveRun
    rank: int
    node: "LiveNode"
    serial: int = 0  # Of its Start on the node's present link; 0 if it was sent on an earlier one.
    answered: bool = False
    prepared: bool = False
    turn: int = 0  # As its node last confirmed.
    usage: Usage | None = None  # A sister's.


class Incident(Struct, frozen=True):
    at: float
    kind: Literal["down", "up", "unwell", "well", "warning", "user"]
    text: str
    user: str = ""  # Whom the host could not act for.


class LiveNode(Struct, eq=False):
    """A node or a login host."""

    record: Node
    parts: dict[RunId, RunPart] = {}
    link: int | None = None
    serial: int = 0
    ready: bool = False  # It has reported on this link.
    boot: str = ""
    pid: int = 0
    protocol: int = 0  # As agreed with it.
    view: str = ""
    settings: NodeSettings | None = None  # As last sent on this link.
    seen: bool = False  # It has been ready since this server started.
    lagging: bool = False  # It owes an answer.
    heard_at: float = 0.0
    asked_at: float = 0.0
    reported_wall: float = 0.0
    clock_offset: float = 0.0  # Its boot clock less our uptime, never overestimated.
    load: NodeLoad = NodeLoad()
    resting_until: float | None = None
    rest_s: float = 0.0
    trouble: str = ""
    # Since it last started a job: the last two others that it could not.
    failed_jobs: tuple[int, ...] = ()
    starts: int = 0
    shunned: dict[str, tuple[float, str]] = {}  # By user: until when, and why.
    # Each by user.
    start_failures: dict[str, StartFailures] = {}
    restrictions: dict[str, dict[Hashable, NodeAccess]] = {}
    # The start of its latest good run, or its last withdrawal. Older faults cannot withdraw it.
    faults_count_from: float = -inf
    withdrawal: tuple[float, str] | None = None  # For several users' failures: until when, and why.
    short_of_memory_until: float = 0.0  # It has refused a run, so better figures are not believed.
    strays: tuple[RunId, ...] = ()  # Its runs that a restored store knows nothing of.
    clock_skew_s: float = 0.0  # By how much its wall clock is ahead.
    incidents: tuple["Incident", ...] = ()  # The latest, since this server started.
    # For checknode: its state when last looked at, and how long it has been so, up and busy.
    last_state: str = ""
    in_state_s: float = 0.0
    known_s: float = 0.0
    up_s: float = 0.0
    active_s: float = 0.0
    counted_at: float = 0.0  # Up to when those times are counted.
    was_busy: bool = False

    def note(self, incident: Incident) -> None:
        """A repeat replaces its like, so that it crowds out nothing else."""
        repeats = incident.kind in ("warning", "user")
        others = [it for it in self.incidents if not (repeats and it.text == incident.text)]
        self.incidents = (*others, incident)[-_MOST_INCIDENTS:]

    @property
    def faults(self) -> dict[str, NodeFault]:
        return self.record.faults

    @property
    def answering(self) -> bool:
        return self.ready and not self.lagging

    @property
    def well(self) -> bool:
        withdrawn = self.load.trouble or self.withdrawal
        return self.answering and self.resting_until is None and not withdrawn

    @property
    def in_service(self) -> bool:
        return self.well and not self.record.offline


class JobStartFailures(Struct):
    """A job's failed starts since its last good one."""

    # By node: how many of its owner's jobs that had started by then.
    nodes: dict[str, int] = {}
    failures: int = 0
    deferrals: int = 0
    at_fault: bool = False  # Other jobs have started on a node between its failures there.
    until: float | None = None  # It is out of the line until then.
    cause: str = ""  # Why it is deferred. Empty if it only lets others try the node first.


class PlaceholderInputs(Struct):
    """What an array's stand-ins were last made from, and what has changed since."""

    common_basis: tuple[object, ...]
    restarting: Ranges
    changed_elements: set[int | None] = set()


class HostRefusal(Struct, frozen=True):
    at: float
    address: str
    cause: str


class RunCounts(Struct):
    """Of runs, since this server started."""

    started: int = 0
    waited_s: float = 0.0  # By all of those, since they could have started.
    succeeded: int = 0
    failed: int = 0
    lost: int = 0
    failed_starts: int = 0
    failed_checkpoints: int = 0


class Cluster:
    def __init__(
        self,
        server: Server,
        configuration: SchedulerConfig,
        ledgers: dict[str, FairshareUsage],
        zone: Zone,
        now: Now,
    ) -> None:
        self.now = now
        self.server = server
        self.queues: dict[str, Queue] = {}
        self.nodes: dict[str, LiveNode] = {}
        self.hosts: dict[str, LiveNode] = {}  # The nodes, and the login hosts.
        self.tokens: dict[str, Token] = {}
        self.api_tokens: dict[str, ApiToken] = {}
        self.counts = RunCounts()
        self.servers: list[ServerHost] = []  # Empty on SQLite.
        self.standby_addresses: tuple[str, ...] = ()
        self.refusals: dict[str, HostRefusal] = {}  # The latest for each name that was turned away.
        self.jobs: dict[int, Job] = {}
        # By job, then element: the runs that a job is still waiting to hear about.
        self.runs_of: dict[int, dict[int | None, LiveRun]] = {}
        self.stopping: dict[RunId, LiveRun] = {}
        self.checkpointable: dict[RunId, LiveRun] = {}  # The active ones.
        # Each by job, then element.
        self.suspended: dict[int, dict[int | None, LiveRun]] = {}
        self.progress: dict[int, dict[int | None, CheckpointProgress]] = {}
        self.stand_ins: dict[int, dict[int | None, tuple[object, Job]]] = {}
        self.last_line_ups: dict[int, PlaceholderInputs] = {}  # By array.
        self.litter: dict[str, dict[str, PendingDeletion]] = {}  # By node, then key.
        # By node, then key: each with when its node is next told to try.
        self.deliveries: dict[str, dict[str, tuple[Delivery, float]]] = {}
        self.dependants = DependencyIndex()
        self.dependency_work = 0  # Done for this batch. See `dependencies.settle`.
        self.bulk_requests = BulkRequests()
        self.set_aside: set[int] = set()  # The jobs that are, or have been until their release.
        self.damage: dict[str, Damage] = {}  # By key.
        self.setbacks: dict[int, JobStartFailures] = {}
        self.series: dict[Hashable, Series] = {}
        self.failing_series: dict[Series, None] = {}
        self.series_swept_at = now.uptime
        self.faulty_nodes: dict[str, LiveNode] = {}  # Those that have faults.
        # By user: the uid, and why the server's user database lets none of their jobs start.
        self.closed_accounts: dict[str, tuple[int, str]] = {}
        self.alarms: list[tuple[float, int]] = []  # A heap of the times that jobs wait for.
        self.scheduler = Scheduler(configuration, server, self.queues, zone, ledgers)
        self.capacity = self.scheduler.capacity
        self.routing = PendingJobs()  # The jobs in routing queues.
        self.unrouted: dict[RequestGroup, str] = {}  # Why, for each of those lines that is stuck.
        self.queued = JobCounts()  # The unfinished jobs.
        self.has_sendmail = True
        self.needs_scheduling = True
        self.preparing: dict[RunId, LiveRun] = {}
        self.started_at = self.nodes_checked_at = now.uptime
        self.silences = Silences()
        self.unconfirmed: dict[RunId, LiveRun] = {}
        # These spare the periodic tick from looking at every host. Each is by name.
        self.linked_hosts: OrderedDict[str, LiveNode] = OrderedDict()  # The last heard is last.
        self.resting_nodes: dict[str, LiveNode] = {}  # For everyone, or for some users.
        self.nodes_with_failed_starts: dict[str, LiveNode] = {}
        self.changed_nodes: dict[str, LiveNode] = {}  # Their state for checknode may have changed.
        self.unchecked_deliveries: deque[Delivery] = deque()  # The tick looks at a few at a time.
        self.changes = Changes()
        self.effects: list[Effect] = []
        self._shapes: dict[RequestGroup, RequestGroup] = {}
        self._longest_listed_s: int | None = None
        self.set_time(now)

    def set_time(self, now: Now) -> None:
        self.now = now
        self.scheduler.fairshare.doubted_s = now.wall - now.trusted if now.jumps else 0.0

    def take_batch(self) -> Batch:
        batch = Batch(self.changes, self.effects)
        self.changes, self.effects, self.dependency_work = Changes(), [], 0
        return batch

    def reconsider(self) -> None:
        """After any change of settings."""
        self.scheduler.settings.set_server_and_queues(self.server, self.queues)
        self.needs_scheduling = True
        self.unrouted.clear()
        self._longest_listed_s = None

    def terms(self, shape: RequestGroup) -> EffectivePolicy:
        return self.scheduler.effective_policy(shape, self.now.wall)

    def foresee(self) -> Forecast:
        return self.scheduler.forecast(self.now.wall)

    def is_set_back(self, job: Job) -> bool:
        setback = self.setbacks.get(job.number)
        return setback is not None and setback.until is not None

    def intern(self, shape: RequestGroup) -> RequestGroup:
        if len(self._shapes) > _MOST_INTERNED_SHAPES:
            self._shapes.clear()
        return self._shapes.setdefault(shape, shape)

    def save_job(self, job: Job) -> None:
        # For a job that has left memory, this is its end, which decides how long it is listed.
        if job.live or job.number in self.jobs:
            job.modified_at = self.now.wall
        self.changes.jobs[job.number] = job

    def save_run(self, run: Run) -> None:
        self.changes.runs[run.number, run.attempt] = run
        if run.turn:
            self.review_stand_in(run.number, run.element)

    def review_stand_in(self, number: int, element: int | None) -> None:
        """Its images or its suspension have changed. The caller refreshes the job."""
        if last := self.last_line_ups.get(number):
            last.changed_elements.add(element)

    def record(self, happening: HistoryKind, subject: Job | Run, detail: str = "") -> None:
        element, attempt = None, None
        if isinstance(subject, Run):
            element, attempt = subject.element, subject.attempt
        entry = HistoryEvent(self.now.wall, happening, subject.number, element, attempt, detail)
        self.changes.history.append(entry)

    def next_serial(self, node: LiveNode) -> int:
        node.serial += 1
        return node.serial

    def tell(self, node: LiveNode, order: ToNode) -> None:
        """An order for a node with no link is dropped. Its next report brings it about again."""
        if node.link is not None:
            self.effects.append(SendOrder(node.link, order))

    def run_id(self, run: Run) -> RunId:
        return RunId(run.incarnation or self.server.incarnation, run.number, run.attempt)

    def live_run(self, number: int, element: int | None) -> LiveRun | None:
        runs = self.runs_of.get(number)
        return runs.get(element) if runs else None

    def progress_of(self, number: int, element: int | None) -> CheckpointProgress | None:
        found = self.progress.get(number)
        return found.get(element) if found else None

    def image_of(self, number: int, element: int | None) -> Image | None:
        progress = self.progress_of(number, element)
        return progress.images[-1] if progress and progress.images else None

    def contender(self, job: Job, element: int | None) -> Job:
        """What stands in the scheduler's line for it."""
        found = self.stand_ins.get(job.number)
        return found[element][1] if found and element in found else job

    def forget_suspension(self, run: Run) -> None:
        if (found := self.suspended.get(run.number)) and found.pop(run.element, None) and not found:
            del self.suspended[run.number]

    def job_id(self, job: Job, element: int | None = None) -> str:
        return format_id(job.number, self.server.name, element, job.array is not None)

    def kill_delay(self, job: Job | None, run: Run | None = None) -> int:
        if run and run.kill_delay_s is not None:
            return run.kill_delay_s
        if job and job.shape.kill_delay_s is not None:
            return job.shape.kill_delay_s
        queue = self.queues.get(job.shape.queue) if job else None
        return self.server.kill_delay if not queue or queue.kill_delay is None else queue.kill_delay

    def listed_for_s(self, queue_name: str) -> int:
        queue = self.queues.get(queue_name)
        own = queue.keep_completed if queue else None
        return self.server.keep_completed if own is None else own

    def longest_listed_s(self) -> int:
        if self._longest_listed_s is None:
            self._longest_listed_s = max(map(self.listed_for_s, ("", *self.queues)))
        return self._longest_listed_s

    def remembered_for_s(self) -> int:
        return max(self.server.job_history_duration, self.longest_listed_s())
