"""Job dependencies, as given with `-W depend=`: checking them, and deciding when they are met.

A job that waits is a child, and the job or element that it waits for is its parent. A dependency is
met, or broken if it never can be met, or not yet decided. A broken dependency ends the child,
unless it has an alternative that is still open. `element_dependencies` handles `aftercorr`.

A child's record lists its dependencies. Storing a long list again as each parent ends would cost
the square of its length, so the list is shortened only when half of it is met. The table
`cluster.dependencies` is always exact, and a starting server evaluates the stored lists again.
"""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple, assert_never

from torsion.model.job import Condition, Dependency, Job
from torsion.model.job_array import JobArray
from torsion.model.job_refusal import JobRefused, Reason
from torsion.model.job_request import Dependencies, DependencyTerm
from torsion.model.run import Run
from torsion.pbs import input_limits
from torsion.pbs.escaping import counted
from torsion.pbs.ids import format_id
from torsion.rules import permissions
from torsion.rules.events import Caller, StoredRecords
from torsion.rules.jobs import element_dependencies, lifecycle
from torsion.rules.jobs.element_dependencies import dependency_comment
from torsion.rules.state import Cluster

# A list of up to this many dependencies is always stored exactly.
_MAX_SHORT_LIST = 32
_MAX_KEPT_IN_SPEC = 100

# The unit of work is the handling of one listed dependency. A batch's share of the work takes a few
# hundredths of a second.
_MAX_WORK_PER_BATCH = 25_000
_WORK_TO_EVALUATE = 4
_WORK_TO_TELL_CHILD = 2
_WORK_TO_REFRESH = 20
_WORK_TO_TELL_FOLLOWER = 50

_WHY_BROKEN = {
    Condition.STARTED: "it ended without starting",
    Condition.SUCCEEDED: "it did not succeed",
    Condition.FAILED: "it succeeded",
}


class DependencyPlan(NamedTuple):
    """The changes that one job's `-W depend=` calls for."""

    awaits: tuple[Dependency, ...] = ()  # The job's own dependencies that are not met yet.
    # The jobs that its `before` terms name, each with the dependency that it gains on this job.
    children: tuple[tuple[Job, Dependency], ...] = ()
    expects: int = 0  # From `on:N`: how many jobs are yet to name this job in a `before` term.
    hopeless: str = ""  # Why the job can never run, if a dependency is broken already.
    # The arrays that it follows with `aftercorr`. Each inner tuple has alternatives.
    follows: tuple[tuple[Job, ...], ...] = ()
    given: tuple[Dependency, ...] = ()  # For `JobSpec.dependencies`.


def plan(
    cluster: Cluster, caller: Caller, job: Job, depend: Dependencies, stored: StoredRecords
) -> DependencyPlan:
    """Checks a job's dependencies, and returns what `carry_out` should do. Raises JobRefused."""
    if max(depend.expected, len(depend.after) + len(depend.before)) > input_limits.DEPENDENCIES:
        raise _invalid(f"a job can depend on at most {input_limits.DEPENDENCIES} others")
    why_broken = ""

    unmet: list[Dependency] = []
    given: list[Dependency] = []
    follows = []
    for terms in _choices(depend.after):
        if any(term.condition is Condition.NAMESAKE_SUCCEEDED for term in terms):
            follows.append(tuple(_find_followed(cluster, job, term, stored) for term in terms))
            continue
        is_met = dict(_evaluate_term(cluster, term, stored) for term in terms)
        given += is_met
        if any(is_met.values()):
            continue
        undecided = [dependency for dependency, met in is_met.items() if met is None]
        unmet += undecided or is_met
        if not undecided and not why_broken:
            why_broken = _describe_broken(cluster, unmet[-1])
    followed = [parent.number for parents in follows for parent in parents]
    if len(followed) > input_limits.FOLLOWED_ARRAYS:
        raise _invalid(f"aftercorr can name at most {input_limits.FOLLOWED_ARRAYS} arrays")

    children = []
    for term in depend.before:
        child = _find_child(cluster, caller, term, stored)
        if not (child.outcome or child.starts):
            children.append((child, Dependency(term.condition, job.number, None, bool(job.array))))
        elif not why_broken:
            cause = "it has started already" if child.starts else "it is complete"
            why_broken = dependency_comment(cluster.job_id(child), cause)

    parents = {dependency.number for dependency in unmet}.union(followed)
    _check_no_cycle(cluster, job, parents, [child for child, _ in children])
    awaits = tuple(dict.fromkeys(unmet))
    kept = tuple(given[:_MAX_KEPT_IN_SPEC])
    return DependencyPlan(
        awaits, tuple(children), depend.expected, why_broken, tuple(follows), kept
    )


