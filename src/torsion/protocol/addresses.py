"""Addresses, and the join tokens that carry them. Bad text raises ValueError."""

import re
from base64 import b32decode, b32encode
from typing import NamedTuple

DEFAULT_PORT = 15001
# The name in the server's certificate, wherever it is. No host's certificate has one.
SERVER_NAME = "server.torsion.invalid"
SECRET_BYTES = 20
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]*))(?::([0-9]{1,5}))?")
_TOKEN = re.compile(r"torsion://([^/]+)/([a-z2-7]{52})/([a-z2-7]{32})")


class JoinToken(NamedTuple):
    addresses: list[str]
    fingerprint: bytes  # SHA-256 of the CA's certificate.
    secret: bytes

    def text(self) -> str:
        parts = (self.fingerprint, self.secret)
        codes = (b32encode(part).decode().rstrip("=").lower() for part in parts)
        return "/".join(("torsion:/", ",".join(self.addresses), *codes))


def parse_token(text: str) -> JoinToken:
    match = _TOKEN.fullmatch(text.strip())
    if not match:
        raise ValueError("this is not a whole token from `torsion token`")
    addresses = [format_address(*parse_address(address)) for address in match[1].split(",")]
    return JoinToken(addresses, b32decode(f"{match[2]}====", True), b32decode(match[3], True))


def parse_address(text: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text)
    if not text or not match or int(match[3] or 0) > 65535:
        raise ValueError(f"{text!r} is not an address such as head:{DEFAULT_PORT}")
    return match[1] or match[2], int(match[3] or DEFAULT_PORT)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def token_name(secrets_digest: bytes) -> str:
    return secrets_digest[:5].hex()
