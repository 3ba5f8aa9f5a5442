"""The thread that runs commits. A pool executor would add 0.2 ms to every commit."""

import asyncio
import threading
from collections.abc import Callable
from queue import SimpleQueue

_Work = tuple[Callable[[], None], asyncio.Future[None]]


class CommitThread:
    """Runs blocking writes one at a time, off the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: SimpleQueue[_Work | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="commit", daemon=True)
        self._thread.start()

    def run(self, commit: Callable[[], None]) -> asyncio.Future[None]:
        done = self._loop.create_future()
        self._queue.put((commit, done))
        return done

    def close(self) -> None:
        """Stops the thread, after waiting for any commit that is under way."""
        self._queue.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while work := self._queue.get():
            commit, done = work
            failure = None
            try:
                commit()
            except Exception as error:
                failure = error
            self._loop.call_soon_threadsafe(_resolve, done, failure)


def _resolve(done: asyncio.Future[None], failure: Exception | None) -> None:
    if done.cancelled():
        return
    if failure:
        done.set_exception(failure)
    else:
        done.set_result(None)
