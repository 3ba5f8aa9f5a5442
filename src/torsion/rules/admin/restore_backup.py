"""The changes that a restored backup needs before a server may start on it.

The cluster went on after the backup was taken. Job ids and run ids were given out, and jobs that
the backup shows as waiting may have run.
"""

from msgspec.structs import replace

from torsion.model.changes import Changes, HistoryEvent, HistoryKind, Snapshot
from torsion.model.job import Job, JobState
from torsion.model.states import set_state

_SKIPPED_NUMBERS = 1_000_000
_WHY_HELD = "Job held: it must not run twice, and may have run since the backup that was restored"
_UNHELD_WAITING_STATES = (JobState.QUEUED, JobState.WAITING)


def renew(snapshot: Snapshot, incarnation: str, min_job_number: int, now: float) -> Changes:
    """Returns the changes that keep ids from being given out twice, and jobs from running twice.

    They also turn scheduling off, so that an admin can look things over first.
    """
    old_server = snapshot.server
    server = replace(
        old_server,
        incarnation=incarnation,
        next_job_number=_next_job_number(old_server.next_job_number, min_job_number),
        scheduling=False,
    )
    changes = Changes(server=server)
    for run in snapshot.runs:
        # A run's id includes the incarnation, and must stay the one that its nodes know.
        run.incarnation = run.incarnation or old_server.incarnation
        changes.runs[run.number, run.attempt] = run
    for node in snapshot.nodes:
        if node.silence_s:
            changes.nodes[node.name] = replace(node, silence_s=None)
    for job in snapshot.jobs:
        if job.rerunnable is False and _is_waiting(job):
            _set_system_hold(job)
            changes.jobs[job.number] = job
            event = HistoryEvent(now, HistoryKind.NOTED, job.number, detail=_WHY_HELD)
            changes.history.append(event)
    return changes


def _next_job_number(stored_number: int, min_job_number: int) -> int:
    """Skips a million numbers at least, and rounds up to the next million."""
    lower_bound = max(stored_number + _SKIPPED_NUMBERS, min_job_number)
    return (lower_bound // _SKIPPED_NUMBERS + 1) * _SKIPPED_NUMBERS


def _is_waiting(job: Job) -> bool:
    if job.outcome:
        return False
    if job.array:
        return bool(job.array.waiting)
    return job.state is JobState.HELD or job.state in _UNHELD_WAITING_STATES


def _set_system_hold(job: Job) -> None:
    if job.array:
        job.array.hold("s", job.array.waiting)
    elif "s" not in job.holds:
        job.holds += "s"
    if job.state in _UNHELD_WAITING_STATES:
        set_state(job, JobState.HELD)
