"""What nodes say, compared with what should be. The difference becomes orders."""

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.run import Ending, RunEnd, RunId, RunPhase
from torsion.model.settings import Node
from torsion.pbs import exit_status
from torsion.pbs.escaping import one_line
from torsion.protocol.framing import agreed_protocol, describe_mismatch
from torsion.protocol.node_messages import (
    Forget,
    Hello,
    NodeWarning,
    Ping,
    Purged,
    Refuse,
    Report,
    RunStatus,
    Stop,
)
from torsion.rules.checkpoint import checkpoint_requests, images
from torsion.rules.events import (
    DisconnectNode,
    LogNotice,
    NodeDisconnected,
    NodeMessageReceived,
    SendOrder,
)
from torsion.rules.nodes import fast_failures, join_cluster, node_state
from torsion.rules.runs import end_run, start_failures, start_run, suspend_run
from torsion.rules.state import Cluster, Incident, LiveNode, RunPart

_LONGEST_COMPLAINT = 1000
_SHORT_OF_MEMORY_S = 2


def hear(cluster: Cluster, event: NodeMessageReceived) -> None:
    message, node = event.message, cluster.hosts.get(event.node)
    if isinstance(message, Hello):
        if node is None or node.link != event.link:
            _greet(cluster, event, message)
    elif node and node.link == event.link:
        node_state.note_heard(cluster, node)
        node_state.set_lagging(cluster, node, False)
        if isinstance(message, Report):
            _compare(cluster, node, message)
        elif isinstance(message, NodeWarning):
            _take_complaint(cluster, node, message)
        elif isinstance(message, Purged):
            images.note_purged(cluster, node.record.name, message.litter)
        else:
            _take_statuses(cluster, node, [message.status])


def link_closed(cluster: Cluster, event: NodeDisconnected) -> None:
    node = cluster.hosts.get(event.node)
    if node and node.link == event.link:
        node_state.drop_link(cluster, node, "its pbs_mom disconnected")


def _greet(cluster: Cluster, event: NodeMessageReceived, hello: Hello) -> None:
    name, link = event.node, event.link
    protocol = agreed_protocol(hello.oldest_version, hello.version) or 0
    if not protocol:
        cause = describe_mismatch(hello.oldest_version, hello.version)
    else:
        cause = join_cluster.why_unknown(cluster, name, event.key) if cluster.server.shared else ""
    if cause:
        join_cluster.note_refusal(cluster, name, "", cause)
        cluster.effects += (SendOrder(link, Refuse(1, cause)), DisconnectNode(link))
        return
    cluster.refusals.pop(name, None)
    if node := cluster.hosts.get(name):
        node_state.drop_link(cluster, node, "it connected again")
    if node is None or node.record.hardware != hello.hardware or node.record.must_rejoin:
        record = node.record if node else Node(name)
        node = node_state.save(cluster, replace(record, hardware=hello.hardware, must_rejoin=False))
    node.link, node.serial, node.boot, node.pid = link, 0, hello.boot, hello.pid
    node.view = hello.view
    node_state.note_heard(cluster, node)
    node.protocol = protocol
    for part in node.parts.values():
        part.serial = 0
    node_state.configure(cluster, node)


