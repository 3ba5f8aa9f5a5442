"""Daily files, named and laid out as TORQUE's are."""

import logging
import os
import sys
import time
from contextlib import suppress
from functools import lru_cache

from torsion.pbs.text import one_line


@lru_cache(maxsize=2)
def day_and_stamp(second: int) -> tuple[str, str]:
    moment = time.localtime(second)
    return time.strftime("%Y%m%d", moment), time.strftime("%m/%d/%Y %H:%M:%S", moment)


def append(path: str, data: bytes) -> int:
    """Adds all of the data or none of it, and returns the file's size.

    The file is opened each time, so an admin may move or delete it whenever they like.
    """
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "ab", buffering=0) as file:
        size = file.tell()
        try:
            unwritten = memoryview(data)
            while unwritten:
                unwritten = unwritten[file.write(unwritten) :]
        except OSError:
            file.truncate(size)
            raise
    return size + len(data)


class DailyLog(logging.Handler):
    def __init__(self, folder: str, daemon: str) -> None:
        super().__init__()
        self._folder = folder
        self._daemon = daemon
        self._source = f"{daemon}.{os.getpid()}"

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        warning = record.levelno >= logging.WARNING
        self._write(
            record.created,
            self._line(record.created, "01" if warning else "02", "Svr", self._daemon, text),
        )
        if warning and sys.stderr.isatty():
            print(f"{self._daemon}: {text}", file=sys.stderr)

    def about_jobs(self, events: list[tuple[float, str, str]]) -> None:
        """Each is (time, job id, text). Far cheaper than a logging call for each."""
        if events:
            lines = [self._line(at, "08", "Job", job_id, text) for at, job_id, text in events]
            self._write(events[-1][0], "".join(lines))

    def _line(self, at: float, event: str, kind: str, subject: str, text: str) -> str:
        stamp = f"{day_and_stamp(int(at))[1]}.{int(at % 1 * 1000):03}"
        return f"{stamp};{event};{self._source};{kind};{subject};{one_line(text)}\n"

    def _write(self, at: float, lines: str) -> None:
        # A log that cannot be written must not stop jobs, and there is nowhere else to say so.
        with suppress(OSError):
            append(f"{self._folder}/{day_and_stamp(int(at))[0]}", lines.encode())