def carry_out(cluster: Cluster, job: Job, plan: DependencyPlan) -> None:
    """Replaces the job's dependencies. It then refreshes the job, or ends it if one is broken."""
    table = cluster.dependencies
    table.remove_child(job)
    job.awaits = plan.awaits
    job.expects = plan.expects
    if job.array:
        element_dependencies.follow(cluster, job, plan.follows)
    start_awaiting(cluster, job)
    for child, dependency in plan.children:
        groups = table.of(job.number, None).values()
        is_new_parent = not any(child.number in children for children in groups)
        if is_new_parent:
            child.expects = max(0, child.expects - 1)
        if not table.waits(child.number, dependency):
            table.unlist_met(child)
            child.awaits = (*child.awaits, dependency)
            table.add(dependency, child.number)
        lifecycle.refresh(cluster, child)
    if plan.hopeless:
        _abort(cluster, job, plan.hopeless)
    else:
        lifecycle.refresh(cluster, job)


def start_awaiting(cluster: Cluster, job: Job) -> None:
    """Adds the dependencies that a job's record lists to the cluster's table."""
    for dependency in job.awaits:
        cluster.dependencies.add(dependency, job.number)
    if job.array:
        for parent in chain.from_iterable(job.array.follows):
            cluster.dependencies.add_follower(parent, job.number)


def reevaluate(cluster: Cluster, number: int, parent: Job | None, runs: dict[int, Run]) -> None:
    """Has a starting server evaluate the dependencies on one parent again.

    `runs` has the last run of each awaited element that has had one.
    """
    table = cluster.dependencies
    element_dependencies.reevaluate(cluster, number, parent)
    for element in table.awaited_elements(number):
        if parent:
            table.announce(parent, element, None if element is None else runs.get(element))
            continue
        # The store forgets a parent only after its children have been told, and a broken dependency
        # ends the child. So a dependency on a forgotten parent must have been met.
        for dependency in table.of(number, element):
            table.decide(dependency, met=True)


def settle(cluster: Cluster) -> None:
    """Tells children of their parents' changes. Work beyond a batch's share waits for the next."""
    table = cluster.dependencies
    while table.has_news and table.work_in_batch < _MAX_WORK_PER_BATCH:
        if changed := table.pop_changed_parent():
            parent, element, run = changed
            for dependency in table.of(parent.number, element):
                table.work_in_batch += _WORK_TO_EVALUATE
                is_met = _evaluate(cluster, dependency, parent, run)
                if is_met is not None and not table.is_decided(dependency):
                    table.decide(dependency, met=is_met)
        elif ends := table.pop_ends():
            parent, positions = ends
            table.work_in_batch += _WORK_TO_TELL_FOLLOWER * len(table.followers_of(parent.number))
            element_dependencies.tell_followers(cluster, parent, positions)
        else:
            dependency, met, child = table.pop_decision()
            table.work_in_batch += _WORK_TO_TELL_CHILD
            if table.waits(child, dependency):
                _tell_child(cluster, cluster.jobs[child], dependency, met=met)


def describe(cluster: Cluster, dependencies: Iterable[Dependency], expects: int = 0) -> str:
    """Returns dependencies in the syntax of `-W depend=`."""
    ids_by_type: dict[str, list[str]] = {"on": [str(expects)]} if expects else {}
    alternatives: dict[int, list[str]] = {}
    for dependency in dependencies:
        type_name = _type_name(dependency)
        count = f"[{dependency.count}]" if dependency.count else ""
        parent_id = _parent_id(cluster, dependency) + count
        if dependency.choice:
            alternatives.setdefault(dependency.choice, []).append(f"{type_name}:{parent_id}")
        else:
            ids_by_type.setdefault(type_name, []).append(parent_id)
    choices = ("?".join(terms) for terms in alternatives.values())
    return ",".join(filter(None, (_join_terms(ids_by_type), *choices)))


def describe_followers(cluster: Cluster, number: int, element: int | None) -> str:
    """Returns the children of a job or element, as `before` terms of `-W depend=`."""
    ids_by_type: dict[str, list[str]] = {}
    for dependency, children in cluster.dependencies.of(number, element).items():
        ids = ids_by_type.setdefault(dependency.condition.replace("after", "before"), [])
        ids.extend(cluster.job_id(cluster.jobs[child]) for child in children)
    return _join_terms(ids_by_type)


