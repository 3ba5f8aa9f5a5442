"""The steps of a request that changes or submits many jobs. One job's refusal stops no other."""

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
    """Its items are the positions at which each step's jobs begin."""
    verdicts = SubmitResults([], bulk.fingerprint)
    if bulk.fingerprint != request.fingerprint:
        raise errors.refusal(errors.BAD_REQUEST, "its key was used before, for other jobs")
    while (start := len(verdicts.jobs)) < len(request.jobs):
        if not isinstance(result := bulk.results.get(start), SubmitResults):
            part = SubmitMany(_jobs_for_one_step(request.jobs, start))
            yield part
            if not (failure := bulk.recalled.failure):
                result = pbs_requests.submit_many(cluster, bulk.caller, part, bulk.recalled)
            elif start or part.jobs[-1].depend:
                result = SubmitResults([Problem(*errors.SYSTEM, failure) for _ in part.jobs])
            else:
                raise errors.refusal(errors.SYSTEM, failure)
            bulk.note_done(start, result)
        verdicts.jobs += result.jobs
    return verdicts


def _jobs_for_one_step(jobs: list[Submit], start: int) -> list[Submit]:
    """A job with dependencies ends the step, for it may have thousands."""
    chosen = []
    for job in jobs[start : start + _JOBS_SUBMITTED_PER_STEP]:
        chosen.append(job)
        if job.depend:
            break
    return chosen


class JobChanges:
    """Its items are the positions of the ids in the request, and after those the jobs of `all`."""

    def __init__(
        self, cluster: Cluster, bulk: BulkRequest, request: JobChange, action: JobAction
    ) -> None:
        self._cluster, self._bulk, self._request, self._action = cluster, bulk, request, action
        self._named_whole: set[int] = set()
        self._others_jobs = 0

    def steps(self) -> Steps:
        """Running jobs come last. Otherwise the jobs that follow would start in their slots."""
        request, running = self._request, []
        sweeps = isinstance(request, BulkChange) and request.everything
        if isinstance(request, BulkChange) and sweeps and request.all_users:
            self._check_may_sweep_everyone()
        for position, text in enumerate(request.jobs):
            if (sweeps or len(request.jobs) > 1) and self._note_named(text):
                running.append(position)
                yield None
            else:
                yield from self._change(position)
        for items in self._swept_items() if sweeps else ():
            yield None
            for item in items:
                if item - len(request.jobs) in self._cluster.runs:
                    running.append(item)
                else:
                    yield from self._change(item)
        for item in running:
            yield from self._change(item)
        return self._reply()

    def _check_may_sweep_everyone(self) -> None:
        if not self._bulk.caller.operator:
            cause = "`everyone` is for operators; `all` means your own jobs"
            raise errors.refusal(errors.UNAUTHORIZED, cause)

    def _note_named(self, text: str) -> bool:
        """Returns whether any of what the id names is running."""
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

    def _swept_items(self) -> Iterator[list[int]]:
        """Those that the caller may change, of a few hundred jobs at a time."""
        jobs, caller, offset = self._cluster.jobs, self._bulk.caller, len(self._request.jobs)
        numbers = iter(list(jobs))
        while scanned := list(islice(numbers, _JOBS_SCANNED_PER_STEP)):
            found = (jobs.get(number) for number in scanned if number < self._bulk.first_later_job)
            yield [
                offset + job.number for job in found if job and permissions.may_change(caller, job)
            ]

    def _change(self, item: int) -> _Substeps:
        request, done = self._request, Done()
        if item in self._bulk.results:
            yield None
            return
        if item < len(request.jobs):
            yield replace(request, jobs=[request.jobs[item]])
            self._change_named(request.jobs[item], done)
        else:
            yield None
            job = self._cluster.jobs.get(item - len(request.jobs))
            if not job or not self._is_swept(job):
                return
            self._change_swept(job, done)
        if follow_up := self._action.follow_up:
            while follow_up.steps:
                yield None
                follow_up.steps.popleft()()
            done.pending, follow_up.pending = follow_up.pending, []
            done.warnings, follow_up.warnings = done.warnings + follow_up.warnings, []
        self._bulk.note_done(item, done if done.problems or done.warnings or done.pending else None)

    def _change_named(self, text: str, done: Done) -> None:
        cluster, request, bulk = self._cluster, self._request, self._bulk
        try:
            if bulk.recalled.failure:
                raise errors.refusal(errors.SYSTEM, bulk.recalled.failure)
            target = selection.find(cluster, bulk.caller, text, request.elements, bulk.recalled)
            bulk.job_in_hand = target.job.number
            if not (isinstance(request, Delete) and request.purge):
                selection.check_unfinished(cluster, target)
            if target.job.array and not target.positions:
                done.warnings.append(f"{cluster.job_id(target.job)} has no such elements")
            elif warning := self._action.act(target):
                done.warnings.append(warning)
        except errors.PbsError as error:
            done.problems.append(selection.problem(cluster, error, text))
            if isinstance(error, NeedsFilter):
                done.proposals.append(replace(error.proposal, job=text))

    def _is_swept(self, job: Job) -> bool:
        """An operator's `all` leaves other users' jobs alone, as anyone's does, and says so."""
        if job.outcome or job.number in self._named_whole or not self._action.applies(job):
            return False
        assert isinstance(self._request, BulkChange)
        if self._request.all_users or job.shape.user == self._bulk.caller.user:
            return True
        self._others_jobs += 1
        return False

    def _change_swept(self, job: Job, done: Done) -> None:
        self._bulk.job_in_hand = job.number
        try:
            if warning := self._action.act(SelectedJob.whole(job)):
                done.warnings.append(warning)
        except errors.PbsError as error:
            done.problems.append(selection.problem(self._cluster, error, self._cluster.job_id(job)))

    def _reply(self) -> Done:
        reply, results = Done(), self._bulk.results
        if self._others_jobs:
            reply.warnings.append(
                f"`all` means your own jobs, and leaves out {counted(self._others_jobs, 'job')} of"
                " other users; to include theirs, say `everyone` in its place"
            )
        for item in sorted(filter(results.get, results)):
            result = results[item]
            assert isinstance(result, Done)
            reply.problems += result.problems
            reply.warnings += result.warnings
            reply.pending += result.pending
            reply.proposals += result.proposals
        return reply
