"""The application, put together."""

import socket
from pathlib import Path
from typing import Any

import uvicorn
from litestar import Litestar, Request, Response, get, post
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
from torsion.web import auth, metrics, rest
from torsion.web.sessions import Sessions

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self';"
    " img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none';"
    " frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_DESCRIPTION = "Each request acts as the user of its token, from `torsion api-token`."


def serve(
    home: StateDirectory,
    listener: socket.socket,
    chain: str | None,
    key: str | None,
    sessions: Sessions,
    *,
    open_metrics: bool,
) -> None:
    config = uvicorn.Config(
        application := _application(home, sessions, open_metrics),
        ssl_certfile=chain,
        ssl_keyfile=key,
        headers=list(_HEADERS.items()),
        log_level="error",
        server_header=False,
        timeout_graceful_shutdown=5,
    )
    server = uvicorn.Server(config)
    application.state.is_stopping = lambda: server.should_exit
    server.run([listener])


@get("/openapi.json", include_in_schema=False, sync_to_thread=False)
def _document(request: Request[Any, Any, State]) -> Response[dict[str, Any]]:
    return Response(request.app.openapi_schema.to_schema())


@post("/session", include_in_schema=False, guards=[auth.guard], sync_to_thread=False)
def _begin_session(request: auth.AnyRequest) -> dict[str, str]:
    return {"token": request.app.state.sessions.begin(auth.token_of(request))}


def _application(home: StateDirectory, sessions: Sessions, open_metrics: bool) -> Litestar:
    dashboard = create_static_files_router(
        "/", [Path(__file__).with_name("dashboard")], html_mode=True
    )
    bearer = SecurityScheme(type="http", scheme="bearer")
    return Litestar(
        [rest.ROUTER, metrics.metrics, _document, _begin_session, dashboard],
        state=State(
            {"home": home, "sessions": sessions, "open_metrics": open_metrics, "streams": set()}
        ),
        exception_handlers={PbsError: auth.as_response, HTTPException: auth.as_response},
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