def _type_name(dependency: Dependency) -> str:
    """Returns the dependency's type, by TORQUE's special name if it is on a whole array."""
    condition = dependency.condition
    is_on_whole_array = dependency.on_array and dependency.element is None
    if not is_on_whole_array or condition is Condition.NAMESAKE_SUCCEEDED:
        return condition.value
    return "afterstartarray" if condition is Condition.STARTED else f"{condition.value}array"


def _join_terms(ids_by_type: dict[str, list[str]]) -> str:
    return ",".join(":".join((type_name, *ids)) for type_name, ids in ids_by_type.items())


def _tell_child(cluster: Cluster, child: Job, dependency: Dependency, *, met: bool) -> None:
    """Applies a decided dependency to a child, unless an unfinished request may change it."""
    table = cluster.dependencies
    if bulk := cluster.bulk_requests.that_may_change(child):
        bulk.postponed[dependency] = met
        return
    if dependency.choice:
        _tell_of_alternative(cluster, child, dependency, met=met)
        return
    listed_count = len(child.awaits)
    if met:
        met_count = table.mark_met(dependency, child.number)
        if listed_count > _MAX_SHORT_LIST and 2 * met_count < listed_count:
            return
    table.work_in_batch += listed_count + _WORK_TO_REFRESH
    if met:
        table.unlist_met(child)
        lifecycle.refresh(cluster, child)
    else:
        _abort(cluster, child, _describe_broken(cluster, dependency))


def _tell_of_alternative(
    cluster: Cluster, child: Job, dependency: Dependency, *, met: bool
) -> None:
    """One alternative that is met does for all of them. Only the last to break ends the child."""
    table = cluster.dependencies
    table.work_in_batch += len(child.awaits) + _WORK_TO_REFRESH
    alternatives = [other for other in table.unmet(child) if other.choice == dependency.choice]
    if not met and len(alternatives) == 1:
        _abort(cluster, child, _describe_broken(cluster, dependency))
        return
    for settled in alternatives if met else [dependency]:
        table.mark_met(settled, child.number)
    table.unlist_met(child)
    lifecycle.refresh(cluster, child)


def _abort(cluster: Cluster, child: Job, comment: str) -> None:
    element_dependencies.record_abort_on_parents(cluster, child)
    lifecycle.abort(cluster, child, comment, by_dependency=True)


def _choices(terms: Iterable[DependencyTerm]) -> Iterable[list[DependencyTerm]]:
    """Groups the terms that are alternatives. Any other term is a group by itself."""
    groups: dict[object, list[DependencyTerm]] = {}
    for term in terms:
        groups.setdefault(term.choice or term, []).append(term)
    return groups.values()


def _evaluate_term(
    cluster: Cluster, term: DependencyTerm, stored: StoredRecords
) -> tuple[Dependency, bool | None]:
    parent = _find_job(cluster, term, stored)
    on_array = parent.array is not None
    dependency = Dependency(
        term.condition, parent.number, term.element, on_array, term.needed, term.choice
    )
    last_run = None if term.element is None else stored.runs.get((parent.number, term.element))
    return dependency, _evaluate(cluster, dependency, parent, last_run)


def _find_followed(cluster: Cluster, job: Job, term: DependencyTerm, stored: StoredRecords) -> Job:
    """Returns the array that an `aftercorr` term names, if each element has its namesake there."""
    if term.condition is not Condition.NAMESAKE_SUCCEEDED:
        raise _invalid("the alternatives to an aftercorr must be aftercorr too")
    parent = _find_job(cluster, term, stored)
    parent_id = cluster.job_id(parent)
    if job.array is None:
        raise _invalid("aftercorr is for arrays; a single job can wait with afterok")
    if parent.array is None:
        raise _invalid(f"aftercorr needs an array, and {parent_id} is none; use afterok")
    if term.element is not None or term.needed:
        raise _invalid(f"aftercorr must name the whole of {parent_id}")
    if (index := job.array.first_missing_from(parent.array)) is not None:
        raise _invalid(f"{parent_id} has no element {index} for this array's {index} to wait for")
    return parent


def _find_job(cluster: Cluster, term: DependencyTerm, stored: StoredRecords) -> Job:
    """Returns the job that a term names, which may be finished. Raises JobRefused."""
    names_array = term.is_array or term.element is not None
    job = cluster.jobs.get(term.number) or stored.jobs.get(term.number)
    array = job.array if job else None
    job_id = format_id(term.number, cluster.server.name, term.element, names_array)
    fits_array = array is not None and (term.element is None or array.has(term.element))
    if not job or (names_array and not fits_array):
        raise _invalid(f"there is no job {job_id}")
    if array and term.needed > len(array.every):
        raise _invalid(f"{job_id} has only {counted(len(array.every), 'element')}")
    return job


