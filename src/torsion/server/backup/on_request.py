"""Copying a store on SQLite for `torsion backup`, while its server runs."""

import os
from concurrent.futures import Future
from threading import Thread
from typing import NamedTuple

from torsion.model.job import SERVER_HOST
from torsion.pbs import errors
from torsion.protocol.replies import WaitResult
from torsion.protocol.requests import Backup
from torsion.rules.events import Caller
from torsion.store.interface import Store
from torsion.store.sqlite import SqliteStore


class _Copy(NamedTuple):
    path: bytes
    result: Future[None]


class RequestedBackups:
    """Makes one requested copy at a time, in a thread."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._latest: _Copy | None = None

    def start_or_poll(self, caller: Caller, request: Backup) -> WaitResult:
        """Starts the copy at the first request for a path. Later ones learn whether it is done."""
        store = self._store
        if caller.uid != os.geteuid() or caller.via != SERVER_HOST or caller.token:
            raise errors.refusal(
                errors.UNAUTHORIZED, "only the server's own user may copy its store"
            )
        if not isinstance(store, SqliteStore):
            raise errors.refusal(errors.BAD_REQUEST, "the store is not on SQLite")
        copy = self._latest
        if copy is None or (copy.path != request.path and copy.result.done()):
            copy = _Copy(request.path, Future())
            self._latest = copy
            Thread(target=_run_copy, args=(store, copy), daemon=True).start()
        if copy.path != request.path or not copy.result.done():
            return WaitResult(False)
        if failure := copy.result.exception():
            raise errors.PbsError(1, str(failure))
        return WaitResult(True)


def _run_copy(store: SqliteStore, copy: _Copy) -> None:
    try:
        store.copy_to(os.fsdecode(copy.path))
    except Exception as error:
        copy.result.set_exception(error)
    else:
        copy.result.set_result(None)
