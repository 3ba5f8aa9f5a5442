"""The router of the REST API, which checks each request and passes it to one of `routes`."""

from litestar import Response, Router
from litestar.di import Provide

from torsion.web import auth
from torsion.web.routes import cluster, events, history, jobs, nodes, output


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
        jobs.Jobs,
        jobs.run_command,
        output.Output,
        *history.HANDLERS,
        *nodes.HANDLERS,
        *cluster.HANDLERS,
        events.stream_events,
    ],
    before_request=_answer_options,
    guards=[auth.check_request],
    dependencies={"client": Provide(auth.provide_client)},
)
