"""The dependency `aftercorr`, by which each element of an array waits for its namesake.

An element's namesake is the element with the same index in the other array. The array that waits
is a follower. Each array that it follows has a hold on it, which covers the elements whose
namesakes have not ended. So the news of a whole range of elements costs as much as that of one.
"""

from collections.abc import Iterator

from torsion.model.changes import HistoryEvent, HistoryKind
from torsion.model.job import Condition, Dependency, Job
from torsion.model.job_array import Cancellation, JobArray
from torsion.model.ranges import Ranges
from torsion.pbs import exit_status
from torsion.pbs.ids import format_id
from torsion.rules.jobs import lifecycle
from torsion.rules.state import Cluster

# TORQUE's comment on a job that a broken dependency has ended starts with this.
DEPENDENCY_COMMENT_START = "Job deleted as result of dependency on job "


def dependency_comment(parent_id: str, cause: str) -> str:
    return f"{DEPENDENCY_COMMENT_START}{parent_id}: {cause}"


def follow(cluster: Cluster, job: Job, follows: tuple[tuple[Job, ...], ...]) -> None:
    """Replaces the arrays that an array follows. The caller must then refresh the job."""
    array = job.array
    assert array is not None
    for choice, number in _followed(array):
        array.release(_hold_name(choice, number), array.every)
        cluster.dependencies.remove_follower(number, job.number)
    array.follows = numbers_of(follows)
    for choice, number in _followed(array):
        array.hold(_hold_name(choice, number), array.waiting)
    for parents in follows:
        for parent in parents:
            _take_ends(cluster, job, parent, _ended(cluster, parent))


def numbers_of(follows: tuple[tuple[Job, ...], ...]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(parent.number for parent in parents) for parents in follows)


def tell_followers(cluster: Cluster, parent: Job, positions: Ranges) -> None:
    """Passes on that the parent's elements at these positions have ended. It is safe to repeat."""
    for number in list(cluster.dependencies.followers_of(parent.number)):
        follower = cluster.jobs[number]
        if bulk := cluster.bulk_requests.that_may_change(follower):
            bulk.postponed_ends.append((parent, positions))
        elif _take_ends(cluster, follower, parent, positions):
            lifecycle.refresh(cluster, follower)


def reevaluate(cluster: Cluster, number: int, parent: Job | None) -> None:
    """Has a starting server tell an array's followers of all that has ended in that array."""
    followers = list(cluster.dependencies.followers_of(number))
    theirs = parent.array if parent else None
    if followers and parent and theirs:
        cluster.dependencies.announce_ends(parent, _ended(cluster, parent))
    # The store forgets a job only after its followers have been told. So an element waits for an
    # unknown namesake only if a record was damaged, and then nobody knows how that namesake ended.
    for follower in map(cluster.jobs.__getitem__, followers):
        array = follower.array
        assert array is not None
        known = array.namesakes_of(theirs, theirs.every | theirs.skipped) if theirs else Ranges()
        if _apply(cluster, follower, number, succeeded=Ranges(), failed=array.every - known):
            lifecycle.refresh(cluster, follower)


def unmet(job: Job, element: int | None) -> list[Dependency]:
    """Returns the `aftercorr` dependencies that an element, or any waiting element, waits for."""
    array = job.array
    if array is None or not array.follows:
        return []
    positions = array.waiting if element is None else array.positions_of([element])
    return [
        dependency
        for dependency, hold_name in _dependencies_and_holds(array)
        if array.holds.get(hold_name, Ranges()).overlaps(positions)
    ]


def all_of(job: Job) -> list[Dependency]:
    """Returns a job's `aftercorr` dependencies, whether they are met or not."""
    return [dependency for dependency, _ in _dependencies_and_holds(job.array)] if job.array else []


def is_dependent(job: Job, element: int | None) -> bool:
    """Whether a job or an element waits for another job in any way."""
    return job.dependent or bool(unmet(job, element))


