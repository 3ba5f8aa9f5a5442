"""Letting hosts join the cluster with tokens, and deciding whether a host still belongs to it.

A host is identified by its key. Its network address decides nothing.
"""

from fnmatch import fnmatchcase
from hashlib import sha256

from msgspec.structs import replace

from torsion.model.settings import Node, Role, Token
from torsion.pbs import acl, attribute_types, errors
from torsion.pbs.escaping import one_line
from torsion.protocol.addresses import token_name
from torsion.protocol.api_types import Finding
from torsion.protocol.handshake import Join
from torsion.protocol.replies import Done, Joined, Problem, Reply, Retry
from torsion.protocol.requests import MakeToken, RevokeToken
from torsion.rules import permissions
from torsion.rules.admin import api_tokens
from torsion.rules.events import Caller, CertificateIdentity, JoinRequested, LogNotice, SendReply
from torsion.rules.nodes import node_state
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import HostRefusal, LiveNode

_MAX_TOKENS = 10_000
_MAX_NAME_CHARACTERS = 64
_KEEP_REFUSALS_S = 3600.0
# Whoever tries a spent token within this time is told that it is spent, and not that it is unknown.
_KEEP_SPENT_TOKENS_S = 7 * 24 * 3600.0
# A host that is alive finds a restarted server within this time.
RECONNECT_WITHIN_S = 10.0


# Join tokens.


def make_token(cluster: Cluster, caller: Caller, request: MakeToken) -> Done:
    permissions.require(caller, manager=True)
    if not cluster.server.shared:
        cause = "a personal cluster takes no other hosts; make a shared one with `torsion init`"
        raise errors.refusal(errors.BAD_REQUEST, cause)
    if request.role is Role.STANDBY and not cluster.servers:
        cause = "a standby needs the store on PostgreSQL; see `torsion migrate-store`"
        raise errors.refusal(errors.BAD_REQUEST, cause)
    if len(cluster.tokens) >= _MAX_TOKENS:
        raise errors.refusal(errors.BAD_REQUEST, f"there are {_MAX_TOKENS} tokens; revoke some")
    token = Token(
        name=token_name(request.digest),
        digest=request.digest,
        role=request.role,
        names=request.names,
        rejoin=request.rejoin,
        uses=request.uses,
        expires_at=None if request.lifetime_s is None else cluster.now.wall + request.lifetime_s,
        made_by=f"{caller.user}@{caller.host}",
    )
    _save_token(cluster, token)
    cluster.effects.append(LogNotice(f"token {token.name} was made by {token.made_by}"))
    return Done()


def revoke_token(cluster: Cluster, caller: Caller, request: RevokeToken) -> Done:
    permissions.require(caller, manager=True)
    if request.name not in cluster.tokens:
        raise errors.refusal(errors.BAD_REQUEST, f"there is no token {request.name[:80]!r}")
    _delete_token(cluster, request.name)
    cluster.effects.append(LogNotice(f"token {request.name} was revoked by {caller.user}"))
    return Done()


def why_spent(token: Token, now: float) -> str:
    """Returns "is used up" or "has expired", or an empty text if the token can still be used."""
    if token.uses == 0:
        return "is used up"
    if token.expires_at is not None and now > token.expires_at:
        return "has expired"
    return ""


def expire(cluster: Cluster) -> None:
    """Forgets old refusals, and the tokens that have long been spent."""
    for name, refusal in list(cluster.hosts.refusals.items()):
        if cluster.now.uptime - refusal.at > _KEEP_REFUSALS_S:
            cluster.hosts.refusals.discard(name)
    for name, token in list(cluster.tokens.items()):
        if token.expires_at and cluster.now.trusted > token.expires_at + _KEEP_SPENT_TOKENS_S:
            _delete_token(cluster, name)


def _use_token(cluster: Cluster, token: Token, log_text: str) -> None:
    if token.uses is not None:
        used = replace(token, uses=token.uses - 1)
        if used.uses == 0 and used.expires_at is None:
            used = replace(used, expires_at=cluster.now.wall)  # This lets `expire` remove it.
        _save_token(cluster, used)
    cluster.effects.append(LogNotice(f"{log_text} with token {token.name}"))


def _save_token(cluster: Cluster, token: Token) -> None:
    cluster.tokens[token.name] = token
    cluster.changes.tokens[token.name] = token


def _delete_token(cluster: Cluster, name: str) -> None:
    del cluster.tokens[name]
    cluster.changes.tokens[name] = None


# Joining. Each check raises ValueError with the reason for refusing the host.


def enrol(cluster: Cluster, event: JoinRequested) -> None:
    """Answers a host that asks to join as a node, as a login host or as a standby server."""
    reply: Reply
    try:
        reply = _join(cluster, event)
    except ValueError as error:
        note_refusal(cluster, event.request.name, event.address, str(error))
        reply = Problem(1, "the server refused this host", str(error))
    cluster.effects.append(SendReply(event.client, reply))


def _join(cluster: Cluster, event: JoinRequested) -> Reply:
    request = event.request
    digest = sha256(request.secret).digest()
    token = cluster.tokens.get(token_name(digest))
    if token is None or token.digest != digest:
        raise ValueError("its token was revoked, or was never made by this cluster")
    name = attribute_types.name(request.name)
    if len(name) > _MAX_NAME_CHARACTERS:
        raise ValueError(f"a host's name has at most {_MAX_NAME_CHARACTERS} characters")
    if not request.standby:
        return _join_host(cluster, event, token, name)
    _check_token(cluster, token, request)
    _use_token(cluster, token, f"the standby server {name} joined from {event.address}")
    return Joined()


