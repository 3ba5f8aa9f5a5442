"""Keeping revoked hosts, tokens and servers revoked when an older backup is restored.

A backup still trusts whatever was revoked after it was taken. So the server notes what each commit
revokes in a record outside the store, and a restore revokes those things again.
"""

from typing import NamedTuple

from msgspec.structs import replace

from torsion.model.changes import Changes, Snapshot
from torsion.model.revocations import HostKey, Revocations
from torsion.model.settings import ApiToken, Node, RetiredServer, Server, Token


class Trusted:
    """The hosts, tokens and servers that a store accepts, kept so as to notice each revocation."""

    def __init__(
        self, server: Server, nodes: list[Node], tokens: list[Token], api_tokens: list[ApiToken]
    ) -> None:
        self._retired_servers = server.retired_servers
        self._keys = {node.name: node.key for node in nodes if node.key}
        self._token_uses = {token.name: token.uses for token in tokens}
        self._api_tokens = {token.name: token for token in api_tokens}

    def follow(self, changes: Changes) -> Revocations | None:
        """Takes in one commit's changes, and returns what they revoke and which hosts they admit.

        It returns None at once for the usual commit, which touches no host, token or standby.
        """
        retired = changes.server.retired_servers if changes.server else self._retired_servers
        retires_servers = retired != self._retired_servers
        if not (retires_servers or changes.nodes or changes.tokens or changes.api_tokens):
            return None
        found = Revocations()
        if retires_servers:
            found.retired_servers = set(retired) - set(self._retired_servers)
            self._retired_servers = retired
        for name, node in changes.nodes.items():
            self._follow_host(name, node, found)
        for name, token in changes.tokens.items():
            self._follow_token(name, token, found)
        for name, api_token in changes.api_tokens.items():
            if api_token:
                self._api_tokens[name] = api_token
            elif revoked := self._api_tokens.pop(name, None):
                found.api_tokens[name] = (revoked.user, revoked.expires_at)
        return found

    def _follow_host(self, name: str, node: Node | None, found: Revocations) -> None:
        old_key = self._keys.get(name)
        new_key = node.key if node else None
        if old_key == new_key:
            return
        if old_key:
            revoked = found.replaced_keys if node else found.deleted_hosts
            revoked.add(HostKey(name, self._keys.pop(name)))
        if new_key:
            self._keys[name] = new_key
            found.readmitted_hosts.add(HostKey(name, new_key))

    def _follow_token(self, name: str, token: Token | None, found: Revocations) -> None:
        """Notes a change in how many uses a join token has left. A deleted token has none."""
        uses = token.uses if token else 0
        old_uses = self._token_uses.pop(name, uses)
        if uses is not None and uses != old_uses:
            found.token_uses[name] = uses
        if token:
            self._token_uses[name] = uses


class RevokedAgain(NamedTuple):
    """What a backup still trusted, and a restore has revoked again."""

    deleted_hosts: list[str]
    keyless_hosts: list[str]  # These hosts are still defined, but must join again.
    tokens: list[str]
    api_tokens: list[ApiToken]
    servers: list[RetiredServer]


def revoke_again(snapshot: Snapshot, changes: Changes, known: Revocations) -> RevokedAgain:
    """Adds to `changes` the known revocations that the backup in `snapshot` lacks."""
    deleted_hosts, keyless_hosts = _revoke_hosts(snapshot, changes, known)
    tokens = _revoke_join_tokens(snapshot, changes, known)
    api_tokens = _revoke_api_tokens(snapshot, changes, known, {*deleted_hosts, *keyless_hosts})
    servers = _retire_servers(snapshot, changes, known)
    return RevokedAgain(deleted_hosts, keyless_hosts, tokens, api_tokens, servers)


def replace_authority(snapshot: Snapshot, changes: Changes, authority: bytes) -> list[str]:
    """Adds a new certificate authority to `changes`, and returns the hosts that must join again.

    The hosts keep their settings and their runs. Every token is revoked, because whoever had the
    old authority's key could have made or read it.
    """
    changes.authority = authority
    changes.tokens.update(dict.fromkeys(token.name for token in snapshot.tokens))
    changes.api_tokens.update(dict.fromkeys(token.name for token in snapshot.api_tokens))
    names = []
    for stored in snapshot.nodes:
        node = changes.nodes.get(stored.name, stored)
        if node and node.key:
            changes.nodes[node.name] = replace(node, must_rejoin=True, silence_s=None)
            names.append(node.name)
    return sorted(names)


def _revoke_hosts(
    snapshot: Snapshot, changes: Changes, known: Revocations
) -> tuple[list[str], list[str]]:
    """Returns the names of the hosts that it deletes, and of those that only lose their keys."""
    # Other records name these hosts, so only a running server can delete them.
    in_use = {allocation.node for run in snapshot.runs for allocation in run.allocations}
    in_use |= {deletion.node for deletion in snapshot.pending_deletions}
    deleted = []
    keyless = []
    for stored in sorted(snapshot.nodes, key=lambda node: node.name):
        if stored.key is None:
            continue
        host = HostKey(stored.name, stored.key)
        if not known.has_host(host):
            continue
        if host in known.deleted_hosts and host.name not in in_use:
            changes.nodes[host.name] = None
            deleted.append(host.name)
        else:
            node = changes.nodes.get(host.name) or stored
            changes.nodes[host.name] = replace(node, key=None, must_rejoin=False)
            keyless.append(host.name)
    return deleted, keyless


def _revoke_join_tokens(snapshot: Snapshot, changes: Changes, known: Revocations) -> list[str]:
    """Takes away the uses that tokens have had since the backup. Returns those left with none."""
    revoked = []
    for token in snapshot.tokens:
        uses_left = known.token_uses.get(token.name)
        if uses_left == 0 and token.uses != 0:
            changes.tokens[token.name] = None
            revoked.append(token.name)
        elif uses_left and token.uses is not None and uses_left < token.uses:
            changes.tokens[token.name] = replace(token, uses=uses_left)
    return revoked


def _revoke_api_tokens(
    snapshot: Snapshot, changes: Changes, known: Revocations, revoked_hosts: set[str]
) -> list[ApiToken]:
    revoked = []
    for token in snapshot.api_tokens:
        if known.has_api_token(token) or token.via in revoked_hosts:
            changes.api_tokens[token.name] = None
            revoked.append(token)
    return revoked


def _retire_servers(
    snapshot: Snapshot, changes: Changes, known: Revocations
) -> list[RetiredServer]:
    server = changes.server or snapshot.server
    retired_since = known.retired_servers - set(server.retired_servers)
    retired = sorted(retired_since, key=lambda standby: standby.host)
    changes.server = replace(server, retired_servers=(*server.retired_servers, *retired))
    return retired
