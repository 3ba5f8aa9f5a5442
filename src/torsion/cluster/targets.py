"""The jobs and elements that a command names."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from torsion.cluster import rights
from torsion.cluster.events import Caller, Recalled
from torsion.cluster.filtering import NeedsFilter
from torsion.cluster.state import Cluster, LiveRun
from torsion.model.array import Array
from torsion.model.job import Job
from torsion.model.ranges import Ranges
from torsion.model.records import Entry, Happening
from torsion.model.run import Run, RunPhase
from torsion.pbs import errors, limits
from torsion.pbs.arrays import parse_indices
from torsion.pbs.ids import JobRef, parse_id, split_range, with_server
from torsion.pbs.text import counted
from torsion.wire.replies import Done, Problem
from torsion.wire.requests import Delete, JobChange, Sweeping

HOLD_KINDS = "sou"


class Target(NamedTuple):
    job: Job
    positions: Ranges  # Of an array's elements.
    element: int | None = None  # If just one was named.

    @classmethod
    def whole(cls, job: Job) -> "Target":
        return cls(job, job.array.every if job.array else Ranges())

    @classmethod
    def of_run(cls, job: Job, run: Run) -> "Target":
        if job.array is None or run.element is None:
            return cls.whole(job)
        return cls(job, Ranges.single(job.array.position(run.element)), run.element)

    def covers(self, element: int | None) -> bool:
        array = self.job.array
        return array is None or element is None or array.position(element) in self.positions

    @property
    def is_whole(self) -> bool:
        return self.job.array is None or self.positions == self.job.array.every


def named_job(job: Job | None, ref: JobRef) -> Job:
    """Checks that the id fits the job that has its number."""
    if job is None or (job.purged and job.outcome) or (ref.bracketed and job.array is None):
        raise errors.refusal(errors.UNKNOWN_JOB)
    if ref.element is not None and job.array and not job.array.has(ref.element):
        raise errors.refusal(errors.UNKNOWN_JOB)
    return job


def for_each(
    cluster: Cluster,
    caller: Caller,
    request: JobChange,
    recalled: Recalled,
    act: Callable[[Target], str | None],
    applies: Callable[[Job], bool] = lambda job: True,
) -> Done:
    """`act` may return a warning. One job's refusal does not stop the others.

    A request for everything passes over the jobs of which `applies` is false.
    """
    done, finished_too = Done(), isinstance(request, Delete) and request.purge
    swept = _swept(cluster, caller, request, applies, done) if isinstance(request, Sweeping) else []
    named = set()
    for text in request.jobs:
        try:
            target = find(cluster, caller, text, request.elements, recalled)
            if target.is_whole:
                named.add(target.job.number)
            if not finished_too:
                check_unfinished(cluster, target)
            if target.job.array and not target.positions:
                done.warnings.append(f"{cluster.job_id(target.job)} has no such elements")
            elif warning := act(target):
                done.warnings.append(warning)
        except errors.PbsError as error:
            done.problems.append(problem(cluster, error, text))
            if isinstance(error, NeedsFilter):
                done.proposals.append(replace(error.proposal, job=text))
    for job in swept:
        try:
            if job.number not in named and not job.outcome and (warning := act(Target.whole(job))):
                done.warnings.append(warning)
        except errors.PbsError as error:
            done.problems.append(problem(cluster, error, cluster.job_id(job)))
    return done


def _swept(
    cluster: Cluster, caller: Caller, request: Sweeping, applies: Callable[[Job], bool], done: Done
) -> list[Job]:
    """An operator's `all` leaves other users' jobs alone, as anyone's does, and says so."""
    if not request.everything:
        return []
    if request.all_users and not caller.operator:
        cause = "`everyone` is for operators; `all` means your own jobs"
        raise errors.refusal(errors.UNAUTHORIZED, cause)
    found = [
        job
        for job in cluster.jobs.values()
        if job.outcome is None and rights.may_change(caller, job) and applies(job)
    ]
    if request.all_users:
        return found
    own = [job for job in found if job.shape.user == caller.user]
    if others := len(found) - len(own):
        done.warnings.append(
            f"`all` means your own jobs, and leaves out {counted(others, 'job')} of other users;"
            " to include theirs, say `everyone` in its place"
        )
    return own


