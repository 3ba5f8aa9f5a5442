"""Removing images that the server has no more use for, as their owners."""

import asyncio
import logging
import os
from collections.abc import Callable

from torsion.daemon.command_wrappers import helper_line
from torsion.model.checkpoint import PendingDeletion
from torsion.node.host_info import HostInfo
from torsion.pbs.escaping import one_line
from torsion.protocol.msgpack_lite import pack
from torsion.shepherd.checkpoint import image_paths

log = logging.getLogger(__name__)
_MOST_USERS, _MOST_FOR_A_USER = 16, 1000


class ImageCleaner:
    """What finds no room, or fails to finish, is dropped. The server repeats it."""

    def __init__(self, site: HostInfo, removed: Callable[[list[PendingDeletion]], None]) -> None:
        self._site = site
        self._removed = removed
        self._wanted: dict[str, dict[PendingDeletion, None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def remove(self, litter: list[PendingDeletion]) -> None:
        for it in litter:
            if it.user not in self._wanted and len(self._wanted) < _MOST_USERS:
                self._wanted[it.user] = {}
                self._tasks.add(task := asyncio.create_task(self._serve(it.user)))
                task.add_done_callback(self._tasks.discard)
            if it.user in self._wanted and len(self._wanted[it.user]) < _MOST_FOR_A_USER:
                self._wanted[it.user][it] = None

    async def _serve(self, user: str) -> None:
        wanted = self._wanted[user]
        try:
            while (litter := list(wanted)) and await self._run(user, litter):
                self._removed(litter)
                for it in litter:
                    del wanted[it]
        except OSError as error:
            log.warning("cannot remove %s's images: %s", user, error)
        finally:
            del self._wanted[user]

    async def _run(self, user: str, litter: list[PendingDeletion]) -> bool:
        own = os.fsencode(self._site.images_of(user))
        errands = [
            (
                image_paths.image_directory(it.folder or own, it.job_id),
                it.name.encode(),
                it.others,
            )
            for it in litter
        ]
        limit_s = str(self._site.settings.checkpoint_limit_s)
        helper = await asyncio.create_subprocess_exec(
            *helper_line("shepherd.checkpoint.image_paths", user, limit_s),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        complaints, _ = await helper.communicate(pack(errands))
        for line in complaints.splitlines():
            log.warning("an image of %s's is left over: %s", user, one_line(line))
        return helper.returncode == 0
