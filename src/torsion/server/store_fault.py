"""Why the server cannot use its store, and the way out. A file keeps it for commands to show."""

import os
from contextlib import suppress
from shlex import quote

import msgspec

from torsion.daemon.durable_files import write_whole
from torsion.state_directory import StateDirectory
from torsion.store import backup_checks, backup_directory

# The systemd unit does not restart a server that exits with this.
EXIT_STATUS = os.EX_CONFIG


class StoreFault(msgspec.Struct, frozen=True):
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


def way_to_restore(home: StateDirectory) -> str:
    readable = (
        each for each in backup_directory.backups_in(home) if backup_checks.opens(each.path)
    )
    if newest := next(readable, None):
        age = backup_directory.describe_age(newest)
        restore = f"`torsion restore {quote(newest.path)}` restores the newest backup, {age}"
    else:
        restore = f"`torsion restore FILE` restores a backup, but {home.backups} has none"
    if os.path.exists(later := f"{home.backups}/{backup_directory.WITH_DAMAGE}"):
        restore += f"; {later} is a later copy, with some damaged records"
    return f"{restore}; `torsion restore --empty` starts afresh, with no jobs and no settings"


def way_to_mend(home: StateDirectory) -> str:
    """For a store that is damaged. A repair loses the least, so it comes first."""
    if not os.path.exists(home.store) or not os.path.getsize(home.store):
        return way_to_restore(home)
    return f"`torsion repair` keeps all that can still be read; or {way_to_restore(home)}"


def write(home: StateDirectory, fault: StoreFault) -> None:
    with suppress(OSError):
        write_whole(home.store_fault, msgspec.json.encode(fault))


def read(home: StateDirectory) -> StoreFault | None:
    with suppress(OSError, ValueError, msgspec.DecodeError), open(home.store_fault, "rb") as file:
        return msgspec.json.decode(file.read(), type=StoreFault)
    return None


def clear(home: StateDirectory) -> None:
    with suppress(OSError):
        os.unlink(home.store_fault)
