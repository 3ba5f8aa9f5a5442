"""Deliberate bugs in Torsion, which show that the simulation's checks can fail.

Each function patches one bug in. To add one, write such a function and list it in `BREAKAGES`.
"""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from tests.simulation.server import SimulatedServer
from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.node import state_machine
from torsion.node.state_machine import NodeStateMachine
from torsion.protocol.requests import Delete
from torsion.rules.checkpoint import images
from torsion.rules.jobs import element_dependencies, lifecycle, retries, waiting_retries
from torsion.rules.jobs.bulk_request import BulkRequest
from torsion.rules.nodes import silence
from torsion.rules.runs import reconcile, silent_runs, start_run
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode
from torsion.rules.tables.runs import RunPart
from torsion.server.commit.engine import Engine
from torsion.store import substitutes


def act_before_committing(monkeypatch):
    """The server performs a batch's effects before the batch is written."""
    original = SimulatedServer.advance_pipeline

    def advance_pipeline(server: SimulatedServer):
        original(server)
        if server.engine and server.pending_write:
            for effect in server.engine._committing.effects:
                server.perform(effect)

    monkeypatch.setattr(SimulatedServer, "advance_pipeline", advance_pipeline)


def forget_answers(monkeypatch):
    """The server takes a repeated request for a new one."""
    original = Engine.take_request
    fresh_ids = count()

    def take_request(engine, client, caller, request_id, request, now):
        original(engine, client, caller, b"%d" % next(fresh_ids), request, now)

    monkeypatch.setattr(Engine, "take_request", take_request)


def obey_late_orders(monkeypatch):
    """A node obeys an order that arrives after a newer one."""
    original = NodeStateMachine._handle_order

    def obey(mom: NodeStateMachine, order, now):
        highest_serial = mom._serial
        mom._serial = 0
        effects = original(mom, order, now)
        mom._serial = max(highest_serial, mom._serial)
        return effects

    monkeypatch.setattr(NodeStateMachine, "_handle_order", obey)


def overlook_reboots(monkeypatch):
    """The server concludes that a run never began if a rebooted node does not know it."""
    original = reconcile._handle_absent_part

    def handle_absent_part(cluster, part: RunPart):
        run = part.live.record
        run.boots = (part.node.boot,) * len(run.boots)
        part.live.began_at = None
        original(cluster, part)

    monkeypatch.setattr(reconcile, "_handle_absent_part", handle_absent_part)


def ignore_which_run(monkeypatch):
    """The server applies the status of one run to another run of the same job."""
    original = reconcile.take_statuses

    def take_statuses(cluster, node: LiveNode, statuses):
        for status in statuses:
            if status.run not in node.parts:
                of_same_job = (run for run in node.parts if run.number == status.run.number)
                status.run = next(of_same_job, status.run)
        original(cluster, node, statuses)

    monkeypatch.setattr(reconcile, "take_statuses", take_statuses)


def let_orders_last_for_ever(monkeypatch):
    """An order to start a run never expires."""
    monkeypatch.setattr(start_run, "_order_expiry", lambda cluster, node: 1e18)


def launch_unprepared(monkeypatch):
    """The server launches a parallel run as soon as one of its nodes is prepared."""
    original = start_run.note_prepared

    def note_prepared(cluster, part: RunPart):
        part.live.unprepared = 1
        original(cluster, part)

    monkeypatch.setattr(start_run, "note_prepared", note_prepared)


def start_afresh(monkeypatch):
    """The server ignores a job's image when it starts the job again."""
    monkeypatch.setattr(Cluster, "image_of", lambda cluster, number, element: None)


def keep_images_for_ever(monkeypatch):
    """The server never has an image deleted."""
    monkeypatch.setattr(images, "_delete", lambda cluster, deletion: None)


def let_the_pause_sustain_itself(monkeypatch):
    """The timers of silent nodes pause while many of them have not run out, which is for ever."""
    original = silence.tick

    def tick(cluster: Cluster, elapsed_s, report_every_s):
        original(cluster, 0, report_every_s)
        now = cluster.now.uptime
        timeout_s = cluster.server.node_lost_timeout
        timers = cluster.silences.by_node.values()
        unexpired = sum(bool(timer.paused_s) or now - timer.since <= timeout_s for timer in timers)
        answering = len(cluster.nodes) - len(timers)
        is_many = unexpired >= max(2, 0.3 * (unexpired + answering))
        for timer in timers:
            timer.paused = is_many
            if is_many:
                timer.paused_s += min(elapsed_s, now - timer.since)

    monkeypatch.setattr(silence, "tick", tick)


