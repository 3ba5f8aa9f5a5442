"""`torsion restore`: replace the store with a backup, or with a new and empty store."""

import os
import shutil
import stat
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from torsion.commands.torsion import up
from torsion.commands.torsion.backup import copy_store
from torsion.commands.torsion.support.messages import warn
from torsion.commands.torsion.support.store_admin import (
    RETENTION_TEXT,
    require_stopped_server,
    store_errors,
)
from torsion.daemon import durable_files, pid_lock, state_directory_setup
from torsion.model.changes import Changes
from torsion.pbs.errors import PbsError, UsageError
from torsion.pbs.escaping import counted
from torsion.rules.admin import restore_backup
from torsion.server import open_store, store_fault
from torsion.server.backup import partial_files, revoked_since
from torsion.server.commit import high_water
from torsion.state_directory import StateDirectory
from torsion.store import backup_directory, replaced_stores
from torsion.store.interface import StoreDamaged, StoreError
from torsion.store.location import PostgresLocation, StoreSummary, opened
from torsion.store.sqlite import SqliteStore
from torsion.store.stored_objects import StoreContents

_SCHEDULING_IS_OFF = (
    "Scheduling is off. Delete the waiting jobs that have run since the backup was taken;"
    " `qstat -i` lists all that wait.\n"
    "Then run `qmgr -c 'set server scheduling = true'`, and `torsion doctor`."
)


def main(arguments: Namespace) -> int:
    if arguments.empty == bool(arguments.file):
        raise UsageError("give either a backup's FILE or --empty")
    if arguments.empty and arguments.revocations:
        raise UsageError("--revocations goes with a backup, and not with --empty")
    restore(
        StateDirectory.find(),
        arguments.file,
        start=not arguments.no_start,
        revocation_files=arguments.revocations,
    )
    return 0


@store_errors()
def restore(
    state_dir: StateDirectory,
    path: str | None,
    *,
    start: bool,
    revocation_files: Sequence[str] = (),
) -> None:
    """Replaces the store with the backup at `path` or, if that is None, with a new cluster.

    Whatever was revoked after the backup was taken is revoked again. `revocation_files` are other
    servers' records of such revocations.
    """
    state_directory_setup.claim(state_dir)
    if path is None and state_dir.front_daemon() != "pbs_server":
        raise PbsError(1, f"{state_dir.path} holds no server", "run this on the server")
    with (
        pid_lock.exclusive_lock(state_dir.lifecycle_lock),
        _working_copy(state_dir, path) as new_store,
    ):
        snapshot = new_store.load()
        if snapshot is None:
            raise PbsError(1, f"{path} is not a backup from `torsion backup`")
        _require_matching_server(state_dir, path, is_shared=snapshot.server.shared)
        require_stopped_server(state_dir)
        location = PostgresLocation.of(state_dir)
        old_store_path = replaced_stores.new_name(state_dir.server_priv)

        incarnation = os.urandom(6).hex()
        unused_number = _unused_job_number(state_dir, location)
        changes = restore_backup.renew(snapshot, incarnation, unused_number, time.time())
        server = changes.server
        assert server is not None
        server.scheduling = path is None
        revocation_notes = []
        if path:
            old_contents = StoreContents.of(state_dir) if _has_store(state_dir, location) else None
            revocation_notes = revoked_since.revoke_again(
                state_dir, new_store, snapshot, changes, old_contents, revocation_files
            )
        commit = new_store.prepare(changes)
        commit()

        last_sequence = new_store.last_sequence()
        mark = high_water.Mark(server.incarnation, server.next_job_number, last_sequence)
        if location:
            _install_in_postgres(state_dir, location, new_store, old_store_path)
        else:
            _install_as_file(state_dir, new_store, old_store_path)
        high_water.write(state_dir, mark)
        store_fault.clear(state_dir)
        _print_result(path, changes, old_store_path, revocation_notes)
        if start:
            up.start_daemons(state_dir)


