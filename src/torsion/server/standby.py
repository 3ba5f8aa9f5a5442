"""A server that waits for the lease. Meanwhile it relays this host's commands to the leader."""

import asyncio
import logging
import ssl
from contextlib import closing, suppress

from torsion.daemon import listening, systemd
from torsion.daemon.homes import write_whole
from torsion.daemon.process import Surroundings
from torsion.daemon.relay import Relay
from torsion.home import host_name
from torsion.store import postgres_schema
from torsion.store.interface import Store, StoreAway, StoreError
from torsion.store.lease import Lease, ServerEntry
from torsion.store.location import Location
from torsion.store.postgres import PostgresStore
from torsion.store.postgres_link import StoreStrained
from torsion.wire import tls
from torsion.wire.certificates import Authority
from torsion.wire.connection import Connection, serve_unix
from torsion.wire.facts import ServerHost

log = logging.getLogger(__name__)
_LOOK_EVERY_S = 0.5


class Standby:
    def __init__(self, surroundings: Surroundings, location: Location) -> None:
        self._surroundings, self._home, self._location = surroundings, surroundings.home, location
        self._shared = bool(self._home.roles())
        addresses = (
            listening.advertised(listening.stored_address(self._home)) if self._shared else []
        )
        self._lease = Lease(location.url, ServerEntry(location.id, host_name(), addresses))
        self._context: ssl.SSLContext | None = None
        self._leader: ServerEntry | None = None
        self._peers: bytes | None = None
        self._complaint = ""  # Why the store cannot be used, while it cannot.

    async def await_the_lease(self) -> Lease:
        relay = Relay(host_name(), self._dial, self._surroundings.open_files // 4)
        self._leader, listener, self._complaint = None, None, ""
        try:
            while True:
                try:
                    if await asyncio.to_thread(self._try_to_lead):
                        return self._lease
                    self._follow_the_leader(relay)
                    self._complaint = ""
                except (StoreAway, StoreStrained) as error:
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
        """As of the last look. The commands of the home's owner are told of the others."""
        entries, own = self._lease.servers, self._location.id
        peers = "".join(
            f"{address}\n" for it in entries if it.id != own for address in it.addresses
        ).encode()
        if peers != self._peers and self._context:
            with suppress(OSError):
                write_whole(self._home.peers, peers)
                self._peers = peers
        return [ServerHost(*it[1:]) for it in entries]

    def take_credentials(self, store: Store) -> None:
        if self._shared:
            authority = Authority(store.authority())
            write_whole(self._home.peer_identity, authority.peer_identity())
            self._context = tls.host_context(authority.certificate, self._home.peer_identity)

    def close(self) -> None:
        self._lease.let_go()

    def _try_to_lead(self) -> bool:
        """In a thread, for the database may be slow to answer."""
        lease = self._lease
        # Each time, for another server may have been upgraded.
        postgres_schema.set_up(lease.link)
        if lease.try_to_take():
            try:
                postgres_schema.migrate(self._location.url, lease.epoch)
            except StoreError:
                lease.let_go()
                raise
            return True
        leader = next((it.id for it in lease.servers if it.leads), None)
        if leader and leader != (self._leader and self._leader.id):
            with closing(PostgresStore(self._location.url)) as store:
                if store.is_empty():
                    raise StoreAway("the leader has yet to set the store up")
                self.take_credentials(store)
        return False

    def _follow_the_leader(self, relay: Relay) -> None:
        self.servers()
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
            and (found := await tls.dial_any(addresses, self._context, failures.__setitem__))
        ):
            return found[1]
        cause = "; ".join(map(str, failures.values())) or "no address"
        raise ConnectionError(f"{cause}; this one {self._complaint}" if self._complaint else cause)
