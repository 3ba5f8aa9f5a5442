"""`torsion replace-authority`: give the cluster a new certificate authority."""

import os
from argparse import Namespace
from contextlib import suppress

from torsion.commands.torsion import up
from torsion.commands.torsion.service import process_control
from torsion.commands.torsion.support.messages import print_paragraph
from torsion.daemon import pid_lock, state_directory_setup
from torsion.daemon.cluster_membership import Membership
from torsion.model.changes import Changes
from torsion.model.revocations import Revocations
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted, listed
from torsion.protocol.tls import certificates
from torsion.rules.admin import revocations
from torsion.server.backup import revocation_record
from torsion.state_directory import StateDirectory
from torsion.store.interface import StoreError
from torsion.store.location import PostgresLocation, opened, other_running_servers

_MAX_NAMED_HOSTS = 20


def main(arguments: Namespace) -> int:
    state_dir = StateDirectory.find()
    if "server" not in state_dir.roles():
        text = f"{state_dir.path} holds no server of a shared cluster"
        raise PbsError(1, text, "run this on one of the servers")
    state_directory_setup.check_ownership(state_dir)
    server = process_control.server_of(state_dir)
    with pid_lock.exclusive_lock(state_dir.lifecycle_lock):
        was_running = server.pid()
        try:
            location = PostgresLocation.of(state_dir)
            _check_store(state_dir, location)
            process_control.stop(server)
            hosts_to_rejoin = _replace_in_store(state_dir, location)
        except (StoreError, OSError) as error:
            if was_running and not server.pid():
                up.start_daemons(state_dir)
            raise PbsError(1, "the authority was not replaced", str(error)) from None
        _print_next_steps(hosts_to_rejoin)
        if not arguments.no_start:
            up.start_daemons(state_dir)
    return 0


def _check_store(state_dir: StateDirectory, location: PostgresLocation | None) -> None:
    """Raises StoreError if there is no store, or if another server is using the store."""
    if location is None and not os.path.exists(state_dir.store):
        raise StoreError(f"{state_dir.path} holds no store")
    # The store itself would refuse too, but only after stopping this server had caused a failover.
    if location and (others := other_running_servers(location)):
        raise StoreError(f"first run `torsion down` on {listed(others)}; jobs go on")


def _replace_in_store(state_dir: StateDirectory, location: PostgresLocation | None) -> list[str]:
    """Stores a new CA and revokes the old one. It returns the hosts that must join again."""
    with opened(state_dir, location, to_change=True) as store:
        snapshot = store.load()
        if snapshot is None:
            raise StoreError(f"{store.title} holds no cluster")
        try:
            old_authority = certificates.Authority(store.authority())
        except (TypeError, ValueError):
            cause = f"the authority in {store.title} is damaged; restore a backup"
            raise StoreError(cause) from None
        changes = Changes()
        hosts = revocations.replace_authority(snapshot, changes, old_authority.successor())
        revoked = Revocations(authorities={old_authority.fingerprint})
        revocation_record.add(state_dir.revocations, revoked)
        commit = store.prepare(changes)
        commit()
    # A node on the server's own host need not join again. The server certifies it on starting.
    own_node = None
    with suppress(OSError, PbsError):
        own_node = Membership.load(state_dir).name
    return [name for name in hosts if name != own_node]


def _print_next_steps(hosts: list[str]) -> None:
    print_paragraph(
        "The certificate authority is replaced, and all join tokens and API tokens are revoked."
        " Take a new backup, because the earlier ones hold the old authority."
    )
    if hosts:
        print_paragraph(
            f"{counted(len(hosts), 'host')} must join again: {listed(hosts, _MAX_NAMED_HOSTS)}."
            " Their jobs go on and their settings stay, but they trust the old authority until"
            " then. Make a token with `torsion token --uses unlimited`, and run"
            " `torsion join TOKEN` on each, with `--submit-only` on a login host."
            " `torsion doctor` lists those that are left."
        )
