"""What the subcommands that open the store share: checks, errors, and choosing a store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from torsion.commands.torsion.service import process_control
from torsion.daemon import durable_files, pid_lock, state_directory_setup
from torsion.pbs.errors import PbsError
from torsion.protocol.tls.certificates import only_certificate
from torsion.server import open_store, store_fault
from torsion.server.backup import revocation_record
from torsion.server.commit import high_water
from torsion.state_directory import StateDirectory
from torsion.store.interface import StoreError
from torsion.store.location import PostgresLocation, StoreSummary, opened
from torsion.store.stored_objects import StoreContents

# How long a store that was replaced is kept, as messages say it.
RETENTION_TEXT = "for as long as job_history_duration"


@contextmanager
def store_errors() -> Iterator[None]:
    """Reports a StoreError as the command's failure. It can also decorate a function."""
    try:
        yield
    except StoreError as error:
        raise PbsError(1, str(error)) from None


def require_store(state_dir: StateDirectory) -> None:
    """Raises PbsError unless the state directory has a store that this user may manage."""
    if state_dir.owning_host() is not None:
        state_directory_setup.check_ownership(state_dir)
    if not (open_store.has_content(state_dir.store) or os.path.exists(state_dir.store_location)):
        remedy = "run this on the server"
        if high_water.has_had_a_store(state_dir):
            remedy = store_fault.how_to_restore(state_dir)
        raise PbsError(1, f"{state_dir.path} holds no store", remedy)


def require_stopped_server(state_dir: StateDirectory) -> None:
    if pid_lock.holder(state_dir.server_lock):
        raise PbsError(1, "pbs_server is running", "stop it with `torsion down`; jobs go on")


@store_errors()
def choose_store(
    state_dir: StateDirectory,
    url: str,
    authority: bytes | None = None,
    *,
    may_be_empty: bool = True,
) -> None:
    """Checks the PostgreSQL database at the URL, and makes it this server's store.

    A standby passes `authority`, the CA certificate of the cluster that the database must hold.
    """
    if os.path.exists(state_dir.store):
        remedy = "move it with `torsion migrate-store`"
        raise PbsError(1, f"{state_dir.path} has a store on SQLite", remedy)
    old_location = PostgresLocation.of(state_dir)
    location = PostgresLocation(url, old_location.id) if old_location else PostgresLocation(url)
    try:
        title, cluster = _inspect_database(state_dir, location, authority)
    except StoreError as error:
        if authority is None:
            raise
        remedy = "if it has another address from here, join with a new token and --store URL"
        raise PbsError(1, str(error), remedy) from None
    if location == old_location:
        return
    if not cluster and not may_be_empty:
        remedy = (
            "to move the cluster there, run `torsion backup`, then this command with --no-start,"
            " and then `torsion restore`"
        )
        raise PbsError(1, f"{title} does not hold this server's cluster", remedy)
    if cluster and not authority and not old_location:
        print(f"{title} holds the cluster {cluster.name} already, so this is its server.")
    process_control.stop(process_control.server_of(state_dir))
    durable_files.write_whole(state_dir.store_location, location.text())


def renew_id_if_retired(state_dir: StateDirectory) -> None:
    """Gives a retired server a new id, so that with a new token it comes back as a new server."""
    location = PostgresLocation.of(state_dir)
    contents = StoreContents.of(state_dir)
    retired_ids = revocation_record.retired_ids(state_dir.revocations)
    if contents:
        retired_ids.update(server.id for server in contents.server.retired_servers)
    if location and location.id in retired_ids:
        with_new_id = PostgresLocation(location.url)
        durable_files.write_whole(state_dir.store_location, with_new_id.text())


def _inspect_database(
    state_dir: StateDirectory, location: PostgresLocation, authority: bytes | None
) -> tuple[str, StoreSummary | None]:
    """Returns the database's title and the cluster that it holds, if any.

    It raises StoreError if this server must not use that cluster.
    """
    with opened(state_dir, location, to_change=False) as store:
        cluster = StoreSummary.of(store)
        if cluster and not cluster.shared:
            raise StoreError(f"{store.title} holds a personal cluster; give another database")
        if authority and (not cluster or only_certificate(store.authority()) != authority):
            raise StoreError(f"{store.title} does not hold this cluster")
        return store.title, cluster
