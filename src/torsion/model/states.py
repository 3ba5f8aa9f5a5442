"""Every legal change of a job's or a run's state, and the only functions that make one."""

from torsion.model.job import Job, JobState
from torsion.model.run import (
    Disowned,
    Ended,
    Preparing,
    Run,
    Running,
    RunState,
    Stopping,
    Suspended,
    Unconfirmed,
)

_NOT_STARTED = {JobState.QUEUED, JobState.HELD, JobState.WAITING}

# A job may also stay in its state.
JOB_TRANSITIONS: dict[JobState, set[JobState]] = {
    JobState.HELD: {JobState.WAITING, JobState.QUEUED, JobState.COMPLETE},
    JobState.WAITING: {JobState.HELD, JobState.QUEUED, JobState.RUNNING, JobState.COMPLETE},
    JobState.QUEUED: {JobState.HELD, JobState.WAITING, JobState.RUNNING, JobState.COMPLETE},
    JobState.RUNNING: _NOT_STARTED | {JobState.SUSPENDED, JobState.EXITING, JobState.COMPLETE},
    JobState.SUSPENDED: _NOT_STARTED | {JobState.RUNNING, JobState.EXITING, JobState.COMPLETE},
    JobState.EXITING: _NOT_STARTED | {JobState.COMPLETE},
    JobState.COMPLETE: set(),
}

RUN_TRANSITIONS: dict[type[RunState], set[type[RunState]]] = {
    Preparing: {Running, Stopping, Disowned, Ended},
    Running: {Suspended, Stopping, Disowned, Ended},
    # A suspension may get another reason, or become resumable.
    Suspended: {Suspended, Running, Stopping, Disowned, Ended},
    Stopping: {Unconfirmed, Disowned, Ended},
    Unconfirmed: {Disowned, Ended},
    Disowned: {Ended},
    Ended: set(),
}


class InvalidTransition(Exception):
    """A rule tried an illegal change of state. This is a bug in Torsion, never bad input."""


def set_state(job: Job, state: JobState) -> None:
    if state is not job.state and state not in JOB_TRANSITIONS[job.state]:
        raise InvalidTransition(f"job {job.number}: {job.state.name} to {state.name}")
    job.state = state


def set_run_state(run: Run, state: RunState) -> None:
    """Changes a run's state. For a live run, call `RunTable.set_state`, which also indexes it."""
    old, new = type(run.state), type(state)
    if new not in RUN_TRANSITIONS[old]:
        raise InvalidTransition(f"run {run.number}/{run.attempt}: {old.__name__} to {new.__name__}")
    run.state = state
