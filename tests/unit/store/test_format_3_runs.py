"""The records of runs that release 0.1.0 stored are converted as they are read."""

import pytest
from msgspec import msgpack

from torsion.model.job import Outcome
from torsion.model.ranges import Ranges
from torsion.model.resource_request import Checkpointing
from torsion.model.run import (
    AnsweredCheckpointRequest,
    CheckpointAnswer,
    Deletion,
    Disowned,
    Ended,
    Ending,
    OpenCheckpointRequest,
    Preparing,
    Run,
    RunEnd,
    Running,
    Stopping,
    Suspended,
    Termination,
    Unconfirmed,
    Usage,
)
from torsion.store import checksums, format_3_runs

# The fields of format 3, in their stored order.
RUNNING = {
    "number": 7,
    "attempt": 2,
    "element": None,
    "allotments": [["n1", [0, 1], 0, 2, [], False], ["n2", [0], 0, 1, [], False]],
    "boots": ["a", "b"],
    "eligible_at": 90.0,
    "started_at": 100.0,
    "start_count": 1,
    "launched": True,
    "script_ended": False,
    "phase": 0,
    "stop_reason": "",
    "session": 4242,
    "usage": None,
    "sisters_usage": None,
    "released": Ranges(),
    "result": None,
    "outcome": None,
    "walltime_s": 3600,
    "kill_delay_s": None,
    "rerun_reason": "",
    "greeted": False,
    "checkpointing": None,
    "origin": None,
    "restart_status": "",
    "image": None,
    "demand": None,
    "answered": 0,
    "checkpoint_failure": "",
    "preempted": False,
    "suspension": None,
    "turn": 0,
    "resumed_at": None,
    "used_before_s": 0.0,
    "incarnation": "",
}
FINISHED = [0, "", 3, 160.0, 4242, None]
DELETED = {"stop_reason": "deleted", "kill_delay_s": 5}

decode = checksums.decoder(Run, format_3_runs.decode)


def convert(**changes):
    run = decode(msgpack.encode(list((RUNNING | changes).values())))
    assert decode(checksums.encode(run)) == run
    return run


@pytest.mark.parametrize(
    ("fields", "state"),
    [
        ({}, Running()),
        ({"launched": False}, Preparing()),
        ({"suspension": ["why", True], "turn": 1}, Suspended("why", resumable=True)),
        (
            {"phase": 1, "rerun_reason": "rerun", "suspension": ["why", False], "turn": 1},
            Stopping(Termination(Suspended("why", resumable=False), rerun_reason="rerun")),
        ),
        (
            {"phase": 2, "outcome": [160.0, 271, ""], **DELETED},
            Unconfirmed(Termination(Running(), None, Deletion("deleted", 5)), Outcome(160.0, 271)),
        ),
        ({"phase": 3, "launched": False}, Disowned(Termination(Preparing()))),
        (
            {"phase": 4, "result": FINISHED, "outcome": [160.0, 3, ""]},
            Ended(
                Termination(Running(), RunEnd(Ending.FINISHED, "", 3, 160.0, 4242)),
                Outcome(160.0, 3),
            ),
        ),
    ],
)
def test_each_phase_becomes_its_state(fields, state):
    assert convert(**fields).state == state


def test_the_fields_that_every_state_has_are_kept():
    run = convert(
        usage=[60.0, 50.0, 1, 2],
        sisters_usage=[0.0, 40.0, 3, 4],
        released=Ranges.single(1),
        script_ended=True,
        greeted=True,
        incarnation="earlier",
    )
    assert (run.number, run.attempt, run.session, run.walltime_s) == (7, 2, 4242, 3600)
    assert [allocation.node for allocation in run.allocations] == ["n1", "n2"]
    assert run.usage == Usage(60.0, 50.0, 1, 2)
    assert run.released.ranks == Ranges.single(1)
    assert run.released.sisters_usage == Usage(0.0, 40.0, 3, 4)
    assert run.script_ended and run.begin_mail_sent and run.incarnation == "earlier"
    assert run.output.in_place and run.checkpoints is None


@pytest.mark.parametrize("turn", range(5))
def test_a_run_keeps_the_count_of_suspensions_that_its_node_has(turn):
    suspension = ["why", True] if turn % 2 else None
    resumed_at = 130.0 if turn >= 2 else None
    run = convert(turn=turn, suspension=suspension, resumed_at=resumed_at, used_before_s=20.0)
    assert run.suspension_serial == turn
    assert run.used_s(140.0) == 20.0 + (0 if suspension else 140.0 - (resumed_at or 100.0))


@pytest.mark.parametrize(
    ("answered", "failure", "expected"),
    [
        (0, "", OpenCheckpointRequest(2, True, "why", "u")),
        (1, "full", OpenCheckpointRequest(2, True, "why", "u", CheckpointAnswer(1, "full"))),
        (2, "", AnsweredCheckpointRequest(2, True, "why", None)),
        (2, "full", AnsweredCheckpointRequest(2, True, "why", "full")),
    ],
)
def test_a_checkpoint_request_is_open_until_its_number_is_answered(answered, failure, expected):
    run = convert(
        checkpointing=Checkpointing(),
        demand=[2, True, "why", "u"],
        answered=answered,
        checkpoint_failure=failure,
    )
    assert run.checkpoints.last_request == expected


def test_an_impossible_record_counts_as_damaged():
    with pytest.raises(ValueError, match="without an outcome"):
        convert(phase=2)
