"""The engine joins the rules to the store. It has no clock and no sockets, so tests can drive it.

Its caller repeats four steps:

1. Give it requests and events, whose changes and effects collect in the open batch.
2. Call `close_batch`, which runs the scheduler and returns the function that commits the batch.
3. Call that function. The next batch may fill in the meantime.
4. Call `finish_commit`, and perform the effects that it returns.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import count

from torsion.model.changes import Changes, Pruning, Snapshot
from torsion.model.damage import Damage
from torsion.model.delivery import Delivery
from torsion.model.job import Job, JobBody
from torsion.model.run import Run
from torsion.model.settings import Queue, Server
from torsion.model.sweep import Sweep
from torsion.protocol.node_messages import Delivered
from torsion.protocol.requests import Change
from torsion.rules import dispatch, load_state
from torsion.rules.events import (
    Batch,
    Caller,
    CursorMoved,
    DamageFound,
    DeliveryAnswered,
    DeliveryDue,
    Effect,
    Event,
    HostKeepsFailing,
    HostRefused,
    JoinRequested,
    NodeDisconnected,
    NodeMessageReceived,
    Notice,
    Now,
    ParentLoaded,
    PruningDue,
    RoutingDue,
    SendReply,
    Tick,
)
from torsion.scheduler.reservations.standing import Zone
from torsion.server.commit import rule_faults
from torsion.server.commit.latest_records import LatestRecords
from torsion.server.commit.request_intake import RequestIntake
from torsion.server.queries.array_cache import ArrayCache
from torsion.server.queries.row_cache import RowCache
from torsion.store.erasing import erase_purged
from torsion.store.interface import Store, StoreDamaged
from torsion.store.totals import label_totals

_DEFAULT_QUEUE = "batch"
# A stored reply is kept for far longer than any client retries its request.
_KEEP_ANSWERS_S = 24 * 3600
_ROUTINGS_PER_BATCH = 100
_GROUPS_PER_EXTRA_ROUTING = 50
_BULK_STEPS_PER_BATCH = 1000


def create_cluster(
    store: Store, name: str, incarnation: str, authority: bytes | None = None, now: float = 0.0
) -> None:
    """Writes a new cluster into an empty store. A certificate authority makes it a shared one."""
    server = Server(name, incarnation, shared=bool(authority), default_queue=_DEFAULT_QUEUE)
    queue = Queue(_DEFAULT_QUEUE, modified_at=now, enabled=True, started=True)
    commit = store.prepare(Changes(server=server, queues={queue.name: queue}, authority=authority))
    commit()


def for_steps(max_steps: int) -> Callable[[], bool]:
    """Returns a `has_time` function for `close_batch` that counts steps and needs no clock."""
    steps_taken = count()
    return lambda: next(steps_taken) < max_steps


class Engine:
    """Holds the cluster's state in memory, applies events to it, and prepares the commits.

    After a failed commit or any exception, that state may differ from the store's, so the engine
    must be replaced.
    """

    def __init__(
        self,
        store: Store,
        snapshot: Snapshot,
        now: Now,
        zone: Zone = lambda at: 0,
        past_faults: rule_faults.RuleFaults | None = None,
    ) -> None:
        self.store = store
        self._faults = past_faults or rule_faults.RuleFaults()
        self.cluster = load_state.recover(snapshot, now, zone, self._faults.unhandled_job_faults())
        self._latest = LatestRecords(store, self.cluster)
        self._intake = RequestIntake(store, self.cluster, self._latest)
        # These three read committed records, through caches.
        self.spec = self._latest.stored_spec
        self.content = self._latest.stored_content
        self.array_cache = ArrayCache(store)
        self.row_cache = RowCache(store)
        self._committing: Batch | None = None
        # What the rules are working on, so that an exception can be traced to its source.
        self._current: Event | rule_faults.SchedulerSource | None = None
        # The first job numbers that the closed batch and the open batch give out.
        self._closed_batch_first_number = snapshot.server.next_job_number
        self._open_batch_first_number = snapshot.server.next_job_number
        self.committed_next_number = snapshot.server.next_job_number
        self._load_parents()
        self._report_damage()

    @property
    def has_work_left(self) -> bool:
        """Whether another batch is needed even if no event comes."""
        return dispatch.has_work_left(self.cluster)

    # Filling the open batch

    def take_request(
        self, client: int, caller: Caller, request_id: bytes, request: Change, now: Now
    ) -> None:
        """Passes a client's request to the rules. The reply is an effect of a batch."""
        self._intake.checks_each_request = self._faults.suspects_requests(now.uptime)
        self._intake.take(client, caller, request_id, request, now)

    def apply(self, event: Event, now: Now) -> None:
        """Passes any other event to the rules."""
        if isinstance(event, NodeMessageReceived) and self._faults.is_host_refused(
            event.node, now.uptime
        ):
            self.take_notice(HostKeepsFailing(event.connection_id, event.node))
            return
        self._current = event
        dispatch.apply(self.cluster, event, now)
        if isinstance(event, Tick):
            for delivery in dispatch.take_due_deliveries(self.cluster):
                self.apply(DeliveryDue(delivery, self._records_for(delivery)), now)
            self._report_damage()
        self._current = None

    def take_notice(self, notice: Notice) -> None:
        dispatch.take_notice(self.cluster, notice)

    def take_delivered(self, node: str, answer: Delivered, now: Now) -> None:
        """Applies a node's report on delivering output, if that delivery is the node's own."""
        delivery = self.cluster.deliveries.find(node, answer.run.number, answer.run.attempt)
        if delivery and (job_and_run := self._latest.job_and_run(delivery)):
            self.apply(DeliveryAnswered(delivery, answer, *job_and_run), now)

    def save_cursor(self, name: str, cursor: bytes) -> None:
        self.take_notice(CursorMoved(name, cursor))

    def prune(self, now: Now, accounted_through: int) -> None:
        """Makes the open batch delete some old records.

        The history after the sequence number `accounted_through` is kept.
        """
        if self._faults.stops_pruning:
            return
        cluster = self.cluster
        # After a crash, a dependant that has not yet been told of a job's end needs its record.
        may_forget_jobs = not (cluster.dependencies.has_news or cluster.bulk_requests)
        pruning = Pruning(
            unlist_before=now.ago(cluster.longest_listed_s()),
            forget_answers_before=now.ago(_KEEP_ANSWERS_S),
            forget_jobs_before=now.ago(cluster.remembered_for_s()) if may_forget_jobs else 0.0,
            accounted_through=accounted_through,
        )
        self.take_notice(PruningDue(pruning))

    # Committing

    def close_batch(
        self, now: Now, has_time: Callable[[], bool] | None = None
    ) -> Callable[[], None] | None:
        """Closes the open batch. Returns the function that commits it, or None if none is needed.

        First it works on bulk requests while `has_time` returns true, routes jobs and schedules.
        """
        assert self._committing is None
        suspects_requests = self._faults.suspects_requests(now.uptime)
        self._intake.checks_each_request = suspects_requests
        self._intake.continue_bulk_requests(now, has_time or for_steps(_BULK_STEPS_PER_BATCH))
        self._route_jobs(now)
        erase_purged(self.store, self.cluster.changes)

        self._current = rule_faults.SchedulerSource()
        # A job that makes the scheduler fail can be set aside only if it is committed first.
        schedules = not (suspects_requests and self.cluster.changes.specs)
        batch = dispatch.close_batch(self.cluster, now, schedules=schedules)
        self._current = None
        label_totals(self.store, batch.changes)

        self._committing = batch
        self._latest.committing = batch.changes
        self.array_cache.begin_commit(batch.changes.jobs)
        self._closed_batch_first_number = self._open_batch_first_number
        self._open_batch_first_number = self.cluster.server.next_job_number
        if not batch.changes:
            return None
        return self.store.prepare(self.store.array_blocks.split(batch.changes))

    def finish_commit(self) -> list[Effect]:
        """Notes that the closed batch is in the store, and returns the effects to perform."""
        batch = self._committing
        assert batch is not None
        self._committing = None
        self._latest.end_commit()
        self.array_cache.end_commit()
        self.store.array_blocks.end_commit()
        self.committed_next_number = self._open_batch_first_number
        specs = batch.changes.specs
        if specs and min(specs) < self._closed_batch_first_number:
            # The batch has changed the spec of an existing job.
            self.spec.cache_clear()
            self.row_cache.clear()
        return batch.effects

    # Reading

    def body(self, number: int) -> JobBody:
        """Returns a job's spec, script and variables. Raises StoreDamaged if any is unreadable."""
        spec = self.spec(number)
        if spec.damage:
            raise StoreDamaged(spec.damage)
        try:
            script = self.content(spec.script_digest)
            variables = self.content(spec.variables_digest)
        except StoreDamaged as error:
            self.take_notice(DamageFound([Damage("script", str(number), str(error))]))
            raise StoreDamaged(f"its stored script or variables cannot be read ({error})") from None
        return JobBody(spec, script, variables)

    def row(self, number: int, sweep: Sweep, index: int) -> tuple[bytes, ...]:
        """Returns the values of a sweep's element. Raises StoreDamaged if they are unreadable."""
        try:
            return self.row_cache.row(sweep, index)
        except StoreDamaged as error:
            self.take_notice(DamageFound([Damage("script", str(number), f"row {index}: {error}")]))
            raise StoreDamaged(f"its stored row {index} cannot be read ({error})") from None

    # What the pipeline asks after an exception or a failed commit

    def fault_source(self) -> rule_faults.FaultSource:
        """Returns what the rules were working on when they raised."""
        if request := self._intake.current_request():
            return request
        match self._current:
            case (
                NodeMessageReceived(node=name)
                | NodeDisconnected(node=name)
                | HostRefused(name=name)
            ):
                return rule_faults.HostSource(name)
            case JoinRequested(address=address):
                return rule_faults.HostSource(address)
            case DeliveryAnswered(delivery=delivery):
                return rule_faults.HostSource(delivery.node)
            case rule_faults.SchedulerSource() | RoutingDue():
                return rule_faults.SchedulerSource()
        return None

    def unperformed_effects(self) -> list[Effect]:
        """Returns the effects of the closed and the open batch, which will never be committed."""
        closed = self._committing.effects if self._committing else []
        return closed + self.cluster.effects

    def clients_of_closed_batch(self) -> list[int]:
        """Returns the clients whose requests may have been in the batch that failed to commit."""
        effects = self._committing.effects if self._committing else self.cluster.effects
        return self.waiting_clients(effects)

    def waiting_clients(self, effects: list[Effect]) -> list[int]:
        """Returns the clients that wait for a reply among `effects`, or for a bulk request."""
        clients = [effect.client for effect in effects if isinstance(effect, SendReply)]
        for bulk in self.cluster.bulk_requests:
            clients += bulk.clients
        return clients

    def _load_parents(self) -> None:
        """Gives the rules the records of the jobs that other jobs depend on."""
        cluster = self.cluster
        for number in cluster.dependencies.parents():
            parent = cluster.changes.jobs.get(number) or cluster.jobs.get(number)
            if parent is None:
                parent = self.store.job(number)
            runs = {}
            for element in cluster.dependencies.awaited_elements(number):
                if element is not None and (run := self._latest.last_run(number, element)):
                    runs[element] = run
            self.take_notice(ParentLoaded(number, parent, runs))

    def _report_damage(self) -> None:
        if damage := self.store.take_damage():
            self.take_notice(DamageFound(damage))

    def _records_for(self, delivery: Delivery) -> tuple[Job, Run, JobBody] | None:
        """Returns what a delivery needs. If that is unreadable, the output stays in the spool."""
        with suppress(StoreDamaged):
            if job_and_run := self._latest.job_and_run(delivery):
                return (*job_and_run, self.body(delivery.number))
        return None

    def _route_jobs(self, now: Now) -> None:
        """Routes a limited number of the jobs that wait in routing queues."""
        routing = self.cluster.routing
        # Finding the candidates takes longer with more request groups, so a batch then routes more.
        remaining = _ROUTINGS_PER_BATCH + routing.group_count // _GROUPS_PER_EXTRA_ROUTING
        while remaining > 0 and (candidates := routing.candidates()):
            numbers = [job.number for job in candidates]
            for number in numbers[:remaining]:
                # A job may have ended because a job that it depends on found no route.
                if number in self.cluster.jobs:
                    self.apply(RoutingDue(number, self._latest.spec(number)), now)
            remaining -= len(numbers)
