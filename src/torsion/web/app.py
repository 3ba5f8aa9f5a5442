"""Assembling the web application from its routes, and serving it with uvicorn."""

import asyncio
import socket
from pathlib import Path
from typing import Any

import uvicorn
from litestar import Litestar, Response, get, post
from litestar.datastructures import State
from litestar.exceptions import HTTPException
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.openapi.spec import Components, SecurityScheme
from litestar.static_files import create_static_files_router

from torsion import __version__
from torsion.pbs.errors import PbsError
from torsion.pbs.input_limits import SCRIPT_BYTES
from torsion.state_directory import StateDirectory
from torsion.web import auth, error_responses, metrics, rest
from torsion.web.sessions import Sessions

# Every response has these headers.
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
        " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_CLOSE_WITHIN_S = 0.5
_DESCRIPTION = "Each request acts as the user who made its token with `torsion api-token`."


class _Server(uvicorn.Server):
    """Stops without waiting for a browser to answer the closing of an idle TLS connection."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_CLOSE_WITHIN_S, self._abort_closing_connections)
        await super().shutdown(sockets)

    def _abort_closing_connections(self) -> None:
        for connection in list(self.server_state.connections):
            if connection.transport.is_closing():
                connection.transport.abort()


def serve(
    state_directory: StateDirectory,
    listener: socket.socket,
    certificate_chain_path: str | None,
    key_path: str | None,
    sessions: Sessions,
    *,
    open_metrics: bool,
) -> None:
    """Serves requests until the process is told to stop, with TLS if there is a certificate.

    With `open_metrics`, /metrics needs no token.
    """
    application = _application(state_directory, sessions, open_metrics)
    config = uvicorn.Config(
        application,
        ssl_certfile=certificate_chain_path,
        ssl_keyfile=key_path,
        headers=list(_SECURITY_HEADERS.items()),
        log_level="error",
        server_header=False,
        timeout_graceful_shutdown=5,
    )
    server = _Server(config)
    application.state.is_stopping = lambda: server.should_exit
    server.run([listener])


@get("/openapi.json", include_in_schema=False, sync_to_thread=False)
def _openapi_document(request: auth.AnyRequest) -> Response[dict[str, Any]]:
    return Response(request.app.openapi_schema.to_schema())


@post("/session", include_in_schema=False, guards=[auth.check_request], sync_to_thread=False)
def _begin_session(request: auth.AnyRequest) -> dict[str, str]:
    """Exchanges the request's token for a session token, which the dashboard may store."""
    sessions: Sessions = request.app.state.sessions
    return {"token": sessions.begin(auth.api_token_of(request))}


def _application(
    state_directory: StateDirectory, sessions: Sessions, open_metrics: bool
) -> Litestar:
    dashboard = create_static_files_router(
        "/", [Path(__file__).with_name("dashboard")], html_mode=True
    )
    bearer = SecurityScheme(type="http", scheme="bearer")
    # Handlers find these in `request.app.state`. `serve` adds `is_stopping`.
    shared_state = {
        "state_directory": state_directory,
        "sessions": sessions,
        "open_metrics": open_metrics,
        "event_streams": set(),
    }
    return Litestar(
        [rest.ROUTER, metrics.metrics, _openapi_document, _begin_session, dashboard],
        state=State(shared_state),
        exception_handlers={
            PbsError: error_responses.for_pbs_error,
            HTTPException: error_responses.for_http_error,
        },
        request_max_body_size=2 * SCRIPT_BYTES,
        logging_config=None,
        openapi_config=OpenAPIConfig(
            "Torsion",
            __version__,
            description=_DESCRIPTION,
            components=Components(security_schemes={"token": bearer}),
            security=[{"token": []}],
            render_plugins=[JsonRenderPlugin()],
            operation_id_creator=lambda handler, *_: handler.handler_name,
            use_handler_docstrings=True,
        ),
    )
