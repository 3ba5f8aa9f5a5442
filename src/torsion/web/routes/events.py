"""The REST API's /events route, which streams jobs' history events as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from litestar import get
from litestar.params import HeaderParameter, QueryParameter
from litestar.response import ServerSentEvent, ServerSentEventMessage
from msgspec import json

from torsion.client.api import Client
from torsion.client.session import Unreachable
from torsion.pbs import errors
from torsion.pbs.errors import PbsError
from torsion.protocol.api_types import Event
from torsion.web import auth, error_responses

_MAX_STREAMS = 200
_SHUTDOWN_CHECK_INTERVAL_S = 0.5
_RECONNECT_AFTER_S = 0.5


@get("/events", media_type="text/event-stream", responses=error_responses.OPENAPI_SPECS)
async def stream_events(
    request: auth.AnyRequest,
    after: Annotated[int | None, QueryParameter(ge=0, le=2**53)] = None,
    job: Annotated[str, QueryParameter(max_length=256)] = "",
    last_event_id: Annotated[
        int | None, HeaderParameter(name="Last-Event-ID", ge=0, le=2**53)
    ] = None,
) -> ServerSentEvent:
    """Streams jobs' events from now on, or from after the event whose id is `after`.

    Each event's data is JSON with the fields sequence, at, kind, job_id, detail and exit_status.
    The stream ends when the token expires or is revoked.
    """
    if len(request.app.state.event_streams) >= _MAX_STREAMS:
        raise errors.refusal(errors.SYSTEM, f"{_MAX_STREAMS} streams are open already")
    # This request is made even when the cursor is given, so that a refusal gets its HTTP status.
    with auth.connect(request) as client:
        _, cursor = await asyncio.to_thread(client.next_events, None, job)
    if last_event_id is not None:
        cursor = last_event_id
    elif after is not None:
        cursor = after
    return ServerSentEvent(_messages(request, client, cursor, job))


async def _messages(
    request: auth.AnyRequest, client: Client, cursor: int, job: str
) -> AsyncIterator[ServerSentEventMessage]:
    """Yields a message for each event after the cursor, and a comment before each wait."""
    state = request.app.state
    loop = asyncio.get_running_loop()
    # Each stream waits for the server in its own thread, so that it holds up no other request.
    thread = ThreadPoolExecutor(max_workers=1)
    state.event_streams.add(thread)
    try:
        while not state.is_stopping():
            yield ServerSentEventMessage(data=None, comment="alive")
            reply = loop.run_in_executor(thread, _next_events, client, cursor, job)
            while not (reply.done() or state.is_stopping()):
                await asyncio.wait([reply], timeout=_SHUTDOWN_CHECK_INTERVAL_S)
            result = reply.result() if reply.done() else None
            if result is None:
                return
            events, cursor = result
            for event in events:
                data = json.encode(event).decode()
                yield ServerSentEventMessage(data, event.kind, event.sequence)
    finally:
        state.event_streams.discard(thread)
        thread.submit(client.close)
        thread.shutdown(wait=False)


def _next_events(client: Client, cursor: int, job: str) -> tuple[list[Event], int] | None:
    """Waits for events, and returns them with the new cursor.

    Returns None if the server refuses the request, which ends the stream.
    """
    try:
        return client.next_events(cursor, job)
    except Unreachable:
        time.sleep(_RECONNECT_AFTER_S)
        return [], cursor
    except PbsError:
        return None
