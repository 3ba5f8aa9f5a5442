"""Whether a queue takes a job, and with what resources. Nothing here changes anything."""

from typing import NamedTuple

from msgspec.structs import replace

from torsion.model.job import Job, JobSpec
from torsion.model.resource_request import Checkpointing, RequestGroup, ResourceRequest
from torsion.model.settings import Queue
from torsion.pbs import acl, checkpoint_spec, errors, node_spec, resource_limits, resources, signals
from torsion.pbs.ids import parse_destination
from torsion.pbs.units import format_duration
from torsion.rules.checkpoint import mechanisms
from torsion.rules.explain import resource_reason
from torsion.rules.jobs import queue_limits
from torsion.rules.state import Cluster
from torsion.scheduler.policy.job_policy import default_walltime_s

JOB_TYPES = (
    *("batch", "interactive", "rerunable", "nonrerunable"),
    *("fault_tolerant", "fault_intolerant", "job_array"),
)
_NO_FEASIBLE_NODES = (
    "MSG=cannot locate feasible nodes (nodes file is empty, all systems are busy,"
    " or no nodes have the requested feature)"
)


class Admitted(NamedTuple):
    shape: RequestGroup
    spec: JobSpec


def find_destination(cluster: Cluster, destination: str) -> Queue:
    name = parse_destination(destination, cluster.server.name) or cluster.server.default_queue
    detail = "MSG=requested queue not found"
    if not name:
        raise errors.refusal(errors.NO_DEFAULT_QUEUE, "name one with -q", detail=detail)
    if name not in cluster.queues:
        cause = f"there is no queue {name!r}; the queues are {', '.join(cluster.queues) or 'none'}"
        raise errors.refusal(errors.UNKNOWN_QUEUE, cause, detail=detail)
    return cluster.queues[name]


def admit(cluster: Cluster, job: Job, spec: JobSpec, queue: Queue) -> Admitted:
    """To the queue that a user named or, from a routing queue, as far on as the job can get now."""
    _check_enabled(spec, queue)
    if queue.from_route_only:
        detail = f"MSG=queue only allows jobs from routing queues: {_whose(spec, queue)}"
        raise errors.refusal(errors.QUEUE_DENIED, detail=detail)
    return _enter(cluster, job, spec, queue, ())


def route(
    cluster: Cluster, job: Job, spec: JobSpec, queue: Queue, visited: tuple[str, ...] = ()
) -> Admitted:
    """To the first destination that takes it. Raises NotNow if one may do so later."""
    if not queue.started:
        raise queue_limits.TemporaryRefusal(*errors.NO_ROUTE, f"queue {queue.name} is stopped")
    visited += (queue.name,)
    refusals: dict[str, errors.PbsError] = {}
    for name in queue.route_destinations:
        try:
            destination = find_destination(cluster, name)
            if destination.name in visited:
                raise errors.refusal(errors.NO_ROUTE, "the route goes round in a circle")
            return _enter(cluster, job, spec, destination, visited)
        except errors.PbsError as error:
            refusals[name] = error
    passing = {
        name: it for name, it in refusals.items() if isinstance(it, queue_limits.TemporaryRefusal)
    }
    causes = (f"{name}: {it.cause or it.text}" for name, it in (passing or refusals).items())
    cause = "; ".join(causes) or f"queue {queue.name} has no route_destinations"
    raise (queue_limits.TemporaryRefusal if passing else errors.PbsError)(*errors.NO_ROUTE, cause)


