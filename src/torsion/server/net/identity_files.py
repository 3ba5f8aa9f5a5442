"""The files with which a server proves who it is, and finds the cluster's other servers."""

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
    """A file with a key and its certificate, which is replaced halfway through their lifetime.

    Until then a restart keeps the file. Otherwise a server whose clock had gone back would issue
    itself a certificate that has already expired.
    """

    def __init__(self, path: str, server_id: str, issue: Callable[[Authority, str], bytes]) -> None:
        self.path = path
        self._server_id = server_id
        self._issue = issue
        self._issuer = b""  # The CA certificate against which the file was last checked.
        self._renew_at = 0.0
        self._logged_failure = ""

    def renew_if_due(self, authority: Authority) -> bool:
        """Replaces the file if that is due, and returns whether it did."""
        if authority.certificate != self._issuer:
            self._read_renewal_time(authority)
        if time.time() < self._renew_at:
            return False
        try:
            write_whole(self.path, self._issue(authority, self._server_id))
        except OSError as error:
            failure = describe_error(error)
            if failure != self._logged_failure:
                log.warning("cannot renew this server's certificate: %s", failure)
                self._logged_failure = failure
            return False
        self._read_renewal_time(authority)
        return True

    def _read_renewal_time(self, authority: Authority) -> None:
        self._issuer = authority.certificate
        self._renew_at = 0.0
        with suppress(OSError, ValueError):
            self._renew_at = authority.renewal_time(Path(self.path).read_bytes(), self._server_id)


def certify_own_node(state_dir: StateDirectory, authority: Authority) -> None:
    """Gives the node in a server's state directory a new certificate, if the CA was replaced.

    That node therefore needs no token to join again. Like any host's certificate, the new one is
    accepted only while the store has its key.
    """
    if "node" not in state_dir.roles():
        return
    try:
        membership = cluster_membership.Membership.load(state_dir)
        if authority.succeeds(membership.authority.encode()):
            public_key = public_key_of(cluster_membership.stored_key(state_dir))
            certificate = authority.certify_host(membership.name, public_key, LIFETIME_S)
            cluster_membership.store_certificate(state_dir, certificate)
            membership.authority = authority.certificate.decode()
            membership.save(state_dir)
    except (OSError, ValueError, PbsError) as error:
        log.warning("cannot check the certificate of this host's node: %s", error)


class PeersFile:
    """The file of the other servers' addresses.

    While this server is down, the commands of the state directory's owner go to those addresses.
    """

    def __init__(self, state_dir: StateDirectory) -> None:
        self._path = state_dir.peers
        self._written: bytes | None = None

    def update(self, addresses: Iterable[str]) -> None:
        content = "".join(f"{address}\n" for address in addresses).encode()
        if content != self._written:
            with suppress(OSError):
                write_whole(self._path, content)
                self._written = content
