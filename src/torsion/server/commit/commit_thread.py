"""The thread that commits. A pool executor would add a fifth of a millisecond to every commit."""

import asyncio
import threading
from collections.abc import Callable
from queue import SimpleQueue

_Work = tuple[Callable[[], None], asyncio.Future[None]]


class CommitThread:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._work: SimpleQueue[_Work | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="commit", daemon=True)
        self._thread.start()

    def run(self, commit: Callable[[], None]) -> asyncio.Future[None]:
        done = self._loop.create_future()
        self._work.put((commit, done))
        return done

    def close(self) -> None:
        """Waits for a commit that is under way."""
        self._work.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while work := self._work.get():
            commit, done = work
            failure = None
            try:
                commit()
            except Exception as error:
                failure = error
            self._loop.call_soon_threadsafe(_settle, done, failure)


def _settle(done: asyncio.Future[None], failure: Exception | None) -> None:
    if done.cancelled():
        return
    if failure:
        done.set_exception(failure)
    else:
        done.set_result(None)
