"""Failed starts: whether the node or the job is to blame, and which of them then waits."""

from torsion.model.changes import HistoryKind
from torsion.model.job import Job
from torsion.model.node_fault import NodeFault
from torsion.model.run import Run, RunPhase
from torsion.pbs.escaping import counted, listed, one_line
from torsion.rules.events import LogNotice
from torsion.rules.jobs import lifecycle
from torsion.rules.nodes import node_faults, node_state
from torsion.rules.nodes.failure_records import StartFailures
from torsion.rules.state import Cluster, JobStartFailures, LiveNode
from torsion.scheduler.placement.node_exclusions import NodeAccess

_NODES_TRIED = 3
_ASIDE_S, _MOST_REPEATERS = 3, 1000
_FIRST_DEFERRAL_S, _LONGEST_DEFERRAL_S = 5, 300
# For so long after a failed start, the user's jobs prefer other nodes.
_AVOIDED_S = 600
_LONGEST_CAUSE = 1000
_SOURCE = "failed starts"


def note_good_start(cluster: Cluster, node: LiveNode, run: Run) -> None:
    node.rest_s, node.failed_jobs = 0, ()
    node.starts += 1
    if run.number in cluster.setbacks and run.phase < RunPhase.UNCONFIRMED:
        forgive(cluster, cluster.jobs[run.number])
    if job := cluster.jobs.get(run.number):
        user = job.shape.user
        if node.incidents:
            node.incidents = tuple([it for it in node.incidents if it.user != user])
        node_faults.note_mended(cluster, node, user, _SOURCE)
        if failures := node.start_failures.get(user):
            failures.pause_s, failures.repeaters = 0, ()
            failures.good_starts += 1
            # The job that failed here must still be offered the other nodes first.
            if failures.last_job not in cluster.setbacks:
                node_faults.restrict(cluster, node, user, _SOURCE, NodeAccess.OPEN)


def note_failed_start(
    cluster: Cluster, node: LiveNode, job: Job, why: str, *, unwelcome: bool = False
) -> None:
    """The job goes back into its place. Its owner stays off the node, unless the job is at fault.

    `unwelcome` means that the node lacks the user, or the user's home or group.
    """
    cluster.counts.failed_starts += 1
    setback, name = cluster.setbacks.setdefault(job.number, JobStartFailures()), node.record.name
    if setback.until is not None and setback.cause:
        return  # More elements of an array that is deferred already.
    user = job.shape.user
    failures = node.start_failures.setdefault(user, StartFailures())
    cluster.nodes_with_failed_starts[name] = node
    failures.at, failures.last_job = cluster.now.uptime, job.number
    again = user not in node.shunned and setback.nodes.get(name) == failures.good_starts
    # Other users' starts prove nothing, because a node can be broken for one user alone.
    setback.at_fault |= failures.good_starts > setback.nodes.get(name, failures.good_starts)
    if not setback.at_fault:
        node.failed_jobs = (*[it for it in node.failed_jobs if it != job.number][-1:], job.number)
    setback.nodes[name] = failures.good_starts
    setback.failures += 1
    node_faults.restrict(cluster, node, user, _SOURCE, NodeAccess.LAST_CHOICE)
    # The nodes on which no other job has failed since.
    blameless = [
        it
        for it in setback.nodes
        if it in cluster.nodes and set(cluster.nodes[it].failed_jobs) <= {job.number}
    ]
    enough = max(2, min(_NODES_TRIED, len(cluster.nodes)))
    follows_job = setback.at_fault or setback.deferrals or len(blameless) >= enough
    if name in blameless and follows_job and not _runs_elsewhere(cluster, job):
        _defer(cluster, job, setback, blameless, why)
        return
    _record_fault(cluster, node, user, why, unwelcome=unwelcome)
    _keep_off(cluster, node, user, why)
    if again and job.number not in failures.repeaters:
        failures.repeaters = (*failures.repeaters, job.number)[-_MOST_REPEATERS:]


def forgive(cluster: Cluster, job: Job) -> None:
    if (setback := cluster.setbacks.pop(job.number, None)) and setback.until is not None:
        lifecycle.line_up(cluster, job)


