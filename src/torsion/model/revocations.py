"""The hosts, tokens and authorities that have been revoked.

This record is kept outside the store, so that restoring an old backup revives none of them.
"""

from collections import defaultdict
from typing import NamedTuple

from msgspec import Struct

from torsion.model.settings import ApiToken, RetiredServer

_MAX_API_TOKENS_PER_USER = 1000


class HostKey(NamedTuple):
    """A host's identity."""

    name: str
    key: bytes  # The digest of its public key.


class Revocations(Struct, omit_defaults=True):
    """What has been revoked. It names each thing by key or id, so it suits a backup of any age."""

    began_at: float | None = None  # When the record was started.
    unreadable_lines: int = 0  # How many lines of the record's file are damaged.
    deleted_hosts: set[HostKey] = set()
    replaced_keys: set[HostKey] = set()
    readmitted_hosts: set[HostKey] = set()  # A host that joins again keeps its key.
    token_uses: dict[str, int] = {}  # By join token: the uses that are left, or 0 if revoked.
    api_tokens: dict[str, tuple[str, float]] = {}  # By id: its user, and when it expires.
    # By user: a time. Each of the user's API tokens that expires by then counts as revoked.
    api_token_cutoffs: dict[str, float] = {}
    retired_servers: set[RetiredServer] = set()
    authorities: set[bytes] = set()  # The fingerprints of the CAs that were replaced.

    def add(self, later: "Revocations") -> None:
        """Merges a later record into this one."""
        self.began_at = self.began_at or later.began_at
        self.unreadable_lines += later.unreadable_lines
        self.deleted_hosts -= later.readmitted_hosts
        self.replaced_keys -= later.readmitted_hosts
        self.deleted_hosts |= later.deleted_hosts
        self.replaced_keys |= later.replaced_keys
        for name, uses in later.token_uses.items():
            self.token_uses[name] = min(uses, self.token_uses.get(name, uses))
        self.api_tokens |= later.api_tokens
        for user, cutoff in later.api_token_cutoffs.items():
            self._raise_cutoff(user, cutoff)
        self.retired_servers |= later.retired_servers
        self.authorities |= later.authorities

    def has_host(self, host: HostKey) -> bool:
        return host in self.deleted_hosts or host in self.replaced_keys

    def has_api_token(self, token: ApiToken) -> bool:
        cutoff = self.api_token_cutoffs.get(token.user, 0.0)
        return token.name in self.api_tokens or token.expires_at <= cutoff

    def shorten(self) -> None:
        """Replaces each user's earliest-expiring API tokens by a cutoff, if there are too many.

        Any user can make and revoke tokens without end, so the record needs this bound.
        """
        by_user = defaultdict(list)
        for name, (user, expires_at) in self.api_tokens.items():
            by_user[user].append((expires_at, name))
        for user, tokens in by_user.items():
            for expires_at, name in sorted(tokens)[:-_MAX_API_TOKENS_PER_USER]:
                self._raise_cutoff(user, expires_at)
                del self.api_tokens[name]

    def _raise_cutoff(self, user: str, cutoff: float) -> None:
        self.api_token_cutoffs[user] = max(cutoff, self.api_token_cutoffs.get(user, cutoff))
