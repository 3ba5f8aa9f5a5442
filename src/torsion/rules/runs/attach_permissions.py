"""Who may be put through to a running job or a host, and which files a courier may touch."""

from torsion.model.delivery import Delivery
from torsion.model.job import SERVER_HOST, Job, JobBody, JobSpec, JobState
from torsion.model.run import Run, RunId, RunPhase
from torsion.pbs import errors, output_paths
from torsion.pbs.environment import split_variables
from torsion.pbs.ids import JobRef
from torsion.protocol.replies import Connected
from torsion.protocol.requests import AttachToJob, ReadOutput, TransferFiles
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.rules.explain import pending_reason
from torsion.rules.runs import output_location
from torsion.rules.state import Cluster, LiveNode, LiveRun, RunPart


def part_to_reach(
    cluster: Cluster, caller: Caller, request: AttachToJob, job: Job, ref: JobRef, spec: JobSpec
) -> RunPart | str:
    """The part, or why it cannot be reached yet. Not even a manager may: it runs as its owner."""
    live = cluster.live_run(job.number, ref.element)
    inside = live and _part_named(cluster, live, caller.via)
    if not (permissions.owns(caller, job) or (inside and caller.user == job.shape.user)):
        raise errors.refusal(errors.UNAUTHORIZED, "only a job's owner may start tasks in it")
    if request.terminal and not spec.interactive:
        raise errors.refusal(errors.BAD_REQUEST, "the job is not interactive")
    if request.terminal and job.state in (JobState.QUEUED, JobState.HELD):
        return pending_reason.why_waiting(cluster, job, job.holds, throttled=False)
    # A process that was restored from an image still has its first run's variables.
    stale = live and not live.record.origin and request.attempt not in (None, live.record.attempt)
    if not live or live.record.outcome or stale:
        raise errors.refusal(errors.BAD_STATE, "the job is not running")
    if not live.record.launched:
        return pending_reason.about_run(cluster, live)
    wanted = request.node or live.record.allotments[0].node
    # MPI libraries drop the domain, which is usually the first node's too.
    domain = live.record.allotments[0].node.partition(".")[2]
    for name in (wanted, f"{wanted}.{domain}"):
        if part := _part_named(cluster, live, name):
            return part
    for part in live.parts.values():
        if part.node.record.name.partition(".")[0] == wanted:
            return part
    raise errors.refusal(errors.BAD_REQUEST, f"{wanted[:100]} is not one of the job's nodes")


def _part_named(cluster: Cluster, live: LiveRun, name: str) -> RunPart | None:
    """A wide job calls each of its nodes, so this must not search through them."""
    node = cluster.nodes.get(name)
    return node.parts.get(cluster.run_id(live.record)) if node else None


def host_to_inspect(cluster: Cluster, caller: Caller, name: str) -> LiveNode:
    permissions.require(caller, manager=False)
    by_short_name = (host for full, host in cluster.hosts.items() if full.partition(".")[0] == name)
    if host := cluster.hosts.get(name) or next(by_short_name, None):
        return host
    raise errors.refusal(errors.UNKNOWN_NODE, detail="MSG=cannot locate specified node")


def delivery_of(cluster: Cluster, node: str, number: int, attempt: int) -> Delivery | None:
    found = cluster.deliveries.get(node, {}).get(Delivery(node, number, None, attempt).key)
    return found[0] if found else None


def errand(
    cluster: Cluster,
    caller: Caller,
    request: TransferFiles,
    job: Job,
    body: JobBody,
    ended: Run | None,
) -> Connected:
    """The paths come from the job's record, never from its node. `ended` awaits delivery."""
    node, spec = cluster.nodes.get(request.node), body.spec
    part = node and _part_on(cluster, node, job.number, request.attempt)
    run = part.live.record if part and not part.rank else ended
    if not run or caller.user != spec.user or caller.via not in (request.node, SERVER_HOST):
        raise errors.refusal(errors.UNAUTHORIZED, "only a run's first node may send its files")
    if run is not ended and run.phase is RunPhase.DISOWNED and run.outcome is None:
        raise errors.refusal(errors.BAD_STATE, "the job was requeued")
    files = files_of(cluster, job, run, body)
    paths = {key: path for key, (host, path) in files.items() if host == request.host}
    if not paths:
        raise errors.refusal(errors.UNAUTHORIZED, "the job has no files on that host")
    # A restart's output begins with all that was delivered before.
    return Connected(paths, spec.umask, 1 if run.origin else run.start_count)


def _part_on(cluster: Cluster, node: LiveNode, number: int, attempt: int) -> RunPart | None:
    found = node.parts.get(RunId(cluster.server.incarnation, number, attempt))
    restored = (
        it for run, it in node.parts.items() if (run.number, run.attempt) == (number, attempt)
    )
    return found or next(restored, None)


def reading(
    cluster: Cluster, caller: Caller, request: ReadOutput, job: Job, run: Run | None, body: JobBody
) -> tuple[str, Connected]:
    """Which host to ask for a job's output, and the errand."""
    if not permissions.owns(caller, job):
        raise errors.refusal(errors.UNAUTHORIZED, "only a job's owner may read its output")
    if body.spec.interactive:
        raise errors.refusal(errors.BAD_REQUEST, "an interactive job's output is on its terminal")
    if run is None:
        raise errors.refusal(errors.BAD_STATE, "it has not run")
    files = files_of(cluster, job, run, body)
    key = request.stream if request.stream in files else "e" if request.stream == "o" else "o"
    host, path = files[key]
    if request.spooled:
        stem = output_location.spool_stem(cluster, run, body.spec.user)
        host, path = run.allotments[0].node, stem + output_paths.SPOOL_SUFFIXES[key]
    else:
        path += run.output_suffixes.get(key, b"")
    return host, Connected({request.stream: path})


def files_of(cluster: Cluster, job: Job, run: Run, body: JobBody) -> dict[str, tuple[str, bytes]]:
    spec, job_id, node = body.spec, cluster.job_id(job, run.element), run.allotments[0].node
    naming = output_paths.naming_variables(
        spec.user, spec.name, job_id, run.element, job.shape.queue, node
    )
    return output_paths.remote_paths(spec, run.element, naming, split_variables(body.variables))
