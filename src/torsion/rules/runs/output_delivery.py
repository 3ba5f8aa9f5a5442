"""Delivering output that a run has left in the spool because its node or the destination was down.

A delivery is stored until the node has answered it. It is ordered whenever both hosts are up.
"""

from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.delivery import Delivery
from torsion.model.job import SERVER_HOST, Job
from torsion.model.run import Ending, OutputState, Run, RunEnd, RunPhase
from torsion.pbs import output_paths
from torsion.pbs.escaping import one_line
from torsion.protocol.node_messages import Deliver
from torsion.rules.events import DeliveryAnswered, DeliveryDue
from torsion.rules.runs import output_location
from torsion.rules.state import Cluster

_RETRY_AFTER_S = 10.0
_MAX_CHECKED_PER_TICK = 200
_MAX_NOTE_LENGTH = 20_000


def note_run_end(cluster: Cluster, run: Run, report: RunEnd) -> None:
    """Takes what a run's first node says about the output, and plans a delivery if need be."""
    if report.never_began or not run.launched:
        return
    node = cluster.nodes[run.allocations[0].node].record
    state, note = report.output, report.output_note
    run.output.suffixes = report.output_suffixes
    run.login_s = report.login_s
    if _needs_delivery(run, state) and output_location.can_spool(node):
        in_doubt = state is OutputState.UNKNOWN
        delivery = Delivery(node.name, run.number, run.element, run.attempt, in_doubt=in_doubt)
        cluster.deliveries.put(delivery)
        cluster.changes.deliveries[delivery.key] = delivery
        if state is OutputState.UNKNOWN and not run.output.in_place:
            state = OutputState.PENDING
            note = f"its output has yet to be fetched from {node.name}"
    if job := cluster.jobs.get(run.number):
        output_location.set_output_state(job, run, state, note, report.output_loss)
        if run.outcome:
            # Nothing else saves the job of a run that was given up.
            cluster.changes.jobs[job.number] = job
    elif run.element is None or not run.outcome:
        run.output = replace(run.output, state=state, note=note, loss=report.output_loss)
    elif report.output_loss:
        # The array has left memory, so its count of troubles cannot change. To keep that count
        # true, the loss goes only into the history.
        cluster.record(HistoryKind.NOTED, run, report.output_loss)


def take_due(cluster: Cluster) -> Iterator[Delivery]:
    """Yields some of the deliveries that can be tried now, or whose node has been deleted.

    Each call goes on where the last one stopped, so a long backlog does not stall the server.
    """
    can_order = partial(_can_order, cluster)
    for delivery, due_at in cluster.deliveries.next_in_round(_MAX_CHECKED_PER_TICK, can_order):
        is_node_deleted = delivery.node not in cluster.nodes
        if due_at <= cluster.now.uptime and (is_node_deleted or _may_try(cluster, delivery)):
            yield delivery


def order(cluster: Cluster, event: DeliveryDue) -> None:
    """Tells a node to deliver a run's output, or gives up if the node or the job is gone."""
    delivery = event.delivery
    if event.found is None:
        _drop(cluster, delivery)
        return
    job, run, body = event.found
    node = cluster.nodes.get(delivery.node)
    if node is None:
        _drop(cluster, delivery)
        if run.output.state is OutputState.PENDING:
            note = f"its output was left in the spool on {delivery.node}, which has been deleted"
            _update(cluster, job, run, OutputState.UNDELIVERED, note, run.output.loss)
        return
    all_files = output_location.destinations(cluster, job, run, body)
    files = {key: place for key, place in all_files.items() if key in output_paths.SPOOL_SUFFIXES}
    hosts = tuple(host for host, _ in files.values())
    cluster.deliveries.put(replace(delivery, hosts=hosts), cluster.now.uptime + _RETRY_AFTER_S)
    message = Deliver(
        cluster.next_serial(node),
        cluster.run_id(run),
        body.spec.user,
        body.spec.uid,
        cluster.job_id(job, run.element),
        run.start_count,
        output_location.spool_stem(cluster, run, body.spec.user),
        files,
        output_location.name_suffix(run),
        drops_partial=run.origin is not None,
        collected=body.spec.collects_output,
        in_doubt=delivery.in_doubt,
    )
    cluster.send_order(node, message)


