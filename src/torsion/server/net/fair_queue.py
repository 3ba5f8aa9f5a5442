"""Requests that wait their turn: listings' later pages, and all of a user who floods."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable

_SLICE_S = 0.001
# Less than a command waits for a reply.
_LONGEST_WAIT_S = 5.0
_CROWD = 16
Work = Callable[[], None]


class FairQueue:
    """Users take turns, a millisecond at a time, and all else comes between."""

    def __init__(self) -> None:
        self._lines: dict[int, deque[tuple[float, Work, Work]]] = {}
        self._wanted = asyncio.Event()

    def add(self, uid: int, work: Work, turn_away: Work) -> None:
        self._lines.setdefault(uid, deque()).append((time.monotonic(), work, turn_away))
        self._wanted.set()

    async def serve(self, lull: Callable[[], Awaitable[None]]) -> None:
        while await self._wanted.wait():
            await lull()
            began = time.monotonic()
            while self._lines and time.monotonic() - began < _SLICE_S:
                line = self._lines.pop(uid := next(iter(self._lines)))
                since, work, turn_away = line.popleft()
                if line:
                    self._lines[uid] = line
                (work if began - since < _LONGEST_WAIT_S else turn_away)()
            if not self._lines:
                self._wanted.clear()
            elif len(self._lines[next(iter(self._lines))]) > _CROWD:
                await asyncio.sleep(time.monotonic() - began)  # A flood gets half of the time.
