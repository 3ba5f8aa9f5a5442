"""The stores that a restore or a move to PostgreSQL has set aside."""

import glob
import os
import time
from contextlib import suppress

from torsion.state_directory import StateDirectory

MIGRATED, REPLACED = "migrated.db", "replaced-{}.db"


def new_name(folder: str) -> str:
    """For a store that is being replaced."""
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    return f"{folder}/{REPLACED.format(stamp)}"


def set_aside(path: str, aside: str | None = None) -> str:
    """Renames a store and its log, if they are there, and returns the new name."""
    aside = aside or new_name(os.path.dirname(path))
    for suffix in ("-wal", ""):
        with suppress(FileNotFoundError):
            os.replace(path + suffix, aside + suffix)
    return aside


def remove_old(home: StateDirectory, before: float) -> list[str]:
    """They hold jobs' variables, so they go when those jobs' history does. Returns their paths."""
    removed = []
    for name in (MIGRATED, REPLACED.format("*")):
        for path in glob.glob(f"{glob.escape(home.server_priv)}/{name}"):
            with suppress(OSError):
                # Setting a file aside changes this time, but not that of its content.
                if os.stat(path).st_ctime < before:
                    with suppress(FileNotFoundError):
                        os.unlink(f"{path}-wal")
                    os.unlink(path)
                    removed.append(path)
    return removed
