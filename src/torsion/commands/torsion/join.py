"""`torsion join`: make this host a node, a login host or a standby server of a shared cluster."""

import asyncio
import os
from argparse import Namespace

from torsion.commands.torsion import up
from torsion.commands.torsion.service import process_control
from torsion.commands.torsion.support import host_roles
from torsion.commands.torsion.support.join_exchange import request_to_join
from torsion.daemon import cluster_membership, durable_files, pid_lock
from torsion.daemon.cluster_membership import Membership
from torsion.pbs.errors import PbsError, UsageError
from torsion.protocol.addresses import DEFAULT_PORT, JoinToken, parse_token
from torsion.protocol.handshake import Join
from torsion.protocol.tls import certificates
from torsion.state_directory import StateDirectory, host_name


def main(arguments: Namespace) -> int:
    state_dir = host_roles.shared_state_directory()
    if arguments.listen or arguments.store:
        _join_as_standby(state_dir, arguments)
    else:
        _join_as_node_or_login_host(state_dir, arguments)
    return 0


def _join_as_node_or_login_host(state_dir: StateDirectory, arguments: Namespace) -> None:
    token = _parse_token(arguments.token)
    if arguments.submit_only and (arguments.slots or "server" in state_dir.roles()):
        raise UsageError(
            "--submit-only goes neither with --slots nor with a server's state directory"
        )
    role = "login" if arguments.submit_only else "node"
    host_roles.claim_for_role(state_dir, role)
    with pid_lock.exclusive_lock(state_dir.lifecycle_lock):
        if not os.path.exists(state_dir.host_identity):
            # The key is kept from the first try, so that trying again needs no second token.
            durable_files.write_whole(state_dir.host_identity, certificates.new_key())
        name = arguments.name or _default_name(state_dir)
        public_key = certificates.public_key_of(cluster_membership.stored_key(state_dir))
        request = Join(token.secret, name, public_key, arguments.submit_only, arguments.slots)
        authority, reply = asyncio.run(request_to_join(token, request))
        process_control.stop(process_control.mom_of(state_dir))
        cluster_membership.store_certificate(state_dir, reply.certificate)
        Membership(name, token.addresses, authority.decode()).save(state_dir)
        host_roles.record_role(state_dir, role)
        print(f"{name} has joined the cluster.", flush=True)
        if not arguments.no_start:
            up.start_daemons(state_dir)


def _join_as_standby(state_dir: StateDirectory, arguments: Namespace) -> None:
    if arguments.slots or arguments.submit_only:
        raise UsageError("a standby takes neither --slots nor --submit-only")
    # These imports are late because the store and the server's rules are slow to import.
    from torsion.commands.torsion.support import store_admin
    from torsion.store.location import require_driver

    token = _parse_token(arguments.token)
    host_roles.claim_for_role(state_dir, "server")
    with pid_lock.exclusive_lock(state_dir.lifecycle_lock):
        if os.path.exists(state_dir.store):
            remedy = "give the standby an empty directory"
            raise PbsError(1, f"{state_dir.path} holds a server already", remedy)
        # The driver and the address are checked before the token is spent.
        with store_admin.store_errors():
            require_driver()
        address = host_roles.set_listen_address(state_dir, arguments.listen or f":{DEFAULT_PORT}")
        public_key = certificates.public_key_of(certificates.new_key())
        request = Join(token.secret, arguments.name or host_name(), public_key, standby=True)
        authority, reply = asyncio.run(request_to_join(token, request))
        store_admin.choose_store(state_dir, arguments.store or reply.store, authority)
        store_admin.renew_id_if_retired(state_dir)
        host_roles.record_role(state_dir, "server")
        print(f"{state_dir.path} is a standby server, on {address}.", flush=True)
        if not arguments.no_start:
            up.start_daemons(state_dir)


def _parse_token(text: str) -> JoinToken:
    try:
        return parse_token(text)
    except ValueError as error:
        raise UsageError("bad token", str(error)) from None


def _default_name(state_dir: StateDirectory) -> str:
    """A host that joins again keeps the name that it had in the cluster."""
    if os.path.exists(state_dir.membership):
        return Membership.load(state_dir).name
    return host_name()
