"""What nodes say, compared with what should be. The difference becomes orders."""

from msgspec.structs import replace

from torsion.cluster import runs, service
from torsion.cluster.deadlines import REPORT_EVERY_S, SILENT_AFTER_S
from torsion.cluster.events import CloseLink, Heard, LinkClosed, Notice, Tell
from torsion.cluster.state import Cluster, LiveNode, LiveRun
from torsion.model.run import Ending, RunEnd, RunId, RunPhase
from torsion.model.settings import Node
from torsion.wire.framing import PROTOCOL_VERSION
from torsion.wire.link import Forget, Hello, Ping, Refuse, Report, RunStatus, Stop, Welcome


def hear(cluster: Cluster, event: Heard) -> None:
    message, node = event.message, cluster.nodes.get(event.node)
    if isinstance(message, Hello):
        if node is None or node.link != event.link:
            _greet(cluster, event.link, event.node, message)
    elif node and node.link == event.link:
        node.heard_at = cluster.now.uptime
        if isinstance(message, Report):
            _compare(cluster, node, message)
        else:
            _take_statuses(cluster, node, [message.status])


def link_closed(cluster: Cluster, event: LinkClosed) -> None:
    node = cluster.nodes.get(event.node)
    if node and node.link == event.link:
        service.drop_link(cluster, node, "its pbs_mom disconnected")


def _greet(cluster: Cluster, link: int, name: str, hello: Hello) -> None:
    if hello.version != PROTOCOL_VERSION:
        cause = f"it speaks protocol {hello.version} and the server speaks {PROTOCOL_VERSION}"
        notice = Notice(f"refused node {name}: {cause}")
        cluster.effects += (Tell(link, Refuse(1, cause)), CloseLink(link), notice)
        return
    node = cluster.nodes.get(name)
    if node is None or node.record.hardware != hello.hardware:
        record = node.record if node else Node(name)
        node = service.save(cluster, replace(record, hardware=hello.hardware))
    service.drop_link(cluster, node, "it connected again")
    node.link, node.serial, node.boot, node.pid = link, 0, hello.boot, hello.pid
    node.heard_at = cluster.now.uptime
    for live in node.runs.values():
        live.serial = 0
    cluster.tell(node, Welcome(cluster.next_serial(node), REPORT_EVERY_S, SILENT_AFTER_S))


def _compare(cluster: Cluster, node: LiveNode, report: Report) -> None:
    node.clock_offset = report.boot_clock - cluster.now.uptime
    node.load, node.reported_wall = report.load, cluster.now.wall
    if not node.ready:
        node.ready = True
        cluster.effects.append(Notice(f"node {node.record.name} is up"))
        service.review(cluster, node)
    _take_statuses(cluster, node, report.runs)
    reported = {status.run for status in report.runs}
    for run_id, live in list(node.runs.items()):
        if run_id not in reported and live.serial <= report.serial:
            _absent(cluster, node, live)
    cluster.tell(node, Ping(cluster.next_serial(node)))


def _take_statuses(cluster: Cluster, node: LiveNode, statuses: list[RunStatus]) -> None:
    ended: list[RunId] = []
    for status in statuses:
        live = node.runs.get(status.run)
        if status.end:
            ended.append(status.run)
            if live:
                if status.end.ending is Ending.NEVER_BEGAN and not status.stopping:
                    service.rest(cluster, node, status.end.note)
                runs.end(cluster, live, status.end)
        elif live:
            _take_progress(cluster, live, status)
        elif not status.stopping and status.run.incarnation == cluster.server.incarnation:
            # Another incarnation's run may be all that is left of a job, so it is let be.
            order = Stop(cluster.next_serial(node), status.run, cluster.server.kill_delay)
            cluster.tell(node, order)
    if ended:
        cluster.tell(node, Forget(cluster.next_serial(node), ended))


def _take_progress(cluster: Cluster, live: LiveRun, status: RunStatus) -> None:
    if status.session:
        runs.note_begun(cluster, live, status.session)
    runs.note_usage(live.record, status.usage)
    if status.stopping:
        live.stop_heard = True
    elif live.record.phase is not RunPhase.ACTIVE:
        runs.order_stop(cluster, live)


def _absent(cluster: Cluster, node: LiveNode, live: LiveRun) -> None:
    """The node does not have this run, and no order that is on its way can start it."""
    run = live.record
    fresh = cluster.now.wall - run.started_at < cluster.server.job_start_timeout
    if run.boot != node.boot:
        runs.end(cluster, live, RunEnd(Ending.REBOOTED, "the node was rebooted"))
    elif live.began:
        runs.end(cluster, live, RunEnd(Ending.LOST, "the node has no record of it"))
    elif run.phase is RunPhase.ACTIVE and fresh and node.in_service:
        runs.order_start(cluster, live)
    else:
        runs.end(cluster, live, RunEnd(Ending.NEVER_BEGAN, "the order did not reach the node"))