def _compare(cluster: Cluster, node: LiveNode, report: Report) -> None:
    name, trouble = node.record.name, report.load.trouble
    changed = trouble != node.load.trouble
    node.clock_offset = report.boot_clock - cluster.now.uptime
    if not node.ready:
        cluster.effects.append(LogNotice(f"host {name} is up"))
        node.note(Incident(cluster.now.wall, "up", "it connected"))
    if changed:
        text = f"withdrew itself: {one_line(trouble)}" if trouble else "is healthy again"
        cluster.effects.append(LogNotice(f"node {name} {text}", warning=bool(trouble)))
        node.note(Incident(cluster.now.wall, "unwell" if trouble else "well", f"it {text}"))
    if report.wall_clock:
        node.clock_skew_s = report.wall_clock - cluster.now.wall
    node.load, node.reported_wall = report.load, cluster.now.wall
    if not node.record.submit_only:
        cluster.capacity.set_load(name, report.load.average)
        _take_memory(cluster, node, report.load.unreserved_bytes)
    if changed or not node.ready:
        node.ready = node.seen = True
        node_state.review(cluster, node)
    _take_statuses(cluster, node, report.runs)
    _note_strays(cluster, node, report.runs)
    reported = {status.run for status in report.runs}
    for run_id, part in list(node.parts.items()):
        if run_id not in reported and part.serial <= report.serial:
            _absent(cluster, part)
    images.remind(cluster, node)
    cluster.tell(node, Ping(cluster.next_serial(node)))


def _take_memory(cluster: Cluster, node: LiveNode, unreserved_bytes: int) -> None:
    """It asks for no scheduling: each second's pass sees to the jobs that wait."""
    name, now = node.record.name, cluster.now.uptime
    has_risen = unreserved_bytes > cluster.capacity.rooms[name].unreserved_bytes
    if has_risen or now >= node.short_of_memory_until:
        cluster.capacity.set_unreserved(name, unreserved_bytes, now)


def _note_memory_refusal(cluster: Cluster, part: RunPart) -> None:
    """Even if the node's own report says otherwise, the job must not come straight back."""
    wanted_bytes = part.live.record.allotments[part.rank].memory_bytes
    cluster.capacity.note_refusal(part.node.record.name, wanted_bytes)
    part.node.short_of_memory_until = cluster.now.uptime + _SHORT_OF_MEMORY_S


def _note_strays(cluster: Cluster, node: LiveNode, statuses: list[RunStatus]) -> None:
    own, earlier = cluster.server.incarnation, node.strays
    foreign = (it for it in statuses if it.run.incarnation != own and not it.end)
    node.strays = tuple([it.run for it in foreign if it.run not in node.parts])
    for run in node.strays:
        if run not in earlier:
            text = (
                f"{node.record.name} runs job {run.number}, which the restored store does not know"
            )
            cluster.effects.append(LogNotice(f"{text} to be running; it is let be", warning=True))


def _take_complaint(cluster: Cluster, node: LiveNode, complaint: NodeWarning) -> None:
    name, text = node.record.name, one_line(complaint.text[:_LONGEST_COMPLAINT])
    if part := complaint.run and node.parts.get(complaint.run):
        cluster.record(HistoryKind.NODE_SAID, part.live.record, f"{name} {text}")
    else:
        node.note(
            Incident(min(cluster.now.wall, complaint.at - node.clock_skew_s), "warning", text)
        )
    cluster.effects.append(LogNotice(f"{name} says: {text}", warning=True))


def _take_statuses(cluster: Cluster, node: LiveNode, statuses: list[RunStatus]) -> None:
    """A node is believed about its own parts of runs, and nothing else."""
    ended: list[RunId] = []
    for status in statuses:
        part = node.parts.get(status.run)
        if part and part.live.record.checkpointing and not part.rank:
            end_run.note_usage(part, status.usage)
            checkpoint_requests.take_news(cluster, part, status)
        if status.end:
            ended.append(status.run)
            if part:
                _judge_node(cluster, part, status.end, stopped=status.stopping)
                end_run.end_part(cluster, part, status.end)
                if status.end.never_began and status.end.node_out_of_memory:
                    _note_memory_refusal(cluster, part)
            elif status.run.incarnation != cluster.server.incarnation:
                text = f"job {status.run.number}, from before the store was restored, has ended on"
                how = one_line(status.end.note) or f"exit status {status.end.exit_status}"
                cluster.effects.append(LogNotice(f"{text} {node.record.name}: {how}"))
        elif part:
            _take_progress(cluster, part, status)
        elif not status.stopping and status.run.incarnation == cluster.server.incarnation:
            # Another incarnation's run may be all that is left of a job, so it is let be.
            order = Stop(cluster.next_serial(node), status.run, cluster.server.kill_delay)
            cluster.tell(node, order)
    if ended:
        cluster.tell(node, Forget(cluster.next_serial(node), ended))