def is_running(cluster: Cluster, job: Job) -> bool:
    return bool(runs_in(cluster, Target.whole(job), RunPhase.ACTIVE))


def problem(cluster: Cluster, error: errors.PbsError, job_id: str) -> Problem:
    subject = with_server(job_id, cluster.server.name)
    return Problem(error.code, error.text, error.cause, subject, job_id)


def find(
    cluster: Cluster, caller: Caller, text: str, elements: str | None, recalled: Recalled
) -> Target:
    job_id, indices = split_range(text)
    ref = parse_id(job_id, cluster.server.name)
    job = named_job(cluster.jobs.get(ref.number) or recalled.jobs.get(ref.number), ref)
    if not rights.may_change(caller, job):
        raise errors.refusal(errors.UNAUTHORIZED, detail="MSG=operation not permitted")
    array = job.array
    if elements is not None and (array is None or ref.element is not None or indices):
        raise errors.refusal(errors.BAD_ARRAY, "-t needs the id of a whole array")
    if array and ref.element is not None:
        return Target(job, Ranges.single(array.position(ref.element)), ref.element)
    indices = indices if elements is None else elements
    return (
        Target(job, select(array, indices)) if array and indices is not None else Target.whole(job)
    )


def select(array: Array, indices: str) -> Ranges:
    try:
        return array.select(parse_indices(indices), limits.ARRAY_RANGES)
    except ValueError as error:
        raise errors.refusal(errors.BAD_ARRAY, str(error)) from None


def check_unfinished(cluster: Cluster, target: Target) -> None:
    job, element = target.job, target.element
    finished = job.outcome is not None
    if job.array and element is not None:
        live = cluster.live_run(job.number, element)
        finished = not job.array.is_waiting(element) and not (live and live.record.outcome is None)
    if finished:
        raise errors.refusal(errors.BAD_STATE, detail="MSG=invalid state for job - COMPLETE")


def whole_and_unstarted(cluster: Cluster, target: Target) -> Job:
    if target.job.number in cluster.runs_of:
        raise errors.refusal(errors.BAD_STATE)
    if not target.is_whole:
        raise errors.refusal(errors.BAD_ARRAY, "this can be done only to the array as a whole")
    return target.job


def runs_in(cluster: Cluster, target: Target, latest: RunPhase) -> list[LiveRun]:
    """The target's runs that have not gone beyond that phase."""
    number, array = target.job.number, target.job.array
    if array is None or target.element is not None:
        found = [live] if (live := cluster.live_run(number, target.element)) else []
    else:
        found = [
            live
            for element, live in cluster.runs_of.get(number, {}).items()
            if element is not None and array.position(element) in target.positions
        ]
    return [live for live in found if live.record.phase <= latest]


def with_progress(cluster: Cluster, target: Target) -> list[int | None]:
    """Those of its elements, or the job itself, that have ever been checkpointed."""
    return [it for it in cluster.progress.get(target.job.number, ()) if target.covers(it)]


def record(cluster: Cluster, target: Target, happening: Happening, detail: str) -> None:
    entry = Entry(cluster.now.wall, happening, target.job.number, target.element, None, detail)
    cluster.changes.history.append(entry)


def set_holds(target: Target, kinds: str, *, held: bool) -> None:
    job, array = target.job, target.job.array
    if array is None:
        now_held = set(job.holds) | set(kinds) if held else set(job.holds) - set(kinds)
        job.holds = "".join(kind for kind in HOLD_KINDS if kind in now_held)
        return
    for kind in kinds:
        if held:
            array.hold(kind, target.positions)
        else:
            array.release(kind, target.positions)
