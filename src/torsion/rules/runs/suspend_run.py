"""Freezing a run on all its nodes. It gives up its slots, but not memory, GPUs or licences."""

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.resource_request import ResourceRequest
from torsion.model.run import Allocation, Run, Suspension
from torsion.protocol.node_messages import SetSuspension
from torsion.rules.checkpoint import resume_placeholders
from torsion.rules.events import RunSettled
from torsion.rules.jobs import lifecycle
from torsion.rules.runs import start_run
from torsion.rules.state import Cluster, LiveRun, RunPart
from torsion.scheduler.placement.fit import place
from torsion.scheduler.placement.node_resources import NodeResources


def why_not(run: Run) -> str:
    if not run.launched:
        return "it is still starting"
    return "it is ending" if run.script_ended else ""


def suspend(cluster: Cluster, live: LiveRun, reason: str, *, resumable: bool) -> None:
    run = live.record
    running, run.used_before_s = run.suspension is None, run.used_s(cluster.now.wall)
    run.suspension = Suspension(reason, resumable)
    if running:
        cluster.suspended.setdefault(run.number, {})[run.element] = live
        cluster.record(HistoryKind.NOTED, run, f"Job suspended {reason}")
        _turn(cluster, live)
    _save(cluster, run)


def ask_to_resume(cluster: Cluster, live: LiveRun, reason: str) -> bool:
    """False if it must wait for its slots."""
    run = live.record
    assert run.suspension is not None
    shape = resume_placeholders.resuming(cluster.jobs[run.number], run)
    rooms = [cluster.capacity.rooms[part.node.record.name] for part in live.parts.values()]
    contested = any(_is_contested(cluster, room, shape.request) for room in rooms)
    if not contested and (allotments := place(shape.request, rooms, "")):
        resume(cluster, live, allotments, reason)
        return True
    run.suspension = replace(run.suspension, resumable=True)
    _save(cluster, run)
    return False


def resume(cluster: Cluster, live: LiveRun, offered: tuple[Allocation, ...], reason: str) -> None:
    """On its old slots where those are free, for its memory lies near them."""
    run, rooms = live.record, cluster.capacity.rooms
    slots = {it.node: it.slots for it in offered}
    run.allotments = tuple(
        replace(it, slots=slots[it.node])
        if it.node in slots and not set(it.slots) <= set(rooms[it.node].free_slots)
        else it
        for it in run.allotments
    )
    run.suspension, run.resumed_at = None, cluster.now.wall
    run.preempted = run.preempted and run.open_demand is not None
    cluster.forget_suspension(run)
    cluster.record(HistoryKind.NOTED, run, f"Job resumed {reason}")
    _turn(cluster, live)
    _save(cluster, run)


def take_news(cluster: Cluster, part: RunPart, turn: int) -> None:
    if turn != part.live.record.turn:
        _order(cluster, part)
    elif turn != part.turn:
        part.turn = turn
        cluster.effects.append(RunSettled(part.live.record.number))


def _is_contested(cluster: Cluster, room: NodeResources, request: ResourceRequest) -> bool:
    """Whether it takes the scheduler to say that the free slots may be had."""
    promised = cluster.scheduler.is_reserved_for_preemptor(room)
    ruled = room.taken and (room.restricts or request.single_user)
    return room.full or bool(ruled) or (promised and cluster.server.scheduling)


def _turn(cluster: Cluster, live: LiveRun) -> None:
    run, scheduler, now = live.record, cluster.scheduler, cluster.now.wall
    run.turn += 1
    for rank in live.parts:
        scheduler.release(live.claim, rank)
    scheduler.finish(live.claim, now, now, 0, typical=False)
    job = cluster.jobs[run.number]
    live.claim = start_run.claim_of(run, job)
    if run.suspension:
        scheduler.keep(live.claim, list(live.parts), now)
    else:
        scheduler.begin(live.claim, job.shape, now, list(live.parts))
    for part in live.parts.values():
        cluster.changed_nodes[part.node.record.name] = part.node
        _order(cluster, part)


def _save(cluster: Cluster, run: Run) -> None:
    cluster.save_run(run)
    lifecycle.refresh(cluster, cluster.jobs[run.number])


def _order(cluster: Cluster, part: RunPart) -> None:
    run, node = part.live.record, part.node
    slots = run.allotments[part.rank].slots
    cluster.tell(
        node, SetSuspension(cluster.next_serial(node), cluster.run_id(run), run.turn, slots)
    )
