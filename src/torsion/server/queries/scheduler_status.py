"""Answering `GetSchedulerStatus`: all that Maui's commands show besides jobs."""

from bisect import bisect_left
from collections.abc import Generator, Iterable, Iterator
from typing import assert_never

from msgspec import Struct, json

from torsion.model.resource_request import RequestGroup, ResourceRequest
from torsion.model.scheduler_records import Credential, CredentialKind, Reservation
from torsion.model.settings import Queue, Server
from torsion.pbs import errors
from torsion.pbs.escaping import one_line
from torsion.protocol import maui_types
from torsion.protocol.replies import Lines
from torsion.protocol.requests import GetSchedulerStatus
from torsion.rules import dispatch, permissions
from torsion.rules.admin import scheduler_config
from torsion.rules.events import Caller, NodeInspected
from torsion.rules.explain import resource_reason
from torsion.rules.nodes import node_faults, node_state
from torsion.rules.state import Cluster
from torsion.scheduler.backfill import availability
from torsion.scheduler.backfill.forecast import Forecast
from torsion.scheduler.backfill.plan import BackfillPlan
from torsion.scheduler.config import validate
from torsion.scheduler.config.keys import DEFAULT
from torsion.scheduler.config.parameters import KINDS
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.placement import fit
from torsion.scheduler.placement.node_resources import NodeResources, Occupancy
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.server.queries.await_scheduler import after_review
from torsion.server.queries.page_budget import PageBudget

_PAGE_NODES = 200
_ROWS_PER_STEP = 50
# None stands for work that gave no row, but counts toward the length of a step.
_Rows = Iterator[Struct | None]


def get_scheduler_status(
    cluster: Cluster, caller: Caller, request: GetSchedulerStatus
) -> Lines | Generator[None, None, Lines]:
    """Answers with lines of JSON, which hold records from `maui_types`."""
    match request.topic:
        case "nodes" | "windows":
            return after_review(cluster, lambda: _page_of_nodes(cluster, caller, request))
        case "totals":
            return Lines([json.encode(_totals(cluster)).decode()])
        case "settings":
            return _in_steps(_setting_rows(cluster))
        case "reservations":
            return _in_steps(_reservation_rows(cluster))
        case "fairshare":
            if not cluster.server.query_other_jobs:
                permissions.require(caller, manager=False)
            return _in_steps(_fairshare_rows(cluster))
        case unknown:
            assert_never(unknown)


def _in_steps(rows: _Rows) -> Generator[None, None, Lines]:
    lines = []
    for count, row in enumerate(rows, 1):
        if row is not None:
            lines.append(json.encode(row).decode())
        if count % _ROWS_PER_STEP == 0:
            yield
    return Lines(lines)


# Nodes and their free windows


def _page_of_nodes(cluster: Cluster, caller: Caller, request: GetSchedulerStatus) -> Lines:
    names = request.names or cluster.resources.names
    position = request.resume
    if request.names and not position:
        # This refuses an unknown name before the command has printed anything.
        for name in names:
            _find_node(cluster, name)
    job_policy = None
    queues = []
    if request.topic == "windows":
        job_policy = _policy_for_windows(cluster, caller, request)
    elif request.with_queues:
        queues = [name for name, queue in cluster.queues.items() if not queue.routes]
    forecast = cluster.forecast()
    plan = cluster.scheduler.empty_plan(cluster.now.wall)
    nodes = [_find_node(cluster, name) for name in names[position : position + _PAGE_NODES]]
    budget = PageBudget(_PAGE_NODES)
    lines: list[str] = []
    for resources in nodes:
        if budget.is_spent:
            break
        rows: Iterable[Struct]
        if job_policy:
            rows = _free_windows(forecast, plan, job_policy, resources)
        else:
            rows = [_node_status(cluster, forecast, resources, queues)]
        new_lines = [json.encode(row).decode() for row in rows]
        lines += new_lines
        budget.spend(sum(map(len, new_lines)))
        position += 1
    return Lines(lines, position if position < len(names) else None)


def _find_node(cluster: Cluster, name: str) -> NodeResources:
    """Finds a node, which may be named without its domain or with another domain."""
    nodes = cluster.resources.nodes
    short_name = name.partition(".")[0]
    if resources := nodes.get(name) or nodes.get(short_name):
        return resources
    sorted_names = cluster.resources.names
    prefix = f"{short_name}."
    position = bisect_left(sorted_names, prefix)
    if position == len(sorted_names) or not sorted_names[position].startswith(prefix):
        raise errors.PbsError(1, f"cannot locate node '{one_line(name[:200])}'")
    return nodes[sorted_names[position]]


