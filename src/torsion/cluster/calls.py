"""Who may be put through to a running job or a host, and which files a courier may touch."""

from torsion.cluster import reasons, rights
from torsion.cluster.events import Caller
from torsion.cluster.state import Cluster, LiveNode, Part
from torsion.model.job import SERVER_HOST, Body, Job, JobState, Spec
from torsion.model.run import RunId, RunPhase
from torsion.pbs import errors, streams
from torsion.pbs.ids import JobRef
from torsion.pbs.variables import split_variables
from torsion.wire.requests import Connected, Reach, Send


def part_to_reach(
    cluster: Cluster, caller: Caller, request: Reach, job: Job, ref: JobRef, spec: Spec
) -> Part | str:
    """The part, or why it cannot be reached yet. Not even a manager may: it runs as its owner."""
    live = cluster.live_run(job.number, ref.element)
    inside = live and any(it.node == caller.via for it in live.record.allotments)
    if not (rights.owns(caller, job) or (inside and caller.user == job.shape.user)):
        raise errors.refusal(errors.UNAUTHORIZED, "only a job's owner may start tasks in it")
    if request.terminal and not spec.interactive:
        raise errors.refusal(errors.BAD_REQUEST, "the job is not interactive")
    if request.terminal and job.state in (JobState.QUEUED, JobState.HELD):
        return reasons.why_waiting(cluster, job, job.holds, throttled=False)
    # A process that was restored from an image still has its first run's variables.
    stale = live and not live.record.origin and request.attempt not in (None, live.record.attempt)
    if not live or live.record.outcome or stale:
        raise errors.refusal(errors.BAD_STATE, "the job is not running")
    if not live.record.launched:
        return reasons.about_run(cluster, live)
    wanted = request.node or live.record.allotments[0].node
    parts = {part.node.record.name: part for part in live.parts.values()}
    by_short_name = (part for name, part in parts.items() if name.partition(".")[0] == wanted)
    if part := parts.get(wanted) or next(by_short_name, None):
        return part
    raise errors.refusal(errors.BAD_REQUEST, f"{wanted[:100]} is not one of the job's nodes")


def host_to_inspect(cluster: Cluster, caller: Caller, name: str) -> LiveNode:
    rights.require(caller, manager=False)
    by_short_name = (host for full, host in cluster.hosts.items() if full.partition(".")[0] == name)
    if host := cluster.hosts.get(name) or next(by_short_name, None):
        return host
    raise errors.refusal(errors.UNKNOWN_NODE, detail="MSG=cannot locate specified node")


def errand(cluster: Cluster, caller: Caller, request: Send, job: Job, body: Body) -> Connected:
    """The paths come from the job's record, never from its node."""
    node, spec = cluster.nodes.get(request.node), body.spec
    part = node and node.parts.get(RunId(cluster.server.incarnation, job.number, request.attempt))
    own = caller.user == spec.user and caller.via in (request.node, SERVER_HOST)
    if not part or part.rank or not own:
        raise errors.refusal(errors.UNAUTHORIZED, "only a run's first node may send its files")
    run = part.live.record
    if run.phase is RunPhase.DISOWNED and run.outcome is None:
        raise errors.refusal(errors.BAD_STATE, "the job was requeued")
    job_id = cluster.job_id(job, run.element)
    known = (
        streams.naming_variables(
            spec.user, spec.name, job_id, run.element, job.shape.queue, request.node
        ),
        split_variables(body.variables),
    )
    paths = {
        key: path
        for key, (host, path) in streams.remote_paths(spec, run.element, *known).items()
        if host == request.host
    }
    if not paths:
        raise errors.refusal(errors.UNAUTHORIZED, "the job has no files on that host")
    # A restart's output begins with all that was delivered before.
    return Connected(paths, spec.umask, 1 if run.origin else run.start_count)
