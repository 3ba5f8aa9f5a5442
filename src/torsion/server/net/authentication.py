"""Finding out who is at the other end of a client's connection, and what rights they have."""

import os
import time
from typing import NamedTuple

from msgspec.structs import replace

from torsion.daemon.own_user import own_account
from torsion.daemon.user_lookup import UnknownUser, UserInfo, UserLookup
from torsion.model.job import SERVER_HOST
from torsion.model.settings import ApiToken
from torsion.pbs import errors
from torsion.pbs.escaping import one_line
from torsion.protocol.handshake import ProxiedClient
from torsion.protocol.replies import Problem
from torsion.rules import permissions
from torsion.rules.events import Caller, CertificateIdentity
from torsion.rules.nodes import join_cluster
from torsion.rules.tables.hosts import Incident
from torsion.server.commit.pipeline import Pipeline


class Origin(NamedTuple):
    """Where a request comes from, and who vouches for its uid.

    That is this host's kernel, or a host of the cluster that relays the request, or an API token.
    """

    uid: int
    host_identity: CertificateIdentity | None = None  # The host that relays, unless it is a server.
    proxied: ProxiedClient | None = None  # What that host, or the token, says about the user.
    token: ApiToken | None = None

    @property
    def via(self) -> str:
        """The host that the request counts as coming from."""
        if self.token:
            return self.token.via
        return self.host_identity.name if self.host_identity else SERVER_HOST

    @classmethod
    def from_token(cls, token: ApiToken) -> "Origin":
        return cls(token.uid, None, ProxiedClient(token.uid, token.user), token)


def host_refusal(cause: str) -> Problem:
    """Returns the reply to a client on a host that the server does not trust."""
    return Problem(*errors.UNAUTHORIZED, f"the server refused this host: {cause}")


class Authenticator:
    """Turns the origin of a request into a user, and the user into a caller with rights."""

    def __init__(self, pipeline: Pipeline, user_lookup: UserLookup) -> None:
        self._pipeline = pipeline
        self._own_uid = os.geteuid()
        self._own_name = own_account().user
        self._user_lookup = user_lookup

    def refusal_for(self, origin: Origin) -> Problem | None:
        """Returns the refusal for a connection that may not be served at all, or else None."""
        cluster = self._pipeline.engine.cluster
        if not cluster.server.shared and origin.uid != self._own_uid:
            return Problem(*errors.UNAUTHORIZED, f"this is {self._own_name}'s personal cluster")
        host = origin.host_identity
        if host and (cause := join_cluster.why_unknown(cluster, origin.via, host.key)):
            return host_refusal(cause)
        return None

    def cached_user(self, origin: Origin) -> UserInfo | None:
        """Returns the user if that needs no look-up. Otherwise `look_up_user` must be awaited."""
        if origin.token:
            # A token outlives its user's logins, so it is never judged by an old look-up.
            user_info = self._user_lookup.current(origin.uid)
        else:
            user_info = self._user_lookup.known(origin.uid)
        if not isinstance(user_info, UserInfo):
            return None
        if origin.proxied and origin.proxied.user != user_info.user:
            return None
        return user_info

    async def look_up_user(self, origin: Origin) -> UserInfo | UnknownUser:
        """Looks the uid up, and checks that its name is the one that the host or token gave."""
        proxied = origin.proxied
        if proxied and proxied.user is None:
            return UnknownUser(one_line(proxied.why_not), proxied.temporary)
        if origin.token:
            found = await self._user_lookup.find_current(origin.uid)
        else:
            found = await self._user_lookup.find(origin.uid)
        if proxied is None:
            return found
        if isinstance(found, UnknownUser):
            if found.temporary:
                return found
            here = found.cause
        elif found.user == proxied.user:
            return found
        else:
            here = f"on {self._pipeline.engine.cluster.server.name} that is {found.user}"
        if origin.token:
            return UnknownUser(f"{origin.token.user}'s account cannot be found: {here}")
        there = f"{one_line(proxied.user or '')} has uid {origin.uid} on {origin.via}"
        return UnknownUser(f"users' names and ids must agree across hosts: {there}, but {here}")

    def has_lapsed(self, token: ApiToken) -> bool:
        """Whether a token that was valid when its stream was connected is no longer valid."""
        api_tokens = self._pipeline.engine.cluster.api_tokens
        if token.name not in api_tokens or token.expires_at < time.time():
            return True
        user_info = self._user_lookup.latest(token.uid)
        if isinstance(user_info, UserInfo):
            return bool(user_info.expired) or user_info.user != token.user
        return user_info is not None

    def note_unknown_user(self, origin: Origin, unknown: UnknownUser) -> None:
        """Records, for `torsion doctor`, that a host has a user whom the server does not know."""
        host = self._pipeline.engine.cluster.hosts.get(origin.via)
        if host and origin.proxied and origin.proxied.user:
            host.note(Incident(time.time(), "user", unknown.cause, one_line(origin.proxied.user)))

    def caller(self, origin: Origin, user_info: UserInfo | UnknownUser) -> Caller:
        """Returns the user with their rights. An unknown user may see what everyone may see."""
        if isinstance(user_info, UnknownUser):
            return Caller("", origin.uid, "", origin.via, False, barred=user_info.cause)
        server = self._pipeline.engine.cluster.server
        caller = permissions.caller_of(
            server, user_info.user, user_info.uid, user_info.groups, origin.via, self._own_uid
        )
        if user_info.expired:
            caller = replace(caller, manager=False, operator=False, barred=user_info.expired)
        if origin.token:
            caller = replace(caller, token=origin.token.name)
        return caller
