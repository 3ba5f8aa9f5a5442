"""`torsion migrate-store`: move the store from SQLite to PostgreSQL."""

from argparse import Namespace
from contextlib import closing

from torsion.commands.torsion import up
from torsion.commands.torsion.service import process_control
from torsion.commands.torsion.support.store_admin import RETENTION_TEXT, require_store, store_errors
from torsion.daemon import durable_files, pid_lock
from torsion.model.changes import Changes
from torsion.pbs.errors import PbsError
from torsion.server import open_store
from torsion.server.accounting import cursor_name
from torsion.state_directory import StateDirectory
from torsion.store import replaced_stores
from torsion.store.interface import Store
from torsion.store.location import PostgresLocation, opened
from torsion.store.sqlite import SqliteStore


@store_errors()
def main(arguments: Namespace) -> int:
    state_dir = StateDirectory.find()
    require_store(state_dir)
    with pid_lock.exclusive_lock(state_dir.lifecycle_lock):
        if PostgresLocation.of(state_dir):
            remedy = "to move it, back it up and restore it"
            raise PbsError(1, "the store is on PostgreSQL already", remedy)
        location = PostgresLocation(arguments.url)
        server = process_control.server_of(state_dir)
        was_running = server.pid()
        try:
            with opened(state_dir, location, to_change=True) as database:
                if not database.is_empty():
                    text = f"{database.title} holds a cluster already"
                    raise PbsError(1, text, "give an empty database")
                process_control.stop(server)
                _copy_and_switch(state_dir, location, database)
            old_store_path = replaced_stores.set_aside(
                state_dir.store, f"{state_dir.server_priv}/{replaced_stores.MIGRATED}"
            )
            print(f"The store is now {database.title}.")
            print(f"The old one is kept as {old_store_path}, {RETENTION_TEXT}.", flush=True)
        finally:
            if was_running and not server.pid():
                up.start_daemons(state_dir)
    return 0


def _copy_and_switch(
    state_dir: StateDirectory, location: PostgresLocation, database: Store
) -> None:
    """Copies the SQLite store into the database, and makes the database this server's store."""
    with closing(SqliteStore(state_dir.store)) as source:
        open_store.make_ready(source, state_dir)
        # On PostgreSQL, each server has its own cursor for how far its accounting files reach.
        if position := source.cursor(cursor_name("")):
            commit = source.prepare(Changes(cursors={cursor_name(location.id): position}))
            commit()
        database.fill(source)
        # The switch is made while the file is still locked, so that no server can start on it.
        durable_files.write_whole(state_dir.store_location, location.text())
