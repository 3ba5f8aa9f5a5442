"""Session tokens, which are the only tokens that the dashboard stores in a browser.

A browser gives what it has stored to whichever program listens on the same port next. A session
token is therefore an encrypted API token, and the key exists only in this process's memory.
"""

import os
from hashlib import sha256

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from torsion.pbs import errors
from torsion.protocol.addresses import token_name

_PREFIX = "session_"
_NONCE_BYTES = 12


class Sessions:
    """Makes and decrypts session tokens, with a key that lasts as long as this object."""

    def __init__(self) -> None:
        self._cipher = AESGCM(AESGCM.generate_key(256))

    def begin(self, api_token: str) -> str:
        """Returns a session token for an API token.

        The session token contains the API token's id in clear, so that it can be revoked.
        """
        secret = api_token.encode()
        nonce = os.urandom(_NONCE_BYTES)
        encrypted = nonce + self._cipher.encrypt(nonce, secret, None)
        token_id = token_name(sha256(secret).digest())
        return f"{_PREFIX}{token_id}_{encrypted.hex()}"

    def api_token(self, token: str) -> str:
        """Returns the API token within a session token. Any other token is returned unchanged."""
        if not token.startswith(_PREFIX):
            return token
        try:
            encrypted = bytes.fromhex(token.rpartition("_")[2])
            nonce = encrypted[:_NONCE_BYTES]
            ciphertext = encrypted[_NONCE_BYTES:]
            return self._cipher.decrypt(nonce, ciphertext, None).decode()
        except (InvalidTag, ValueError):
            cause = "the token is from a `torsion web` that has stopped; sign in again"
            raise errors.refusal(errors.BAD_TOKEN, cause) from None


def api_token_id(token: str) -> str | None:
    """Returns the id of the API token within a session token, or None for any other token."""
    return token.split("_")[1] if token.startswith(_PREFIX) else None
