"""TORQUE's accounting files, written by following the history through a stored cursor.

The cursor is stored only after the files are synced, so it never runs ahead of them. After a
crash it may lag, and the records found in the files beyond it are not written again.
"""

import asyncio
import logging
import os
from collections import Counter

from msgspec import Struct, msgpack

from torsion.daemon.homes import sync
from torsion.daemon.logs import DailyLog, append, day_and_stamp
from torsion.model.records import Happening
from torsion.pbs.ids import format_id
from torsion.server.history_text import accounting_text, log_text
from torsion.server.pipeline import Pipeline
from torsion.store.interface import StoreError

log = logging.getLogger(__name__)
_PAGE_ENTRIES = 200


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
        stored = pipeline.store.cursor(self._cursor_name)
        self._saved = self._written = msgpack.decode(stored, type=_Cursor) if stored else _Cursor()
        self._already_written: Counter[bytes] | None = None
        self._failing = False

    @property
    def secured_through(self) -> int:
        """The history up to this sequence number will never be read again."""
        return self._saved.sequence

    def catch_up(self) -> bool:
        """Writes one page of history, and says whether there is more."""
        try:
            more = self._write_page()
        except (OSError, StoreError) as error:
            if not self._failing:
                log.warning("accounting records are kept until they can be written: %s", error)
            self._failing = True
            return False
        self._failing = False
        return more

    async def save_cursor(self) -> None:
        cursor = self._written
        if cursor == self._saved:
            return
        try:
            await asyncio.to_thread(self._sync, self._saved.day)
        except OSError:
            return
        encoded = msgpack.encode(cursor)
        if self._pipeline.feed(lambda engine, _: engine.save_cursor(self._cursor_name, encoded)):
            self._saved = cursor

    def _write_page(self) -> bool:
        if self._already_written is None:
            self._already_written = self._read_beyond_cursor()
        engine = self._pipeline.engine
        page = engine.store.history(self._written.sequence, _PAGE_ENTRIES)
        if not page:
            return False
        # One page goes to one file, and never to an earlier day's, even if the clock steps back.
        day = max(self._written.day, day_and_stamp(int(page[0][1].at))[0])
        arrays = engine.store.are_arrays({entry.number for _, entry, _ in page})
        jobs = engine.store.jobs({entry.number for _, entry, run in page if run})
        server = engine.cluster.server.name
        lines, logged, skipped = [], [], Counter[bytes]()
        last = self._written.sequence
        for sequence, entry, run in page:
            entry_day, stamp = day_and_stamp(int(entry.at))
            if entry_day > day:
                break
            last = sequence
            if entry.number not in arrays or entry.happening is Happening.MAIL_DUE:
                continue
            job_id = format_id(entry.number, server, entry.element, arrays[entry.number])
            key = f"{stamp};{entry.happening};{job_id}".encode()
            if self._already_written and skipped[key] < self._already_written[key]:
                skipped[key] += 1
                continue
            if entry.happening.accounted:
                message = accounting_text(entry, run, jobs.get(entry.number))
                lines.append(b"%s;%s\n" % (key, message.encode()))
            logged.append((entry.at, job_id, log_text(entry, run)))
        size = append(f"{self._folder}/{day}", b"".join(lines))
        self._server_log.about_jobs(logged)
        self._already_written -= skipped
        more = len(page) == _PAGE_ENTRIES or last != page[-1][0]
        if self._already_written and more:
            # Still among records that are in the files, so the place in them cannot advance.
            day, size = self._written.day, self._written.size
        else:
            self._already_written.clear()
        self._written = _Cursor(last, day, size)
        return more

    def _read_beyond_cursor(self) -> Counter[bytes]:
        keys: Counter[bytes] = Counter()
        for day in self._days_from(self._written.day):
            with open(f"{self._folder}/{day}", "r+b") as file:
                file.seek(self._written.size if day == self._written.day else 0)
                for line in file:
                    if line.endswith(b"\n"):
                        keys[b";".join(line.split(b";", 3)[:3])] += 1
                    else:
                        file.truncate(file.tell() - len(line))
        return keys

    def _days_from(self, first: str) -> list[str]:
        os.makedirs(self._folder, exist_ok=True)
        return [day for day in os.listdir(self._folder) if day.isdigit() and day >= first]

    def _sync(self, first_day: str) -> None:
        for name in (*self._days_from(first_day), "."):
            sync(f"{self._folder}/{name}")
