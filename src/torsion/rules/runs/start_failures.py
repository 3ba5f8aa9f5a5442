"""Failed starts: whether the node or the job is to blame, and which of the two then waits.

The node is blamed first, and the job's owner is excluded from it for a while. If the failure
follows the job to other nodes, or other jobs start where it failed, the job is deferred instead.
"""

from torsion.model.changes import HistoryKind
from torsion.model.job import Job
from torsion.model.node_fault import NodeFault
from torsion.model.run import Run, RunPhase
from torsion.pbs.escaping import counted, listed, one_line
from torsion.rules.events import LogNotice
from torsion.rules.jobs import lifecycle
from torsion.rules.nodes import node_faults, node_state
from torsion.rules.state import Cluster
from torsion.rules.tables.failures import StartFailures
from torsion.rules.tables.hosts import LiveNode
from torsion.rules.tables.jobs import JobStartFailures
from torsion.scheduler.placement.node_exclusions import NodeAccess

# A job that fails on this many nodes, where no other job fails, is to blame itself.
_NODES_TRIED = 3
# For this long a job that keeps failing on a node lets other jobs try that node first.
_YIELD_S = 3
_MAX_REPEATERS = 1000
_FIRST_DEFERRAL_S = 5
_MAX_DEFERRAL_S = 300
# For this long after a failed start on a node, the user's jobs prefer other nodes.
_AVOIDED_S = 600
_MAX_CAUSE_LENGTH = 1000
# The name of this module's evidence among a node's faults and restrictions.
_SOURCE = "failed starts"


def note_good_start(cluster: Cluster, node: LiveNode, run: Run) -> None:
    """Clears the evidence against a node, and against the job that has started on it."""
    node.back_off_s = 0
    node.failed_jobs = ()
    node.starts += 1
    if run.number in cluster.jobs.start_failures and run.phase < RunPhase.UNCONFIRMED:
        forget_failures(cluster, cluster.jobs[run.number])
    job = cluster.jobs.get(run.number)
    if job is None:
        return
    user = job.request_group.user
    if node.incidents:
        node.incidents = tuple([incident for incident in node.incidents if incident.user != user])
    node_faults.note_repaired(cluster, node, user, _SOURCE)
    if user_failures := node.start_failures.get(user):
        user_failures.pause_s = 0
        user_failures.repeaters = ()
        user_failures.good_starts += 1
        # The job that failed here must still be offered the other nodes first.
        if user_failures.last_job not in cluster.jobs.start_failures:
            node_faults.restrict(cluster, node, user, _SOURCE, NodeAccess.OPEN)


def note_failed_start(
    cluster: Cluster, node: LiveNode, job: Job, why: str, *, is_invalid_user: bool = False
) -> None:
    """Excludes the job's owner from the node for a while, or defers the job if it is to blame.

    The job keeps its place in the queue. `is_invalid_user` means that the node lacks the user, or
    the user's home directory or group.
    """
    cluster.counts.failed_starts += 1
    job_failures = cluster.jobs.start_failures.setdefault(job.number, JobStartFailures())
    if _is_deferred_for_cause(job_failures):
        return  # This is one more element of an array that is deferred already.
    name, user = node.record.name, job.request_group.user
    user_failures = node.start_failures.setdefault(user, StartFailures())
    is_repeat = (
        user not in node.excluded_users
        and job_failures.nodes.get(name) == user_failures.good_starts
    )
    _count_failure(cluster, node, job, job_failures, user_failures)
    node_faults.restrict(cluster, node, user, _SOURCE, NodeAccess.LAST_CHOICE)
    blameless_nodes = _blameless_nodes(cluster, job, job_failures)
    if name in blameless_nodes and _is_job_to_blame(cluster, job, job_failures, blameless_nodes):
        _defer(cluster, job, job_failures, blameless_nodes, why)
        return
    _record_fault(cluster, node, user, why, is_invalid_user=is_invalid_user)
    _exclude_user(cluster, node, user, why)
    if is_repeat and job.number not in user_failures.repeaters:
        user_failures.repeaters = (*user_failures.repeaters, job.number)[-_MAX_REPEATERS:]


def forget_failures(cluster: Cluster, job: Job) -> None:
    """Forgets a job's failed starts, and ends its deferral."""
    failures = cluster.jobs.start_failures.pop(job.number, None)
    if failures and failures.until is not None:
        lifecycle.update_pending_queue(cluster, job)


def expire(cluster: Cluster) -> None:
    """Forgets old failures and ends deferrals. Call it just before users' exclusions are ended."""
    for node in list(cluster.hosts.with_failed_starts.values()):
        _review_failures(cluster, node)
        if not node.start_failures:
            cluster.hosts.with_failed_starts.discard(node)
    for number, failures in cluster.jobs.start_failures.items():
        if failures.until is not None and failures.until <= cluster.now.uptime:
            failures.until = None
            lifecycle.update_pending_queue(cluster, cluster.jobs[number])


def _count_failure(
    cluster: Cluster,
    node: LiveNode,
    job: Job,
    job_failures: JobStartFailures,
    user_failures: StartFailures,
) -> None:
    name, good_starts = node.record.name, user_failures.good_starts
    cluster.hosts.with_failed_starts.add(node)
    user_failures.at = cluster.now.uptime
    user_failures.last_job = job.number
    # Only the owner's own starts count, because a node can be broken for one user alone.
    if good_starts > job_failures.nodes.get(name, good_starts):
        job_failures.at_fault = True
    if not job_failures.at_fault:
        other_jobs = [number for number in node.failed_jobs if number != job.number]
        node.failed_jobs = (*other_jobs[-1:], job.number)
    job_failures.nodes[name] = good_starts
    job_failures.failures += 1


