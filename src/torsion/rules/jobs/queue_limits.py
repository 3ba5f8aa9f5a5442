"""Limits on how many jobs may be queued."""

from torsion.model.settings import Queue
from torsion.pbs import errors
from torsion.rules.state import Cluster


class TemporaryRefusal(errors.PbsError):
    """A refusal that time alone may lift."""


def check_room(cluster: Cluster, queue: Queue, user: str, count: int, whose: str) -> None:
    """`whose` names the owner and the queue, as TORQUE's refusals do."""

    def check(limit: int | None, present: int, kind: tuple[int, str], what: str, name: str) -> None:
        if limit and present + count > limit:
            error = TemporaryRefusal if count <= limit else errors.PbsError
            text = f"{kind[1]} MSG=total number of {what} exceeds the queue limit: {whose}"
            raise error(kind[0], text, f"{name} of queue {queue.name} is {limit}")

    in_all, own = (
        cluster.jobs.unfinished.of(queue.name),
        cluster.jobs.unfinished.of(queue.name, user),
    )
    check(queue.max_queuable, in_all, errors.QUEUE_FULL, "jobs in queue", "max_queuable")
    limit = queue.max_user_queuable
    check(limit, own, errors.USERS_QUEUE_FULL, "current user's jobs", "max_user_queuable")


def check_room_on_server(cluster: Cluster, user: str, count: int) -> None:
    limit = cluster.server.max_user_queuable
    if limit and cluster.jobs.unfinished.of(user=user) + count > limit:
        detail = f"MSG=total number of current user's jobs exceeds the server limit: user {user}"
        cause = f"the server's max_user_queuable is {limit}"
        raise errors.refusal(errors.USERS_QUEUE_FULL, cause, detail=detail)
