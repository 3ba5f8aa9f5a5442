"""Connecting to the server of a shared cluster, and keeping up with its addresses and leaders."""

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

_MAX_ADDRESSES = 32
_PAUSE_BETWEEN_LEADER_SEARCHES_S = 1.0


class ServerDialer:
    """Opens TLS connections to the leading server, and keeps this host's Membership up to date."""

    def __init__(self, state_dir: StateDirectory) -> None:
        self._state_dir = state_dir
        self.membership = Membership.load(state_dir)
        self._ssl_context = self.membership.context(state_dir)
        self._address = self.membership.addresses[0]  # Where the server last answered.
        self._server_issued_at = self.membership.server_issued_at
        self._unstored_certificate: bytes | None = None
        self._leader_search: asyncio.Task[None] | None = None

    async def connect(self, connection: Connection) -> None:
        """Opens the control connection at whichever address answers, or raises ConnectionError."""
        failures: dict[str, ConnectionError] = {}
        opened = await self._dial_known_addresses(failures)
        for address, error in failures.items():
            if isinstance(error, tls_context.WrongServer) and not self._reload_ca():
                await self._report_wrong_ca(address)
        if opened is None or opened.transport.is_closing():
            raise ConnectionError("; ".join(map(str, failures.values())) or "it hung up")
        if peer := opened.transport.get_extra_info("peername"):
            self._prefer_address(format_address(*peer[:2]))
        certificate = ServerCertificate.of(opened.transport.get_extra_info("peercert"))
        self._server_issued_at = certificate.issued_at
        opened.hand_over(connection)

    async def dial(self) -> Connection:
        """Opens another connection to the address at which the server last answered."""
        return await tls_context.dial(
            self._address, self._ssl_context, IdleConnection, check=self.membership.why_refused
        )

    def update_membership(self, welcome: Welcome) -> bool:
        """Stores what a Welcome says about the servers. Returns whether the leader has changed."""
        membership = self.membership
        before = copy(membership)
        retired = welcome.settings.retired_servers
        retired_addresses = {address for server in retired for address in server.addresses}
        membership.standbys = welcome.settings.standbys
        # A known address that the leader does not list as a standby's is the leader's own.
        known = [address for address in membership.addresses if address not in retired_addresses]
        addresses = dict.fromkeys([self._address, *membership.standbys, *known])
        membership.addresses = list(addresses)[:_MAX_ADDRESSES]
        # No retired server is ever forgotten here, because a restored store may have forgotten it.
        membership.retired_ids |= {server.id for server in retired}
        membership.term = welcome.term
        membership.server_issued_at = self._server_issued_at
        if membership != before:
            with suppress(OSError):
                membership.save(self._state_dir)
        return membership.term != before.term

    def look_for_new_leader(self, connection: Connection) -> None:
        """Tries the standbys in the background, and aborts the connection if one of them answers.

        Only a leader listens, so an answer means that the connection is to a server that failed.
        """
        is_searching = self._leader_search is not None and not self._leader_search.done()
        if self.membership.standbys and not is_searching:
            self._leader_search = asyncio.create_task(self._try_standbys(connection))

    def renew_certificate(self, certificate: bytes) -> None:
        self._unstored_certificate = certificate
        self.store_renewed_certificate()

    def store_renewed_certificate(self) -> None:
        """Stores a renewed certificate. This is called periodically, in case the disk was full."""
        if self._unstored_certificate:
            with suppress(OSError):
                store_certificate(self._state_dir, self._unstored_certificate)
                self._ssl_context = self.membership.context(self._state_dir)
                self._unstored_certificate = None
                log.info("renewed this host's certificate")

    async def _dial_known_addresses(
        self, failures: dict[str, ConnectionError]
    ) -> Connection | None:
        """Returns the first connection that opens, and adds each failed address to `failures`."""
        membership = self.membership
        # Addresses are tried together only if there are several servers, as handshakes are costly.
        if membership.standbys:
            batches = [membership.addresses]
        else:
            batches = [[address] for address in membership.addresses]
        for batch in batches:
            found = await tls_context.dial_any(
                batch, self._ssl_context, failures.__setitem__, membership.why_refused
            )
            if found:
                _, opened = found
                return opened
        return None

    async def _try_standbys(self, connection: Connection) -> None:
        membership = self.membership
        found = await tls_context.dial_any(
            membership.standbys, self._ssl_context, lambda *_: None, membership.why_refused
        )
        if found:
            address, probe = found
            probe.abort()
            self._prefer_address(address)
            connection.abort()
        await asyncio.sleep(_PAUSE_BETWEEN_LEADER_SEARCHES_S)

    def _reload_ca(self) -> bool:
        """Loads a new CA, if a server in this state directory wrote one. Returns whether it did."""
        with suppress(OSError, PbsError):
            stored = Membership.load(self._state_dir)
            if stored.authority != self.membership.authority:
                self._ssl_context = stored.context(self._state_dir)
                self.membership.authority = stored.authority
                return True
        return False

    async def _report_wrong_ca(self, address: str) -> None:
        """Tells the server at this address that this host does not trust its certificate."""
        with suppress(ConnectionError):
            connection = await tls_context.dial(
                address, tls_context.host_context(None), IdleConnection
            )
            connection.send(WrongAuthority(self.membership.name))
            connection.close()

    def _prefer_address(self, address: str) -> None:
        """Puts the address that worked first, so that the next attempt needs no name look-up."""
        self._address = address
        known = self.membership.addresses
        if known[0] != address:
            self.membership.addresses = [address, *(other for other in known if other != address)]
            with suppress(OSError):
                self.membership.save(self._state_dir)
