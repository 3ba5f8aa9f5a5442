"""Jobs that wait for other jobs."""

from collections.abc import Iterable

from torsion.cluster import jobs
from torsion.cluster.events import Recalled
from torsion.cluster.state import Cluster
from torsion.model.job import Condition, Dependency, Job
from torsion.model.records import Happening
from torsion.model.run import Run
from torsion.pbs import errors, exit_status
from torsion.pbs.depend import parse_depend
from torsion.pbs.ids import format_id


def resolve(
    cluster: Cluster, text: str, recalled: Recalled
) -> list[tuple[Dependency, bool | None]]:
    """Each dependency in `-W depend=`, and its verdict so far. Changes nothing."""
    resolved = []
    for condition, (number, element, bracketed) in parse_depend(text, cluster.server.name):
        parent = cluster.jobs.get(number) or recalled.jobs.get(number)
        array = parent.array if parent else None
        if not parent or (bracketed and not (array and (element is None or array.has(element)))):
            job_id = format_id(number, cluster.server.name, element, bracketed)
            raise errors.refusal(errors.BAD_DEPENDENCY, f"there is no job {job_id}")
        dependency = Dependency(condition, number, element, array is not None)
        last_run = None if element is None else recalled.runs.get((number, element))
        resolved.append((dependency, _verdict(cluster, dependency, parent, last_run)))
    return resolved


def start_awaiting(cluster: Cluster, job: Job) -> None:
    for dependency in job.awaits:
        cluster.add_dependant(dependency.number, dependency.element, job.number)


def settle(cluster: Cluster) -> None:
    """Passes news on to dependants. A loop, because chains can be thousands long."""
    while cluster.unsettled:
        parent, element, run = cluster.unsettled.popleft()
        by_element = cluster.dependants.get(parent.number, {})
        for number in sorted(by_element.get(element, ())):
            _review(cluster, cluster.jobs[number], parent, element, run)


def abort(cluster: Cluster, job: Job, broken: Dependency) -> str:
    """Ends a job whose dependency can never be met, and returns the reason."""
    why = {
        Condition.STARTED: "it ended without starting",
        Condition.SUCCEEDED: "it did not succeed",
        Condition.FAILED: "it succeeded",
    }[broken.condition]
    comment = f"Job deleted as result of dependency on job {_parent_id(cluster, broken)}: {why}"
    cluster.record(Happening.ABORTED, job, comment)
    jobs.end_unrun(cluster, job, exit_status.DELETED, comment)
    return comment


def describe(cluster: Cluster, dependencies: Iterable[Dependency]) -> str:
    """In the form of `-W depend=`."""
    parents: dict[str, list[str]] = {}
    for dependency in dependencies:
        name = dependency.condition.value
        if dependency.on_array and dependency.element is None:
            name = "afterstartarray" if name == Condition.STARTED else f"{name}array"
        parents.setdefault(name, []).append(_parent_id(cluster, dependency))
    return ",".join(":".join((name, *ids)) for name, ids in parents.items())


def _review(cluster: Cluster, job: Job, parent: Job, element: int | None, run: Run | None) -> None:
    remaining = []
    concerned = False
    for dependency in job.awaits:
        if dependency.number != parent.number or dependency.element != element:
            remaining.append(dependency)
        elif (verdict := _verdict(cluster, dependency, parent, run)) is None:
            remaining.append(dependency)
            concerned = True
        elif not verdict:
            abort(cluster, job, dependency)
            return
    if len(remaining) == len(job.awaits):
        return
    if not concerned:
        cluster.remove_dependant(parent.number, element, job.number)
    job.awaits = tuple(remaining)
    jobs.refresh(cluster, job)


def _verdict(cluster: Cluster, dependency: Dependency, parent: Job, run: Run | None) -> bool | None:
    """True if met, False if it never can be, and None until one of those is known."""
    element, array = dependency.element, parent.array
    if element is None or array is None:
        runs = cluster.runs_of.get(parent.number, {})
        began = parent.starts > len(runs) or any(live.began for live in runs.values())
        settled, outcome = not parent.live, parent.outcome
    else:
        live = cluster.live_run(parent.number, element)
        outcome = run.outcome if run and not live else None
        began = live.began if live else bool(run and run.start_count)
        settled = not live and not array.is_waiting(element)
    if dependency.condition is Condition.STARTED and began:
        return True
    if not settled:
        return None
    succeeded = outcome is not None and outcome.exit_status == 0
    return {
        Condition.STARTED: False,
        Condition.SUCCEEDED: succeeded,
        Condition.FAILED: not succeeded,
        Condition.ENDED: True,
    }[dependency.condition]


def _parent_id(cluster: Cluster, dependency: Dependency) -> str:
    server = cluster.server.name
    return format_id(dependency.number, server, dependency.element, dependency.on_array)