def _find_child(
    cluster: Cluster, caller: Caller, term: DependencyTerm, stored: StoredRecords
) -> Job:
    """Returns the job that a `before` term names, if the caller may add a dependency to it."""
    child = _find_job(cluster, term, stored)
    job_id = cluster.job_id(child)
    if not permissions.may_change(caller, child):
        raise JobRefused(
            Reason.NOT_PERMITTED, "", f"you may not make {job_id} wait for another job"
        )
    if term.element is not None or term.needed:
        raise _invalid(f"a `before` dependency must name the whole of {job_id}")
    if len(child.awaits) >= input_limits.DEPENDENCIES:
        raise _invalid(f"{job_id} depends on too many jobs already")
    return child


def _invalid(cause: str) -> JobRefused:
    return JobRefused(Reason.INVALID_DEPENDENCY, "dependencies", cause)


def _check_no_cycle(cluster: Cluster, job: Job, parents: set[int], new_children: list[Job]) -> None:
    """Refuses a plan by which the job would wait for itself, or for one of its descendants."""
    descendants = {child.number for child in new_children}
    unvisited = [job.number, *descendants]
    while unvisited:
        for children in cluster.dependencies.all_children(unvisited.pop()):
            unseen = set(children).difference(descendants)
            descendants |= unseen
            unvisited += unseen
    in_cycle = descendants & parents
    if not in_cycle and (job.number in descendants or job.number in parents):
        in_cycle = {job.number}
    if in_cycle:
        raise _invalid(f"it would wait for itself, by way of job {min(in_cycle)}")


def _evaluate(
    cluster: Cluster, dependency: Dependency, parent: Job, run: Run | None
) -> bool | None:
    """Returns True if the dependency is met, False if it is broken, and None if it is undecided.

    `run` is the last run of the element that the dependency names, if it names one.
    """
    element, array, condition = dependency.element, parent.array, dependency.condition
    if array and dependency.count:
        return _evaluate_count(cluster, dependency, parent, array)
    if element is None or array is None:
        began = condition is Condition.STARTED and _count_begun(cluster, parent) > 0
        is_over = not parent.live
        outcome = parent.outcome
    elif live := cluster.live_run(parent.number, element):
        began = live.began
        is_over = False
        outcome = None
    else:
        began = bool(run and run.start_count)
        is_over = not array.is_waiting(element)
        outcome = run.outcome if run else None
    if condition is Condition.STARTED and began:
        return True
    if not is_over:
        return None
    succeeded = outcome is not None and outcome.exit_status == 0
    match condition:
        case Condition.STARTED:
            return False
        case Condition.SUCCEEDED:
            return succeeded
        case Condition.FAILED:
            return not succeeded
        case Condition.ENDED:
            return True
        case Condition.NAMESAKE_SUCCEEDED:
            raise AssertionError("a job's `awaits` never has an aftercorr")
        case _:
            assert_never(condition)


def _evaluate_count(
    cluster: Cluster, dependency: Dependency, parent: Job, array: JobArray
) -> bool | None:
    """Evaluates a dependency that a given number of an array's elements must meet."""
    undecided = parent.unfinished + parent.unconfirmed_kills
    ended = len(array.every) - undecided
    match dependency.condition:
        case Condition.STARTED:
            so_far = _count_begun(cluster, parent)
        case Condition.SUCCEEDED:
            so_far = array.succeeded
        case Condition.FAILED:
            so_far = ended - array.succeeded
        case Condition.ENDED:
            so_far = ended
    if so_far >= dependency.count:
        return True
    may_yet_be_met = parent.live and so_far + undecided >= dependency.count
    return None if may_yet_be_met else False


def _count_begun(cluster: Cluster, job: Job) -> int:
    """Returns how many of the job's runs have begun their scripts."""
    runs = cluster.runs.of(job.number).values()
    # A run that got its outcome without beginning has been taken off `job.starts` already.
    still_starting = sum(not (live.began or live.record.outcome) for live in runs)
    return job.starts - still_starting


def _describe_broken(cluster: Cluster, dependency: Dependency) -> str:
    if dependency.count:
        cause = f"fewer than {dependency.count} of its elements can meet {dependency.condition}"
    else:
        cause = _WHY_BROKEN[dependency.condition]
    return dependency_comment(_parent_id(cluster, dependency), cause)


def _parent_id(cluster: Cluster, dependency: Dependency) -> str:
    server = cluster.server.name
    return format_id(dependency.number, server, dependency.element, dependency.on_array)
