"""Restoring files that are removed from the state directory while a daemon runs."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from torsion.daemon import durable_files
from torsion.daemon.pid_lock import PidLock
from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory, host_name

log = logging.getLogger(__name__)

_CHECK_EVERY_S = 0.5


class FileRestorer:
    """Calls a list of repair functions twice a second, while the daemon's directory exists."""

    def __init__(self, state_dir: StateDirectory, lock: PidLock) -> None:
        self._state_dir = state_dir
        self._lock = lock
        self._last_roles = state_dir.roles()
        self._repairs: list[Callable[[], None]] = [
            self._repair_lock,
            self._repair_host_file,
            self._repair_roles_file,
        ]

    def add(self, repair: Callable[[], None]) -> None:
        """Adds a repair function, which may raise OSError."""
        self._repairs.append(repair)

    async def run(self) -> NoReturn:
        """Repairs files until the daemon's directory is gone, and then raises PbsError.

        The daemon must stop at that point, because no command could find it.
        """
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            for repair in self._repairs:
                self._require_directory()
                # The next round tries again, and the node's health check reports what is wrong.
                with suppress(OSError):
                    repair()

    def _require_directory(self) -> None:
        if self._lock.has_lost_directory():
            lost = self._lock.directory if self._state_dir.owning_host() else self._state_dir.path
            raise PbsError(
                os.EX_CONFIG,
                f"{lost} was removed or replaced",
                "running jobs go on, and `torsion down --kill-jobs` ends them",
            )

    def _repair_lock(self) -> None:
        if self._lock.repair():
            log.warning("%s was removed or changed, and has been put back", self._lock.path)

    def _repair_host_file(self) -> None:
        """Restores the file without which commands say that there is no cluster.

        The current name is written, because the host may have been renamed.
        """
        if self._state_dir.owning_host() is None:
            _restore(self._state_dir.host_file, host_name())

    def _repair_roles_file(self) -> None:
        """Restores the file without which commands take a shared cluster for a personal one."""
        if roles := self._state_dir.roles():
            self._last_roles = roles
        elif self._last_roles:
            _restore(self._state_dir.roles_file, " ".join(self._last_roles))


def _restore(path: str, line: str) -> None:
    durable_files.write_whole(path, os.fsencode(f"{line}\n"), 0o644)
    log.warning("%s was removed or emptied, and has been put back", path)
