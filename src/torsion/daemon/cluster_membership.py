"""What a host keeps about the shared cluster that it has joined."""

import ssl
import time

import msgspec

from torsion.daemon.state_directory_setup import write_whole
from torsion.pbs.errors import PbsError
from torsion.protocol.tls import tls_context
from torsion.protocol.tls.server_certificates import ServerCertificate
from torsion.state_directory import StateDirectory

_CERTIFICATE_START = b"-----BEGIN CERTIFICATE-----"


class Membership(msgspec.Struct):
    name: str
    addresses: list[str]  # The server's, in the order in which they are tried.
    authority: str
    standbys: tuple[str, ...] = ()  # Those of the addresses that are not the leader's.
    term: tuple[str, int] = ("", 0)  # Of the last server that it obeyed.
    retired_ids: frozenset[str] = frozenset()  # Of the servers that it must not obey.
    server_issued_at: float = 0.0  # When the certificate of the last one was made.

    @classmethod
    def load(cls, home: StateDirectory) -> "Membership":
        try:
            with open(home.membership, "rb") as file:
                return msgspec.json.decode(file.read(), type=cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise _damaged(home.membership, error) from None

    def save(self, home: StateDirectory) -> None:
        write_whole(home.membership, msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    def why_refused(self, certificate: ServerCertificate) -> str:
        """This host's clock may be wrong, so the last server's certificate must agree with it."""
        return certificate.why_refused(self.retired_ids, min(time.time(), self.server_issued_at))

    def context(self, home: StateDirectory) -> ssl.SSLContext:
        try:
            return tls_context.host_context(self.authority.encode(), home.host_identity)
        except (OSError, ValueError) as error:
            raise _damaged(home.host_identity, error) from None


def stored_key(home: StateDirectory) -> bytes:
    with open(home.host_identity, "rb") as file:
        return file.read().partition(_CERTIFICATE_START)[0]


def store_certificate(home: StateDirectory, certificate: bytes) -> None:
    write_whole(home.host_identity, stored_key(home) + certificate)


def _damaged(path: str, error: Exception) -> PbsError:
    return PbsError(1, f"cannot use {path} ({error})", "run `torsion join` again")
