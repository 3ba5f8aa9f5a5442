"""Limits on how many jobs may be queued. Each check raises JobRefused."""

from torsion.model.job import Job, JobSpec
from torsion.model.job_refusal import JobRefused, Reason
from torsion.model.settings import Queue
from torsion.rules.state import Cluster


def check_capacity(cluster: Cluster, job: Job, spec: JobSpec, queue: Queue) -> None:
    """Checks that the queue can hold this job too. Each element of an array counts as a job."""

    def check(reason: Reason, setting: str, limit: int, present: int) -> None:
        if present + job.unfinished > limit:
            cause = f"{setting} of queue {queue.name} is {limit}"
            raise refusal_by_queue(reason, spec, queue, cause, temporary=job.unfinished <= limit)

    if queue.max_queuable:
        present = cluster.jobs.unfinished.of(queue.name)
        check(Reason.QUEUE_FULL, "max_queuable", queue.max_queuable, present)
    if queue.max_user_queuable:
        present = cluster.jobs.unfinished.of(queue.name, spec.user)
        check(Reason.USER_LIMIT_IN_QUEUE, "max_user_queuable", queue.max_user_queuable, present)


def check_server_capacity(cluster: Cluster, user: str, count: int) -> None:
    limit = cluster.server.max_user_queuable
    if limit and cluster.jobs.unfinished.of(user=user) + count > limit:
        cause = f"the server's max_user_queuable is {limit}"
        raise JobRefused(Reason.USER_LIMIT_ON_SERVER, "", cause, user=user)


def refusal_by_queue(
    reason: Reason,
    spec: JobSpec,
    queue: Queue,
    cause: str,
    *,
    field: str = "",
    temporary: bool = False,
    **facts: str,
) -> JobRefused:
    """Returns a refusal whose facts say which queue refuses whose job."""
    facts |= {"user": spec.user, "host": spec.submit_host, "queue": queue.name}
    return JobRefused(reason, field, cause, temporary=temporary, **facts)
