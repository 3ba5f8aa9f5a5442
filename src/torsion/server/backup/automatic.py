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
# A server that is starting has better things to do.
_FIRST_AFTER_S = 5.0
_LOOK_EVERY_S = 10.0
# Backups take a twentieth of the time at most.
_LEAST_REST_S, _REST_PER_BACKUP = 2.0, 19
_DEFAULT_SHARE_OF_DISK = 4
_LEAST_HISTORY_S = 60


class _RecordDamaged(StoreDamaged):
    """The rest of the store is whole."""


class BackupSchedule(NamedTuple):
    interval_s: int  # 0 if backups are turned off.
    keep_s: int
    most_bytes: int | None
    last_erasure: bytes | None
    # The server has replaced damaged records then, so later backups look whole.
    damage_times: frozenset[float] = frozenset()

    @classmethod
    def of(cls, cluster: Cluster, last_erasure: bytes | None) -> "BackupSchedule":
        """A pruned job stays in backups for no longer than it stayed in the history."""
        server, history_s = cluster.server, max(cluster.remembered_for_s(), _LEAST_HISTORY_S)
        return cls(
            min(server.backup_interval, history_s),
            min(server.backup_keep_days * _DAY_S, history_s),
            parse_size(server.backup_max_size) if server.backup_max_size else None,
            last_erasure,
            frozenset(damage.found_at for damage in cluster.damage.values()),
        )


def copier_of(
    store: Store, home: StateDirectory, location: PostgresLocation | None
) -> Callable[[str, int], None]:
    """The call that copies the store into an empty file, of at most so many bytes."""
    if isinstance(store, SqliteStore):
        return store.copy_to
    assert location is not None
    return partial(copy_postgres, home, location)


def copy_postgres(
    home: StateDirectory, location: PostgresLocation, path: str, most_bytes: int | None = None
) -> None:
    """Over a connection of its own."""
    with opened(home, location, to_change=False) as store, store.one_moment():
        if store.is_empty():  # Or it could take the place of a good backup.
            raise StoreError(f"{store.title} holds no cluster")
        copy = SqliteStore(path)
        try:
            if most_bytes is not None:
                copy.limit_size(most_bytes)
            copy.fill(store)
            copy.mark_as(store.format())
        finally:
            copy.close()


