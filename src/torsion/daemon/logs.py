"""Daily files, named and laid out as TORQUE's are."""

import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from torsion.daemon.clock import ClockWatch
from torsion.daemon.syslog import Syslog
from torsion.model.clock import doubted_s
from torsion.pbs.escaping import counted, one_line

_FOLD_FOR_S, _MOST_FOLDED = 60, 1000
_DAY_S = 24 * 3600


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


def _clock_file(log_folder: str) -> str:
    """In server_priv or mom_priv, because logs may be deleted at any time."""
    return f"{log_folder.removesuffix('_logs')}_priv/clock"


def _last_logged(folder: str) -> float | None:
    """The end of the latest day that has a log."""
    with suppress(OSError, ValueError):
        day = max(name for name in os.listdir(folder) if len(name) == 8 and name.isdigit())
        return time.mktime(time.strptime(day, "%Y%m%d")) + _DAY_S
    return None


class DailyLog(logging.Handler):
    """It also passes its lines on to syslog, and its warnings to `on_warning`."""

    def __init__(self, folder: str, daemon: str) -> None:
        super().__init__()
        self.clock = ClockWatch(_clock_file(folder), _last_logged(folder))
        self.on_warning: Callable[[logging.LogRecord, str], None] | None = None
        self._syslog = Syslog(daemon)
        # By text: its first record lately, and how often it has come since.
        self._repeats: dict[str, tuple[logging.LogRecord, int]] = {}
        self._pruned_before = ""
        self._folder = folder
        self._daemon = daemon
        self._source = f"{daemon}.{os.getpid()}"

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        if record.levelno >= logging.WARNING:
            if earlier := self._repeats.get(text):
                self._repeats[text] = (earlier[0], earlier[1] + 1)
                return
            if len(self._repeats) >= _MOST_FOLDED:
                self.unfold()
            self._repeats[text] = (record, 0)
        self._tell(record, text, record.created)

    def tidy(self, keep_days: int) -> None:
        """Call it every second or so. 0 keeps all the files."""
        now, keep_s = time.time(), keep_days * _DAY_S
        self.unfold(within_s=_FOLD_FOR_S)
        keep_from = now - keep_s - doubted_s(self.clock.jumps(now), keep_s)
        oldest = time.strftime("%Y%m%d", time.localtime(max(0, keep_from)))
        if keep_days and self._pruned_before != oldest:
            self._pruned_before = oldest
            with suppress(OSError):
                for name in os.listdir(self._folder):
                    if len(name) == len(oldest) and name.isdigit() and name < oldest:
                        os.unlink(f"{self._folder}/{name}")

    def unfold(self, within_s: float = 0.0) -> None:
        """Tells how often warnings were repeated, but for those that first came this near now."""
        now = time.time()
        for text, (first, _) in list(self._repeats.items()):
            if abs(now - first.created) < within_s:
                continue
            first, count = self._repeats.pop(text)
            if count:
                self._tell(first, f"{text} (and {counted(count, 'more time')})", time.time())

    def _tell(self, record: logging.LogRecord, text: str, at: float) -> None:
        warning = record.levelno >= logging.WARNING
        self._write(at, self._line(at, "01" if warning else "02", "Svr", self._daemon, text))
        self._syslog.send(record.levelno, one_line(text))
        if warning and self.on_warning:
            self.on_warning(record, text)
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
