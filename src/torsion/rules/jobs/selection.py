"""Finding the jobs and elements that a request names, and the operations on such a selection."""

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
from torsion.rules.events import Caller, StoredRecords
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun

HOLD_KINDS = "sou"  # System, operator and user, in the order in which a job's holds are shown.


class SelectedJob(NamedTuple):
    """A job, or some elements of an array."""

    job: Job
    positions: Ranges  # The positions of the selected elements. It is empty for a plain job.
    element: int | None = None  # The element's index, if the request named a single element.

    @classmethod
    def whole(cls, job: Job) -> "SelectedJob":
        return cls(job, job.array.every if job.array else Ranges())

    @classmethod
    def of_run(cls, job: Job, run: Run) -> "SelectedJob":
        """Selects the job or element that a run belongs to."""
        if job.array is None or run.element is None:
            return cls.whole(job)
        return cls(job, Ranges.single(job.array.position(run.element)), run.element)

    def covers(self, element: int | None) -> bool:
        array = self.job.array
        return array is None or element is None or array.position(element) in self.positions

    def among(self, elements: Collection[int | None]) -> list[int | None]:
        """Returns those of the given elements that are selected. None is the job itself.

        It loops over the given elements or over the selected ones, whichever are fewer.
        """
        array = self.job.array
        if array is None or len(elements) <= len(self.positions):
            return [element for element in elements if self.covers(element)]
        candidates = (None, *array.indices(0, self.positions))
        return [element for element in candidates if element in elements]

    @property
    def is_whole(self) -> bool:
        return self.job.array is None or self.positions == self.job.array.every


def named_job(job: Job | None, ref: JobRef) -> Job:
    """Returns the job that has the id's number, and refuses an id that does not fit that job."""
    if job is None or (job.purged and job.outcome) or (ref.bracketed and job.array is None):
        raise errors.refusal(errors.UNKNOWN_JOB)
    if ref.element is not None and job.array and not job.array.has(ref.element):
        was_skipped = job.array.position(ref.element) in job.array.skipped
        cause = "the array left that index out, because it had succeeded before"
        raise errors.refusal(errors.UNKNOWN_JOB, cause if was_skipped else "")
    return job


def is_running(cluster: Cluster, job: Job) -> bool:
    return bool(runs_in(cluster, SelectedJob.whole(job), RunPhase.ACTIVE))


def as_problem(cluster: Cluster, error: errors.PbsError, job_id: str) -> Problem:
    """Returns the entry in a reply that says why one job id was refused."""
    subject = with_server(job_id, cluster.server.name)
    return Problem(error.code, error.text, error.cause, subject, job_id)


def find(
    cluster: Cluster, caller: Caller, text: str, elements: str | None, stored: StoredRecords
) -> SelectedJob:
    """Returns what an id names, if the caller may change it. `elements` is the value of `-t`."""
    job_id, indices = split_range(text)
    ref = parse_id(job_id, cluster.server.name)
    job = named_job(cluster.jobs.get(ref.number) or stored.jobs.get(ref.number), ref)
    if not permissions.may_change(caller, job):
        raise errors.refusal(errors.UNAUTHORIZED, detail="MSG=operation not permitted")
    array = job.array
    if elements is not None and (array is None or ref.element is not None or indices):
        raise errors.refusal(errors.BAD_ARRAY, "-t needs the id of a whole array")
    if array and ref.element is not None:
        return SelectedJob(job, Ranges.single(array.position(ref.element)), ref.element)
    if elements is not None:
        indices = elements
    if array and indices is not None:
        return SelectedJob(job, select(array, indices))
    return SelectedJob.whole(job)


def select(array: JobArray, indices: str) -> Ranges:
    """Returns the positions of the elements whose indices are in a list such as `1-5,9`."""
    try:
        return array.select(parse_indices(indices), input_limits.ARRAY_RANGES)
    except ValueError as error:
        raise errors.refusal(errors.BAD_ARRAY, str(error)) from None


def check_unfinished(cluster: Cluster, target: SelectedJob) -> None:
    job, element = target.job, target.element
    if job.array and element is not None:
        live = cluster.live_run(job.number, element)
        is_under_way = live is not None and live.record.outcome is None
        is_finished = not is_under_way and not job.array.is_waiting(element)
    else:
        is_finished = job.outcome is not None
    if is_finished:
        raise errors.refusal(errors.BAD_STATE, detail="MSG=invalid state for job - COMPLETE")


def check_whole_and_waiting(cluster: Cluster, target: SelectedJob) -> None:
    """Refuses a job that has a run, and a selection of only some of an array's elements."""
    if target.job.number in cluster.runs:
        raise errors.refusal(errors.BAD_STATE)
    if not target.is_whole:
        raise errors.refusal(errors.BAD_ARRAY, "this can be done only to the array as a whole")


def runs_in(cluster: Cluster, target: SelectedJob, last_phase: RunPhase) -> list[LiveRun]:
    """Returns the target's runs that have not gone beyond `last_phase`."""
    number, array = target.job.number, target.job.array
    if array is None or target.element is not None:
        live = cluster.live_run(number, target.element)
        found = [live] if live else []
    elif target.positions is array.every:
        found = list(cluster.runs.of(number).values())
    else:
        by_element = cluster.runs.of(number)
        found = [by_element[element] for element in target.among(by_element)]
    return [live for live in found if live.record.phase <= last_phase]


def checkpointed_elements(cluster: Cluster, target: SelectedJob) -> list[int | None]:
    """Returns the selected elements that have ever been checkpointed. None is the job itself."""
    return target.among(cluster.checkpoints.of(target.job.number))


def record(cluster: Cluster, target: SelectedJob, kind: HistoryKind, detail: str) -> None:
    """Adds an event to the history of the selected job or element."""
    event = HistoryEvent(cluster.now.wall, kind, target.job.number, target.element, None, detail)
    cluster.changes.history.append(event)


def check_may_release(job: Job, kinds: str) -> None:
    """Refuses to release the system hold of a job that is set aside for good."""
    if job.set_aside and job.set_aside.lasting and "s" in kinds:
        cause = f"it is set aside because {job.set_aside.cause}, and can only be deleted"
        raise errors.refusal(errors.BAD_STATE, cause)


def set_holds(target: SelectedJob, kinds: str, *, held: bool) -> None:
    """Sets or releases some kinds of hold. The caller must then refresh the job.

    Releasing the system hold of a job that is set aside gives the job another try. If the cause is
    lasting, that hold stays.
    """
    job, array = target.job, target.job.array
    if job.set_aside and "s" in kinds and not held:
        if job.set_aside.lasting:
            kinds = kinds.replace("s", "")
        else:
            job.set_aside = None
    if array is None:
        present = set(job.holds)
        wanted = present.union(kinds) if held else present.difference(kinds)
        job.holds = "".join(kind for kind in HOLD_KINDS if kind in wanted)
        return
    for kind in kinds:
        if held:
            array.hold(kind, target.positions)
        else:
            array.release(kind, target.positions)
