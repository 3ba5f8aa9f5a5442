"""What the scheduler knows besides jobs, for Maui's commands."""

from bisect import bisect_left
from collections.abc import Generator, Iterable, Iterator

from msgspec import Struct, json

from torsion.model.resource_request import RequestGroup, ResourceRequest
from torsion.model.scheduler_records import Credential, CredentialKind, Reservation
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
from torsion.scheduler.placement import fit
from torsion.scheduler.placement.node_resources import NodeResources, Span
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.server.queries.await_scheduler import when_reviewed
from torsion.server.queries.page_budget import PageBudget

_PAGE_NODES = 200
_STEP_ROWS = 50


def survey(
    cluster: Cluster, caller: Caller, request: GetSchedulerStatus
) -> Lines | Generator[None, None, Lines]:
    if request.topic == "fairshare" and not cluster.server.query_other_jobs:
        permissions.require(caller, manager=False)
    if request.topic in ("nodes", "windows"):
        return when_reviewed(cluster, lambda: _page_of_nodes(cluster, caller, request))
    if request.topic == "totals":
        return Lines([json.encode(_totals(cluster)).decode()])
    topics = {"settings": _settings, "reservations": _reservations, "fairshare": _fairshare}
    return _in_steps(topics[request.topic](cluster))


def _in_steps(rows: Iterator[Struct | None]) -> Generator[None, None, Lines]:
    """Other requests come between the steps. A row of None stands for work that gave no row."""
    lines = []
    for count, row in enumerate(rows, 1):
        if row is not None:
            lines.append(json.encode(row).decode())
        if count % _STEP_ROWS == 0:
            yield
    return Lines(lines)


def _page_of_nodes(cluster: Cluster, caller: Caller, request: GetSchedulerStatus) -> Lines:
    names, first = request.names or cluster.capacity.names, request.resume
    if request.names and not first:
        _rooms(cluster, names)  # So that an unknown name is refused before anything is printed.
    terms = _asker(cluster, caller, request) if request.topic == "windows" else None
    queues = []
    if request.with_queues and not terms:
        queues = [name for name, queue in cluster.queues.items() if not queue.routes]
    forecast, plan = cluster.foresee(), cluster.scheduler.empty_plan(cluster.now.wall)
    budget, lines, after = PageBudget(_PAGE_NODES), list[str](), first
    for room in _rooms(cluster, names[first : first + _PAGE_NODES]):
        if budget.is_spent:
            break
        rows: Iterable[Struct]
        if terms:
            rows = _windows(forecast, plan, terms, room)
        else:
            rows = [_node(cluster, forecast, room, queues)]
        own_lines = [json.encode(row).decode() for row in rows]
        lines += own_lines
        budget.spend(sum(map(len, own_lines)))
        after += 1
    return Lines(lines, after if after < len(names) else None)


def _rooms(cluster: Cluster, names: list[str]) -> list[NodeResources]:
    """A node may be named without its domain, or with another."""
    rooms, all_names = cluster.capacity.rooms, cluster.capacity.names
    found = []
    for name in names:
        short = name.partition(".")[0]
        room = rooms.get(name) or rooms.get(short)
        if room is None:
            position = bisect_left(all_names, f"{short}.")
            if position == len(all_names) or not all_names[position].startswith(f"{short}."):
                raise errors.PbsError(1, f"cannot locate node '{one_line(name[:200])}'")
            room = rooms[all_names[position]]
        found.append(room)
    return found


def _node(
    cluster: Cluster, forecast: Forecast, room: NodeResources, queues: list[str]
) -> maui_types.NodeStatus:
    node = cluster.nodes[room.name]
    dispatch.take_notice(cluster, NodeInspected(room.name))
    state = node_state.mauis_state(cluster, node)

    def hold(span: Span, state: str) -> maui_types.NodeHold:
        name = str(span.number) if span.element is None else f"{span.number}[{span.element}]"
        if state == "Idle" and (job := cluster.jobs.get(span.number)) and job.array:
            name += "[]"
        end = None if forecast.is_open_ended(span.end) else span.end
        return maui_types.NodeHold(
            span.reservation.name if span.reservation else name, state, span.slots, span.start, end
        )

    holds = [hold(span, "Running") for span in room.running if span.slots]
    holds += (hold(span, "Idle") for span in forecast.reserved.booked.get(room, ()))
    # Plans look beyond a standing reservation's DEPTH.
    shown = cluster.scheduler.context(cluster.now.wall).shown
    for span in room.reserved:
        if span.reservation and span.reservation.name in shown:
            holds.append(hold(span, ""))
    return maui_types.NodeStatus(
        room.name,
        state,
        "" if node.in_service else resource_reason.why_closed(cluster, node, ""),
        *(room.slots, 0 if room.full else len(room.free_slots)),
        *(room.memory_bytes or 0, room.taken_bytes, node.load.available_bytes),
        *(room.gpus, len(room.taken_gpus)),
        load=room.load,
        speed=room.rules.speed,
        features=list(node.record.properties),
        queues=queues,
        holds=holds,
        in_state_s=node.in_state_s,
        known_s=node.known_s,
        up_s=node.up_s,
        active_s=node.active_s,
        partition=cluster.scheduler.policy.partition_of(room.name),
        faults=node_faults.summary(cluster, node),
    )


