"""The types of the handlers' parameters, with the limits that Litestar enforces."""

from typing import Annotated, Any

from litestar import Response
from litestar.di import NamedDependency
from litestar.exceptions import ClientException
from litestar.params import (
    FromQuery,
    HeaderParameter,
    PathParameter,
    QueryParameter,
    SkipValidation,
)

from torsion.client import api, api_arguments
from torsion.protocol import api_types
from torsion.web import auth, error_responses

_CURSOR_HELP = "The `next` of the previous page"

Client = NamedDependency[SkipValidation[api.Client]]
Flag = FromQuery[bool]
Stream = FromQuery[api_arguments.Stream]
Limit = Annotated[int, QueryParameter(ge=1, le=1000)]
Cursor = Annotated[int | None, QueryParameter(ge=0, le=2**53, description=_CURSOR_HELP)]
JobCursor = Annotated[
    str | None, QueryParameter(pattern="^[0-9]{1,16}-[0-9]{1,15}$", description=_CURSOR_HELP)
]
ShortText = Annotated[str, QueryParameter(max_length=256)]
Timestamp = Annotated[int, QueryParameter(ge=0, le=2**35, description="Seconds since the epoch")]
# Litestar reserves the name `state` for a handler's parameter.
States = Annotated[list[api_types.State] | None, QueryParameter(name="state")]
Outcomes = Annotated[list[api_types.Outcome] | None, QueryParameter()]
JobId = Annotated[
    str, PathParameter(description="A job's id, such as 7, 7[] or 7[3], or its name, or `last`")
]
IdempotencyKey = Annotated[str | None, HeaderParameter(name="Idempotency-Key", max_length=256)]


def _refuse_deep_body(request: auth.AnyRequest, _: Exception) -> Response[error_responses.Problem]:
    """Answers the JSON decoder's RecursionError with status 400, where Litestar would give 500."""
    error = ClientException("The body's JSON is nested too deeply")
    return error_responses.for_http_error(request, error)


# The options of a handler that waits for the server, and so must run in a thread.
BLOCKING: dict[str, Any] = {"sync_to_thread": True, "responses": error_responses.OPENAPI_SPECS}
# The same, for a handler that takes a body.
WITH_BODY: dict[str, Any] = {**BLOCKING, "exception_handlers": {RecursionError: _refuse_deep_body}}
