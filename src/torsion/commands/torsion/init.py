"""`torsion init`: make this host the server of a shared cluster."""

import os
from argparse import Namespace

from torsion.commands.torsion import up
from torsion.commands.torsion.support import host_roles
from torsion.daemon import pid_lock
from torsion.state_directory import StateDirectory


def main(arguments: Namespace) -> int:
    state_dir = host_roles.shared_state_directory()
    address = arguments.listen
    start = not arguments.no_start
    host_roles.claim_for_role(state_dir, "server")
    with pid_lock.exclusive_lock(state_dir.lifecycle_lock):
        if arguments.store is not None:
            if not state_dir.roles():
                # The address is checked first. If it failed after the store was chosen, the state
                # directory would be left as a personal cluster that uses this store.
                address = host_roles.set_listen_address(state_dir, address)
            _use_postgres(state_dir, arguments.store, start=start)
        address = host_roles.set_listen_address(state_dir, address)
        host_roles.record_role(state_dir, "server")
        print(f"{state_dir.path} is the server of a shared cluster, on {address}.", flush=True)
        if start:
            up.start_daemons(state_dir)
    return 0


def _use_postgres(state_dir: StateDirectory, url: str, *, start: bool) -> None:
    # This import is late because the store and the server's rules are slow to import.
    from torsion.commands.torsion.support import store_admin

    # A typo in the URL must not start a new, empty cluster in place of this server's.
    has_served = os.path.exists(state_dir.peer_identity)
    store_admin.choose_store(state_dir, url, may_be_empty=not (start and has_served))
