"""Finding what a change of the store revokes, and revoking it again in a restored backup."""

from typing import NamedTuple

from msgspec.structs import replace

from torsion.model.changes import Changes, Snapshot
from torsion.model.revocations import HostKey, Revocations
from torsion.model.settings import ApiToken, Node, RetiredServer, Server, Token


class Trusted:
    """The hosts, tokens and servers that a store accepts."""

    def __init__(
        self, server: Server, nodes: list[Node], tokens: list[Token], api_tokens: list[ApiToken]
    ) -> None:
        self._retired_servers = server.retired_servers
        self._keys = {node.name: node.key for node in nodes if node.key}
        self._token_uses = {token.name: token.uses for token in tokens}
        self._api_tokens = {token.name: token for token in api_tokens}

    def follow(self, changes: Changes) -> Revocations | None:
        """Applies the changes, and returns what they revoke and which hosts they admit."""
        server = changes.server
        retires = server is not None and server.retired_servers != self._retired_servers
        if not (retires or changes.nodes or changes.tokens or changes.api_tokens):
            return None
        found = Revocations()
        if server and retires:
            found.retired_servers = set(server.retired_servers) - set(self._retired_servers)
            self._retired_servers = server.retired_servers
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
        old_key, new_key = self._keys.get(name), node.key if node else None
        if old_key == new_key:
            return
        if old_key:
            revoked = found.replaced_keys if node else found.deleted_hosts
            revoked.add(HostKey(name, self._keys.pop(name)))
        if new_key:
            self._keys[name] = new_key
            found.readmitted_hosts.add(HostKey(name, new_key))

    def _follow_token(self, name: str, token: Token | None, found: Revocations) -> None:
        uses = token.uses if token else 0
        if uses is not None and uses != self._token_uses.pop(name, uses):
            found.token_uses[name] = uses
        if token:
            self._token_uses[name] = uses


class RevokedAgain(NamedTuple):
    deleted_hosts: list[str]
    keyless_hosts: list[str]  # They are still defined, and must join again.
    tokens: list[str]
    api_tokens: list[ApiToken]
    servers: list[RetiredServer]


def revoke_again(snapshot: Snapshot, changes: Changes, known: Revocations) -> RevokedAgain:
    """Adds to the changes that are to be made to a backup."""
    done = RevokedAgain([], [], [], [], [])
    _revoke_hosts(snapshot, changes, known, done)
    for token in snapshot.tokens:
        left = known.token_uses.get(token.name)
        if left == 0 and token.uses != 0:
            changes.tokens[token.name] = None
            done.tokens.append(token.name)
        elif left and token.uses is not None and left < token.uses:
            changes.tokens[token.name] = replace(token, uses=left)
    revoked_hosts = {*done.deleted_hosts, *done.keyless_hosts}
    for api_token in snapshot.api_tokens:
        if known.has_api_token(api_token) or api_token.via in revoked_hosts:
            changes.api_tokens[api_token.name] = None
            done.api_tokens.append(api_token)
    server = changes.server or snapshot.server
    retired = known.retired_servers - set(server.retired_servers)
    done.servers.extend(sorted(retired, key=lambda standby: standby.host))
    changes.server = replace(server, retired_servers=(*server.retired_servers, *done.servers))
    return done


def replace_authority(snapshot: Snapshot, changes: Changes, authority: bytes) -> list[str]:
    """Returns the hosts that must join again. Their settings and their runs stay.

    Every token goes too, because whoever had the old authority's key could have made or read it.
    """
    changes.authority = authority
    changes.tokens.update(dict.fromkeys(token.name for token in snapshot.tokens))
    changes.api_tokens.update(dict.fromkeys(token.name for token in snapshot.api_tokens))
    names = []
    for stored in snapshot.nodes:
        if (node := changes.nodes.get(stored.name, stored)) and node.key:
            changes.nodes[node.name] = replace(node, must_rejoin=True, silence_s=None)
            names.append(node.name)
    return sorted(names)


def _revoke_hosts(
    snapshot: Snapshot, changes: Changes, known: Revocations, done: RevokedAgain
) -> None:
    # Other records name these hosts, so only the rules can delete them.
    in_use = {allotment.node for run in snapshot.runs for allotment in run.allotments}
    in_use |= {litter.node for litter in snapshot.litter}
    for stored in sorted(snapshot.nodes, key=lambda node: node.name):
        if stored.key is None or not known.has_host(host := HostKey(stored.name, stored.key)):
            continue
        if host in known.deleted_hosts and host.name not in in_use:
            changes.nodes[host.name] = None
            done.deleted_hosts.append(host.name)
        else:
            node = changes.nodes.get(host.name) or stored
            changes.nodes[host.name] = replace(node, key=None, must_rejoin=False)
            done.keyless_hosts.append(host.name)
