"""A queue for work that must not crowd out other requests.

It holds the later pages and steps of long queries, and the requests of a user who has very many
connections.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

from torsion.protocol.replies import Retry

_SLICE_S = 0.001
# This is less than a command waits for a reply.
_MAX_WAIT_S = 5.0
# A user who has more items queued than this gets only half of the server's time.
_LONG_QUEUE = 16

WAITED_TOO_LONG = Retry("the server has too many of your requests to answer", reached=True)
Work = Callable[[], None]


class FairQueue:
    """Serves the users in turn, a millisecond at a time. All other work runs in between."""

    def __init__(self) -> None:
        # Each uid's items, with the times at which they were added. The first uid is served next.
        self._queues: dict[int, deque[tuple[float, Work, Work]]] = {}
        self._has_work = asyncio.Event()

    def add(self, uid: int, work: Work, on_timeout: Work) -> None:
        """Queues `work`. If it has waited too long by its turn, `on_timeout` is called instead."""
        self._queues.setdefault(uid, deque()).append((time.monotonic(), work, on_timeout))
        self._has_work.set()

    async def serve(self, yield_to_others: Callable[[], Awaitable[None]]) -> None:
        while True:
            await self._has_work.wait()
            await yield_to_others()
            began_at = time.monotonic()
            while self._queues and time.monotonic() - began_at < _SLICE_S:
                self._run_next(began_at)
            next_queue = next(iter(self._queues.values()), None)
            if next_queue is None:
                self._has_work.clear()
            elif len(next_queue) > _LONG_QUEUE:
                await asyncio.sleep(time.monotonic() - began_at)

    def _run_next(self, now: float) -> None:
        uid = next(iter(self._queues))
        queue = self._queues.pop(uid)
        added_at, work, on_timeout = queue.popleft()
        if queue:
            self._queues[uid] = queue  # This puts the user last.
        if now - added_at < _MAX_WAIT_S:
            work()
        else:
            on_timeout()
