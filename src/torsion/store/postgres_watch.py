"""A connection that tells a frozen PostgreSQL from a slow statement.

The kernel acknowledges packets for a frozen process, so TCP's own time-outs never end such a wait.
"""

import select
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, Self, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.waiting import Ready, Wait

from torsion.store.postgres_hosts import Address

# After each such silence, a second connection asks what the first one's backend is doing.
_ASK_AFTER_S = 1.0
_ANSWER_WITHIN_S, _LAST_LOOK_S = 2.0, 0.1
_POLLED = {Wait.R: select.POLLIN, Wait.W: select.POLLOUT, Wait.RW: select.POLLIN | select.POLLOUT}
_ACTIVITY = "SELECT state, wait_event_type, wait_event FROM pg_stat_activity WHERE pid = %s"
_AWAITING_A_STANDBY = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
_NO_ANSWER = "it does not answer"

Result = TypeVar("Result")


class DatabaseSilent(psycopg.OperationalError):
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
            raise DatabaseSilent(_NO_ANSWER) from None
        connection._address = address
        return connection

    def wait(self, gen: PQGen[Result], *arguments: Any, **options: Any) -> Result:
        """psycopg does all its waiting here, also in COPY. Its own way has no time limit."""
        try:
            awaited = next(gen)
            while True:
                awaited = gen.send(self._await_socket(awaited))
        except StopIteration as end:
            result: Result = end.value
            return result
        except KeyboardInterrupt:
            self.close()  # Or psycopg would ask for a cancellation, and wait for that.
            raise

    def why_rows_stay_locked(self) -> str:
        """A commit that waits for a standby keeps its locks, even after its client has gone."""
        with suppress(psycopg.Error):
            if self.execute(_AWAITING_A_STANDBY).fetchall():
                return "its commits wait for a synchronous standby, which does not answer"
        return ""

    def _await_socket(self, awaited: Wait) -> Ready:
        poller = select.poll()
        poller.register(self.pgconn.socket, _POLLED[awaited])
        began_at = time.monotonic()
        verdict = detail = ""
        # A verdict counts only after one more look, for the answer may have come meanwhile.
        while not (events := poller.poll(1000 * (_LAST_LOOK_S if verdict else _ASK_AFTER_S))):
            if verdict:
                self.given_up = verdict
                self.close()
                raise DatabaseSilent(verdict)
            silent_s = time.monotonic() - began_at
            if silent_s > self.longest_silence_s:
                verdict = f"it has not answered for {self.longest_silence_s:.0f} s{detail}"
            elif self.longest_silence_s > _ANSWER_WITHIN_S and not (verdict := self.why_give_up()):
                verdict, detail = self._ask_about_backend(silent_s)
        if events[0][1] == select.POLLOUT:
            return Ready.W
        # Reading is also how libpq learns of an error.
        return Ready.RW if events[0][1] & select.POLLOUT else Ready.R

    def _ask_about_backend(self, silent_s: float) -> tuple[str, str]:
        """Returns why there is no use in waiting, if so, and what the backend waits for."""
        try:
            with closing(self.to(self._address)) as other:
                activity = other.execute(_ACTIVITY, (self.info.backend_pid,)).fetchone()
        except DatabaseSilent:
            return _NO_ANSWER, ""
        except psycopg.Error:
            return "", ""  # A refusal, as when it has too many connections, is a sign of life.
        state, kind, event = activity or (None, None, None)
        awaits_us = kind == "Client" or (state or "").startswith("idle")
        if awaits_us and silent_s > _ASK_AFTER_S + _ANSWER_WITHIN_S:
            # Each end waits for the other, so that backend is frozen, or its packets are lost.
            return _NO_ANSWER, ""
        return "", f", and waits for {kind} {event}" if event else ""
