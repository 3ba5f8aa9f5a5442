"""Who may open a stream to a running job or a host, and which files a transfer may touch."""

from typing import NamedTuple

from torsion.model.job import SERVER_HOST, Job, JobBody, JobSpec, JobState
from torsion.model.run import Run, RunId, RunPhase
from torsion.pbs import errors
from torsion.pbs.ids import JobRef
from torsion.protocol.replies import Connected
from torsion.protocol.requests import AttachToJob, ReadOutput, TransferFiles
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.rules.explain import pending_reason
from torsion.rules.runs import output_location
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode
from torsion.rules.tables.runs import LiveRun, RunPart


class NotYetRunning(NamedTuple):
    """The job cannot be attached to yet, but the caller may wait for it."""

    reason: str


def part_to_attach_to(
    cluster: Cluster, caller: Caller, request: AttachToJob, job: Job, ref: JobRef, spec: JobSpec
) -> RunPart | NotYetRunning:
    """Returns the part of a job that an attach request is for. Raises PbsError if it is refused.

    Not even a manager may attach to another user's job, because the task would run as that user.
    """
    live = cluster.live_run(job.number, ref.element)
    is_from_jobs_node = live is not None and _part_named(cluster, live, caller.via) is not None
    if not (
        permissions.owns(caller, job)
        or (is_from_jobs_node and caller.user == job.request_group.user)
    ):
        raise errors.refusal(errors.UNAUTHORIZED, "only a job's owner may start tasks in it")
    if request.terminal and not spec.interactive:
        raise errors.refusal(errors.BAD_REQUEST, "the job is not interactive")
    if request.terminal and job.state in (JobState.QUEUED, JobState.HELD):
        return NotYetRunning(pending_reason.why_waiting(cluster, job, job.holds, throttled=False))
    if live is None or live.record.outcome or _is_from_earlier_run(request, live.record):
        raise errors.refusal(errors.BAD_STATE, "the job is not running")
    if not live.record.launched:
        return NotYetRunning(pending_reason.about_run(cluster, live))
    return _find_part(cluster, live, request.node or live.record.allocations[0].node)


def host_to_inspect(cluster: Cluster, caller: Caller, name: str) -> LiveNode:
    """Returns the host that an operator names to momctl, by its full or its short name."""
    permissions.require(caller, manager=False)
    if host := cluster.hosts.get(name):
        return host
    for full_name, host in cluster.hosts.items():
        if _short_name(full_name) == name:
            return host
    raise errors.refusal(errors.UNKNOWN_NODE, detail="MSG=cannot locate specified node")


def allow_transfer(
    cluster: Cluster,
    caller: Caller,
    request: TransferFiles,
    job: Job,
    body: JobBody,
    ended_run: Run | None,
) -> Connected:
    """Returns the files that a run's first node may copy to or from a host, or raises PbsError.

    The paths come from the job's record, and never from the node. `ended_run` is the run if it is
    over and its output awaits delivery.
    """
    spec = body.spec
    part = _part_on(cluster, request.node, job.number, request.attempt)
    run = part.live.record if part and part.rank == 0 else ended_run
    if not run or caller.user != spec.user or caller.via not in (request.node, SERVER_HOST):
        raise errors.refusal(errors.UNAUTHORIZED, "only a run's first node may send its files")
    if run is not ended_run and run.phase is RunPhase.DISOWNED and run.outcome is None:
        raise errors.refusal(errors.BAD_STATE, "the job was requeued")
    files = output_location.destinations(cluster, job, run, body)
    paths = {key: path for key, (host, path) in files.items() if host == request.host}
    if not paths:
        raise errors.refusal(errors.UNAUTHORIZED, "the job has no files on that host")
    # The output of a restart begins with all that was delivered before, so it counts as the first.
    return Connected(paths, spec.umask, 1 if run.origin else run.start_count)


def allow_reading_output(
    cluster: Cluster, caller: Caller, request: ReadOutput, job: Job, run: Run | None, body: JobBody
) -> tuple[str, Connected]:
    """Returns the host that has a job's output and the file to read there, or raises PbsError."""
    if not permissions.owns(caller, job):
        raise errors.refusal(errors.UNAUTHORIZED, "only a job's owner may read its output")
    if body.spec.interactive:
        raise errors.refusal(errors.BAD_REQUEST, "an interactive job's output is on its terminal")
    if run is None:
        raise errors.refusal(errors.BAD_STATE, "it has not run")
    host, path = output_location.where_to_read(
        cluster, job, run, body, request.stream, spooled=request.spooled
    )
    return host, Connected({request.stream: path})


def _is_from_earlier_run(request: AttachToJob, run: Run) -> bool:
    # A process that was restored from an image still has the variables of the job's first run.
    return not run.origin and request.attempt not in (None, run.attempt)


def _find_part(cluster: Cluster, live: LiveRun, node_name: str) -> RunPart:
    # MPI libraries drop the domain, which is usually the first node's domain too.
    domain = live.record.allocations[0].node.partition(".")[2]
    for name in (node_name, f"{node_name}.{domain}"):
        if part := _part_named(cluster, live, name):
            return part
    for part in live.parts.values():
        if _short_name(part.node.record.name) == node_name:
            return part
    raise errors.refusal(errors.BAD_REQUEST, f"{node_name[:100]} is not one of the job's nodes")


def _part_named(cluster: Cluster, live: LiveRun, node_name: str) -> RunPart | None:
    """A wide job attaches to each of its nodes, so this must not search through all its parts."""
    node = cluster.nodes.get(node_name)
    return node.parts.get(live.id) if node else None


def _part_on(cluster: Cluster, node_name: str, number: int, attempt: int) -> RunPart | None:
    node = cluster.nodes.get(node_name)
    if node is None:
        return None
    if part := node.parts.get(RunId(cluster.server.incarnation, number, attempt)):
        return part
    # A run from before the store was restored has an earlier incarnation in its id.
    for run_id, part in node.parts.items():
        if (run_id.number, run_id.attempt) == (number, attempt):
            return part
    return None


def _short_name(host_name: str) -> str:
    return host_name.partition(".")[0]
