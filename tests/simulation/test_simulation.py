"""TORSION_SEEDS=17 replays one seed, and TORSION_SEEDS=0-9999 tries many."""

import os
from itertools import count

import pytest
from msgspec.structs import replace

from tests.simulation.world import World
from torsion.node import state_machine as node_rules
from torsion.node.state_machine import NodeStateMachine
from torsion.pbs.array_spec import parse_indices
from torsion.protocol.requests import Delete
from torsion.rules.checkpoint import images
from torsion.rules.jobs.bulk_request import BulkRequest
from torsion.rules.nodes import silence
from torsion.rules.runs import reconcile, silent_runs, start_run
from torsion.rules.state import Cluster
from torsion.server.commit.engine import Engine
from torsion.store import substitutes

STEPS = 1500
SEEDS = [seed for part in parse_indices(os.environ.get("TORSION_SEEDS", "0-59")) for seed in part]


def simulate(seed, stressed_fault=None):
    world = World(seed)
    if stressed_fault:
        world.stress(stressed_fault)
    try:
        world.run(STEPS)
    except Exception as error:
        last_steps = "\n".join(world.trace[-20:])
        error.add_note(f"Replay with TORSION_SEEDS={seed}. The last steps:\n{last_steps}")
        raise
    finally:
        history = world.store.history(0, 1_000_000)
        world.store.close()
    return world, history


@pytest.mark.parametrize("seed", SEEDS)
def test_promises_hold_under_faults(seed):
    world, _ = simulate(seed)
    assert world.truth.printed


def test_a_seed_replays_exactly():
    (first, first_history), (second, second_history) = simulate(3), simulate(3)
    assert first.trace == second.trace
    assert first_history == second_history != []


def act_before_committing(monkeypatch):
    def advance_pipeline(world):
        real(world)
        if world.engine and world.commit:
            for effect in world.engine._committing.effects:
                world.perform(effect)

    real = World.advance_pipeline
    monkeypatch.setattr(World, "advance_pipeline", advance_pipeline)


def forget_answers(monkeypatch):
    def ask(engine, client, caller, request_id, request, now):
        real(engine, client, caller, b"%d" % next(fresh_ids), request, now)

    real, fresh_ids = Engine.ask, count()
    monkeypatch.setattr(Engine, "ask", ask)


def obey_late_orders(monkeypatch):
    def obey(rules, order, now):
        highest, rules._serial = rules._serial, 0
        effects = real(rules, order, now)
        rules._serial = max(highest, rules._serial)
        return effects

    real = NodeStateMachine._obey
    monkeypatch.setattr(NodeStateMachine, "_obey", obey)


def overlook_reboots(monkeypatch):
    def absent(cluster, part):
        run = part.live.record
        run.boots, part.live.began_at = (part.node.boot,) * len(run.boots), None
        real(cluster, part)

    real = reconcile._handle_absent_part
    monkeypatch.setattr(reconcile, "_handle_absent_part", absent)


def ignore_which_run(monkeypatch):
    def take_statuses(cluster, node, statuses):
        for status in statuses:
            if status.run not in node.parts:
                alike = (it for it in node.parts if it.number == status.run.number)
                status.run = next(alike, status.run)
        real(cluster, node, statuses)

    real = reconcile.take_statuses
    monkeypatch.setattr(reconcile, "take_statuses", take_statuses)


def let_orders_last_for_ever(monkeypatch):
    monkeypatch.setattr(start_run, "_order_expiry", lambda cluster, node: 1e18)


def launch_unprepared(monkeypatch):
    def note_prepared(cluster, part):
        part.live.unprepared = 1
        real(cluster, part)

    real = start_run.note_prepared
    monkeypatch.setattr(start_run, "note_prepared", note_prepared)


def start_afresh(monkeypatch):
    monkeypatch.setattr(Cluster, "image_of", lambda cluster, number, element: None)


def keep_images_for_ever(monkeypatch):
    monkeypatch.setattr(images, "_delete", lambda cluster, deletion: None)


def let_the_pause_sustain_itself(monkeypatch):
    """Every silent node's timer pauses while many are silent whose timers have not run out."""

    def tick(cluster, elapsed_s, report_every_s):
        real(cluster, 0, report_every_s)
        silent, now = cluster.silences.by_node.values(), cluster.now.uptime
        timeout_s = cluster.server.node_lost_timeout
        count = sum(bool(each.excused_s) or now - each.since <= timeout_s for each in silent)
        is_many = count >= max(2, 0.3 * (count + len(cluster.nodes) - len(silent)))
        for each in silent:
            each.paused = is_many
            if is_many:
                each.excused_s += min(elapsed_s, now - each.since)

    real = silence.tick
    monkeypatch.setattr(silence, "tick", tick)


def pause_for_nodes_that_died_apart(monkeypatch):
    real = silence._fell_silent_together
    monkeypatch.setattr(silence, "_fell_silent_together", lambda cluster, _: real(cluster, 1e9))


def forget_silences_at_a_restart(monkeypatch):
    monkeypatch.setattr(silence, "_save", lambda cluster, node: None)


def leave_jobs_suspended_on_dead_nodes(monkeypatch):
    monkeypatch.setattr(silent_runs, "_give_up_suspended", lambda cluster, live, why: None)


def trust_damaged_journals(monkeypatch):
    def end_after_kill(journalled, began, presumed, damage):
        return real(journalled, began, presumed)

    real = node_rules.end_after_kill
    monkeypatch.setattr(node_rules, "end_after_kill", end_after_kill)


def invent_success_for_damaged_records(monkeypatch):
    def run_for(*arguments):
        run = real(*arguments)
        run.set_outcome(replace(run.outcome, exit_status=0))
        return run

    real = substitutes.run_for
    monkeypatch.setattr(substitutes, "run_for", run_for)


def skip_the_rest_of_a_request_after_a_crash(monkeypatch):
    def resume_after(bulk, stored):
        real(bulk, stored)
        if isinstance(bulk.request, Delete):
            bulk.results |= dict.fromkeys(range(len(bulk.request.jobs)))

    real = BulkRequest.resume_after
    monkeypatch.setattr(BulkRequest, "resume_after", resume_after)


# Each with a seed that catches it, until the world changes and the search is needed.
# Stressing the fault that exposes it keeps that search short.
SABOTAGES = {
    act_before_committing: (0, None),
    forget_answers: (0, None),
    obey_late_orders: (22, "repeat_message"),
    overlook_reboots: (5, "lose_power"),
    ignore_which_run: (1, None),
    let_orders_last_for_ever: (0, None),
    launch_unprepared: (0, None),
    start_afresh: (1, None),
    keep_images_for_ever: (1, None),
    let_the_pause_sustain_itself: (1, "outage"),
    pause_for_nodes_that_died_apart: (70, "outage"),
    forget_silences_at_a_restart: (3, "outage"),
    leave_jobs_suspended_on_dead_nodes: (17, "outage"),
    trust_damaged_journals: (0, "damage_journal"),
    invent_success_for_damaged_records: (4, "damage_record"),
    skip_the_rest_of_a_request_after_a_crash: (54, "crash_server"),
}


@pytest.mark.parametrize("sabotage", SABOTAGES)
def test_broken_rules_are_caught(sabotage, monkeypatch):
    sabotage(monkeypatch)
    likely_seed, stressed_fault = SABOTAGES[sabotage]
    with pytest.raises(AssertionError, match=r"^[1-9]: "):
        for seed in (likely_seed, *range(500)):
            simulate(seed, stressed_fault)
