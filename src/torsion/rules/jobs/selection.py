"""The jobs and elements that a command names."""

from collections.abc import Collection
from typing import NamedTuple

from torsion.model.changes import HistoryEvent, HistoryKind
from torsion.model.job import Job
from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.model.run import Run, RunPhase
from torsion.pbs import errors, input_limits
from torsion.pbs.array_spec import parse_indices
from torsion.pbs.ids import JobRef, parse_id, split_range, with_server
from torsion.protocol.replies import Problem
from torsion.rules import permissions
from torsion.rules.events import Caller, FinishedJobs
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun

HOLD_KINDS = "sou"


class SelectedJob(NamedTuple):
    job: Job
    positions: Ranges  # Of an array's elements.
    element: int | None = None  # If just one was named.

    @classmethod
    def whole(cls, job: Job) -> "SelectedJob":
        return cls(job, job.array.every if job.array else Ranges())

    @classmethod
    def of_run(cls, job: Job, run: Run) -> "SelectedJob":
        if job.array is None or run.element is None:
            return cls.whole(job)
        return cls(job, Ranges.single(job.array.position(run.element)), run.element)

    def covers(self, element: int | None) -> bool:
        array = self.job.array
        return array is None or element is None or array.position(element) in self.positions

    def among(self, elements: Collection[int | None]) -> list[int | None]:
        """Those of the elements that it covers, at the cost of whichever are fewer."""
        array = self.job.array
        if array is None or len(elements) <= len(self.positions):
            return [element for element in elements if self.covers(element)]
        candidates = (None, *array.indices(0, self.positions))
        return [element for element in candidates if element in elements]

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


def is_running(cluster: Cluster, job: Job) -> bool:
    return bool(runs_in(cluster, SelectedJob.whole(job), RunPhase.ACTIVE))


def problem(cluster: Cluster, error: errors.PbsError, job_id: str) -> Problem:
    subject = with_server(job_id, cluster.server.name)
    return Problem(error.code, error.text, error.cause, subject, job_id)


def find(
    cluster: Cluster, caller: Caller, text: str, elements: str | None, recalled: FinishedJobs
) -> SelectedJob:
    job_id, indices = split_range(text)
    ref = parse_id(job_id, cluster.server.name)
    job = named_job(cluster.jobs.get(ref.number) or recalled.jobs.get(ref.number), ref)
    if not permissions.may_change(caller, job):
        raise errors.refusal(errors.UNAUTHORIZED, detail="MSG=operation not permitted")
    array = job.array
    if elements is not None and (array is None or ref.element is not None or indices):
        raise errors.refusal(errors.BAD_ARRAY, "-t needs the id of a whole array")
    if array and ref.element is not None:
        return SelectedJob(job, Ranges.single(array.position(ref.element)), ref.element)
    indices = indices if elements is None else elements
    return (
        SelectedJob(job, select(array, indices))
        if array and indices is not None
        else SelectedJob.whole(job)
    )


def select(array: JobArray, indices: str) -> Ranges:
    try:
        return array.select(parse_indices(indices), input_limits.ARRAY_RANGES)
    except ValueError as error:
        raise errors.refusal(errors.BAD_ARRAY, str(error)) from None


def check_unfinished(cluster: Cluster, target: SelectedJob) -> None:
    job, element = target.job, target.element
    finished = job.outcome is not None
    if job.array and element is not None:
        live = cluster.live_run(job.number, element)
        finished = not job.array.is_waiting(element) and not (live and live.record.outcome is None)
    if finished:
        raise errors.refusal(errors.BAD_STATE, detail="MSG=invalid state for job - COMPLETE")


def whole_and_unstarted(cluster: Cluster, target: SelectedJob) -> Job:
    if target.job.number in cluster.runs:
        raise errors.refusal(errors.BAD_STATE)
    if not target.is_whole:
        raise errors.refusal(errors.BAD_ARRAY, "this can be done only to the array as a whole")
    return target.job


def runs_in(cluster: Cluster, target: SelectedJob, latest: RunPhase) -> list[LiveRun]:
    """The target's runs that have not gone beyond that phase."""
    number, array = target.job.number, target.job.array
    if array is None or target.element is not None:
        found = [live] if (live := cluster.live_run(number, target.element)) else []
    elif target.positions is array.every:
        found = list(cluster.runs.of(number).values())
    else:
        by_element = cluster.runs.of(number)
        found = [by_element[element] for element in target.among(by_element)]
    return [live for live in found if live.record.phase <= latest]


def with_progress(cluster: Cluster, target: SelectedJob) -> list[int | None]:
    """Those of its elements, or the job itself, that have ever been checkpointed."""
    return target.among(cluster.checkpoints.of(target.job.number))


def record(cluster: Cluster, target: SelectedJob, happening: HistoryKind, detail: str) -> None:
    entry = HistoryEvent(
        cluster.now.wall, happening, target.job.number, target.element, None, detail
    )
    cluster.changes.history.append(entry)


def check_may_release(job: Job, kinds: str) -> None:
    if job.set_aside and job.set_aside.lasting and "s" in kinds:
        cause = f"it is set aside because {job.set_aside.cause}, and can only be deleted"
        raise errors.refusal(errors.BAD_STATE, cause)


def set_holds(target: SelectedJob, kinds: str, *, held: bool) -> None:
    """Without its system hold, a job that is set aside has another try, if it may have one."""
    job, array = target.job, target.job.array
    if job.set_aside and "s" in kinds and not held:
        if job.set_aside.lasting:
            kinds = kinds.replace("s", "")
        else:
            job.set_aside = None
    if array is None:
        now_held = set(job.holds) | set(kinds) if held else set(job.holds) - set(kinds)
        job.holds = "".join(kind for kind in HOLD_KINDS if kind in now_held)
        return
    for kind in kinds:
        if held:
            array.hold(kind, target.positions)
        else:
            array.release(kind, target.positions)
