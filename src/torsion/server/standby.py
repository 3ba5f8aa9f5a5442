"""A server on PostgreSQL that waits for the lease, and relays its host's commands to the leader."""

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
from torsion.protocol.connection import Connection, UnixListener, serve_unix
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
_POLL_INTERVAL_S = 0.5
_SELECT_TRUST_RECORDS = "SELECT kind, record FROM objects WHERE kind IN ('authority', 'server')"


class _Retirements(msgspec.Struct):
    """The one field of the stored server record that a standby needs."""

    retired_servers: frozenset[RetiredServer] = frozenset()


class Standby:
    """Competes for the lease, and keeps the certificate with which this server reaches others."""

    def __init__(self, context: DaemonContext, location: PostgresLocation) -> None:
        self._daemon = context
        self._state_dir = context.state_dir
        self._location = location
        self._is_shared = bool(self._state_dir.roles())
        addresses = []
        if self._is_shared:
            listen_address = listen_addresses.stored_address(self._state_dir)
            addresses = listen_addresses.advertised(listen_address)
        self._lease = LeaderLease(location.url, ServerEntry(location.id, host_name(), addresses))
        self._ssl_context: ssl.SSLContext | None = None
        self._leader: ServerEntry | None = None
        self._identity = IdentityFile(
            self._state_dir.peer_identity, location.id, Authority.peer_identity
        )
        self._authority: Authority | None = None
        self._encoded_authority = b""
        self._retired_servers: frozenset[RetiredServer] = frozenset()
        self._store_failure = ""  # Why the store cannot be used. It is empty while it can.

    async def wait_for_lease(self) -> LeaderLease:
        """Relays commands until this server has the lease. Raises PbsError if it is retired."""
        if self._location.id in revocation_record.retired_ids(self._state_dir.revocations):
            self._retire()
        proxy = ClientProxy(host_name(), self._connect_to_leader, self._daemon.open_files // 4)
        peers_file = PeersFile(self._state_dir)
        self._leader = None
        self._store_failure = ""
        listener = None
        try:
            if outage := self._lease.connection.outage:
                # One poll of a frozen database takes seconds, and commands need a reason meanwhile.
                proxy.close(f"no server leads, because this one {outage}", refused=False)
                listener = await self._listen(proxy)
            while True:
                try:
                    if await asyncio.to_thread(self._try_to_take_lease):
                        return self._lease
                    self._follow_leader(proxy, peers_file)
                    self._store_failure = ""
                except (StoreAway, StoreRefused) as error:
                    self._note_store_failure(str(error), proxy)
                if listener is None:
                    listener = await self._listen(proxy)
                systemd.notify("READY=1")
                self._daemon.log.tidy(0)
                await asyncio.sleep(_POLL_INTERVAL_S)
        finally:
            if listener:
                listener.close()
            proxy.drop_all()

    def servers(self) -> list[ServerHost]:
        """Returns the servers that are not retired, as of the last poll.

        It also renews this server's certificate when that is due. A leader calls it every second.
        """
        self._renew_certificate()
        retired_ids = {server.id for server in self._retired_servers}
        return [
            ServerHost(entry.host, entry.addresses, entry.leads, entry.silent_s, entry.id)
            for entry in self._lease.servers
            if entry.id not in retired_ids
        ]

    def load_authority(self, store: Store) -> None:
        if self._is_shared:
            self._use_authority(store.authority())

    def close(self) -> None:
        self._lease.release()

    async def _listen(self, proxy: ClientProxy) -> UnixListener:
        path = self._state_dir.client_socket
        return await serve_unix(path, proxy.connection, public=self._is_shared)

    def _note_store_failure(self, failure: str, proxy: ClientProxy) -> None:
        if failure != self._store_failure:
            self._store_failure = failure
            log.warning("%s", failure)
        if self._leader is None:
            proxy.close(f"no server leads, because this one {failure}", refused=False)

    def _try_to_take_lease(self) -> bool:
        """Polls the database once. This runs in a thread, because the database may be slow."""
        lease = self._lease
        # The schema is checked each time, because another server may have been upgraded.
        postgres_schema.set_up(lease.connection)
        has_cluster = self._read_trust_records()
        if lease.try_to_take():
            try:
                # The previous leader may have retired this server just before it stopped.
                self._read_trust_records()
                postgres_schema.migrate(self._location.url, lease.epoch)
            except (StoreError, PbsError):
                lease.release()
                raise
            return True
        if not has_cluster and any(server.leads for server in lease.servers):
            raise StoreAway("the leader has yet to set the store up")
        return False

    def _read_trust_records(self) -> bool:
        """Reads the CA and the retired servers. Returns whether the store holds a cluster."""
        records = dict(self._lease.connection.rows(_SELECT_TRUST_RECORDS))
        # Damage is ignored here, because the leader reports it when it loads the store.
        with suppress(KeyError, TypeError, ValueError, msgspec.DecodeError):
            retired = msgspec.msgpack.decode(records["server"], type=_Retirements).retired_servers
            if retired != self._retired_servers:
                self._retired_servers = retired
                with suppress(OSError):
                    revoked = Revocations(retired_servers=set(retired))
                    revocation_record.add(self._state_dir.revocations, revoked)
            if any(server.id == self._location.id for server in retired):
                self._retire()
            if self._is_shared:
                self._use_authority(records["authority"])
        return "server" in records

    def _retire(self) -> NoReturn:
        """Removes this server's keys, and raises the error with which the daemon exits."""
        state_dir = self._state_dir
        for path in (state_dir.server_identity, state_dir.peer_identity, state_dir.peers):
            with suppress(OSError):
                os.unlink(path)
        remedy = "to serve again, `torsion join` with a new token from `torsion token --standby`"
        if "node" in state_dir.roles():
            write_whole(state_dir.roles_file, b"node\n", 0o644)
            remedy = "this host is now only a node; run `torsion down` and `torsion up`"
        # systemd does not restart a daemon that exits with this status.
        raise PbsError(os.EX_CONFIG, "this server was retired", remedy)

    def _use_authority(self, encoded: bytes) -> None:
        if encoded != self._encoded_authority:
            self._authority = Authority(encoded)
            self._ssl_context = None
            self._encoded_authority = encoded
            certify_own_node(self._state_dir, self._authority)
        self._renew_certificate()

    def _renew_certificate(self) -> None:
        authority = self._authority
        if authority is None:
            return
        was_renewed = self._identity.renew_if_due(authority)
        if was_renewed or self._ssl_context is None:
            with suppress(OSError):
                self._ssl_context = tls_context.host_context(
                    authority.certificate, self._identity.path
                )

    def _follow_leader(self, proxy: ClientProxy, peers_file: PeersFile) -> None:
        """Points the proxy at the current leader, and records the other servers' addresses."""
        others = [server for server in self.servers() if server.id != self._location.id]
        if self._ssl_context:
            peers_file.update(address for server in others for address in server.addresses)
        leader = next((server for server in self._lease.servers if server.leads), None)
        if leader is None:
            proxy.close("no server leads just now", refused=False)
        elif self._leader is None or leader.id != self._leader.id:
            log.info("standing by, because the server on %s leads", leader.host)
            proxy.drop_all()
            proxy.open()
        self._leader = leader

    async def _connect_to_leader(self) -> Connection:
        failures: dict[str, ConnectionError] = {}
        addresses = self._leader.addresses if self._leader else []
        if addresses and self._ssl_context:
            reached = await tls_context.dial_any(addresses, self._ssl_context, failures.__setitem__)
            if reached:
                _, connection = reached
                return connection
        cause = "; ".join(map(str, failures.values())) or "no address"
        if self._store_failure:
            cause += f"; this one {self._store_failure}"
        raise ConnectionError(cause)