def _is_deferred_for_cause(failures: JobStartFailures) -> bool:
    """Whether the job is deferred, and is not merely letting other jobs go first."""
    return failures.until is not None and bool(failures.cause)


def _blameless_nodes(cluster: Cluster, job: Job, failures: JobStartFailures) -> list[str]:
    """Returns the nodes on which this job has failed, and no other job has failed since."""
    known = [name for name in failures.nodes if name in cluster.nodes]
    return [name for name in known if set(cluster.nodes[name].failed_jobs) <= {job.number}]


def _is_job_to_blame(
    cluster: Cluster, job: Job, failures: JobStartFailures, blameless_nodes: list[str]
) -> bool:
    enough_nodes = max(2, min(_NODES_TRIED, len(cluster.nodes)))
    if not (failures.at_fault or failures.deferrals or len(blameless_nodes) >= enough_nodes):
        return False
    # An array is not to blame while another of its elements is running well.
    return not any(live.began for live in cluster.runs.of(job.number).values())


def _record_fault(
    cluster: Cluster, node: LiveNode, user: str, why: str, *, is_invalid_user: bool
) -> None:
    if not is_invalid_user:
        remedy = (
            f"see mom_logs on {node.record.name}, and repair the cause;"
            " the server tries the node again by itself"
        )
    elif "expired" in why:
        remedy = f"renew {user}'s account there"
    elif "spool" in why:
        remedy = f"{user} or root can move that output out of the spool"
    else:
        remedy = (
            f"give {user} the same name and uid, the same groups and a home directory on every host"
        )
    text = f"a job of {user}'s could not start on it: {one_line(why[:_MAX_CAUSE_LENGTH])}"
    node_faults.record(cluster, node, user, NodeFault(_SOURCE, text, remedy, cluster.now.wall))


def _exclude_user(cluster: Cluster, node: LiveNode, user: str, why: str) -> None:
    """Keeps a user's jobs off a node for a while, and each time for longer.

    The node backs off from all work only if several users have failed since it last started a job.
    """
    if user in node.excluded_users:
        return
    failures = node.start_failures[user]
    if not failures.pause_s:
        failures.node_starts = node.starts
    failures.pause_s = excluded_s = node_state.longer_pause_s(failures.pause_s)
    failing_users = sum(
        bool(other.pause_s) and other.node_starts == node.starts
        for other in node.start_failures.values()
    )
    if failing_users >= node_faults.SEVERAL_USERS:
        node_state.back_off(cluster, node, why)
        # The fault may still lie with those users, so others get the node first after its back-off.
        excluded_s = max(excluded_s, node.back_off_s + 1)
    node_state.exclude_user(cluster, node, user, why, excluded_s)


def _review_failures(cluster: Cluster, node: LiveNode) -> None:
    now = cluster.now.uptime
    for user, failures in list(node.start_failures.items()):
        exclusion_is_ending = user in node.excluded_users and node.excluded_users[user][0] <= now
        if exclusion_is_ending:
            _yield_to_other_jobs(cluster, failures.repeaters)
        elif now - failures.at > _AVOIDED_S:
            del node.start_failures[user]
            node_faults.restrict(cluster, node, user, _SOURCE, NodeAccess.OPEN)


def _yield_to_other_jobs(cluster: Cluster, repeaters: tuple[int, ...]) -> None:
    """Briefly takes the jobs that keep failing on a node out of the pending queue.

    Only a job that has not failed there can show whose fault it is, so such a job gets a turn.
    """
    for number in repeaters:
        failures = cluster.jobs.start_failures.get(number)
        if failures and not _is_deferred_for_cause(failures):
            failures.until = cluster.now.uptime + _YIELD_S
            failures.cause = ""
            lifecycle.update_pending_queue(cluster, cluster.jobs[number])


def _defer(
    cluster: Cluster, job: Job, failures: JobStartFailures, node_names: list[str], why: str
) -> None:
    """Takes a job out of the pending queue for a while, and clears the nodes that it failed on."""
    deferred_s = min(_FIRST_DEFERRAL_S << min(failures.deferrals, 16), _MAX_DEFERRAL_S)
    failures.until = cluster.now.uptime + deferred_s
    failures.deferrals += 1
    times = counted(failures.failures, "time")
    others = "other jobs start" if failures.at_fault else "no other job has failed to start"
    where = f"on {listed(node_names)}, where {others}"
    failures.cause = f"its start has failed {times}, {where}: {one_line(why)}"
    cluster.record(HistoryKind.NOTED, job, f"Job deferred for {deferred_s} s: {failures.cause}")
    text = f"job {job.number} is deferred: {failures.cause}"
    cluster.effects.append(LogNotice(text, warning=True))
    # An array leaves the pending queue too, whatever its other elements are doing.
    lifecycle.update_pending_queue(cluster, job)
    for name in node_names:
        node_state.clear(cluster, cluster.nodes[name], job.request_group.user)
        node_faults.retract(cluster, cluster.nodes[name], job.request_group.user, _SOURCE)
