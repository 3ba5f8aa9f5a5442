"""Keeping the pauses of Python's garbage collector short, however much a daemon holds.

A full collection visits every object, which on a large cluster takes tenths of a second, and a
scheduling pass makes enough objects to set one off. So what survives a slow collection is frozen:
later ones skip it. A frozen object is still freed when its last reference goes. Only cycles stay,
so everything is visited again when memory has doubled, though seldom more than once an hour.
"""

import gc
import sys
import time

_OLDEST_GENERATION = 2
_SLOW_S = 0.02
_GROWTH, _AT_MOST_EVERY_S = 2, 3600
_URGENT_GROWTH = 8


class PauseLimiter:
    """An entry for `gc.callbacks`."""

    def __init__(self, slow_s: float = _SLOW_S) -> None:
        self._slow_s = slow_s
        self._began = self._frozen_at = 0.0
        self._blocks_when_frozen: int | None = None

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] != _OLDEST_GENERATION:
            return
        blocks = self._blocks_when_frozen
        if phase == "start":
            self._began = time.thread_time()
            is_recent = time.monotonic() - self._frozen_at < _AT_MOST_EVERY_S
            growth = _URGENT_GROWTH if is_recent else _GROWTH
            if blocks is not None and sys.getallocatedblocks() > growth * blocks:
                self._blocks_when_frozen = None
                gc.unfreeze()
        elif time.thread_time() - self._began >= self._slow_s:
            if blocks is None:
                self._blocks_when_frozen = sys.getallocatedblocks()
                self._frozen_at = time.monotonic()
            gc.freeze()
