"""Keeping back the jobs of users whose accounts have expired or are gone.

The jobs wait and are not deleted, because the account may be renewed.
"""

from torsion.model.run import Ending, RunEnd
from torsion.rules.events import LogNotice, OwnerAccountClosed
from torsion.rules.jobs import lifecycle
from torsion.rules.runs import end_run
from torsion.rules.state import Cluster


def refuse_start(cluster: Cluster, event: OwnerAccountClosed) -> None:
    """Takes back a run whose start order was never sent, because its owner's account is closed."""
    close(cluster, event.user, event.uid, event.cause)
    node = cluster.nodes.get(event.node)
    part = node.parts.get(event.run) if node else None
    if part:
        end_run.end_part(cluster, part, RunEnd(Ending.USER_NOT_VALID, event.cause))


def close(cluster: Cluster, user: str, uid: int, why: str) -> None:
    """Notes that a user's account is closed, and takes the user's jobs out of the pending queue."""
    was_open = user not in cluster.closed_accounts
    cluster.closed_accounts[user] = (uid, why)
    if was_open:
        cluster.effects.append(LogNotice(f"{user}'s jobs cannot start: {why}", warning=True))
        _update_pending_jobs(cluster, user)


def reopen(cluster: Cluster, user: str) -> None:
    """Notes that a user's account is valid again, and lets the user's jobs start."""
    del cluster.closed_accounts[user]
    if cluster.jobs.unfinished.of(user=user):
        cluster.effects.append(LogNotice(f"{user}'s jobs may start again"))
        _update_pending_jobs(cluster, user)


def any_node_has_group(cluster: Cluster, group: str) -> bool:
    """Whether some node knows this Unix group.

    If one does, a node that lacks the group is at fault. Otherwise the group may exist only on the
    server's host.
    """
    for node in cluster.nodes.values():
        hardware = node.record.hardware
        if hardware and group in hardware.groups:
            return True
    return False


def _update_pending_jobs(cluster: Cluster, user: str) -> None:
    for job in cluster.jobs.values():
        if job.request_group.user == user and job.outcome is None:
            lifecycle.update_pending_queue(cluster, job)
