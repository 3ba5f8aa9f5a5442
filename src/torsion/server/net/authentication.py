"""Who is at the other end of a client's connection."""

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
    """On the kernel's word here, or on that of the enrolled host that relays."""

    uid: int
    credential: CertificateIdentity | None = None
    relay: ProxiedClient | None = None
    token: ApiToken | None = None

    @property
    def via(self) -> str:
        if self.token:
            return self.token.via
        return self.credential.name if self.credential else SERVER_HOST

    @classmethod
    def of_token(cls, token: ApiToken) -> "Origin":
        return cls(token.uid, None, ProxiedClient(token.uid, token.user), token)


class Authenticator:
    def __init__(self, pipeline: Pipeline, directory: UserLookup) -> None:
        self._pipeline = pipeline
        self._own_uid, self._own_name = os.geteuid(), own_account().user
        self._directory = directory

    def why_refused(self, origin: Origin) -> Problem | None:
        cluster = self._pipeline.engine.cluster
        if not cluster.server.shared and origin.uid != self._own_uid:
            return Problem(*errors.UNAUTHORIZED, f"this is {self._own_name}'s personal cluster")
        if origin.credential and (
            cause := join_cluster.why_unknown(cluster, origin.via, origin.credential.key)
        ):
            return Problem(*errors.UNAUTHORIZED, f"the server refused this host: {cause}")
        return None

    def known(self, origin: Origin) -> UserInfo | None:
        """A token outlives its user's logins, so it is never judged by an old answer."""
        directory = self._directory
        person = directory.current(origin.uid) if origin.token else directory.known(origin.uid)
        if isinstance(person, UserInfo) and (not origin.relay or origin.relay.user == person.user):
            return person
        return None

    def has_lapsed(self, token: ApiToken) -> bool:
        """For a token that was good when its connection was put through."""
        tokens = self._pipeline.engine.cluster.api_tokens
        if token.name not in tokens or token.expires_at < time.time():
            return True
        person = self._directory.latest(token.uid)
        if isinstance(person, UserInfo):
            return bool(person.expired) or person.user != token.user
        return person is not None

    async def find(self, origin: Origin) -> UserInfo | UnknownUser:
        relay = origin.relay
        if relay and relay.user is None:
            return UnknownUser(one_line(relay.why_not), relay.temporary)
        find = self._directory.find_current if origin.token else self._directory.find
        found = await find(origin.uid)
        if relay is None or (isinstance(found, UnknownUser) and found.temporary):
            return found
        if isinstance(found, UserInfo) and found.user == relay.user:
            return found
        server = self._pipeline.engine.cluster.server.name
        here = (
            found.cause if isinstance(found, UnknownUser) else f"on {server} that is {found.user}"
        )
        if origin.token:
            return UnknownUser(f"{origin.token.user}'s account cannot be found: {here}")
        there = f"{one_line(relay.user or '')} has uid {origin.uid} on {origin.via}"
        return UnknownUser(f"users' names and ids must agree across hosts: {there}, but {here}")

    def note_stranger(self, origin: Origin, person: UnknownUser) -> None:
        """For `torsion doctor`."""
        host = self._pipeline.engine.cluster.hosts.get(origin.via)
        if host and origin.relay and origin.relay.user:
            host.note(Incident(time.time(), "user", person.cause, one_line(origin.relay.user)))

    def caller(self, origin: Origin, person: UserInfo | UnknownUser) -> Caller:
        """Someone unknown may see what everyone may."""
        if isinstance(person, UnknownUser):
            return Caller("", origin.uid, "", origin.via, False, barred=person.cause)
        server = self._pipeline.engine.cluster.server
        user, uid, groups = person.user, person.uid, person.groups
        caller = permissions.caller_of(server, user, uid, groups, origin.via, self._own_uid)
        if person.expired:
            caller = replace(caller, manager=False, operator=False, barred=person.expired)
        return replace(caller, token=origin.token.name) if origin.token else caller
