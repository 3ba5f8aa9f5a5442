"""Sending mail about jobs. Nothing else in the server ever waits for mail.

The rules add an event to the history when a message is due, and a stored cursor says which events
have been tried. A message that sendmail defers is tried again later, while other mail goes on.
After a crash, the messages that were being sent may be sent again.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from typing import NamedTuple

from torsion.model.changes import HistoryEvent
from torsion.model.run import Run
from torsion.pbs.escaping import counted
from torsion.protocol.api_types import Finding
from torsion.rules.events import SendmailSearched
from torsion.rules.jobs import mail_events
from torsion.server import sendmail
from torsion.server.commit.pipeline import Pipeline
from torsion.server.formats.mail_message import Mail, compose
from torsion.store.interface import HistoryRow, StoreDamaged, StoreError

log = logging.getLogger(__name__)
_CURSOR = "mail"
_PAGE_EVENTS = 100
_SEARCH_INTERVAL_S = 5.0
_MIN_RETRY_PAUSE_S = 2.0
_MAX_RETRY_PAUSE_S = 600.0
_DAY_S = 24 * 3600
# While sendmail is broken every message takes a long time, so the oldest ones are given up.
_FIRST_TRY_WITHIN_DAYS = 1
# This is longer than a long weekend.
_RETRY_FOR_DAYS = 4
_MAX_DEFERRED = 10_000


class _Retry(NamedTuple):
    due_at: float  # In the server's uptime.
    pause_s: float


class Mailer:
    """Follows the committed history, and sends the messages that are due."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._found_sendmail = sendmail.find()
        self._next_search_at = 0.0
        pipeline.engine.take_notice(SendmailSearched(bool(self._found_sendmail)))
        self._tried_through, deferred = self._load_cursor()
        # The keys are sequence numbers, oldest first.
        self._deferred = dict.fromkeys(deferred, _Retry(0.0, _MIN_RETRY_PAUSE_S))
        self._last_deferral_reason = ""
        self._cursor_is_saved = True

    def first_needed(self) -> int | None:
        """Returns the sequence number of the oldest event whose message has yet to be sent."""
        if self._deferred:
            return next(iter(self._deferred))
        for sequence, _, _ in self._pipeline.store.mail_due(self._tried_through, 1):
            return sequence
        return None

    def findings(self) -> Iterator[Finding]:
        if self._deferred and self._last_deferral_reason:
            messages = counted(len(self._deferred), "message")
            cause = f"{messages} of mail must wait: {self._last_deferral_reason}"
            remedy = f"fix the mail system; each message is tried again for {_RETRY_FOR_DAYS} days"
            yield Finding(False, "server", cause, remedy)

    async def send_new(self) -> None:
        """Tries the next page of messages for the first time."""
        if time.monotonic() >= self._next_search_at:
            self._next_search_at = time.monotonic() + _SEARCH_INTERVAL_S
            self._found_sendmail = await asyncio.to_thread(sendmail.find)
            self._pipeline.engine.take_notice(SendmailSearched(bool(self._found_sendmail)))
        for due in self._pipeline.store.mail_due(self._tried_through, _PAGE_EVENTS):
            sequence, _, _ = due
            is_deferred = await self._try_to_send(due, _FIRST_TRY_WITHIN_DAYS)
            self._tried_through = sequence
            self._cursor_is_saved = False
            if is_deferred:
                self._defer(sequence, _MIN_RETRY_PAUSE_S)
            else:
                self._save_cursor()
            await asyncio.sleep(0)
        self._save_cursor()

    async def send_deferred(self) -> None:
        """Tries again the deferred messages whose pause is over."""
        uptime = self._pipeline.now().uptime
        for sequence, retry in list(self._deferred.items()):
            if retry.due_at > uptime:
                continue
            due = self._history_event(sequence)
            if due and await self._try_to_send(due, _RETRY_FOR_DAYS):
                # `send_new` may have dropped the message in the meantime.
                if sequence in self._deferred:
                    self._defer(sequence, min(2 * retry.pause_s, _MAX_RETRY_PAUSE_S))
            else:
                self._deferred.pop(sequence, None)
                self._cursor_is_saved = False
                self._save_cursor()
            await asyncio.sleep(0)

    def _history_event(self, sequence: int) -> HistoryRow | None:
        for due in self._pipeline.store.mail_due(sequence - 1, 1):
            if due[0] == sequence:
                return due
        return None

    def _defer(self, sequence: int, pause_s: float) -> None:
        self._deferred[sequence] = _Retry(self._pipeline.now().uptime + pause_s, pause_s)
        if len(self._deferred) > _MAX_DEFERRED:
            del self._deferred[next(iter(self._deferred))]
            log.warning("over %d messages are deferred, so the oldest is dropped", _MAX_DEFERRED)

    def _load_cursor(self) -> tuple[int, list[int]]:
        """Returns the sequence numbers of the last event tried, and of the deferred events."""
        store = self._pipeline.store
        try:
            tried_through, *deferred = map(int, (store.cursor(_CURSOR) or b"0").split())
        except ValueError:
            log.warning("the mail cursor is damaged, so mail that was due until now is not sent")
            return store.last_sequence(), []
        return tried_through, deferred

    def _save_cursor(self) -> None:
        if not self._cursor_is_saved:
            cursor = " ".join(map(str, (self._tried_through, *self._deferred))).encode()
            self._cursor_is_saved = self._pipeline.save_cursor(_CURSOR, cursor)

    async def _try_to_send(self, due: HistoryRow, max_age_days: int) -> bool:
        """Sends one message or logs why not. Returns whether sendmail has deferred it."""
        sequence, event, run = due
        composed = self._compose(event, run)
        if composed is None:
            return False
        job_id, mail = composed
        cluster = self._pipeline.engine.cluster
        program = cluster.server.sendmail_path or self._found_sendmail
        try:
            if event.at < self._pipeline.now().ago(max_age_days * _DAY_S):
                raise sendmail.MailFailed(f"it is more than {counted(max_age_days, 'day')} old")
            if program:
                command = [program, "-f", cluster.server.mail_from, *mail.recipients]
                await sendmail.run(command, mail.message)
            elif reason := mail_events.why_none(cluster):
                raise sendmail.MailFailed(reason)
        except sendmail.MailDeferred as deferral:
            if sequence not in self._deferred:
                log.info("mail about %s is deferred: %s", job_id, deferral)
            self._last_deferral_reason = str(deferral)
            return True
        except sendmail.MailFailed as failure:
            level = logging.WARNING if program else logging.INFO
            log.log(level, "no mail about %s: %s", job_id, failure)
        return False

    def _compose(self, event: HistoryEvent, run: Run | None) -> tuple[str, Mail] | None:
        """Returns the job's id and the message, or None if there is no message to send."""
        engine = self._pipeline.engine
        cluster = engine.cluster
        try:
            job = engine.store.job(event.number)
            if job is None or mail_events.is_off(cluster):
                return None
            job_id = cluster.job_id(job, event.element)
            return job_id, compose(cluster, event, job, engine.spec(job.number), run)
        except StoreDamaged as error:
            log.warning("no mail about job %d: %s", event.number, error)
        except StoreError:
            raise
        except Exception:
            # The event stays in the history, so raising here would hold up all later mail.
            log.exception("no mail about job %d: the message cannot be composed", event.number)
        return None
