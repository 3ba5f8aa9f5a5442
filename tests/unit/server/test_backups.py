"""Tests of automatic backups and of harm to the store's files, with real files and no daemon."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.unit.store.test_erasing import commit, end, submit
from torsion.model.changes import Changes, HistoryEvent, HistoryKind
from torsion.model.clock import ClockJump
from torsion.rules.events import Now
from torsion.server import store_fault
from torsion.server.backup import automatic, partial_files
from torsion.server.backup.automatic import AutomaticBackups, BackupSchedule
from torsion.server.commit.engine import create_cluster
from torsion.state_directory import StateDirectory
from torsion.store import backup_directory
from torsion.store.erasing import ERASURE_CURSOR
from torsion.store.interface import StoreDamaged, StoreError
from torsion.store.sqlite import SqliteStore

HOUR, DAY = 3600, 24 * 3600
MIDNIGHT = 20_000 * DAY


class Server:
    """A store and its automatic backups, on a clock that the test moves."""

    def __init__(self, directory):
        self.state_dir = StateDirectory(str(directory))
        self.wall = MIDNIGHT
        self._next_number = 0
        os.mkdir(self.state_dir.server_priv)
        self.store = SqliteStore(self.state_dir.store)
        self.store.watch_files()
        create_cluster(self.store, "head", "0")
        self.backups = AutomaticBackups(self.state_dir, self.store.copy_to)

    def submit(self, variables=b"KEY=1\0"):
        commit(self.store, submit(Changes(), self._next_number, variables))
        self._next_number += 1
        return self._next_number - 1

    def check(self, after_s=HOUR, jumps=(), **changes):
        """Moves the clock, runs one check, and returns the backups, newest first."""
        self.wall += after_s
        schedule = BackupSchedule(HOUR, 7 * DAY, None, self.store.cursor(ERASURE_CURSOR))._replace(
            **changes
        )
        self.backups.check(schedule, Now(self.wall, 0, jumps))
        return backup_directory.backups_in(self.state_dir)

    def problem(self):
        return "".join(finding.cause for finding in self.backups.findings())

    def backups_hold(self, text):
        return any(text in path.read_bytes() for path in Path(self.state_dir.backups).iterdir())

    def jobs_after_a_crash(self):
        crashed = shutil.copytree(self.state_dir.server_priv, f"{self.state_dir.path}/crashed")
        with closing(SqliteStore(f"{crashed}/store.db")) as store:
            store.check_whole()
            return [job.number for job in store.load().jobs]


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path)
    with closing(server.store):
        yield server


def test_the_newest_three_and_each_days_first_are_kept_within_the_limits(server):
    for _ in range(4 * 10):
        kept = server.check(6 * HOUR)
    ages = [(server.wall - backup.taken_at) // HOUR for backup in kept]
    assert ages == [0, 6, 12, *range(24, 8 * 24, 24)]
    assert server.check(HOUR - 1) == kept[:-1]
    assert server.check(0, max_bytes=2 * kept[0].size) == kept[:2]


def test_a_wrong_clock_removes_no_backup_and_stops_none(server):
    first, *_ = server.check()
    assert first in server.check(100 * DAY, jumps=(ClockJump(100 * DAY, 0),))
    newest, *older = server.check(-100 * DAY + 60)
    assert newest.taken_at == server.wall and first in older


@pytest.mark.parametrize("erasure", ["purge", "qalter"])
def test_what_is_erased_leaves_the_backups_and_earlier_ones_stay(server, erasure):
    (earlier,) = server.check()
    number = server.submit(b"KEY=secret\0")
    server.check()
    assert server.backups_hold(b"secret")
    if erasure == "purge":
        commit(server.store, end(Changes(), number, purged=True))
    else:
        commit(server.store, submit(Changes(), number, b"KEY=other\0"))
    assert server.check(1)[1:] == [earlier] and not server.backups_hold(b"secret")


def test_an_erasure_removes_old_backups_even_if_backups_are_turned_off(server):
    number = server.submit(b"KEY=secret\0")
    assert server.check() == server.check(interval_s=0) != []
    commit(server.store, end(Changes(), number, purged=True))
    assert server.check(interval_s=0) == []


def test_a_copy_with_a_damaged_record_replaces_no_good_backup(server):
    number = server.submit()
    good = server.check()
    server.store._commit([("UPDATE jobs SET record = substr(record, 1, length(record) - 3)", ())])
    assert server.check(30 * DAY) == good and f"job {number} is damaged" in server.problem()
    assert Path(server.state_dir.backups, backup_directory.WITH_DAMAGE).exists()


def test_the_last_backup_before_a_record_was_set_aside_outlasts_the_rotation(server):
    server.check()
    last_undamaged, _ = server.check()
    for _ in range(5):
        kept = server.check(damage_times={last_undamaged.taken_at + 60})
    assert last_undamaged in kept and len(kept) == 5


def test_a_backup_stays_within_its_size_and_out_of_the_reserve(server, monkeypatch):
    good = server.check()
    server.submit(os.urandom(1 << 20))
    assert server.check(max_bytes=1 << 19) == good and "backup_max_size" in server.problem()
    monkeypatch.setattr(automatic, "reserve_bytes", lambda disk: 1 << 60)
    assert server.check() == good and "kept for jobs" in server.problem()
    assert os.listdir(server.state_dir.backups) == [os.path.basename(good[0].path)]
    monkeypatch.undo()
    assert len(server.check()) == 2 and not server.problem()


@pytest.mark.parametrize("harm", ["remove", "remove the log", "replace", "remove the directory"])
def test_the_store_writes_back_its_files(server, harm):
    path = server.state_dir.store
    numbers = [server.submit()]
    if harm == "replace":
        Path(f"{path}.other").write_bytes(b"another file")
        os.replace(f"{path}.other", path)
    elif harm == "remove the directory":
        shutil.rmtree(server.state_dir.server_priv)
    else:
        os.unlink(path if harm == "remove" else f"{path}-wal")
    numbers.append(server.submit())
    assert server.jobs_after_a_crash() == numbers
    set_aside = [
        path.read_bytes() for path in Path(server.state_dir.server_priv).glob("replaced-*")
    ]
    assert set_aside == ([b"another file"] if harm == "replace" else [])


def grow_beyond_the_cache(server):
    """Submits so much that SQLite copies its write-ahead log into the database."""
    return [server.submit(os.urandom(1 << 20)) for _ in range(6)]


@pytest.mark.parametrize("suffix", ["", "-wal"])
def test_a_file_that_is_emptied_in_place_is_damage_once_memory_lacks_it(server, suffix):
    server.submit(os.urandom(3 << 20))
    if not suffix:
        grow_beyond_the_cache(server)
    server.store.keep_files_in_place()
    os.truncate(server.state_dir.store + suffix, 0)
    with pytest.raises(StoreDamaged, match=r"was (emptied|cut short)"):
        server.submit()


def test_an_old_copy_over_the_file_is_never_mixed_in_but_a_touch_is_harmless(server):
    (old,) = server.check()
    server.store.prepare(Changes(history=[HistoryEvent(0, HistoryKind.NOTED, 0)]))()
    grow_beyond_the_cache(server)
    server.store.keep_files_in_place()
    os.utime(server.state_dir.store, (1, 1))
    server.submit()
    server.store.keep_files_in_place()
    shutil.copyfile(old.path, server.state_dir.store)
    with pytest.raises(StoreDamaged, match="was overwritten"):
        server.submit()
    server.store.close()
    assert not os.path.exists(server.state_dir.store)


def test_a_young_store_that_is_overwritten_is_written_back_from_its_log(server):
    (old,) = server.check()
    numbers = [server.submit()]
    server.store.keep_files_in_place()
    shutil.copyfile(old.path, server.state_dir.store)
    numbers.append(server.submit())
    assert server.jobs_after_a_crash() == numbers


def test_the_partial_file_of_a_killed_command_is_removed_once_no_command_runs(server, tmp_path):
    program = (
        "import sys; from torsion.daemon import pid_lock\n"
        "from torsion.state_directory import StateDirectory\n"
        "from torsion.server.backup import partial_files\n"
        "state_dir = StateDirectory(sys.argv[1])\n"
        "with pid_lock.exclusive_lock(state_dir.lifecycle_lock),"
        " partial_files.temporary_file(state_dir, state_dir.path, '.b.'):\n"
        "    print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], **pipes) as command:
        command.stdout.readline()
        partial_files.remove_abandoned(server.state_dir)
        (partial_file,) = tmp_path.glob(".b.*")
        command.kill()
        command.wait()
    partial_files.remove_abandoned(server.state_dir)
    assert not partial_file.exists()


def test_an_sqlite_that_is_too_old_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 7, 17))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.7.17")
    with pytest.raises(StoreError, match=r"has SQLite 3\.7\.17, and Torsion needs 3\.24\.0"):
        SqliteStore(str(tmp_path / "store.db"))
    assert not list(tmp_path.iterdir())


def test_a_backup_that_is_cut_short_is_not_advised(tmp_path):
    state_dir = StateDirectory(str(tmp_path))
    os.makedirs(state_dir.backups)
    for _ in range(2):
        with closing(SqliteStore(backup_directory.next_path(state_dir, 1e9))) as store:
            create_cluster(store, "head", "0")
    newest, older = backup_directory.backups_in(state_dir)
    assert newest.path in store_fault.how_to_restore(state_dir)
    os.truncate(newest.path, 30_000)
    assert older.path in store_fault.how_to_restore(state_dir)