def fitted(
    cluster: Cluster, job: Job, spec: JobSpec, queue: Queue, *, routed: bool = False
) -> Admitted:
    """With this queue's defaults in place of any other's."""
    server = cluster.server
    asked = {name: text for name, text in spec.resources.items() if name not in spec.defaulted}
    listed = resources.with_defaults(asked, queue.resources_default, declared=server.extra_resc)
    if queue.routes:
        asked = listed  # A routing queue's defaults go on with the job.
    else:
        most, servers = server.resources_max | queue.resources_max, server.resources_default
        if not routed:
            # A queue that the user chose does not refuse a job for what the server would give it.
            servers = resource_limits.within(servers, most)
        listed = resources.with_defaults(
            listed, servers, resource_limits.as_defaults(most), declared=server.extra_resc
        )
        if "walltime" not in listed:
            credentials = replace(job.shape, queue=queue.name, qos=listed.get("qos", ""))
            if walltime_s := default_walltime_s(cluster.scheduler.policy, credentials):
                listed["walltime"] = format_duration(walltime_s)
    listed = resources.completed(listed, server.extra_resc)
    request = resources.to_request(listed, exclusive=spec.exclusive, declared=server.extra_resc)
    among: list[tuple[str, ...]] = [(feature,) for feature in queue.features_required]
    if (needed := queue.resources_default.get("neednodes")) and needed != listed.get("neednodes"):
        # As in Maui, a job's own `neednodes` adds to its queue's.
        wanted, avoided = node_spec.parse_needed_nodes(needed)
        among += wanted
        request = replace(request, avoided=(*request.avoided, *avoided))
    if queue.acl_hosts and not queue.acl_host_enable:
        # As Maui and Moab read it: the list is then of the nodes that the queue's jobs run on.
        admitted = (name for name in cluster.nodes if acl.admits_host(queue.acl_hosts, name))
        plain = all(map(node_spec.NAME.fullmatch, queue.acl_hosts))
        among.append(
            node_spec.with_short_names(queue.acl_hosts)
            if plain
            else tuple(admitted) or queue.acl_hosts
        )
    request = replace(request, among=(*request.among, *among))
    defaulted = tuple(name for name in listed if name not in asked)
    shape = replace(
        job.shape,
        queue=queue.name,
        request=request,
        qos=listed.get("qos", ""),
        reservation=listed.get("advres", ""),
        checkpointing=_checkpointing(cluster, spec, queue),
        warning=signals.parse_warning(listed["signal"]) if "signal" in listed else None,
    )
    # A queue's defaults are no reason to wait for certain nodes.
    if shape.checkpointing and checkpoint_spec.is_asked(spec.checkpoint):
        shape = replace(shape, request=mechanisms.confined(cluster, shape))
    return Admitted(shape, replace(spec, resources=listed, defaulted=defaulted))


def doubt_about_checkpoints(cluster: Cluster, shape: RequestGroup, spec: JobSpec) -> str:
    if not checkpoint_spec.is_asked(spec.checkpoint):
        return ""
    cause = mechanisms.why_none(cluster, shape) if shape.checkpointing else "it is interactive"
    return cause and f"-c {spec.checkpoint}: the job cannot be checkpointed, because {cause}"


def _checkpointing(cluster: Cluster, spec: JobSpec, queue: Queue) -> Checkpointing | None:
    server = cluster.server
    defaults = queue.checkpoint_defaults or server.checkpoint_defaults
    if spec.interactive or (spec.checkpoint == checkpoint_spec.UNSAID and not defaults):
        return None
    folder, least_s = (
        queue.checkpoint_dir or server.checkpoint_dir,
        60 * (queue.checkpoint_min or 0),
    )
    return checkpoint_spec.settled(spec.checkpoint, defaults, folder or "", least_s)


def check_bounds(cluster: Cluster, admitted: Admitted, *, routed: bool = False) -> None:
    queue, request = cluster.queues[admitted.shape.queue], admitted.shape.request
    most = cluster.server.resources_max | queue.resources_max
    listed, defaulted = admitted.spec.resources, admitted.spec.defaulted
    least = resource_limits.applicable_minima(queue.resources_min, listed, defaulted, routed=routed)
    resource_limits.check(request, listed, most, "max")
    resource_limits.check(request, listed, least, "min")


def check_feasible(cluster: Cluster, admitted: Admitted) -> None:
    """Refuses what the policy does not offer, and what no node, up or down, could satisfy."""
    shape, spec = admitted
    terms = cluster.terms(shape)
    if terms.refusal:
        raise errors.refusal(errors.OVER_LIMITS, terms.refusal)
    if cluster.nodes and (cause := resource_reason.why_impossible(cluster, terms.request)):
        if name := _default_to_blame(cluster, terms.request, spec, cause):
            of_queue = name in cluster.queues[shape.queue].resources_default
            source = f"queue {shape.queue}" if of_queue else "the server"
            cause += f"; its {name} is from the settings of {source}"
        raise errors.refusal(errors.OVER_LIMITS, cause, detail=_NO_FEASIBLE_NODES)


