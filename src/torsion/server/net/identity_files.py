"""The files in a server's home with which it reaches other hosts, and proves who it is."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from torsion.daemon import cluster_membership
from torsion.daemon.durable_files import write_whole
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import describe_error
from torsion.protocol.tls.certificates import Authority, public_key_of
from torsion.protocol.tls.server_certificates import LIFETIME_S
from torsion.state_directory import StateDirectory

log = logging.getLogger(__name__)


class IdentityFile:
    """A key and its certificate, which are replaced when half of its life is over.

    Until then a restart keeps them, so a clock that has gone back cannot make an expired one.
    """

    def __init__(self, path: str, server_id: str, issue: Callable[[Authority, str], bytes]) -> None:
        self.path, self._server_id, self._issue = path, server_id, issue
        self._issuer, self._renew_at = b"", 0.0
        self._failure = ""

    def renew_if_due(self, authority: Authority) -> bool:
        """Returns whether the file was replaced."""
        if authority.certificate != self._issuer:
            self._read(authority)
        if time.time() < self._renew_at:
            return False
        try:
            write_whole(self.path, self._issue(authority, self._server_id))
        except OSError as error:
            if (failure := describe_error(error)) != self._failure:
                log.warning("cannot renew this server's certificate: %s", failure)
                self._failure = failure
            return False
        self._read(authority)
        return True

    def _read(self, authority: Authority) -> None:
        self._issuer, self._renew_at = authority.certificate, 0.0
        with suppress(OSError, ValueError):
            self._renew_at = authority.renewal_time(Path(self.path).read_bytes(), self._server_id)


def certify_own_node(home: StateDirectory, authority: Authority) -> None:
    """After the authority was replaced, a node in a server's home needs no token to join again.

    Like any host's, its new certificate counts only while the store has its key.
    """
    if "node" not in home.roles():
        return
    try:
        own = cluster_membership.Membership.load(home)
        if authority.succeeds(own.authority.encode()):
            public_key = public_key_of(cluster_membership.stored_key(home))
            certificate = authority.certify_host(own.name, public_key, LIFETIME_S)
            cluster_membership.store_certificate(home, certificate)
            own.authority = authority.certificate.decode()
            own.save(home)
    except (OSError, ValueError, PbsError) as error:
        log.warning("cannot check the certificate of this home's node: %s", error)


class PeersFile:
    """The other servers' addresses, for the commands of the home's owner while this one is down."""

    def __init__(self, home: StateDirectory) -> None:
        self._path = home.peers
        self._written: bytes | None = None

    def update(self, addresses: Iterable[str]) -> None:
        content = "".join(f"{address}\n" for address in addresses).encode()
        if content != self._written:
            with suppress(OSError):
                write_whole(self._path, content)
                self._written = content
