"""Reading the records of runs that release 0.1.0 stored, in format 3.

A store may hold millions of finished runs, so the migration does not rewrite them. Each is
converted when it is read, and is stored in the current format if it ever changes.
"""

from typing import assert_never

from msgspec import Struct, msgpack

from torsion.model.job import Outcome
from torsion.model.ranges import Ranges
from torsion.model.resource_request import Checkpointing
from torsion.model.run import (
    ActiveState,
    Allocation,
    AnsweredCheckpointRequest,
    CheckpointAnswer,
    CheckpointRequest,
    Deletion,
    Disowned,
    Ended,
    Image,
    OpenCheckpointRequest,
    Preparing,
    ReleasedParts,
    Resumptions,
    Run,
    RunCheckpoints,
    RunEnd,
    Running,
    RunPhase,
    RunState,
    Stopping,
    Suspended,
    Termination,
    Unconfirmed,
    Usage,
)


class _OldCheckpointRequest(Struct, array_like=True):
    number: int
    stop: bool
    reason: str
    holds: str


class _OldRun(Struct, array_like=True, gc=False):
    """A run in format 3. Every field is there in every phase, and an empty string means none."""

    number: int
    attempt: int
    element: int | None
    allocations: tuple[Allocation, ...]
    boots: tuple[str, ...]
    eligible_at: float
    started_at: float
    start_count: int
    launched: bool
    script_ended: bool
    phase: RunPhase
    deletion_reason: str
    session: int
    usage: Usage | None
    sisters_usage: Usage | None
    released: Ranges
    result: RunEnd | None
    outcome: Outcome | None
    walltime_s: int
    kill_delay_s: int | None
    rerun_reason: str
    begin_mailed: bool
    checkpointing: Checkpointing | None
    origin: Image | None
    restart_status: str
    last_image: Image | None
    last_request: _OldCheckpointRequest | None
    last_answered_number: int
    checkpoint_failure: str
    preempted: bool
    suspension: tuple[str, bool] | None  # The reason, and whether it is resumable.
    turn: int
    resumed_at: float | None
    used_before_s: float
    incarnation: str


_decode_old_run = msgpack.Decoder(_OldRun).decode


def decode(record: bytes) -> Run:
    """Converts a stored record. Raises ValueError or one of msgspec's errors if it is damaged."""
    old = _decode_old_run(record)
    return Run(
        old.number,
        old.attempt,
        old.element,
        old.allocations,
        old.boots,
        old.eligible_at,
        old.started_at,
        old.start_count,
        _state(old),
        walltime_s=old.walltime_s,
        session=old.session,
        usage=old.usage,
        begin_mail_sent=old.begin_mailed,
        script_ended=old.script_ended,
        released=ReleasedParts(old.released, old.sisters_usage),
        checkpoints=_checkpoints(old),
        preempted=old.preempted,
        used_before_s=old.used_before_s,
        resumptions=None if old.resumed_at is None else Resumptions(old.turn // 2, old.resumed_at),
        incarnation=old.incarnation or None,
    )


def _state(old: _OldRun) -> RunState:
    match old.phase:
        case RunPhase.ACTIVE:
            return _last_active_state(old)
        case RunPhase.STOPPING:
            return Stopping(_termination(old))
        case RunPhase.UNCONFIRMED:
            if old.outcome is None:
                raise ValueError("it is an unconfirmed run without an outcome")
            return Unconfirmed(_termination(old), old.outcome)
        case RunPhase.DISOWNED:
            return Disowned(_termination(old), old.outcome)
        case RunPhase.ENDED:
            return Ended(_termination(old), old.outcome)
        case _:
            assert_never(old.phase)


def _last_active_state(old: _OldRun) -> ActiveState:
    if old.suspension:
        return Suspended(*old.suspension)
    return Running() if old.launched else Preparing()


def _termination(old: _OldRun) -> Termination:
    deletion = Deletion(old.deletion_reason, old.kill_delay_s) if old.deletion_reason else None
    return Termination(_last_active_state(old), old.result, deletion, old.rerun_reason or None)


def _checkpoints(old: _OldRun) -> RunCheckpoints | None:
    if old.checkpointing is None:
        return None
    return RunCheckpoints(
        old.checkpointing, old.origin, old.restart_status, old.last_image, _last_request(old)
    )


def _last_request(old: _OldRun) -> CheckpointRequest | None:
    request = old.last_request
    if request is None:
        return None
    answered = old.last_answered_number
    failure = old.checkpoint_failure or None
    if answered >= request.number:
        return AnsweredCheckpointRequest(request.number, request.stop, request.reason, failure)
    answer = CheckpointAnswer(answered, failure) if answered else None
    return OpenCheckpointRequest(
        request.number, request.stop, request.reason, request.holds, answer
    )
