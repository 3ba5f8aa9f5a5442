"""Answering the messages that submit and alter jobs, which are in the PBS dialect.

Each message becomes a typed request for the rules, and the rules' answer is put into TORQUE's
words.
"""

from typing import NamedTuple

from msgspec.structs import replace

from torsion.model.job_refusal import JobRefused
from torsion.pbs import errors, job_messages, refusals
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import one_line
from torsion.pbs.ids import parse_id, split_range
from torsion.protocol.replies import Done, Problem, SubmitResults, Submitted
from torsion.protocol.requests import Alter, Change, Resubmit, Submit, SubmitMany, UploadRows
from torsion.rules.events import Caller, StoredRecords
from torsion.rules.jobs import (
    filtered_changes,
    modify_job,
    queue_admission,
    resubmit_job,
    selection,
    submit_job,
    sweeps,
)
from torsion.rules.jobs.job_action import FollowUp, JobAction
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.state import Cluster

_NO_VARIABLES: dict[bytes, bytes] = {}


class _EarlierJob(NamedTuple):
    """An accepted job that the next ones in the same message may resemble."""

    options: Submit  # Its message, without the script, name and variables.
    template: submit_job.JobTemplate
    warnings: list[str]


def submit(cluster: Cluster, caller: Caller, message: Submit, stored: StoredRecords) -> Submitted:
    try:
        return _as_reply(_submit(cluster, caller, message, stored))
    except JobRefused as refusal:
        raise refusals.as_error(refusal) from None


def submit_many(
    cluster: Cluster, caller: Caller, message: SubmitMany, stored: StoredRecords
) -> SubmitResults:
    """Accepts or refuses each job. Similar jobs in a row are read and admitted only once."""
    results: list[Submitted | Problem] = []
    earlier: _EarlierJob | None = None
    for job in message.jobs:
        options = replace(job, script=b"", name="", variables=_NO_VARIABLES)
        try:
            if earlier and earlier.options == options:
                job_id = submit_job.submit_similar(
                    cluster, caller, earlier.template, job.name, job.script, job.variables
                )
                results.append(Submitted(job_id, earlier.warnings))
                continue
            accepted = _submit(cluster, caller, job, stored)
            reply = _as_reply(accepted)
            results.append(reply)
            earlier = None
            if accepted.template:
                earlier = _EarlierJob(options, accepted.template, reply.warnings)
        except JobRefused as refusal:
            results.append(Problem.from_error(refusals.as_error(refusal)))
        except PbsError as error:
            results.append(Problem.from_error(error))
    return SubmitResults(results, message.fingerprint)


def resubmit(
    cluster: Cluster, caller: Caller, message: Resubmit, stored: StoredRecords
) -> Submitted | Done:
    """Makes a new job from a stored one, or proposes that job to the submit filter."""
    server = cluster.server
    ref = parse_id(split_range(message.job)[0], server.name)
    try:
        old = selection.named_job(cluster.jobs.get(ref.number) or stored.jobs.get(ref.number), ref)
    except PbsError as error:
        raise errors.refusal(
            errors.UNKNOWN_JOB, error.cause, detail=one_line(message.job)
        ) from None
    with refusals.in_torque_words():
        request = job_messages.resubmit_request(message, server, caller.user, caller.host)
        rerun = resubmit_job.Resubmission(cluster, caller, old, request, stored)
        try:
            filtered_changes.check(
                server, caller, message, (old, rerun.old_spec), rerun.for_filter()
            )
        except filtered_changes.NeedsFilter as refusal:
            return Done(proposals=[refusal.proposal])
        return _as_reply(rerun.submit())


def upload_rows(cluster: Cluster, caller: Caller, message: UploadRows) -> Done:
    with refusals.in_torque_words():
        submit_job.check_caller(cluster.server, caller)
        sweeps.store_rows(cluster, caller.user, message.table, message.blocks)
    return Done()


def alter(cluster: Cluster, caller: Caller, message: Alter, stored: StoredRecords) -> JobAction:
    fields, follow_up = job_messages.altered_fields(message), FollowUp()

    def alter_job(target: SelectedJob) -> str | None:
        server, job = cluster.server, target.job
        with refusals.in_torque_words():
            # A change that the job's state forbids is refused as such, even if its value is bad.
            modify_job.check_modifiable(cluster, caller, target, fields)
            request = job_messages.modify_request(
                message, server, job.request_group.user, caller.host
            )
            change = modify_job.JobModification(cluster, caller, target, request, stored, fields)
            if change.changes_options:
                old, new = (job, change.old_spec), (change.draft.job, change.draft.spec)
                filtered_changes.check(server, caller, message, old, new)
            warnings = change.apply(follow_up)
        return "; ".join(map(refusals.as_warning, warnings)) or None

    return JobAction(alter_job, follow_up=follow_up)


def submissions_in(message: Change) -> list[Submit]:
    if isinstance(message, Submit):
        return [message]
    return message.jobs if isinstance(message, SubmitMany) else []


def _submit(
    cluster: Cluster, caller: Caller, message: Submit, stored: StoredRecords
) -> submit_job.AcceptedJob:
    try:
        request = job_messages.submit_request(message, cluster.server, caller.user, caller.host)
    except PbsError:
        # A user who may not submit, or an unknown queue, matters more than a bad value.
        submit_job.check_caller(cluster.server, caller)
        queue_admission.find_destination(cluster, message.destination)
        raise
    return submit_job.submit(cluster, caller, request, stored)


def _as_reply(accepted: submit_job.AcceptedJob) -> Submitted:
    return Submitted(accepted.job_id, list(map(refusals.as_warning, accepted.warnings)))
