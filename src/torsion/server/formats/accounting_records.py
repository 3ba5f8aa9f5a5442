"""A history entry in the words of an accounting record, and of the server's log."""

from torsion.model.changes import HistoryEvent, HistoryKind
from torsion.model.job import Job, JobSpec
from torsion.model.run import Run, Usage
from torsion.pbs.units import format_duration
from torsion.server.formats.qstat_attributes import exec_host
from torsion.server.queries.job_view import job_name

_SPACE = "\\x20"
_LOG_WORDS = {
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
    HistoryKind.NODE_SAID: "Warning from",
}


def accounting_text(
    entry: HistoryEvent, run: Run | None, stored: tuple[Job, JobSpec] | None
) -> str:
    """`stored` is needed only with a run."""
    # Readers split a record at every `;`, and a job's name may hold one.
    return _fields(entry, run, stored).replace(";", "\\x3b")


def _fields(entry: HistoryEvent, run: Run | None, stored: tuple[Job, JobSpec] | None) -> str:
    if entry.happening in (HistoryKind.QUEUED, HistoryKind.DELETED):
        return entry.detail
    if run and run.last_image and entry.happening is HistoryKind.CHECKPOINTED:
        # The job may be deleted before it runs again, and then has no end record.
        usage = run.usage or run.last_image.usage
        return _usage_text(usage.after(run.origin.usage) if run.origin else usage)
    if not (run and stored) or entry.happening not in (HistoryKind.STARTED, HistoryKind.ENDED):
        return ""
    job, spec = stored
    shape = job.shape
    account = f"account={shape.account} " if shape.account else ""
    account += f"project={spec.project} " if spec.project else ""
    # qalter can give one element a walltime of its own.
    own = {"walltime": format_duration(run.walltime_s)} if run.walltime_s else {}
    asked = spec.resources_of(run.attempt) | own
    listed = "".join(
        [f"Resource_List.{it}={text.replace(' ', _SPACE)} " for it, text in asked.items()]
    )
    if "nodes" in asked:
        listed += f"Resource_List.neednodes={asked['nodes']} "
    # Directories such as Active Directory allow spaces in names, and readers split at them.
    user, group = shape.user.replace(" ", "_"), shape.group.replace(" ", "_")
    start = (
        f"user={user} group={group} {account}jobname={job_name(spec.name, run.element)}"
        f" queue={shape.queue} ctime={int(job.created_at)} qtime={int(job.created_at)}"
        f" etime={int(run.eligible_at)} start_count={max(1, run.start_count)}"
        f" start={int(run.started_at)} owner={user}@{spec.submit_host}"
        f" exec_host={exec_host(run.allotments)} {listed}"
    )
    if entry.happening is HistoryKind.STARTED or run.outcome is None:
        return start
    slots = sum(len(allotment.slots) for allotment in run.allotments)
    usage = run.usage or Usage(run.outcome.at - run.started_at)
    return (
        f"{start}session={run.session} total_execution_slots={slots}"
        f" unique_node_count={len(run.allotments)} end={int(run.outcome.at)}"
        f" Exit_status={run.outcome.exit_status} {_usage_text(usage)}"
    )


def _usage_text(usage: Usage) -> str:
    return (
        f"resources_used.cput={int(usage.cpu_s)} resources_used.vmem={usage.virtual_kb}kb"
        f" resources_used.walltime={format_duration(usage.walltime_s)}"
        f" resources_used.mem={usage.memory_kb}kb resources_used.energy_used=0"
    )


def log_text(entry: HistoryEvent, run: Run | None) -> str:
    text = _LOG_WORDS[entry.happening]
    if run and entry.happening is HistoryKind.STARTED:
        text += f" on {exec_host(run.allotments)}"
    elif run and run.outcome and entry.happening is HistoryKind.ENDED:
        text += f" with Exit_status={run.outcome.exit_status}"
    return f"{text}: {entry.detail}" if entry.detail else text