def _node_status(
    cluster: Cluster, forecast: Forecast, resources: NodeResources, queues: list[str]
) -> maui_types.NodeStatus:
    node = cluster.nodes[resources.name]
    dispatch.take_notice(cluster, NodeInspected(resources.name))
    return maui_types.NodeStatus(
        name=resources.name,
        state=node_state.maui_state(cluster, node),
        why="" if node.in_service else resource_reason.why_closed(cluster, node, ""),
        slots=resources.slots,
        free_slots=0 if resources.full else len(resources.free_slots),
        memory_bytes=resources.memory_bytes or 0,
        taken_bytes=resources.taken_bytes,
        available_bytes=node.load.available_bytes,
        gpus=resources.gpus,
        taken_gpus=len(resources.taken_gpus),
        load=resources.load,
        speed=resources.policy.speed,
        features=list(node.record.properties),
        queues=queues,
        holds=_node_holds(cluster, forecast, resources),
        in_state_s=node.in_state_s,
        known_s=node.known_s,
        up_s=node.up_s,
        active_s=node.active_s,
        partition=cluster.scheduler.policy.partition_of(resources.name),
        faults=node_faults.summary(cluster, node),
    )


def _node_holds(
    cluster: Cluster, forecast: Forecast, resources: NodeResources
) -> list[maui_types.NodeHold]:
    """Lists what occupies a node: running jobs, backfill reservations, and other reservations."""

    def as_hold(occupancy: Occupancy, state: str) -> maui_types.NodeHold:
        name = _occupant_name(cluster, occupancy, is_planned=state == "Idle")
        end = None if forecast.is_open_ended(occupancy.end) else occupancy.end
        return maui_types.NodeHold(name, state, occupancy.slots, occupancy.start, end)

    holds = [as_hold(occupancy, "Running") for occupancy in resources.running if occupancy.slots]
    for occupancy in forecast.reserved.reserved_by_node.get(resources, ()):
        holds.append(as_hold(occupancy, "Idle"))
    # Plans look further ahead than a standing reservation's DEPTH, which is all that is shown.
    shown = cluster.scheduler.context(cluster.now.wall).shown
    for occupancy in resources.reserved:
        if occupancy.reservation and occupancy.reservation.name in shown:
            holds.append(as_hold(occupancy, ""))
    return holds


def _occupant_name(cluster: Cluster, occupancy: Occupancy, *, is_planned: bool) -> str:
    if occupancy.reservation:
        return occupancy.reservation.name
    name = str(occupancy.number)
    if occupancy.element is not None:
        name += f"[{occupancy.element}]"
    if is_planned and (job := cluster.jobs.get(occupancy.number)) and job.array:
        name += "[]"
    return name


def _policy_for_windows(
    cluster: Cluster, caller: Caller, request: GetSchedulerStatus
) -> EffectivePolicy:
    """Returns the policy of an imaginary one-second job, for which `showbf` measures windows."""
    credentials = {
        CredentialKind.USER: caller.user,
        CredentialKind.GROUP: caller.group,
        CredentialKind.CLASS: cluster.server.default_queue or "",
    }
    credentials.update(request.asker)
    queue = credentials[CredentialKind.CLASS]
    if CredentialKind.CLASS in request.asker and queue not in cluster.queues:
        raise errors.PbsError(1, f"cannot locate queue '{one_line(queue[:200])}'")
    group = RequestGroup(
        credentials[CredentialKind.USER],
        credentials[CredentialKind.GROUP],
        credentials.get(CredentialKind.ACCOUNT, ""),
        queue,
        ResourceRequest(),
        qos=credentials.get(CredentialKind.QOS, ""),
    )
    job_policy = EffectivePolicy(group, cluster.scheduler.context(cluster.now.wall))
    job_policy.duration_s = 1
    return job_policy


def _free_windows(
    forecast: Forecast, plan: BackfillPlan, job_policy: EffectivePolicy, resources: NodeResources
) -> Iterator[maui_types.FreeWindow]:
    """Yields how many of a node's slots are free from now on, and for how long."""
    if not fit.allowed(job_policy.request, [resources]):
        return
    now = plan.now
    slots = memory_bytes = 0
    if resources.is_open:
        slots, memory_bytes, _ = plan.free_now(resources, job_policy)
    planned = forecast.reserved.reserved_by_node.get(resources, ())
    for at, later_slots, later_bytes in availability.profile(resources, job_policy, planned, now):
        if later_slots < slots and not forecast.is_open_ended(at):
            if at > now:
                yield maui_types.FreeWindow(resources.name, slots, max(0, memory_bytes), at - now)
            slots = later_slots
            memory_bytes = min(memory_bytes, later_bytes)
    if slots > 0:
        yield maui_types.FreeWindow(resources.name, slots, max(0, memory_bytes), None)


