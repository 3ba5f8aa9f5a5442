"""A host's way to the server: which address answers, and the certificate that it shows there."""

import asyncio
import logging
from contextlib import suppress
from copy import copy

from torsion.daemon.cluster_membership import Membership, store_certificate
from torsion.pbs.errors import PbsError
from torsion.protocol.addresses import format_address
from torsion.protocol.connection import Connection, IdleConnection
from torsion.protocol.handshake import WrongAuthority
from torsion.protocol.node_messages import Welcome
from torsion.protocol.tls import tls_context
from torsion.protocol.tls.server_certificates import ServerCertificate
from torsion.state_directory import StateDirectory

log = logging.getLogger(__name__)
_MOST_ADDRESSES = 32
_LOOK_AGAIN_S = 1.0


class ServerDialer:
    def __init__(self, home: StateDirectory) -> None:
        self._home = home
        self.membership = Membership.load(home)
        self._context = self.membership.context(home)
        self._unstored: bytes | None = None
        self._address = self.membership.addresses[0]
        self._server_issued_at = self.membership.server_issued_at
        self._looking: asyncio.Task[None] | None = None

    async def find_server(self, link: Connection) -> None:
        """Connects it to whichever address answers. Raises ConnectionError."""
        failures: dict[str, ConnectionError] = {}
        known, found = self.membership, None
        # At once only if there are several servers, for a crowd of handshakes is slow.
        for addresses in [known.addresses] if known.standbys else [[it] for it in known.addresses]:
            found = found or await tls_context.dial_any(
                addresses, self._context, failures.__setitem__, known.why_refused
            )
        for address, error in failures.items():
            if isinstance(error, tls_context.WrongServer) and not self._reload_authority():
                await self._protest(address)
        if found is None or found[1].transport.is_closing():
            raise ConnectionError("; ".join(map(str, failures.values())) or "it hung up")
        if peer := found[1].transport.get_extra_info("peername"):
            self._remember(format_address(*peer[:2]))
        certificate = ServerCertificate.of(found[1].transport.get_extra_info("peercert"))
        self._server_issued_at = certificate.issued_at
        found[1].hand_over(link)

    async def dial(self) -> Connection:
        """Another connection to where the server was found."""
        return await tls_context.dial(
            self._address, self._context, IdleConnection, check=self.membership.why_refused
        )

    def learn(self, welcome: Welcome) -> bool:
        """Returns whether another server leads than before."""
        known, before = self.membership, copy(self.membership)
        known.standbys, retired = welcome.settings.standbys, welcome.settings.retired_servers
        gone = {address for server in retired for address in server.addresses}
        # Those that the leader does not name are its own.
        others = [address for address in known.addresses if address not in gone]
        addresses = dict.fromkeys([self._address, *known.standbys, *others])
        known.addresses = list(addresses)[:_MOST_ADDRESSES]
        # It forgets none, because a restored store may have.
        known.retired_ids |= {server.id for server in retired}
        known.term, known.server_issued_at = welcome.term, self._server_issued_at
        if known != before:
            with suppress(OSError):
                known.save(self._home)
        return known.term != before.term

    def look_for_a_successor(self, link: Connection) -> None:
        """Only a leader listens. If a standby has begun to, the link is to one that has failed."""

        async def look() -> None:
            if found := await tls_context.dial_any(
                self.membership.standbys,
                self._context,
                lambda *_: None,
                self.membership.why_refused,
            ):
                found[1].abort()
                self._remember(found[0])
                link.abort()
            await asyncio.sleep(_LOOK_AGAIN_S)

        if self.membership.standbys and (self._looking is None or self._looking.done()):
            self._looking = asyncio.create_task(look())

    def renew(self, certificate: bytes) -> None:
        self._unstored = certificate
        self.store_renewal()

    def store_renewal(self) -> None:
        """Called again and again, in case the disk was full."""
        if self._unstored:
            with suppress(OSError):
                store_certificate(self._home, self._unstored)
                self._context, self._unstored = self.membership.context(self._home), None
                log.info("renewed this host's certificate")

    def _reload_authority(self) -> bool:
        """A server in this home may have written a new one. Returns whether it has."""
        with suppress(OSError, PbsError):
            stored = Membership.load(self._home)
            if stored.authority != self.membership.authority:
                self._context = stored.context(self._home)
                self.membership.authority = stored.authority
                return True
        return False

    async def _protest(self, address: str) -> None:
        with suppress(ConnectionError):
            connection = await tls_context.dial(
                address, tls_context.host_context(None), IdleConnection
            )
            connection.send(WrongAuthority(self.membership.name))
            connection.close()

    def _remember(self, address: str) -> None:
        """The number that worked is tried first from now on, so no name need be looked up."""
        self._address, known = address, self.membership.addresses
        if known[0] != address:
            self.membership.addresses = [address, *(it for it in known if it != address)]
            with suppress(OSError):
                self.membership.save(self._home)
