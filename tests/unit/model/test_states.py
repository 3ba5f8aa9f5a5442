"""A run can make only the changes of state that the table of transitions allows."""

from typing import get_args

import pytest

from torsion.model.job import Outcome
from torsion.model.run import (
    Allocation,
    Ended,
    Preparing,
    Run,
    Running,
    RunState,
    Stopping,
    Suspended,
    Termination,
)
from torsion.model.states import RUN_TRANSITIONS, InvalidTransition, set_run_state

SUSPENDED = Suspended("for a test", resumable=False)


def run_in(state):
    return Run(1, 1, None, (Allocation("n1", (0,)),), ("boot",), 0.0, 0.0, 1, state)


def test_every_state_is_in_the_table_and_can_end():
    assert RUN_TRANSITIONS.keys() == set(get_args(RunState))
    assert [state for state, after in RUN_TRANSITIONS.items() if Ended not in after] == [Ended]


@pytest.mark.parametrize(
    ("before", "after"), [(Preparing(), SUSPENDED), (Stopping(Termination(Running())), Running())]
)
def test_an_illegal_change_is_refused(before, after):
    run = run_in(before)
    with pytest.raises(InvalidTransition):
        set_run_state(run, after)
    assert run.state == before


def test_a_stopped_run_remembers_that_it_was_suspended():
    run = run_in(SUSPENDED)
    set_run_state(run, Stopping(run.termination_or_blank()))
    assert (run.suspension, run.suspension_serial, run.launched) == (SUSPENDED, 1, True)


def test_an_active_run_cannot_be_given_an_outcome():
    with pytest.raises(AssertionError):
        run_in(Running()).set_outcome(Outcome(0.0, 0))
