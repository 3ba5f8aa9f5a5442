"""`torsion init` and `torsion join`."""

import asyncio
import os
import sys
import time
from contextlib import closing, suppress

import msgspec

from torsion.commands.common.command import say
from torsion.commands.torsion import up
from torsion.commands.torsion.service import process_control
from torsion.daemon import cluster_membership, listen_addresses, pid_lock, state_directory_setup
from torsion.pbs.errors import PbsError, UsageError
from torsion.protocol.addresses import JoinToken, format_address, parse_address, parse_token
from torsion.protocol.connection import Connection
from torsion.protocol.handshake import GetAuthority, Join
from torsion.protocol.replies import Joined, Problem, Retry
from torsion.protocol.tls import certificates, tls_context
from torsion.state_directory import SYSTEM_HOME, StateDirectory, host_name

_JOIN_WITHIN_S = 30.0
_decode = msgspec.msgpack.Decoder(Joined | Problem | Retry).decode


def shared_home() -> StateDirectory:
    if os.geteuid() == 0 and not os.environ.get("TORSION_HOME"):
        return StateDirectory(SYSTEM_HOME)
    return StateDirectory.find()


def init(home: StateDirectory, address: str, url: str | None, *, start: bool) -> int:
    _claim(home, "server")
    with pid_lock.in_turn(home.lifecycle_lock):
        if url is not None:
            # Only here, because the store and the server's rules are slow to import.
            from torsion.commands.torsion import backup_restore

            if not home.roles():  # Or a bad address would leave a personal cluster in that store.
                address = _choose_address(home, address)
            # A slip in the URL must not found a new cluster in place of this home's.
            has_served = os.path.exists(home.peer_identity)
            backup_restore.choose_store(home, url, may_be_empty=not (start and has_served))
        address = _choose_address(home, address)
        _take_role(home, "server")
        print(f"{home.path} is the server of a shared cluster, on {address}.", flush=True)
        return up.start(home) if start else 0


def join_as_standby(
    home: StateDirectory, text: str, name: str | None, address: str, url: str | None, *, start: bool
) -> int:
    from torsion.commands.torsion import backup_restore
    from torsion.store.location import require_driver

    token = _read_token(text)
    _claim(home, "server")
    with pid_lock.in_turn(home.lifecycle_lock):
        if os.path.exists(home.store):
            raise PbsError(
                1, f"{home.path} holds a server already", "give the standby an empty folder"
            )
        # Before the token is spent.
        with backup_restore.store_errors():
            require_driver()
        address = _choose_address(home, address)
        key = certificates.public_key_of(certificates.new_key())
        request = Join(token.secret, name or host_name(), key, standby=True)
        authority, enrolled = asyncio.run(_enrol(token, request))
        backup_restore.choose_store(home, url or enrolled.store, authority)
        backup_restore.renew_retired_id(home)
        _take_role(home, "server")
        print(f"{home.path} is a standby server, on {address}.", flush=True)
        return up.start(home) if start else 0


def join(
    home: StateDirectory,
    text: str,
    name: str | None,
    slots: int | None,
    *,
    submit_only: bool,
    start: bool,
) -> int:
    token = _read_token(text)
    if submit_only and (slots or "server" in home.roles()):
        raise UsageError("--submit-only goes neither with --slots nor with a server's home")
    _claim(home, "login" if submit_only else "node")
    with pid_lock.in_turn(home.lifecycle_lock):
        if not os.path.exists(home.host_identity):
            # Kept from the first try, so that trying again uses no second token.
            state_directory_setup.write_whole(home.host_identity, certificates.new_key())
        if not name:
            joined = os.path.exists(home.membership)
            name = cluster_membership.Membership.load(home).name if joined else host_name()
        public_key = certificates.public_key_of(cluster_membership.stored_key(home))
        request = Join(token.secret, name, public_key, submit_only, slots)
        authority, enrolled = asyncio.run(_enrol(token, request))
        process_control.stop(process_control.mom_of(home))
        cluster_membership.store_certificate(home, enrolled.certificate)
        cluster_membership.Membership(name, token.addresses, authority.decode()).save(home)
        _take_role(home, "login" if submit_only else "node")
        print(f"{name} has joined the cluster.", flush=True)
        return up.start(home) if start else 0


