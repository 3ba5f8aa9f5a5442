"""The file that tells commands why the server cannot use its store, and what to do about it."""

import os
from contextlib import suppress
from shlex import quote

import msgspec

from torsion.daemon.durable_files import write_whole
from torsion.state_directory import StateDirectory
from torsion.store import backup_checks, backup_directory

# The systemd unit does not restart a server that exits with this status.
EXIT_STATUS = os.EX_CONFIG


class StoreFault(msgspec.Struct, frozen=True):
    """Why the server stopped, and what an admin can do."""

    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


def how_to_restore(state_dir: StateDirectory) -> str:
    """Tells an admin how to restore the newest backup that can be read, or to start afresh."""
    backups = backup_directory.backups_in(state_dir)
    newest = next((backup for backup in backups if backup_checks.opens(backup.path)), None)
    if newest:
        age = backup_directory.describe_age(newest)
        advice = f"`torsion restore {quote(newest.path)}` restores the newest backup, {age}"
    else:
        advice = f"`torsion restore FILE` restores a backup, but {state_dir.backups} has none"
    damaged_copy = f"{state_dir.backups}/{backup_directory.WITH_DAMAGE}"
    if os.path.exists(damaged_copy):
        advice += f"; {damaged_copy} is a later copy, with some damaged records"
    return f"{advice}; `torsion restore --empty` starts afresh, with no jobs and no settings"


def how_to_repair(state_dir: StateDirectory) -> str:
    """Tells an admin what to do about a damaged store. A repair loses least, so it comes first."""
    if not os.path.exists(state_dir.store) or not os.path.getsize(state_dir.store):
        return how_to_restore(state_dir)
    return f"`torsion repair` keeps all that can still be read; or {how_to_restore(state_dir)}"


def write(state_dir: StateDirectory, fault: StoreFault) -> None:
    with suppress(OSError):
        write_whole(state_dir.store_fault, msgspec.json.encode(fault))


def read(state_dir: StateDirectory) -> StoreFault | None:
    try:
        with open(state_dir.store_fault, "rb") as file:
            return msgspec.json.decode(file.read(), type=StoreFault)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def clear(state_dir: StateDirectory) -> None:
    with suppress(OSError):
        os.unlink(state_dir.store_fault)
