"""The REST API. Each docstring is that operation's description in the OpenAPI document."""

from itertools import islice
from typing import Annotated, Any

from litestar import Controller, Response, Router, delete, get, post
from litestar.di import Provide
from litestar.exceptions import ClientException
from litestar.params import Dependency, Parameter
from msgspec import Struct

from torsion.client import api
from torsion.client.submit.api_request import JobRequest
from torsion.pbs.errors import PbsError
from torsion.protocol import api_types
from torsion.protocol.api_types import Job
from torsion.web import auth, events

Client = Annotated[api.Client, Dependency(skip_validation=True)]
Limit = Annotated[int, Parameter(ge=1, le=1000)]
Cursor = Annotated[int | None, Parameter(ge=0, le=2**53, description="The last page's `next`")]
Word = Annotated[str, Parameter(max_length=256)]
Time = Annotated[int, Parameter(ge=0, le=2**35, description="Seconds since the epoch")]
HistoryCursor = Annotated[
    str, Parameter(pattern="^[0-9]{1,15}-[0-9]{1,15}$", description="The last page's `next`")
]
JobId = Annotated[str, Parameter(description="Such as 7, 7.head, 7[] or 7[3]")]
_BLOCKING: dict[str, Any] = {"sync_to_thread": True, "responses": auth.REFUSALS}


class JobPage(Struct):
    items: list[Job]
    next: int | None


class HistoryPage(Struct):
    items: list[Job]
    next: str | None


class NodePage(Struct):
    items: list[api_types.Node]
    next: int | None


class Accepted(Struct):
    id: str
    warnings: list[str]


def _refuse_deep_body(request: auth.AnyRequest, _: Exception) -> Response[auth.Problem]:
    """The JSON decoder raises RecursionError, which Litestar would answer with 500."""
    return auth.as_response(request, ClientException("The body's JSON is nested too deeply"))