def bring_back_due(cluster: Cluster) -> None:
    """Just before nodes open to their users again."""
    now = cluster.now.uptime
    for name, node in list(cluster.nodes_with_failed_starts.items()):
        _review_failures(cluster, node)
        if not node.start_failures:
            del cluster.nodes_with_failed_starts[name]
    for number, setback in cluster.setbacks.items():
        if setback.until is not None and setback.until <= now:
            setback.until = None
            lifecycle.line_up(cluster, cluster.jobs[number])


def _runs_elsewhere(cluster: Cluster, job: Job) -> bool:
    """Whether it is an array of which some element has started well and is still running."""
    return any(live.began for live in cluster.runs_of.get(job.number, {}).values())


def _record_fault(
    cluster: Cluster, node: LiveNode, user: str, why: str, *, unwelcome: bool
) -> None:
    name = node.record.name
    remedy = f"see mom_logs on {name}, and repair that; it is tried again by itself"
    if unwelcome and "expired" in why:
        remedy = f"renew {user}'s account there"
    elif unwelcome and "spool" in why:
        remedy = f"{user} or root can move that output out of the spool"
    elif unwelcome:
        remedy = f"give {user} the same name and uid, the same groups and a home on every host"
    text = f"a job of {user}'s could not start on it: {one_line(why[:_LONGEST_CAUSE])}"
    node_faults.record(cluster, node, user, NodeFault(_SOURCE, text, remedy, cluster.now.wall))


def _keep_off(cluster: Cluster, node: LiveNode, user: str, why: str) -> None:
    """The node rests for everyone only if several users have failed since it last started a job."""
    if user in node.shunned:
        return
    failures = node.start_failures[user]
    if not failures.pause_s:
        failures.node_starts = node.starts
    failures.pause_s = for_s = node_state.longer_pause_s(failures.pause_s)
    failing_users = sum(
        bool(other.pause_s) and other.node_starts == node.starts
        for other in node.start_failures.values()
    )
    if failing_users >= node_faults.SEVERAL_USERS:
        node_state.rest(cluster, node, why)
        # The fault may still be those users', so others get the node first when it wakes.
        for_s = max(for_s, node.rest_s + 1)
    node_state.shun(cluster, node, user, why, for_s)


def _review_failures(cluster: Cluster, node: LiveNode) -> None:
    now = cluster.now.uptime
    for user, failures in list(node.start_failures.items()):
        if user in node.shunned and node.shunned[user][0] <= now:
            _step_aside(cluster, failures.repeaters)
        elif now - failures.at > _AVOIDED_S:
            del node.start_failures[user]
            node_faults.restrict(cluster, node, user, _SOURCE, NodeAccess.OPEN)


def _step_aside(cluster: Cluster, repeaters: tuple[int, ...]) -> None:
    """Only a job that has not failed there can show whose fault it is, so one gets a turn."""
    for number in repeaters:
        setback = cluster.setbacks.get(number)
        if setback and not (setback.until is not None and setback.cause):
            setback.until, setback.cause = cluster.now.uptime + _ASIDE_S, ""
            lifecycle.line_up(cluster, cluster.jobs[number])


def _defer(
    cluster: Cluster, job: Job, setback: JobStartFailures, nodes: list[str], why: str
) -> None:
    for_s = min(_FIRST_DEFERRAL_S << min(setback.deferrals, 16), _LONGEST_DEFERRAL_S)
    setback.until, setback.deferrals = cluster.now.uptime + for_s, setback.deferrals + 1
    times = counted(setback.failures, "time")
    others = "other jobs start" if setback.at_fault else "no other job's has"
    where = f"on {listed(nodes)}, where {others}"
    setback.cause = f"its start has failed {times}, {where}: {one_line(why)}"
    cluster.record(HistoryKind.NOTED, job, f"Job deferred for {for_s} s: {setback.cause}")
    cluster.effects.append(
        LogNotice(f"job {job.number} is deferred: {setback.cause}", warning=True)
    )
    # Its other runs, if it is an array, are no reason to start more.
    lifecycle.line_up(cluster, job)
    for name in nodes:
        node_state.clear(cluster, cluster.nodes[name], job.shape.user)
        node_faults.retract(cluster, cluster.nodes[name], job.shape.user, _SOURCE)
