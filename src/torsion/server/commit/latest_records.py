"""Records as the rules last left them, whether or not that is committed yet."""

from collections.abc import Iterator
from functools import lru_cache

from torsion.model.changes import Changes
from torsion.model.clock import doubted_s
from torsion.model.delivery import Delivery
from torsion.model.job import Job, JobSpec
from torsion.model.run import Run
from torsion.protocol.requests import Alter, Change, Move
from torsion.rules import dispatch
from torsion.rules.events import FinishedJobs
from torsion.rules.state import Cluster
from torsion.store.interface import Store, StoreDamaged


class LatestRecords:
    def __init__(self, store: Store, cluster: Cluster) -> None:
        self._store, self._cluster = store, cluster
        self.committing: Changes | None = None
        self.stored_spec = lru_cache(maxsize=256)(store.spec)
        self.stored_content = lru_cache(maxsize=16)(store.content)
        # A request may name one large array thousands of times.
        self._finished_arrays: dict[int, Job] = {}

    def end_commit(self) -> None:
        self.committing = None
        self._finished_arrays.clear()

    def recall(self, request: Change, recalled: FinishedJobs) -> None:
        """Fills in what the rules need from the store for this request."""
        jobs = self._cluster.jobs
        try:
            for number, element, _ in dispatch.parents_named(self._cluster, request):
                self._recall_job(number, recalled)
                if element is not None and (run := self.last_run(number, element)):
                    recalled.runs[number, element] = run
            for number, _, _ in dispatch.jobs_named(self._cluster, request):
                self._recall_job(number, recalled)
                if isinstance(request, Alter | Move) and number in jobs:
                    recalled.specs[number] = spec = self.spec(number)
                    if spec.damage:
                        raise StoreDamaged(spec.damage)
                    if isinstance(request, Alter) and request.variables:
                        recalled.variables[number] = self._content(spec.variables_digest)
        except StoreDamaged as error:
            recalled.failure = str(error)

    def answer(self, user: str, request_id: bytes) -> bytes | None:
        for changes in self._uncommitted():
            if found := changes.answers.get((user, request_id)):
                return found[1]
        return self._store.answer(user, request_id)

    def spec(self, number: int) -> JobSpec:
        for changes in self._uncommitted():
            if number in changes.specs:
                return changes.specs[number]
        return self.stored_spec(number)

    def remembered(self, number: int, wall: float) -> Job | None:
        """As committed. A job past its time is gone at once, whenever its rows are deleted."""
        job = self._store.job(number)
        kept_s: float = self._cluster.remembered_for_s()
        kept_s += doubted_s(self._cluster.now.jumps, kept_s)
        gone = job and not job.live and job.modified_at < wall - kept_s
        return None if gone else job

    def job(self, number: int) -> Job | None:
        if job := self._cluster.jobs.get(number):
            return job
        for changes in self._uncommitted():
            if number in changes.jobs:
                return changes.jobs[number]
        job = self._finished_arrays.get(number) or self.remembered(number, self._cluster.now.wall)
        if job and job.array:
            self._finished_arrays[number] = job
        return job

    def last_run(self, number: int, element: int) -> Run | None:
        if live := self._cluster.live_run(number, element):
            return live.record
        runs = [run for run in [self._store.last_run(number, element)] if run]
        for changes in reversed(list(self._uncommitted())):
            if number in changes.jobs:
                runs += (
                    run
                    for run in changes.runs.values()
                    if run.number == number and run.element == element
                )
        return max(reversed(runs), key=lambda run: run.attempt, default=None)

    def job_and_run(self, delivery: Delivery) -> tuple[Job, Run] | None:
        """The very records that are in memory, if they are, so that no change is lost."""
        number, attempt = delivery.number, delivery.attempt
        job, run = self.job(number), self._store.run(number, delivery.element, attempt)
        for changes in reversed(list(self._uncommitted())):
            run = changes.runs.get((number, attempt), run)
        if job is None or run is None:
            return None
        # A run lingers in memory until all its nodes have confirmed its end.
        for allotment in run.allotments:
            node = self._cluster.nodes.get(allotment.node)
            if node and (part := node.parts.get(self._cluster.run_id(run))):
                return job, part.live.record
        return job, run

    def _recall_job(self, number: int, recalled: FinishedJobs) -> None:
        if number not in self._cluster.jobs and (job := self.job(number)):
            recalled.jobs[number] = job

    def _content(self, digest: bytes) -> bytes:
        for changes in self._uncommitted():
            if digest in changes.contents:
                return changes.contents[digest]
        return self.stored_content(digest)

    def _uncommitted(self) -> Iterator[Changes]:
        """Newest first."""
        yield self._cluster.changes
        if self.committing is not None:
            yield self.committing
