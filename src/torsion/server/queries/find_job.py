"""Finding the committed job that an id in a query names."""

from msgspec.structs import replace

from torsion.model.job import Job
from torsion.pbs import errors
from torsion.pbs.ids import parse_id, split_range, with_server
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.rules.jobs import selection
from torsion.rules.state import Cluster
from torsion.server.commit.engine import Engine
from torsion.store.interface import ListedJob


def find_job(
    engine: Engine, caller: Caller, job_id: str, now: float, *, include_purged: bool = False
) -> tuple[ListedJob, int | None]:
    """Returns the job, and the element's index if the id names an element.

    A finished job is found for as long as it is remembered, even if qstat has stopped listing it.
    Raises PbsError, in TORQUE's words, if there is no such job or the caller may not see it.
    """
    server = engine.cluster.server
    try:
        id_without_range, _ = split_range(job_id)
        ref = parse_id(id_without_range, server.name)
        job = engine.array_cache.job(ref.number)
        if job and not is_remembered(engine.cluster, job, now):
            job = None
        if job and include_purged:
            job = replace(job, purged=False)
        job = selection.named_job(job, ref)
        if not permissions.may_see(server, caller, job):
            raise errors.refusal(errors.UNAUTHORIZED)
    except errors.PbsError as error:
        separator = ": " if error.code == errors.BAD_JOB_ID[0] else " "
        text = f"{error.text}{separator}{with_server(job_id, server.name)}"
        raise errors.PbsError(error.code, text, error.cause) from None
    last_run = engine.store.last_run(job.number, ref.element)
    return ListedJob(job, engine.spec(job.number).name, last_run), ref.element


def is_remembered(cluster: Cluster, job: Job, now: float) -> bool:
    """Whether queries still know a job. The store may keep it for longer."""
    return job.live or job.modified_at >= remembered_since(cluster, now)


def remembered_since(cluster: Cluster, now: float) -> float:
    """Returns the time before which finished jobs are forgotten. A clock jump hides no job."""
    return cluster.now._replace(wall=now).ago(cluster.remembered_for_s())