def record_abort_on_parents(cluster: Cluster, job: Job) -> None:
    """Notes in the history of each job that this one waits for that it, or a part, was aborted.

    That is how `torsion rerun --with-dependants` finds the job.
    """
    parents = (dependency.number for dependency in (*job.awaits, *all_of(job)))
    job_id = cluster.job_id(job)
    for number in dict.fromkeys(parents):
        event = HistoryEvent(cluster.now.wall, HistoryKind.DEPENDANT_ABORTED, number, detail=job_id)
        cluster.changes.history.append(event)


def _followed(array: JobArray) -> Iterator[tuple[int, int]]:
    """Yields the number of each followed array, after the position of its tuple of alternatives."""
    for choice, numbers in enumerate(array.follows):
        for number in numbers:
            yield choice, number


def _hold_name(choice: int, number: int) -> str:
    return f"aftercorr{choice}:{number}"


def _dependencies_and_holds(array: JobArray) -> Iterator[tuple[Dependency, str]]:
    for choice, number in _followed(array):
        # A negative number keeps these choices apart from those of the job's other dependencies.
        shown_choice = -1 - choice if len(array.follows[choice]) > 1 else 0
        dependency = Dependency(Condition.NAMESAKE_SUCCEEDED, number, None, True, 0, shown_choice)
        yield dependency, _hold_name(choice, number)


def _ended(cluster: Cluster, parent: Job) -> Ranges:
    """Returns the parent's positions that have ended. Those that it skipped have succeeded."""
    assert parent.array is not None
    return parent.array.finished(cluster.runs.of(parent.number)) | parent.array.skipped


def _take_ends(cluster: Cluster, follower: Job, parent: Job, positions: Ranges) -> bool:
    """Applies the ends of the parent's elements to one follower. Returns whether it changed."""
    array, theirs = follower.array, parent.array
    assert array is not None and theirs is not None
    failed = theirs.unsuccessful(positions)
    return _apply(
        cluster,
        follower,
        parent.number,
        succeeded=array.namesakes_of(theirs, positions - failed),
        failed=array.namesakes_of(theirs, failed),
    )


def _apply(cluster: Cluster, follower: Job, number: int, succeeded: Ranges, failed: Ranges) -> bool:
    """Releases the elements whose namesakes succeeded, and ends those that have no hope left."""
    array = follower.array
    assert array is not None
    has_changed = False
    for choice, alternatives in enumerate(array.follows):
        own_hold = _hold_name(choice, number)
        held = array.holds.get(own_hold, Ranges())
        met, broken = held & succeeded, held & failed
        if not (met or broken):
            continue
        has_changed = True
        array.release(own_hold, broken)
        for alternative in alternatives:
            hold_name = _hold_name(choice, alternative)
            array.release(hold_name, met)
            broken -= array.holds.get(hold_name, Ranges())
        _cancel(cluster, follower, array, number, array.waiting_among(broken))
    return has_changed


def _cancel(cluster: Cluster, job: Job, array: JobArray, parent: int, positions: Ranges) -> None:
    if not positions:
        return
    parent_id = format_id(parent, cluster.server.name, array=True)
    comment = dependency_comment(parent_id, "its element with the same index did not succeed")
    if not any(earlier.by_dependency for earlier in array.cancellations):
        record_abort_on_parents(cluster, job)
    lowest = array.index(positions.lowest)
    if len(positions) == 1:
        event = HistoryEvent(
            cluster.now.wall, HistoryKind.ABORTED, job.number, lowest, None, comment
        )
        cluster.changes.history.append(event)
    else:
        cluster.record(
            HistoryKind.NOTED, job, f"{len(positions)} elements from {lowest} on: {comment}"
        )
    array.aborted = True
    reason = Cancellation(comment, exit_status.DELETED, by_dependency=True)
    lifecycle.end_waiting_elements(cluster, job, array, positions, reason)
