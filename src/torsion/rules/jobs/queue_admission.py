"""Whether a queue takes a job, and where a routing queue sends it.

Each check raises JobRefused. Nothing here changes the cluster.
"""

from msgspec.structs import replace

from torsion.model.job import Job, JobSpec
from torsion.model.job_refusal import JobRefused, Reason
from torsion.model.resource_request import ResourceRequest
from torsion.model.settings import Queue
from torsion.pbs import acl, node_spec, resource_limits
from torsion.pbs.ids import names_server
from torsion.rules.explain import resource_reason
from torsion.rules.jobs import queue_limits
from torsion.rules.jobs.queue_defaults import FittedJob, fit_to_queue
from torsion.rules.jobs.queue_limits import refusal_by_queue
from torsion.rules.state import Cluster

# The values of a queue's `disallowed_types`.
JOB_TYPES = (
    "batch",
    "interactive",
    "rerunable",
    "nonrerunable",
    "fault_tolerant",
    "fault_intolerant",
    "job_array",
)


def find_destination(cluster: Cluster, destination: str) -> Queue:
    """Returns the queue that `QUEUE` or `QUEUE@SERVER` names. An empty name is the default."""
    server = cluster.server
    name, _, host = destination.partition("@")
    if not names_server(host, server.name):
        raise JobRefused(Reason.OTHER_SERVER, "queue", f"this server is {server.name}, not {host}")
    name = name or server.default_queue or ""
    if not name:
        raise JobRefused(Reason.NO_DEFAULT_QUEUE, "", "the server has no default queue")
    if name not in cluster.queues:
        cause = f"there is no queue {name!r}; the server has {', '.join(cluster.queues) or 'none'}"
        raise JobRefused(Reason.UNKNOWN_QUEUE, "queue", cause)
    return cluster.queues[name]


def admit(cluster: Cluster, job: Job, spec: JobSpec, queue: Queue) -> FittedJob:
    """Returns the job as it would be in the queue that a user named.

    From a routing queue, the job goes on as far as it can at present.
    """
    _check_enabled(spec, queue)
    if queue.from_route_only:
        cause = f"queue {queue.name} takes jobs only from routing queues"
        raise refusal_by_queue(Reason.ROUTED_JOBS_ONLY, spec, queue, cause)
    return _enter(cluster, job, spec, queue, visited=())


def route(
    cluster: Cluster, job: Job, spec: JobSpec, queue: Queue, visited: tuple[str, ...] = ()
) -> FittedJob:
    """Returns the job as it would be in the first destination that takes it.

    If none does, the refusal is temporary as long as one of them may take the job later.
    """
    if not queue.started:
        raise JobRefused(Reason.NO_ROUTE, "", f"queue {queue.name} is stopped", temporary=True)
    visited += (queue.name,)
    refusals: dict[str, JobRefused] = {}
    for name in queue.route_destinations:
        try:
            destination = find_destination(cluster, name)
            if destination.name in visited:
                raise JobRefused(Reason.NO_ROUTE, "", "the route goes round in a circle")
            return _enter(cluster, job, spec, destination, visited)
        except JobRefused as refusal:
            refusals[name] = refusal
    temporary = {name: refusal for name, refusal in refusals.items() if refusal.temporary}
    decisive = temporary or refusals
    cause = "; ".join(f"{name}: {refusal.cause}" for name, refusal in decisive.items())
    cause = cause or f"queue {queue.name} has no route_destinations"
    raise JobRefused(Reason.NO_ROUTE, "", cause, temporary=bool(temporary), refusals=decisive)


def check_access(cluster: Cluster, job: Job, spec: JobSpec, queue: Queue) -> None:
    """Checks the queue's access lists, and the types of job that it does not allow."""
    if queue.acl_host_enable and not acl.admits_host(queue.acl_hosts, spec.submit_host):
        cause = f"its acl_hosts lacks {spec.submit_host}"
        raise refusal_by_queue(Reason.HOST_NOT_ADMITTED, spec, queue, cause)
    _check_user_and_group(cluster, job, spec, queue)
    job_types = (
        "interactive" if spec.interactive else "batch",
        "nonrerunable" if job.rerunnable is False else "rerunable",
        "fault_tolerant" if job.request_group.fault_tolerant else "fault_intolerant",
        "job_array" if job.array else "",
    )
    for job_type in job_types:
        if job_type in queue.disallowed_types:
            reason, cause = Reason.JOB_TYPE_NOT_ADMITTED, f"it takes no {job_type} job"
            raise refusal_by_queue(reason, spec, queue, cause, job_type=job_type)


