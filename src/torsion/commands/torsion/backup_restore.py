"""`torsion backup`, `restore` and `migrate-store`, and a new server's choice of store."""

import os
import shutil
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from torsion.client.session import Session
from torsion.commands.common.command import say
from torsion.commands.torsion import up
from torsion.commands.torsion.service import process_control
from torsion.daemon import pid_lock, state_directory_setup
from torsion.model.changes import Changes
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted
from torsion.protocol.tls.certificates import only_certificate
from torsion.rules.admin import restore_backup
from torsion.server import open_store, store_fault
from torsion.server.accounting import cursor_name
from torsion.server.backup import partial_files, revocation_record, revoked_since
from torsion.server.backup.automatic import copy_postgres
from torsion.server.commit import high_water
from torsion.state_directory import StateDirectory
from torsion.store import backup_checks, backup_directory, replaced_stores
from torsion.store.interface import Store, StoreDamaged, StoreError
from torsion.store.location import PostgresLocation, StoreSummary, opened
from torsion.store.sqlite import SqliteStore
from torsion.store.stored_objects import StoreContents

_POLL_S = 0.05
_SCHEDULING_IS_OFF = (
    "Scheduling is off. After `torsion doctor`: `qmgr -c 'set server scheduling = true'`"
)
_KEPT_FOR = "for as long as job_history_duration"


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise PbsError(1, str(error)) from None


@store_errors()
def choose_store(
    home: StateDirectory, url: str, authority: bytes | None = None, *, may_be_empty: bool = True
) -> None:
    """A standby gives the CA of the cluster that it must find there."""
    if os.path.exists(home.store):
        raise PbsError(
            1, f"{home.path} has a store on SQLite", "move it with `torsion migrate-store`"
        )
    earlier = PostgresLocation.of(home)
    location = PostgresLocation(url, earlier.id) if earlier else PostgresLocation(url)
    try:
        with opened(home, location, to_change=False) as store:
            if (server := StoreSummary.of(store)) and not server.shared:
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
        process_control.stop(process_control.server_of(home))
        state_directory_setup.write_whole(home.store_location, location.text())


@store_errors()
def backup(home: StateDirectory, path: str | None) -> int:
    _check_server(home)
    path = os.path.abspath(path or time.strftime("torsion-%Y%m%d-%H%M%S.db"))
    if os.path.exists(path) and not _is_backup(home, path):
        raise PbsError(1, f"{path} is there already, and is not a backup")
    with pid_lock.in_turn(home.lifecycle_lock):
        partial_files.remove_all(home)
        _copy_out(home, path)
    print(path)
    return 0


@store_errors()
def restore(
    home: StateDirectory, path: str | None, *, start: bool, records: Sequence[str] = ()
) -> int:
    """With no path, a new cluster takes the place of the store.

    `records` are other homes' files of revocations.
    """
    state_directory_setup.claim(home)
    if path is None and home.front_daemon() != "pbs_server":
        raise PbsError(1, f"{home.path} holds no server", "run this on the server")
    with pid_lock.in_turn(home.lifecycle_lock), _scratch_copy(home, path) as source:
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
        if pid_lock.holder(home.server_lock):
            raise PbsError(1, "pbs_server is running", "stop it with `torsion down`; jobs go on")
        location = PostgresLocation.of(home)
        aside = replaced_stores.new_name(home.server_priv)
        changes = restore_backup.renew(
            snapshot, os.urandom(6).hex(), _unused_number(home, location), time.time()
        )
        server = changes.server
        assert server is not None
        server.scheduling = path is None
        notes = []
        if path:
            replaced = (
                StoreContents.of(home) if location or open_store.has_content(home.store) else None
            )
            notes = revoked_since.revoke_again(home, source, snapshot, changes, replaced, records)
        source.prepare(changes)()
        mark = high_water.Mark(server.incarnation, server.next_job_number, source.last_sequence())
        if location:
            with opened(home, location, to_change=True) as store:
                _set_aside_postgres(home, store, aside)
                store.fill(source)
        else:
            source.close()
            replaced_stores.set_aside(home.store, aside)
            os.replace(source.title, home.store)
            state_directory_setup.sync(home.server_priv)
        high_water.write(home, mark)
        store_fault.clear(home)
        done = f"Restored {path}." if path else "This is a new cluster."
        print(f"{done} New jobs are numbered from {server.next_job_number}.")
        if os.path.exists(aside):
            print(f"The store that it replaces is kept as {aside}, {_KEPT_FOR}.")
        if changes.jobs:
            held = counted(len(changes.jobs), "job")
            print(f"{held} with -r n may have run since; `qrls -h s` releases each.")
        if path:
            print(*notes, _SCHEDULING_IS_OFF, sep="\n")
        elif server.shared:
            print("Every host must join it again.")
        sys.stdout.flush()
        return up.start(home) if start else 0


