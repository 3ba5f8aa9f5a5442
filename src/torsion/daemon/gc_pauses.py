"""Keeping the pauses of Python's garbage collector short, however many objects a daemon holds.

A full collection visits every object, which takes tenths of a second on a large cluster, and one
scheduling pass makes enough objects to trigger it. So the objects that survive a slow collection
are frozen, and later collections skip them.

A frozen object is still freed when its last reference goes, but a frozen cycle is not. Everything
is therefore unfrozen when memory use has doubled, though seldom more than once an hour.
"""

import gc
import sys
import time

_OLDEST_GENERATION = 2
_SLOW_COLLECTION_S = 0.02
# Memory use must have grown by this factor before objects are unfrozen. The larger factor applies
# for the first hour after they were frozen.
_GROWTH_FACTOR = 2
_EARLY_GROWTH_FACTOR = 8
_EARLY_S = 3600


class PauseLimiter:
    """A callback for `gc.callbacks` that freezes the survivors of slow full collections."""

    def __init__(self, slow_s: float = _SLOW_COLLECTION_S) -> None:
        self._slow_s = slow_s
        self._collection_began_at = 0.0
        self._frozen_at = 0.0
        self._blocks_when_frozen: int | None = None

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] != _OLDEST_GENERATION:
            return
        if phase == "start":
            self._collection_began_at = time.thread_time()
            self._unfreeze_if_grown()
        elif time.thread_time() - self._collection_began_at >= self._slow_s:
            self._freeze()

    def _unfreeze_if_grown(self) -> None:
        if self._blocks_when_frozen is None:
            return
        is_early = time.monotonic() - self._frozen_at < _EARLY_S
        factor = _EARLY_GROWTH_FACTOR if is_early else _GROWTH_FACTOR
        if sys.getallocatedblocks() > factor * self._blocks_when_frozen:
            self._blocks_when_frozen = None
            gc.unfreeze()

    def _freeze(self) -> None:
        if self._blocks_when_frozen is None:
            self._blocks_when_frozen = sys.getallocatedblocks()
            self._frozen_at = time.monotonic()
        gc.freeze()
