"""The text of a history event, as a TORQUE accounting record and as a line in the server's log."""

from torsion.model.changes import HistoryEvent, HistoryKind
from torsion.model.job import Job, JobSpec, Outcome
from torsion.model.run import Run, Usage
from torsion.pbs.resources import with_retry
from torsion.pbs.units import format_duration
from torsion.server.formats.qstat_attributes import exec_host
from torsion.server.queries.job_view import job_name

_ESCAPED_SPACE = "\\x20"
_LOG_PHRASES = {
    HistoryKind.QUEUED: "Job queued",
    HistoryKind.STARTED: "Job run",
    HistoryKind.ENDED: "Job ended",
    HistoryKind.REQUEUED: "Job requeued",
    HistoryKind.CHECKPOINTED: "Job stopped",
    HistoryKind.RESTARTED: "Job restarts from",
    HistoryKind.DELETED: "Job deleted",
    HistoryKind.ABORTED: "Job aborted",
    HistoryKind.NOTED: "Note",
    HistoryKind.MAIL_DUE: "Mail due",
    HistoryKind.RESUBMITTED: "Job was submitted again",
    HistoryKind.DEPENDANT_ABORTED: "A dependant was aborted",
    HistoryKind.NODE_WARNING: "Warning from",
}


def accounting_text(
    event: HistoryEvent, run: Run | None, job_and_spec: tuple[Job, JobSpec] | None
) -> str:
    """Returns the last field of an accounting record. `job_and_spec` is needed only with a run."""
    # Programs split a record at every `;`, and a job's name may contain one.
    return _unescaped_text(event, run, job_and_spec).replace(";", "\\x3b")


def _unescaped_text(
    event: HistoryEvent, run: Run | None, job_and_spec: tuple[Job, JobSpec] | None
) -> str:
    kind = event.kind
    if kind in (HistoryKind.QUEUED, HistoryKind.DELETED):
        return event.detail
    if run and run.last_image and kind is HistoryKind.CHECKPOINTED:
        # The usage is recorded here, because a job that is deleted before it runs again gets no
        # end record.
        usage = run.usage or run.last_image.usage
        return _usage_fields(usage.after(run.origin.usage) if run.origin else usage)
    if not (run and job_and_spec):
        return ""
    # A job has only one E record, so the R record of a failed attempt says what that attempt used.
    is_end = kind is HistoryKind.ENDED or (kind is HistoryKind.REQUEUED and run.was_retried)
    if not is_end and kind is not HistoryKind.STARTED:
        return ""
    start_fields = _start_fields(run, *job_and_spec)
    end = run.own_end if is_end else None
    return start_fields + _end_fields(run, end) if end else start_fields


def _start_fields(run: Run, job: Job, spec: JobSpec) -> str:
    """Returns the fields of an S record, with which an E record also begins."""
    request_group = job.request_group
    account = f"account={request_group.account} " if request_group.account else ""
    project = f"project={spec.project} " if spec.project else ""
    # User databases such as Active Directory allow spaces in names, and programs split at spaces.
    user = request_group.user.replace(" ", "_")
    group = request_group.group.replace(" ", "_")
    return (
        f"user={user} group={group} {account}{project}jobname={job_name(spec.name, run.element)}"
        f" queue={request_group.queue} ctime={int(job.created_at)} qtime={int(job.created_at)}"
        f" etime={int(run.eligible_at)} start_count={max(1, run.start_count)}"
        f" start={int(run.started_at)} owner={user}@{spec.submit_host}"
        f" exec_host={exec_host(run.allocations)} {_resource_fields(run, spec)}"
    )


def _resource_fields(run: Run, spec: JobSpec) -> str:
    resources = with_retry(spec.resources_of(run.attempt), run.retry)
    if run.walltime_s:
        # qalter can give one element a walltime of its own.
        resources = resources | {"walltime": format_duration(run.walltime_s)}
    fields = [
        f"Resource_List.{name}={value.replace(' ', _ESCAPED_SPACE)} "
        for name, value in resources.items()
    ]
    if "nodes" in resources:
        fields.append(f"Resource_List.neednodes={resources['nodes']} ")
    return "".join(fields)


def _end_fields(run: Run, outcome: Outcome) -> str:
    slots = sum(len(allocation.slots) for allocation in run.allocations)
    usage = run.usage or Usage(outcome.at - run.started_at)
    return (
        f"session={run.session} total_execution_slots={slots}"
        f" unique_node_count={len(run.allocations)} end={int(outcome.at)}"
        f" Exit_status={outcome.exit_status} {_usage_fields(usage)}"
    )


def _usage_fields(usage: Usage) -> str:
    return (
        f"resources_used.cput={int(usage.cpu_s)} resources_used.vmem={usage.virtual_kb}kb"
        f" resources_used.walltime={format_duration(usage.walltime_s)}"
        f" resources_used.mem={usage.memory_kb}kb resources_used.energy_used=0"
    )


def log_text(event: HistoryEvent, run: Run | None) -> str:
    """Returns the event as the server's log, tracejob and `torsion why` show it."""
    text = _LOG_PHRASES[event.kind]
    if run and event.kind is HistoryKind.STARTED:
        text += f" on {exec_host(run.allocations)}"
    elif run and run.outcome and event.kind is HistoryKind.ENDED:
        text += f" with Exit_status={run.outcome.exit_status}"
    return f"{text}: {event.detail}" if event.detail else text
