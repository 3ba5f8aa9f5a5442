"""How Maui writes times, sizes, lists and the facts of a job."""

import time

from torsion.protocol.maui_types import JobDiagnosis, JobStatus, NodeHold

NONE = "[NONE]"
_DAY_S = 24 * 3600
_INFINITE_S = 100 * _DAY_S


def duration(seconds: float | None) -> str:
    """Formats a length of time as [DAYS:]HH:MM:SS. None, or 100 days or more, is INFINITY."""
    if seconds is None or seconds >= _INFINITE_S:
        return "INFINITY"
    if seconds <= -_INFINITE_S:
        return "-INFINITY"
    sign = "-" if round(seconds) < 0 else ""
    whole_s = abs(round(seconds))
    days = whole_s // _DAY_S
    hours = whole_s // 3600 % 24
    minutes_and_seconds = f"{whole_s // 60 % 60:02}:{whole_s % 60:02}"
    if days:
        return f"{sign}{days}:{hours:02}:{minutes_and_seconds}"
    return f"{sign}{hours or '00'}:{minutes_and_seconds}"


def time_until(moment: float | None, now: float) -> str:
    """Formats the time from now to a moment. None means never."""
    return duration(moment - now if moment else moment)


def hold_length(hold: NodeHold) -> str:
    """Formats how long a job or a reservation holds a node."""
    return time_until(hold.end, hold.start)


def date(moment: float) -> str:
    """Formats a moment such as `Mon Jun 21 14:30:00`."""
    return time.ctime(moment)[:19]


def size(size_bytes: int) -> str:
    megabytes = size_bytes >> 20
    return f"{megabytes >> 10}G" if megabytes > 10_000 else f"{megabytes}M"


def bracketed(names: list[str]) -> str:
    return "".join(f"[{name}]" for name in names) or NONE


def padded_plural(count: int, noun: str) -> str:
    """Returns the noun for this count. The singular has a space in place of the `s`."""
    return noun + (" " if count == 1 else "s")


def job_label(job: JobStatus) -> str:
    """The job's name and, for a row that stands for many elements, their number."""
    return job.name if job.count == 1 else f"{job.name}({job.count})"


def walltime(job: JobStatus) -> str:
    return duration(job.walltime_s or None)


def remaining_s(job: JobStatus) -> float | None:
    """How much of its walltime the job has left, or None if it has no walltime."""
    return job.walltime_s - job.used_s if job.walltime_s else None


def bare_reason(diagnosis: JobDiagnosis) -> str:
    """Why the job waits or has ended, without the prefix that qstat shows."""
    return diagnosis.reason.removeprefix("Not Running: ")
