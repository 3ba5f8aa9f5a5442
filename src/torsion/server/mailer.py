"""Mail, sent by following the history through a stored cursor. Nothing ever waits for it.

A message that sendmail defers is set aside, and tried again while other mail goes on. After a
crash, the messages that were being sent may be sent again.
"""

import asyncio
import logging
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from torsion.pbs.escaping import counted, describe_error, one_line
from torsion.protocol.api_types import Finding
from torsion.rules.events import SendmailSearched
from torsion.rules.jobs import mail_events
from torsion.server.commit.pipeline import Pipeline
from torsion.server.formats.mail_message import compose
from torsion.store.interface import StoreDamaged, StoreError, Told

log = logging.getLogger(__name__)
_CURSOR = "mail"
_USUAL_FOLDERS = ("/usr/sbin", "/usr/lib")
_PAGE_ENTRIES = 100
_LOOK_EVERY_S = 0.25
_SEARCH_EVERY_S = 5.0
_SEND_WITHIN_S = 30.0
_FIRST_RETRY_AFTER_S, _LONGEST_RETRY_AFTER_S = 2.0, 600.0
_TEMPORARY = f"sendmail exited with {os.EX_TEMPFAIL} "
_DAY_S = 24 * 3600
# While sendmail is broken every message takes long, so the oldest are given up.
_FIRST_TRY_WITHIN_DAYS = 1
# Longer than a long weekend.
_RETRY_FOR_DAYS = 4
_MOST_DEFERRED = 10_000


class _Retry(NamedTuple):
    due_at: float  # In the server's uptime.
    pause_s: float


