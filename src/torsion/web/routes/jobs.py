"""The routes that find, submit, explain and change jobs."""

import json
from dataclasses import dataclass
from itertools import islice
from typing import Annotated

from litestar import Controller, Response, delete, get, post
from litestar.exceptions import ClientException
from litestar.openapi.spec import OpenAPIHeader, OpenAPIResponse, OpenAPIType, Operation, Schema
from litestar.params import JSONBody, QueryParameter
from msgspec import Struct

from torsion.client.rerun import RerunRequest
from torsion.client.submit.api_request import JobRequest
from torsion.client.submit.command_request import CommandRequest, PreparedCommand
from torsion.pbs.errors import PbsError
from torsion.pbs.ids import index_in
from torsion.protocol import api_types
from torsion.protocol.api_types import Accepted, Job
from torsion.web import auth
from torsion.web.routes.parameters import (
    BLOCKING,
    WITH_BODY,
    Client,
    Cursor,
    Flag,
    IdempotencyKey,
    JobCursor,
    JobId,
    Limit,
    Outcomes,
    ShortText,
    States,
    Timestamp,
)

_WARNINGS_HEADER = "Torsion-Warnings"


class JobPage(Struct):
    """One page of jobs. `next` is the cursor of the next page, or None on the last page."""

    items: list[Job]
    next: str | None


class ElementPage(Struct):
    """One page of an array's elements. Its cursor is an index."""

    items: list[Job]
    next: int | None


@dataclass
class _WithoutBody(Operation):
    """Describes a route that returns only headers, to which Litestar would ascribe a JSON body."""

    def __post_init__(self) -> None:
        header = OpenAPIHeader(
            schema=Schema(type=OpenAPIType.STRING), description="A list, as JSON"
        )
        done = OpenAPIResponse("The change was made", headers={_WARNINGS_HEADER: header})
        self.responses = {**(self.responses or {}), "204": done}


class Jobs(Controller):
    """The routes under /jobs."""

    path = "/jobs"

    @get(**BLOCKING)
    def search_jobs(
        self,
        client: Client,
        text: ShortText = "",
        user: ShortText = "",
        queue: ShortText = "",
        states: States = None,
        outcome: Outcomes = None,
        node: ShortText = "",
        since: Timestamp = 0,
        elements: Flag = False,
        limit: Limit = 100,
        cursor: JobCursor = None,
    ) -> JobPage:
        """Searches the jobs that the server remembers, newest first.

        `text` is part of a job's name, or a whole job number, user name, account or node name.
        `since` selects what has ended since then. With `elements`, the filters test each element
        of an array, and many matching elements may come as one item, whose `matches` counts them.
        """
        jobs, next_cursor = client.search(
            text,
            user=user,
            queue=queue,
            states=states or (),
            outcomes=outcome or (),
            node=node,
            since=since,
            elements=elements,
            limit=limit,
            cursor=cursor,
        )
        return JobPage(jobs, next_cursor)

    @post(**WITH_BODY)
    def submit_job(
        self,
        client: Client,
        data: JSONBody[JobRequest],
        key: IdempotencyKey = None,
    ) -> Accepted:
        """Submits a job.

        For a day, a repeat with the same Idempotency-Key returns the first id and makes no new job.
        """
        (submitted,) = client.try_to_submit([data], key=key or None)
        if isinstance(submitted.result, PbsError):
            raise submitted.result
        return Accepted(submitted.result, submitted.warnings)

    @get("/{job_id:str}", **BLOCKING)
    def get_job(self, client: Client, job_id: JobId) -> Job:
        """Returns a job, a whole array, or one element."""
        return client.job(job_id)

    @delete("/{job_id:str}", **BLOCKING)
    def delete_job(self, client: Client, job_id: JobId) -> None:
        """Deletes a job, as qdel does. The job can still be fetched, and shows as complete."""
        client.delete(client.job(job_id).id)

    @post("/{job_id:str}/hold", status_code=204, operation_class=_WithoutBody, **BLOCKING)
    def hold_job(self, client: Client, job_id: JobId) -> Response[None]:
        """Holds a job, as qhold does. Any warnings are in the header Torsion-Warnings."""
        return _with_warnings(client.hold(client.job(job_id).id))

    @post("/{job_id:str}/release", status_code=204, operation_class=_WithoutBody, **BLOCKING)
    def release_job(
        self,
        client: Client,
        job_id: JobId,
        holds: Annotated[str, QueryParameter(pattern="^[uos]{1,3}$")] = "u",
    ) -> Response[None]:
        """Releases a job's holds, as qrls does. Any warnings are in the header Torsion-Warnings."""
        return _with_warnings(client.release(client.job(job_id).id, holds=holds))

    @get("/{job_id:str}/why", **BLOCKING)
    def explain_job(
        self, client: Client, job_id: JobId, failures: Flag = True
    ) -> api_types.Explanation:
        """Explains why a job is in its present state, as `torsion why` does.

        Unless `failures` is false, it also groups an array's failed elements by cause.
        """
        return client.why(job_id, failures=failures)

    @get("/{job_id:str}/details", **BLOCKING)
    def show_job(self, client: Client, job_id: JobId, use: Flag = True) -> api_types.JobDetails:
        """Returns a job's request, related jobs and use of resources, as `torsion show` does.

        Without `use`, it leaves out the use and the suggestion, which are slow for a huge array.
        """
        return client.show(job_id, use=use)

    @get("/{job_id:str}/script", media_type="application/octet-stream", **BLOCKING)
    def read_script(self, client: Client, job_id: JobId) -> Response[bytes]:
        """Returns a job's script, or its command. Only its owner may read it."""
        return Response(client.script(job_id))

    @post("/{job_id:str}/rerun", **WITH_BODY)
    def rerun_job(
        self, request: auth.AnyRequest, client: Client, job_id: JobId, data: JSONBody[RerunRequest]
    ) -> Accepted:
        """Makes a new job from one of yours, as `torsion rerun` does. The body may be `{}`."""
        if "Idempotency-Key" in request.headers:
            raise ClientException("A rerun takes no Idempotency-Key")
        return client.resubmit(job_id, data)

    @get("/{job_id:str}/elements", **BLOCKING)
    def list_elements(
        self,
        client: Client,
        job_id: JobId,
        states: States = None,
        outcome: Outcomes = None,
        node: ShortText = "",
        since: Timestamp = 0,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> ElementPage:
        """Lists an array's elements in order of index."""
        matches = client.elements(
            job_id,
            first=cursor or 0,
            states=states or (),
            outcomes=outcome or (),
            node=node,
            since=since,
        )
        elements = list(islice(matches, limit + 1))
        if len(elements) <= limit:
            return ElementPage(elements, None)
        return ElementPage(elements[:limit], index_in(elements[limit].id))

    @get("/{job_id:str}/map", **BLOCKING)
    def map_elements(self, client: Client, job_id: JobId) -> list[api_types.MapCell]:
        """Divides an array into 1,000 cells at most, and counts the elements of each by state."""
        return client.element_map(job_id)


@post("/commands", **WITH_BODY)
def run_command(
    client: Client, data: JSONBody[CommandRequest], key: IdempotencyKey = None
) -> Accepted:
    """Submits a command or a sweep, as `torsion run` does. The key is as for submitting a job."""
    return client.submit_command(PreparedCommand(data), key=key or None)


def _with_warnings(warnings: list[str]) -> Response[None]:
    """The standard library's JSON is ASCII, as a header must be."""
    headers = {_WARNINGS_HEADER: json.dumps(warnings)} if warnings else {}
    return Response(None, status_code=204, headers=headers)
