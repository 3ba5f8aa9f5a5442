"""All that the server holds in memory, and the batch that its rules are filling."""

from msgspec import Struct

from torsion.model.changes import Changes, HistoryEvent, HistoryKind
from torsion.model.checkpoint import CheckpointProgress
from torsion.model.damage import Damage
from torsion.model.job import Job
from torsion.model.resource_request import RequestGroup
from torsion.model.run import Image, Run, RunId
from torsion.model.scheduler_records import FairshareUsage, SchedulerConfig
from torsion.model.settings import ApiToken, Queue, Server, Token
from torsion.pbs.ids import format_id
from torsion.protocol.api_types import ServerHost
from torsion.protocol.node_messages import ToNode
from torsion.rules.events import Batch, Effect, Now, SendOrder
from torsion.rules.jobs.bulk_request import BulkRequests
from torsion.rules.tables.checkpoints import CheckpointTable, PendingDeletionTable
from torsion.rules.tables.deliveries import DeliveryTable
from torsion.rules.tables.dependencies import DependencyTable
from torsion.rules.tables.failures import SeriesTable
from torsion.rules.tables.hosts import HostTable, LiveNode
from torsion.rules.tables.jobs import JobTable
from torsion.rules.tables.placeholders import PlaceholderTable
from torsion.rules.tables.routing import RoutingTable
from torsion.rules.tables.runs import LiveRun, RunTable
from torsion.rules.tables.silences import Silences
from torsion.scheduler.backfill.forecast import Forecast
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.reservations.standing import Zone
from torsion.scheduler.scheduler import Scheduler


class RunCounts(Struct):
    """Statistics of the runs since this server started."""

    started: int = 0
    waited_s: float = 0.0  # The total time from when each started run became eligible to its start.
    succeeded: int = 0
    failed: int = 0
    deleted: int = 0
    lost: int = 0
    failed_starts: int = 0
    failed_checkpoints: int = 0


