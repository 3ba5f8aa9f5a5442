"""A host's way to the server: which address answers, and the certificate that it shows there."""

import logging
from collections.abc import Callable
from contextlib import suppress

from torsion.daemon.membership import Membership, store_certificate
from torsion.home import Home
from torsion.wire import tls
from torsion.wire.addresses import format_address
from torsion.wire.connection import Unprompted
from torsion.wire.openings import Distrust

log = logging.getLogger(__name__)


class Uplink:
    def __init__(self, home: Home) -> None:
        self._home = home
        self.membership = Membership.load(home)
        self._context = self.membership.context(home)
        self._unstored: bytes | None = None
        self._address = self.membership.addresses[0]

    async def find_server(self, factory: Callable[[], tls.Dialled]) -> tls.Dialled:
        """Tries each address, looking names up afresh. Raises ConnectionError."""
        failures = []
        for address in list(self.membership.addresses):
            try:
                connection = await tls.dial(address, self._context, factory)
            except ConnectionError as error:
                failures.append(str(error))
                if isinstance(error, tls.Impostor):
                    await self._protest(address)
            else:
                if peer := connection.transport.get_extra_info("peername"):
                    self._remember(format_address(*peer[:2]))
                return connection
        raise ConnectionError("; ".join(failures))

    async def dial(self, factory: Callable[[], tls.Dialled]) -> tls.Dialled:
        """Another connection to where the server was found."""
        return await tls.dial(self._address, self._context, factory)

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

    async def _protest(self, address: str) -> None:
        with suppress(ConnectionError):
            connection = await tls.dial(address, tls.host_context(None), Unprompted)
            connection.send(Distrust(self.membership.name))
            connection.close()

    def _remember(self, address: str) -> None:
        """The number that worked is tried first from now on, so no name need be looked up."""
        self._address, known = address, self.membership.addresses
        if known[0] != address:
            self.membership.addresses = [address, *(it for it in known if it != address)]
            with suppress(OSError):
                self.membership.save(self._home)