def _totals(cluster: Cluster) -> maui_types.Totals:
    scheduler = cluster.scheduler
    pools = scheduler.context(cluster.now.wall).pools
    all_nodes = cluster.resources.nodes.values()
    nodes = [node for node in all_nodes if node.in_service or node.taken]
    return maui_types.Totals(
        sum(node.slots for node in nodes),
        len(nodes),
        sum(1 for node in nodes if node.taken),
        {name: component.weight for name, component in scheduler.policy.weights.items()},
        [(name, pool.running_slots, pool.slots) for name, pool in pools.items()],
        sum(node.slots if node.is_taken_exclusively else len(node.taken) for node in nodes),
        len(all_nodes),
    )


# Settings


def _setting_rows(cluster: Cluster) -> _Rows:
    """Yields the scheduler's settings, and then the settings from qmgr that affect scheduling.

    The latter are written as comments. Otherwise, loading the output as a maui.cfg would create
    settings that override qmgr's.
    """
    policy = cluster.scheduler.policy
    inventory = scheduler_config.inventory(cluster)
    for key, setting in policy.effective():
        remark = ""
        if key in policy.configuration.settings:
            remark = validate.remark_on(policy, key, inventory).removeprefix(f"{key} ")
        yield maui_types.SettingRow(key, setting.value, setting.origin, remark)
    queues = list(cluster.queues.values())
    yield None
    yield from _run_limit_rows(cluster.server, "qmgr, server")
    for queue in queues:
        yield None
        origin = f"qmgr, queue {queue.name}"
        if queue.priority and "PRIORITY" not in policy.section("CLASSCFG", queue.name):
            why_unweighted = validate.why_unweighted(policy, "CLASS")
            remark = f"has no effect: {why_unweighted}" if why_unweighted else ""
            key = f"# CLASSCFG[{queue.name}] PRIORITY"
            yield maui_types.SettingRow(key, str(queue.priority), origin, remark)
        yield from _run_limit_rows(queue, origin)


def _run_limit_rows(record: Server | Queue, origin: str) -> _Rows:
    for name in ("max_running", "max_user_run", "max_group_run"):
        if limit := getattr(record, name):
            yield maui_types.SettingRow(f"# {name}", str(limit), origin, "")


# Reservations


def _reservation_rows(cluster: Cluster) -> _Rows:
    for reservation in list(cluster.scheduler.context(cluster.now.wall).reservations):
        made_by = reservation.made_by or f"SRCFG[{reservation.series}]"
        access = list(_access_entries(reservation))
        yield maui_types.ReservationStatus(reservation.name, access, reservation.by_name, made_by)


def _access_entries(reservation: Reservation) -> Iterator[str]:
    """Yields the entries of a reservation's access list, with their suffixes from maui.cfg."""
    affinities = dict.fromkeys(reservation.neutral, "=")
    affinities |= dict.fromkeys(reservation.last_resort, "-")
    for credential in reservation.access:
        yield f"{credential.kind.upper()}=={credential.name}{affinities.get(credential, '')}"
    for kind, name in reservation.required:
        yield f"{kind.upper()}=={name}*"
    for kind, name in reservation.denied:
        yield f"{kind.upper()}!={name}"
    for measure, limit, is_required in (
        ("DURATION", reservation.max_walltime_s, reservation.walltime_required),
        ("PROC", reservation.max_slots, reservation.slots_required),
    ):
        if limit:
            suffix = "*" if is_required else ""
            yield f"{measure}<={limit}{suffix}"
    if reservation.for_preemptees:
        yield "JATTR==PREEMPTEE"


# Fairshare


def _fairshare_rows(cluster: Cluster) -> _Rows:
    """Yields the fairshare policy, and then each credential that has usage or a target."""
    policy = cluster.scheduler.policy
    total_usage = 0.0
    total_windows = [0.0]
    standings = {}
    for standing in cluster.scheduler.fairshare_standings(cluster.now.wall):
        if standing.credential is None:
            total_usage = standing.usage
            total_windows = standing.windows
        elif any(standing.windows):
            standings[standing.credential] = standing
        yield None
    yield maui_types.FairsharePolicy(
        policy.fairshare, policy.window_s, policy.decay, total_usage, total_windows
    )
    for credential in sorted({*standings, *_credentials_with_targets(policy)}):
        target = policy.of(credential).get("FSTARGET")
        if not target and credential == (CredentialKind.QOS, DEFAULT):
            continue
        share, mode = target or (None, "")
        known = standings.get(credential)
        yield maui_types.FairshareRow(
            kind=credential.kind,
            name=credential.name,
            usage=known.usage if known else 0.0,
            windows=known.windows if known else [],
            target=share,
            mode=mode,
        )


def _credentials_with_targets(policy: Policy) -> Iterator[Credential]:
    for section, kind in KINDS.items():
        for name, attributes in policy.sections.get(section, {}).items():
            if "FSTARGET" in attributes and name != DEFAULT:
                yield Credential(kind, name)
