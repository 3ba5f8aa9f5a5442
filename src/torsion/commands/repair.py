"""`torsion repair`: a new store with all that can be read of one whose pages are damaged."""

import os
import sys

from torsion.commands import starting
from torsion.commands.safekeeping import store_errors
from torsion.daemon import homes, lock
from torsion.home import Home
from torsion.pbs.errors import PbsError
from torsion.pbs.text import listed
from torsion.server import drafts, high_water, opening, store_fault
from torsion.store import leftovers
from torsion.store.interface import StoreDamaged
from torsion.store.salvage import Losses, salvage

_MOST_JOBS_NAMED = 20


@store_errors()
def repair(home: Home, *, start: bool) -> int:
    if not opening.has_content(home.store):
        remedy = "it works only on the server, and only on SQLite"
        if high_water.has_had_a_store(home):
            remedy += f"; {store_fault.way_to_restore(home)}"
        raise PbsError(1, f"{home.path} holds no store.db to repair", remedy)
    homes.check_ownership(home)
    with lock.in_turn(home.lifecycle_lock):
        if lock.holder(home.server_lock):
            raise PbsError(1, "pbs_server is running", "stop it with `torsion down`; jobs go on")
        drafts.remove_all(home)
        mark = high_water.read(home)
        with drafts.of_a_command(home, home.server_priv, "repairing.") as draft:
            try:
                losses = salvage(home.store, draft, mark.sequence if mark else 0)
            except StoreDamaged as error:
                raise PbsError(1, str(error), store_fault.way_to_restore(home)) from None
            aside = leftovers.set_aside(home.store)
            os.replace(draft, home.store)
            homes.sync(home.server_priv)
        store_fault.clear(home)
        print(*_report(losses), sep="\n")
        print(f"The old store is kept as {aside}, for as long as job_history_duration.")
        sys.stdout.flush()
        return starting.start(home) if start else 0


def _report(losses: Losses) -> list[str]:
    if not losses.tables:
        return ["Every row was read, and the indexes are made anew."]
    lines = [f"Some rows of {listed(losses.tables)} could not be read. All others are kept."]
    if losses.jobs:
        numbers = listed([str(number) for number in losses.jobs], _MOST_JOBS_NAMED)
        lines.append(f"These jobs have lost a record: {numbers}.")
        lines.append("`torsion doctor` says what to do about those that are unfinished.")
    return lines