def check_bounds(cluster: Cluster, fitted: FittedJob, *, routed: bool = False) -> None:
    """Checks the job against `resources_max` and `resources_min`."""
    queue, request = cluster.queues[fitted.request_group.queue], fitted.request_group.request
    listed, defaulted = fitted.spec.resources, fitted.spec.defaulted
    maxima = cluster.server.resources_max | queue.resources_max
    minima = resource_limits.applicable_minima(
        queue.resources_min, listed, defaulted, routed=routed
    )
    resource_limits.check(request, listed, maxima, "max")
    resource_limits.check(request, listed, minima, "min")


def check_feasible(cluster: Cluster, fitted: FittedJob) -> None:
    """Refuses what the policy does not offer, and what no node, up or down, could satisfy."""
    request_group, spec = fitted
    job_policy = cluster.effective_policy(request_group)
    if job_policy.refusal:
        raise JobRefused(Reason.AGAINST_POLICY, "", job_policy.refusal)
    if not cluster.nodes:
        return
    cause = resource_reason.why_impossible(cluster, job_policy.request)
    if not cause:
        return
    if name := _default_at_fault(cluster, job_policy.request, spec, cause):
        is_queue_default = name in cluster.queues[request_group.queue].resources_default
        source = f"queue {request_group.queue}" if is_queue_default else "the server"
        cause += f"; its {name} is from the settings of {source}"
    raise JobRefused(Reason.NO_SUITABLE_NODES, "resources", cause)


def _enter(
    cluster: Cluster, job: Job, spec: JobSpec, queue: Queue, visited: tuple[str, ...]
) -> FittedJob:
    """Admits the job to one queue. `visited` are the routing queues that it has come through."""
    # Permanent refusals come first, so that no job waits for a queue that will never take it.
    routed = bool(visited)
    check_access(cluster, job, spec, queue)
    fitted = fit_to_queue(cluster, job, spec, queue, routed=routed)
    check_bounds(cluster, fitted, routed=routed)
    if not queue.routes:
        check_feasible(cluster, fitted)
    _check_enabled(spec, queue)
    queue_limits.check_capacity(cluster, job, spec, queue)
    # A new array does not have the holds for its namesakes yet.
    array, is_new = job.array, job.number not in cluster.jobs
    awaits_namesakes = array and array.follows and (is_new or not array.ready())
    if (
        routed
        and (job.dependent or awaits_namesakes)
        and (queue.max_queuable or queue.max_user_queuable)
    ):
        # It could take the queue's last place, which a job that it waits for needs.
        raise JobRefused(Reason.NO_ROUTE, "", "it waits for other jobs", temporary=True)
    if not queue.routes:
        return fitted
    try:
        return route(cluster, job, fitted.spec, queue, visited)
    except JobRefused as refusal:
        if not refusal.temporary:
            raise
        return fitted


def _check_enabled(spec: JobSpec, queue: Queue) -> None:
    if not queue.enabled:
        cause = f"queue {queue.name} is disabled"
        raise refusal_by_queue(
            Reason.QUEUE_DISABLED, spec, queue, cause, field="queue", temporary=True
        )


def _check_user_and_group(cluster: Cluster, job: Job, spec: JobSpec, queue: Queue) -> None:
    server = cluster.server
    admitted = {}
    if queue.acl_user_enable:
        admitted["user"] = acl.admits(queue.acl_users, spec.user, spec.submit_host)
    if queue.acl_group_enable:
        groups = [job.request_group.group]
        if queue.acl_group_sloppy or server.acl_group_sloppy:
            groups += spec.other_groups
        admitted["group"] = any(acl.admits(queue.acl_groups, group) for group in groups)
    if (queue.acl_logic_or or server.acl_logic_or) and any(admitted.values()):
        return
    for credential, is_admitted in admitted.items():
        if not is_admitted:
            name = spec.user if credential == "user" else job.request_group.group
            reason, cause = Reason.USER_NOT_ADMITTED, f"its acl_{credential}s lacks {name}"
            raise refusal_by_queue(reason, spec, queue, cause, credential=credential)


def _default_at_fault(
    cluster: Cluster, request: ResourceRequest, spec: JobSpec, cause: str
) -> str | None:
    """Returns a resource that the user did not ask for, and without which `cause` would differ."""
    chunks = tuple(replace(chunk, memory_bytes=0) for chunk in request.chunks)
    without = dict.fromkeys(("mem", "pmem"), replace(request, memory_bytes=0, chunks=chunks))
    if any(node_spec.parse_needed_nodes(spec.resources.get("neednodes", "1"))):
        without["neednodes"] = replace(request, among=(), avoided=())
    for name in spec.defaulted:
        if name in without and resource_reason.why_impossible(cluster, without[name]) != cause:
            return name
    return None