@contextmanager
def _working_copy(state_dir: StateDirectory, path: str | None) -> Iterator[SqliteStore]:
    """Opens a temporary copy of the backup or, without a path, a new store.

    The backup itself is left as it is, even if it has an older format.
    """
    if path and not stat.S_ISREG(os.stat(path).st_mode):
        raise PbsError(1, f"{path} is not a backup from `torsion backup`", "it is no regular file")
    partial_files.remove_all(state_dir)
    with partial_files.temporary_file(state_dir, state_dir.server_priv, "restoring.") as copy_path:
        if path:
            shutil.copyfile(path, copy_path)
            # A store that was set aside, or never closed, has its latest commits in this file.
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{path}-wal", f"{copy_path}-wal")
                os.chmod(f"{copy_path}-wal", 0o600)
        try:
            store = SqliteStore(copy_path)
            store.check_whole()
        except StoreError as error:
            if not path:
                raise PbsError(1, str(error)) from None
            text = str(error).replace(copy_path, path)
            raise PbsError(1, text, _advice_for_damaged_backup(state_dir, path)) from None
        with closing(store):
            if not path:
                open_store.create(store, state_dir)
            yield store


def _advice_for_damaged_backup(state_dir: StateDirectory, path: str) -> str:
    real_path = os.path.realpath(path)
    if real_path == os.path.realpath(state_dir.store):
        return store_fault.how_to_repair(state_dir)
    newest_first = [
        os.path.realpath(backup.path) for backup in backup_directory.backups_in(state_dir)
    ]
    if real_path in newest_first[:-1]:
        return f"the next older backup is {newest_first[newest_first.index(real_path) + 1]}"
    return ""


def _require_matching_server(
    state_dir: StateDirectory, path: str | None, *, is_shared: bool
) -> None:
    """A shared cluster's backup needs a shared server, and a personal one's a personal cluster."""
    if is_shared == bool(state_dir.roles()) and state_dir.front_daemon() == "pbs_server":
        return
    kind = "shared" if is_shared else "personal"
    remedy = "first run `torsion init --no-start`" if is_shared else "use an empty TORSION_HOME"
    text = f"{path} is of a {kind} cluster, and {state_dir.path} is not the server of one"
    raise PbsError(1, text, remedy)


def _has_store(state_dir: StateDirectory, location: PostgresLocation | None) -> bool:
    return location is not None or open_store.has_content(state_dir.store)


def _unused_job_number(state_dir: StateDirectory, location: PostgresLocation | None) -> int:
    """A job number above all that the high-water mark and the old store are known to have used."""
    mark = high_water.read(state_dir)
    number = mark.unused_number() if mark else high_water.number_in_files(state_dir)
    if _has_store(state_dir, location):
        with suppress(StoreError), opened(state_dir, location, to_change=False) as store:
            if summary := StoreSummary.of(store):
                return max(number, summary.next_job_number)
    return number


def _install_in_postgres(
    state_dir: StateDirectory,
    location: PostgresLocation,
    new_store: SqliteStore,
    old_store_path: str,
) -> None:
    """Saves the database's contents in a file, if it can, and fills it from the new store."""
    with opened(state_dir, location, to_change=True) as database:
        try:
            if not database.is_empty():
                copy_store(state_dir, old_store_path)
        except StoreDamaged as error:
            warn(f"no copy of the store that is there can be kept: {error}")
        database.fill(new_store)


def _install_as_file(
    state_dir: StateDirectory, new_store: SqliteStore, old_store_path: str
) -> None:
    new_store.close()
    replaced_stores.set_aside(state_dir.store, old_store_path)
    os.replace(new_store.title, state_dir.store)  # An SQLite store's title is its path.
    durable_files.sync(state_dir.server_priv)


def _print_result(
    path: str | None, changes: Changes, old_store_path: str, revocation_notes: list[str]
) -> None:
    assert changes.server is not None
    outcome = f"Restored {path}." if path else "This is a new cluster."
    print(f"{outcome} New jobs are numbered from {changes.server.next_job_number}.")
    if os.path.exists(old_store_path):
        print(f"The store that it replaces is kept as {old_store_path}, {RETENTION_TEXT}.")
    if changes.jobs:
        held_jobs = counted(len(changes.jobs), "job")
        print(
            f"The restore has held {held_jobs} with -r n, which may have run since the backup."
            " Release any that has not run with `qrls -h s ID`."
        )
    if path:
        print(*revocation_notes, _SCHEDULING_IS_OFF, sep="\n")
    elif changes.server.shared:
        print("Every host must join it again.")
    sys.stdout.flush()