def _judge_node(cluster: Cluster, part: RunPart, end: RunEnd, *, stopped: bool) -> None:
    run, node = part.live.record, part.node
    if end.ending is Ending.FINISHED:
        unstarted = end.exit_status in (exit_status.DELETED, exit_status.SETUP_FAILED)
        if not (unstarted or part.live.began):
            start_failures.note_good_start(cluster, node, run)
        fast_failures.note_end(cluster, part, end)
    elif stopped or run.phase is not RunPhase.ACTIVE or end.node_out_of_memory:
        return
    elif end.ending is Ending.UNWELCOME:
        job = cluster.jobs[run.number]
        start_failures.note_failed_start(cluster, node, job, end.note, unwelcome=True)
    elif end.ending is Ending.NEVER_BEGAN and not node.load.trouble:
        start_failures.note_failed_start(cluster, node, cluster.jobs[run.number], end.note)


def _take_progress(cluster: Cluster, part: RunPart, status: RunStatus) -> None:
    live, run = part.live, part.live.record
    part.answered = True
    if status.session and part.rank == 0 and run.launched:
        if not live.began:
            for each in live.parts.values():
                start_failures.note_good_start(cluster, each.node, run)
        walltime_s = status.usage.walltime_s if status.usage else 0.0
        start_run.note_begun(cluster, live, status.session, walltime_s)
        fast_failures.note_progress(cluster, live)
    end_run.note_usage(part, status.usage)
    if status.walltime_s not in (None, run.walltime_s) and run.phase is RunPhase.ACTIVE:
        start_run.order_amendment(cluster, part)
    if (run.turn or status.turn) and run.phase is RunPhase.ACTIVE:
        suspend_run.take_news(cluster, part, status.turn)
    if run.phase is not RunPhase.ACTIVE:
        if not status.stopping:
            end_run.order_stop(cluster, part)
    elif status.script_ended and part.rank == 0:
        end_run.note_script_ended(cluster, live)
    elif status.prepared and not live.began:
        start_run.note_prepared(cluster, part)
    elif len(run.allotments) > 1:
        _check_cpu_time(cluster, part)


def _check_cpu_time(cluster: Cluster, part: RunPart) -> None:
    """Each node holds its own part to the limit. Only the server sees the sum."""
    limit_s = cluster.jobs[part.live.record.number].shape.request.ceilings.cpu_s
    if limit_s and (usage := part.live.usage()) and usage.cpu_s > limit_s:
        note = f"job killed: cput {usage.cpu_s:.0f} exceeded limit {limit_s}"
        end_run.stop(cluster, part.live, RunEnd(Ending.FINISHED, note, exit_status.OVER_CPU_TIME))


def _absent(cluster: Cluster, part: RunPart) -> None:
    """The node does not have this run, and no order that is on its way can start it."""
    run, node = part.live.record, part.node
    fresh = cluster.now.wall - run.started_at < cluster.server.job_start_timeout
    if run.boots[part.rank] != node.boot:
        end_run.end_part(cluster, part, RunEnd(Ending.REBOOTED, "the node was rebooted"))
    elif run.incarnation:
        end_run.end_part(
            cluster, part, RunEnd(Ending.LOST, "it ended after the restored backup was taken")
        )
    elif (
        part.live.began
        or run.session
        or part.prepared
        or (run.launched and len(run.allotments) > 1)
    ):
        end_run.end_part(cluster, part, RunEnd(Ending.LOST, "the node has no record of it"))
    elif run.phase is RunPhase.ACTIVE and fresh and node.in_service:
        start_run.order_start(cluster, part)
    else:
        end_run.end_part(
            cluster, part, RunEnd(Ending.NEVER_BEGAN, "the order did not reach the node")
        )
