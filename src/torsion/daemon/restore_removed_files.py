"""Putting back what is removed from a running daemon's home, and stopping where that cannot be."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from torsion.daemon import state_directory_setup
from torsion.daemon.pid_lock import PidLock
from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory, host_name

log = logging.getLogger(__name__)
_LOOK_EVERY_S = 0.5


class FileRestorer:
    def __init__(self, home: StateDirectory, lock: PidLock) -> None:
        self._home = home
        self._lock = lock
        self._roles = home.roles()  # As last seen.
        self._repairs: list[Callable[[], None]] = [
            self._repair_lock,
            self._repair_host_file,
            self._repair_roles_file,
        ]

    def add(self, repair: Callable[[], None]) -> None:
        """It is called twice a second while the daemon's folder exists, and may raise OSError."""
        self._repairs.append(repair)

    async def run(self) -> NoReturn:
        """Raises PbsError once the daemon's folder is gone, for no command could find it then."""
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            for repair in self._repairs:
                self._require_folder()
                # The next look tries again, and the node's health check says what is wrong.
                with suppress(OSError):
                    repair()

    def _require_folder(self) -> None:
        if self._lock.has_lost_folder():
            gone = self._lock.folder if self._home.owning_host() else self._home.path
            raise PbsError(
                os.EX_CONFIG,
                f"{gone} was removed or replaced",
                "running jobs go on, and `torsion down --kill-jobs` ends them",
            )

    def _repair_lock(self) -> None:
        if self._lock.repair():
            log.warning("%s was removed or changed, and has been put back", self._lock.path)

    def _repair_host_file(self) -> None:
        """Without it, commands say that there is no cluster. The host may have been renamed."""
        if self._home.owning_host() is None:
            _put_back(self._home.host_file, host_name())

    def _repair_roles_file(self) -> None:
        """Without it, commands take a shared cluster for a personal one."""
        if roles := self._home.roles():
            self._roles = roles
        elif self._roles:
            _put_back(self._home.roles_file, " ".join(self._roles))


def _put_back(path: str, line: str) -> None:
    state_directory_setup.write_whole(path, os.fsencode(f"{line}\n"), 0o644)
    log.warning("%s was removed or emptied, and has been put back", path)
