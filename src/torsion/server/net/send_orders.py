"""Sending orders to nodes. A run is ordered only if its owner's account is open at that moment.

An answer that still holds costs no wait. Otherwise the node's orders wait for a look-up, all of
them, because a node drops an order that comes after a later one.
"""

import asyncio
from collections import deque

from torsion.daemon.user_lookup import UnknownUser, UserInfo, UserLookup
from torsion.model.job import JobSpec
from torsion.model.run import RunId
from torsion.protocol.node_messages import Start, ToNode
from torsion.rules.events import (
    AccountClosed,
    AccountReopened,
    Event,
    OwnerAccountClosed,
    ScriptUnreadable,
)
from torsion.rules.jobs import expired_users
from torsion.server.commit.pipeline import Pipeline
from torsion.server.net.node_connections import NodeConnection
from torsion.store.interface import StoreDamaged, StoreError

# Far less than a start order lasts. After this the user's jobs wait, and the node's orders go on.
_LOOK_UP_WITHIN_S = 3.0
_Groups = tuple[tuple[str, int, bool], ...]


class OrderSender:
    def __init__(self, pipeline: Pipeline, directory: UserLookup) -> None:
        self._pipeline = pipeline
        self._directory = directory
        self._held: dict[NodeConnection, deque[ToNode]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_groups: tuple[tuple[RunId, object], _Groups] | None = None

    def send(self, link: NodeConnection, order: ToNode) -> None:
        """The caller flushes the link."""
        engine = self._pipeline.engine
        if isinstance(order, Start) and (spec := engine.spec(order.run.number)).damage:
            self._apply(ScriptUnreadable(link.node or "", order.run, spec.damage))
        elif isinstance(order, Start) and engine.cluster.server.shared:
            found = self._directory.current(spec.uid)
            if found and link not in self._held:
                self._start(link, order, spec, found)
            else:
                self._hold(link, order)
        elif link in self._held:
            self._hold(link, order)
        else:
            self._order(link, order)

    def review(self) -> None:
        """Lets jobs start again once their owner's account is back."""
        cluster = self._pipeline.engine.cluster
        for user, (uid, why) in list(cluster.closed_accounts.items()):
            if not cluster.jobs.unfinished.of(user=user):
                self._apply(AccountReopened(user))
            elif found := self._directory.current(uid):
                if not (cause := _why_closed(user, found)):
                    self._apply(AccountReopened(user))
                elif cause != why:
                    self._apply(AccountClosed(user, uid, cause))

    def _hold(self, link: NodeConnection, order: ToNode) -> None:
        if link not in self._held:
            self._held[link] = deque()
            task = asyncio.create_task(self._release(link))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._held[link].append(order)

    async def _release(self, link: NodeConnection) -> None:
        """Orders that are lost with their link are made up for when the node connects again."""
        held = self._held[link]
        try:
            while held and self._may_use(link):
                if not isinstance(order := held.popleft(), Start):
                    link.order(order)
                    continue
                spec = self._pipeline.engine.spec(order.run.number)
                found = await self._directory.find_current(spec.uid, _LOOK_UP_WITHIN_S)
                if self._may_use(link):
                    self._start(link, order, spec, found)
        except StoreError:
            link.abort()
        finally:
            del self._held[link]
        if not self._pipeline.store.leads():
            link.abort()

    def _may_use(self, link: NodeConnection) -> bool:
        return not link.transport.is_closing() and self._pipeline.store.leads()

    def _start(
        self, link: NodeConnection, order: Start, spec: JobSpec, found: UserInfo | UnknownUser
    ) -> None:
        if cause := _why_closed(spec.user, found):
            self._apply(OwnerAccountClosed(link.node or "", order.run, spec.user, spec.uid, cause))
            return
        assert isinstance(found, UserInfo)
        order.groups = self._groups(order.run, found)
        self._order(link, order)

    def _order(self, link: NodeConnection, order: ToNode) -> None:
        try:
            link.order(order)
        except StoreDamaged as error:
            assert isinstance(order, Start), "only a start order reads the store"
            self._apply(ScriptUnreadable(link.node or "", order.run, str(error)))

    def _groups(self, run: RunId, owner: UserInfo) -> _Groups:
        """Looking for a group may visit every node, so a wide run's orders share the answer."""
        key, cluster = (run, owner.site_groups), self._pipeline.engine.cluster
        if self._last_groups is None or self._last_groups[0] != key:
            groups = [
                (name, gid, expired_users.is_on_a_node(cluster, name))
                for name, gid in owner.site_groups
            ]
            self._last_groups = (key, tuple(groups))
        return self._last_groups[1]

    def _apply(self, event: Event) -> None:
        self._pipeline.feed(lambda engine, now: engine.apply(event, now))


def _why_closed(user: str, found: UserInfo | UnknownUser) -> str:
    if isinstance(found, UnknownUser):
        return f"{user}'s account cannot be found: {found.cause}"
    if found.user != user:
        return f"{user}'s account is gone, for uid {found.uid} is now {found.user}"
    return found.expired
