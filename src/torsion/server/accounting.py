"""TORQUE's accounting files, written by following the history through a stored cursor.

The cursor is stored only after the files are synced, so it never runs ahead of them. After a
crash it may lag, and the records found in the files beyond it are not written again.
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
_PAGE_ENTRIES = 200
Found = TypeVar("Found")


def cursor_name(home_id: str) -> str:
    """Each server has its own, so that the leader's files are always complete."""
    return f"accounting {home_id}".strip()


class _Cursor(Struct, frozen=True):
    sequence: int = 0
    day: str = ""
    size: int = 0


class Accounting:
    def __init__(self, pipeline: Pipeline, folder: str, server_log: DailyLog, home_id: str) -> None:
        self._cursor_name = cursor_name(home_id)
        self._pipeline = pipeline
        self._folder = folder
        self._server_log = server_log
        with suppress(OSError):
            os.makedirs(folder, exist_ok=True)
        self._saved = self._written = _stored_cursor(pipeline.store.cursor(self._cursor_name))
        # Until it has first caught up: the records that the files may have beyond the cursor.
        self._already_written: Counter[bytes] | None = Counter()
        self._days_read: set[str] = set()
        self._unsynced_days: set[str] = set()
        self._write_failure: OSError | StoreError | None = None
        self._sync_failure: OSError | None = None

    @property
    def written_through(self) -> int:
        return self._written.sequence

    @property
    def secured_through(self) -> int:
        """The history up to this sequence number will never be read again."""
        return self._saved.sequence

    def findings(self) -> Iterator[Finding]:
        if failure := self._write_failure or self._sync_failure:
            why = describe_error(failure) if isinstance(failure, OSError) else failure
            cause = f"it cannot write the accounting files in {self._folder}: {why}"
            remedy = "mend that; the records are kept until then, and no history is pruned"
            if isinstance(failure, StoreDamaged):
                remedy = (
                    "restore a backup with `torsion restore`; `torsion status` names the newest"
                )
            yield Finding(True, "server", cause, remedy)

    def catch_up(self) -> bool:
        """Writes one page of history, and says whether there is more."""
        try:
            more = self._write_page()
        except (OSError, StoreError) as error:
            if not self._write_failure:
                log.warning("accounting records are kept until they can be written: %s", error)
            # A database that is away for a moment is no fault of the files.
            self._write_failure = None if isinstance(error, StoreAway) else error
            return False
        self._write_failure = None
        return more

    async def save_cursor(self) -> None:
        cursor, days = self._written, self._unsynced_days
        if cursor == self._saved:
            return
        self._unsynced_days = set()
        try:
            await asyncio.to_thread(self._sync, days)
        except OSError as error:
            self._unsynced_days |= days
            self._sync_failure = error
            return
        self._sync_failure = None
        encoded = msgpack.encode(cursor)
        if self._pipeline.feed(lambda engine, _: engine.save_cursor(self._cursor_name, encoded)):
            self._saved = cursor

    def _write_page(self) -> bool:
        engine = self._pipeline.engine
        page = engine.store.history(self._written.sequence, _PAGE_ENTRIES)
        if not page:
            self._already_written = None
            return False
        # One page goes to one file. Each record goes to its own day's, so that a clock that was
        # wrong for a while affects only the records of that while.
        day = day_and_stamp(int(page[0][1].at))[0]
        self._read_beyond_cursor(self._written.day)
        self._read_beyond_cursor(day)
        arrays = _readable(engine.store.are_arrays, {entry.number for _, entry, _ in page})
        jobs = _readable(engine.store.jobs, {entry.number for _, entry, run in page if run})
        server, already_written = engine.cluster.server.name, self._already_written
        lines, logged, skipped = [], [], Counter[bytes]()
        last = self._written.sequence
        for sequence, entry, run in page:
            entry_day, stamp = day_and_stamp(int(entry.at))
            if entry_day != day:
                break
            last = sequence
            if entry.number not in arrays or entry.happening is HistoryKind.MAIL_DUE:
                continue
            job_id = format_id(entry.number, server, entry.element, arrays[entry.number])
            key = f"{stamp};{entry.happening};{job_id}".encode()
            if already_written and skipped[key] < already_written[key]:
                skipped[key] += 1
                continue
            if entry.happening.accounted:
                message = accounting_text(entry, run, jobs.get(entry.number))
                lines.append(b"%s;%s\n" % (key, message.encode()))
            logged.append((entry.at, job_id, log_text(entry, run)))
        size = append(f"{self._folder}/{day}", b"".join(lines))
        self._unsynced_days.add(day)
        self._server_log.about_jobs(logged)
        more = len(page) == _PAGE_ENTRIES or last != page[-1][0]
        if already_written:
            already_written -= skipped
        if already_written and more:
            # Still among records that are in the files, so the place in them cannot advance.
            day, size = self._written.day, self._written.size
        elif not more:
            self._already_written = None
        self._written = _Cursor(last, day, size)
        return more

    def _read_beyond_cursor(self, day: str) -> None:
        if self._already_written is None or not day or day in self._days_read:
            return
        keys: Counter[bytes] = Counter()
        with suppress(FileNotFoundError), open(f"{self._folder}/{day}", "r+b") as file:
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
                sync(f"{self._folder}/{name}")


def _stored_cursor(stored: bytes | None) -> _Cursor:
    try:
        return msgpack.decode(stored, type=_Cursor) if stored else _Cursor()
    except (DecodeError, TypeError, ValueError):
        log.warning(
            "the accounting cursor is damaged, so the files are checked against the history"
        )
        return _Cursor()


def _readable(
    read: Callable[[Collection[int]], dict[int, Found]], numbers: set[int]
) -> dict[int, Found]:
    """Leaves out the jobs that are damaged, so that they hold up no other job's records."""
    with suppress(StoreDamaged):
        return read(numbers)
    found: dict[int, Found] = {}
    for number in numbers:
        try:
            found |= read([number])
        except StoreDamaged as error:
            log.warning("the accounting records of job %d are incomplete: %s", number, error)
    return found
