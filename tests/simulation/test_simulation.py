"""Runs the seeded simulation of a cluster under faults. world.py explains its parts.

TORSION_SEEDS=17 replays one seed, and TORSION_SEEDS=0-9999 tries many.
"""

import os

import pytest

from tests.simulation.breakages import BREAKAGES
from tests.simulation.world import World
from torsion.pbs.array_spec import parse_indices

STEPS = 1500
SEEDS = [seed for part in parse_indices(os.environ.get("TORSION_SEEDS", "0-59")) for seed in part]


def simulate(seed, stressed_fault=None):
    """Runs one seed to its end, and returns the world and the store's history of job events."""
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
        history = world.server.store.history(0, 1_000_000)
        world.server.store.close()
    return world, history


@pytest.mark.parametrize("seed", SEEDS)
def test_promises_hold_under_faults(seed):
    world, _ = simulate(seed)
    assert world.truth.printed_ids


def test_a_seed_replays_exactly():
    first, first_history = simulate(3)
    second, second_history = simulate(3)
    assert first.trace == second.trace
    assert first_history == second_history != []


@pytest.mark.parametrize("breakage", BREAKAGES, ids=lambda breakage: breakage.apply.__name__)
def test_broken_rules_are_caught(breakage, monkeypatch):
    breakage.apply(monkeypatch)
    with pytest.raises(AssertionError, match=r"^[1-9]: "):
        for seed in (breakage.likely_seed, *range(500)):
            simulate(seed, breakage.stressed_fault)
