"""A job as the Python and REST APIs describe it. It is made from the same view as qstat's rows."""

from torsion.model.job import JobSpec
from torsion.model.job_array import JobArray
from torsion.model.resource_request import RetryState
from torsion.model.run import Run, Usage
from torsion.pbs.escaping import one_line
from torsion.protocol import api_types
from torsion.rules.runs import output_location
from torsion.rules.state import Cluster
from torsion.server.formats.qstat_attributes import elapsed_s, output_paths
from torsion.server.queries.job_view import (
    JobView,
    array_output_troubles,
    holds_of,
    outcome_kind,
    retry_of,
    start_count,
    with_live_usage,
)

_NO_RETRY = RetryState()


def job_info(cluster: Cluster, view: JobView, spec: JobSpec, comment: str) -> api_types.Job:
    """Describes a job or an element. `comment` comes from `job_view.comment`."""
    job = view.job
    group = job.request_group
    retry = retry_of(view) or _NO_RETRY
    request = group.raised_to(retry).request
    outcome = view.outcome
    run = with_live_usage(cluster, view.run) if view.run else None
    usage = _usage(cluster, view, run)
    allocations = run.allocations if run else ()
    allocated_slots = sum(len(allocation.slots) for allocation in allocations)
    allocated_bytes = sum(allocation.memory_bytes for allocation in allocations)
    walltime_limit_s = run.walltime_s if run else request.walltime_s
    output_path, error_path = output_paths(cluster, spec, view.element)
    if spec.join != "n":
        # Both streams are in one file, and the other file is never made.
        output_path = error_path = output_path if spec.join[0] == "o" else error_path
    output_spool, error_spool = output_location.spool_places(cluster, run, spec)
    return api_types.Job(
        id=cluster.job_id(job, view.element),
        name=view.name,
        user=group.user,
        group=group.group,
        account=group.account,
        queue=group.queue,
        state=api_types.STATES[view.state],
        reason=one_line(comment).removeprefix("Not Running: "),
        submitted_at=job.created_at,
        started_at=run.started_at if run else None,
        ended_at=outcome.at if outcome else None,
        exit_status=outcome.exit_status if outcome else None,
        starts=start_count(view),
        session=run.session if run and run.session else None,
        slots=allocated_slots or request.slots,
        gpus=sum(len(allocation.gpus) for allocation in allocations) if run else request.gpus,
        nodes=[allocation.node for allocation in allocations],
        walltime_limit_s=walltime_limit_s or None,
        memory_limit_bytes=(allocated_bytes if run else request.total_memory_bytes) or None,
        walltime_s=elapsed_s(cluster, run) if run else usage.walltime_s,
        cpu_s=usage.cpu_s,
        peak_memory_bytes=usage.memory_kb << 10,
        output_path=output_path,
        error_path=error_path,
        output_spool=output_spool,
        error_spool=error_spool,
        output_trouble=bool(array_output_troubles(view) or (run and run.output.trouble)),
        elements=element_counts(job.array) if job.array and view.element is None else None,
        retries=retry.count,
        retried_walltime_s=retry.spent_walltime_s,
        retried_cpu_s=retry.spent_cpu_s,
        outcome=outcome_kind(view),
        holds="" if outcome else _holds(view),
    )


def _usage(cluster: Cluster, view: JobView, run: Run | None) -> Usage:
    """Returns the usage of the run, or for a job that waits, the usage up to its checkpoint."""
    if run:
        return run.usage or Usage()
    image = cluster.image_of(view.job.number, view.element)
    return image.usage if image else Usage()


def _holds(view: JobView) -> str:
    """A whole array has each hold that any of its waiting elements has."""
    array = view.job.array
    if array is None or view.element is not None:
        return holds_of(view)
    return array.holds_on_waiting(array.every)


def element_counts(array: JobArray) -> api_types.Elements:
    return api_types.Elements(
        total=len(array.every),
        waiting=len(array.waiting),
        running=array.running,
        succeeded=array.succeeded,
        failed=array.failure_count,
        deleted=array.deleted_count,
        skipped=len(array.skipped),
    )
