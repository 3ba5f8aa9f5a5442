"""A server that waits for the lease. Meanwhile it relays this host's commands to the leader."""

import asyncio
import logging
import os
import ssl
from contextlib import suppress
from typing import NoReturn

import msgspec

from torsion.daemon import listen_addresses, systemd
from torsion.daemon.client_proxy import ClientProxy
from torsion.daemon.daemonize import DaemonContext
from torsion.daemon.durable_files import write_whole
from torsion.model.revocations import Revocations
from torsion.model.settings import RetiredServer
from torsion.pbs.errors import PbsError
from torsion.protocol.api_types import ServerHost
from torsion.protocol.connection import Connection, serve_unix
from torsion.protocol.tls import tls_context
from torsion.protocol.tls.certificates import Authority
from torsion.server.backup import revocation_record
from torsion.server.net.identity_files import IdentityFile, PeersFile, certify_own_node
from torsion.state_directory import host_name
from torsion.store import postgres_schema
from torsion.store.interface import Store, StoreAway, StoreError
from torsion.store.leader_lease import LeaderLease, ServerEntry
from torsion.store.location import PostgresLocation
from torsion.store.postgres_connection import StoreRefused

log = logging.getLogger(__name__)
_LOOK_EVERY_S = 0.5
_TRUST = "SELECT kind, record FROM objects WHERE kind IN ('authority', 'server')"


class _Retirements(msgspec.Struct):
    """A part of the server's record."""

    retired_servers: frozenset[RetiredServer] = frozenset()


class Standby:
    def __init__(self, surroundings: DaemonContext, location: PostgresLocation) -> None:
        self._surroundings, self._home, self._location = surroundings, surroundings.home, location
        self._shared = bool(self._home.roles())
        addresses = (
            listen_addresses.advertised(listen_addresses.stored_address(self._home))
            if self._shared
            else []
        )
        self._lease = LeaderLease(location.url, ServerEntry(location.id, host_name(), addresses))
        self._context: ssl.SSLContext | None = None
        self._leader: ServerEntry | None = None
        self._identity = IdentityFile(
            self._home.peer_identity, location.id, Authority.peer_identity
        )
        self._authority: Authority | None = None
        self._stored_authority = b""
        self._retired: frozenset[RetiredServer] = frozenset()
        self._complaint = ""  # Why the store cannot be used, while it cannot.

    async def await_the_lease(self) -> LeaderLease:
        if self._location.id in revocation_record.retired_ids(self._home.revocations):
            self._retire()
        relay = ClientProxy(host_name(), self._dial, self._surroundings.open_files // 4)
        self._leader, listener, self._complaint = None, None, ""
        peers_file = PeersFile(self._home)
        try:
            if outage := self._lease.link.outage:
                # A look at a frozen database takes seconds, and commands must be told why.
                relay.close(f"no server leads, for this one {outage}", refused=False)
                listener = await serve_unix(
                    self._home.client_socket, relay.connection, public=self._shared
                )
            while True:
                try:
                    if await asyncio.to_thread(self._try_to_lead):
                        return self._lease
                    self._follow_the_leader(relay, peers_file)
                    self._complaint = ""
                except (StoreAway, StoreRefused) as error:
                    if str(error) != self._complaint:
                        self._complaint = str(error)
                        log.warning("%s", error)
                    if self._leader is None:
                        relay.close(f"no server leads, for this one {error}", refused=False)
                listener = listener or await serve_unix(
                    self._home.client_socket, relay.connection, public=self._shared
                )
                systemd.notify("READY=1")
                self._surroundings.log.tidy(0)
                await asyncio.sleep(_LOOK_EVERY_S)
        finally:
            if listener:
                listener.close()
            relay.drop_all()

    def servers(self) -> list[ServerHost]:
        """As of the last look. A leader asks every second, which keeps its certificate fresh."""
        self._renew_certificate()
        retired_ids = {server.id for server in self._retired}
        return [
            ServerHost(entry.host, entry.addresses, entry.leads, entry.silent_s, entry.id)
            for entry in self._lease.servers
            if entry.id not in retired_ids
        ]

    def take_credentials(self, store: Store) -> None:
        if self._shared:
            self._take_authority(store.authority())

    def close(self) -> None:
        self._lease.let_go()

    def _try_to_lead(self) -> bool:
        """In a thread, for the database may be slow to answer."""
        lease = self._lease
        # Each time, for another server may have been upgraded.
        postgres_schema.set_up(lease.link)
        has_cluster = self._look_at_trust()
        if lease.try_to_take():
            try:
                self._look_at_trust()  # Retiring this one may have been the last leader's last act.
                postgres_schema.migrate(self._location.url, lease.epoch)
            except (StoreError, PbsError):
                lease.let_go()
                raise
            return True
        if not has_cluster and any(server.leads for server in lease.servers):
            raise StoreAway("the leader has yet to set the store up")
        return False

    def _look_at_trust(self) -> bool:
        """Follows the authority and retirements. Returns whether the store holds a cluster."""
        records = dict(self._lease.link.rows(_TRUST))
        # Damage is for the leader to name, when it loads the store.
        with suppress(KeyError, TypeError, ValueError, msgspec.DecodeError):
            retired = msgspec.msgpack.decode(records["server"], type=_Retirements).retired_servers
            if retired != self._retired:
                self._retired = retired
                with suppress(OSError):
                    news = Revocations(retired_servers=set(retired))
                    revocation_record.add(self._home.revocations, news)
            if any(server.id == self._location.id for server in retired):
                self._retire()
            if self._shared:
                self._take_authority(records["authority"])
        return "server" in records

    def _retire(self) -> NoReturn:
        home = self._home
        for path in (home.server_identity, home.peer_identity, home.peers):
            with suppress(OSError):
                os.unlink(path)
        remedy = "to serve again, `torsion join` with a new token from `torsion token --standby`"
        if "node" in home.roles():
            write_whole(home.roles_file, b"node\n", 0o644)
            remedy = "this home is now only a node; run `torsion down` and `torsion up`"
        # systemd does not restart a daemon that exits with this status.
        raise PbsError(os.EX_CONFIG, "this server was retired", remedy)

    def _take_authority(self, stored: bytes) -> None:
        if stored != self._stored_authority:
            self._authority, self._context = Authority(stored), None
            self._stored_authority = stored
            certify_own_node(self._home, self._authority)
        self._renew_certificate()

    def _renew_certificate(self) -> None:
        authority = self._authority
        if authority and (self._identity.renew_if_due(authority) or self._context is None):
            with suppress(OSError):
                self._context = tls_context.host_context(authority.certificate, self._identity.path)

    def _follow_the_leader(self, relay: ClientProxy, peers_file: PeersFile) -> None:
        others = [server for server in self.servers() if server.id != self._location.id]
        if self._context:
            peers_file.update(address for server in others for address in server.addresses)
        leader = next((it for it in self._lease.servers if it.leads), None)
        if leader is None:
            relay.close("no server leads just now", refused=False)
        elif self._leader is None or leader.id != self._leader.id:
            log.info("standing by, for the server on %s leads", leader.host)
            relay.drop_all()
            relay.open()
        self._leader = leader

    async def _dial(self) -> Connection:
        failures: dict[str, ConnectionError] = {}
        addresses = self._leader.addresses if self._leader else []
        if (
            addresses
            and self._context
            and (
                found := await tls_context.dial_any(addresses, self._context, failures.__setitem__)
            )
        ):
            return found[1]
        cause = "; ".join(map(str, failures.values())) or "no address"
        raise ConnectionError(f"{cause}; this one {self._complaint}" if self._complaint else cause)
