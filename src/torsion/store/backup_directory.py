"""The directory of the server's automatic backups: their names, and which of them to keep."""

import calendar
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from torsion.pbs.units import format_duration
from torsion.state_directory import StateDirectory

# The backup that is being written.
DRAFT = ".draft.db"
# The latest copy of a store that has unreadable records. It never takes a good backup's place.
WITH_DAMAGE = "with-damaged-records.db"
_NAME = re.compile(r"([0-9]{6,})-([0-9]{8}T[0-9]{6}Z)\.db")
_TIME_FORMAT = "%Y%m%dT%H%M%SZ"
_NEWEST_KEPT = 3
_DAY_S = 24 * 3600


class BackupFile(NamedTuple):
    """One complete backup."""

    serial: int  # Backups are ordered by this number, because the clock may have been wrong.
    taken_at: float
    path: str
    size: int


def backups_in(state_directory: StateDirectory) -> list[BackupFile]:
    """Returns the state directory's backups, newest first."""
    try:
        names = os.listdir(state_directory.backups)
    except OSError:
        return []
    backups = []
    for name in names:
        if match := _NAME.fullmatch(name):
            serial, stamp = match.groups()
            path = f"{state_directory.backups}/{name}"
            with suppress(OSError, ValueError):
                taken_at = calendar.timegm(time.strptime(stamp, _TIME_FORMAT))
                backups.append(BackupFile(int(serial), taken_at, path, os.path.getsize(path)))
    return sorted(backups, reverse=True)


def next_path(state_directory: StateDirectory, taken_at: float) -> str:
    """Returns the path for a new backup."""
    serial = max((backup.serial for backup in backups_in(state_directory)), default=0) + 1
    stamp = time.strftime(_TIME_FORMAT, time.gmtime(taken_at))
    return f"{state_directory.backups}/{serial:06}-{stamp}.db"


def describe_newest(state_directory: StateDirectory) -> str:
    """Returns the newest backup's path and age, or an empty string if there is no backup."""
    backups = backups_in(state_directory)
    if not backups:
        return ""
    return f"{backups[0].path}, {describe_age(backups[0])}"


def describe_age(backup: BackupFile) -> str:
    age_s = time.time() - backup.taken_at
    return f"{format_duration(age_s)} old" if age_s >= 0 else "dated in the future"


def surplus(
    backups: list[BackupFile],
    keep_from: float,
    keep_days: int,
    max_bytes: int,
    damage_times: Iterable[float],
) -> list[BackupFile]:
    """Returns the backups to delete, given all the backups with the newest first.

    The newest backup always stays. Another backup stays only if `_worth_keeping` chooses it, it was
    taken at `keep_from` or later, and the backups that stay still fit in `max_bytes`.
    """
    if not backups:
        return []
    newest, *older = backups
    wanted = _worth_keeping(backups, keep_days, damage_times)
    kept_bytes = newest.size
    unwanted = []
    for backup in older:
        fits = kept_bytes + backup.size <= max_bytes
        if backup in wanted and backup.taken_at >= keep_from and fits:
            kept_bytes += backup.size
        else:
            unwanted.append(backup)
    return unwanted


def _worth_keeping(
    backups: list[BackupFile], keep_days: int, damage_times: Iterable[float]
) -> set[BackupFile]:
    """Returns the newest backups, each recent day's first, and the last before each damage."""
    wanted = set(backups[:_NEWEST_KEPT])
    # The backups run from newest to oldest, so each day's first backup overwrites the others.
    first_by_day = {backup.taken_at // _DAY_S: backup for backup in backups}
    wanted.update(list(first_by_day.values())[: keep_days + 1])
    for found_at in damage_times:
        for backup in backups:
            if backup.taken_at < found_at:
                wanted.add(backup)
                break
    return wanted
