"""When mail is due. It is only noted in the history here, for the server to send from there."""

from torsion.model.changes import HistoryKind
from torsion.model.job import Job
from torsion.model.run import Run
from torsion.rules.state import Cluster

# The first letter of an entry's detail, as in `qsub -m`. What follows it is the reason.
BEGUN, ENDED, ABORTED = "b", "e", "a"
_FAILED, _FOR_ELEMENTS = "f", "j"


def why_none(cluster: Cluster) -> str:
    if is_off(cluster):
        return "the server's mail_domain is never"
    can_send = cluster.has_sendmail or cluster.server.sendmail_path
    return "" if can_send else f"{cluster.server.name} has no sendmail"


def is_off(cluster: Cluster) -> bool:
    return (cluster.server.mail_domain or "").lower() == "never"


def note_begun(cluster: Cluster, job: Job, run: Run) -> None:
    """May be called again for the same run."""
    subject = run if _is_told_of_runs(job) else job.array
    if BEGUN in job.mail_points and subject and not subject.greeted:
        subject.greeted = True
        cluster.save_job(job)
        cluster.save_run(run)
        cluster.record(HistoryKind.MAIL_DUE, run if subject is run else job, BEGUN)


def note_run_end(cluster: Cluster, job: Job, run: Run) -> None:
    assert run.outcome is not None
    status = run.outcome.exit_status or 0
    if run.session:
        note_begun(cluster, job, run)
    if _is_told_of_runs(job):
        _note_end(cluster, job, run, status, aborted=status < 0)
    elif job.array and status < 0:
        job.array.aborted = True


def note_array_end(cluster: Cluster, job: Job) -> None:
    assert job.array is not None and job.outcome is not None
    if job.starts and not _is_told_of_runs(job):
        _note_end(cluster, job, job, job.outcome.exit_status or 0, aborted=job.array.aborted)


def note_abort(cluster: Cluster, job: Job, why: str) -> None:
    if ABORTED in job.mail_points:
        cluster.record(HistoryKind.MAIL_DUE, job, ABORTED + why)


def _is_told_of_runs(job: Job) -> bool:
    """An array is one job, unless its owner asked for mail about each element."""
    return job.array is None or _FOR_ELEMENTS in job.mail_points


def _note_end(
    cluster: Cluster, job: Job, subject: Job | Run, status: int, *, aborted: bool
) -> None:
    points, comment = job.mail_points, subject.outcome.comment if subject.outcome else ""
    if aborted and ABORTED in points:
        cluster.record(HistoryKind.MAIL_DUE, subject, ABORTED + comment)
    elif ENDED in points or (status and _FAILED in points):
        cluster.record(HistoryKind.MAIL_DUE, subject, ENDED + comment)
