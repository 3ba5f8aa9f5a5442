"""`torsion backup`, `restore` and `migrate-store`, and a new server's choice of store."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from torsion.client.thin import Session
from torsion.cluster import restoring
from torsion.commands import daemons, starting
from torsion.daemon import homes, lock
from torsion.home import Home
from torsion.model.records import Changes
from torsion.pbs.errors import PbsError
from torsion.pbs.text import counted
from torsion.server.accounting import cursor_name
from torsion.store import leftovers
from torsion.store.interface import StoreError
from torsion.store.location import Location, Outline, opened
from torsion.store.sqlite import SqliteStore
from torsion.wire.certificates import only_certificate

_POLL_S = 0.05
_KEPT_FOR = "for as long as job_history_duration"


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise PbsError(1, str(error)) from None


@store_errors()
def choose_store(
    home: Home, url: str, authority: bytes | None = None, *, may_be_empty: bool = True
) -> None:
    """A standby gives the CA of the cluster that it must find there."""
    if os.path.exists(home.store):
        raise PbsError(
            1, f"{home.path} has a store on SQLite", "move it with `torsion migrate-store`"
        )
    earlier = Location.of(home)
    location = Location(url, earlier.id) if earlier else Location(url)
    try:
        with opened(home, location, to_change=False) as store:
            if (server := Outline.of(store)) and not server.shared:
                raise StoreError(f"{store.title} holds a personal cluster; give another database")
            if authority and (not server or only_certificate(store.authority()) != authority):
                raise StoreError(f"{store.title} does not hold this cluster")
    except StoreError as error:
        if authority is None:
            raise
        remedy = "if it has another address from here, join with a new token and --store URL"
        raise PbsError(1, str(error), remedy) from None
    if location != earlier:
        if not (server or may_be_empty):
            remedy = "to move it: `torsion backup`, this with --no-start, then `torsion restore`"
            raise PbsError(1, f"{store.title} does not hold this home's cluster", remedy)
        if server and not (authority or earlier):
            print(f"{store.title} holds the cluster {server.name} already, so this is its server.")
        daemons.stop(daemons.server_of(home))
        homes.write_whole(home.store_location, location.text())


@store_errors()
def backup(home: Home, path: str | None) -> int:
    _check_server(home)
    path = os.path.abspath(path or time.strftime("torsion-%Y%m%d-%H%M%S.db"))
    if os.path.exists(path) and not _is_backup(home, path):
        raise PbsError(1, f"{path} is there already, and is not a backup")
    with lock.in_turn(home.lifecycle_lock):
        _copy_out(home, path)
    print(path)
    return 0


@store_errors()
def restore(home: Home, path: str, *, start: bool) -> int:
    homes.claim(home)
    with lock.in_turn(home.lifecycle_lock), _scratch_copy(home, path) as source:
        if (snapshot := source.load()) is None:
            raise PbsError(1, f"{path} is not a backup from `torsion backup`")
        if snapshot.server.shared != bool(home.roles()) or home.front_daemon() != "pbs_server":
            kind = "shared" if snapshot.server.shared else "personal"
            remedy = (
                "first `torsion init --no-start`"
                if snapshot.server.shared
                else "use an empty TORSION_HOME"
            )
            raise PbsError(
                1, f"{path} is of a {kind} cluster, and {home.path} is no server of one", remedy
            )
        if lock.holder(home.server_lock):
            raise PbsError(1, "pbs_server is running", "stop it with `torsion down`; jobs go on")
        location = Location.of(home)
        name = leftovers.REPLACED.format(f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
        aside = f"{home.server_priv}/{name}"
        changes = restoring.renew(
            snapshot, os.urandom(6).hex(), _next_number(home, location), time.time()
        )
        source.prepare(changes)()
        if location:
            with opened(home, location, to_change=True) as store:
                if not store.is_empty():
                    _copy_out(home, aside)
                store.fill(source)
        else:
            source.close()
            _move_store(home, aside)
            os.replace(source.title, home.store)
            homes.sync(home.server_priv)
        assert changes.server is not None
        print(f"Restored {path}. New jobs are numbered from {changes.server.next_job_number}.")
        if os.path.exists(aside):
            print(f"The store that it replaces is kept as {aside}, {_KEPT_FOR}.")
        if changes.jobs:
            held = counted(len(changes.jobs), "job")
            print(f"{held} with -r n may have run since; `qrls -h s` releases each.")
        print(
            "Scheduling is off. After `torsion doctor`: `qmgr -c 'set server scheduling = true'`",
            flush=True,
        )
        return starting.start(home) if start else 0


@store_errors()
def migrate(home: Home, url: str) -> int:
    _check_server(home)
    with lock.in_turn(home.lifecycle_lock):
        if Location.of(home):
            raise PbsError(
                1, "the store is on PostgreSQL already", "to move it, back it up and restore it"
            )
        location, server = Location(url), daemons.server_of(home)
        was_running = lock.holder(server.lock)
        try:
            with opened(home, location, to_change=True) as target:
                if not target.is_empty():
                    raise PbsError(
                        1, f"{target.title} holds a cluster already", "give an empty database"
                    )
                daemons.stop(server)
                with closing(SqliteStore(home.store)) as source:
                    if written := source.cursor(cursor_name("")):
                        source.prepare(Changes(cursors={cursor_name(location.id): written}))()
                    target.fill(source)
                    # While the file is still locked, so that no server can start on it.
                    homes.write_whole(home.store_location, location.text())
            _move_store(home, aside := f"{home.server_priv}/{leftovers.MIGRATED}")
            print(f"The store is now {target.title}.")
            print(f"The old one is kept as {aside}, {_KEPT_FOR}.", flush=True)
        finally:
            if was_running and not lock.holder(server.lock):
                starting.start(home)
    return 0


def _check_server(home: Home) -> None:
    if home.owning_host() is not None:
        homes.check_ownership(home)
    if not (os.path.exists(home.store) or os.path.exists(home.store_location)):
        raise PbsError(1, f"{home.path} holds no store", "run this on the server")


def _is_backup(home: Home, path: str) -> bool:
    if not os.path.isfile(path) or os.path.realpath(path) == os.path.realpath(home.store):
        return False
    with open(path, "rb") as file:
        start = file.read(1 << 14)
    return not start or (start.startswith(b"SQLite format 3") and b"CREATE TABLE specs" in start)


def _copy_out(home: Home, path: str) -> None:
    """The file appears whole or not at all. It has the CA's key, so only its owner may read it."""
    folder, name = os.path.split(path)
    with _draft(folder, f".{name}.") as draft:
        if location := Location.of(home):
            with (
                opened(home, location, to_change=False) as store,
                store.one_moment(),
                closing(SqliteStore(draft)) as copy,
            ):
                if store.is_empty():  # Or it could take the place of a good backup.
                    raise StoreError(f"{store.title} holds no cluster")
                copy.fill(store)
                copy.mark_as(store.format())
        elif lock.holder(home.server_lock):
            with closing(Session(home)) as session:
                while not session.ask({"type": "backup", "path": os.fsencode(draft)})["complete"]:
                    time.sleep(_POLL_S)
        else:
            with closing(SqliteStore(home.store, migrates=False)) as local:
                local.copy_to(draft)
        homes.sync(draft)
        os.replace(draft, path)
    homes.sync(folder)


