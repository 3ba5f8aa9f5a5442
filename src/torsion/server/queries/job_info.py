"""A job as programs see it. It is made from the same view as qstat's rows."""

from torsion.model.job import JobSpec
from torsion.model.job_array import JobArray
from torsion.model.run import Usage
from torsion.pbs.escaping import one_line
from torsion.protocol import api_types
from torsion.rules.runs import output_location
from torsion.rules.state import Cluster
from torsion.server.formats.qstat_attributes import elapsed_s, stream_paths
from torsion.server.queries.job_view import JobView, latest, output_troubles, start_count


def facts_of(cluster: Cluster, view: JobView, spec: JobSpec, reason: str) -> api_types.Job:
    job, shape, outcome = view.job, view.job.shape, view.outcome
    run, request = view.run and latest(cluster, view.run), shape.request
    image = None if run else cluster.image_of(job.number, view.element)
    usage = (run.usage if run else image.usage if image else None) or Usage()
    allotments = run.allotments if run else ()
    memory_bytes = request.memory_bytes or sum(it.count * it.memory_bytes for it in request.chunks)
    output_path, error_path = stream_paths(cluster, spec, view.element)
    output_spool, error_spool = output_location.spool_places(cluster, run, spec)
    return api_types.Job(
        id=cluster.job_id(job, view.element),
        name=view.name,
        user=shape.user,
        group=shape.group,
        account=shape.account,
        queue=shape.queue,
        state=api_types.STATES[view.state],
        reason=one_line(reason).removeprefix("Not Running: "),
        submitted_at=job.created_at,
        started_at=run.started_at if run else None,
        ended_at=outcome.at if outcome else None,
        exit_status=outcome.exit_status if outcome else None,
        starts=start_count(view),
        session=(run and run.session) or None,
        slots=sum(len(it.slots) for it in allotments) or request.slots,
        gpus=request.gpus,
        nodes=[it.node for it in allotments],
        walltime_limit_s=(run.walltime_s if run else request.walltime_s) or None,
        memory_limit_bytes=sum(it.memory_bytes for it in allotments) or memory_bytes or None,
        walltime_s=elapsed_s(cluster, run) if run else usage.walltime_s,
        cpu_s=usage.cpu_s,
        peak_memory_bytes=usage.memory_kb << 10,
        output_path=output_path,
        error_path=error_path,
        output_spool=output_spool,
        error_spool=error_spool,
        output_trouble=bool(output_troubles(view) or (run and run.output.trouble)),
        elements=_counts(job.array) if job.array and view.element is None else None,
    )


def _counts(array: JobArray) -> api_types.Elements:
    total, waiting = len(array.every), len(array.waiting)
    failed = total - waiting - array.running - array.succeeded
    return api_types.Elements(total, waiting, array.running, array.succeeded, failed)
