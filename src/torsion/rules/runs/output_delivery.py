"""Output that a run has left in the spool, because its node or the receiving host went down.

A delivery is stored until the node has answered it. It is ordered whenever both hosts are up.
"""

from collections.abc import Iterator
from operator import itemgetter

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.delivery import Delivery
from torsion.model.job import SERVER_HOST, Job
from torsion.model.run import Ending, OutputState, Run, RunEnd, RunPhase
from torsion.pbs import output_paths
from torsion.pbs.escaping import one_line
from torsion.protocol.node_messages import Deliver
from torsion.rules.events import DeliveryAnswered, DeliveryDue
from torsion.rules.runs import attach_permissions, output_location
from torsion.rules.state import Cluster

_AGAIN_AFTER_S = 10.0
_MOST_CHECKED_PER_TICK = 200
_LONGEST_NOTE = 20_000


def note_end(cluster: Cluster, run: Run, report: RunEnd) -> None:
    """Takes what the run's first node says of its output."""
    job, node = cluster.jobs.get(run.number), cluster.nodes[run.allotments[0].node].record
    if report.never_began or not run.launched:
        return
    state, note = report.output, report.output_note
    run.output_suffixes, run.login_s = report.output_suffixes, report.login_s
    # The server refuses the output of a run that it has given up, until it knows what to call it.
    refused = state is OutputState.UNDELIVERED and run.phase is RunPhase.DISOWNED
    if output_location.can_spool(node) and (
        refused or state in (OutputState.UNKNOWN, OutputState.PENDING)
    ):
        enter(cluster, delivery := Delivery(node.name, run.number, run.element, run.attempt))
        cluster.changes.deliveries[delivery.key] = delivery
        if state is OutputState.UNKNOWN and not run.in_place:
            state, note = OutputState.PENDING, f"its output has yet to be fetched from {node.name}"
    if job:
        output_location.set_state(job, run, state, note, report.output_loss)
        if run.outcome:  # Nothing else saves the job of a run that was given up.
            cluster.changes.jobs[job.number] = job
    elif run.element is None or not run.outcome:
        run.output, run.output_note, run.output_loss = state, note, report.output_loss
    elif report.output_loss:  # The array has left memory, and its count must stay true.
        cluster.record(HistoryKind.NOTED, run, report.output_loss)


def enter(cluster: Cluster, delivery: Delivery, due_at: float = 0.0) -> None:
    cluster.deliveries.setdefault(delivery.node, {})[delivery.key] = (delivery, due_at)


def due(cluster: Cluster) -> Iterator[Delivery]:
    """Those that can be tried now, and those of nodes that have been deleted.

    Each call goes on where the last one stopped, so a long backlog does not stall the server.
    """
    unchecked = cluster.unchecked_deliveries
    if not unchecked:
        for name, waiting in cluster.deliveries.items():
            if _can_send(cluster, name):
                unchecked.extend(map(itemgetter(0), waiting.values()))
    for _ in range(min(len(unchecked), _MOST_CHECKED_PER_TICK)):
        queued = unchecked.popleft()
        found = cluster.deliveries.get(queued.node, {}).get(queued.key)
        if found is None or not _can_send(cluster, queued.node):
            continue
        delivery, due_at = found
        is_deleted = delivery.node not in cluster.nodes
        if due_at <= cluster.now.uptime and (is_deleted or _may_try(cluster, delivery)):
            yield delivery


def order(cluster: Cluster, event: DeliveryDue) -> None:
    delivery, node = event.delivery, cluster.nodes.get(event.delivery.node)
    if node is None or event.found is None:
        _drop(cluster, delivery)
        if event.found and event.found[1].output is OutputState.PENDING:
            job, run, _ = event.found
            note = f"its output was left in the spool on {delivery.node}, which has been deleted"
            _record(cluster, job, run, OutputState.UNDELIVERED, note, run.output_loss)
        return
    job, run, body = event.found
    files = attach_permissions.files_of(cluster, job, run, body)
    files = {key: place for key, place in files.items() if key in output_paths.SPOOL_SUFFIXES}
    hosts = tuple(host for host, _ in files.values())
    enter(cluster, replace(delivery, hosts=hosts), cluster.now.uptime + _AGAIN_AFTER_S)
    message = Deliver(
        cluster.next_serial(node),
        cluster.run_id(run),
        body.spec.user,
        body.spec.uid,
        cluster.job_id(job, run.element),
        run.start_count,
        output_location.spool_stem(cluster, run, body.spec.user),
        files,
        output_location.suffix_due(run),
        drops_partial=run.origin is not None,
    )
    cluster.tell(node, message)


def take_answer(cluster: Cluster, event: DeliveryAnswered) -> None:
    delivery, job, run = event.delivery, event.job, event.run
    state, note = event.answer.state, one_line(event.answer.note[:_LONGEST_NOTE])
    loss, said = run.output_loss, (run.output, run.output_note, run.output_loss)
    if state is not OutputState.PENDING:
        _drop(cluster, delivery)
    if state is OutputState.DELIVERED:
        cluster.record(HistoryKind.NOTED, run, f"its output was delivered from {delivery.node}")
    elif state is OutputState.UNKNOWN:
        state = OutputState.DELIVERED
        # A journal that kept the script's end shows that the node's own spool was not wiped.
        finished = run.result and run.result.ending is Ending.FINISHED
        if not run.in_place and (run.spool_dir or not finished):
            gone = f"nothing was left in the spool on {delivery.node}, so its output may be missing"
            loss = "; ".join(filter(None, (loss, gone)))
    run.output_suffixes = run.output_suffixes | event.answer.suffixes
    if (state, note, loss) == said and not event.answer.suffixes:
        return
    _record(cluster, job, run, state, note, loss)


def _record(cluster: Cluster, job: Job, run: Run, state: OutputState, note: str, loss: str) -> None:
    said = (run.output_note, run.output_loss)
    output_location.set_state(job, run, state, note, loss)
    if news := "; ".join(text for text in (loss, note) if text and text not in said):
        cluster.record(HistoryKind.NOTED, run, news)
    if run.outcome:
        rest = run.outcome.comment
        for text in reversed(said):
            rest = rest.replace(text, "").strip("; ")
        run.outcome = replace(run.outcome, comment="; ".join(filter(None, (rest, loss, note))))
    cluster.save_run(run)
    # Not `save_job`, which would change the time at which a finished job ended.
    cluster.changes.jobs[job.number] = job


def _can_send(cluster: Cluster, name: str) -> bool:
    """A deleted node counts too, so that its deliveries are closed."""
    node = cluster.nodes.get(name)
    return node is None or (node.answering and output_location.can_spool(node.record))


def _may_try(cluster: Cluster, delivery: Delivery) -> bool:
    live = cluster.live_run(delivery.number, delivery.element)
    # A restart from an image may use the same file in the spool, and a run's fate names its output.
    if cluster.image_of(delivery.number, delivery.element):
        return False
    if live and live.record.attempt == delivery.attempt:
        return False
    hosts = (cluster.hosts.get(name) for name in delivery.hosts if name != SERVER_HOST)
    return all(host is None or host.answering for host in hosts)


def _drop(cluster: Cluster, delivery: Delivery) -> None:
    waiting = cluster.deliveries[delivery.node]
    del waiting[delivery.key]
    if not waiting:
        del cluster.deliveries[delivery.node]
    cluster.changes.deliveries[delivery.key] = None
