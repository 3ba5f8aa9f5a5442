"""Deciding when mail about a job is due.

These rules only add an event to the job's history. The server's mailer sends the mail from there.
"""

from torsion.model.changes import HistoryKind
from torsion.model.job import Job
from torsion.model.run import Run
from torsion.rules.state import Cluster

# The mail points of `qsub -m`. An event's detail is one of the first three, followed by the reason.
BEGUN = "b"
ENDED = "e"
ABORTED = "a"
_FAILED = "f"
_FOR_ELEMENTS = "j"


def why_none(cluster: Cluster) -> str:
    """Says why the server sends no mail. The text is empty if it does send mail."""
    if is_off(cluster):
        return "the server's mail_domain is never"
    can_send = cluster.has_sendmail or cluster.server.sendmail_path
    return "" if can_send else f"{cluster.server.name} has no sendmail"


def is_off(cluster: Cluster) -> bool:
    """Whether an admin has turned mail off."""
    return (cluster.server.mail_domain or "").lower() == "never"


def note_begun(cluster: Cluster, job: Job, run: Run) -> None:
    """Notes that a run has begun. A second call for the same run does nothing."""
    subject = run if _mails_each_run(job) else job.array
    if BEGUN in job.mail_points and subject and not subject.begin_mail_sent:
        subject.begin_mail_sent = True
        cluster.save_job(job)
        cluster.save_run(run)
        cluster.record(HistoryKind.MAIL_DUE, run if subject is run else job, BEGUN)


def note_run_end(cluster: Cluster, job: Job, run: Run) -> None:
    assert run.outcome is not None
    status = run.outcome.exit_status or 0
    if run.session:
        # A short run may end before the server has heard that it began.
        note_begun(cluster, job, run)
    if _mails_each_run(job):
        _note_end(cluster, job, run, status, aborted=status < 0)
    elif job.array and status < 0:
        job.array.aborted = True


def note_array_end(cluster: Cluster, job: Job) -> None:
    assert job.array is not None and job.outcome is not None
    if job.starts and not _mails_each_run(job):
        _note_end(cluster, job, job, job.outcome.exit_status or 0, aborted=job.array.aborted)


def note_abort(cluster: Cluster, job: Job, why: str) -> None:
    if ABORTED in job.mail_points:
        cluster.record(HistoryKind.MAIL_DUE, job, ABORTED + why)


def _mails_each_run(job: Job) -> bool:
    """Whether mail is about each run. Mail is about a whole array, unless `-m j` was given."""
    return job.array is None or _FOR_ELEMENTS in job.mail_points


def _note_end(
    cluster: Cluster, job: Job, subject: Job | Run, status: int, *, aborted: bool
) -> None:
    points = job.mail_points
    comment = subject.outcome.comment if subject.outcome else ""
    if aborted and ABORTED in points:
        cluster.record(HistoryKind.MAIL_DUE, subject, ABORTED + comment)
    elif ENDED in points or (status and _FAILED in points):
        cluster.record(HistoryKind.MAIL_DUE, subject, ENDED + comment)
