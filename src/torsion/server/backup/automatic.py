"""The backups that the server takes by itself. A thread does all the work on files."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from threading import Thread
from typing import NamedTuple

from torsion.daemon.durable_files import sync
from torsion.pbs.escaping import describe_error
from torsion.pbs.units import parse_size
from torsion.protocol.api_types import Finding
from torsion.rules.events import Now
from torsion.rules.state import Cluster
from torsion.server import store_fault
from torsion.server.backup import partial_files
from torsion.state_directory import StateDirectory
from torsion.store import backup_checks, backup_directory
from torsion.store.backup_directory import BackupFile
from torsion.store.interface import Store, StoreDamaged, StoreError
from torsion.store.location import PostgresLocation, opened
from torsion.store.sqlite import SqliteStore, reserve_bytes

log = logging.getLogger(__name__)
_DAY_S = 24 * 3600
# The first check is delayed, so that it does not slow the server's start.
_FIRST_CHECK_AFTER_S = 5.0
_CHECK_INTERVAL_S = 10.0
# After a backup the thread pauses, so that backups take a twentieth of the time at most.
_MIN_PAUSE_S = 2.0
_PAUSE_PER_BACKUP_TIME = 19
# By default the backups may take a quarter of their disk.
_DEFAULT_DISK_DIVISOR = 4
_MIN_HISTORY_S = 60

# Copies the store into an empty file, given the file's path and a limit on its size in bytes.
CopyStore = Callable[[str, int], None]


class _RecordDamaged(StoreDamaged):
    """One record is damaged, but the rest of the store can be read."""


class BackupSchedule(NamedTuple):
    """What the backup thread needs to know of the cluster."""

    interval_s: int  # It is 0 if backups are turned off.
    keep_s: int
    max_bytes: int | None
    last_erasure: bytes | None  # It changes whenever data is erased from the store.
    # The server replaced damaged records at these times, so later backups only look undamaged.
    damage_times: frozenset[float] = frozenset()

    @classmethod
    def from_settings(cls, cluster: Cluster, last_erasure: bytes | None) -> "BackupSchedule":
        server = cluster.server
        # A pruned job stays in the backups for no longer than it stayed in the history.
        history_s = max(cluster.remembered_for_s(), _MIN_HISTORY_S)
        return cls(
            interval_s=min(server.backup_interval, history_s),
            keep_s=min(server.backup_keep_days * _DAY_S, history_s),
            max_bytes=parse_size(server.backup_max_size) if server.backup_max_size else None,
            last_erasure=last_erasure,
            damage_times=frozenset(damage.found_at for damage in cluster.damage.values()),
        )


def copy_function(
    store: Store, state_dir: StateDirectory, location: PostgresLocation | None
) -> CopyStore:
    """Returns the function that copies this store, which may be called from another thread."""
    if isinstance(store, SqliteStore):
        return store.copy_to
    assert location is not None
    return partial(copy_postgres, state_dir, location)


def copy_postgres(
    state_dir: StateDirectory, location: PostgresLocation, path: str, max_bytes: int | None = None
) -> None:
    """Copies a store on PostgreSQL into an SQLite file, over a connection of its own."""
    with opened(state_dir, location, to_change=False) as store, store.one_moment():
        if store.is_empty():
            # An empty copy could take the place of a good backup.
            raise StoreError(f"{store.title} holds no cluster")
        copy = SqliteStore(path)
        try:
            if max_bytes is not None:
                copy.limit_size(max_bytes)
            copy.fill(store)
            copy.mark_as(store.format())
        finally:
            copy.close()


class AutomaticBackups:
    """Takes backups when they are due, and removes those that are not to be kept."""

    def __init__(self, state_dir: StateDirectory, copy_store: CopyStore) -> None:
        self._state_dir = state_dir
        self._copy_store = copy_store
        self._partial_path = f"{state_dir.backups}/{backup_directory.DRAFT}"
        self._damaged_copy_path = f"{state_dir.backups}/{backup_directory.WITH_DAMAGE}"
        self._thread: Thread | None = None
        self._last_schedule: BackupSchedule | None = None
        self._next_check_at = 0.0
        self._paused_until = time.monotonic() + _FIRST_CHECK_AFTER_S
        # For each backup's path, the erasure up to which it is known to hold no erased data.
        self._clean_through: dict[str, bytes | None] = {}
        self._failure: OSError | StoreError | None = None
        self._is_closed = False

    def tick(self, schedule: BackupSchedule, now: Now) -> None:
        """Starts `check` in a thread, if it is time for that or the schedule has changed."""
        monotonic_now = time.monotonic()
        if monotonic_now < self._paused_until or (self._thread and self._thread.is_alive()):
            return
        if schedule == self._last_schedule and monotonic_now < self._next_check_at:
            return
        self._last_schedule = schedule
        interval_s = min(_CHECK_INTERVAL_S, schedule.interval_s or _CHECK_INTERVAL_S)
        self._next_check_at = monotonic_now + interval_s
        self._thread = Thread(target=self.check, args=(schedule, now), name="backup", daemon=True)
        self._thread.start()

    def check(self, schedule: BackupSchedule, now: Now) -> None:
        """Takes a backup if one is due, and removes the unwanted ones."""
        began_at = time.monotonic()
        try:
            partial_files.remove(self._partial_path)
            self._remove_unwanted(schedule, now)
            if schedule.interval_s and self._is_due(schedule, now):
                try:
                    self._take_backup(schedule, now)
                finally:
                    partial_files.remove(self._partial_path)
                    pause_s = (time.monotonic() - began_at) * _PAUSE_PER_BACKUP_TIME
                    self._paused_until = time.monotonic() + max(_MIN_PAUSE_S, pause_s)
                self._remove_unwanted(schedule, now)
        except (OSError, StoreError) as error:
            if isinstance(error, StoreDamaged):
                # Trying again soon would not help, unless the settings change or a job is purged.
                self._next_check_at = time.monotonic() + schedule.interval_s
            is_new_kind = type(error) is not type(self._failure)
            self._failure = error
            if is_new_kind and not self._is_closed:
                log.warning("%s", next(self.findings()).cause)
        else:
            self._failure = None

    def findings(self) -> Iterator[Finding]:
        failure = self._failure
        if not failure:
            return
        state_dir = self._state_dir
        reason = describe_error(failure) if isinstance(failure, OSError) else failure
        newest = backup_directory.describe_newest(state_dir)
        state = f"the last good one is {newest}" if newest else "it has none"
        if isinstance(failure, _RecordDamaged):
            remedy = (
                "that copy is kept up to date, and can be restored; good backups return once the"
                " record is gone, as after `qdel -p` of its job, or at the end of"
                " job_history_duration"
            )
        elif isinstance(failure, StoreDamaged):
            remedy = f"after `torsion down`, {store_fault.how_to_repair(state_dir)}"
        else:
            remedy = f"fix that, or make {state_dir.backups} a link to a directory on another disk"
        yield Finding(True, "server", f"it cannot take a backup: {reason}; {state}", remedy)

    def close(self) -> None:
        """Stops logging failures, because closing the store interrupts any copy."""
        self._is_closed = True

    def _is_due(self, schedule: BackupSchedule, now: Now) -> bool:
        """Whether the newest backup is too old, unreadable, or from before the last erasure."""
        backups = backup_directory.backups_in(self._state_dir)
        if not backups or not 0 <= now.wall - backups[0].taken_at < schedule.interval_s:
            return True
        try:
            return backup_checks.last_erasure(backups[0].path) != schedule.last_erasure
        except StoreError:
            return True

    def _take_backup(self, schedule: BackupSchedule, now: Now) -> None:
        state_dir = self._state_dir
        with suppress(FileExistsError):
            os.mkdir(state_dir.backups, 0o700)
            sync(state_dir.server_priv)
        self._copy_to_partial_file(schedule)
        if damaged := backup_checks.first_damaged_record(self._partial_path, "the store"):
            os.replace(self._partial_path, self._damaged_copy_path)
            raise _RecordDamaged(
                f"the record of {damaged} is damaged,"
                f" so the copy is kept as {self._damaged_copy_path}"
            )
        os.replace(self._partial_path, backup_directory.next_path(state_dir, now.wall))
        sync(state_dir.backups)
        partial_files.remove(self._damaged_copy_path)

    def _copy_to_partial_file(self, schedule: BackupSchedule) -> None:
        free_bytes, max_bytes = self._space_limits(schedule)
        if free_bytes <= 0:
            raise StoreError(f"the free space in {self._state_dir.backups} is kept for jobs")
        limit_bytes = min(free_bytes, max_bytes)
        os.close(os.open(self._partial_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        try:
            with partial_files.synced_while_growing(self._partial_path):
                self._copy_store(self._partial_path, limit_bytes)
        except StoreError as error:
            if not str(error).endswith("is full"):
                raise
            limit = "backup_max_size" if max_bytes < free_bytes else "the free space"
            size = f"{limit_bytes >> 10}kb"
            raise StoreError(f"it would take more than the {size} that {limit} allows") from None

    def _space_limits(self, schedule: BackupSchedule) -> tuple[int, int]:
        """Returns the bytes that are free for a new backup, and the limit on all the backups."""
        disk = os.statvfs(self._state_dir.backups)
        # Twice the store's reserve stays free, so that a backup never causes jobs to be refused.
        free_bytes = disk.f_bavail * disk.f_frsize - 2 * reserve_bytes(disk)
        if schedule.max_bytes is not None:
            return free_bytes, schedule.max_bytes
        return free_bytes, disk.f_blocks * disk.f_frsize // _DEFAULT_DISK_DIVISOR

    def _remove_unwanted(self, schedule: BackupSchedule, now: Now) -> None:
        is_turned_off = not schedule.interval_s
        if is_turned_off:
            partial_files.remove(self._damaged_copy_path)
        backups = backup_directory.backups_in(self._state_dir)
        if not backups:
            return
        keep_from = now.ago(schedule.keep_s)
        free_bytes, max_bytes = self._space_limits(schedule)
        # The older backups must leave space for jobs and for the next backup.
        max_bytes = min(max_bytes, sum(backup.size for backup in backups[1:]) + free_bytes)
        unwanted = backup_directory.surplus(
            backups, keep_from, schedule.keep_s // _DAY_S, max_bytes, schedule.damage_times
        )
        newest, *older = [backup for backup in backups if backup not in unwanted]
        with suppress(StoreError):
            if is_turned_off and _is_stale(newest, keep_from, schedule.last_erasure):
                # No new backup is going to replace the newest one, so it must go as well.
                unwanted += [newest, *older]
            else:
                unwanted += self._with_erased_data(older, newest)
        for backup in unwanted:
            partial_files.remove(backup.path)
            self._clean_through.pop(backup.path, None)

    def _with_erased_data(
        self, older: list[BackupFile], newest: BackupFile
    ) -> Iterator[BackupFile]:
        """Yields the older backups that hold data which was erased before the newest was taken."""
        if not older:
            return
        erasure = backup_checks.last_erasure(newest.path)
        if erasure is None:
            return
        for backup in older:
            if self._clean_through.get(backup.path) == erasure:
                continue
            with suppress(StoreError):
                predates_erasure = backup_checks.last_erasure(backup.path) != erasure
                if predates_erasure and backup_checks.holds_erased(backup.path, newest.path):
                    yield backup
                else:
                    self._clean_through[backup.path] = erasure


def _is_stale(backup: BackupFile, keep_from: float, last_erasure: bytes | None) -> bool:
    return backup.taken_at < keep_from or backup_checks.last_erasure(backup.path) != last_erasure
