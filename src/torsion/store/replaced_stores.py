"""Keeping, and later removing, the SQLite files that a restore or a move has replaced."""

import glob
import os
import time
from contextlib import suppress

from torsion.state_directory import StateDirectory

# The name of a store whose contents have moved to PostgreSQL.
MIGRATED = "migrated.db"
_REPLACED_NAME = "replaced-{}.db"


def new_name(directory: str) -> str:
    """Returns a new path in the directory, under which to keep a store that is being replaced."""
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    return f"{directory}/{_REPLACED_NAME.format(stamp)}"


def set_aside(path: str, new_path: str | None = None) -> str:
    """Renames a store and its write-ahead log, if they exist, and returns the store's new path."""
    if not new_path:
        new_path = new_name(os.path.dirname(path))
    for suffix in ("-wal", ""):
        with suppress(FileNotFoundError):
            os.replace(path + suffix, new_path + suffix)
    return new_path


def remove_old(state_directory: StateDirectory, before: float) -> list[str]:
    """Deletes the stores that were set aside before the given time, and returns their paths.

    Such a store holds jobs' variables, so it must not outlive the history of those jobs.
    """
    removed = []
    for name in (MIGRATED, _REPLACED_NAME.format("*")):
        for path in glob.glob(f"{glob.escape(state_directory.server_priv)}/{name}"):
            with suppress(OSError):
                # Renaming a file changes its ctime, but not its mtime.
                if os.stat(path).st_ctime < before:
                    with suppress(FileNotFoundError):
                        os.unlink(f"{path}-wal")
                    os.unlink(path)
                    removed.append(path)
    return removed
