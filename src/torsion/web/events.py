"""Jobs' events, as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from litestar import get
from litestar.params import Parameter
from litestar.response import ServerSentEvent, ServerSentEventMessage
from msgspec import json

from torsion.client.api import Client
from torsion.client.session import Unreachable
from torsion.pbs import errors
from torsion.pbs.errors import PbsError
from torsion.protocol.api_types import Event
from torsion.web import auth

_MOST_STREAMS = 200
_LOOK_UP_S = 0.5


@get("/events", media_type="text/event-stream", responses=auth.REFUSALS)
async def stream_events(
    request: auth.AnyRequest,
    after: Annotated[int | None, Parameter(ge=0, le=2**53)] = None,
    job: Annotated[str, Parameter(max_length=256)] = "",
    last: Annotated[int | None, Parameter(header="Last-Event-ID", ge=0, le=2**53)] = None,
) -> ServerSentEvent:
    """From now on, or after the event with that id. It ends when the token does.

    Each event's data has sequence, at, kind, job_id, detail and exit_status, as JSON.
    """
    if len(request.app.state.streams) >= _MOST_STREAMS:
        raise errors.refusal(errors.SYSTEM, f"{_MOST_STREAMS} streams are open already")
    with auth.connect(request) as client:
        latest = (await asyncio.to_thread(client.next_events, None, job))[1]
    cursor = next(it for it in (last, after, latest) if it is not None)
    return ServerSentEvent(_messages(request, client, cursor, job))


async def _messages(
    request: auth.AnyRequest, client: Client, cursor: int, job: str
) -> AsyncIterator[ServerSentEventMessage]:
    """Each stream waits in a thread of its own, so that none holds up other requests."""
    state, thread, loop = request.app.state, ThreadPoolExecutor(1), asyncio.get_running_loop()
    state.streams.add(thread)
    try:
        while not state.is_stopping():
            yield ServerSentEventMessage(data=None, comment="alive")
            asking = loop.run_in_executor(thread, _next_events, client, cursor, job)
            while not (asking.done() or state.is_stopping()):
                await asyncio.wait([asking], timeout=_LOOK_UP_S)
            if not asking.done() or (found := asking.result()) is None:
                return
            events, cursor = found
            for it in events:
                yield ServerSentEventMessage(json.encode(it).decode(), it.kind, it.sequence)
    finally:
        state.streams.discard(thread)
        thread.submit(client.close)
        thread.shutdown(wait=False)


def _next_events(client: Client, cursor: int, job: str) -> tuple[list[Event], int] | None:
    try:
        return client.next_events(cursor, job)
    except Unreachable:
        time.sleep(_LOOK_UP_S)
        return [], cursor
    except PbsError:
        return None
