"""Filling in a queue's defaults, to work out what a job asks of the scheduler in that queue.

The result depends only on the job's stored options, so a job is treated alike whether it is new, or
is moved, routed or modified later. Nothing here changes the cluster.
"""

from typing import NamedTuple

from msgspec.structs import replace

from torsion.model.job import Job, JobSpec
from torsion.model.job_refusal import JobWarning
from torsion.model.job_request import CheckpointOptions, Resources
from torsion.model.resource_request import (
    Checkpointing,
    FailurePolicy,
    Mechanism,
    RequestGroup,
    ResourceRequest,
)
from torsion.model.settings import RUNS_COMMANDS, Queue
from torsion.pbs import (
    acl,
    checkpoint_spec,
    node_spec,
    resource_defaults,
    resource_layout,
    resource_limits,
    resources,
)
from torsion.pbs.units import format_duration
from torsion.rules.checkpoint import mechanisms
from torsion.rules.state import Cluster
from torsion.scheduler.policy.job_limits import default_walltime_s

_DEFAULT_CHECKPOINT_INTERVAL_S = 3600


class FittedJob(NamedTuple):
    """A job's records as they would be in some queue."""

    request_group: RequestGroup
    spec: JobSpec


def fit_to_queue(
    cluster: Cluster, job: Job, spec: JobSpec, queue: Queue, *, routed: bool = False
) -> FittedJob:
    """Gives the job this queue's defaults, in place of any other queue's. Raises JobRefused."""
    declared = cluster.server.extra_resc
    asked = {name: text for name, text in spec.resources.items() if name not in spec.defaulted}
    listed = resource_defaults.with_defaults(asked, queue.resources_default, declared=declared)
    if queue.routes:
        asked = listed  # A routing queue's defaults stay with the job.
    else:
        listed = _with_server_defaults(cluster, job, queue, listed, routed=routed)
    listed = resources.completed(listed, declared)
    wanted = resources.parse(listed, declared)
    request = resource_layout.lay_out(wanted, exclusive=spec.exclusive)
    if spec.is_command:
        request = replace(request, among=(*request.among, (RUNS_COMMANDS,)))
    group = replace(
        job.request_group,
        queue=queue.name,
        request=_on_nodes_of_queue(cluster, queue, request, listed),
        qos=wanted.qos,
        reservation=wanted.reservation,
        checkpointing=_checkpointing(cluster, spec, queue),
        warning=(wanted.warning.number, wanted.warning.before_end_s) if wanted.warning else None,
        failure_policy=_failure_policy(wanted),
    )
    # A job waits for nodes that can checkpoint only if it asked for checkpoints itself.
    if group.checkpointing and _asks_for_checkpoints(spec):
        group = replace(group, request=mechanisms.confined(cluster, group))
    defaulted = tuple(name for name in listed if name not in asked)
    return FittedJob(group, replace(spec, resources=listed, defaulted=defaulted))


def checkpoint_warnings(cluster: Cluster, group: RequestGroup, spec: JobSpec) -> list[JobWarning]:
    """Returns a warning if the job asks for checkpoints and cannot have them."""
    if not _asks_for_checkpoints(spec):
        return []
    cause = mechanisms.why_none(cluster, group) if group.checkpointing else "it is interactive"
    if not cause:
        return []
    text = f"{{field}} {spec.checkpoint}: the job cannot be checkpointed, because {cause}"
    return [JobWarning(text, "checkpoint")]


def _with_server_defaults(
    cluster: Cluster, job: Job, queue: Queue, listed: dict[str, str], *, routed: bool
) -> dict[str, str]:
    """Adds the server's defaults, then the maxima, and last the scheduling policy's walltime."""
    server = cluster.server
    maxima = server.resources_max | queue.resources_max
    defaults = server.resources_default
    if not routed:
        # A queue that the user chose does not refuse a job for what the server would give it.
        defaults = resource_limits.within(defaults, maxima)
    listed = resource_defaults.with_defaults(
        listed, defaults, resource_limits.as_defaults(maxima), declared=server.extra_resc
    )
    if "walltime" not in listed:
        credentials = replace(job.request_group, queue=queue.name, qos=listed.get("qos", ""))
        if walltime_s := default_walltime_s(cluster.scheduler.policy, credentials):
            listed["walltime"] = format_duration(walltime_s)
    return listed


def _on_nodes_of_queue(
    cluster: Cluster, queue: Queue, request: ResourceRequest, listed: dict[str, str]
) -> ResourceRequest:
    """Confines the request to the nodes that the queue's jobs run on."""
    among: list[tuple[str, ...]] = [(feature,) for feature in queue.features_required]
    avoided: list[str] = []
    needed = queue.resources_default.get("neednodes")
    if needed and needed != listed.get("neednodes"):
        # As in Maui, a job's own `neednodes` adds to its queue's.
        wanted, avoided = node_spec.parse_needed_nodes(needed)
        among += wanted
    if queue.acl_hosts and not queue.acl_host_enable:
        # Maui and Moab then read the list as the nodes that the queue's jobs run on.
        among.append(_nodes_in_acl(cluster, queue.acl_hosts))
    return replace(request, among=(*request.among, *among), avoided=(*request.avoided, *avoided))


def _nodes_in_acl(cluster: Cluster, acl_hosts: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the names of the nodes that a list of hosts admits. The list may have patterns."""
    if all(map(node_spec.NAME.fullmatch, acl_hosts)):
        return node_spec.with_short_names(acl_hosts)
    admitted = tuple(name for name in cluster.nodes if acl.admits_host(acl_hosts, name))
    return admitted or acl_hosts


def _failure_policy(wanted: Resources) -> FailurePolicy | None:
    if not (wanted.retries or wanted.max_failures):
        return None
    return FailurePolicy(
        wanted.retries or 0,
        wanted.retry_memory_factor or 1.0,
        wanted.retry_time_factor or 1.0,
        wanted.max_failures or 0,
    )


def _asks_for_checkpoints(spec: JobSpec) -> bool:
    return bool(checkpoint_spec.parse_options(spec.checkpoint).enabled)


def _checkpointing(cluster: Cluster, spec: JobSpec, queue: Queue) -> Checkpointing | None:
    """Returns how the job is checkpointed: by its own options, and otherwise by its queue's."""
    server = cluster.server
    default_text = queue.checkpoint_defaults or server.checkpoint_defaults
    if spec.interactive or (spec.checkpoint == checkpoint_spec.UNSPECIFIED and not default_text):
        return None
    own = checkpoint_spec.parse_options(spec.checkpoint)
    defaults = checkpoint_spec.parse_options(default_text or checkpoint_spec.UNSPECIFIED)
    is_enabled = defaults.enabled if own.enabled is None else own.enabled
    if not is_enabled:
        return None
    signal = 0 if own.mechanism else (own.signal or defaults.signal)
    directory = own.directory or defaults.directory or queue.checkpoint_dir or server.checkpoint_dir
    return Checkpointing(
        Mechanism.SIGNAL if signal else own.mechanism or defaults.mechanism,
        signal,
        _checkpoint_interval_s(own, defaults, min_s=60 * (queue.checkpoint_min or 0)),
        own.depth or defaults.depth or 1,
        own.at_shutdown or defaults.at_shutdown,
        (directory or "").encode(),
    )


def _checkpoint_interval_s(
    own: CheckpointOptions, defaults: CheckpointOptions, min_s: int
) -> float:
    if interval_s := own.interval_s or defaults.interval_s:
        return max(interval_s, min_s)
    if own.periodic or defaults.periodic:
        return min_s or _DEFAULT_CHECKPOINT_INTERVAL_S
    return 0