def _asker(cluster: Cluster, caller: Caller, request: GetSchedulerStatus) -> EffectivePolicy:
    """Of a job that takes no time, whose windows are then measured."""
    names = {
        CredentialKind.USER: caller.user,
        CredentialKind.GROUP: caller.group,
        CredentialKind.CLASS: cluster.server.default_queue or "",
    }
    user, group, account, qos, queue = (
        (names | request.asker).get(kind, "") for kind in CredentialKind
    )
    if CredentialKind.CLASS in request.asker and queue not in cluster.queues:
        raise errors.PbsError(1, f"cannot locate queue '{one_line(queue[:200])}'")
    terms = EffectivePolicy(
        RequestGroup(user, group, account, queue, ResourceRequest(), qos=qos),
        cluster.scheduler.context(cluster.now.wall),
    )
    terms.duration_s = 1
    return terms


def _windows(
    forecast: Forecast, plan: BackfillPlan, terms: EffectivePolicy, room: NodeResources
) -> Iterator[maui_types.FreeWindow]:
    if not fit.allowed(terms.request, [room]):
        return
    now = plan.now
    slots, memory_bytes, _ = plan.free_now(room, terms) if room.is_open else (0, 0, 0)
    for time, later_slots, later_bytes in availability.profile(
        room, terms, forecast.reserved.booked.get(room, ()), now
    ):
        if later_slots < slots and not forecast.is_open_ended(time):
            if time > now:
                yield maui_types.FreeWindow(room.name, slots, max(0, memory_bytes), time - now)
            slots, memory_bytes = later_slots, min(memory_bytes, later_bytes)
    if slots > 0:
        yield maui_types.FreeWindow(room.name, slots, max(0, memory_bytes), None)


def _settings(cluster: Cluster) -> Iterator[Struct | None]:
    policy, inventory = cluster.scheduler.policy, scheduler_config.inventory(cluster)
    for key, setting in policy.effective():
        is_set = key in policy.configuration.settings
        remark = validate.remark_on(policy, key, inventory) if is_set else ""
        yield maui_types.SettingRow(
            key, setting.value, setting.origin, remark.removeprefix(f"{key} ")
        )
    for queue in (None, *cluster.queues.values()):
        yield None
        index, origin = (queue.name, f"qmgr, queue {queue.name}") if queue else ("", "qmgr, server")
        if queue and queue.priority and "PRIORITY" not in policy.section("CLASSCFG", index):
            # A comment, or reading it back would make a setting that overrides qmgr's.
            key, idle = f"# CLASSCFG[{index}] PRIORITY", validate.why_unweighted(policy, "CLASS")
            yield maui_types.SettingRow(
                key, str(queue.priority), origin, idle and f"has no effect: {idle}"
            )
        for name in ("max_running", "max_user_run", "max_group_run"):
            if most := getattr(queue or cluster.server, name):
                yield maui_types.SettingRow(f"# {name}", str(most), origin, "")


def _totals(cluster: Cluster) -> maui_types.Totals:
    scheduler = cluster.scheduler
    pools = scheduler.context(cluster.now.wall).pools
    rooms = [room for room in cluster.capacity.rooms.values() if room.in_service or room.taken]
    return maui_types.Totals(
        sum(room.slots for room in rooms),
        len(rooms),
        sum(bool(room.taken) for room in rooms),
        {name: it.weight for name, it in scheduler.policy.weights.items()},
        [(name, pool.running_slots, pool.slots) for name, pool in pools.items()],
        sum(room.slots if room.monopolised else len(room.taken) for room in rooms),
        len(cluster.capacity.rooms),
    )


def _reservations(cluster: Cluster) -> Iterator[Struct]:
    for it in list(cluster.scheduler.context(cluster.now.wall).reservations):
        yield maui_types.ReservationStatus(
            it.name, list(_access_entries(it)), it.by_name, it.made_by or f"SRCFG[{it.series}]"
        )


def _access_entries(reservation: Reservation) -> Iterator[str]:
    """With the marks that they have in a maui.cfg."""
    affinities = dict.fromkeys(reservation.neutral, "=") | dict.fromkeys(
        reservation.last_resort, "-"
    )
    for holder in reservation.access:
        yield f"{holder.kind.upper()}=={holder.name}{affinities.get(holder, '')}"
    yield from (f"{kind.upper()}=={name}*" for kind, name in reservation.required)
    yield from (f"{kind.upper()}!={name}" for kind, name in reservation.denied)
    for measure, most, required in (
        ("DURATION", reservation.longest_walltime_s, reservation.walltime_required),
        ("PROC", reservation.most_slots, reservation.slots_required),
    ):
        if most:
            yield f"{measure}<={most}{'*' if required else ''}"
    if reservation.for_preemptees:
        yield "JATTR==PREEMPTEE"


def _fairshare(cluster: Cluster) -> Iterator[Struct | None]:
    """The policy first."""
    policy = cluster.scheduler.policy
    standings = []
    for each in cluster.scheduler.fairshare_standings(cluster.now.wall):
        standings.append(each)
        yield None
    usage, windows = next((it[1:] for it in standings if it.holder is None), (0.0, [0.0]))
    yield maui_types.FairsharePolicy(
        policy.fairshare, policy.window_s, policy.decay, usage, windows
    )
    named = (
        Credential(kind, name)
        for section, kind in KINDS.items()
        for name, it in policy.sections.get(section, {}).items()
        if "FSTARGET" in it and name != DEFAULT
    )
    by_holder = {it.holder: it for it in standings if it.holder and any(it.windows)}
    for holder in sorted({*by_holder, *named}):
        target, standing = policy.of(holder).get("FSTARGET"), by_holder.get(holder)
        if target or holder != (CredentialKind.QOS, DEFAULT):
            usage, windows = (standing.usage, standing.windows) if standing else (0.0, [])
            yield maui_types.FairshareRow(*holder, usage, windows, *(target or (None, "")))
