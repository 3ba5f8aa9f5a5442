"""Reading a server's certificate, and deciding whether a host should still accept it."""

import ssl
import time
from collections.abc import Collection
from itertools import chain
from typing import Any, NamedTuple

LIFETIME_S = 90 * 24 * 3600
# OpenSSL's X509_V_FLAG_NO_CHECK_TIME. Torsion checks dates itself, so that it can say why it
# refuses, and so that a host that boots with a wrong clock can still reach the server.
NO_CHECK_TIME = 0x200000


class ServerCertificate(NamedTuple):
    """The facts in a server's certificate that a host checks after the TLS handshake."""

    server_id: str  # Empty in a certificate from version 0.1.0.
    issued_at: float

    @classmethod
    def of(cls, peer_certificate: dict[str, Any]) -> "ServerCertificate":
        """Reads what `getpeercert` returns for a certificate that the handshake has verified."""
        subject = dict(chain.from_iterable(peer_certificate["subject"]))
        issued_at = ssl.cert_time_to_seconds(peer_certificate["notBefore"])
        return cls(subject.get("serialNumber", ""), issued_at)

    def why_refused(self, retired_ids: Collection[str], now: float) -> str:
        """Returns why the certificate is refused, or an empty string if it is accepted.

        Certificates from version 0.1.0 claim to last 100 years, but expire after `LIFETIME_S` too.
        """
        if self.server_id in retired_ids:
            return "its certificate is that of a retired standby server"
        if retired_ids and not self.server_id:
            return "its certificate names no server, so it may belong to a retired standby"
        expires_at = self.issued_at + LIFETIME_S
        if now > expires_at:
            day = time.strftime("%Y-%m-%d", time.gmtime(expires_at))
            return f"its server certificate expired on {day}; check that server's clock"
        return ""