class Mailer:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._found = _search()
        self._search_at = 0.0
        pipeline.engine.take_notice(SendmailSearched(bool(self._found)))
        self._tried, deferred = self._stored_cursor()
        # By sequence number, oldest first.
        self._deferred = dict.fromkeys(deferred, _Retry(0.0, _FIRST_RETRY_AFTER_S))
        self._last_deferral = ""
        self._is_saved = True

    def first_needed(self) -> int | None:
        """The sequence number of the oldest entry whose message has yet to be sent."""
        if self._deferred:
            return next(iter(self._deferred))
        due = self._pipeline.store.mail_due(self._tried, 1)
        return due[0][0] if due else None

    def findings(self) -> Iterator[Finding]:
        if self._deferred and self._last_deferral:
            cause = f"{counted(len(self._deferred), 'message')} of mail must wait"
            remedy = f"mend the mail system; each is tried again for {_RETRY_FOR_DAYS} days"
            yield Finding(False, "server", f"{cause}: {self._last_deferral}", remedy)

    async def send_new(self) -> None:
        """Gives the next messages their first try."""
        if time.monotonic() >= self._search_at:
            self._search_at = time.monotonic() + _SEARCH_EVERY_S
            self._found = await asyncio.to_thread(_search)
            self._pipeline.engine.take_notice(SendmailSearched(bool(self._found)))
        for told in self._pipeline.store.mail_due(self._tried, _PAGE_ENTRIES):
            is_deferred = await self._deliver(told, _FIRST_TRY_WITHIN_DAYS)
            self._tried, self._is_saved = told[0], False
            if is_deferred:
                self._defer(told[0], _FIRST_RETRY_AFTER_S)
            else:
                self._save()
            await asyncio.sleep(0)
        self._save()

    async def send_deferred(self) -> None:
        """Tries again those that are due."""
        uptime = self._pipeline.now().uptime
        for sequence, retry in list(self._deferred.items()):
            if retry.due_at > uptime:
                continue
            found = self._pipeline.store.mail_due(sequence - 1, 1)
            is_known = bool(found) and found[0][0] == sequence
            if is_known and await self._deliver(found[0], _RETRY_FOR_DAYS):
                if sequence in self._deferred:
                    self._defer(sequence, min(2 * retry.pause_s, _LONGEST_RETRY_AFTER_S))
            else:
                self._deferred.pop(sequence, None)
                self._is_saved = False
                self._save()
            await asyncio.sleep(0)

    def _defer(self, sequence: int, pause_s: float) -> None:
        self._deferred[sequence] = _Retry(self._pipeline.now().uptime + pause_s, pause_s)
        if len(self._deferred) > _MOST_DEFERRED:
            del self._deferred[next(iter(self._deferred))]
            log.warning("over %d messages are deferred, so the oldest is dropped", _MOST_DEFERRED)

    def _stored_cursor(self) -> tuple[int, list[int]]:
        """The last entry that has been tried, and those that were deferred."""
        store = self._pipeline.store
        try:
            tried, *deferred = map(int, (store.cursor(_CURSOR) or b"0").split())
        except ValueError:
            log.warning("the mail cursor is damaged, so mail that was due until now is not sent")
            return store.last_sequence(), []
        return tried, deferred

    def _save(self) -> None:
        if not self._is_saved:
            cursor = " ".join(map(str, (self._tried, *self._deferred))).encode()
            self._is_saved = self._pipeline.feed(
                lambda engine, _: engine.save_cursor(_CURSOR, cursor)
            )

    async def _deliver(self, told: Told, within_days: int) -> bool:
        """True if sendmail has deferred the message."""
        _, entry, run = told
        engine = self._pipeline.engine
        cluster = engine.cluster
        try:
            job = engine.store.job(entry.number)
            if job is None or mail_events.is_off(cluster):
                return False
            job_id = cluster.job_id(job, entry.element)
            letter = compose(cluster, entry, job, engine.spec(job.number), run)
        except StoreDamaged as error:
            log.warning("no mail about job %d: %s", entry.number, error)
            return False
        except StoreError:
            raise
        except Exception:
            # It is stored as due, so it would otherwise hold up all later mail.
            log.exception("no mail about job %d: it cannot be worded", entry.number)
            return False
        program, failure = (
            cluster.server.sendmail_path or self._found,
            mail_events.why_none(cluster),
        )
        if entry.at < self._pipeline.now().ago(within_days * _DAY_S):
            failure = f"it is more than {counted(within_days, 'day')} old"
        elif program:
            command = [program, "-f", cluster.server.mail_from, *letter.recipients]
            failure = await _send(command, letter.message)
        if failure.startswith(_TEMPORARY):
            if told[0] not in self._deferred:
                log.info("mail about %s is deferred: %s", job_id, failure)
            self._last_deferral = failure.strip()
            return True
        if failure:
            level = logging.WARNING if program else logging.INFO
            log.log(level, "no mail about %s: %s", job_id, failure)
        return False


def _search() -> str | None:
    return shutil.which("sendmail", path=os.pathsep.join((*os.get_exec_path(), *_USUAL_FOLDERS)))


def _scratch_file() -> BinaryIO:
    """In memory, so that a full disk stops no mail, if the kernel and Python can."""
    try:
        return open(os.memfd_create("mail"), "w+b", buffering=0)
    except (AttributeError, OSError):
        return tempfile.TemporaryFile(buffering=0)


async def _send(command: list[str], message: bytes) -> str:
    """Returns why it failed. Its input and output are files, which no reader can hold up."""
    try:
        with (
            _scratch_file() as given,
            _scratch_file() as said,
        ):
            given.write(message)
            given.seek(0)
            process = await asyncio.to_thread(
                subprocess.Popen, command, stdin=given, stdout=said, stderr=said, process_group=0
            )
            if not await _ends_in_time(process):
                return f"sendmail did not finish within {_SEND_WITHIN_S:.0f} s"
            complaint = one_line(os.pread(said.fileno(), 300, 0).strip())
    except OSError as error:
        return describe_error(error)
    return f"sendmail exited with {process.returncode} {complaint}" if process.returncode else ""


async def _ends_in_time(process: subprocess.Popen[bytes]) -> bool:
    give_up_at, pause_s = time.monotonic() + _SEND_WITHIN_S, 0.002
    try:
        while process.poll() is None and time.monotonic() < give_up_at:
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 2, _LOOK_EVERY_S)
        return process.returncode is not None
    finally:
        if process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
