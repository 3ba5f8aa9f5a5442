"""What a server's certificate says, and whether it still counts."""

import ssl
import time
from collections.abc import Collection
from typing import Any, NamedTuple

LIFETIME_S = 90 * 24 * 3600
# OpenSSL's X509_V_FLAG_NO_CHECK_TIME. Torsion checks dates itself, so that it can say why it
# refuses, and so that a host that boots with a wrong clock can still reach the server.
NO_CHECK_TIME = 0x200000


class ServerCertificate(NamedTuple):
    server_id: str  # Empty in one from version 0.1.0.
    issued_at: float

    @classmethod
    def of(cls, peer_certificate: dict[str, Any]) -> "ServerCertificate":
        """Takes what `getpeercert` gives for a certificate that the handshake verified."""
        subject = dict(pair for part in peer_certificate["subject"] for pair in part)
        issued_at = ssl.cert_time_to_seconds(peer_certificate["notBefore"])
        return cls(subject.get("serialNumber", ""), issued_at)

    def why_refused(self, retired_ids: Collection[str], now: float) -> str:
        """Empty if it counts. Those of version 0.1.0 claim 100 years, and get no more time."""
        if self.server_id in retired_ids:
            return "its certificate is that of a retired standby server"
        if retired_ids and not self.server_id:
            return "its certificate names no server, so it may be that of a retired one"
        if now > self.issued_at + LIFETIME_S:
            day = time.strftime("%Y-%m-%d", time.gmtime(self.issued_at + LIFETIME_S))
            return f"its server certificate expired on {day}; check that server's clock"
        return ""
