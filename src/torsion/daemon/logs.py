"""A daemon's log files: one for each day, named and laid out as in TORQUE."""

import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from msgspec import Struct

from torsion.daemon.clock import ClockWatch
from torsion.daemon.syslog import Syslog
from torsion.model.clock import doubted_s
from torsion.pbs.escaping import counted, one_line

# A warning that recurs within this time is counted instead of being written again.
_COUNT_REPEATS_FOR_S = 60
_MAX_RECENT_WARNINGS = 1000
_DAY_S = 24 * 3600
# TORQUE's codes for the kind of event, which are the second field of each line.
_ERROR_EVENT = "01"
_SYSTEM_EVENT = "02"
_JOB_EVENT = "08"


@lru_cache(maxsize=2)
def day_and_stamp(second: int) -> tuple[str, str]:
    """Returns the name of the file for this time, and the time stamp that starts a line."""
    moment = time.localtime(second)
    return time.strftime("%Y%m%d", moment), time.strftime("%m/%d/%Y %H:%M:%S", moment)


def append(path: str, data: bytes) -> int:
    """Appends all of the data or none of it, and returns the file's new size.

    The file is opened each time, so an admin may move or delete it whenever they like.
    """
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "ab", buffering=0) as file:
        old_size = file.tell()
        try:
            unwritten = memoryview(data)
            while unwritten:
                written_bytes = file.write(unwritten)
                unwritten = unwritten[written_bytes:]
        except OSError:
            file.truncate(old_size)
            raise
    return old_size + len(data)


class _RecentWarning(Struct):
    record: logging.LogRecord
    repeats: int = 0


class DailyLog(logging.Handler):
    """The logging handler that writes the daily files.

    It also passes each line on to syslog, and each warning to `on_warning`.
    """

    def __init__(self, directory: str, daemon: str) -> None:
        super().__init__()
        self.clock = ClockWatch(_clock_file(directory), _end_of_last_logged_day(directory))
        self.on_warning: Callable[[logging.LogRecord, str], None] | None = None
        self._directory = directory
        self._daemon = daemon
        self._source = f"{daemon}.{os.getpid()}"
        self._syslog = Syslog(daemon)
        self._recent_warnings: dict[str, _RecentWarning] = {}  # By text.
        self._pruned_before_day = ""

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        if record.levelno >= logging.WARNING:
            if recent := self._recent_warnings.get(text):
                recent.repeats += 1
                return
            if len(self._recent_warnings) >= _MAX_RECENT_WARNINGS:
                self.report_repeats()
            self._recent_warnings[text] = _RecentWarning(record)
        self._publish(record, text, record.created)

    def about_jobs(self, events: list[tuple[float, str, str]]) -> None:
        """Writes a line for each (time, job id, text), far more cheaply than logging calls do."""
        if events:
            lines = [self._line(at, _JOB_EVENT, "Job", job_id, text) for at, job_id, text in events]
            last_at = events[-1][0]
            self._write(last_at, "".join(lines))

    def tidy(self, keep_days: int) -> None:
        """Reports repeated warnings, and deletes files older than `keep_days` unless that is 0.

        The daemon calls this every second or so.
        """
        now = time.time()
        self.report_repeats(min_age_s=_COUNT_REPEATS_FOR_S)
        keep_s = keep_days * _DAY_S
        keep_from = now - keep_s - doubted_s(self.clock.jumps(now), keep_s)
        oldest_day = time.strftime("%Y%m%d", time.localtime(max(0, keep_from)))
        if keep_days and self._pruned_before_day != oldest_day:
            self._pruned_before_day = oldest_day
            with suppress(OSError):
                for name in os.listdir(self._directory):
                    if _is_day(name) and name < oldest_day:
                        os.unlink(f"{self._directory}/{name}")

    def report_repeats(self, min_age_s: float = 0.0) -> None:
        """Writes how often each warning recurred, if it first came at least `min_age_s` ago."""
        now = time.time()
        for text, recent in list(self._recent_warnings.items()):
            if abs(now - recent.record.created) < min_age_s:
                continue
            del self._recent_warnings[text]
            if recent.repeats:
                summary = f"{text} (and {counted(recent.repeats, 'more time')})"
                self._publish(recent.record, summary, time.time())

    def _publish(self, record: logging.LogRecord, text: str, at: float) -> None:
        is_warning = record.levelno >= logging.WARNING
        event = _ERROR_EVENT if is_warning else _SYSTEM_EVENT
        self._write(at, self._line(at, event, "Svr", self._daemon, text))
        self._syslog.send(record.levelno, one_line(text))
        if is_warning and self.on_warning:
            self.on_warning(record, text)
        if is_warning and sys.stderr.isatty():
            print(f"{self._daemon}: {text}", file=sys.stderr)

    def _line(self, at: float, event: str, kind: str, subject: str, text: str) -> str:
        _, stamp = day_and_stamp(int(at))
        milliseconds = int(at % 1 * 1000)
        return (
            f"{stamp}.{milliseconds:03};{event};{self._source};{kind};{subject};{one_line(text)}\n"
        )

    def _write(self, at: float, lines: str) -> None:
        day, _ = day_and_stamp(int(at))
        # A log that cannot be written must not stop jobs, and there is nowhere else to say so.
        with suppress(OSError):
            append(f"{self._directory}/{day}", lines.encode())


def _clock_file(log_directory: str) -> str:
    """Returns a path in server_priv or mom_priv, because logs may be deleted at any time."""
    return f"{log_directory.removesuffix('_logs')}_priv/clock"


def _end_of_last_logged_day(directory: str) -> float | None:
    with suppress(OSError, ValueError):
        day = max(filter(_is_day, os.listdir(directory)))
        return time.mktime(time.strptime(day, "%Y%m%d")) + _DAY_S
    return None


def _is_day(file_name: str) -> bool:
    return len(file_name) == len("YYYYMMDD") and file_name.isdigit()
