"""The steps of a request that changes or submits many jobs. One job's refusal stops no other job.

Each `yield` ends a step, and lets the server commit and serve other clients. See `bulk_request`.
"""

from collections.abc import Generator, Iterator
from itertools import islice

from msgspec.structs import replace

from torsion.model.job import Job
from torsion.pbs import errors
from torsion.pbs.escaping import counted
from torsion.pbs.ids import parse_id, split_range
from torsion.protocol.replies import Done, Problem, SubmitResults
from torsion.protocol.requests import BulkChange, Change, Delete, JobChange, Submit, SubmitMany
from torsion.rules import permissions
from torsion.rules.jobs import pbs_requests, selection
from torsion.rules.jobs.bulk_request import BulkRequest, Steps
from torsion.rules.jobs.filtered_changes import NeedsFilter
from torsion.rules.jobs.job_action import JobAction
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.state import Cluster

_JOBS_SCANNED_PER_STEP = 500
_JOBS_SUBMITTED_PER_STEP = 50
_Substeps = Generator[Change | None, None, None]


def submit_jobs(cluster: Cluster, bulk: BulkRequest, request: SubmitMany) -> Steps:
    """Submits a few jobs in each step. An item's number is the position of its first job."""
    if bulk.fingerprint != request.fingerprint:
        raise errors.refusal(errors.BAD_REQUEST, "its key was used before, for other jobs")
    reply = SubmitResults([], bulk.fingerprint)
    while len(reply.jobs) < len(request.jobs):
        start = len(reply.jobs)
        result = bulk.results.get(start)
        if not isinstance(result, SubmitResults):
            portion = SubmitMany(_jobs_for_one_step(request.jobs, start))
            yield portion
            result = _submit_portion(cluster, bulk, portion, is_first=start == 0)
            bulk.note_done(start, result)
        reply.jobs += result.jobs
    return reply


def _jobs_for_one_step(jobs: list[Submit], start: int) -> list[Submit]:
    """Returns the next few jobs. A job with dependencies is the last, as it may have thousands."""
    chosen = []
    for job in jobs[start : start + _JOBS_SUBMITTED_PER_STEP]:
        chosen.append(job)
        if job.depend:
            break
    return chosen


def _submit_portion(
    cluster: Cluster, bulk: BulkRequest, portion: SubmitMany, *, is_first: bool
) -> SubmitResults:
    """Submits one step's jobs, or refuses them if the store could not be read for them."""
    failure = bulk.stored.failure
    if not failure:
        return pbs_requests.submit_many(cluster, bulk.caller, portion, bulk.stored)
    if is_first and not portion.jobs[-1].depend:
        raise errors.refusal(errors.SYSTEM, failure)
    return SubmitResults([Problem(*errors.SYSTEM, failure) for _ in portion.jobs])


