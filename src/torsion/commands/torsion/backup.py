"""`torsion backup`: copy the store to a file, whether or not the server is running."""

import os
import time
from argparse import Namespace
from contextlib import closing

from torsion.client.session import Session
from torsion.commands.torsion.support.messages import warn
from torsion.commands.torsion.support.store_admin import require_store, store_errors
from torsion.daemon import durable_files, pid_lock
from torsion.pbs.errors import PbsError
from torsion.server import open_store
from torsion.server.backup import partial_files
from torsion.server.backup.automatic import copy_postgres
from torsion.state_directory import StateDirectory
from torsion.store import backup_checks
from torsion.store.interface import StoreError
from torsion.store.location import PostgresLocation
from torsion.store.sqlite import SqliteStore

_POLL_S = 0.05
# A backup's schema is within this many bytes of the start of the file.
_HEADER_BYTES = 1 << 14


def main(arguments: Namespace) -> int:
    print(back_up(StateDirectory.find(), arguments.file))
    return 0


@store_errors()
def back_up(state_dir: StateDirectory, path: str | None) -> str:
    """Writes a backup, and returns its path. Only an earlier backup is ever overwritten."""
    require_store(state_dir)
    path = os.path.abspath(path or time.strftime("torsion-%Y%m%d-%H%M%S.db"))
    if os.path.exists(path) and not _may_overwrite(state_dir, path):
        raise PbsError(1, f"{path} is there already, and is not a backup")
    with pid_lock.exclusive_lock(state_dir.lifecycle_lock):
        partial_files.remove_all(state_dir)
        copy_store(state_dir, path)
    return path


def copy_store(state_dir: StateDirectory, path: str) -> None:
    """Copies the store into an SQLite file. The caller holds the lifecycle lock.

    The file appears whole or not at all. It contains the CA's key, so only its owner may read it.
    """
    directory, name = os.path.split(path)
    with partial_files.temporary_file(state_dir, directory, f".{name}.") as partial_path:
        with partial_files.synced_while_growing(partial_path):
            _write_copy(state_dir, partial_path)
        if damaged := backup_checks.first_damaged_record(partial_path, "the store"):
            damage = f"the record of {damaged} is damaged"
            if open_store.has_content(path):
                raise PbsError(1, f"{path} is kept as it is, because {damage}", "give a new name")
            warn(f"{damage}, in the store and so in {path}")
        os.replace(partial_path, path)
    durable_files.sync(directory)


def _may_overwrite(state_dir: StateDirectory, path: str) -> bool:
    """Whether the file is empty or is a backup. The live store does not count as a backup."""
    if not os.path.isfile(path) or os.path.realpath(path) == os.path.realpath(state_dir.store):
        return False
    with open(path, "rb") as file:
        header = file.read(_HEADER_BYTES)
    return not header or (header.startswith(b"SQLite format 3") and b"CREATE TABLE specs" in header)


def _write_copy(state_dir: StateDirectory, path: str) -> None:
    if location := PostgresLocation.of(state_dir):
        copy_postgres(state_dir, location, path)
    elif pid_lock.holder(state_dir.server_lock):
        # A running server has its SQLite file locked, so the server must make the copy.
        with closing(Session(state_dir)) as session:
            while not session.ask({"type": "backup", "path": os.fsencode(path)})["complete"]:
                time.sleep(_POLL_S)
    else:
        with closing(SqliteStore(state_dir.store, migrates=False)) as store:
            if store.is_empty():
                raise StoreError(f"{store.title} holds no cluster")
            store.copy_to(path)
