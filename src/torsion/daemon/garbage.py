"""Keeping the pauses of Python's garbage collector short, however much a daemon holds.

A full collection visits every object, which on a large cluster takes tenths of a second, and a
scheduling pass makes enough objects to set one off. So what survives a slow collection is frozen:
later ones skip it. A frozen object is still freed when its last reference goes. Only cycles stay,
so everything is visited again each time that memory has doubled.
"""

import gc
import sys
import time

_OLDEST_GENERATION = 2
_SLOW_S = 0.02
_GROWTH = 2


class PauseLimiter:
    """An entry for `gc.callbacks`."""

    def __init__(self, slow_s: float = _SLOW_S) -> None:
        self._slow_s = slow_s
        self._began = 0.0
        self._blocks_when_frozen: int | None = None

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] != _OLDEST_GENERATION:
            return
        blocks = self._blocks_when_frozen
        if phase == "start":
            self._began = time.thread_time()
            if blocks is not None and sys.getallocatedblocks() > _GROWTH * blocks:
                self._blocks_when_frozen = None
                gc.unfreeze()
        elif time.thread_time() - self._began >= self._slow_s:
            if blocks is None:
                self._blocks_when_frozen = sys.getallocatedblocks()
            gc.freeze()
