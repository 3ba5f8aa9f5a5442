"""Checking, before a server leads, that its store exists, is undamaged and is not an old copy."""

import logging
import os
import time
from contextlib import suppress
from shlex import quote

from msgspec.structs import replace

from torsion.daemon.clock import ClockWatch
from torsion.model.changes import Changes
from torsion.model.settings import Server
from torsion.rules.admin import restore_backup
from torsion.server import store_fault
from torsion.server.backup import revoked_since
from torsion.server.commit import high_water
from torsion.server.commit.engine import create_cluster
from torsion.server.commit.high_water import Mark
from torsion.state_directory import StateDirectory, host_name
from torsion.store.interface import Store, StoreDamaged
from torsion.store.sqlite import SqliteStore

log = logging.getLogger(__name__)
# Reading all of a large site's accounting files and logs would delay the server's start.
_DAYS_SEARCHED = 2


class StoreOutdated(StoreDamaged):
    """The store can be read, but it lacks changes that were committed."""

    def __init__(self, cause: str, path: str) -> None:
        super().__init__(cause)
        self.remedy = (
            "put the right files back, or continue with this store by running"
            f" `torsion restore {quote(path)}`, which gives out no id twice"
        )


def open_sqlite(state_dir: StateDirectory) -> SqliteStore:
    # If the file is lost, SQLite would make a new one, and delete the write-ahead log beside it.
    if not has_content(state_dir.store) and high_water.has_had_a_store(state_dir):
        state = "empty" if os.path.exists(state_dir.store) else "missing"
        raise _lost_store(state_dir.store, state)
    store = SqliteStore(state_dir.store)
    store.watch_files()
    return store


def has_content(path: str) -> bool:
    """Whether the file exists and is not empty."""
    try:
        return os.path.getsize(path) > 0
    except FileNotFoundError:
        return False


def make_ready(store: Store, state_dir: StateDirectory) -> None:
    """Creates a cluster in a new store, or checks an existing store against the high-water mark.

    Raises StoreDamaged if the server must not lead with this store.
    """
    if isinstance(store, SqliteStore) and store_fault.read(state_dir):
        # Damage stopped the last server. In a page that is seldom read, it would stop this one
        # too, only later.
        store.check_whole()
    server = store.server()
    if server is None:
        if high_water.has_had_a_store(state_dir):
            raise _lost_store(store.title, "empty")
        create(store, state_dir)
        return
    mark = high_water.read(state_dir)
    if mark:
        unused_number = mark.unused_number()
    else:
        unused_number = high_water.number_in_files(state_dir, _DAYS_SEARCHED)
    if mark and (missing := _describe_missing(store, server, mark)):
        cause = f"{store.title} is an old copy or has lost its latest commits: it lacks {missing}"
        if isinstance(store, SqliteStore):
            raise StoreOutdated(cause, state_dir.store)
        if server.incarnation == mark.incarnation:
            _continue_after_loss(store, state_dir, unused_number, cause)
            return
    if unused_number > server.next_job_number:
        commit = store.prepare(Changes(server=replace(server, next_job_number=unused_number)))
        commit()
        log.info(
            "new jobs are numbered from %d, because lower numbers may be in use", unused_number
        )


def distrust_clock_for_new_store(
    store: Store, state_dir: StateDirectory, clock: ClockWatch
) -> None:
    """Distrusts the time since the last history event, if this server did not write that event.

    A store that was restored, or that another host has led, has its times from another clock.
    """
    mark = high_water.read(state_dir)
    server = store.server()
    # Only a server puts its boot id in the mark. `torsion restore` does not.
    if mark and mark.boot and server and mark.incarnation == server.incarnation:
        return
    with suppress(StoreDamaged):
        for _, entry, _ in store.history(store.last_sequence() - 1, 1):
            clock.doubt_since(entry.at, time.time())


def create(store: Store, state_dir: StateDirectory) -> None:
    """Creates a cluster in an empty store, with a certificate authority if it is to be shared."""
    incarnation = _new_incarnation()
    authority = None
    if state_dir.roles():
        from torsion.protocol.tls.certificates import new_authority

        authority = new_authority(incarnation)
    create_cluster(store, host_name(), incarnation, authority, time.time())


def _new_incarnation() -> str:
    return os.urandom(6).hex()


def _lost_store(title: str, state: str) -> StoreDamaged:
    return StoreDamaged(f"{title} is {state}, but this state directory has had a cluster")


def _describe_missing(store: Store, server: Server, mark: Mark) -> str:
    """Says what the store lacks according to the mark, or returns an empty string."""
    if server.next_job_number < mark.next_number:
        return f"the jobs from {server.next_job_number} to {mark.next_number - 1}"
    if server.incarnation == mark.incarnation and store.last_sequence() < mark.sequence:
        return "the latest events of its jobs"
    return ""


def _continue_after_loss(
    store: Store, state_dir: StateDirectory, unused_number: int, cause: str
) -> None:
    """Treats the store as a restored backup, but leaves scheduling on or off as it was.

    A failover of PostgreSQL can lose commits, so the server does not wait for an admin.
    """
    snapshot = store.load()
    assert snapshot is not None
    changes = restore_backup.renew(snapshot, _new_incarnation(), unused_number, time.time())
    assert changes.server is not None
    changes.server.scheduling = snapshot.server.scheduling
    notes = revoked_since.revoke_again(state_dir, store, snapshot, changes, None)
    commit = store.prepare(changes)
    commit()
    log.error(
        "%s; new jobs are numbered from %d, and waiting jobs with -r n are held",
        cause,
        changes.server.next_job_number,
    )
    for note in notes:
        log.warning("%s", note)
