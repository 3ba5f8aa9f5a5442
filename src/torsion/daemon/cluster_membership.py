"""What a host stores about the shared cluster that it has joined, and its own certificate."""

import ssl
import time

import msgspec

from torsion.daemon.durable_files import write_whole
from torsion.pbs.errors import PbsError
from torsion.protocol.tls import tls_context
from torsion.protocol.tls.server_certificates import ServerCertificate
from torsion.state_directory import StateDirectory

_CERTIFICATE_START = b"-----BEGIN CERTIFICATE-----"


class Membership(msgspec.Struct):
    """This host's name in its cluster, and how it finds and trusts the server.

    The fields are stored by name, in mom_priv/membership.json.
    """

    name: str
    addresses: list[str]  # The servers' addresses, in the order in which they are tried.
    authority: str  # The certificate of the cluster's CA, as PEM.
    standbys: tuple[str, ...] = ()  # The addresses that are not the leader's.
    # The store's incarnation and the leader's epoch, from the last server that this host obeyed.
    term: tuple[str, int] = ("", 0)
    retired_ids: frozenset[str] = frozenset()  # The servers that this host must not obey.
    server_issued_at: float = 0.0  # When the last server's certificate was issued.

    @classmethod
    def load(cls, state_dir: StateDirectory) -> "Membership":
        try:
            with open(state_dir.membership, "rb") as file:
                return msgspec.json.decode(file.read(), type=cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise _unusable_file(state_dir.membership, error) from None

    def save(self, state_dir: StateDirectory) -> None:
        write_whole(state_dir.membership, msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    def why_refused(self, certificate: ServerCertificate) -> str:
        """Returns why this host must not trust a server with this certificate, or else ""."""
        # This host's clock may be ahead, so only as much time counts as the last server's
        # certificate confirms.
        confirmed_time = min(time.time(), self.server_issued_at)
        return certificate.why_refused(self.retired_ids, confirmed_time)

    def context(self, state_dir: StateDirectory) -> ssl.SSLContext:
        """Returns a TLS context that presents this host's certificate and trusts only the CA."""
        try:
            return tls_context.host_context(self.authority.encode(), state_dir.host_identity)
        except (OSError, ValueError) as error:
            raise _unusable_file(state_dir.host_identity, error) from None


def stored_key(state_dir: StateDirectory) -> bytes:
    """Returns this host's private key, as PEM."""
    with open(state_dir.host_identity, "rb") as file:
        return file.read().partition(_CERTIFICATE_START)[0]


def store_certificate(state_dir: StateDirectory, certificate: bytes) -> None:
    """Replaces this host's certificate, and keeps its private key."""
    write_whole(state_dir.host_identity, stored_key(state_dir) + certificate)


def _unusable_file(path: str, error: Exception) -> PbsError:
    return PbsError(1, f"cannot use {path} ({error})", "run `torsion join` again")
