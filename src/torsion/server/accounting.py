"""Writing TORQUE's accounting files, and the jobs' lines in the server's log, from the history.

A stored cursor says how much of the history has been written. It is stored only after the files
are synced, so it never runs ahead of them. After a crash it may lag behind, and then the records
that are found in the files beyond the cursor are not written again.
"""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import TypeVar

from msgspec import DecodeError, Struct, msgpack

from torsion.daemon.durable_files import sync
from torsion.daemon.logs import DailyLog, append, day_and_stamp
from torsion.model.changes import HistoryKind
from torsion.pbs.escaping import describe_error
from torsion.pbs.ids import format_id
from torsion.protocol.api_types import Finding
from torsion.server.commit.pipeline import Pipeline
from torsion.server.formats.accounting_records import accounting_text, log_text
from torsion.store.interface import StoreAway, StoreDamaged, StoreError

log = logging.getLogger(__name__)
_PAGE_EVENTS = 200
Record = TypeVar("Record")


def cursor_name(server_id: str) -> str:
    """Names a server's cursor. Each server has its own, so the leader's files are complete."""
    return f"accounting {server_id}".strip()


class _Cursor(Struct, frozen=True):
    sequence: int = 0  # The last history event that has been written.
    day: str = ""  # The name of the file that was written last.
    size: int = 0  # That file's size in bytes after the write.


