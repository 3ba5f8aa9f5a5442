"""The rules joined to the store: commit, then act. It has no clock and no sockets."""

from collections.abc import Callable, Iterator
from functools import lru_cache

from msgspec import msgpack

from torsion.cluster import rules
from torsion.cluster.events import Answer, Asked, Batch, Caller, Effect, Event, Now, Recalled
from torsion.model.job import Body, Job
from torsion.model.records import Changes, Snapshot, Tidying
from torsion.model.run import Run
from torsion.model.settings import Queue, Server
from torsion.store.interface import Store
from torsion.wire.requests import Change, Reply, Submit

_DEFAULT_QUEUE = "batch"
# Far longer than any client goes on retrying.
_KEEP_ANSWERS_S = 24 * 3600


def found_cluster(
    store: Store, name: str, incarnation: str, authority: bytes | None = None
) -> None:
    """A cluster that has a certificate authority is shared."""
    server = Server(name, incarnation, shared=bool(authority), default_queue=_DEFAULT_QUEUE)
    queue = Queue(_DEFAULT_QUEUE, enabled=True, started=True)
    store.prepare(Changes(server=server, queues={queue.name: queue}, authority=authority))()


class Engine:
    """After a failed commit its memory is ahead of the store, and it must be replaced."""

    def __init__(self, store: Store, snapshot: Snapshot, now: Now) -> None:
        self.store = store
        self.cluster = rules.recover(snapshot, now)
        self.spec = lru_cache(maxsize=256)(store.spec)
        self.content = lru_cache(maxsize=16)(store.content)
        self._committing: Batch | None = None

    def apply(self, event: Event, now: Now) -> None:
        rules.apply(self.cluster, event, now)

    def ask(
        self, client: int, caller: Caller, request_id: bytes, request: Change, now: Now
    ) -> None:
        if (earlier := self._earlier_answer(caller.user, request_id)) is not None:
            # Queued like any other, because the first answer may not be committed yet.
            self.cluster.effects.append(Answer(client, msgpack.decode(earlier, type=Reply)))
            return
        shortage = self.store.shortage() if isinstance(request, Submit) else ""
        self.apply(Asked(client, caller, request_id, request, self._recall(request), shortage), now)

    def save_cursor(self, name: str, cursor: bytes) -> None:
        self.cluster.changes.cursors[name] = cursor

    def tidy(self, now: Now) -> None:
        listed_since = now.wall - self.cluster.server.keep_completed
        self.cluster.changes.tidying = Tidying(listed_since, now.wall - _KEEP_ANSWERS_S)

    def close_batch(self, now: Now) -> Callable[[], None] | None:
        """Returns the call that commits the batch, or None if it changes nothing."""
        assert self._committing is None
        self._committing = batch = rules.close_batch(self.cluster, now)
        return self.store.prepare(batch.changes) if batch.changes else None

    def committed(self) -> list[Effect]:
        assert self._committing is not None
        batch, self._committing = self._committing, None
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

    def _recall(self, request: Change) -> Recalled:
        recalled = Recalled()
        for number, element, _ in rules.jobs_named(self.cluster, request):
            if number not in self.cluster.jobs and (job := self._finished_job(number)):
                recalled.jobs[number] = job
            if element is not None and (run := self._last_run(number, element)):
                recalled.runs[number, element] = run
        return recalled

    def _finished_job(self, number: int) -> Job | None:
        for changes in self._uncommitted():
            if number in changes.jobs:
                return changes.jobs[number]
        return self.store.job(number)

    def _last_run(self, number: int, element: int) -> Run | None:
        runs = [run for changes in self._uncommitted() for run in changes.runs.values()]
        runs += filter(None, [self.store.last_run(number, element)])
        matching = (run for run in runs if run.number == number and run.element == element)
        return max(matching, key=lambda run: run.attempt, default=None)
