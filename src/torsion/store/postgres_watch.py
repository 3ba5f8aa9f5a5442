"""A PostgreSQL connection that gives up on a frozen database, but waits for a slow statement.

The kernel acknowledges packets on behalf of a frozen process, so TCP's own time-outs never end such
a wait. When an answer is late, a second connection therefore asks the database what the first
connection's backend process is doing.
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

# The second connection asks again after each silence of this length.
_PROBE_AFTER_S = 1.0
# A healthy database answers a trivial query within this time.
_QUICK_ANSWER_S = 2.0
_FINAL_POLL_S = 0.1
_POLL_EVENTS = {
    Wait.R: select.POLLIN,
    Wait.W: select.POLLOUT,
    Wait.RW: select.POLLIN | select.POLLOUT,
}
_BACKEND_ACTIVITY = "SELECT state, wait_event_type, wait_event FROM pg_stat_activity WHERE pid = %s"
_BACKENDS_AWAITING_STANDBY = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
_NO_ANSWER = "it does not answer"

Result = TypeVar("Result")


class DatabaseSilent(psycopg.OperationalError):
    """The connection was closed, because the database did not answer."""


def never_give_up() -> str:
    """The default for `why_give_up`, which finds no reason to stop waiting."""
    return ""


class WatchedConnection(psycopg.Connection[Any]):
    """A psycopg connection on which no wait lasts for ever."""

    _address: Address
    # No wait lasts longer than this, even if the backend seems to be working.
    max_silence_s = _QUICK_ANSWER_S
    # This is called during a long wait. If it returns a reason, the wait ends.
    why_give_up: Callable[[], str] = staticmethod(never_give_up)
    give_up_reason = ""  # This is set when the connection is closed for its silence.

    @classmethod
    def connect_to(cls, address: Address) -> Self:
        try:
            connection = cls.connect(autocommit=True, **address.parameters)
        except psycopg.errors.ConnectionTimeout:
            raise DatabaseSilent(_NO_ANSWER) from None
        connection._address = address
        return connection

    def wait(self, gen: PQGen[Result], *arguments: Any, **options: Any) -> Result:
        """Overrides the method in which psycopg does all its waiting, even during a COPY.

        psycopg's own version has no time limit.
        """
        try:
            awaited = next(gen)
            while True:
                awaited = gen.send(self._await_socket(awaited))
        except StopIteration as end:
            result: Result = end.value
            return result
        except KeyboardInterrupt:
            self.close()  # Otherwise psycopg would request a cancellation, and wait for it.
            raise

    def why_rows_stay_locked(self) -> str:
        """Returns the cause of a lock time-out if a missing standby explains it, or else "".

        A commit that waits for a standby keeps its locks, even after its client has gone.
        """
        with suppress(psycopg.Error):
            if self.execute(_BACKENDS_AWAITING_STANDBY).fetchall():
                return "its commits wait for a synchronous standby, which does not answer"
        return ""

    def _await_socket(self, awaited: Wait) -> Ready:
        """Waits until the socket is ready, or closes the connection and raises DatabaseSilent."""
        poller = select.poll()
        poller.register(self.pgconn.socket, _POLL_EVENTS[awaited])
        began_at = time.monotonic()
        backend_state = ""
        while not (ready := poller.poll(1000 * _PROBE_AFTER_S)):
            silent_s = time.monotonic() - began_at
            reason = ""
            if silent_s > self.max_silence_s:
                reason = f"it has not answered for {self.max_silence_s:.0f} s{backend_state}"
            elif self.max_silence_s > _QUICK_ANSWER_S:
                reason = self.why_give_up()
                if not reason:
                    reason, backend_state = self._probe_backend(silent_s)
            if reason:
                ready = self._poll_or_give_up(poller, reason)
                break
        _, events = ready[0]
        if events == select.POLLOUT:
            return Ready.W
        # Any other event counts as readable, because libpq learns of an error by reading.
        return Ready.RW if events & select.POLLOUT else Ready.R

    def _poll_or_give_up(self, poller: "select.poll", reason: str) -> list[tuple[int, int]]:
        """Polls one last time before giving up, because the answer may have arrived meanwhile."""
        if ready := poller.poll(1000 * _FINAL_POLL_S):
            return ready
        self.give_up_reason = reason
        self.close()
        raise DatabaseSilent(reason)

    def _probe_backend(self, silent_s: float) -> tuple[str, str]:
        """Asks over a second connection what this connection's backend is doing.

        Returns a reason to give up, and a clause that says what the backend is waiting for. Each
        of the two may be empty.
        """
        try:
            with closing(self.connect_to(self._address)) as probe:
                activity = probe.execute(_BACKEND_ACTIVITY, (self.info.backend_pid,)).fetchone()
        except DatabaseSilent:
            return _NO_ANSWER, ""
        except psycopg.Error:
            return "", ""  # A refusal, such as for too many connections, is a sign of life.
        state, event_type, event = activity or (None, None, None)
        waits_for_client = event_type == "Client" or (state or "").startswith("idle")
        if waits_for_client and silent_s > _PROBE_AFTER_S + _QUICK_ANSWER_S:
            # Each end is waiting for the other, so the backend is frozen or packets are being lost.
            return _NO_ANSWER, ""
        backend_state = f", and waits for {event_type} {event}" if event else ""
        return "", backend_state
