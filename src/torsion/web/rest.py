"""The routes of the REST API. Each passes its request to the Python API.

The handlers are public in three ways. In the OpenAPI document, a handler's name is the operation's
id and its docstring is the description. Its parameters' names are those in the URL.
"""

from itertools import groupby, islice
from typing import Annotated, Any

from litestar import Controller, Response, Router, delete, get, post
from litestar.di import Provide
from litestar.exceptions import ClientException
from litestar.params import Dependency, Parameter
from msgspec import Struct

from torsion.client import api
from torsion.client.rerun import RerunRequest
from torsion.client.submit.api_request import JobRequest
from torsion.client.submit.command_request import CommandRequest, PreparedCommand
from torsion.pbs.errors import PbsError
from torsion.pbs.ids import index_in, number_in
from torsion.protocol import api_types
from torsion.protocol.api_types import Accepted, Job
from torsion.web import auth, error_responses, events

_CURSOR_HELP = "The `next` of the previous page"
_MAX_ELEMENT_LOG_BYTES = 256 * 1024
_MAX_LOG_PAGE_BYTES = 1024 * 1024

# The types of the handlers' parameters, with the limits that Litestar enforces.
Client = Annotated[api.Client, Dependency(skip_validation=True)]
Limit = Annotated[int, Parameter(ge=1, le=1000)]
Cursor = Annotated[int | None, Parameter(ge=0, le=2**53, description=_CURSOR_HELP)]
ShortText = Annotated[str, Parameter(max_length=256)]
Timestamp = Annotated[int, Parameter(ge=0, le=2**35, description="Seconds since the epoch")]
HistoryCursor = Annotated[
    str, Parameter(pattern="^[0-9]{1,15}-[0-9]{1,15}$", description=_CURSOR_HELP)
]
JobId = Annotated[
    str, Parameter(description="A job's id, such as 7, 7[] or 7[3], or its name, or `last`")
]
IdempotencyKey = Annotated[str | None, Parameter(header="Idempotency-Key", max_length=256)]

# The options of a handler that waits for the server, and so must run in a thread.
_BLOCKING: dict[str, Any] = {"sync_to_thread": True, "responses": error_responses.OPENAPI_SPECS}


class JobPage(Struct):
    """One page of jobs. `next` is the cursor of the next page, or None on the last page."""

    items: list[Job]
    next: int | None


class HistoryPage(Struct):
    """One page of ended jobs. Its cursor has the form NUMBER-INDEX."""

    items: list[Job]
    next: str | None


class NodePage(Struct):
    """One page of nodes. Its cursor is a position in the list of all nodes."""

    items: list[api_types.Node]
    next: int | None


class ElementLog(Struct):
    """The start of one element's output. Bytes that are not UTF-8 are replaced."""

    index: int
    text: str
    is_complete: bool  # If this is false, /output has the rest.


class LogPage(Struct):
    """The output of some elements. `next` is the cursor of the next page, or None on the last."""

    items: list[ElementLog]
    next: int | None


def _refuse_deep_body(request: auth.AnyRequest, _: Exception) -> Response[error_responses.Problem]:
    """Answers the JSON decoder's RecursionError with status 400, where Litestar would give 500."""
    error = ClientException("The body's JSON is nested too deeply")
    return error_responses.for_http_error(request, error)


_DEEP_BODY: Any = {RecursionError: _refuse_deep_body}


