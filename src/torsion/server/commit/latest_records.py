"""Reading records as the rules last left them, whether or not they are committed yet."""

from collections.abc import Iterator
from functools import lru_cache

from torsion.model.changes import Changes
from torsion.model.clock import doubted_s
from torsion.model.delivery import Delivery
from torsion.model.job import Job, JobSpec
from torsion.model.run import Run
from torsion.protocol.requests import Alter, Change, Move, Resubmit
from torsion.rules import dispatch
from torsion.rules.events import StoredRecords
from torsion.rules.jobs import element_dependencies
from torsion.rules.state import Cluster
from torsion.server.commit.job_family import family_of
from torsion.store.interface import Store, StoreDamaged


class LatestRecords:
    """Finds a record in memory, in the open batch, in the closed batch, or else in the store."""

    def __init__(self, store: Store, cluster: Cluster) -> None:
        self._store = store
        self._cluster = cluster
        self.committing: Changes | None = None  # The changes of the closed batch.
        self.stored_spec = lru_cache(maxsize=256)(store.spec)
        self.stored_content = lru_cache(maxsize=16)(store.content)
        # These are cached because a request may name one large array thousands of times.
        self._finished_arrays: dict[int, Job] = {}

    def end_commit(self) -> None:
        self.committing = None
        self._finished_arrays.clear()

    def load_for_request(self, user: str, request: Change, stored: StoredRecords) -> None:
        """Puts into `stored` the records that the rules need for a request and cannot read."""
        try:
            for number, element, _ in dispatch.parents_named(self._cluster, request):
                self._load_parent(number, element, stored)
            for number, _, _ in dispatch.jobs_named(self._cluster, request):
                self._load_finished_job(number, stored)
                if isinstance(request, Alter | Move) and number in self._cluster.jobs:
                    self._load_spec(number, request, stored)
                if isinstance(request, Resubmit) and (job := self.job(number)):
                    self._load_for_rerun(job, request, stored)
            for table in dispatch.tables_named(user, request):
                stored.uploaded_values[table] = self._store.value_count(table)
        except StoreDamaged as error:
            stored.failure = str(error)

    def answer(self, user: str, request_id: bytes) -> bytes | None:
        """Returns the encoded reply to a request that the user has made before."""
        for changes in self._uncommitted():
            if answer := changes.answers.get((user, request_id)):
                return answer[1]
        return self._store.answer(user, request_id)

    def spec(self, number: int) -> JobSpec:
        for changes in self._uncommitted():
            if number in changes.specs:
                return changes.specs[number]
        return self.stored_spec(number)

    def job(self, number: int) -> Job | None:
        if job := self._cluster.jobs.get(number):
            return job
        for changes in self._uncommitted():
            if number in changes.jobs:
                return changes.jobs[number]
        job = self._finished_arrays.get(number) or self._committed_job(number)
        if job and job.array:
            self._finished_arrays[number] = job
        return job

    def family(self, number: int) -> list[Job]:
        return family_of(number, self._store, self.job, self.spec)

    def last_run(self, number: int, element: int) -> Run | None:
        if live := self._cluster.live_run(number, element):
            return live.record
        runs = []  # The oldest version comes first.
        if committed := self._store.last_run(number, element):
            runs.append(committed)
        for changes in reversed(list(self._uncommitted())):
            if number in changes.jobs:
                runs += (
                    run
                    for run in changes.runs.values()
                    if run.number == number and run.element == element
                )
        # Among the versions of one attempt, `max` takes the first, which must be the newest.
        return max(reversed(runs), key=lambda run: run.attempt, default=None)

    def job_and_run(self, delivery: Delivery) -> tuple[Job, Run] | None:
        """Returns the job and the run whose output is to be delivered.

        If they are in memory, those same objects are returned, so that no change to them is lost.
        """
        job = self.job(delivery.number)
        run = self._store.run(delivery.number, delivery.element, delivery.attempt)
        for changes in reversed(list(self._uncommitted())):
            run = changes.runs.get((delivery.number, delivery.attempt), run)
        if job is None or run is None:
            return None
        # A run stays in memory until all its nodes have confirmed its end.
        for allocation in run.allocations:
            node = self._cluster.nodes.get(allocation.node)
            if node and (part := node.parts.get(self._cluster.run_id(run))):
                return job, part.live.record
        return job, run

    def _committed_job(self, number: int) -> Job | None:
        """Reads a job from the store. One that is due to be pruned counts as gone already."""
        job = self._store.job(number)
        now = self._cluster.now
        kept_s: float = self._cluster.remembered_for_s()
        kept_s += doubted_s(now.jumps, kept_s)
        if job and not job.live and job.modified_at < now.wall - kept_s:
            return None
        return job

    def _load_finished_job(self, number: int, stored: StoredRecords) -> None:
        if number not in self._cluster.jobs and (job := self.job(number)):
            stored.jobs[number] = job

    def _load_parent(self, number: int, element: int | None, stored: StoredRecords) -> None:
        self._load_finished_job(number, stored)
        if element is not None and (run := self.last_run(number, element)):
            stored.runs[number, element] = run

    def _load_for_rerun(self, job: Job, request: Resubmit, stored: StoredRecords) -> None:
        self._load_spec(job.number, request, stored)
        spec = stored.specs[job.number]
        stored.scripts[job.number] = self._content(spec.script_digest)
        stored.variables[job.number] = self._content(spec.variables_digest)
        stored.families[job.number] = self.family(job.number)
        for dependency in (*job.awaits, *element_dependencies.all_of(job)):
            parent = dependency.number
            if parent not in stored.families:
                stored.families[parent] = self.family(parent)
            for member in stored.families[parent]:
                self._load_parent(member.number, dependency.element, stored)

    def _load_spec(
        self, number: int, request: Alter | Move | Resubmit, stored: StoredRecords
    ) -> None:
        spec = self.spec(number)
        stored.specs[number] = spec
        if spec.damage:
            raise StoreDamaged(spec.damage)
        if isinstance(request, Alter) and request.variables:
            stored.variables[number] = self._content(spec.variables_digest)

    def _content(self, digest: bytes) -> bytes:
        for changes in self._uncommitted():
            if digest in changes.contents:
                return changes.contents[digest]
        return self.stored_content(digest)

    def _uncommitted(self) -> Iterator[Changes]:
        """Yields the changes of the open batch, and then those of the closed batch."""
        yield self._cluster.changes
        if self.committing is not None:
            yield self.committing
