"""Answering `ListResults`: the last run of each element of an array, in a few fields.

`torsion logs`, `why` and `show` go through whole arrays this way, many times faster than a listing.
"""

from itertools import islice

from torsion.model.job import Job, JobBody
from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.model.run import OutputState, Run, RunPhase, Usage
from torsion.pbs import errors
from torsion.pbs.escaping import one_line
from torsion.pbs.ids import split_range
from torsion.protocol.replies import ElementResult, OutputFile, ResultPage
from torsion.protocol.requests import ListResults
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.rules.runs import output_location
from torsion.rules.state import Cluster
from torsion.server.commit.engine import Engine
from torsion.server.queries.find_job import find_job
from torsion.server.queries.job_view import with_live_usage
from torsion.server.queries.list_jobs import positions_of

_PAGE_ELEMENTS = 250
_MAX_COMMENT_CHARACTERS = 1000
_NO_USAGE = Usage()


def list_results(engine: Engine, caller: Caller, request: ListResults, now: float) -> ResultPage:
    with engine.store.one_moment():
        listed, element = find_job(engine, caller, request.job, now)
        job, array = listed.job, listed.job.array
        if array is None:
            raise errors.UsageError(f"{engine.cluster.job_id(job)} is not an array")
        if request.stream and not permissions.owns(caller, job):
            raise errors.refusal(errors.UNAUTHORIZED, "only a job's owner may read its output")
        indices = split_range(request.job)[1] if element is None else str(element)
        chosen = positions_of(array.first, array.step, indices) if indices else array.every
        candidates, resume = _candidates(engine, job.number, array, chosen, request)
        runs = engine.store.last_runs(job.number, candidates)

    body = engine.body(job.number) if request.stream and runs else None
    results = []
    for index, run in sorted(runs.items()):
        output = None
        # Until a script has begun, the file under its name may be that of an earlier job.
        has_begun = run.phase is not RunPhase.ACTIVE or with_live_usage(engine.cluster, run).session
        if body and request.stream and run.start_count and has_begun:
            output = _output_file(engine.cluster, job, run, body, request.stream)
        results.append(_result(array, index, run, output))
    waiting = array.waiting & chosen if indices else array.waiting
    return ResultPage(results, resume, next(array.indices(request.resume, waiting), None))


def _candidates(
    engine: Engine, number: int, array: JobArray, chosen: Ranges, request: ListResults
) -> tuple[list[int], int | None]:
    """Returns the indices for one page, and the index at which the next page starts."""
    lowest = next(array.indices(request.resume, chosen), None)
    if lowest is None:
        return [], None
    if request.failed_only:
        found = list(islice(array.indices(lowest, array.failed), _PAGE_ELEMENTS))
    else:
        found = engine.store.started_elements(number, lowest, _PAGE_ELEMENTS, live=False)
    resume = found[-1] + 1 if len(found) == _PAGE_ELEMENTS else None
    return [index for index in found if array.position(index) in chosen], resume


def _result(array: JobArray, index: int, run: Run, output: OutputFile | None) -> ElementResult:
    end = run.own_end
    return ElementResult(
        index,
        # An element may have been cancelled while it waited to run again.
        is_complete=run.outcome is not None or array.cancellation_of(index) is not None,
        exit_status=end.exit_status if end else None,
        comment=one_line(end.comment[:_MAX_COMMENT_CHARACTERS]) if end else "",
        node=run.allocations[0].node,
        usage=run.usage or _NO_USAGE,
        output=output,
        was_deleted=array.position(index) in array.killed,
    )


def _output_file(cluster: Cluster, job: Job, run: Run, body: JobBody, stream: str) -> OutputFile:
    spooled = False
    if run.output.state is not OutputState.DELIVERED:
        output_spool, error_spool = output_location.spool_places(cluster, run, body.spec)
        spooled = bool(output_spool if stream == "o" else error_spool)
    host, path = output_location.where_to_read(cluster, job, run, body, stream, spooled=spooled)
    return OutputFile(host, b"" if path == b"/dev/null" else path, spooled)
