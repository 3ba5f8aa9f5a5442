"""The rules joined to the store: commit, then act. It has no clock and no sockets."""

from collections.abc import Callable, Iterator
from functools import lru_cache

from msgspec import msgpack

from torsion.cluster import calls, deliveries, routing, rules
from torsion.cluster.events import (
    Answer,
    Asked,
    Batch,
    Caller,
    DeliveryAnswered,
    DeliveryDue,
    Effect,
    Event,
    Now,
    Recalled,
    Routable,
    Tick,
)
from torsion.model.clock import doubted_s
from torsion.model.delivery import Delivery
from torsion.model.job import Body, Job, Spec
from torsion.model.records import Changes, Snapshot, Tidying
from torsion.model.run import Run
from torsion.model.settings import Queue, Server
from torsion.scheduler.standing import Zone
from torsion.server.array_cache import ArrayCache
from torsion.store.interface import Store
from torsion.wire.link import Delivered
from torsion.wire.replies import Reply
from torsion.wire.requests import Alter, Change, Move, Submit, SubmitMany

_DEFAULT_QUEUE = "batch"
# Far longer than any client goes on retrying.
_KEEP_ANSWERS_S = 24 * 3600
_ROUTINGS_PER_BATCH = 100


def found_cluster(
    store: Store, name: str, incarnation: str, authority: bytes | None = None, now: float = 0.0
) -> None:
    """A cluster that has a certificate authority is shared."""
    server = Server(name, incarnation, shared=bool(authority), default_queue=_DEFAULT_QUEUE)
    queue = Queue(_DEFAULT_QUEUE, modified_at=now, enabled=True, started=True)
    store.prepare(Changes(server=server, queues={queue.name: queue}, authority=authority))()


