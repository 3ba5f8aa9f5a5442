"""Trust that has been withdrawn, in the form in which it is kept outside the store."""

from collections import defaultdict
from typing import NamedTuple

from msgspec import Struct

from torsion.model.settings import ApiToken, RetiredServer

_MOST_API_TOKENS_OF_A_USER = 1000


class HostKey(NamedTuple):
    name: str
    key: bytes  # The digest of its public key.


class Revocations(Struct, omit_defaults=True):
    """Everything is named by its key or id, so it applies to a backup of any age."""

    began_at: float | None = None
    unreadable_lines: int = 0
    deleted_hosts: set[HostKey] = set()
    replaced_keys: set[HostKey] = set()
    readmitted_hosts: set[HostKey] = set()  # A host that joins again keeps its key.
    token_uses: dict[str, int] = {}  # By join token: the uses that are left, or 0 if revoked.
    api_tokens: dict[str, tuple[str, float]] = {}  # By id: its user, and when it expires.
    # By user: every API token that expires by then counts as revoked.
    api_token_cutoffs: dict[str, float] = {}
    retired_servers: set[RetiredServer] = set()
    authorities: set[bytes] = set()  # The fingerprints of those that were replaced.

    def add(self, later: "Revocations") -> None:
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
        """Any user can revoke tokens without end, so each user's earliest give way to a cutoff."""
        by_user = defaultdict(list)
        for name, (user, expires_at) in self.api_tokens.items():
            by_user[user].append((expires_at, name))
        for user, tokens in by_user.items():
            for expires_at, name in sorted(tokens)[:-_MOST_API_TOKENS_OF_A_USER]:
                self._raise_cutoff(user, expires_at)
                del self.api_tokens[name]

    def _raise_cutoff(self, user: str, cutoff: float) -> None:
        self.api_token_cutoffs[user] = max(cutoff, self.api_token_cutoffs.get(user, cutoff))
