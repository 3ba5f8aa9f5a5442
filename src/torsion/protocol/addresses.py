"""Parsing and formatting a server's addresses, and the join tokens that carry them.

The parsers raise ValueError for text that is not valid.
"""

import re
from base64 import b32decode, b32encode
from typing import NamedTuple

DEFAULT_PORT = 15001
# Every server's certificate has this DNS name, whatever its host is called. Other hosts'
# certificates have no DNS name.
SERVER_NAME = "server.torsion.invalid"
SECRET_BYTES = 20
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]*))(?::([0-9]{1,5}))?")
_TOKEN = re.compile(r"torsion://([^/]+)/([a-z2-7]{52})/([a-z2-7]{32})")


class JoinToken(NamedTuple):
    """What a new host needs in order to find the server, to trust it, and to be admitted."""

    addresses: list[str]
    fingerprint: bytes  # The SHA-256 of the CA's certificate.
    secret: bytes

    def text(self) -> str:
        addresses = ",".join(self.addresses)
        return f"torsion://{addresses}/{_base32(self.fingerprint)}/{_base32(self.secret)}"


def _base32(data: bytes) -> str:
    return b32encode(data).decode().rstrip("=").lower()


def parse_token(text: str) -> JoinToken:
    match = _TOKEN.fullmatch(text.strip())
    if not match:
        raise ValueError("this is not a whole token from `torsion token`")
    addresses, fingerprint, secret = match.groups()
    return JoinToken(
        addresses=[format_address(*parse_address(address)) for address in addresses.split(",")],
        fingerprint=b32decode(f"{fingerprint}====", casefold=True),
        secret=b32decode(secret, casefold=True),
    )


def parse_address(text: str) -> tuple[str, int]:
    """Splits HOST:PORT or [IPV6]:PORT into its host and port. The port may be left out."""
    match = _ADDRESS.fullmatch(text)
    if text and match:
        ipv6_host, other_host, port_text = match.groups()
        port = int(port_text or DEFAULT_PORT)
        if port <= 65535:
            return ipv6_host or other_host, port
    raise ValueError(f"{text!r} is not an address such as head:{DEFAULT_PORT}")


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def token_name(secret_digest: bytes) -> str:
    """Returns the short name under which a token is listed and revoked."""
    return secret_digest[:5].hex()
