"""The queries that read the table of a sweep. Its rows are as private as a job's arguments."""

from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.model.sweep import Sweep
from torsion.pbs import errors
from torsion.pbs.ids import format_id
from torsion.protocol.replies import Lines, RowPage
from torsion.protocol.requests import FindSweeps, ListRows
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.rules.jobs import sweeps
from torsion.server.commit.engine import Engine
from torsion.server.queries.find_job import find_job, is_remembered
from torsion.server.queries.job_view import JobView
from torsion.store.interface import StoreDamaged

_PAGE_SWEEPS = 20


def row_of(engine: Engine, caller: Caller, view: JobView, sweep: Sweep) -> dict[str, str] | None:
    """Returns an element's values by column, if the caller may see them and they can be read."""
    if view.element is None or not permissions.may_change(caller, view.job):
        return None
    try:
        values = engine.row_cache.row(sweep, view.element)
    except StoreDamaged:
        return None
    texts = (value.decode(errors="backslashreplace") for value in values)
    return dict(zip(sweep.columns, texts, strict=True))


def find_sweeps(engine: Engine, caller: Caller, request: FindSweeps, now: float) -> Lines:
    """Returns one page of the ids of the caller's sweeps that are alike, oldest first."""
    cluster = engine.cluster
    arguments, start_dir = request.arguments, request.start_dir
    if request.like:
        listed, _ = find_job(engine, caller, request.like, now)
        spec = engine.spec(listed.job.number)
        if spec.user != caller.user:
            raise errors.refusal(errors.UNAUTHORIZED, "only a sweep's owner may resume it")
        arguments, start_dir = spec.arguments, spec.start_dir
    fingerprint = sweeps.fingerprint(caller.user, arguments, start_dir)
    numbers = engine.store.similar_sweeps(fingerprint, request.resume, _PAGE_SWEEPS)
    ids = [
        format_id(job.number, cluster.server.name, array=True)
        for job in map(engine.array_cache.job, numbers)
        if job and is_remembered(cluster, job, now)
    ]
    return Lines(ids, numbers[-1] + 1 if len(numbers) == _PAGE_SWEEPS else None)


def list_rows(engine: Engine, caller: Caller, request: ListRows, now: float) -> RowPage:
    """Returns one block of a sweep's table, with what has become of those rows."""
    store = engine.store
    with store.one_moment():
        listed, _ = find_job(engine, caller, request.job, now)
        job, sweep = listed.job, engine.spec(listed.job.number).sweep
        if not permissions.owns(caller, job):
            raise errors.refusal(errors.UNAUTHORIZED, "only a sweep's owner may read its rows")
        if sweep is None or job.array is None:
            raise errors.UsageError(f"{engine.cluster.job_id(job)} is not a sweep")
        wanted = max(1, request.resume)
        _, first_row, values = store.row_block(sweep.table, wanted)
        stop = first_row + values.count(b"\0") // len(sweep.columns)
        if stop <= wanted <= sweep.row_count:
            raise errors.refusal(errors.SYSTEM, f"row {wanted} of the sweep is missing")
        running = store.started_elements(job.number, first_row, stop - first_row, live=True)

    array = job.array
    window = Ranges.of([(array.position(first_row), array.position(stop))])
    finished = (array.every & window) - array.waiting - array.positions_of(running)
    succeeded = (finished - array.unsuccessful(window)) | (array.skipped & window)
    return RowPage(
        sweep.columns,
        first_row,
        values,
        _index_spans(array, succeeded),
        _index_spans(array, array.failed & window),
        job.outcome is None,
        stop if stop <= sweep.row_count else None,
    )


def _index_spans(array: JobArray, positions: Ranges) -> list[tuple[int, int]]:
    return [(array.index(start), array.index(stop)) for start, stop in positions.spans()]
