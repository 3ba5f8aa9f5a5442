"""A node as the Python and REST APIs describe it, in brief or with its jobs and its health."""

from torsion.model.run import RunPhase
from torsion.pbs.escaping import one_line
from torsion.protocol import api_types
from torsion.protocol.api_types import Moment, NodeDetails, NodeJob, RetriedAttempt
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.rules.explain import cluster_statistics, host_findings, resource_reason
from torsion.rules.jobs import lifecycle
from torsion.rules.nodes import node_faults
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode
from torsion.rules.tables.runs import RunPart
from torsion.server.commit.engine import Engine
from torsion.server.queries.job_view import job_name


def node_info(cluster: Cluster, node: LiveNode) -> api_types.Node:
    record = node.record
    resources = cluster.resources.nodes[record.name]
    return api_types.Node(
        name=record.name,
        state=cluster_statistics.node_state(node, resources),
        reason="" if node.in_service else resource_reason.why_closed(cluster, node, ""),
        slots=resources.slots,
        used_slots=len(resources.taken),
        gpus=resources.gpus,
        used_gpus=len(resources.taken_gpus),
        memory_bytes=resources.memory_bytes,
        allotted_memory_bytes=resources.taken_bytes,
        load=node.load.average,
        properties=list(record.properties),
        unreserved_memory_bytes=resources.unreserved_bytes,
        faults=node_faults.summary(cluster, node),
        note=record.note or "",
        answering=node.answering,
        jobs=len(node.parts),
        drained_by=_last_end(cluster, node) if record.offline else None,
    )


def node_details(engine: Engine, caller: Caller, node: LiveNode) -> NodeDetails:
    cluster, hardware = engine.cluster, node.record.hardware
    return NodeDetails(
        node=node_info(cluster, node),
        jobs=[_job_on_node(engine, caller, part) for part in node.parts.values()],
        last_end=_last_end(cluster, node),
        cores=hardware.cores if hardware else None,
        available_memory_bytes=node.load.available_bytes if node.answering else None,
        gpu_numbers=list(node.record.gpu_numbers),
        findings=list(host_findings.of_host(cluster, node)),
        incidents=[
            Moment(incident.at, incident.kind, one_line(incident.text))
            for incident in node.incidents
        ],
        retried=[
            RetriedAttempt(attempt.job_id, attempt.at, attempt.exit_status)
            for attempt in node.retried
            if permissions.may_see_all(cluster.server, caller) or attempt.user == caller.user
        ],
    )


def _job_on_node(engine: Engine, caller: Caller, part: RunPart) -> NodeJob:
    cluster, run = engine.cluster, part.live.record
    # A run that was given up still holds its slots, after its job may have left memory.
    job = cluster.jobs.get(run.number) or engine.store.job(run.number)
    job_id = name = user = ""
    # A job that is not committed yet has no id that anyone may rely on.
    is_committed = run.number < engine.committed_next_number
    if job and is_committed and permissions.may_see(cluster.server, caller, job):
        job_id = cluster.job_id(job, run.element)
        name = job_name(engine.spec(run.number).name, run.element)
        user = job.request_group.user
    allocation = run.allocations[part.rank]
    return NodeJob(
        id=job_id,
        name=name,
        user=user,
        state=api_types.STATES[lifecycle.state_in(run)],
        slots=len(allocation.slots),
        gpu_numbers=list(allocation.gpus),
        memory_bytes=allocation.memory_bytes,
        started_at=run.started_at,
        ends_by=_end_of(cluster, part),
    )


def _last_end(cluster: Cluster, node: LiveNode) -> float | None:
    """Returns the time by which all the node's jobs must have ended, if there is such a time."""
    ends = [_end_of(cluster, part) for part in node.parts.values()]
    known_ends = [end for end in ends if end is not None]
    return max(known_ends) if ends and len(known_ends) == len(ends) else None


def _end_of(cluster: Cluster, part: RunPart) -> float | None:
    run, now = part.live.record, cluster.now.wall
    if run.suspension or not part.node.answering:
        return None
    if run.phase is not RunPhase.ACTIVE:
        return now
    if not run.walltime_s:
        return None
    return now + run.walltime_s - run.used_s(now)