class Jobs(Controller):
    path = "/jobs"

    @get(**_BLOCKING)
    def search_jobs(
        self,
        client: Client,
        text: Word = "",
        user: Word = "",
        queue: Word = "",
        states: Annotated[list[api_types.State] | None, Parameter(query="state")] = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> JobPage:
        """Newest first. `text` is a part of a name, or a whole job number, user or account."""
        return JobPage(
            *client.search(
                text, user=user, queue=queue, states=states or (), limit=limit, cursor=cursor
            )
        )

    @post(exception_handlers={RecursionError: _refuse_deep_body}, **_BLOCKING)
    def submit_job(
        self,
        client: Client,
        data: JobRequest,
        key: Annotated[str | None, Parameter(header="Idempotency-Key", max_length=256)] = None,
    ) -> Accepted:
        """For a day, a repeat with the same Idempotency-Key gets the first id, and makes no job."""
        (verdict,) = client.try_to_submit([data], key=key or None)
        if isinstance(verdict.result, PbsError):
            raise verdict.result
        return Accepted(verdict.result, verdict.warnings)

    @get("/{job_id:str}", **_BLOCKING)
    def get_job(self, client: Client, job_id: JobId) -> Job:
        """A job, an array as a whole, or one element."""
        return client.job(job_id)

    @delete("/{job_id:str}", **_BLOCKING)
    def delete_job(self, client: Client, job_id: JobId) -> None:
        """As qdel. The job can still be asked for, as complete."""
        client.delete(client.job(job_id).id)

    @post("/{job_id:str}/hold", status_code=204, **_BLOCKING)
    def hold_job(self, client: Client, job_id: JobId) -> None:
        """As qhold."""
        client.hold(client.job(job_id).id)

    @post("/{job_id:str}/release", status_code=204, **_BLOCKING)
    def release_job(self, client: Client, job_id: JobId) -> None:
        """As qrls."""
        client.release(client.job(job_id).id)

    @get("/{job_id:str}/why", **_BLOCKING)
    def explain_job(self, client: Client, job_id: JobId) -> api_types.Explanation:
        """As `torsion why`."""
        return client.why(job_id)

    @get("/{job_id:str}/elements", **_BLOCKING)
    def list_elements(
        self, client: Client, job_id: JobId, limit: Limit = 100, cursor: Cursor = None
    ) -> JobPage:
        """An array's, by index."""
        found = list(islice(client.elements(job_id, first=cursor or 0), limit + 1))
        following = (
            int(found[limit].id.partition("[")[2].partition("]")[0]) if found[limit:] else None
        )
        return JobPage(found[:limit], following)

    @get("/{job_id:str}/output", media_type="application/octet-stream", **_BLOCKING)
    def read_output(
        self,
        client: Client,
        job_id: JobId,
        stream: api.Stream = "output",
        offset: Annotated[int, Parameter(ge=0, le=2**53)] = 0,
    ) -> Response[bytes]:
        """Up to 256 kB from `offset`, for its owner. The header Output-Size has its size."""
        data, size = client.read(job_id, stream, offset)
        return Response(data, headers={"Output-Size": str(size)})


@get("/history", **_BLOCKING)
def list_history(
    client: Client,
    since: Time = 0,
    until: Time = 0,
    user: Word = "",
    name: Word = "",
    node: Word = "",
    limit: Limit = 100,
    cursor: HistoryCursor = "0-0",
) -> HistoryPage:
    """The jobs and elements that have ended, oldest first. `name` is a shell's pattern."""
    number, index = map(int, cursor.split("-"))
    jobs = client.history(
        since=since,
        until=until,
        users=[user] if user else [],
        name=name,
        nodes=[node] if node else [],
        first=(number, index),
    )
    found = list(islice(jobs, limit + 1))
    if len(found) <= limit:
        return HistoryPage(found, None)
    next_number, _, next_index = found[limit].id.partition(".")[0].rstrip("]").partition("[")
    return HistoryPage(found[:limit], f"{next_number}-{next_index or 0}")


@get("/nodes", **_BLOCKING)
def list_nodes(
    client: Client, limit: Annotated[int, Parameter(ge=1, le=10_000)] = 1000, cursor: Cursor = None
) -> NodePage:
    """By name."""
    first = cursor or 0
    nodes = client.nodes(first=first, limit=limit + 1)
    return NodePage(nodes[:limit], first + limit if len(nodes) > limit else None)


@post("/nodes/{name:str}/drain", status_code=204, **_BLOCKING)
def drain_node(client: Client, name: str, note: Word = "") -> None:
    """Its jobs go on, and no others start. For operators."""
    client.drain(name, note)


@post("/nodes/{name:str}/undrain", status_code=204, **_BLOCKING)
def undrain_node(client: Client, name: str) -> None:
    """For operators."""
    client.undrain(name)


@get("/me", **_BLOCKING)
def get_identity(client: Client) -> api_types.Identity:
    """Whose token it is."""
    return client.identity()


@get("/summary", **_BLOCKING)
def get_summary(client: Client) -> api_types.Summary:
    """The figures behind /metrics."""
    return client.summary()


@get("/findings", **_BLOCKING)
def list_findings(client: Client) -> list[api_types.Finding]:
    """What `torsion doctor` learns from the server."""
    return client.findings()


@get("/trend", **_BLOCKING)
def list_samples(
    client: Client, since: Annotated[int, Parameter(ge=0, le=2**53)] = 0
) -> list[api_types.Sample]:
    """How busy the cluster has been, for up to a week."""
    return client.trend(since)


@get("/schedule", **_BLOCKING)
def get_schedule(client: Client) -> list[api_types.Planned]:
    """The hundred largest runs, the first jobs in line, and the reservations."""
    return client.schedule()


async def _answer_options(request: auth.AnyRequest) -> Response[None] | None:
    """Litestar's own answer names only one method of a path that has two."""
    if request.method != "OPTIONS":
        return None
    route = next(
        it for it in request.app.routes if it.path_format == request.scope["path_template"]
    )
    return Response(None, status_code=204, headers={"Allow": ", ".join(sorted(route.methods))})


ROUTER = Router(
    "/api/v1",
    route_handlers=[
        *(Jobs, list_history, list_nodes, drain_node, undrain_node, get_identity),
        *(get_summary, list_findings, list_samples, get_schedule, events.stream_events),
    ],
    before_request=_answer_options,
    guards=[auth.guard],
    dependencies={"client": Provide(auth.client_of)},
)
