"""The folder of the backups that the server takes by itself, and which of them stay."""

import calendar
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from torsion.pbs.units import format_duration
from torsion.state_directory import StateDirectory

DRAFT = ".draft.db"
# The latest copy of a store that has unreadable records. It never takes a good backup's place.
WITH_DAMAGE = "with-damaged-records.db"
_NAME = re.compile(r"([0-9]{6,})-([0-9]{8}T[0-9]{6}Z)\.db")
_TIME_FORMAT = "%Y%m%dT%H%M%SZ"
_NEWEST_KEPT = 3
_DAY_S = 24 * 3600


class BackupFile(NamedTuple):
    serial: int  # This orders them, because the clock may have been wrong.
    taken_at: float
    path: str
    size: int


def backups_in(home: StateDirectory) -> list[BackupFile]:
    """Newest first."""
    found = []
    with suppress(OSError):
        for name in os.listdir(home.backups):
            if match := _NAME.fullmatch(name):
                with suppress(OSError, ValueError):
                    taken_at = calendar.timegm(time.strptime(match[2], _TIME_FORMAT))
                    path = f"{home.backups}/{name}"
                    found.append(BackupFile(int(match[1]), taken_at, path, os.path.getsize(path)))
    return sorted(found, reverse=True)


def next_path(home: StateDirectory, taken_at: float) -> str:
    serial = max((backup.serial for backup in backups_in(home)), default=0) + 1
    return f"{home.backups}/{serial:06}-{time.strftime(_TIME_FORMAT, time.gmtime(taken_at))}.db"


def describe_newest(home: StateDirectory) -> str:
    """Its path and age, or nothing if there is none."""
    if not (backups := backups_in(home)):
        return ""
    return f"{backups[0].path}, {describe_age(backups[0])}"


def describe_age(backup: BackupFile) -> str:
    age_s = time.time() - backup.taken_at
    return f"{format_duration(age_s)} old" if age_s >= 0 else "dated in the future"


def surplus(
    backups: list[BackupFile],
    keep_from: float,
    keep_days: int,
    most_bytes: int,
    damage_times: Iterable[float],
) -> list[BackupFile]:
    """Those that are not to be kept. The newest always stays.

    Within the limits, so do the next two, each day's first, and the last before damage was found.
    """
    first_of_days = {backup.taken_at // _DAY_S: backup for backup in backups}
    wanted = {*backups[:_NEWEST_KEPT], *list(first_of_days.values())[: keep_days + 1]}
    for found_at in damage_times:
        wanted.update([backup for backup in backups if backup.taken_at < found_at][:1])
    unwanted, total_bytes = [], sum(backup.size for backup in backups[:1])
    for backup in backups[1:]:
        fits = total_bytes + backup.size <= most_bytes
        if backup in wanted and backup.taken_at >= keep_from and fits:
            total_bytes += backup.size
        else:
            unwanted.append(backup)
    return unwanted
