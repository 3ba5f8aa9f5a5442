"""Jobs that wait for other jobs."""

from collections.abc import Iterable
from typing import NamedTuple

from torsion.cluster import jobs, rights
from torsion.cluster.events import Caller, Recalled
from torsion.cluster.state import Cluster
from torsion.model.array import Array
from torsion.model.job import Condition, Dependency, Job
from torsion.model.run import Run
from torsion.pbs import errors, limits
from torsion.pbs.depend import Term, parse_depend
from torsion.pbs.ids import format_id
from torsion.pbs.text import counted

_UNMET = {
    Condition.STARTED: "it ended without starting",
    Condition.SUCCEEDED: "it did not succeed",
    Condition.FAILED: "it succeeded",
}


class Plan(NamedTuple):
    """What `-W depend=` comes to for one job."""

    awaits: tuple[Dependency, ...] = ()
    followers: tuple[tuple[Job, Dependency], ...] = ()  # Each, and what it is to await.
    expects: int = 0
    hopeless: str = ""  # Why it can never be met, if so.


def plan(cluster: Cluster, caller: Caller, job: Job, text: str, recalled: Recalled) -> Plan:
    """Changes nothing."""
    depend = parse_depend(text, cluster.server.name)
    awaits, followers, hopeless = [], [], ""
    for term in depend.after:
        parent, element = _named(cluster, term, recalled), term.job.element
        on_array = parent.array is not None
        dependency = Dependency(term.condition, parent.number, element, on_array, term.needed)
        last_run = None if element is None else recalled.runs.get((parent.number, element))
        verdict = _verdict(cluster, dependency, parent, last_run)
        if not verdict:
            awaits.append(dependency)
        if verdict is False:
            hopeless = hopeless or _why_broken(cluster, dependency)
    for term in depend.before:
        follower = _follower(cluster, caller, term, recalled)
        dependency = Dependency(term.condition, job.number, None, bool(job.array))
        if follower.outcome or follower.starts:
            how = "has started already" if follower.starts else "is complete"
            hopeless = hopeless or _deleted_for(cluster.job_id(follower), f"it {how}")
        else:
            followers.append((follower, dependency))
    _refuse_circles(cluster, job, awaits, [follower for follower, _ in followers])
    return Plan(tuple(dict.fromkeys(awaits)), tuple(followers), depend.on, hopeless)


def carry_out(cluster: Cluster, job: Job, plan: Plan) -> None:
    """Replaces what the job awaited. The job is refreshed, or else ended."""
    for dependency in job.awaits:
        cluster.remove_dependant(dependency.number, dependency.element, job.number)
    job.awaits, job.expects = plan.awaits, plan.expects
    start_awaiting(cluster, job)
    for follower, dependency in plan.followers:
        if follower.number not in cluster.dependants.get(job.number, {}).get(None, ()):
            follower.expects = max(0, follower.expects - 1)
        follower.awaits = tuple(dict.fromkeys((*follower.awaits, dependency)))
        cluster.add_dependant(dependency, follower.number)
        jobs.refresh(cluster, follower)
    if plan.hopeless:
        jobs.abort(cluster, job, plan.hopeless)
    else:
        jobs.refresh(cluster, job)


def start_awaiting(cluster: Cluster, job: Job) -> None:
    for dependency in job.awaits:
        cluster.add_dependant(dependency, job.number)


def settle(cluster: Cluster) -> None:
    """Passes news on to dependants. A loop, because chains can be thousands long."""
    while cluster.unsettled:
        parent, element, run = cluster.unsettled.popleft()
        by_element = cluster.dependants.get(parent.number, {})
        for number in sorted(by_element.get(element, ())):
            _review(cluster, cluster.jobs[number], parent, element, run)


def describe(cluster: Cluster, awaits: Iterable[Dependency], expects: int = 0) -> str:
    """In the form of `-W depend=`."""
    parents: dict[str, list[str]] = {"on": [str(expects)]} if expects else {}
    for dependency in awaits:
        name = dependency.condition.value
        if dependency.on_array and dependency.element is None:
            name = "afterstartarray" if name == Condition.STARTED else f"{name}array"
        count = f"[{dependency.count}]" if dependency.count else ""
        parents.setdefault(name, []).append(_parent_id(cluster, dependency) + count)
    return _clauses(parents)


