"""Carrying out Purge orders: deleting the checkpoint images that the server no longer needs."""

import asyncio
import logging
import os
from collections.abc import Callable

from torsion.daemon.command_wrappers import helper_command
from torsion.model.checkpoint import PendingDeletion
from torsion.node.events import FilesDeleted
from torsion.node.host_info import HostInfo
from torsion.pbs.escaping import one_line
from torsion.protocol.msgpack_lite import pack
from torsion.shepherd.checkpoint import image_paths

log = logging.getLogger(__name__)

_MAX_USERS = 16
_MAX_DELETIONS_PER_USER = 1000


class ImageCleaner:
    """Deletes images in helper processes that run as their owners, one at a time for each user.

    A deletion that exceeds the limits or does not finish is dropped. The server repeats it.
    """

    def __init__(self, host: HostInfo, emit: Callable[[FilesDeleted], None]) -> None:
        self._host = host
        self._emit = emit
        # Each user's deletions are the keys of a dict, which serves as an ordered set.
        self._pending: dict[str, dict[PendingDeletion, None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def remove(self, deletions: list[PendingDeletion]) -> None:
        for deletion in deletions:
            user = deletion.user
            if user not in self._pending and len(self._pending) < _MAX_USERS:
                self._pending[user] = {}
                task = asyncio.create_task(self._remove_for_user(user))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            pending = self._pending.get(user)
            if pending is not None and len(pending) < _MAX_DELETIONS_PER_USER:
                pending[deletion] = None

    async def _remove_for_user(self, user: str) -> None:
        pending = self._pending[user]
        try:
            while pending:
                batch = list(pending)
                if not await self._run_helper(user, batch):
                    break
                self._emit(FilesDeleted(batch))
                for deletion in batch:
                    del pending[deletion]
        except OSError as error:
            log.warning("cannot remove %s's images: %s", user, error)
        finally:
            del self._pending[user]

    async def _run_helper(self, user: str, deletions: list[PendingDeletion]) -> bool:
        """Returns whether the helper got through all the deletions."""
        default_base = os.fsencode(self._host.images_of(user))
        requests = []
        for deletion in deletions:
            directory = image_paths.image_directory(
                deletion.directory or default_base, deletion.job_id
            )
            requests.append((directory, deletion.name.encode(), deletion.others))
        limit_s = str(self._host.settings.checkpoint_limit_s)
        helper = await asyncio.create_subprocess_exec(
            *helper_command("shepherd.checkpoint.image_paths", user, limit_s),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        errors, _ = await helper.communicate(pack(requests))
        for line in errors.splitlines():
            log.warning("an image of %s's is left over: %s", user, one_line(line))
        return helper.returncode == 0
