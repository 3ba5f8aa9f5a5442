"""Users whose accounts have expired or are gone. Their jobs wait, in case the account returns."""

from torsion.model.run import Ending, RunEnd
from torsion.rules.events import LogNotice, OwnerAccountClosed
from torsion.rules.jobs import lifecycle
from torsion.rules.runs import end_run
from torsion.rules.state import Cluster


def refuse_start(cluster: Cluster, event: OwnerAccountClosed) -> None:
    """The order was never sent, so its run has not begun."""
    close(cluster, event.user, event.uid, event.cause)
    node = cluster.nodes.get(event.node)
    if part := node and node.parts.get(event.run):
        end_run.end_part(cluster, part, RunEnd(Ending.UNWELCOME, event.cause))


def close(cluster: Cluster, user: str, uid: int, why: str) -> None:
    is_news = user not in cluster.closed_accounts
    cluster.closed_accounts[user] = (uid, why)
    if is_news:
        cluster.effects.append(LogNotice(f"{user}'s jobs cannot start: {why}", warning=True))
        _line_up_jobs(cluster, user)


def reopen(cluster: Cluster, user: str) -> None:
    del cluster.closed_accounts[user]
    if cluster.jobs.unfinished.of(user=user):
        cluster.effects.append(LogNotice(f"{user}'s jobs may start again"))
        _line_up_jobs(cluster, user)


def is_on_a_node(cluster: Cluster, group: str) -> bool:
    """Then a node that lacks the group is at fault. Otherwise it may be the server's alone."""
    hardware = (node.record.hardware for node in cluster.nodes.values())
    return any(each and group in each.groups for each in hardware)


def _line_up_jobs(cluster: Cluster, user: str) -> None:
    for job in cluster.jobs.values():
        if job.shape.user == user and job.outcome is None:
            lifecycle.line_up(cluster, job)
