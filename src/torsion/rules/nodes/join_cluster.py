"""Tokens, and which hosts belong to the cluster. A host is its key: no address decides anything."""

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

_MOST_TOKENS = 10_000
_KEEP_REFUSALS_S = 3600.0
# So that whoever tries a spent token is told that, and not that it is unknown.
_KEEP_SPENT_TOKENS_S = 7 * 24 * 3600.0
# A host that is alive has found a restarted server by then.
RECONNECT_WITHIN_S = 10.0


def make_token(cluster: Cluster, caller: Caller, request: MakeToken) -> Done:
    permissions.require(caller, manager=True)
    if not cluster.server.shared:
        cause = "a personal cluster takes no other hosts; make a shared one with `torsion init`"
        raise errors.refusal(errors.BAD_REQUEST, cause)
    if request.role is Role.STANDBY and not cluster.servers:
        cause = "a standby needs the store on PostgreSQL; see `torsion migrate-store`"
        raise errors.refusal(errors.BAD_REQUEST, cause)
    if len(cluster.tokens) >= _MOST_TOKENS:
        raise errors.refusal(errors.BAD_REQUEST, f"there are {_MOST_TOKENS} tokens; revoke some")
    name, made_by = token_name(request.digest), f"{caller.user}@{caller.host}"
    expires_at = None if request.lifetime_s is None else cluster.now.wall + request.lifetime_s
    limits = (request.role, request.names, request.rejoin, request.uses, expires_at)
    _save_token(cluster, Token(name, request.digest, *limits, made_by))
    cluster.effects.append(LogNotice(f"token {name} was made by {made_by}"))
    return Done()


def revoke_token(cluster: Cluster, caller: Caller, request: RevokeToken) -> Done:
    permissions.require(caller, manager=True)
    if request.name not in cluster.tokens:
        raise errors.refusal(errors.BAD_REQUEST, f"there is no token {request.name[:80]!r}")
    _forget_token(cluster, request.name)
    cluster.effects.append(LogNotice(f"token {request.name} was revoked by {caller.user}"))
    return Done()


def why_spent(token: Token, now: float) -> str:
    if token.uses == 0:
        return "is used up"
    return "has expired" if token.expires_at is not None and now > token.expires_at else ""


def enrol(cluster: Cluster, event: JoinRequested) -> None:
    reply: Reply
    try:
        reply = _enrol(cluster, event)
    except ValueError as error:
        note_refusal(cluster, event.request.name, event.address, str(error))
        reply = Problem(1, "the server refused this host", str(error))
    cluster.effects.append(SendReply(event.client, reply))


def why_refused(cluster: Cluster, credential: CertificateIdentity) -> str:
    """Empty if the certificate is good now."""
    if cause := why_unknown(cluster, credential.name, credential.key):
        return cause
    if cluster.now.wall > credential.expires_at:
        remedy = "join again with a new token"
        return f"its certificate has expired; {remedy}"
    return ""


def why_unknown(cluster: Cluster, name: str, key: bytes | None) -> str:
    host = cluster.hosts.get(name)
    if host is None:
        return f"its certificate was revoked when {name} was deleted; join again with a new token"
    if host.record.key is None:
        return "its certificate was revoked; join again with a new token"
    if host.record.key != key:
        return f"its certificate was revoked when another host joined as {name}"
    return ""


def rejoin_finding(host: LiveNode) -> Finding:
    name, option = host.record.name, " --submit-only" if host.record.submit_only else ""
    cause = "it has yet to join again since the certificate authority was replaced"
    remedy = f"run `torsion join TOKEN{option}` on it, with a token from `torsion token`"
    return Finding(True, name, cause, remedy)


def note_refusal(cluster: Cluster, name: str, address: str, cause: str) -> None:
    name = one_line(name)
    earlier = cluster.hosts.refusals.get(name)
    cluster.hosts.refusals.put(name, HostRefusal(cluster.now.uptime, address, cause))
    if earlier is None or earlier.cause != cause:
        cluster.effects.append(LogNotice(describe_refusal(cluster, name), warning=True))


def describe_refusal(cluster: Cluster, name: str) -> str:
    refusal = cluster.hosts.refusals[name]
    origin = f" from {refusal.address}" if refusal.address not in ("", name) else ""
    return f"refused {name}{origin}: {refusal.cause}"