def _default_to_blame(
    cluster: Cluster, request: ResourceRequest, spec: JobSpec, cause: str
) -> str | None:
    """A resource that the user did not ask for, and without which the answer would differ."""
    bare_chunks = tuple(replace(chunk, memory_bytes=0) for chunk in request.chunks)
    without = dict.fromkeys(("mem", "pmem"), replace(request, memory_bytes=0, chunks=bare_chunks))
    if any(node_spec.parse_needed_nodes(spec.resources.get("neednodes", "1"))):
        without["neednodes"] = replace(request, among=(), avoided=())
    for name in spec.defaulted:
        if name in without and resource_reason.why_impossible(cluster, without[name]) != cause:
            return name
    return None


def check_access(cluster: Cluster, job: Job, spec: JobSpec, queue: Queue) -> None:
    server, host, whose = cluster.server, spec.submit_host, _whose(spec, queue)
    if queue.acl_host_enable and not acl.admits_host(queue.acl_hosts, host):
        detail = f"MSG=host ACL rejected the submitting host: {whose}, host {host}"
        raise errors.refusal(errors.BAD_HOST, f"its acl_hosts lacks {host}", detail=detail)
    sloppy = queue.acl_group_sloppy or server.acl_group_sloppy
    groups = (job.shape.group, *(spec.other_groups if sloppy else ()))
    verdicts = {}
    if queue.acl_user_enable:
        verdicts["user"] = acl.admits(queue.acl_users, spec.user, host)
    if queue.acl_group_enable:
        verdicts["group"] = any(acl.admits(queue.acl_groups, group) for group in groups)
    either = queue.acl_logic_or or server.acl_logic_or
    for kind, admitted in verdicts.items():
        if not admitted and not (either and any(verdicts.values())):
            detail = f"MSG={kind} ACL rejected the submitting user: {whose}"
            cause = f"its acl_{kind}s lacks {spec.user if kind == 'user' else job.shape.group}"
            raise errors.refusal(errors.UNAUTHORIZED, cause, detail=detail)
    types = (
        "interactive" if spec.interactive else "batch",
        "nonrerunable" if job.rerunnable is False else "rerunable",
        "fault_tolerant" if job.shape.fault_tolerant else "fault_intolerant",
        "job_array" if job.array else "",
    )
    if barred := [name for name in types if name in queue.disallowed_types]:
        detail = f"MSG={barred[0]} job is not allowed for queue: {whose}"
        raise errors.refusal(errors.QUEUE_DENIED, f"it takes no {barred[0]} job", detail=detail)


def check_room(cluster: Cluster, job: Job, spec: JobSpec, queue: Queue) -> None:
    queue_limits.check_room(cluster, queue, spec.user, job.unfinished, _whose(spec, queue))


def _enter(
    cluster: Cluster, job: Job, spec: JobSpec, queue: Queue, visited: tuple[str, ...]
) -> Admitted:
    """What can never change is checked first, so that no job waits for a queue in vain."""
    check_access(cluster, job, spec, queue)
    admitted = fitted(cluster, job, spec, queue, routed=bool(visited))
    check_bounds(cluster, admitted, routed=bool(visited))
    if not queue.routes:
        check_feasible(cluster, admitted)
    _check_enabled(spec, queue)
    check_room(cluster, job, spec, queue)
    if visited and job.dependent and (queue.max_queuable or queue.max_user_queuable):
        # It could take the room that a job which it waits for needs.
        raise queue_limits.TemporaryRefusal(*errors.NO_ROUTE, "it waits for other jobs")
    if not queue.routes:
        return admitted
    try:
        return route(cluster, job, admitted.spec, queue, visited)
    except queue_limits.TemporaryRefusal:
        return admitted


def _check_enabled(spec: JobSpec, queue: Queue) -> None:
    if not queue.enabled:
        code, text = errors.QUEUE_DISABLED
        raise queue_limits.TemporaryRefusal(
            code, f"{text} MSG=queue is disabled: {_whose(spec, queue)}"
        )


def _whose(spec: JobSpec, queue: Queue) -> str:
    return f"user {spec.user}@{spec.submit_host}, queue {queue.name}"