class Accounting:
    """Follows the committed history, and appends its records to one file for each day."""

    def __init__(
        self, pipeline: Pipeline, directory: str, server_log: DailyLog, server_id: str
    ) -> None:
        self._cursor_name = cursor_name(server_id)
        self._pipeline = pipeline
        self._directory = directory
        self._server_log = server_log
        with suppress(OSError):
            os.makedirs(directory, exist_ok=True)
        self._saved = _decode_cursor(pipeline.store.cursor(self._cursor_name))
        self._written = self._saved
        # The records that the files hold beyond the cursor, by their first three fields. This is
        # None once the end of the history has been reached.
        self._already_written: Counter[bytes] | None = Counter()
        self._days_read: set[str] = set()
        self._unsynced_days: set[str] = set()
        self._write_failure: OSError | StoreError | None = None
        self._sync_failure: OSError | None = None

    @property
    def written_through(self) -> int:
        """The sequence number of the last history event that has been written."""
        return self._written.sequence

    @property
    def saved_through(self) -> int:
        """The sequence number up to which the history is not needed again, even after a crash."""
        return self._saved.sequence

    def findings(self) -> Iterator[Finding]:
        failure = self._write_failure or self._sync_failure
        if not failure:
            return
        reason = describe_error(failure) if isinstance(failure, OSError) else failure
        cause = f"it cannot write the accounting files in {self._directory}: {reason}"
        if isinstance(failure, StoreDamaged):
            remedy = "restore a backup with `torsion restore`; `torsion status` names the newest"
        else:
            remedy = "fix that; the records are kept until then, and no history is pruned"
        yield Finding(True, "server", cause, remedy)

    def catch_up(self) -> bool:
        """Writes one page of the history, and returns whether there is more to write."""
        try:
            has_more = self._write_page()
        except (OSError, StoreError) as error:
            if not self._write_failure:
                log.warning("accounting records are kept until they can be written: %s", error)
            # A database that is unavailable for a moment is not a problem with the files.
            self._write_failure = None if isinstance(error, StoreAway) else error
            return False
        self._write_failure = None
        return has_more

    async def save_cursor(self) -> None:
        """Syncs the files, and then stores how much of the history they hold."""
        cursor = self._written
        if cursor == self._saved:
            return
        days = self._unsynced_days
        self._unsynced_days = set()
        try:
            await asyncio.to_thread(self._sync, days)
        except OSError as error:
            self._unsynced_days |= days
            self._sync_failure = error
            return
        self._sync_failure = None
        if self._pipeline.save_cursor(self._cursor_name, msgpack.encode(cursor)):
            self._saved = cursor

    def _write_page(self) -> bool:
        engine = self._pipeline.engine
        page = engine.store.history(self._written.sequence, _PAGE_EVENTS)
        if not page:
            self._already_written = None
            return False
        # Each record goes to the file of its own day, so that a clock that was wrong for a while
        # affects only the records from that time. A page ends where the day changes.
        _, first_event, _ = page[0]
        day, _ = day_and_stamp(int(first_event.at))
        self._read_beyond_cursor(self._written.day)
        self._read_beyond_cursor(day)
        is_array = _read_undamaged(engine.store.are_arrays, {event.number for _, event, _ in page})
        jobs = _read_undamaged(engine.store.jobs, {event.number for _, event, run in page if run})
        server_name = engine.cluster.server.name
        already_written = self._already_written
        records = []
        log_lines = []
        skipped: Counter[bytes] = Counter()
        last_sequence = self._written.sequence
        has_more = len(page) == _PAGE_EVENTS
        for sequence, event, run in page:
            event_day, stamp = day_and_stamp(int(event.at))
            if event_day != day:
                has_more = True
                break
            last_sequence = sequence
            if event.number not in is_array or event.kind is HistoryKind.MAIL_DUE:
                continue
            job_id = format_id(event.number, server_name, event.element, is_array[event.number])
            key = f"{stamp};{event.kind};{job_id}".encode()
            if already_written and skipped[key] < already_written[key]:
                skipped[key] += 1
                continue
            if event.kind.accounted:
                text = accounting_text(event, run, jobs.get(event.number))
                records.append(b"%s;%s\n" % (key, text.encode()))
            log_lines.append((event.at, job_id, log_text(event, run)))
        size_bytes = append(f"{self._directory}/{day}", b"".join(records))
        self._unsynced_days.add(day)
        self._server_log.about_jobs(log_lines)
        self._advance_cursor(_Cursor(last_sequence, day, size_bytes), skipped, has_more=has_more)
        return has_more

    def _advance_cursor(self, cursor: _Cursor, skipped: Counter[bytes], *, has_more: bool) -> None:
        if self._already_written:
            self._already_written -= skipped
        if not has_more:
            self._already_written = None
        elif self._already_written:
            # The files still hold records beyond this page, so the position in them must stay.
            cursor = _Cursor(cursor.sequence, self._written.day, self._written.size)
        self._written = cursor

    def _read_beyond_cursor(self, day: str) -> None:
        """Counts the records that a day's file has beyond the cursor, and cuts off a torn line."""
        if self._already_written is None or not day or day in self._days_read:
            return
        keys: Counter[bytes] = Counter()
        with suppress(FileNotFoundError), open(f"{self._directory}/{day}", "r+b") as file:
            file.seek(self._written.size if day == self._written.day else 0)
            for line in file:
                if line.endswith(b"\n"):
                    keys[b";".join(line.split(b";", 3)[:3])] += 1
                else:
                    file.truncate(file.tell() - len(line))
        self._already_written += keys
        self._days_read.add(day)

    def _sync(self, days: set[str]) -> None:
        for name in (*days, "."):
            # An admin may move the files at any time.
            with suppress(FileNotFoundError):
                sync(f"{self._directory}/{name}")


def _decode_cursor(encoded: bytes | None) -> _Cursor:
    if not encoded:
        return _Cursor()
    try:
        return msgpack.decode(encoded, type=_Cursor)
    except (DecodeError, TypeError, ValueError):
        log.warning(
            "the accounting cursor is damaged, so the files are checked against the history"
        )
        return _Cursor()


def _read_undamaged(
    read: Callable[[Collection[int]], dict[int, Record]], numbers: set[int]
) -> dict[int, Record]:
    """Calls `read` for these jobs. Damaged jobs are left out, so they hold up no other record."""
    with suppress(StoreDamaged):
        return read(numbers)
    records: dict[int, Record] = {}
    for number in numbers:
        try:
            records |= read([number])
        except StoreDamaged as error:
            log.warning("the accounting records of job %d are incomplete: %s", number, error)
    return records
