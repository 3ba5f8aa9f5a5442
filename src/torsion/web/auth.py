"""Finding a request's API token, and connecting to the server as the token's user.

This process only passes the token on. The server decides whether the token is valid.
"""

from collections.abc import Iterator
from typing import Any

from litestar import Request
from litestar.connection import ASGIConnection
from litestar.datastructures import Headers, State

from torsion.client.api import Client
from torsion.pbs import errors
from torsion.web.sessions import Sessions

AnyRequest = Request[Any, Any, State]
# How long a request waits for a server that cannot be reached.
_SERVER_PATIENCE_S = 3.0


def api_token_of(request: ASGIConnection[Any, Any, Any, Any]) -> str:
    """Returns the API token in the request's Authorization header, or raises PbsError.

    A token is never taken from a cookie, so another site cannot trick a browser into sending it.
    """
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    token = token.strip()
    if scheme.lower() != "bearer" or not token:
        cause = "send `Authorization: Bearer TOKEN`, with a token from `torsion api-token`"
        raise errors.refusal(errors.BAD_TOKEN, cause)
    sessions: Sessions = request.app.state.sessions
    return sessions.api_token(token)


def check_request(request: ASGIConnection[Any, Any, Any, Any], _handler: object) -> None:
    """Refuses a request that comes from a page of another origin, or that has no token."""
    if _is_cross_origin(request.headers):
        raise errors.refusal(errors.UNAUTHORIZED, "the request came from a page of another origin")
    api_token_of(request)


def _is_cross_origin(headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    if "origin" not in headers:
        return False
    origin_host = headers["origin"].partition("://")[2]
    return origin_host != headers.get("host")


def connect(request: AnyRequest) -> Client:
    """Returns a client that acts as the request's user."""
    state_directory = request.app.state.state_directory
    return Client(state_directory.path, token=api_token_of(request), patience_s=_SERVER_PATIENCE_S)


def provide_client(request: AnyRequest) -> Iterator[Client]:
    """Supplies a handler's `client` parameter, and closes the client afterwards."""
    with connect(request) as client:
        yield client