@store_errors()
def migrate(home: StateDirectory, url: str) -> int:
    _check_server(home)
    with pid_lock.in_turn(home.lifecycle_lock):
        if PostgresLocation.of(home):
            raise PbsError(
                1, "the store is on PostgreSQL already", "to move it, back it up and restore it"
            )
        location, server = PostgresLocation(url), process_control.server_of(home)
        was_running = pid_lock.holder(server.lock)
        try:
            with opened(home, location, to_change=True) as target:
                if not target.is_empty():
                    raise PbsError(
                        1, f"{target.title} holds a cluster already", "give an empty database"
                    )
                process_control.stop(server)
                with closing(SqliteStore(home.store)) as source:
                    open_store.make_ready(source, home)
                    if written := source.cursor(cursor_name("")):
                        source.prepare(Changes(cursors={cursor_name(location.id): written}))()
                    target.fill(source)
                    # While the file is still locked, so that no server can start on it.
                    state_directory_setup.write_whole(home.store_location, location.text())
            aside = replaced_stores.set_aside(
                home.store, f"{home.server_priv}/{replaced_stores.MIGRATED}"
            )
            print(f"The store is now {target.title}.")
            print(f"The old one is kept as {aside}, {_KEPT_FOR}.", flush=True)
        finally:
            if was_running and not pid_lock.holder(server.lock):
                up.start(home)
    return 0


def _check_server(home: StateDirectory) -> None:
    if home.owning_host() is not None:
        state_directory_setup.check_ownership(home)
    if not (open_store.has_content(home.store) or os.path.exists(home.store_location)):
        remedy = "run this on the server"
        if high_water.has_had_a_store(home):
            remedy = store_fault.way_to_restore(home)
        raise PbsError(1, f"{home.path} holds no store", remedy)


def _is_backup(home: StateDirectory, path: str) -> bool:
    if not os.path.isfile(path) or os.path.realpath(path) == os.path.realpath(home.store):
        return False
    with open(path, "rb") as file:
        start = file.read(1 << 14)
    return not start or (start.startswith(b"SQLite format 3") and b"CREATE TABLE specs" in start)


def _copy_out(home: StateDirectory, path: str) -> None:
    """The file appears whole or not at all. It has the CA's key, so only its owner may read it."""
    folder, name = os.path.split(path)
    with partial_files.of_a_command(home, folder, f".{name}.") as draft:
        with partial_files.written_out_steadily(draft):
            if location := PostgresLocation.of(home):
                copy_postgres(home, location, draft)
            elif pid_lock.holder(home.server_lock):
                _ask_for_copy(home, draft)
            else:
                with closing(SqliteStore(home.store, migrates=False)) as local:
                    if local.is_empty():
                        raise StoreError(f"{local.title} holds no cluster")
                    local.copy_to(draft)
        if damaged := backup_checks.first_damaged_record(draft, "the store"):
            damage = f"the record of {damaged} is damaged"
            if open_store.has_content(path):
                raise PbsError(1, f"{path} is kept as it is, because {damage}", "give a new name")
            say("torsion", f"warning: {damage}, in the store and so in {path}")
        os.replace(draft, path)
    state_directory_setup.sync(folder)


def _ask_for_copy(home: StateDirectory, draft: str) -> None:
    with closing(Session(home)) as session:
        while not session.ask({"type": "backup", "path": os.fsencode(draft)})["complete"]:
            time.sleep(_POLL_S)


def _set_aside_postgres(home: StateDirectory, store: Store, aside: str) -> None:
    try:
        if not store.is_empty():
            _copy_out(home, aside)
    except StoreDamaged as error:
        say("torsion", f"warning: no copy of the store that is there can be kept: {error}")


@contextmanager
def _scratch_copy(home: StateDirectory, path: str | None) -> Iterator[SqliteStore]:
    """Of a backup, which is left as it is even if it has an older format; or a new store."""
    if path and not stat.S_ISREG(os.stat(path).st_mode):
        raise PbsError(1, f"{path} is not a backup from `torsion backup`", "it is no regular file")
    partial_files.remove_all(home)
    with partial_files.of_a_command(home, home.server_priv, "restoring.") as draft:
        if path:
            shutil.copyfile(path, draft)
            # A store that was set aside, or never closed, has its latest commits there.
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{path}-wal", f"{draft}-wal")
                os.chmod(f"{draft}-wal", 0o600)
        try:
            store = SqliteStore(draft)
            store.check_whole()
        except StoreError as error:
            cause = str(error).replace(draft, path or draft)
            raise PbsError(1, cause, _other_ways(home, path) if path else "") from None
        with closing(store):
            if not path:
                open_store.found(store, home)
            yield store


def _other_ways(home: StateDirectory, damaged_path: str) -> str:
    real_path = os.path.realpath(damaged_path)
    if real_path == os.path.realpath(home.store):
        return store_fault.way_to_mend(home)
    paths = [os.path.realpath(backup.path) for backup in backup_directory.backups_in(home)]
    older = paths[paths.index(real_path) + 1 :] if real_path in paths else []
    return f"the next older backup is {older[0]}" if older else ""


def _unused_number(home: StateDirectory, location: PostgresLocation | None) -> int:
    """The highest that the mark and the store that is there tell of, as far as they can be read."""
    mark = high_water.read(home)
    number = mark.unused_number() if mark else high_water.number_in_files(home)
    if location or open_store.has_content(home.store):
        with suppress(StoreError), opened(home, location, to_change=False) as store:
            if server := StoreSummary.of(store):
                return max(number, server.next_job_number)
    return number


def renew_retired_id(home: StateDirectory) -> None:
    """A retired server that was given a new token comes back as a new server."""
    location, store = PostgresLocation.of(home), StoreContents.of(home)
    retired_ids = revocation_record.retired_ids(home.revocations)
    if store:
        retired_ids.update(server.id for server in store.server.retired_servers)
    if location and location.id in retired_ids:
        state_directory_setup.write_whole(
            home.store_location, PostgresLocation(location.url).text()
        )
