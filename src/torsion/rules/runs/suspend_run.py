"""Suspending and resuming a run on all its nodes.

A suspended run gives up its slots, but keeps its memory, its GPUs and its generic resources.
"""

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.resource_request import ResourceRequest
from torsion.model.run import Allocation, Resumptions, Run, Running, Suspended
from torsion.protocol.node_messages import SetSuspension
from torsion.rules.checkpoint import resume_placeholders
from torsion.rules.events import RunSettled
from torsion.rules.jobs import lifecycle
from torsion.rules.runs import start_run
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun, RunPart
from torsion.scheduler.placement.fit import place
from torsion.scheduler.placement.node_resources import NodeResources


def why_not(run: Run) -> str:
    """Says why an active run cannot be suspended. It is empty if the run can be."""
    if not run.launched:
        return "it is still starting"
    return "it is ending" if run.script_ended else ""


def suspend(cluster: Cluster, live: LiveRun, reason: str, *, resumable: bool) -> None:
    """Suspends a run. A run that is suspended already only takes the new reason and `resumable`."""
    run = live.record
    was_running = run.suspension is None
    run.used_before_s = run.used_s(cluster.now.wall)
    cluster.runs.set_state(live, Suspended(reason, resumable), cluster.now.uptime)
    if was_running:
        cluster.record(HistoryKind.NOTED, run, f"Job suspended {reason}")
        _tell_scheduler_and_nodes(cluster, live)
    _save(cluster, run)


def ask_to_resume(cluster: Cluster, live: LiveRun, reason: str) -> bool:
    """Resumes a suspended run if its slots are free, and returns whether it did.

    Otherwise the run waits in the pending queue for its slots.
    """
    run = live.record
    suspension = run.suspension
    assert suspension is not None
    request = resume_placeholders.group_for_resuming(cluster.jobs[run.number], run).request
    nodes = [cluster.resources.nodes[part.node.record.name] for part in live.parts.values()]
    is_contested = any(_is_contested(cluster, resources, request) for resources in nodes)
    if not is_contested and (allocations := place(request, nodes, "")):
        resume(cluster, live, allocations, reason)
        return True
    cluster.runs.set_state(live, replace(suspension, resumable=True), cluster.now.uptime)
    _save(cluster, run)
    return False


def resume(cluster: Cluster, live: LiveRun, offered: tuple[Allocation, ...], reason: str) -> None:
    """Resumes a run. It keeps its old slots where they are free, as its memory is near them."""
    run = live.record
    offered_slots = {allocation.node: allocation.slots for allocation in offered}
    allocations = []
    for allocation in run.allocations:
        if allocation.node in offered_slots:
            free_slots = cluster.resources.nodes[allocation.node].free_slots
            if not set(allocation.slots) <= set(free_slots):
                allocation = replace(allocation, slots=offered_slots[allocation.node])
        allocations.append(allocation)
    run.allocations = tuple(allocations)
    cluster.runs.set_state(live, Running(), cluster.now.uptime)
    run.resumptions = Resumptions(run.times_resumed + 1, cluster.now.wall)
    if run.open_checkpoint_request is None:
        run.preempted = False
    cluster.record(HistoryKind.NOTED, run, f"Job resumed {reason}")
    _tell_scheduler_and_nodes(cluster, live)
    _save(cluster, run)


def take_suspension_serial(cluster: Cluster, part: RunPart, reported_serial: int) -> None:
    """Takes a node's count of suspensions and resumptions, and repeats an order that it missed."""
    run = part.live.record
    if reported_serial != run.suspension_serial:
        _order(cluster, part)
    elif reported_serial != part.suspension_serial:
        part.suspension_serial = reported_serial
        cluster.effects.append(RunSettled(run.number))


def _is_contested(cluster: Cluster, resources: NodeResources, request: ResourceRequest) -> bool:
    """Whether only the scheduler can say if the run may have a node's free slots."""
    if resources.full:
        return True
    if resources.taken and (resources.restricts or request.single_user):
        return True
    return cluster.server.scheduling and cluster.scheduler.is_reserved_for_preemptor(resources)


def _tell_scheduler_and_nodes(cluster: Cluster, live: LiveRun) -> None:
    """Passes on that the run has just been suspended or resumed."""
    run, scheduler, now = live.record, cluster.scheduler, cluster.now.wall
    job = cluster.jobs[run.number]
    for rank in live.parts:
        scheduler.release(live.running_job, rank)
    scheduler.finish(live.running_job, now, now, 0, typical=False)
    live.running_job = start_run.as_running_job(run, job)
    if run.suspension:
        scheduler.keep(live.running_job, list(live.parts), now)
    else:
        group = job.request_group.raised_to(live.record.retry)
        scheduler.begin(live.running_job, group, now, list(live.parts))
    for part in live.parts.values():
        cluster.hosts.changed.add(part.node)
        _order(cluster, part)


def _save(cluster: Cluster, run: Run) -> None:
    cluster.save_run(run)
    lifecycle.refresh(cluster, cluster.jobs[run.number])


def _order(cluster: Cluster, part: RunPart) -> None:
    run, node = part.live.record, part.node
    slots = run.allocations[part.rank].slots
    cluster.send_order(
        node, SetSuspension(cluster.next_serial(node), part.live.id, run.suspension_serial, slots)
    )