def _join_host(cluster: Cluster, event: JoinRequested, token: Token, name: str) -> Reply:
    """Admits a node or a login host, which may be new or may be defined already."""
    request = event.request
    host = cluster.hosts.get(name)
    record = host.record if host else Node(name, submit_only=request.submit_only)
    record = replace(record, np=request.slots or record.np)
    is_connected = host is not None and host.connection_id is not None
    has_new_key = record.key != event.key

    if host and not has_new_key and record.joined_with == token.name:
        _check_role(request, record)
        # The token may be spent by now, but the host missed the first answer, or else it has a
        # valid certificate anyway.
        if record.hardware is None or is_connected:
            node_state.save(cluster, record)
            return Joined()

    _check_token(cluster, token, request)
    _check_role(request, record)
    if host and has_new_key:
        _check_may_take_name(token, request, host)
        if _may_yet_reconnect(cluster, host):
            return Retry(f"the server has just started, and {name} may yet prove to be live")

    if has_new_key:
        # A deleted host may come back with its old key, but its API tokens must not come back.
        api_tokens.revoke_made_on(cluster, name)
    if host and record.must_rejoin:
        host.heard_at = cluster.now.uptime  # Until now it was refused, which is not silence.
    record = replace(
        record,
        key=event.key,
        joined_with=token.name,
        must_rejoin=False,
        hardware=record.hardware if is_connected else None,
    )
    node_state.save(cluster, record)
    cluster.hosts.refusals.discard(name)
    _use_token(cluster, token, f"{name} joined from {event.address}")
    return Joined()


def _may_yet_reconnect(cluster: Cluster, host: LiveNode) -> bool:
    """Whether the host may be alive, but has not had time to find a server that just started."""
    record = host.record
    has_connected_before = record.key and record.hardware
    if not has_connected_before or host.seen or record.must_rejoin:
        return False
    return cluster.now.uptime - cluster.started_at < RECONNECT_WITHIN_S


def _check_token(cluster: Cluster, token: Token, request: Join) -> None:
    """Checks that the token is still valid, and allows the role and the name that are asked for."""
    name, server = request.name, cluster.server
    if spent := why_spent(token, cluster.now.wall):
        raise ValueError(f"token {token.name} {spent}; make another with `torsion token`")
    if request.standby != (token.role is Role.STANDBY):
        raise ValueError(
            "a standby, and nothing else, joins with --listen and a token made with --standby"
        )
    other_role = Role.NODE if request.submit_only else Role.LOGIN
    if token.role is other_role:
        raise ValueError(f"token {token.name} is only for the role {token.role}")
    patterns = token.names.split(",")
    if not any(fnmatchcase(name, pattern) for pattern in patterns):
        raise ValueError(f"token {token.name} is only for the names {token.names}")
    has_rights = acl.names_host((*server.managers, *server.operators, *server.acl_roots), name)
    if has_rights and name not in patterns and name != server.name:
        raise ValueError(f"{name} has special rights, so it needs a token made with --names {name}")


def _check_may_take_name(token: Token, request: Join, host: LiveNode) -> None:
    """Checks that a host with a new key may take the place of one that is defined already."""
    name = request.name
    if host.connection_id is not None:
        raise ValueError(f"a live host is called {name}; choose another name with --name")
    if host.record.key is not None and not token.rejoin:
        remedy = f"if this is that host, use a token from `torsion token --rejoin {name}`"
        raise ValueError(f"a host called {name} has joined before; {remedy}")


def _check_role(request: Join, record: Node) -> None:
    if record.submit_only != request.submit_only:
        role = "a login host" if record.submit_only else "a node"
        raise ValueError(f"{record.name} is {role}; to change that, delete it with qmgr first")


# Refusing hosts.


def why_refused(cluster: Cluster, identity: CertificateIdentity) -> str:
    """Says why a host's certificate is not valid now. The text is empty if it is valid."""
    if cause := why_unknown(cluster, identity.name, identity.key):
        return cause
    if cluster.now.wall > identity.expires_at:
        return "its certificate has expired; join again with a new token"
    return ""


def why_unknown(cluster: Cluster, name: str, key: bytes | None) -> str:
    """Says why a key is no longer that of the named host. The text is empty if it still is."""
    host = cluster.hosts.get(name)
    if host is None:
        return f"its certificate was revoked when {name} was deleted; join again with a new token"
    if host.record.key is None:
        return "its certificate was revoked; join again with a new token"
    if host.record.key != key:
        return f"its certificate was revoked when another host joined as {name}"
    return ""


def rejoin_finding(host: LiveNode) -> Finding:
    """Returns what `torsion doctor` says about a host that must join again."""
    option = " --submit-only" if host.record.submit_only else ""
    cause = "it has yet to join again since the certificate authority was replaced"
    remedy = f"run `torsion join TOKEN{option}` on it, with a token from `torsion token`"
    return Finding(True, host.record.name, cause, remedy)


def note_refusal(cluster: Cluster, name: str, address: str, cause: str) -> None:
    """Remembers why a host was refused, and logs that unless the cause is the same as last time."""
    name = one_line(name)
    earlier = cluster.hosts.refusals.get(name)
    cluster.hosts.refusals.put(name, HostRefusal(cluster.now.uptime, address, cause))
    if earlier is None or earlier.cause != cause:
        cluster.effects.append(LogNotice(describe_refusal(cluster, name), warning=True))


def describe_refusal(cluster: Cluster, name: str) -> str:
    refusal = cluster.hosts.refusals[name]
    origin = f" from {refusal.address}" if refusal.address not in ("", name) else ""
    return f"refused {name}{origin}: {refusal.cause}"