def take_answer(cluster: Cluster, event: DeliveryAnswered) -> None:
    """Takes a node's answer to a Deliver order."""
    delivery, run, answer = event.delivery, event.run, event.answer
    output = run.output
    state, loss = answer.state, output.loss
    note = one_line(answer.note[:_MAX_NOTE_LENGTH])
    if state is not OutputState.PENDING:
        _drop(cluster, delivery)
    if state is OutputState.DELIVERED:
        cluster.record(HistoryKind.NOTED, run, f"its output was delivered from {delivery.node}")
    elif state is OutputState.UNKNOWN:
        # The node found nothing in the spool.
        state = OutputState.DELIVERED
        if _may_have_lost_spool(run):
            gone = f"nothing was left in the spool on {delivery.node}, so its output may be missing"
            loss = "; ".join(filter(None, (loss, gone)))
    output.suffixes = output.suffixes | answer.suffixes
    if answer.suffixes or (state, note, loss) != (output.state, output.note, output.loss):
        _update(cluster, event.job, run, state, note, loss)


def _needs_delivery(run: Run, state: OutputState) -> bool:
    if state is OutputState.UNDELIVERED:
        # The server refuses the output of a disowned run until it knows what to name the files.
        return run.phase is RunPhase.DISOWNED
    return state is not OutputState.DELIVERED


def _may_have_lost_spool(run: Run) -> bool:
    """Whether an empty spool may mean that the output is lost, and not that it was delivered."""
    if run.output.in_place:
        return False
    # A journal that has kept the script's end shows that the node's own spool was not wiped.
    finished = run.result is not None and run.result.ending is Ending.FINISHED
    return bool(run.output.spool_dir) or not finished


def _update(cluster: Cluster, job: Job, run: Run, state: OutputState, note: str, loss: str) -> None:
    """Stores what has become of a run's output, in the run's history and its comment too."""
    old_texts = (run.output.loss, run.output.note)
    output_location.set_output_state(job, run, state, note, loss)
    if news := [text for text in (loss, note) if text and text not in old_texts]:
        cluster.record(HistoryKind.NOTED, run, "; ".join(news))
    if run.outcome:
        comment = run.outcome.comment
        for text in old_texts:
            comment = comment.replace(text, "").strip("; ")
        comment = "; ".join(filter(None, (comment, loss, note)))
        run.set_outcome(replace(run.outcome, comment=comment))
    cluster.save_run(run)
    # `save_job` would change the time at which a finished job ended.
    cluster.changes.jobs[job.number] = job


def _can_order(cluster: Cluster, node_name: str) -> bool:
    """Whether a node can take a Deliver order. A deleted node counts, to close its deliveries."""
    node = cluster.nodes.get(node_name)
    return node is None or (node.answering and output_location.can_spool(node.record))


def _may_try(cluster: Cluster, delivery: Delivery) -> bool:
    # A restart from an image may use the same file in the spool.
    if cluster.image_of(delivery.number, delivery.element):
        return False
    # The names of the files depend on whether the job is requeued, which is not decided yet.
    live = cluster.live_run(delivery.number, delivery.element)
    if live and live.record.attempt == delivery.attempt:
        return False
    hosts = (cluster.hosts.get(name) for name in delivery.hosts if name != SERVER_HOST)
    return all(host is None or host.answering for host in hosts)


def _drop(cluster: Cluster, delivery: Delivery) -> None:
    cluster.deliveries.remove(delivery)
    cluster.changes.deliveries[delivery.key] = None
