"""Copying a store on SQLite while its server runs."""

import os
from concurrent.futures import Future
from threading import Thread

from torsion.model.job import SERVER_HOST
from torsion.pbs import errors
from torsion.protocol.replies import WaitResult
from torsion.protocol.requests import Backup
from torsion.rules.events import Caller
from torsion.store.interface import Store
from torsion.store.sqlite import SqliteStore


class RequestedBackups:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._last: tuple[bytes, Future[None]] | None = None

    def check(self, caller: Caller, request: Backup) -> WaitResult:
        """The first request for a path begins the copy, and later ones ask how far it is."""
        store, path = self._store, request.path
        if caller.uid != os.geteuid() or caller.via != SERVER_HOST or caller.token:
            raise errors.refusal(
                errors.UNAUTHORIZED, "only the server's own user may copy its store"
            )
        if not isinstance(store, SqliteStore):
            raise errors.refusal(errors.BAD_REQUEST, "the store is not on SQLite")
        if self._last is None or (self._last[0] != path and self._last[1].done()):
            self._last = (path, Future())
            Thread(target=_copy, args=(store, *self._last), daemon=True).start()
        if self._last[0] != path or not self._last[1].done():
            return WaitResult(False)
        if failure := self._last[1].exception():
            raise errors.PbsError(1, str(failure))
        return WaitResult(True)


def _copy(store: SqliteStore, path: bytes, done: Future[None]) -> None:
    try:
        store.copy_to(os.fsdecode(path))
    except Exception as error:
        done.set_exception(error)
    else:
        done.set_result(None)