def describe_followers(cluster: Cluster, number: int, element: int | None) -> str:
    followers: dict[str, list[str]] = {}
    for child, conditions in cluster.dependants.get(number, {}).get(element, {}).items():
        for condition in conditions:
            job_id = cluster.job_id(cluster.jobs[child])
            followers.setdefault(condition.replace("after", "before"), []).append(job_id)
    return _clauses(followers)


def _clauses(ids_by_type: dict[str, list[str]]) -> str:
    return ",".join(":".join((name, *ids)) for name, ids in ids_by_type.items())


def _named(cluster: Cluster, term: Term, recalled: Recalled) -> Job:
    number, element, bracketed = term.job
    job = cluster.jobs.get(number) or recalled.jobs.get(number)
    array = job.array if job else None
    job_id = format_id(number, cluster.server.name, element, bracketed)
    if not job or (bracketed and not (array and (element is None or array.has(element)))):
        raise errors.refusal(errors.BAD_DEPENDENCY, f"there is no job {job_id}")
    if array and term.needed > len(array.every):
        cause = f"{job_id} has only {counted(len(array.every), 'element')}"
        raise errors.refusal(errors.BAD_DEPENDENCY, cause)
    return job


def _follower(cluster: Cluster, caller: Caller, term: Term, recalled: Recalled) -> Job:
    follower = _named(cluster, term, recalled)
    job_id = cluster.job_id(follower)
    if not rights.may_change(caller, follower):
        raise errors.refusal(errors.UNAUTHORIZED, f"{job_id} is not yours to hold back")
    if term.job.element is not None or term.needed:
        raise errors.refusal(
            errors.BAD_DEPENDENCY, f"a job can come before all of {job_id} or none"
        )
    if len(follower.awaits) >= limits.DEPENDENCIES:
        raise errors.refusal(errors.BAD_DEPENDENCY, f"{job_id} depends on too many jobs already")
    return follower


def _refuse_circles(
    cluster: Cluster, job: Job, awaits: list[Dependency], followers: list[Job]
) -> None:
    def children(number: int) -> list[int]:
        return [child for it in cluster.dependants.get(number, {}).values() for child in it]

    later = [follower.number for follower in followers] + children(job.number)
    seen = set[int]()
    while later:
        if (number := later.pop()) not in seen:
            seen.add(number)
            later += children(number)
    parents = {dependency.number for dependency in awaits}
    if circle := (seen & parents) or ((seen | parents) & {job.number}):
        cause = f"it would wait for itself, by way of job {min(circle)}"
        raise errors.refusal(errors.BAD_DEPENDENCY, cause)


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
            jobs.abort(cluster, job, _why_broken(cluster, dependency))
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
    if array and dependency.count:
        return _counted_verdict(cluster, dependency, parent, array)
    if element is None or array is None:
        began = _begun(cluster, parent) > 0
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


def _counted_verdict(
    cluster: Cluster, dependency: Dependency, parent: Job, array: Array
) -> bool | None:
    undecided = parent.unfinished + parent.unconfirmed_kills
    ended = len(array.every) - undecided
    so_far = {
        Condition.STARTED: _begun(cluster, parent),
        Condition.SUCCEEDED: array.succeeded,
        Condition.FAILED: ended - array.succeeded,
        Condition.ENDED: ended,
    }[dependency.condition]
    if so_far >= dependency.count:
        return True
    return None if so_far + undecided >= dependency.count and parent.live else False


def _begun(cluster: Cluster, job: Job) -> int:
    runs = cluster.runs_of.get(job.number, {}).values()
    # A start that is concluded without having begun is taken off the count already.
    return job.starts - sum(not (it.began or it.record.outcome) for it in runs)


def _why_broken(cluster: Cluster, broken: Dependency) -> str:
    too_few = f"fewer than {broken.count} of its elements can meet {broken.condition}"
    why = too_few if broken.count else _UNMET[broken.condition]
    return _deleted_for(_parent_id(cluster, broken), why)


def _deleted_for(job_id: str, why: str) -> str:
    return f"Job deleted as result of dependency on job {job_id}: {why}"


def _parent_id(cluster: Cluster, dependency: Dependency) -> str:
    server = cluster.server.name
    return format_id(dependency.number, server, dependency.element, dependency.on_array)
