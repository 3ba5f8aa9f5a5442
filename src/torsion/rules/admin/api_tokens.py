"""Making, checking and revoking API tokens, with which `torsion web` acts for a user."""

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

_MAX_TOKENS_PER_USER = 100
# Whoever tries an expired token within this time is told that it has expired.
_KEEP_EXPIRED_S = 7 * 24 * 3600


def make(cluster: Cluster, caller: Caller, request: MakeApiToken) -> Done:
    name = token_name(request.digest)
    if caller.token:
        raise errors.refusal(errors.UNAUTHORIZED, "a token cannot make another")
    if name in cluster.api_tokens:
        raise errors.refusal(errors.BAD_REQUEST, "there is a token with that id; make another")
    _stay_within_limit(cluster, caller.user)
    token = ApiToken(
        name=name,
        digest=request.digest,
        user=caller.user,
        uid=caller.uid,
        via=caller.via,
        host_key=_host_key(cluster, caller.via),
        label=one_line(request.label),
        expires_at=cluster.now.wall + request.lifetime_s,
    )
    cluster.api_tokens[name] = token
    cluster.changes.api_tokens[name] = token
    cluster.effects.append(LogNotice(f"API token {name} was made by {caller.title}"))
    return Done()


def revoke(cluster: Cluster, caller: Caller, request: RevokeApiToken) -> Done:
    if not any(token.name == request.name for token in of(cluster, caller)):
        raise errors.refusal(errors.BAD_REQUEST, f"you have no token {request.name[:80]!r}")
    _delete(cluster, request.name)
    cluster.effects.append(LogNotice(f"API token {request.name} was revoked by {caller.title}"))
    return Done()


def revoke_made_on(cluster: Cluster, host: str) -> None:
    """Revokes all the tokens that were made on one host."""
    for token in list(cluster.api_tokens.values()):
        if token.via == host:
            _delete(cluster, token.name)


def of(cluster: Cluster, caller: Caller) -> list[ApiToken]:
    """Returns the tokens that the caller may list and revoke. For a manager, those are all."""
    tokens = cluster.api_tokens.values()
    return [token for token in tokens if caller.manager or token.user == caller.user]


def check(cluster: Cluster, secret: bytes, now: float) -> ApiToken:
    """Returns the token that has this secret, and refuses a token that is not valid."""
    digest = sha256(secret).digest()
    token = cluster.api_tokens.get(token_name(digest))
    if token is None or token.digest != digest:
        cause = "it was revoked, or was never made by this cluster"
    elif token.expires_at < now:
        cause = "it has expired"
    elif token.host_key != _host_key(cluster, token.via):
        cause = f"it was made on {token.via}, which has left the cluster since"
    else:
        return token
    raise errors.refusal(errors.BAD_TOKEN, f"{cause}; make one with `torsion api-token`")


def expire(cluster: Cluster) -> None:
    """Deletes the tokens that expired long ago."""
    for name, token in list(cluster.api_tokens.items()):
        if cluster.now.trusted > token.expires_at + _KEEP_EXPIRED_S:
            _delete(cluster, name)


def _stay_within_limit(cluster: Cluster, user: str) -> None:
    """If the user has too many tokens, deletes an expired one, or else refuses to make another."""
    tokens = [token for token in cluster.api_tokens.values() if token.user == user]
    if len(tokens) < _MAX_TOKENS_PER_USER:
        return
    first_to_expire = min(tokens, key=lambda token: token.expires_at)
    if first_to_expire.expires_at > cluster.now.trusted:
        cause = f"you have {len(tokens)} tokens; see `torsion api-token --list` and `--revoke`"
        raise errors.refusal(errors.BAD_REQUEST, cause)
    _delete(cluster, first_to_expire.name)


def _host_key(cluster: Cluster, name: str) -> bytes | None:
    host = None if name == SERVER_HOST else cluster.hosts.get(name)
    return host.record.key if host else None


def _delete(cluster: Cluster, name: str) -> None:
    del cluster.api_tokens[name]
    cluster.changes.api_tokens[name] = None