class JobChanges:
    """Applies one action to each job that a request names, or that its `all` covers.

    The item of a named job is the position of its id in the request. The item of a job that `all`
    covers is the job's number plus the number of ids.
    """

    def __init__(
        self, cluster: Cluster, bulk: BulkRequest, request: JobChange, action: JobAction
    ) -> None:
        self._cluster = cluster
        self._bulk = bulk
        self._request = request
        self._action = action
        self._named_whole: set[int] = set()  # `all` skips these jobs, so that none changes twice.
        self._skipped_of_others = 0

    def steps(self) -> Steps:
        """Changes the jobs, and returns the reply.

        Running jobs come last. Otherwise the jobs that are yet to be changed would start in their
        slots.
        """
        request = self._request
        means_all = False
        if isinstance(request, BulkChange) and request.everything:
            means_all = True
            if request.all_users:
                self._check_may_change_everyones()
        has_several = means_all or len(request.jobs) > 1
        running_items = []
        for position, text in enumerate(request.jobs):
            if has_several and self._note_named(text):
                running_items.append(position)
                yield None
            else:
                yield from self._change(position)
        if means_all:
            for items in self._scan_all_jobs():
                yield None
                for item in items:
                    if self._job_number(item) in self._cluster.runs:
                        running_items.append(item)
                    else:
                        yield from self._change(item)
        for item in running_items:
            yield from self._change(item)
        return self._reply()

    def _check_may_change_everyones(self) -> None:
        if not self._bulk.caller.operator:
            cause = "`everyone` is for operators; `all` means your own jobs"
            raise errors.refusal(errors.UNAUTHORIZED, cause)

    def _job_number(self, item: int) -> int:
        return item - len(self._request.jobs)

    def _note_named(self, text: str) -> bool:
        """Notes an id that names a whole job. Returns whether anything that it names is running."""
        cluster = self._cluster
        try:
            job_id, indices = split_range(text)
            ref = parse_id(job_id, cluster.server.name)
        except errors.PbsError:
            return False
        if ref.element is not None:
            return cluster.live_run(ref.number, ref.element) is not None
        if indices is None and self._request.elements is None:
            self._named_whole.add(ref.number)
        return ref.number in cluster.runs

    def _scan_all_jobs(self) -> Iterator[list[int]]:
        """Scans a few hundred jobs at a time, and yields the items that the caller may change."""
        jobs, bulk = self._cluster.jobs, self._bulk
        offset = len(self._request.jobs)
        numbers = iter(list(jobs))
        while scanned := list(islice(numbers, _JOBS_SCANNED_PER_STEP)):
            items = []
            for number in scanned:
                job = jobs.get(number)
                if (
                    number < bulk.first_later_job
                    and job
                    and permissions.may_change(bulk.caller, job)
                ):
                    items.append(offset + number)
            yield items

    def _change(self, item: int) -> _Substeps:
        """Changes one item's job, unless an earlier attempt at the request has done so."""
        if item in self._bulk.results:
            yield None
            return
        request = self._request
        done = Done()
        if item < len(request.jobs):
            yield replace(request, jobs=[request.jobs[item]])
            self._change_named(request.jobs[item], done)
        else:
            yield None
            job = self._cluster.jobs.get(self._job_number(item))
            if not job or not self._is_covered_by_all(job):
                return
            self._change_unnamed(job, done)
        if follow_up := self._action.follow_up:
            while follow_up.steps:
                yield None
                step = follow_up.steps.popleft()
                step()
            done.pending = follow_up.pending
            done.warnings += follow_up.warnings
            follow_up.pending = []
            follow_up.warnings = []
        has_report = done.problems or done.warnings or done.pending
        self._bulk.note_done(item, done if has_report else None)

    def _change_named(self, text: str, done: Done) -> None:
        cluster, request, bulk = self._cluster, self._request, self._bulk
        try:
            if bulk.stored.failure:
                raise errors.refusal(errors.SYSTEM, bulk.stored.failure)
            target = selection.find(cluster, bulk.caller, text, request.elements, bulk.stored)
            bulk.current_job = target.job.number
            if not (isinstance(request, Delete) and request.purge):
                selection.check_unfinished(cluster, target)
            if target.job.array and not target.positions:
                done.warnings.append(f"{cluster.job_id(target.job)} has no such elements")
            elif warning := self._action.act(target):
                done.warnings.append(warning)
        except errors.PbsError as error:
            done.problems.append(selection.as_problem(cluster, error, text))
            if isinstance(error, NeedsFilter):
                done.proposals.append(replace(error.proposal, job=text))

    def _is_covered_by_all(self, job: Job) -> bool:
        """Whether `all` includes the job.

        Even an operator's `all` skips other users' jobs. They are counted, for a warning.
        """
        if job.outcome or job.number in self._named_whole or not self._action.applies(job):
            return False
        assert isinstance(self._request, BulkChange)
        if self._request.all_users or job.request_group.user == self._bulk.caller.user:
            return True
        self._skipped_of_others += 1
        return False

    def _change_unnamed(self, job: Job, done: Done) -> None:
        self._bulk.current_job = job.number
        try:
            if warning := self._action.act(SelectedJob.whole(job)):
                done.warnings.append(warning)
        except errors.PbsError as error:
            job_id = self._cluster.job_id(job)
            done.problems.append(selection.as_problem(self._cluster, error, job_id))

    def _reply(self) -> Done:
        reply = Done()
        if self._skipped_of_others:
            skipped = counted(self._skipped_of_others, "job")
            reply.warnings.append(
                f"`all` means your own jobs, and leaves out {skipped} of other users;"
                " to include theirs, say `everyone` in its place"
            )
        results = self._bulk.results
        items_with_reports = [item for item, result in results.items() if result]
        for item in sorted(items_with_reports):
            result = results[item]
            assert isinstance(result, Done)
            reply.problems += result.problems
            reply.warnings += result.warnings
            reply.pending += result.pending
            reply.proposals += result.proposals
        return reply