def pause_for_nodes_that_died_apart(monkeypatch):
    """The server takes all silent nodes to have fallen silent together."""
    original = silence._fell_silent_together
    monkeypatch.setattr(silence, "_fell_silent_together", lambda cluster, _: original(cluster, 1e9))


def forget_silences_at_a_restart(monkeypatch):
    """The server does not store for how long a node has been silent."""
    monkeypatch.setattr(silence, "_save", lambda cluster, node: None)


def leave_jobs_suspended_on_dead_nodes(monkeypatch):
    """The server never gives up a suspended run on a silent node."""
    monkeypatch.setattr(silent_runs, "_give_up_suspended", lambda cluster, live, why: None)


def trust_damaged_journals(monkeypatch):
    """A node draws conclusions from a damaged journal as if the journal were whole."""
    original = state_machine.end_after_kill

    def end_after_kill(journalled, began, presumed, damage):
        return original(journalled, began, presumed)

    monkeypatch.setattr(state_machine, "end_after_kill", end_after_kill)


def invent_success_for_damaged_records(monkeypatch):
    """The substitute for a run's damaged record says that the run succeeded."""
    original = substitutes.run_for

    def run_for(*arguments):
        run = original(*arguments)
        run.set_outcome(replace(run.outcome, exit_status=0))
        return run

    monkeypatch.setattr(substitutes, "run_for", run_for)


def skip_the_rest_of_a_request_after_a_crash(monkeypatch):
    """The server takes a deletion that a crash interrupted to be complete."""
    original = BulkRequest.resume_after

    def resume_after(bulk: BulkRequest, stored):
        original(bulk, stored)
        if isinstance(bulk.request, Delete):
            bulk.results |= dict.fromkeys(range(len(bulk.request.jobs)))

    monkeypatch.setattr(BulkRequest, "resume_after", resume_after)


def forget_retries_while_waiting(monkeypatch):
    """The count of a job's retries starts again when its run is requeued."""
    monkeypatch.setattr(waiting_retries, "add", lambda job, element, retry: None)


def retry_after_deletion(monkeypatch):
    """The server retries a run that has failed, although its job has been deleted."""

    def is_due(job, run):
        has_failed = run.result and run.result.exit_status
        return bool(has_failed) and waiting_retries.has_one_left(job, run)

    monkeypatch.setattr(retries, "is_due", is_due)


def follow_failed_namesakes(monkeypatch):
    """An element starts after its namesake has ended, whether that succeeded or not."""
    monkeypatch.setattr(JobArray, "unsuccessful", lambda array, positions: Ranges())


def abort_all_behind_one_namesake(monkeypatch):
    """One element that fails ends every element of the array that follows it."""
    original = element_dependencies._cancel

    def cancel(cluster, job, array: JobArray, parent, positions):
        original(cluster, job, array, parent, array.waiting if positions else positions)

    monkeypatch.setattr(element_dependencies, "_cancel", cancel)


def leave_cancelled_elements_uncounted(monkeypatch):
    """The totals miss the elements that end while they wait."""

    def cancel_elements(cluster, job, positions, reason):
        job.array.cancel(positions, reason, cluster.now.wall)

    monkeypatch.setattr(lifecycle, "cancel_elements", cancel_elements)


class Breakage(NamedTuple):
    apply: Callable
    # This seed catches the bug until the simulation changes. The test then searches for another.
    likely_seed: int
    # Stressing the fault that exposes the bug keeps that search short.
    stressed_fault: str | None = None


BREAKAGES = (
    Breakage(act_before_committing, 0),
    Breakage(forget_answers, 1),
    Breakage(obey_late_orders, 0, "repeat_message"),
    Breakage(overlook_reboots, 5, "lose_power"),
    Breakage(ignore_which_run, 1),
    Breakage(let_orders_last_for_ever, 0),
    Breakage(launch_unprepared, 1),
    Breakage(start_afresh, 1),
    Breakage(keep_images_for_ever, 1),
    Breakage(let_the_pause_sustain_itself, 0, "outage"),
    Breakage(pause_for_nodes_that_died_apart, 0, "outage"),
    Breakage(forget_silences_at_a_restart, 0, "outage"),
    Breakage(leave_jobs_suspended_on_dead_nodes, 5, "outage"),
    Breakage(trust_damaged_journals, 0, "damage_journal"),
    Breakage(invent_success_for_damaged_records, 21, "damage_record"),
    Breakage(skip_the_rest_of_a_request_after_a_crash, 1, "crash_server"),
    Breakage(forget_retries_while_waiting, 1),
    Breakage(retry_after_deletion, 95),
    Breakage(follow_failed_namesakes, 0),
    Breakage(abort_all_behind_one_namesake, 1),
    Breakage(leave_cancelled_elements_uncounted, 0),
)
