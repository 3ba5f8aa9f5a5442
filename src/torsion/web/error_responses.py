"""Turning errors into HTTP responses, each with a status and a JSON body."""

from litestar import Response
from litestar.exceptions import HTTPException
from litestar.openapi import ResponseSpec
from msgspec import Struct

from torsion.pbs import errors
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import one_line
from torsion.web.auth import AnyRequest

_STATUS_BY_ERROR_CODE = {
    errors.BAD_TOKEN[0]: 401,
    errors.UNAUTHORIZED[0]: 403,
    errors.BAD_USER[0]: 403,
    errors.QUEUE_DENIED[0]: 403,
    errors.UNKNOWN_JOB[0]: 404,
    errors.UNKNOWN_NODE[0]: 404,
    errors.BAD_STATE[0]: 409,
    errors.UNREACHABLE[0]: 503,
    errors.SYSTEM[0]: 503,
}
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    503: {"Retry-After": "2"},
}
_MEANING_BY_STATUS = {
    400: "The request is malformed",
    401: "The token is missing, expired or revoked",
    403: "The token's user may not do that, or the request came from another origin",
    404: "There is no such job or node",
    409: "The job's state does not allow the request",
    413: "The request is too large",
    422: "The server refused the request",
    503: "The server cannot be reached, or cannot write its store; try again",
}


class Problem(Struct):
    """The body of every error response."""

    code: int  # The status with which a command would exit after the same error.
    text: str
    cause: str


# The error responses that the OpenAPI document lists for every operation.
OPENAPI_SPECS = {
    status: ResponseSpec(Problem, generate_examples=False, description=meaning)
    for status, meaning in _MEANING_BY_STATUS.items()
}


def for_pbs_error(_request: AnyRequest, error: PbsError) -> Response[Problem]:
    """Returns the response to a request that Torsion has refused."""
    if error.text.startswith(errors.BAD_JOB_ID[1]):
        status = 404
    else:
        status = _STATUS_BY_ERROR_CODE.get(error.code, 422)
    problem = Problem(error.code, one_line(error.text), one_line(error.cause))
    return Response(problem, status_code=status, headers=_HEADERS_BY_STATUS.get(status))


def for_http_error(_request: AnyRequest, error: HTTPException) -> Response[Problem]:
    """Returns the response to a request that Litestar has refused, such as a malformed one."""
    invalid_fields = error.extra if isinstance(error.extra, list) else []
    cause = "; ".join(
        f"{field.get('key', 'the body')}: {field.get('message')}" for field in invalid_fields
    )
    # Litestar's own text for invalid fields repeats the whole URL.
    text = "The request is not valid" if invalid_fields else error.detail
    problem = Problem(errors.BAD_REQUEST[0], one_line(text), one_line(cause))
    return Response(problem, status_code=error.status_code, headers=error.headers)
