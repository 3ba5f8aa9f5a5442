"""Tokens by which a user's rights reach the server through `torsion web`."""

from hashlib import sha256

from torsion.model.job import SERVER_HOST
from torsion.model.settings import ApiToken
from torsion.pbs import errors
from torsion.pbs.escaping import one_line
from torsion.protocol.addresses import token_name
from torsion.protocol.replies import Done
from torsion.protocol.requests import MakeApiToken, RevokeApiToken
from torsion.rules.events import Caller, LogNotice
from torsion.rules.state import Cluster

_MOST_FOR_A_USER = 100
# So that whoever tries an old token is told that it has expired.
_KEEP_EXPIRED_S = 7 * 24 * 3600


def make(cluster: Cluster, caller: Caller, request: MakeApiToken) -> Done:
    now, name = cluster.now.wall, token_name(request.digest)
    if caller.token:
        raise errors.refusal(errors.UNAUTHORIZED, "a token cannot make another")
    if name in cluster.api_tokens:
        raise errors.refusal(errors.BAD_REQUEST, "there is a token with that id; make another")
    own = [it for it in cluster.api_tokens.values() if it.user == caller.user]
    if len(own) >= _MOST_FOR_A_USER:
        if (oldest := min(own, key=lambda it: it.expires_at)).expires_at > cluster.now.trusted:
            cause = f"you have {len(own)} tokens; see `torsion api-token --list` and `--revoke`"
            raise errors.refusal(errors.BAD_REQUEST, cause)
        _forget(cluster, oldest.name)
    origin = (caller.user, caller.uid, caller.via, _key_of(cluster, caller.via))
    token = ApiToken(
        name, request.digest, *origin, one_line(request.label), now + request.lifetime_s
    )
    cluster.api_tokens[name] = cluster.changes.api_tokens[name] = token
    cluster.effects.append(LogNotice(f"API token {name} was made by {caller.title}"))
    return Done()


def revoke(cluster: Cluster, caller: Caller, request: RevokeApiToken) -> Done:
    if not any(it.name == request.name for it in of(cluster, caller)):
        raise errors.refusal(errors.BAD_REQUEST, f"you have no token {request.name[:80]!r}")
    _forget(cluster, request.name)
    cluster.effects.append(LogNotice(f"API token {request.name} was revoked by {caller.title}"))
    return Done()


def revoke_those_of_host(cluster: Cluster, host: str) -> None:
    for token in list(cluster.api_tokens.values()):
        if token.via == host:
            _forget(cluster, token.name)


def of(cluster: Cluster, caller: Caller) -> list[ApiToken]:
    """A manager has a say over everyone's."""
    return [it for it in cluster.api_tokens.values() if caller.manager or it.user == caller.user]


def check(cluster: Cluster, secret: bytes, now: float) -> ApiToken:
    digest = sha256(secret).digest()
    token = cluster.api_tokens.get(token_name(digest))
    if token is None or token.digest != digest:
        cause = "it was revoked, or was never made by this cluster"
    elif token.expires_at < now:
        cause = "it has expired"
    elif token.host_key != _key_of(cluster, token.via):
        cause = f"it was made on {token.via}, which has left the cluster since"
    else:
        return token
    raise errors.refusal(errors.BAD_TOKEN, f"{cause}; make one with `torsion api-token`")


def expire(cluster: Cluster) -> None:
    now = cluster.now.trusted
    for name, token in list(cluster.api_tokens.items()):
        if now > token.expires_at + _KEEP_EXPIRED_S:
            _forget(cluster, name)


def _key_of(cluster: Cluster, via: str) -> bytes | None:
    host = None if via == SERVER_HOST else cluster.hosts.get(via)
    return host.record.key if host else None


def _forget(cluster: Cluster, name: str) -> None:
    del cluster.api_tokens[name]
    cluster.changes.api_tokens[name] = None
