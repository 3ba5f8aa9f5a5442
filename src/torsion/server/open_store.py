"""What a server makes sure of before it leads: its store is there, whole and not an old copy."""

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
from torsion.server.commit.engine import found_cluster
from torsion.server.commit.high_water import Mark
from torsion.state_directory import StateDirectory, host_name
from torsion.store.interface import Store, StoreDamaged
from torsion.store.sqlite import SqliteStore

log = logging.getLogger(__name__)
# Reading all of a large site's files would delay its start.
_DAYS_SEARCHED = 2


class StoreOutdated(StoreDamaged):
    """It is whole, but lacks changes that were committed."""

    def __init__(self, cause: str, path: str) -> None:
        super().__init__(cause)
        self.remedy = (
            "put the right files back, or go on with this one by"
            f" `torsion restore {quote(path)}`, which gives out no id twice"
        )


def open_sqlite(home: StateDirectory) -> SqliteStore:
    # SQLite would make a new file, and delete a log that it found beside it.
    if not has_content(home.store) and high_water.has_had_a_store(home):
        state = "empty" if os.path.exists(home.store) else "missing"
        raise StoreDamaged(f"{home.store} is {state}, but this home has had a cluster")
    store = SqliteStore(home.store)
    store.watch_files()
    return store


def has_content(path: str) -> bool:
    with suppress(FileNotFoundError):
        return os.path.getsize(path) > 0
    return False


def make_ready(store: Store, home: StateDirectory) -> None:
    """Raises StoreDamaged if the server must not lead with it."""
    if isinstance(store, SqliteStore) and store_fault.read(home):
        # Damage in a page that is seldom read would stop the server again, only later.
        store.check_whole()
    if (server := store.server()) is None:
        if high_water.has_had_a_store(home):
            raise StoreDamaged(f"{store.title} is empty, but this home has had a cluster")
        found(store, home)
        return
    mark = high_water.read(home)
    unused = mark.unused_number() if mark else high_water.number_in_files(home, _DAYS_SEARCHED)
    if mark and (loss := _what_it_lacks(store, server, mark)):
        cause = f"{store.title} is an old copy or has lost its latest commits: it lacks {loss}"
        if isinstance(store, SqliteStore):
            raise StoreOutdated(cause, home.store)
        if server.incarnation == mark.incarnation:
            _go_on_after_loss(store, home, unused, cause)
            return
    if unused > server.next_job_number:
        store.prepare(Changes(server=replace(server, next_job_number=unused)))()
        log.info("new jobs are numbered from %d, because lower numbers may be in use", unused)


def doubt_the_clock_if_new_here(store: Store, home: StateDirectory, clock: ClockWatch) -> None:
    """A store that was restored, or that another host has led, was dated by another clock."""
    mark, server = high_water.read(home), store.server()
    # Only a server puts its boot in the mark.
    if mark and mark.boot and server and mark.incarnation == server.incarnation:
        return
    with suppress(StoreDamaged):
        for _, entry, _ in store.history(store.last_sequence() - 1, 1):
            clock.doubt_since(entry.at, time.time())


def found(store: Store, home: StateDirectory) -> None:
    incarnation, authority = os.urandom(6).hex(), None
    if home.roles():
        from torsion.protocol.tls.certificates import new_authority

        authority = new_authority(incarnation)
    found_cluster(store, host_name(), incarnation, authority, time.time())


def _what_it_lacks(store: Store, server: Server, mark: Mark) -> str:
    if server.next_job_number < mark.next_number:
        return f"the jobs from {server.next_job_number} to {mark.next_number - 1}"
    if server.incarnation == mark.incarnation and store.last_sequence() < mark.sequence:
        return "the latest events of its jobs"
    return ""


def _go_on_after_loss(store: Store, home: StateDirectory, unused_number: int, cause: str) -> None:
    """As after a restore. A failover of PostgreSQL can do this, so nothing waits for an admin."""
    snapshot = store.load()
    assert snapshot is not None
    changes = restore_backup.renew(snapshot, os.urandom(6).hex(), unused_number, time.time())
    assert changes.server is not None
    changes.server.scheduling = snapshot.server.scheduling
    notes = revoked_since.revoke_again(home, store, snapshot, changes, None)
    store.prepare(changes)()
    log.error(
        "%s; new jobs are numbered from %d, and waiting jobs with -r n are held",
        cause,
        changes.server.next_job_number,
    )
    for note in notes:
        log.warning("%s", note)
