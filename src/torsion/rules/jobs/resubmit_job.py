"""Making a new job from a stored one, as `torsion rerun` does.

The new job has the old job's script, variables, rows and options. It is admitted like any other
job, so it gets the present defaults of its queue. It keeps the dependencies that the old job never
had met, but where the other job has been rerun since, it waits for that rerun.

What has failed is judged by the latest result in the old job's family. Of an array's indices that
do not run again, the new job notes those that have succeeded as skipped. Only the rerun of a
dependant also lists those that have failed, so that a pipeline never seems whole when it is not.
"""

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.job import Condition, Dependency, Job, JobSpec
from torsion.model.job_array import Cancellation, JobArray
from torsion.model.job_refusal import JobRefused, JobWarning, Reason
from torsion.model.job_request import Dependencies, DependencyTerm, HoldKind, ResubmitRequest
from torsion.model.ranges import Ranges
from torsion.model.settings import Queue
from torsion.pbs import exit_status, input_limits
from torsion.pbs.environment import split_variables
from torsion.pbs.escaping import counted
from torsion.rules import permissions
from torsion.rules.events import Caller, StoredRecords
from torsion.rules.jobs import (
    dependencies,
    element_dependencies,
    lifecycle,
    queue_admission,
    submit_job,
    sweeps,
)
from torsion.rules.jobs.element_dependencies import DEPENDENCY_COMMENT_START
from torsion.rules.jobs.job_draft import JobDraft
from torsion.rules.jobs.latest_results import LatestResults
from torsion.rules.state import Cluster


