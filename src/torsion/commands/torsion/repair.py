"""`torsion repair`: a new store with all that can be read of one whose pages are damaged."""

import os
import sys

from torsion.commands.torsion import up
from torsion.commands.torsion.backup_restore import store_errors
from torsion.daemon import pid_lock, state_directory_setup
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import listed
from torsion.server import open_store, store_fault
from torsion.server.backup import partial_files
from torsion.server.commit import high_water
from torsion.state_directory import StateDirectory
from torsion.store import replaced_stores
from torsion.store.interface import StoreDamaged
from torsion.store.salvage import Losses, salvage

_MOST_JOBS_NAMED = 20


@store_errors()
def repair(home: StateDirectory, *, start: bool) -> int:
    if not open_store.has_content(home.store):
        remedy = "it works only on the server, and only on SQLite"
        if high_water.has_had_a_store(home):
            remedy += f"; {store_fault.way_to_restore(home)}"
        raise PbsError(1, f"{home.path} holds no store.db to repair", remedy)
    state_directory_setup.check_ownership(home)
    with pid_lock.in_turn(home.lifecycle_lock):
        if pid_lock.holder(home.server_lock):
            raise PbsError(1, "pbs_server is running", "stop it with `torsion down`; jobs go on")
        partial_files.remove_all(home)
        mark = high_water.read(home)
        with partial_files.of_a_command(home, home.server_priv, "repairing.") as draft:
            try:
                losses = salvage(home.store, draft, mark.sequence if mark else 0)
            except StoreDamaged as error:
                raise PbsError(1, str(error), store_fault.way_to_restore(home)) from None
            aside = replaced_stores.set_aside(home.store)
            os.replace(draft, home.store)
            state_directory_setup.sync(home.server_priv)
        store_fault.clear(home)
        print(*_report(losses), sep="\n")
        print(f"The old store is kept as {aside}, for as long as job_history_duration.")
        sys.stdout.flush()
        return up.start(home) if start else 0


def _report(losses: Losses) -> list[str]:
    if not losses.tables:
        return ["Every row was read, and the indexes are made anew."]
    lines = [f"Some rows of {listed(losses.tables)} could not be read. All others are kept."]
    if losses.jobs:
        numbers = listed([str(number) for number in losses.jobs], _MOST_JOBS_NAMED)
        lines.append(f"These jobs have lost a record: {numbers}.")
        lines.append("`torsion doctor` says what to do about those that are unfinished.")
    return lines