class AutomaticBackups:
    def __init__(self, home: StateDirectory, copy: Callable[[str, int], None]) -> None:
        self._home, self._copy = home, copy
        self._draft = f"{home.backups}/{backup_directory.DRAFT}"
        self._with_damage = f"{home.backups}/{backup_directory.WITH_DAMAGE}"
        self._thread: Thread | None = None
        self._plan: BackupSchedule | None = None
        self._look_at, self._rest_until = 0.0, time.monotonic() + _FIRST_AFTER_S
        # By path: the erasure up to which that backup is known to hold nothing that was erased.
        self._clean_through: dict[str, bytes | None] = {}
        self._failure: OSError | StoreError | None = None
        self._is_closed = False

    def tick(self, plan: BackupSchedule, now: Now) -> None:
        moment = time.monotonic()
        if moment < self._rest_until or (self._thread and self._thread.is_alive()):
            return
        if plan != self._plan or moment >= self._look_at:
            self._plan = plan
            self._look_at = moment + min(_LOOK_EVERY_S, plan.interval_s or _LOOK_EVERY_S)
            self._thread = Thread(target=self.look, args=(plan, now), name="backup", daemon=True)
            self._thread.start()

    def look(self, plan: BackupSchedule, now: Now) -> None:
        """Takes a backup if one is due, and removes those that are not to be kept."""
        began_at = time.monotonic()
        try:
            partial_files.remove(self._draft)
            self._remove_unwanted(plan, now)
            if plan.interval_s and self._is_due(plan, now):
                try:
                    self._take(plan, now)
                finally:
                    partial_files.remove(self._draft)
                    rest_s = (time.monotonic() - began_at) * _REST_PER_BACKUP
                    self._rest_until = time.monotonic() + max(_LEAST_REST_S, rest_s)
                self._remove_unwanted(plan, now)
        except (OSError, StoreError) as error:
            if isinstance(error, StoreDamaged):
                # Trying again would not help, unless the settings change or a job is purged.
                self._look_at = time.monotonic() + plan.interval_s
            is_news, self._failure = type(error) is not type(self._failure), error
            if is_news and not self._is_closed:
                log.warning("%s", next(self.findings()).cause)
        else:
            self._failure = None

    def findings(self) -> Iterator[Finding]:
        if not (failure := self._failure):
            return
        why = describe_error(failure) if isinstance(failure, OSError) else failure
        newest = backup_directory.describe_newest(self._home)
        state = f"the last good one is {newest}" if newest else "it has none"
        remedy = f"mend that, or make {self._home.backups} a link to a folder on another disk"
        if isinstance(failure, _RecordDamaged):
            remedy = (
                "that copy is renewed, and can be restored; good backups return once the record is"
                " gone, as after `qdel -p` of its job, or at the end of job_history_duration"
            )
        elif isinstance(failure, StoreDamaged):
            remedy = f"after `torsion down`, {store_fault.way_to_mend(self._home)}"
        yield Finding(True, "server", f"it cannot take a backup: {why}; {state}", remedy)

    def close(self) -> None:
        """Closing the store interrupts a copy, which is no failure."""
        self._is_closed = True

    def _is_due(self, plan: BackupSchedule, now: Now) -> bool:
        backups = backup_directory.backups_in(self._home)
        if not backups or not 0 <= now.wall - backups[0].taken_at < plan.interval_s:
            return True
        try:
            return backup_checks.last_erasure(backups[0].path) != plan.last_erasure
        except StoreError:
            return True

    def _take(self, plan: BackupSchedule, now: Now) -> None:
        with suppress(FileExistsError):
            os.mkdir(self._home.backups, 0o700)
            sync(self._home.server_priv)
        room_bytes, most_bytes = self._room(plan)
        if room_bytes <= 0:
            raise StoreError(f"the free space in {self._home.backups} is kept for jobs")
        os.close(os.open(self._draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        try:
            with partial_files.written_out_steadily(self._draft):
                self._copy(self._draft, min(room_bytes, most_bytes))
        except StoreError as error:
            if not str(error).endswith("is full"):
                raise
            limit = "backup_max_size" if most_bytes < room_bytes else "the free space"
            size = f"{min(room_bytes, most_bytes) >> 10}kb"
            raise StoreError(f"it would take more than the {size} that {limit} allows") from None
        if damaged := backup_checks.first_damaged_record(self._draft, "the store"):
            os.replace(self._draft, self._with_damage)
            raise _RecordDamaged(
                f"the record of {damaged} is damaged, so the copy is kept as {self._with_damage}"
            )
        os.replace(self._draft, backup_directory.next_path(self._home, now.wall))
        sync(self._home.backups)
        partial_files.remove(self._with_damage)

    def _room(self, plan: BackupSchedule) -> tuple[int, int]:
        """The bytes that a new backup may take from the disk, and that all may take together."""
        disk = os.statvfs(self._home.backups)
        # Twice the reserve, so that a backup is never the reason why jobs are refused.
        room_bytes = disk.f_bavail * disk.f_frsize - 2 * reserve_bytes(disk)
        if plan.most_bytes is not None:
            return room_bytes, plan.most_bytes
        return room_bytes, disk.f_blocks * disk.f_frsize // _DEFAULT_SHARE_OF_DISK

    def _remove_unwanted(self, plan: BackupSchedule, now: Now) -> None:
        if not plan.interval_s:
            partial_files.remove(self._with_damage)
        if not (backups := backup_directory.backups_in(self._home)):
            return
        keep_from, (room_bytes, most_bytes) = now.ago(plan.keep_s), self._room(plan)
        # The older ones give way to jobs, and to the next backup.
        most_bytes = min(most_bytes, sum(backup.size for backup in backups[1:]) + room_bytes)
        unwanted = backup_directory.surplus(
            backups, keep_from, plan.keep_s // _DAY_S, most_bytes, plan.damage_times
        )
        kept = [backup for backup in backups if backup not in unwanted]
        with suppress(StoreError):
            if not plan.interval_s and (
                kept[0].taken_at < keep_from
                or backup_checks.last_erasure(kept[0].path) != plan.last_erasure
            ):
                # No new backup is going to take their place.
                unwanted += kept
            else:
                unwanted += self._holding_erased(kept[1:], kept[0])
        for backup in unwanted:
            partial_files.remove(backup.path)
            self._clean_through.pop(backup.path, None)

    def _holding_erased(self, older: list[BackupFile], newest: BackupFile) -> Iterator[BackupFile]:
        if not older or (erasure := backup_checks.last_erasure(newest.path)) is None:
            return
        for backup in older:
            if self._clean_through.get(backup.path) == erasure:
                continue
            with suppress(StoreError):
                is_older = backup_checks.last_erasure(backup.path) != erasure
                if is_older and backup_checks.holds_erased(backup.path, newest.path):
                    yield backup
                else:
                    self._clean_through[backup.path] = erasure
