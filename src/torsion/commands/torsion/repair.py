"""`torsion repair`: rebuild a store that has damaged pages from all that can still be read."""

import os
from argparse import Namespace

from torsion.commands.torsion import up
from torsion.commands.torsion.support.store_admin import (
    RETENTION_TEXT,
    require_stopped_server,
    store_errors,
)
from torsion.daemon import durable_files, pid_lock, state_directory_setup
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import listed
from torsion.server import open_store, store_fault
from torsion.server.backup import partial_files
from torsion.server.commit import high_water
from torsion.state_directory import StateDirectory
from torsion.store import replaced_stores
from torsion.store.interface import StoreDamaged
from torsion.store.salvage import Losses, salvage

_MAX_NAMED_JOBS = 20


@store_errors()
def main(arguments: Namespace) -> int:
    state_dir = StateDirectory.find()
    if not open_store.has_content(state_dir.store):
        remedy = "it works only on the server, and only on SQLite"
        if high_water.has_had_a_store(state_dir):
            remedy += f"; {store_fault.how_to_restore(state_dir)}"
        raise PbsError(1, f"{state_dir.path} holds no store.db to repair", remedy)
    state_directory_setup.check_ownership(state_dir)
    with pid_lock.exclusive_lock(state_dir.lifecycle_lock):
        require_stopped_server(state_dir)
        losses, old_store_path = _rebuild_store(state_dir)
        store_fault.clear(state_dir)
        _print_losses(losses)
        print(f"The old store is kept as {old_store_path}, {RETENTION_TEXT}.", flush=True)
        if not arguments.no_start:
            up.start_daemons(state_dir)
    return 0


def _rebuild_store(state_dir: StateDirectory) -> tuple[Losses, str]:
    """Returns what could not be read, and the path at which the old store is kept."""
    partial_files.remove_all(state_dir)
    mark = high_water.read(state_dir)
    with partial_files.temporary_file(state_dir, state_dir.server_priv, "repairing.") as new_path:
        try:
            losses = salvage(state_dir.store, new_path, mark.sequence if mark else 0)
        except StoreDamaged as error:
            raise PbsError(1, str(error), store_fault.how_to_restore(state_dir)) from None
        old_store_path = replaced_stores.set_aside(state_dir.store)
        os.replace(new_path, state_dir.store)
        durable_files.sync(state_dir.server_priv)
    return losses, old_store_path


def _print_losses(losses: Losses) -> None:
    if not losses.tables:
        print("Every row was read, and the indexes have been rebuilt.")
        return
    print(f"Some rows of {listed(losses.tables)} could not be read. All others are kept.")
    if losses.jobs:
        numbers = listed([str(number) for number in losses.jobs], _MAX_NAMED_JOBS)
        print(f"These jobs have lost a record: {numbers}.")
        print("`torsion doctor` says what to do about those that are unfinished.")
