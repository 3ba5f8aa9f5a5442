"""What must change in a backup before a server may start on it."""

from msgspec.structs import replace

from torsion.model.changes import Changes, HistoryEvent, HistoryKind, Snapshot
from torsion.model.job import JobState
from torsion.model.states import set_state

_SKIPPED_NUMBERS = 1_000_000
_DOUBT = "Job held: it must not run twice, and may have run since the backup that was restored"


def renew(snapshot: Snapshot, incarnation: str, least_number: int, now: float) -> Changes:
    """Ids and runs may have been given out since it was taken. None may be given out again."""
    earlier = snapshot.server
    number = (
        max(earlier.next_job_number + _SKIPPED_NUMBERS, least_number) // _SKIPPED_NUMBERS + 1
    ) * _SKIPPED_NUMBERS
    changes = Changes(
        server=replace(earlier, incarnation=incarnation, next_job_number=number, scheduling=False)
    )
    for run in snapshot.runs:
        run.incarnation = run.incarnation or earlier.incarnation
        changes.runs[run.number, run.attempt] = run
    for node in snapshot.nodes:
        if node.silence_s:
            changes.nodes[node.name] = replace(node, silence_s=None)
    for job in snapshot.jobs:
        waiting = job.array.waiting if job.array else job.state in "QHW"
        if job.rerunnable is not False or not waiting or job.outcome:
            continue
        if job.array:
            job.array.hold("s", job.array.waiting)
        else:
            job.holds += "" if "s" in job.holds else "s"
        if job.state in "QW":
            set_state(job, JobState.HELD)
        changes.jobs[job.number] = job
        changes.history.append(HistoryEvent(now, HistoryKind.NOTED, job.number, detail=_DOUBT))
    return changes