@contextmanager
def _draft(folder: str, prefix: str) -> Iterator[str]:
    try:
        descriptor, path = tempfile.mkstemp(dir=folder, prefix=prefix)
    except OSError as error:
        raise PbsError(1, f"cannot write in {folder}", str(error.strerror)) from None
    os.close(descriptor)
    try:
        yield path
    finally:
        for suffix in ("", "-wal", "-journal"):
            with suppress(FileNotFoundError):
                os.unlink(path + suffix)


@contextmanager
def _scratch_copy(home: Home, path: str) -> Iterator[SqliteStore]:
    """The backup itself is left as it is, even if it has an older format."""
    with _draft(home.server_priv, "restoring.") as draft:
        shutil.copyfile(path, draft)
        try:
            store = SqliteStore(draft)
            store.check_whole()
        except StoreError as error:
            raise StoreError(str(error).replace(draft, path)) from None
        with closing(store):
            yield store


def _next_number(home: Home, location: Location | None) -> int:
    """Of the store that is there, as far as it can be read."""
    if location or os.path.exists(home.store):
        with suppress(StoreError), opened(home, location, to_change=False) as store:
            return server.next_job_number if (server := Outline.of(store)) else 0
    return 0


def _move_store(home: Home, aside: str) -> None:
    for suffix in ("-wal", ""):
        with suppress(FileNotFoundError):
            os.replace(home.store + suffix, aside + suffix)
