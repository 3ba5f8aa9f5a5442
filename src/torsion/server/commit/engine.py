"""The rules joined to the store: commit, then act. It has no clock and no sockets."""

from collections.abc import Callable
from contextlib import suppress
from itertools import count

from torsion.model.changes import Changes, Pruning, Snapshot
from torsion.model.damage import Damage
from torsion.model.delivery import Delivery
from torsion.model.job import Job, JobBody
from torsion.model.run import Run
from torsion.model.settings import Queue, Server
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
from torsion.store.erasing import erase_purged
from torsion.store.interface import Store, StoreDamaged

_DEFAULT_QUEUE = "batch"
# Far longer than any client goes on retrying.
_KEEP_ANSWERS_S = 24 * 3600
_ROUTINGS_PER_BATCH, _LINES_PER_ROUTING = 100, 50
_STEPS_PER_BATCH = 1000


def found_cluster(
    store: Store, name: str, incarnation: str, authority: bytes | None = None, now: float = 0.0
) -> None:
    """A cluster that has a certificate authority is shared."""
    server = Server(name, incarnation, shared=bool(authority), default_queue=_DEFAULT_QUEUE)
    queue = Queue(_DEFAULT_QUEUE, modified_at=now, enabled=True, started=True)
    store.prepare(Changes(server=server, queues={queue.name: queue}, authority=authority))()


def for_steps(most: int) -> Callable[[], bool]:
    """A budget for large requests that needs no clock."""
    taken = count()
    return lambda: next(taken) < most