class Engine:
    """After a failed commit its memory is ahead of the store, and it must be replaced."""

    def __init__(
        self, store: Store, snapshot: Snapshot, now: Now, zone: Zone = lambda at: 0
    ) -> None:
        self.store = store
        self.cluster = rules.recover(snapshot, now, zone)
        self.spec = lru_cache(maxsize=256)(store.spec)
        self.content = lru_cache(maxsize=16)(store.content)
        self.array_cache = ArrayCache(store)
        self._committing: Batch | None = None
        # Jobs below these were there before the batch that is committing, and the one that fills.
        self._first_new_number = self._next_new_number = snapshot.server.next_job_number
        self.committed_next_number = snapshot.server.next_job_number

    def apply(self, event: Event, now: Now) -> None:
        rules.apply(self.cluster, event, now)
        if isinstance(event, Tick):
            for delivery in list(deliveries.due(self.cluster)):
                found = self._job_and_run(delivery, now)
                body = found and self.body(delivery.number)
                self.apply(DeliveryDue(delivery, (*found, body) if found and body else None), now)

    def take_delivered(self, node: str, answer: Delivered, now: Now) -> None:
        """A node is believed only about the deliveries that are its own."""
        delivery = calls.delivery_of(self.cluster, node, answer.run.number, answer.run.attempt)
        if delivery and (found := self._job_and_run(delivery, now)):
            self.apply(DeliveryAnswered(delivery, answer, *found), now)

    def ask(
        self, client: int, caller: Caller, request_id: bytes, request: Change, now: Now
    ) -> None:
        if (earlier := self._earlier_answer(caller.user, request_id)) is not None:
            # Queued like any other, because the first answer may not be committed yet.
            self.cluster.effects.append(Answer(client, msgpack.decode(earlier, type=Reply)))
            return
        shortage = self.store.shortage() if isinstance(request, Submit | SubmitMany) else ""
        recalled = self._recall(request, now)
        self.apply(Asked(client, caller, request_id, request, recalled, shortage), now)

    def save_cursor(self, name: str, cursor: bytes) -> None:
        self.cluster.changes.cursors[name] = cursor

    def tidy(self, now: Now, accounted_through: int) -> None:
        self.cluster.changes.tidying = Tidying(
            unlist_before=now.ago(self.cluster.longest_listed_s()),
            forget_answers_before=now.ago(_KEEP_ANSWERS_S),
            forget_jobs_before=now.ago(self.cluster.remembered_for_s()),
            accounted_through=accounted_through,
        )

    def remembered(self, number: int, wall: float) -> Job | None:
        """As committed. A job past its time is gone at once, whenever its rows are deleted."""
        job = self.store.job(number)
        kept_s: float = self.cluster.remembered_for_s()
        kept_s += doubted_s(self.cluster.now.jumps, kept_s)
        gone = job and not job.live and job.modified_at < wall - kept_s
        return None if gone else job

    def close_batch(self, now: Now) -> Callable[[], None] | None:
        """Returns the call that commits the batch, or None if it changes nothing."""
        assert self._committing is None
        self._route(now)
        self._committing = batch = rules.close_batch(self.cluster, now)
        self.array_cache.begin_commit(batch.changes.jobs)
        self._first_new_number = self._next_new_number
        self._next_new_number = self.cluster.server.next_job_number
        return self.store.prepare(batch.changes) if batch.changes else None

    def committed(self) -> list[Effect]:
        assert self._committing is not None
        batch, self._committing = self._committing, None
        self.array_cache.end_commit()
        self.committed_next_number = self._next_new_number
        if batch.changes.specs and min(batch.changes.specs) < self._first_new_number:
            self.spec.cache_clear()
        return batch.effects

    def body(self, number: int) -> Body:
        spec = self.spec(number)
        return Body(spec, self.content(spec.script_digest), self.content(spec.variables_digest))

    def _uncommitted(self) -> Iterator[Changes]:
        """Newest first."""
        yield self.cluster.changes
        if self._committing:
            yield self._committing.changes

    def _earlier_answer(self, user: str, request_id: bytes) -> bytes | None:
        for changes in self._uncommitted():
            if found := changes.answers.get((user, request_id)):
                return found[1]
        return self.store.answer(user, request_id)

    def _recall(self, request: Change, now: Now) -> Recalled:
        recalled = Recalled()
        for number, element, _ in rules.jobs_named(self.cluster, request):
            if number not in self.cluster.jobs and (job := self._finished_job(number, now)):
                recalled.jobs[number] = job
            if element is not None and (run := self._last_run(number, element)):
                recalled.runs[number, element] = run
            if isinstance(request, Alter | Move) and number in self.cluster.jobs:
                recalled.specs[number] = spec = self._latest_spec(number)
                if isinstance(request, Alter) and request.variables:
                    recalled.variables[number] = self._latest_content(spec.variables_digest)
        return recalled

    def _route(self, now: Now) -> None:
        left = _ROUTINGS_PER_BATCH
        while left > 0 and (numbers := routing.candidates(self.cluster)):
            for number in numbers:
                # One may have ended because another that it depends on found no route.
                if number in self.cluster.jobs:
                    self.apply(Routable(number, self._latest_spec(number)), now)
            left -= len(numbers)

    def _latest_spec(self, number: int) -> Spec:
        for changes in self._uncommitted():
            if number in changes.specs:
                return changes.specs[number]
        return self.spec(number)

    def _latest_content(self, digest: bytes) -> bytes:
        for changes in self._uncommitted():
            if digest in changes.contents:
                return changes.contents[digest]
        return self.content(digest)

    def _finished_job(self, number: int, now: Now) -> Job | None:
        for changes in self._uncommitted():
            if number in changes.jobs:
                return changes.jobs[number]
        return self.remembered(number, now.wall)

    def _job_and_run(self, delivery: Delivery, now: Now) -> tuple[Job, Run] | None:
        """The very records that are in memory, if they are, so that no change is lost."""
        number, attempt = delivery.number, delivery.attempt
        job = self.cluster.jobs.get(number) or self._finished_job(number, now)
        run = self.store.run(number, delivery.element, attempt)
        for changes in reversed(list(self._uncommitted())):
            run = changes.runs.get((number, attempt), run)
        if job is None or run is None:
            return None
        # A run lingers in memory until all its nodes have confirmed its end.
        for allotment in run.allotments:
            node = self.cluster.nodes.get(allotment.node)
            if node and (part := node.parts.get(self.cluster.run_id(run))):
                return job, part.live.record
        return job, run

    def _last_run(self, number: int, element: int) -> Run | None:
        runs = [run for changes in self._uncommitted() for run in changes.runs.values()]
        runs += filter(None, [self.store.last_run(number, element)])
        matching = (run for run in runs if run.number == number and run.element == element)
        return max(matching, key=lambda run: run.attempt, default=None)
