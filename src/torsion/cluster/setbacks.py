"""Failed starts: whether the node or the job is to blame, and which of them then waits."""

from torsion.cluster import jobs, service
from torsion.cluster.events import Notice
from torsion.cluster.state import Cluster, LiveNode, Setback
from torsion.model.job import Job
from torsion.model.records import Happening
from torsion.model.run import Run, RunPhase
from torsion.pbs.text import counted, listed, one_line

_NODES_TRIED = 3
_ASIDE_S, _MOST_REPEATERS = 3, 1000
_FIRST_DEFERRAL_S, _LONGEST_DEFERRAL_S = 5, 300


def note_good_start(cluster: Cluster, node: LiveNode, run: Run) -> None:
    node.rest_s, node.failed_jobs, node.repeaters = 0, (), ()
    node.starts += 1
    if node.incidents and (job := cluster.jobs.get(run.number)):
        node.incidents = tuple([it for it in node.incidents if it.user != job.shape.user])
    if run.number in cluster.setbacks and run.phase < RunPhase.UNCONFIRMED:
        forgive(cluster, cluster.jobs[run.number])


def note_failed_start(cluster: Cluster, node: LiveNode, job: Job, why: str) -> None:
    """The job goes back into its place and the node rests, unless the fault is the job's."""
    cluster.counts.failed_starts += 1
    setback, name = cluster.setbacks.setdefault(job.number, Setback()), node.record.name
    if setback.until is not None and setback.cause:
        return  # More elements of an array that is deferred already.
    again = node.resting_until is None and setback.nodes.get(name) == node.starts
    setback.at_fault |= node.starts > setback.nodes.get(name, node.starts)
    if not setback.at_fault:
        node.failed_jobs = (*[it for it in node.failed_jobs if it != job.number][-1:], job.number)
    setback.nodes[name] = node.starts
    setback.failures += 1
    # The nodes on which no other job has failed since.
    blameless = [
        it
        for it in setback.nodes
        if it in cluster.nodes and set(cluster.nodes[it].failed_jobs) <= {job.number}
    ]
    enough = max(2, min(_NODES_TRIED, len(cluster.nodes)))
    if name in blameless and (setback.at_fault or setback.deferrals or len(blameless) >= enough):
        _defer(cluster, job, setback, blameless, why)
        return
    service.rest(cluster, node, why)
    # The fault may be the user's, so others get the node first when it wakes.
    service.shun(cluster, node, job.shape.user, why, node.rest_s + 1)
    if again and job.number not in node.repeaters:
        node.repeaters = (*node.repeaters, job.number)[-_MOST_REPEATERS:]


def forgive(cluster: Cluster, job: Job) -> None:
    if (setback := cluster.setbacks.pop(job.number, None)) and setback.until is not None:
        jobs.line_up(cluster, job)


def bring_back_due(cluster: Cluster) -> None:
    """Just before rested nodes wake."""
    for node in cluster.nodes.values():
        if node.resting_until is not None and node.resting_until <= cluster.now.uptime:
            _step_aside(cluster, node)
    for number, setback in cluster.setbacks.items():
        if setback.until is not None and setback.until <= cluster.now.uptime:
            setback.until = None
            jobs.line_up(cluster, cluster.jobs[number])


def _step_aside(cluster: Cluster, node: LiveNode) -> None:
    """Only a job that has not failed there can show whose fault it is, so one gets a turn."""
    for number in node.repeaters:
        setback = cluster.setbacks.get(number)
        if setback and not (setback.until is not None and setback.cause):
            setback.until, setback.cause = cluster.now.uptime + _ASIDE_S, ""
            jobs.line_up(cluster, cluster.jobs[number])


def _defer(cluster: Cluster, job: Job, setback: Setback, nodes: list[str], why: str) -> None:
    for_s = min(_FIRST_DEFERRAL_S << min(setback.deferrals, 16), _LONGEST_DEFERRAL_S)
    setback.until, setback.deferrals = cluster.now.uptime + for_s, setback.deferrals + 1
    times = counted(setback.failures, "time")
    others = "other jobs start" if setback.at_fault else "no other job's has"
    where = f"on {listed(nodes)}, where {others}"
    setback.cause = f"its start has failed {times}, {where}: {one_line(why)}"
    cluster.record(Happening.NOTED, job, f"Job deferred for {for_s} s: {setback.cause}")
    cluster.effects.append(Notice(f"job {job.number} is deferred: {setback.cause}", warning=True))
    # Its other runs, if it is an array, are no reason to start more.
    jobs.line_up(cluster, job)
    for name in nodes:
        service.clear(cluster, cluster.nodes[name], job.shape.user)