class Engine:
    """After a failed commit or any exception, its memory is of no use, and it must be replaced."""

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
        self.cluster = load_state.recover(snapshot, now, zone, self._faults.to_act_on())
        self._latest = LatestRecords(store, self.cluster)
        self._intake = RequestIntake(store, self.cluster, self._latest)
        self.spec, self.content = self._latest.stored_spec, self._latest.stored_content
        self.remembered = self._latest.remembered
        self.array_cache = ArrayCache(store)
        self._committing: Batch | None = None
        self._in_hand: Event | rule_faults.SchedulerSource | None = None
        # Jobs below these were there before the batch that is committing, and the one that fills.
        self._first_new_number = self._next_new_number = snapshot.server.next_job_number
        self.committed_next_number = snapshot.server.next_job_number
        self._judge_dependencies()
        self._note_damage()

    @property
    def has_work_left(self) -> bool:
        return dispatch.has_work_left(self.cluster)

    def apply(self, event: Event, now: Now) -> None:
        if isinstance(event, NodeMessageReceived) and self._faults.is_refused(
            event.node, now.uptime
        ):
            self.take_notice(HostKeepsFailing(event.link, event.node))
            return
        self._in_hand = event
        dispatch.apply(self.cluster, event, now)
        if isinstance(event, Tick):
            for delivery in dispatch.take_due_deliveries(self.cluster):
                self.apply(DeliveryDue(delivery, self._records_of(delivery)), now)
            self._note_damage()
        self._in_hand = None

    def take_notice(self, notice: Notice) -> None:
        dispatch.take_notice(self.cluster, notice)

    def take_delivered(self, node: str, answer: Delivered, now: Now) -> None:
        """A node is believed only about the deliveries that are its own."""
        delivery = self.cluster.deliveries.find(node, answer.run.number, answer.run.attempt)
        if delivery and (found := self._latest.job_and_run(delivery)):
            self.apply(DeliveryAnswered(delivery, answer, *found), now)

    def ask(
        self, client: int, caller: Caller, request_id: bytes, request: Change, now: Now
    ) -> None:
        self._intake.checks_each = self._faults.suspects_requests(now.uptime)
        self._intake.ask(client, caller, request_id, request, now)

    def save_cursor(self, name: str, cursor: bytes) -> None:
        self.take_notice(CursorMoved(name, cursor))

    def tidy(self, now: Now, accounted_through: int) -> None:
        if self._faults.stops_pruning:
            return
        cluster = self.cluster
        # After a crash, dependants that had yet to hear of a job's end need its record.
        may_forget = not (cluster.dependencies.has_news or cluster.bulk_requests)
        pruning = Pruning(
            unlist_before=now.ago(cluster.longest_listed_s()),
            forget_answers_before=now.ago(_KEEP_ANSWERS_S),
            forget_jobs_before=now.ago(cluster.remembered_for_s()) if may_forget else 0.0,
            accounted_through=accounted_through,
        )
        self.take_notice(PruningDue(pruning))

    def close_batch(
        self, now: Now, has_time: Callable[[], bool] | None = None
    ) -> Callable[[], None] | None:
        """Returns the call that commits the batch, or None if it changes nothing.

        First it gets on with large requests, for as long as it `has_time`.
        """
        assert self._committing is None
        self._intake.checks_each = is_wary = self._faults.suspects_requests(now.uptime)
        self._intake.work(now, has_time or for_steps(_STEPS_PER_BATCH))
        self._route(now)
        erase_purged(self.store, self.cluster.changes)
        self._in_hand = rule_faults.SchedulerSource()
        # A job that makes scheduling fail can be set aside only if it is committed first.
        schedules = not (is_wary and self.cluster.changes.specs)
        self._committing = batch = dispatch.close_batch(self.cluster, now, schedules=schedules)
        self._in_hand = None
        self._latest.committing = batch.changes
        self.array_cache.begin_commit(batch.changes.jobs)
        self._first_new_number = self._next_new_number
        self._next_new_number = self.cluster.server.next_job_number
        if not batch.changes:
            return None
        return self.store.prepare(self.store.array_blocks.split(batch.changes))

    def committed(self) -> list[Effect]:
        assert self._committing is not None
        batch, self._committing = self._committing, None
        self._latest.end_commit()
        self.array_cache.end_commit()
        self.store.array_blocks.end_commit()
        self.committed_next_number = self._next_new_number
        if batch.changes.specs and min(batch.changes.specs) < self._first_new_number:
            self.spec.cache_clear()
        return batch.effects

    def body(self, number: int) -> JobBody:
        """Raises StoreDamaged if any part of it cannot be read."""
        spec = self.spec(number)
        if spec.damage:
            raise StoreDamaged(spec.damage)
        try:
            return JobBody(
                spec, self.content(spec.script_digest), self.content(spec.variables_digest)
            )
        except StoreDamaged as error:
            self.take_notice(DamageFound([Damage("script", str(number), str(error))]))
            raise StoreDamaged(f"its stored script or variables cannot be read ({error})") from None

    def activity(self) -> rule_faults.Activity:
        """After an exception: what the rules were working on."""
        if request := self._intake.request_in_hand():
            return request
        match self._in_hand:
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
        """After an exception: those of the batches that will now never be committed."""
        closed = self._committing.effects if self._committing else []
        return closed + self.cluster.effects

    def clients_of_closed_batch(self) -> list[int]:
        """After a failed commit: those whose requests may have been in it."""
        closed = self._committing.effects if self._committing else self.cluster.effects
        clients = [effect.client for effect in closed if isinstance(effect, SendReply)]
        return clients + [client for bulk in self.cluster.bulk_requests for client in bulk.clients]

    def _judge_dependencies(self) -> None:
        dependants = self.cluster.dependencies
        for number in dependants.parents():
            parent = self.cluster.changes.jobs.get(number) or self.cluster.jobs.get(number)
            parent, runs = parent or self.store.job(number), {}
            for element in dependants.awaited_elements(number):
                if element is not None and (run := self._latest.last_run(number, element)):
                    runs[element] = run
            self.take_notice(ParentLoaded(number, parent, runs))

    def _note_damage(self) -> None:
        if found := self.store.take_damage():
            self.take_notice(DamageFound(found))

    def _records_of(self, delivery: Delivery) -> tuple[Job, Run, JobBody] | None:
        """Without them, the output stays in its node's spool."""
        with suppress(StoreDamaged):
            if found := self._latest.job_and_run(delivery):
                return (*found, self.body(delivery.number))
        return None

    def _route(self, now: Now) -> None:
        # Finding the candidates costs by the lines, so with many lines a batch does more.
        left = _ROUTINGS_PER_BATCH + self.cluster.routing.group_count // _LINES_PER_ROUTING
        while left > 0 and (candidates := self.cluster.routing.candidates()):
            numbers = [job.number for job in candidates]
            for number in numbers[:left]:
                # One may have ended because another that it depends on found no route.
                if number in self.cluster.jobs:
                    self.apply(RoutingDue(number, self._latest.spec(number)), now)
            left -= len(numbers)
