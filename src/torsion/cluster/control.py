"""Deleting, holding and releasing jobs."""

from collections.abc import Callable
from typing import NamedTuple

from torsion.cluster import jobs, rights, runs
from torsion.cluster.events import Caller, Recalled
from torsion.cluster.state import Cluster, LiveRun
from torsion.model.array import Array
from torsion.model.job import Job
from torsion.model.ranges import Ranges
from torsion.model.records import Entry, Happening
from torsion.model.run import RunPhase
from torsion.pbs import errors, limits
from torsion.pbs.arrays import parse_indices
from torsion.pbs.ids import JobRef, parse_id, with_server
from torsion.wire.requests import Delete, Done, Hold, Problem

_HOLD_KINDS = "sou"


class _Target(NamedTuple):
    job: Job
    positions: Ranges  # Of an array's elements.
    element: int | None = None  # If just one was named.


def delete(cluster: Cluster, caller: Caller, request: Delete, recalled: Recalled) -> Done:
    if request.everything:
        for job in list(cluster.jobs.values()):
            if job.outcome is None and rights.may_change(caller, job):
                _delete(cluster, caller, _Target(job, job.array.every if job.array else Ranges()))
    return _each(cluster, caller, request, recalled, lambda it: _delete(cluster, caller, it))


def hold(cluster: Cluster, caller: Caller, request: Hold, recalled: Recalled) -> Done:
    if not request.kinds or request.kinds.strip(_HOLD_KINDS):
        raise errors.UsageError("illegal -h value", "the holds are u, o and s")
    if request.kinds != "u":
        rights.require(caller, manager="s" in request.kinds)
    return _each(cluster, caller, request, recalled, lambda it: _hold(cluster, caller, request, it))


def named_job(job: Job | None, ref: JobRef) -> Job:
    """Checks that the id fits the job that has its number."""
    if job is None or (ref.bracketed and job.array is None):
        raise errors.refusal(errors.UNKNOWN_JOB)
    if ref.element is not None and job.array and not job.array.has(ref.element):
        raise errors.refusal(errors.UNKNOWN_JOB)
    return job


def _each(
    cluster: Cluster,
    caller: Caller,
    request: Delete | Hold,
    recalled: Recalled,
    act: Callable[[_Target], str | None],
) -> Done:
    """One job's refusal does not stop the others."""
    indices = None if request.elements is None else parse_indices(request.elements)
    done = Done()
    for text in request.jobs:
        try:
            if warning := act(_find(cluster, caller, text, indices, recalled)):
                done.warnings.append(warning)
        except errors.PbsError as error:
            unknown = error.code == errors.UNKNOWN_JOB[0]
            subject = text if unknown else with_server(text, cluster.server.name)
            done.problems.append(Problem(error.code, error.text, error.cause, subject))
    return done


def _find(
    cluster: Cluster, caller: Caller, text: str, indices: list[range] | None, recalled: Recalled
) -> _Target:
    ref = parse_id(text, cluster.server.name)
    job = named_job(cluster.jobs.get(ref.number) or recalled.jobs.get(ref.number), ref)
    if not rights.may_change(caller, job):
        raise errors.refusal(errors.UNAUTHORIZED, detail="MSG=operation not permitted")
    array, element = job.array, ref.element
    finished = job.outcome is not None
    if array and element is not None:
        live = cluster.live_run(job.number, element)
        finished = not array.is_waiting(element) and not (live and live.record.outcome is None)
    if finished:
        raise errors.refusal(errors.BAD_STATE, detail="MSG=invalid state for job - COMPLETE")
    if indices is not None and (array is None or element is not None):
        raise errors.refusal(errors.BAD_ARRAY, "-t needs the id of a whole array")
    if array is None:
        return _Target(job, Ranges())
    if element is not None:
        return _Target(job, Ranges.single(array.position(element)), element)
    return _Target(job, array.every if indices is None else _select(array, indices))


def _select(array: Array, indices: list[range]) -> Ranges:
    try:
        return array.select(indices, limits.ARRAY_RANGES)
    except ValueError as error:
        raise errors.refusal(errors.BAD_ARRAY, str(error)) from None


def _active_runs(cluster: Cluster, target: _Target) -> list[LiveRun]:
    number, array = target.job.number, target.job.array
    if array is None or target.element is not None:
        found = [live] if (live := cluster.live_run(number, target.element)) else []
    else:
        found = [
            live
            for element, live in cluster.runs_of.get(number, {}).items()
            if element is not None and array.position(element) in target.positions
        ]
    undecided = (live for live in found if live.record.phase <= RunPhase.STOPPING)
    return [live for live in undecided if not live.record.stop_reason]


def _delete(cluster: Cluster, caller: Caller, target: _Target) -> str | None:
    job, array = target.job, target.job.array
    active = _active_runs(cluster, target)
    if array:
        unstarted = bool(target.positions & array.waiting)
    else:
        unstarted = job.number not in cluster.runs_of
    if not active and not unstarted:
        missed = array and not target.positions
        return f"{cluster.job_id(job)} has no such elements" if missed else None
    requestor = f"{caller.user}@{caller.host}"
    _record(cluster, Happening.DELETED, target, f"requestor={requestor}")
    reason = f"Job deleted at request of {requestor}"
    for live in active:
        runs.delete(cluster, live, reason)
    if array:
        jobs.drop_waiting(cluster, job, array, target.positions)
    elif unstarted:
        jobs.end_unrun(cluster, job, None, reason)
    jobs.refresh(cluster, job)
    return None


def _hold(cluster: Cluster, caller: Caller, request: Hold, target: _Target) -> str | None:
    job, array = target.job, target.job.array
    if array:
        for kind in request.kinds:
            held = array.holds.pop(kind, Ranges())
            if held := (held - target.positions if request.release else held | target.positions):
                array.holds[kind] = held
    else:
        kinds, held_by = set(request.kinds), set(job.holds)
        now_held = held_by - kinds if request.release else held_by | kinds
        job.holds = "".join(kind for kind in _HOLD_KINDS if kind in now_held)
    verb = "released" if request.release else "set"
    detail = f"Holds {request.kinds} {verb} at request of {caller.user}@{caller.host}"
    _record(cluster, Happening.NOTED, target, detail)
    jobs.refresh(cluster, job)

    job_id = cluster.job_id(job, target.element)
    if array and not target.positions:
        return f"{job_id} has no such elements"
    if request.release:
        return f"{job_id} still waits for its dependencies" if job.awaits else None
    if (array is None or target.element is not None) and _active_runs(cluster, target):
        return f"{job_id} is already running; the hold will apply only if it is requeued"
    return None


def _record(cluster: Cluster, happening: Happening, target: _Target, detail: str) -> None:
    entry = Entry(cluster.now.wall, happening, target.job.number, target.element, None, detail)
    cluster.changes.history.append(entry)
