"""Asking for a new job that is made from a stored one, and for those of its aborted dependants."""

from collections.abc import Callable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Any, cast

from torsion.client.api_session import Ask
from torsion.client.submit import change_filter, resume
from torsion.client.submit.api_request import read_changes
from torsion.client.submit.run_options import RunFields, RunOptions
from torsion.client.submit.user_context import UserContext
from torsion.pbs import errors
from torsion.pbs.errors import PbsError, UsageError
from torsion.pbs.ids import number_in
from torsion.protocol.api_types import Accepted, JobDetails

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import RequestDict


class RerunRequest(RunOptions):
    """What to run again, and how the new job is to differ from the old one."""

    failed: bool = False  # Only the elements that did not succeed.
    with_dependants: bool = False  # Also the jobs and elements that were aborted because of it.


class RerunFields(RunFields, total=False):
    """The fields of `RerunRequest`, as keyword arguments."""

    failed: bool
    with_dependants: bool


class Rerunner:
    """Reruns one user's jobs."""

    def __init__(
        self,
        ask: Ask,
        describe: Callable[[str], JobDetails],
        user: UserContext,
        host_filter: str | None,
    ) -> None:
        self._ask = ask
        self._describe = describe
        self._user = user
        self._host_filter = host_filter

    def rerun(self, job_id: str, request: RerunRequest) -> Accepted:
        """`job_id` may name some of an array's elements. Raises PbsError if the job is refused."""
        old = self._describe(str(number_in(job_id)))
        warnings: list[str] = []
        fields = self._changes(request, warnings) | {"failed_only": request.failed}
        if request.limit is not None:
            fields["slot_limit"] = request.limit
        if request.resume:
            fields["skipped"] = self._rows_to_skip(old, warnings)
        dependants = self._aborted_dependants(old) if request.with_dependants else []

        new_id = self._resubmit(job_id, fields, warnings)
        new_ids = {}
        for dependant_id in dependants:
            try:
                new_ids[dependant_id] = self._resubmit(
                    dependant_id, {"aborted_only": True}, warnings
                )
            except PbsError as error:
                warnings.append(
                    f"{dependant_id} was not submitted again: {error.cause or error.text}"
                )
        if request.with_dependants and not dependants:
            warnings.append(f"no job was aborted because of {old.job.id}")
        elements = self._describe(new_id).job.elements if request.resume else None
        return Accepted(new_id, warnings, elements.skipped if elements else 0, new_ids)

    def _changes(self, request: RerunRequest, warnings: list[str]) -> dict[str, Any]:
        # This import is late because it would slow the start of every program that uses the API.
        from torsion.protocol.requests import Resubmit

        fields = read_changes(request.as_job_request(), self._user, warnings)
        if fixed := sorted(fields.keys() - set(Resubmit.__struct_encode_fields__)):
            raise UsageError(
                f"a rerun cannot change a job's {fixed[0]}", "submit a new job instead"
            )
        return fields

    def _rows_to_skip(self, old: JobDetails, warnings: list[str]) -> resume.Spans:
        if old.columns is None:
            raise UsageError(f"{old.job.id} is not one of your sweeps, so it cannot be resumed")
        earlier = resume.sweeps_like(self._ask, old.job.id)
        rows = resume.stored_rows(self._ask, old.job.id, old.columns)
        return resume.rows_to_skip(self._ask, earlier, old.arguments, old.columns, rows, warnings)

    def _aborted_dependants(self, job: JobDetails) -> list[str]:
        """Returns the jobs that were aborted behind this one, each after its own parents.

        A job and its reruns are one stage of a pipeline, so only the newest of them is returned.
        """
        stage_by_id = dict.fromkeys(job.family, job.family[0])
        newest_by_stage: dict[str, JobDetails] = {}
        unvisited = [job]
        while unvisited:
            for dependant in self._aborted_behind(unvisited.pop()):
                stage = dependant.family[0]
                if stage not in stage_by_id:
                    stage_by_id |= dict.fromkeys(dependant.family, stage)
                    unvisited.append(dependant)
                earlier = newest_by_stage.get(stage)
                if not earlier or number_in(earlier.job.id) < number_in(dependant.job.id):
                    newest_by_stage[stage] = dependant
        parents_by_stage = {
            stage: [stage_by_id.get(parent, parent) for parent in dependant.parents]
            for stage, dependant in newest_by_stage.items()
            if stage != job.family[0]
        }
        try:
            in_order = list(TopologicalSorter(parents_by_stage).static_order())
        except CycleError:  # Only reruns with new dependencies can have made one.
            in_order = sorted(parents_by_stage, key=number_in)
        return [newest_by_stage[stage].job.id for stage in in_order if stage in parents_by_stage]

    def _aborted_behind(self, job: JobDetails) -> Iterator[JobDetails]:
        """Yields the owner's jobs that were aborted because of any job of this one's family."""
        others = [job_id for job_id in job.family if job_id != job.job.id]
        for member in (job, *self._describe_each(others)):
            for dependant in self._describe_each(member.aborted_dependants):
                if dependant.job.user == job.job.user:
                    yield dependant

    def _describe_each(self, job_ids: list[str]) -> Iterator[JobDetails]:
        """Leaves out the jobs that have been purged, or that the user may not see."""
        for job_id in job_ids:
            try:
                yield self._describe(job_id)
            except PbsError as error:
                if error.code not in (errors.UNKNOWN_JOB[0], errors.UNAUTHORIZED[0]):
                    raise

    def _resubmit(self, job_id: str, fields: dict[str, Any], warnings: list[str]) -> str:
        message = {
            "type": "resubmit",
            "job": job_id,
            "host_filter": self._host_filter or "",
            **fields,
        }
        reply = self._ask(cast("RequestDict", message))
        if reply["type"] == "done":
            if not self._user.may_check_files:
                cause = "it must run as the job's owner, so use `torsion rerun` or the Python API"
                raise PbsError(1, "this site has a submit filter", cause)
            (proposal,) = reply["proposals"]
            try:
                change_filter.check_proposal(self._ask, str(number_in(job_id)), proposal)
            except PbsError as error:
                raise PbsError(error.code, f"{error.text} {job_id}", error.cause) from None
            reply = self._ask(cast("RequestDict", message | {"approved": [proposal["digest"]]}))
        if reply["type"] != "submitted":
            raise PbsError(1, f"{job_id} was changed meanwhile", "try again")
        warnings += reply["warnings"]
        return str(reply["job_id"])
