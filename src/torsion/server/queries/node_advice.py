"""Advice for a job whose trouble lies with a node."""

from torsion.model.job import Job
from torsion.protocol import api_types
from torsion.rules.explain import health_findings, resource_reason
from torsion.rules.nodes import node_faults
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode

_MOST_NODES = 3


def about_faults(cluster: Cluster, record: Job, job: api_types.Job) -> list[str]:
    """Names the nodes on which its owner's jobs have failed, if they bear on this job."""
    nodes = [
        node
        for _, node in sorted(cluster.hosts.faulty.items())
        if job.user in node.faults and _bears_on(cluster, node, record, job)
    ]
    return [
        f"The fault may lie with {node.record.name}:"
        f" {node_faults.describe(cluster, node, job.user)}."
        f" For {node.record.name}: {node.faults[job.user].remedy}."
        for node in nodes[:_MOST_NODES]
    ]


def while_waiting(cluster: Cluster, record: Job, job: api_types.Job) -> list[str]:
    steps = about_faults(cluster, record, job)
    if resource_reason.why_too_large_when_idle(cluster, cluster.terms(record.shape)):
        steps.append(f"To have it start, {health_findings.MEMORY_REMEDY}.")
    elif resource_reason.UNRESERVED_USE in job.reason:
        steps.append("It starts when that memory comes free, or sooner with a smaller -l mem=.")
    return steps


def _bears_on(cluster: Cluster, node: LiveNode, record: Job, job: api_types.Job) -> bool:
    name = node.record.name
    if job.state == "queued" and node_faults.is_kept_off(node, job.user):
        return True
    if f"did not start on {name}:" in record.setback:
        return True
    if job.submitted_at > node.faults[job.user].at:
        return False
    if job.elements:
        return job.elements.failed > 0
    return job.state == "complete" and not job.succeeded and name in job.nodes
