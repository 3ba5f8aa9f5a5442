"""Whose request it is, and how a refusal is told. Only the server judges a token."""

from collections.abc import Iterator
from typing import Any

from litestar import Request, Response
from litestar.connection import ASGIConnection
from litestar.datastructures import State
from litestar.exceptions import HTTPException
from litestar.openapi import ResponseSpec
from msgspec import Struct

from torsion.client.api import Client
from torsion.pbs import errors
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import one_line
from torsion.web.sessions import Sessions

AnyRequest = Request[Any, Any, State]
PATIENCE_S = 3.0
_STATUSES = {
    errors.BAD_TOKEN[0]: 401,
    **dict.fromkeys((errors.UNAUTHORIZED[0], errors.BAD_USER[0], errors.QUEUE_DENIED[0]), 403),
    **dict.fromkeys((errors.UNKNOWN_JOB[0], errors.UNKNOWN_NODE[0]), 404),
    errors.BAD_STATE[0]: 409,
    **dict.fromkeys((errors.UNREACHABLE[0], errors.SYSTEM[0]), 503),
}
_MEANINGS = {
    400: "The request is malformed",
    401: "The token is missing, expired or revoked",
    403: "The token's user may not do that, or the request came from another origin",
    404: "There is no such job or node",
    409: "The job's state does not allow it",
    413: "The request is too large",
    422: "The server refused it",
    503: "The server cannot be reached, or cannot write its store; try again",
}


class Problem(Struct):
    code: int  # What the command would exit with.
    text: str
    cause: str


REFUSALS = {
    status: ResponseSpec(Problem, generate_examples=False, description=meaning)
    for status, meaning in _MEANINGS.items()
}


def token_of(request: ASGIConnection[Any, Any, Any, Any]) -> str:
    """The request's API token. It is never in a cookie, so a browser cannot be led to send it."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        cause = "send `Authorization: Bearer TOKEN`, with one from `torsion api-token`"
        raise errors.refusal(errors.BAD_TOKEN, cause)
    sessions: Sessions = request.app.state.sessions
    return sessions.api_token(token.strip())


def guard(request: ASGIConnection[Any, Any, Any, Any], _: object) -> None:
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        foreign = site not in ("same-origin", "none")
    else:
        foreign = "origin" in headers and headers["origin"].partition("://")[2] != headers.get(
            "host"
        )
    if foreign:
        raise errors.refusal(errors.UNAUTHORIZED, "the request came from a page of another origin")
    token_of(request)


def connect(request: AnyRequest) -> Client:
    return Client(request.app.state.home.path, token=token_of(request), patience_s=PATIENCE_S)


def client_of(request: AnyRequest) -> Iterator[Client]:
    with connect(request) as client:
        yield client


def as_response(_: AnyRequest, error: Exception) -> Response[Problem]:
    if isinstance(error, HTTPException):
        details = error.extra if isinstance(error.extra, list) else []
        cause = "; ".join(f"{it.get('key', 'the body')}: {it.get('message')}" for it in details)
        problem = Problem(errors.BAD_REQUEST[0], one_line(error.detail), one_line(cause))
        return Response(problem, status_code=error.status_code, headers=error.headers)
    assert isinstance(error, PbsError)
    status = 404 if error.text.startswith(errors.BAD_JOB_ID[1]) else _STATUSES.get(error.code, 422)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "2"}}.get(status)
    problem = Problem(error.code, one_line(error.text), one_line(error.cause))
    return Response(problem, status_code=status, headers=headers)