class Cluster:
    """The server's state: its settings, its tables, its scheduler and the batch that is filling.

    Only rules change it. The server reads it freely, and changes it through `rules.dispatch`.
    """

    def __init__(
        self,
        server: Server,
        configuration: SchedulerConfig,
        ledgers: dict[str, FairshareUsage],
        zone: Zone,
        now: Now,
    ) -> None:
        self.now = now
        self.started_at = now.uptime
        self.last_slow_tick_at = now.uptime

        # What admins have set up. Each dict is by name.
        self.server = server
        self.queues: dict[str, Queue] = {}
        self.tokens: dict[str, Token] = {}
        self.api_tokens: dict[str, ApiToken] = {}

        # Hosts.
        self.hosts = HostTable()
        self.nodes = self.hosts.nodes
        self.silences = Silences()
        self.series = SeriesTable(swept_at=now.uptime)

        # Jobs and their runs.
        self.jobs = JobTable()
        self.runs = RunTable(self.hosts)
        self.dependencies = DependencyTable()
        self.routing = RoutingTable()
        self.checkpoints = CheckpointTable()
        self.pending_deletions = PendingDeletionTable()
        self.placeholders = PlaceholderTable()
        self.deliveries = DeliveryTable()
        self.bulk_requests = BulkRequests()
        self.counts = RunCounts()

        # What the server has found out about its surroundings.
        self.servers: list[ServerHost] = []  # The leader and its standbys. It is empty on SQLite.
        self.has_sendmail = True
        self.damage: dict[str, Damage] = {}  # By key.
        # By user: the uid, and why the server's user database lets none of their jobs start.
        self.closed_accounts: dict[str, tuple[int, str]] = {}

        self.scheduler = Scheduler(configuration, server, self.queues, zone, ledgers)
        self.resources = self.scheduler.resources
        self.needs_scheduling = True

        # The batch that is filling.
        self.changes = Changes()
        self.effects: list[Effect] = []

        self._longest_listed_s: int | None = None
        self.set_time(now)

    def set_time(self, now: Now) -> None:
        self.now = now
        self.scheduler.fairshare.doubted_s = now.wall - now.trusted if now.jumps else 0.0

    def note_settings_changed(self) -> None:
        """Drops all that was worked out from the settings. Call it after any change to them."""
        self.scheduler.settings.set_server_and_queues(self.server, self.queues)
        self.needs_scheduling = True
        self.routing.unblock_all()
        self._longest_listed_s = None

    # Filling the batch.

    def save_job(self, job: Job) -> None:
        # For a job that has left memory, `modified_at` is its end, which decides for how long the
        # job is listed.
        if job.live or job.number in self.jobs:
            job.modified_at = self.now.wall
        self.changes.jobs[job.number] = job

    def save_run(self, run: Run) -> None:
        self.changes.runs[run.number, run.attempt] = run
        if run.number in self.placeholders.array_inputs and run.was_ever_suspended:
            self.placeholders.note_changed(run.number, run.element)

    def record(self, kind: HistoryKind, subject: Job | Run, detail: str = "") -> None:
        """Adds an event to the history of a job, or of one of its runs."""
        now = self.now.wall
        if isinstance(subject, Run):
            event = HistoryEvent(
                now, kind, subject.number, subject.element, subject.attempt, detail
            )
        else:
            event = HistoryEvent(now, kind, subject.number, None, None, detail)
        self.changes.history.append(event)

    def next_serial(self, node: LiveNode) -> int:
        """Returns the serial number for the next order to a node."""
        node.serial += 1
        return node.serial

    def send_order(self, node: LiveNode, order: ToNode) -> None:
        """Sends an order to a node once the batch is committed.

        An order for a disconnected node is dropped. The node's next report causes it again.
        """
        if node.connection_id is not None:
            self.effects.append(SendOrder(node.connection_id, order))

    def take_batch(self) -> Batch:
        """Returns the batch that has been filling, and starts an empty one."""
        batch = Batch(self.changes, self.effects)
        self.changes = Changes()
        self.effects = []
        self.dependencies.work_in_batch = 0
        return batch

    # Looking things up.

    def job_id(self, job: Job, element: int | None = None) -> str:
        return format_id(job.number, self.server.name, element, job.array is not None)

    def run_id(self, run: Run) -> RunId:
        return RunId(run.incarnation or self.server.incarnation, run.number, run.attempt)

    def live_run(self, number: int, element: int | None) -> LiveRun | None:
        """Returns the run whose end a job or element is waiting to hear of."""
        runs = self.runs.get(number)
        return runs.get(element) if runs else None

    def progress_of(self, number: int, element: int | None) -> CheckpointProgress | None:
        by_element = self.checkpoints.get(number)
        return by_element.get(element) if by_element else None

    def image_of(self, number: int, element: int | None) -> Image | None:
        """Returns the image from which a job or element would restart."""
        progress = self.progress_of(number, element)
        return progress.images[-1] if progress and progress.images else None

    def pending_entry(self, job: Job, element: int | None) -> Job:
        """Returns what waits in the pending queue for an element: a placeholder, or the job."""
        placeholder = self.placeholders.of(job.number).get(element)
        return placeholder.job if placeholder else job

    def effective_policy(self, request_group: RequestGroup) -> EffectivePolicy:
        """Returns the effective policy for the jobs of a request group."""
        return self.scheduler.effective_policy(request_group, self.now.wall)

    def forecast(self) -> Forecast:
        """Returns the forecast of when waiting jobs will start."""
        return self.scheduler.forecast(self.now.wall)

    @property
    def standby_addresses(self) -> tuple[str, ...]:
        standbys = [server for server in self.servers if not server.leads]
        return tuple(address for standby in standbys for address in standby.addresses)

    # Settings that several levels may give.

    def kill_delay(self, job: Job | None, run: Run | None = None) -> int:
        """Returns the seconds from SIGTERM to SIGKILL: qdel's, the job's, queue's or server's."""
        deletion = run.deletion if run else None
        if deletion and deletion.kill_delay_s is not None:
            return deletion.kill_delay_s
        if job is None:
            return self.server.kill_delay
        if job.request_group.kill_delay_s is not None:
            return job.request_group.kill_delay_s
        queue = self.queues.get(job.request_group.queue)
        if queue and queue.kill_delay is not None:
            return queue.kill_delay
        return self.server.kill_delay

    def listed_for_s(self, queue_name: str) -> int:
        """Returns for how long qstat lists a queue's finished jobs."""
        queue = self.queues.get(queue_name)
        if queue and queue.keep_completed is not None:
            return queue.keep_completed
        return self.server.keep_completed

    def longest_listed_s(self) -> int:
        """Returns the largest `listed_for_s` of all the queues and the server."""
        if self._longest_listed_s is None:
            by_queue = [self.listed_for_s(name) for name in self.queues]
            self._longest_listed_s = max([self.server.keep_completed, *by_queue])
        return self._longest_listed_s

    def remembered_for_s(self) -> int:
        """Returns for how long the store keeps a finished job."""
        return max(self.server.job_history_duration, self.longest_listed_s())
