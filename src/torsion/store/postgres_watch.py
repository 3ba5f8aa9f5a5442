"""A connection that tells a frozen PostgreSQL from a slow statement.

The kernel acknowledges packets for a frozen process, so TCP's own time-outs never end such a wait.
"""

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, Self, TypeVar

import psycopg
from psycopg.abc import PQGen

from torsion.store.postgres_hosts import Address

# After each such silence, a second connection asks what the first one's backend is doing.
_ASK_AFTER_S = 1.0
_ANSWER_WITHIN_S = 2.0
_ACTIVITY = "SELECT wait_event_type, wait_event FROM pg_stat_activity WHERE pid = %s"
_NO_ANSWER = "it does not answer"

Result = TypeVar("Result")


class Silent(psycopg.OperationalError):
    """The connection was closed, because its answer did not come."""


class WatchedConnection(psycopg.Connection[Any]):
    _address: Address
    longest_silence_s = _ANSWER_WITHIN_S  # Even of a backend that seems to be at work.
    why_give_up: Callable[[], str] = staticmethod(str)
    given_up = ""  # Why, once it has been.

    @classmethod
    def to(cls, address: Address) -> Self:
        try:
            connection = cls.connect(autocommit=True, **address.parameters)
        except psycopg.errors.ConnectionTimeout:
            raise Silent(_NO_ANSWER) from None
        connection._address = address
        return connection

    def wait(self, gen: PQGen[Result], *arguments: Any, **options: Any) -> Result:
        """psycopg does all its waiting here, also in COPY."""
        return super().wait(self._watched(gen), *arguments, **options)

    def _watched(self, steps: PQGen[Result]) -> PQGen[Result]:
        try:
            awaited = next(steps)
            while True:
                ready = yield awaited
                if not ready:
                    ready = yield from self._outwait_silence(awaited)
                awaited = steps.send(ready)
        except StopIteration as end:
            result: Result = end.value
            return result

    def _outwait_silence(self, awaited: Any) -> PQGen[int]:
        """psycopg resumes this ten times a second, with whether the socket is ready."""
        began_at = asked_at = time.monotonic()
        verdict = detail = ""
        # A verdict counts only after one more look, for the answer may have come meanwhile.
        while not (ready := (yield awaited)):
            if verdict:
                self.given_up = verdict
                self.close()
                raise Silent(verdict)
            now = time.monotonic()
            if now - began_at > self.longest_silence_s:
                verdict = f"it has not answered for {self.longest_silence_s:.0f} s{detail}"
            elif now - asked_at > _ASK_AFTER_S and self.longest_silence_s > _ANSWER_WITHIN_S:
                verdict = self.why_give_up()
                if not verdict:
                    verdict, detail = self._ask_about_backend()
                asked_at = time.monotonic()
        return ready

    def _ask_about_backend(self) -> tuple[str, str]:
        """Returns why there is no use in waiting, if so, and what the backend waits for."""
        try:
            with closing(self.to(self._address)) as other:
                activity = other.execute(_ACTIVITY, (self.info.backend_pid,)).fetchone()
        except Silent:
            return _NO_ANSWER, ""
        except psycopg.Error:
            return "", ""  # A refusal, as when it has too many connections, is a sign of life.
        kind, event = activity or (None, None)
        if kind == "Client":
            # Each end waits for the other, so that backend is frozen, or its packets are lost.
            return _NO_ANSWER, ""
        if event == "SyncRep":
            return "", ", because it waits for its synchronous standby"
        return "", f", and waits for {kind} {event}" if event else ""
