"""Session tokens, which are all that a browser is given to keep.

A browser hands what it keeps to whatever listens on that port next. So it gets an API token only
encrypted, under a key that exists in this process's memory and ends with it.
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
    def __init__(self) -> None:
        self._cipher = AESGCM(AESGCM.generate_key(256))

    def begin(self, api_token: str) -> str:
        """Returns a session token. It shows its API token's id, by which it can be revoked."""
        secret, nonce = api_token.encode(), os.urandom(_NONCE_BYTES)
        encrypted = nonce + self._cipher.encrypt(nonce, secret, None)
        return f"{_PREFIX}{token_name(sha256(secret).digest())}_{encrypted.hex()}"

    def api_token(self, token: str) -> str:
        """Decrypts a session token. Any other token is returned as it is."""
        if not token.startswith(_PREFIX):
            return token
        try:
            encrypted = bytes.fromhex(token.rpartition("_")[2])
            nonce, ciphertext = encrypted[:_NONCE_BYTES], encrypted[_NONCE_BYTES:]
            return self._cipher.decrypt(nonce, ciphertext, None).decode()
        except (InvalidTag, ValueError):
            cause = "it is from a `torsion web` that has stopped; sign in again"
            raise errors.refusal(errors.BAD_TOKEN, cause) from None


def api_token_id(token: str) -> str | None:
    """The id of a session token's API token, or None if this is no session token."""
    return token.split("_")[1] if token.startswith(_PREFIX) else None