def _read_token(text: str) -> JoinToken:
    try:
        return parse_token(text)
    except ValueError as error:
        raise UsageError("bad token", str(error)) from None


def _choose_address(home: StateDirectory, address: str) -> str:
    if "server" not in home.roles() or listen_addresses.stored_address(home) != address:
        process_control.stop(process_control.server_of(home))
        with closing(listen_addresses.listen(address, must_exist=True)) as listener:
            address = format_address(parse_address(address)[0], listener.getsockname()[1])
        state_directory_setup.write_whole(home.listen_file, f"{address}\n".encode())
    return address


def _claim(home: StateDirectory, role: str) -> None:
    roles = home.roles()
    if not roles and (os.path.exists(home.store) or os.path.exists(home.journal)):
        remedy = "set TORSION_HOME to an empty folder"
        raise PbsError(1, f"{home.path} holds a personal cluster", remedy)
    if role == "server" and roles and role not in roles:
        raise PbsError(1, f"{home.path} has joined a cluster", "give the server an empty folder")
    umask = os.umask(0o022)  # For the folders above it.
    state_directory_setup.claim(home)
    os.umask(umask)


def _take_role(home: StateDirectory, role: str) -> None:
    state_directory_setup.add_role(home, role)
    if os.geteuid() != 0:
        say("torsion", "warning: without root, this host can serve only your own jobs")
        return
    for path in (home.path, sys.executable, os.path.dirname(__file__)):
        if closed := state_directory_setup.closed_ancestor(path):
            say("torsion", f"warning: users need {path}, but may not enter {closed}")


class _Exchange(Connection):
    def __init__(self) -> None:
        super().__init__()
        self.reply: asyncio.Future[Joined | Problem | Retry] = asyncio.Future()

    def received(self, payload: bytes) -> None:
        if not self.reply.done():
            self.reply.set_result(_decode(payload))

    def connection_lost(self, error: Exception | None) -> None:
        if not self.reply.done():
            self.reply.set_result(Retry("the connection was lost"))


async def _enrol(token: JoinToken, request: Join) -> tuple[bytes, Joined]:
    """The CA's certificate, and the server's answer."""
    give_up_at = time.monotonic() + _JOIN_WITHIN_S
    while True:
        failures: list[ConnectionError] = []
        for address in token.addresses:
            try:
                authority = await _authority_at(address, token.fingerprint)
                return authority, await _ask(address, authority, request)
            except ConnectionError as error:
                failures.append(error)
        if time.monotonic() > give_up_at or all(
            isinstance(it, tls_context.WrongServer) for it in failures
        ):
            raise PbsError(1, "cannot join the cluster", "; ".join(map(str, failures)))
        await asyncio.sleep(0.5)


async def _authority_at(address: str, fingerprint: bytes) -> bytes:
    """The secret goes only to a server that proves to have the CA which the token names."""
    offered = (await _ask(address, None, GetAuthority())).authority
    with suppress(ValueError):
        if certificates.fingerprint(offered) == fingerprint:
            return certificates.only_certificate(offered)
    raise tls_context.WrongServer(f"{address}: its CA is not the one in the token")


async def _ask(address: str, authority: bytes | None, request: GetAuthority | Join) -> Joined:
    exchange = await tls_context.dial(address, tls_context.host_context(authority), _Exchange)
    exchange.send(request)
    await asyncio.wait([exchange.reply], timeout=tls_context.HANDSHAKE_WITHIN_S)
    reply = exchange.reply.result() if exchange.reply.done() else Retry("no answer")
    exchange.abort()
    if isinstance(reply, Problem):
        raise PbsError(1, reply.text, reply.cause)
    if isinstance(reply, Retry):
        raise ConnectionError(f"{address}: {reply.cause}")
    return reply