class Jobs(Controller):
    """The routes under /jobs."""

    path = "/jobs"

    @get(**_BLOCKING)
    def search_jobs(
        self,
        client: Client,
        text: ShortText = "",
        user: ShortText = "",
        queue: ShortText = "",
        states: Annotated[list[api_types.State] | None, Parameter(query="state")] = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> JobPage:
        """Searches the jobs that the server remembers, newest first.

        `text` is part of a job's name, or a whole job number, user name or account.
        """
        jobs, next_cursor = client.search(
            text, user=user, queue=queue, states=states or (), limit=limit, cursor=cursor
        )
        return JobPage(jobs, next_cursor)

    @post(exception_handlers=_DEEP_BODY, **_BLOCKING)
    def submit_job(
        self,
        client: Client,
        data: JobRequest,
        key: IdempotencyKey = None,
    ) -> Accepted:
        """Submits a job.

        For a day, a repeat with the same Idempotency-Key returns the first id and makes no new job.
        """
        (submitted,) = client.try_to_submit([data], key=key or None)
        if isinstance(submitted.result, PbsError):
            raise submitted.result
        return Accepted(submitted.result, submitted.warnings)

    @get("/{job_id:str}", **_BLOCKING)
    def get_job(self, client: Client, job_id: JobId) -> Job:
        """Returns a job, a whole array, or one element."""
        return client.job(job_id)

    @delete("/{job_id:str}", **_BLOCKING)
    def delete_job(self, client: Client, job_id: JobId) -> None:
        """Deletes a job, as qdel does. The job can still be fetched, and shows as complete."""
        client.delete(client.job(job_id).id)

    @post("/{job_id:str}/hold", status_code=204, **_BLOCKING)
    def hold_job(self, client: Client, job_id: JobId) -> None:
        """Holds a job, as qhold does."""
        client.hold(client.job(job_id).id)

    @post("/{job_id:str}/release", status_code=204, **_BLOCKING)
    def release_job(self, client: Client, job_id: JobId) -> None:
        """Releases a job's hold, as qrls does."""
        client.release(client.job(job_id).id)

    @get("/{job_id:str}/why", **_BLOCKING)
    def explain_job(
        self, client: Client, job_id: JobId, failures: bool = True
    ) -> api_types.Explanation:
        """Explains why a job is in its present state, as `torsion why` does.

        Unless `failures` is false, it also groups an array's failed elements by cause.
        """
        return client.why(job_id, failures=failures)

    @get("/{job_id:str}/details", **_BLOCKING)
    def show_job(self, client: Client, job_id: JobId) -> api_types.JobDetails:
        """Returns a job's request, related jobs and use of resources, as `torsion show` does."""
        return client.show(job_id)

    @get("/{job_id:str}/script", media_type="application/octet-stream", **_BLOCKING)
    def read_script(self, client: Client, job_id: JobId) -> Response[bytes]:
        """Returns a job's script, or its command. Only its owner may read it."""
        return Response(client.script(job_id))

    @post("/{job_id:str}/rerun", exception_handlers=_DEEP_BODY, **_BLOCKING)
    def rerun_job(
        self, request: auth.AnyRequest, client: Client, job_id: JobId, data: RerunRequest
    ) -> Accepted:
        """Makes a new job from one of yours, as `torsion rerun` does. The body may be `{}`."""
        if "Idempotency-Key" in request.headers:
            raise ClientException("A rerun takes no Idempotency-Key")
        return client.resubmit(job_id, data)

    @get("/{job_id:str}/logs", **_BLOCKING)
    def read_array_output(
        self,
        client: Client,
        job_id: JobId,
        stream: api.Stream = "output",
        failed: bool = False,
        with_reruns: bool = False,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> LogPage:
        """Returns the output of an array's elements, in order. Only its owner may read it.

        Elements that have written nothing are left out.
        """
        items: list[ElementLog] = []
        page_bytes = 0
        pieces = client.element_output(
            job_id, stream, failed=failed, with_reruns=with_reruns, first=cursor or 0
        )
        for index, of_one_element in groupby(pieces, key=lambda piece: piece.element):
            if len(items) == limit or page_bytes >= _MAX_LOG_PAGE_BYTES:
                return LogPage(items, index)
            data = b""
            for piece in of_one_element:
                data += piece.data
                if len(data) > _MAX_ELEMENT_LOG_BYTES:
                    # The page ends here, so that the rest of this element need not be read.
                    text = data[:_MAX_ELEMENT_LOG_BYTES].decode(errors="replace")
                    return LogPage([*items, ElementLog(index, text, is_complete=False)], index + 1)
            items.append(ElementLog(index, data.decode(errors="replace"), is_complete=True))
            page_bytes += len(data)
        return LogPage(items, None)

    @get("/{job_id:str}/elements", **_BLOCKING)
    def list_elements(
        self, client: Client, job_id: JobId, limit: Limit = 100, cursor: Cursor = None
    ) -> JobPage:
        """Lists an array's elements in order of index."""
        elements = list(islice(client.elements(job_id, first=cursor or 0), limit + 1))
        if len(elements) <= limit:
            return JobPage(elements, None)
        return JobPage(elements[:limit], index_in(elements[limit].id))

    @get("/{job_id:str}/output", media_type="application/octet-stream", **_BLOCKING)
    def read_output(
        self,
        client: Client,
        job_id: JobId,
        stream: api.Stream = "output",
        offset: Annotated[int, Parameter(ge=0, le=2**53)] = 0,
    ) -> Response[bytes]:
        """Returns up to 256 kB of a job's output, from `offset` on. Only its owner may read it.

        The header Output-Size gives the size of the whole file.
        """
        data, size = client.read(job_id, stream, offset)
        return Response(data, headers={"Output-Size": str(size)})


@post("/commands", exception_handlers=_DEEP_BODY, **_BLOCKING)
def run_command(client: Client, data: CommandRequest, key: IdempotencyKey = None) -> Accepted:
    """Submits a command or a sweep, as `torsion run` does. The key is as for submitting a job."""
    return client.submit_command(PreparedCommand(data), key=key or None)


@get("/history", **_BLOCKING)
def list_history(
    client: Client,
    since: Timestamp = 0,
    until: Timestamp = 0,
    user: ShortText = "",
    name: ShortText = "",
    node: ShortText = "",
    job: ShortText = "",
    failed: bool = False,
    with_reruns: bool = False,
    limit: Limit = 100,
    cursor: HistoryCursor = "0-0",
) -> HistoryPage:
    """Lists the jobs and elements that have ended, oldest first. `name` is a shell pattern.

    `job` selects one job or array. The elements of a sweep come with their rows.
    """
    number, index = map(int, cursor.split("-"))
    jobs = client.history(
        since=since,
        until=until,
        users=[user] if user else [],
        name=name,
        nodes=[node] if node else [],
        first=(number, index),
        job_id=job,
        failed=failed,
        with_reruns=with_reruns,
    )
    found = list(islice(jobs, limit + 1))
    if len(found) <= limit:
        return HistoryPage(found, None)
    next_id = found[limit].id
    return HistoryPage(found[:limit], f"{number_in(next_id)}-{index_in(next_id) or 0}")


@get("/nodes", **_BLOCKING)
def list_nodes(
    client: Client, limit: Annotated[int, Parameter(ge=1, le=10_000)] = 1000, cursor: Cursor = None
) -> NodePage:
    """Lists the nodes in order of name."""
    first = cursor or 0
    nodes = client.nodes(first=first, limit=limit + 1)
    return NodePage(nodes[:limit], first + limit if len(nodes) > limit else None)


@post("/nodes/{name:str}/drain", status_code=204, **_BLOCKING)
def drain_node(client: Client, name: str, note: ShortText = "") -> None:
    """Keeps new jobs off a node, and lets its running jobs go on. Only operators may do this."""
    client.drain(name, note)


@post("/nodes/{name:str}/undrain", status_code=204, **_BLOCKING)
def undrain_node(client: Client, name: str) -> None:
    """Returns a drained node to service. Only operators may do this."""
    client.undrain(name)


@get("/me", **_BLOCKING)
def get_identity(client: Client) -> api_types.Identity:
    """Returns the token's user, and that user's rights."""
    return client.identity()


@get("/summary", **_BLOCKING)
def get_summary(client: Client) -> api_types.Summary:
    """Returns the figures for the whole cluster, from which /metrics is made."""
    return client.summary()


@get("/findings", **_BLOCKING)
def list_findings(client: Client) -> list[api_types.Finding]:
    """Lists the problems that `torsion doctor` gets from the server."""
    return client.findings()


@get("/trend", **_BLOCKING)
def list_samples(
    client: Client, since: Annotated[int, Parameter(ge=0, le=2**53)] = 0
) -> list[api_types.Sample]:
    """Lists samples of how busy the cluster has been, going back up to a week."""
    return client.trend(since)


@get("/schedule", **_BLOCKING)
def get_schedule(client: Client) -> list[api_types.Planned]:
    """Lists the hundred largest runs, the next jobs to start, and the reservations."""
    return client.schedule()


async def _answer_options(request: auth.AnyRequest) -> Response[None] | None:
    """Answers an OPTIONS request with all the methods of its path.

    Litestar's own answer names only one method, even if the path has two.
    """
    if request.method != "OPTIONS":
        return None
    path_template = request.scope["path_template"]
    route = next(route for route in request.app.routes if route.path_format == path_template)
    return Response(None, status_code=204, headers={"Allow": ", ".join(sorted(route.methods))})


ROUTER = Router(
    "/api/v1",
    route_handlers=[
        Jobs,
        run_command,
        list_history,
        list_nodes,
        drain_node,
        undrain_node,
        get_identity,
        get_summary,
        list_findings,
        list_samples,
        get_schedule,
        events.stream_events,
    ],
    before_request=_answer_options,
    guards=[auth.check_request],
    dependencies={"client": Provide(auth.provide_client)},
)