class Resubmission:
    """One request to rerun a job. The constructor raises JobRefused, and changes nothing."""

    def __init__(
        self,
        cluster: Cluster,
        caller: Caller,
        old: Job,
        request: ResubmitRequest,
        stored: StoredRecords,
    ) -> None:
        self._cluster = cluster
        self._caller = caller
        self._old = old
        self._old_id = cluster.job_id(old)
        self._request = request
        self._stored = stored
        submit_job.check_caller(cluster.server, caller)
        if not permissions.owns(caller, old):
            raise JobRefused(Reason.NOT_PERMITTED, "", "only a job's owner may rerun it")
        self.old_spec = stored.specs[old.number]
        if self.old_spec.interactive:
            raise _nothing(f"{self._old_id} is an interactive job")
        self._variables = split_variables(stored.variables[old.number])
        # A job whose record was lost may no longer be an array, as its relatives are.
        family = stored.families[old.number]
        self._family = [job for job in family if (job.array is None) == (old.array is None)]
        self._left_out: list[Cancellation] = []  # The failures that do not run again.
        self._queue = self._choose_queue()
        self._draft = self._make_draft()
        self._plan = self._plan_dependencies()

    def for_filter(self) -> tuple[Job, JobSpec]:
        """Returns the new job, without the parts that may differ when the request is repeated."""
        old = self.old_spec
        spec = replace(
            self._draft.spec,
            output_path=old.output_path,
            error_path=old.error_path,
            array_request=old.array_request,
        )
        return self._draft.job, spec

    def submit(self) -> submit_job.AcceptedJob:
        """Adds the new job to the cluster. Its queue may still refuse it."""
        cluster, draft, old = self._cluster, self._draft, self._old
        submit_job.admit(cluster, self._caller, draft, self._plan, self._queue)
        job_id = cluster.job_id(draft.job)
        cluster.record(HistoryKind.RESUBMITTED, old, job_id)
        cluster.record(HistoryKind.NOTED, draft.job, f"it is a rerun of {self._old_id}")
        warnings = draft.warnings
        if draft.job.array and self._left_out:
            self._account_for_left_out(draft.job.array, warnings)
        dependencies.carry_out(cluster, draft.job, self._plan)
        if old.outcome is None and not self._request.aborted_only:
            warnings.append(JobWarning(f"{self._old_id} has not ended yet, and goes on"))
        array = draft.job.array
        if array and array.cancellations:
            count = counted(len(array.unsuccessful(array.every)), "element")
            text = f"{count} of {job_id} will not run; `torsion why` gives the reason"
            warnings.append(JobWarning(text))
        return submit_job.AcceptedJob(job_id, warnings, None)

    def _account_for_left_out(self, array: JobArray, warnings: list[JobWarning]) -> None:
        if self._request.aborted_only:
            for reason in self._left_out:
                array.every |= reason.positions
                lifecycle.cancel_elements(self._cluster, self._draft.job, reason.positions, reason)
            lowest = array.unsuccessful(array.every).lowest
            array.failure = (array.index(lowest), exit_status.DELETED)
        else:
            count = counted(sum(len(reason.positions) for reason in self._left_out), "element")
            warnings.append(JobWarning(f"the new job leaves out {count} that did not succeed"))

    def _choose_queue(self) -> Queue:
        """A job that was routed to its queue is routed again, since its request may be new."""
        name = self._request.queue
        if not name:
            name = self._variables.get(b"PBS_O_QUEUE", b"").decode(errors="replace")
            first_queue = self._cluster.queues.get(name)
            if not (first_queue and first_queue.routes):
                name = self._old.request_group.queue
        return queue_admission.find_destination(self._cluster, name)

    def _make_draft(self) -> JobDraft:
        cluster, caller, old, request = self._cluster, self._caller, self._old, self._request
        now = cluster.now.wall
        job = Job(
            cluster.server.next_job_number,
            replace(
                old.request_group, group=caller.group, queue=self._queue.name, system_priority=0
            ),
            created_at=now,
            modified_at=now,
            rerunnable=old.rerunnable,
            mail_points=old.mail_points,
        )
        if old.array:
            job.array = self._make_array(old.array)
        else:
            self._check_single_job()
        if request.held and job.array:
            job.array.hold(HoldKind.USER.value, job.array.every)
        elif request.held:
            job.holds = HoldKind.USER.value

        draft = JobDraft(cluster, caller, job, self._make_spec(job))
        if request.name is not None:
            draft.rename(request.name)
        draft.renumber_files(old.number)
        # The owner may have left the job's group since.
        draft.apply_options(
            replace(request, group=request.group or self.old_spec.group_list or None)
        )
        named = {*request.variables, *map(str.encode, self.old_spec.named_variables)}
        draft.set_variables(self._variables | request.variables, named)
        draft.add_content(self._stored.scripts[old.number])
        return draft

    def _make_spec(self, job: Job) -> JobSpec:
        return replace(
            self.old_spec,
            uid=self._caller.uid,
            submit_host=self._caller.host,
            other_groups=submit_job.groups_for_access_lists(self._cluster, self._caller),
            array_request=sweeps.describe_indices(job.array) if job.array else "",
            earlier_resources={},
            rerun_of=self._old.number,
        )

    # Choosing what runs again.

    def _check_single_job(self) -> None:
        request, outcome = self._request, self._old.outcome
        if request.slot_limit is not None:
            cause = "only an array has a limit on running elements"
            raise JobRefused(Reason.INVALID_ARRAY, "slot_limit", cause)
        if request.failed_only or request.aborted_only:
            if outcome is None:
                raise _nothing(f"{self._old_id} has not ended yet")
            if outcome.exit_status == 0:
                raise _nothing(f"{self._old_id} has succeeded")
            for rerun in self._later_than(self._old.number):
                if rerun.outcome is None or rerun.outcome.exit_status == 0:
                    raise _nothing(
                        f"{self._old_id} has been rerun as {self._cluster.job_id(rerun)}"
                    )

    def _make_array(self, old: JobArray) -> JobArray:
        server, request = self._cluster.server, self._request
        latest = LatestResults(self._cluster, self._old, self._family)
        chosen = self._choose_elements(old, latest)
        if not chosen:
            raise _nothing(self._why_no_elements(old))
        left_out = (replace(each, positions=each.positions - chosen) for each in latest.reasons)
        self._left_out = [each for each in left_out if each.positions]
        submit_job.check_slot_limit(server, "slot_limit", request.slot_limit)
        limits = filter(None, (request.slot_limit or old.limit, server.max_slot_limit))
        array = JobArray(old.first, old.step, chosen, chosen, min(limits, default=None))
        array.skipped = latest.succeeded - chosen
        array.skip(array.positions_in(request.skipped))
        return array

    def _choose_elements(self, old: JobArray, latest: LatestResults) -> Ranges:
        request, chosen = self._request, old.every
        if request.failed_only:
            chosen = latest.unsuccessful
        if request.aborted_only:
            chosen = latest.aborted
        if request.indices is not None:
            try:
                chosen &= old.select(list(request.indices), input_limits.ARRAY_RANGES)
            except ValueError as error:
                raise JobRefused(Reason.INVALID_ARRAY, "array", str(error)) from None
        if request.aborted_only:
            # An element stays out if its namesake is not part of the other array's latest rerun.
            for dependency in element_dependencies.all_of(self._old):
                reruns = self._later_than(dependency.number)
                if reruns and (theirs := reruns[0].array):
                    chosen &= old.namesakes_of(theirs, theirs.every | theirs.skipped)
        return chosen

    def _why_no_elements(self, old: JobArray) -> str:
        request, reruns = self._request, self._later_than(self._old.number)
        if not (request.failed_only or request.aborted_only):
            return (
                f"{self._old_id} has no such element; it may have skipped rows that had succeeded"
            )
        if reruns and old.unsuccessful(old.every):
            rerun_id = self._cluster.job_id(reruns[0])
            return f"the failures of {self._old_id} have been rerun, most recently as {rerun_id}"
        return f"{self._old_id} has no failed element"

    def _later_than(self, number: int) -> list[Job]:
        """Returns the later jobs of the family of the old job or of a parent, newest first."""
        return [job for job in self._stored.families[number] if job.number > number]

    # Dependencies.

    def _plan_dependencies(self) -> dependencies.DependencyPlan:
        wanted = self._request.dependencies
        if wanted is None:
            wanted = Dependencies(
                tuple(filter(None, map(self._term_for, self._old_dependencies())))
            )
        plan = dependencies.plan(self._cluster, self._caller, self._draft.job, wanted, self._stored)
        if plan.hopeless:
            parent_and_cause = plan.hopeless.removeprefix(DEPENDENCY_COMMENT_START)
            cause = (
                f"{self._old_id} could not start, because of its dependency on {parent_and_cause}"
            )
            raise JobRefused(Reason.INVALID_DEPENDENCY, "dependencies", cause)
        return plan

    def _old_dependencies(self) -> list[Dependency]:
        old = self._old
        return [*self._cluster.dependencies.unmet(old), *element_dependencies.all_of(old)]

    def _term_for(self, dependency: Dependency) -> DependencyTerm | None:
        """Returns the new job's term for an old dependency, or None if it needs none."""
        number, needed = dependency.number, dependency.count
        parent = self._cluster.jobs.get(number) or self._stored.jobs.get(number)
        if parent is None and dependency.condition is Condition.NAMESAKE_SUCCEEDED:
            return None  # The other array ended so long ago that it is forgotten.
        for rerun in self._later_than(number):
            if parent and self._can_stand_in(rerun, parent, dependency):
                number = rerun.number
                if needed and rerun.array and parent.array:
                    needed = _count_for_rerun(dependency, rerun.array, parent.array)
                break
        return DependencyTerm(
            dependency.condition,
            number,
            dependency.element,
            dependency.on_array,
            needed,
            dependency.choice,
        )

    def _can_stand_in(self, rerun: Job, parent: Job, dependency: Dependency) -> bool:
        """Whether a rerun of the parent covers all the elements that the dependency is about."""
        array, own_array = rerun.array, self._draft.job.array
        if array is None or parent.array is None:
            return True
        if dependency.element is not None:
            return array.has(dependency.element)
        if dependency.condition is Condition.NAMESAKE_SUCCEEDED and own_array:
            return own_array.first_missing_from(array) is None
        return bool(dependency.count) or parent.array.first_missing_from(array) is None


def _count_for_rerun(dependency: Dependency, rerun: JobArray, parent: JobArray) -> int:
    """Returns how many of a rerun's elements must meet a dependency that counts elements."""
    if dependency.condition is Condition.FAILED:
        return dependency.count
    succeeded_before = len(rerun.skipped & parent.every)
    return max(1, dependency.count - succeeded_before)


def _nothing(cause: str) -> JobRefused:
    return JobRefused(Reason.NOTHING_TO_RERUN, "", cause)