def expire(cluster: Cluster) -> None:
    for name, refusal in list(cluster.hosts.refusals.items()):
        if cluster.now.uptime - refusal.at > _KEEP_REFUSALS_S:
            cluster.hosts.refusals.discard(name)
    now = cluster.now.trusted
    for name, token in list(cluster.tokens.items()):
        if token.expires_at and now > token.expires_at + _KEEP_SPENT_TOKENS_S:
            _forget_token(cluster, name)


def _enrol(cluster: Cluster, event: JoinRequested) -> Reply:
    request, digest = event.request, sha256(event.request.secret).digest()
    token = cluster.tokens.get(token_name(digest))
    if token is None or token.digest != digest:
        raise ValueError("its token was revoked, or was never made by this cluster")
    name = attribute_types.name(request.name)
    if len(name) > 64:
        raise ValueError("a host's name has at most 64 characters")
    if request.standby:
        _check_token(cluster, token, request)
        _spend(cluster, token, f"the standby server {name} joined from {event.address}")
        return Joined()
    host = cluster.hosts.get(name)
    record = host.record if host else Node(name, submit_only=request.submit_only)
    record = replace(record, np=request.slots or record.np)
    if host and (record.key, record.joined_with) == (event.key, token.name):
        _check_role(request, record)
        # It did not hear the first answer, or has a good certificate anyway.
        if record.hardware is None or host.link is not None:
            node_state.save(cluster, record)
            return Joined()
    _check_token(cluster, token, request)
    _check_role(request, record)
    if host and record.key != event.key:
        _check_takeover(token, request, host)
        unheard = record.key and record.hardware and not (host.seen or record.must_rejoin)
        if unheard and cluster.now.uptime - cluster.started_at < RECONNECT_WITHIN_S:
            return Retry(f"the server has just started, and {name} may yet prove to be live")
    if record.key != event.key:
        # A host that was deleted comes back with the same key, and its tokens must not.
        api_tokens.revoke_those_of_host(cluster, name)
    if host and record.must_rejoin:
        host.heard_at = cluster.now.uptime  # It was shut out until now, and not silent.
    hardware = record.hardware if host and host.link is not None else None
    record = replace(record, key=event.key, joined_with=token.name, must_rejoin=False)
    node_state.save(cluster, replace(record, hardware=hardware))
    cluster.hosts.refusals.discard(name)
    _spend(cluster, token, f"{name} joined from {event.address}")
    return Joined()


def _spend(cluster: Cluster, token: Token, news: str) -> None:
    if token.uses is not None:
        spent = token.uses == 1 and token.expires_at is None
        expires_at = cluster.now.wall if spent else token.expires_at
        _save_token(cluster, replace(token, uses=token.uses - 1, expires_at=expires_at))
    cluster.effects.append(LogNotice(f"{news} with token {token.name}"))


def _check_token(cluster: Cluster, token: Token, request: Join) -> None:
    name, server = request.name, cluster.server
    if spent := why_spent(token, cluster.now.wall):
        raise ValueError(f"token {token.name} {spent}; make another with `torsion token`")
    if request.standby != (token.role is Role.STANDBY):
        raise ValueError(
            "a standby, and nothing else, joins with --listen and a token made with --standby"
        )
    if token.role is (Role.NODE if request.submit_only else Role.LOGIN):
        raise ValueError(f"token {token.name} is only for the role {token.role}")
    patterns = token.names.split(",")
    if not any(fnmatchcase(name, pattern) for pattern in patterns):
        raise ValueError(f"token {token.name} is only for the names {token.names}")
    granted = acl.names_host((*server.managers, *server.operators, *server.acl_roots), name)
    if granted and name not in patterns and name != server.name:
        raise ValueError(f"{name} has special rights, so it needs a token made with --names {name}")


def _check_takeover(token: Token, request: Join, host: LiveNode) -> None:
    name = request.name
    if host.link is not None:
        raise ValueError(f"a live host is called {name}; choose another name with --name")
    if host.record.key is not None and not token.rejoin:
        remedy = f"if this is that host, use a token from `torsion token --rejoin {name}`"
        raise ValueError(f"a host called {name} has joined before; {remedy}")


def _check_role(request: Join, record: Node) -> None:
    if record.submit_only != request.submit_only:
        role = "a login host" if record.submit_only else "a node"
        raise ValueError(f"{record.name} is {role}; to change that, delete it with qmgr first")


def _save_token(cluster: Cluster, token: Token) -> None:
    cluster.tokens[token.name] = cluster.changes.tokens[token.name] = token


def _forget_token(cluster: Cluster, name: str) -> None:
    del cluster.tokens[name]
    cluster.changes.tokens[name] = None
