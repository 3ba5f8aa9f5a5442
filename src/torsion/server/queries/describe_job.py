"""Answering `DescribeJob`, for `torsion show`: a job's request, attempts and related jobs."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, islice

from msgspec import json
from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.job import Condition, Dependency, Job, JobSpec
from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.model.run import Run, RunPhase, Usage
from torsion.pbs.array_spec import format_indices, format_indices_and_limit
from torsion.pbs.escaping import one_line
from torsion.pbs.ids import format_id
from torsion.pbs.resources import with_retry
from torsion.protocol.api_types import Attempt, FailureGroup, JobDetails, Parent
from torsion.protocol.replies import Lines
from torsion.protocol.requests import DescribeJob
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.rules.jobs import dependencies, element_dependencies
from torsion.rules.runs import run_result
from torsion.rules.state import Cluster
from torsion.server.commit.engine import Engine
from torsion.server.commit.job_family import family_of
from torsion.server.formats.qstat_attributes import elapsed_s
from torsion.server.queries import job_view
from torsion.server.queries.find_job import find_job, is_remembered
from torsion.server.queries.job_info import job_info
from torsion.server.queries.sweep_rows import row_of
from torsion.server.queries.usage_samples import samples_of

_MAX_ATTEMPTS = 200
_MAX_RELATED_JOBS = 30_000
_MAX_RANGES_SHOWN = 20
_MAX_LINKED_JOBS = 100


def describe_job(engine: Engine, caller: Caller, request: DescribeJob, now: float) -> Lines:
    cluster, store = engine.cluster, engine.store
    with store.one_moment():
        listed, element = find_job(engine, caller, request.job, now)
        job = listed.job
        spec = engine.spec(job.number)
        runs = store.attempts(job.number, element, _MAX_ATTEMPTS)
        reruns = _related_ids(engine, job, HistoryKind.RESUBMITTED)
        aborted_dependants = _related_ids(engine, job, HistoryKind.DEPENDANT_ABORTED)
        family = family_of(job.number, store, engine.array_cache.job, engine.spec)
        awaited = [*cluster.dependencies.unmet(job), *element_dependencies.all_of(job)]

    view = job_view.view_of(listed, element)
    info = job_info(cluster, view, spec, job_view.comment(cluster, view, {}))
    if spec.sweep:
        info = replace(info, row=row_of(engine, caller, view, spec.sweep))
    shows_private = permissions.may_change(caller, job)
    listed_resources = spec.resources_of(view.run.attempt) if view.run else spec.resources
    whole_array = job.array if element is None else None
    server_name, is_array = cluster.server.name, job.array is not None
    parents = {format_id(each.number, server_name, array=each.on_array): None for each in awaited}
    details = JobDetails(
        job=info,
        resources=with_retry(listed_resources, job_view.retry_of(view)),
        directory=_as_text(spec.start_dir),
        arguments=list(map(_as_text, spec.arguments)) if shows_private else [],
        is_command=spec.is_command,
        joins_streams=spec.join != "n" or info.output_path == info.error_path,
        columns=list(spec.sweep.columns) if spec.sweep and shows_private else None,
        indices=format_indices_and_limit(whole_array, _MAX_RANGES_SHOWN) if whole_array else "",
        dependencies=dependencies.describe(cluster, awaited, job.expects),
        rerun_of=None
        if spec.rerun_of is None
        else format_id(spec.rerun_of, server_name, array=is_array),
        reruns=reruns,
        family=[
            cluster.job_id(member)
            for member in reversed(family)
            if is_remembered(cluster, member, now) and (member.live or not member.purged)
        ],
        parents=list(parents),
        aborted_dependants=aborted_dependants,
        attempts=[_attempt(cluster, run) for run in runs],
        cancelled=_cancelled(whole_array) if whole_array else [],
        collects_output=spec.collects_output,
        depends_on=_depends_on(cluster, spec, awaited),
        dependants=_dependants(cluster, caller, job, element),
        samples=samples_of(cluster, runs[-1]) if runs else [],
    )
    return Lines([json.encode(details).decode()])


def _related_ids(engine: Engine, job: Job, kind: HistoryKind) -> list[str]:
    """Returns the ids of the jobs that the job's history names, if they are still remembered."""
    numbers = engine.store.related_jobs(job.number, kind, _MAX_RELATED_JOBS)
    is_array = engine.store.are_arrays(numbers)
    server_name = engine.cluster.server.name
    return [format_id(number, server_name, array=is_array[number]) for number in sorted(is_array)]


def _as_text(value: bytes) -> str:
    return value.decode(errors="backslashreplace")


def _attempt(cluster: Cluster, run: Run) -> Attempt:
    run = job_view.with_live_usage(cluster, run)
    usage = run.usage or Usage()
    end = run.own_end
    if end:
        reason = end.comment
    else:
        reason = "" if run.phase is RunPhase.ACTIVE else run_result.why_stopping(run)
    return Attempt(
        node=run.allocations[0].node,
        started_at=run.started_at,
        walltime_s=elapsed_s(cluster, run) if run.phase is RunPhase.ACTIVE else usage.walltime_s,
        peak_memory_bytes=usage.memory_kb << 10,
        exit_status=end.exit_status if end else None,
        reason=one_line(reason),
    )


def _cancelled(array: JobArray) -> list[FailureGroup]:
    """Returns one group for each reason, which the array may have noted at several times."""
    by_reason: dict[tuple[str, int | None], Ranges] = defaultdict(Ranges)
    for cancellation in array.cancellations:
        by_reason[cancellation.comment, cancellation.exit_status] |= cancellation.positions
    return [
        FailureGroup(
            comment,
            status,
            len(positions),
            format_indices(array, positions, _MAX_RANGES_SHOWN),
            outcome="deleted",
        )
        for (comment, status), positions in by_reason.items()
    ]


def _depends_on(cluster: Cluster, spec: JobSpec, awaited: list[Dependency]) -> list[Parent]:
    """`awaited` has the dependencies that are not met, some of which other jobs may have added."""
    unmet = set(awaited)
    parents = []
    for each in islice(dict.fromkeys([*spec.dependencies, *awaited]), _MAX_LINKED_JOBS):
        parent_id = format_id(each.number, cluster.server.name, each.element, each.on_array)
        is_met = None if each.condition is Condition.NAMESAKE_SUCCEEDED else each not in unmet
        parents.append(Parent(parent_id, each.condition, is_met))
    return parents


def _dependants(cluster: Cluster, caller: Caller, job: Job, element: int | None) -> list[str]:
    table = cluster.dependencies
    if element is None:
        groups: Iterable[Iterable[int]] = table.all_children(job.number)
    else:
        groups = table.of(job.number, element).values()
    numbers = sorted(set(islice(chain.from_iterable(groups), _MAX_LINKED_JOBS)))
    children = filter(None, map(cluster.jobs.get, numbers))
    return [
        cluster.job_id(child)
        for child in children
        if permissions.may_see(cluster.server, caller, child)
    ]
