"""Jobs that wait for other jobs.

A job's record lists what it awaits. Storing a long list again as each parent ends would cost the
square of its length, so it is shortened only when half of it is met. `cluster.dependencies` always
has the truth, and a starting server judges the listed dependencies afresh.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torsion.model.job import Condition, Dependency, Job
from torsion.model.job_array import JobArray
from torsion.model.job_refusal import JobRefused, Reason
from torsion.model.job_request import Dependencies, DependencyTerm
from torsion.model.run import Run
from torsion.pbs import input_limits
from torsion.pbs.escaping import counted
from torsion.pbs.ids import format_id
from torsion.protocol.requests import SubmitMany
from torsion.rules import permissions
from torsion.rules.events import Caller, FinishedJobs
from torsion.rules.jobs import lifecycle
from torsion.rules.state import Cluster

# A list of up to so many dependencies is always stored exactly.
_SHORT_LIST = 32
# Work is counted in dependencies handled. A batch's share takes a few hundredths of a second.
_WORK_PER_BATCH, _WORK_OF_A_REFRESH = 25_000, 20
_UNMET = {
    Condition.STARTED: "it ended without starting",
    Condition.SUCCEEDED: "it did not succeed",
    Condition.FAILED: "it succeeded",
}


class DependencyPlan(NamedTuple):
    """What `-W depend=` comes to for one job."""

    awaits: tuple[Dependency, ...] = ()
    followers: tuple[tuple[Job, Dependency], ...] = ()  # Each, and what it is to await.
    expects: int = 0
    hopeless: str = ""  # Why it can never be met, if so.


def plan(
    cluster: Cluster, caller: Caller, job: Job, depend: Dependencies, recalled: FinishedJobs
) -> DependencyPlan:
    """Changes nothing."""
    if max(depend.expected, len(depend.after) + len(depend.before)) > input_limits.DEPENDENCIES:
        raise _invalid(f"a job can depend on at most {input_limits.DEPENDENCIES} others")
    awaits, followers, hopeless = [], [], ""
    for term in depend.after:
        parent, element = _named(cluster, term, recalled), term.element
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
    return DependencyPlan(tuple(dict.fromkeys(awaits)), tuple(followers), depend.expected, hopeless)


def carry_out(cluster: Cluster, job: Job, plan: DependencyPlan) -> None:
    """Replaces what the job awaited. The job is refreshed, or else ended."""
    dependants = cluster.dependencies
    dependants.remove_child(job)
    job.awaits, job.expects = plan.awaits, plan.expects
    start_awaiting(cluster, job)
    for follower, dependency in plan.followers:
        groups = dependants.of(job.number, None).values()
        if not any(follower.number in children for children in groups):
            follower.expects = max(0, follower.expects - 1)
        if not dependants.waits(follower.number, dependency):
            cluster.dependencies.unlist_met(follower)
            follower.awaits = (*follower.awaits, dependency)
            dependants.add(dependency, follower.number)
        lifecycle.refresh(cluster, follower)
    if plan.hopeless:
        lifecycle.abort(cluster, job, plan.hopeless)
    else:
        lifecycle.refresh(cluster, job)


def start_awaiting(cluster: Cluster, job: Job) -> None:
    for dependency in job.awaits:
        cluster.dependencies.add(dependency, job.number)


def judge_afresh(cluster: Cluster, number: int, parent: Job | None, runs: dict[int, Run]) -> None:
    """For a starting server. `runs` are the last ones of the awaited elements that have had any."""
    for element in cluster.dependencies.awaited_elements(number):
        if parent:
            cluster.dependencies.announce(
                parent, element, None if element is None else runs.get(element)
            )
            continue
        # No job is forgotten while news of it is on its way, and bad news ends those that wait.
        for dependency in cluster.dependencies.of(number, element):
            cluster.dependencies.decide(dependency, met=True)


def settle(cluster: Cluster) -> None:
    """Passes news on to dependants. What is too much for this batch is left for the next."""
    dependants = cluster.dependencies
    while dependants.has_news and dependants.work_in_batch < _WORK_PER_BATCH:
        if changed := dependants.pop_changed_parent():
            parent, element, run = changed
            for dependency in dependants.of(parent.number, element):
                dependants.work_in_batch += 4
                verdict = _verdict(cluster, dependency, parent, run)
                if verdict is not None and not dependants.is_decided(dependency):
                    dependants.decide(dependency, met=verdict)
        else:
            dependency, met, child = dependants.pop_decision()
            dependants.work_in_batch += 2
            if dependants.waits(child, dependency):
                _tell_child(cluster, cluster.jobs[child], dependency, met=met)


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
    for dependency, children in cluster.dependencies.of(number, element).items():
        ids = followers.setdefault(dependency.condition.replace("after", "before"), [])
        ids += (cluster.job_id(cluster.jobs[child]) for child in children)
    return _clauses(followers)


def _tell_child(cluster: Cluster, child: Job, dependency: Dependency, *, met: bool) -> None:
    dependants = cluster.dependencies
    for bulk in cluster.bulk_requests:
        # `qdel A B` must not let B start, or end it, just because it came to A first.
        if not isinstance(bulk.request, SubmitMany) and permissions.may_change(bulk.caller, child):
            bulk.postponed[dependency] = met
            return
    if met:
        met_count = dependants.mark_met(dependency, child.number)
        if len(child.awaits) > _SHORT_LIST and 2 * met_count < len(child.awaits):
            return
    cluster.dependencies.work_in_batch += len(child.awaits) + _WORK_OF_A_REFRESH
    if met:
        cluster.dependencies.unlist_met(child)
        lifecycle.refresh(cluster, child)
    else:
        lifecycle.abort(cluster, child, _why_broken(cluster, dependency))


def _clauses(ids_by_type: dict[str, list[str]]) -> str:
    return ",".join(":".join((name, *ids)) for name, ids in ids_by_type.items())


def _named(cluster: Cluster, term: DependencyTerm, recalled: FinishedJobs) -> Job:
    number, element, bracketed = term.number, term.element, term.is_array
    bracketed = bracketed or element is not None
    job = cluster.jobs.get(number) or recalled.jobs.get(number)
    array = job.array if job else None
    job_id = format_id(number, cluster.server.name, element, bracketed)
    if not job or (bracketed and not (array and (element is None or array.has(element)))):
        raise _invalid(f"there is no job {job_id}")
    if array and term.needed > len(array.every):
        cause = f"{job_id} has only {counted(len(array.every), 'element')}"
        raise _invalid(cause)
    return job


def _follower(
    cluster: Cluster, caller: Caller, term: DependencyTerm, recalled: FinishedJobs
) -> Job:
    follower = _named(cluster, term, recalled)
    job_id = cluster.job_id(follower)
    if not permissions.may_change(caller, follower):
        raise JobRefused(Reason.NOT_PERMITTED, "", f"{job_id} is not yours to hold back")
    if term.element is not None or term.needed:
        raise _invalid(f"a job can come before all of {job_id} or none")
    if len(follower.awaits) >= input_limits.DEPENDENCIES:
        raise _invalid(f"{job_id} depends on too many jobs already")
    return follower


def _invalid(cause: str) -> JobRefused:
    return JobRefused(Reason.INVALID_DEPENDENCY, "dependencies", cause)


def _refuse_circles(
    cluster: Cluster, job: Job, awaits: list[Dependency], followers: list[Job]
) -> None:
    seen = {follower.number for follower in followers}
    unvisited = [job.number, *seen]
    while unvisited:
        for children in cluster.dependencies.all_children(unvisited.pop()):
            new = set(children).difference(seen)
            seen |= new
            unvisited += new
    parents = {dependency.number for dependency in awaits}
    if circle := (seen & parents) or ((seen | parents) & {job.number}):
        cause = f"it would wait for itself, by way of job {min(circle)}"
        raise _invalid(cause)


def _verdict(cluster: Cluster, dependency: Dependency, parent: Job, run: Run | None) -> bool | None:
    """True if met, False if it never can be, and None until one of those is known."""
    element, array = dependency.element, parent.array
    if array and dependency.count:
        return _counted_verdict(cluster, dependency, parent, array)
    if element is None or array is None:
        began = dependency.condition is Condition.STARTED and _begun(cluster, parent) > 0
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
    cluster: Cluster, dependency: Dependency, parent: Job, array: JobArray
) -> bool | None:
    undecided = parent.unfinished + parent.unconfirmed_kills
    ended = len(array.every) - undecided
    match dependency.condition:
        case Condition.STARTED:
            so_far = _begun(cluster, parent)
        case Condition.SUCCEEDED:
            so_far = array.succeeded
        case Condition.FAILED:
            so_far = ended - array.succeeded
        case Condition.ENDED:
            so_far = ended
    if so_far >= dependency.count:
        return True
    return None if so_far + undecided >= dependency.count and parent.live else False


def _begun(cluster: Cluster, job: Job) -> int:
    runs = cluster.runs.of(job.number).values()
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
