"""Every legal change of state, and the only functions that make one."""

from torsion.model.job import Job, JobState
from torsion.model.run import Run, RunPhase

_J, _R = JobState, RunPhase

JOB_TRANSITIONS = {
    _J.HELD: {_J.WAITING, _J.QUEUED, _J.COMPLETE},
    _J.WAITING: {_J.HELD, _J.QUEUED, _J.RUNNING, _J.COMPLETE},
    _J.QUEUED: {_J.HELD, _J.WAITING, _J.RUNNING, _J.COMPLETE},
    _J.RUNNING: {_J.QUEUED, _J.HELD, _J.WAITING, _J.SUSPENDED, _J.EXITING, _J.COMPLETE},
    _J.SUSPENDED: {_J.QUEUED, _J.HELD, _J.WAITING, _J.RUNNING, _J.EXITING, _J.COMPLETE},
    _J.EXITING: {_J.QUEUED, _J.HELD, _J.WAITING, _J.COMPLETE},
    _J.COMPLETE: set(),
}

RUN_TRANSITIONS = {
    _R.ACTIVE: {_R.STOPPING, _R.DISOWNED, _R.ENDED},
    _R.STOPPING: {_R.UNCONFIRMED, _R.DISOWNED, _R.ENDED},
    _R.UNCONFIRMED: {_R.DISOWNED, _R.ENDED},
    _R.DISOWNED: {_R.ENDED},
    _R.ENDED: set(),
}


class InvalidTransition(Exception):
    """A fault in Torsion, never in its input."""


def set_state(job: Job, state: JobState) -> None:
    if state is not job.state and state not in JOB_TRANSITIONS[job.state]:
        raise InvalidTransition(f"job {job.number}: {job.state.name} to {state.name}")
    job.state = state


def set_phase(run: Run, phase: RunPhase) -> None:
    if phase not in RUN_TRANSITIONS[run.phase]:
        raise InvalidTransition(f"run {run.number}/{run.attempt}: {run.phase.name} to {phase.name}")
    run.phase = phase
