"""Sending committed orders to nodes.

On a shared cluster, a start order is sent only if the job's owner has an open account at that
moment. If the cached look-up of that user is still current, the check takes no time. Otherwise all
of the node's orders wait for a new look-up, because a node drops an order that arrives after a
later one.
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
    OwnerAccountClosed,
    ScriptUnreadable,
)
from torsion.rules.jobs import closed_accounts
from torsion.server.commit.pipeline import Pipeline
from torsion.server.net.node_connections import NodeConnection
from torsion.store.interface import StoreDamaged, StoreError

# This is far less than a start order stays valid. After this time the user's jobs must wait, and
# the node's other orders are sent.
_LOOKUP_TIMEOUT_S = 3.0
# Each group's name and id, and whether some node knows the group.
_Groups = tuple[tuple[str, int, bool], ...]


class OrderSender:
    """Sends each node its orders in sequence, and reports any start that cannot be sent."""

    def __init__(self, pipeline: Pipeline, user_lookup: UserLookup) -> None:
        self._pipeline = pipeline
        self._user_lookup = user_lookup
        self._backlogs: dict[NodeConnection, deque[ToNode]] = {}  # They wait for a look-up.
        self._tasks: set[asyncio.Task[None]] = set()  # This keeps the tasks alive.
        self._cached_groups: tuple[tuple[RunId, object], _Groups] | None = None

    def send(self, connection: NodeConnection, order: ToNode) -> None:
        """Sends an order, or queues it behind a look-up. The caller flushes the connection."""
        if isinstance(order, Start):
            engine = self._pipeline.engine
            spec = engine.spec(order.run.number)
            if spec.damage:
                self._report_unreadable(connection, order, spec.damage)
                return
            if engine.cluster.server.shared:
                owner = self._user_lookup.current(spec.uid)
                if owner and connection not in self._backlogs:
                    self._send_start_if_allowed(connection, order, spec, owner)
                else:
                    self._add_to_backlog(connection, order)
                return
        if connection in self._backlogs:
            self._add_to_backlog(connection, order)
        else:
            self._send_now(connection, order)

    def review_closed_accounts(self) -> None:
        """Tells the rules of each closed account that has reopened, or whose reason has changed."""
        cluster = self._pipeline.engine.cluster
        for user, (uid, old_reason) in list(cluster.closed_accounts.items()):
            if not cluster.jobs.unfinished.of(user=user):
                self._pipeline.apply(AccountReopened(user))
            elif owner := self._user_lookup.current(uid):
                reason = _why_account_closed(user, owner)
                if not reason:
                    self._pipeline.apply(AccountReopened(user))
                elif reason != old_reason:
                    self._pipeline.apply(AccountClosed(user, uid, reason))

    def _add_to_backlog(self, connection: NodeConnection, order: ToNode) -> None:
        if connection not in self._backlogs:
            self._backlogs[connection] = deque()
            task = asyncio.create_task(self._send_backlog(connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._backlogs[connection].append(order)

    async def _send_backlog(self, connection: NodeConnection) -> None:
        """Sends the queued orders. Any that are lost are made up for when the node reconnects."""
        backlog = self._backlogs[connection]
        try:
            while backlog and self._may_send(connection):
                order = backlog.popleft()
                if not isinstance(order, Start):
                    connection.send_order(order)
                    continue
                spec = self._pipeline.engine.spec(order.run.number)
                owner = await self._user_lookup.find_current(spec.uid, _LOOKUP_TIMEOUT_S)
                if self._may_send(connection):
                    self._send_start_if_allowed(connection, order, spec, owner)
        except StoreError:
            connection.abort()
        finally:
            del self._backlogs[connection]
        if not self._pipeline.store.leads():
            connection.abort()

    def _may_send(self, connection: NodeConnection) -> bool:
        return not connection.transport.is_closing() and self._pipeline.store.leads()

    def _send_start_if_allowed(
        self, connection: NodeConnection, order: Start, spec: JobSpec, owner: UserInfo | UnknownUser
    ) -> None:
        if reason := _why_account_closed(spec.user, owner):
            node = connection.node or ""
            self._pipeline.apply(OwnerAccountClosed(node, order.run, spec.user, spec.uid, reason))
            return
        assert isinstance(owner, UserInfo)
        order.groups = self._groups_for(order.run, owner)
        self._send_now(connection, order)

    def _send_now(self, connection: NodeConnection, order: ToNode) -> None:
        try:
            connection.send_order(order)
        except StoreDamaged as error:
            assert isinstance(order, Start), "only a start order reads the store"
            self._report_unreadable(connection, order, str(error))

    def _report_unreadable(self, connection: NodeConnection, order: Start, cause: str) -> None:
        self._pipeline.apply(ScriptUnreadable(connection.node or "", order.run, cause))

    def _groups_for(self, run_id: RunId, owner: UserInfo) -> _Groups:
        # Looking for a group may visit every node, so the orders of one run share the result.
        key = (run_id, owner.site_groups)
        if self._cached_groups is None or self._cached_groups[0] != key:
            cluster = self._pipeline.engine.cluster
            groups = [
                (name, gid, closed_accounts.any_node_has_group(cluster, name))
                for name, gid in owner.site_groups
            ]
            self._cached_groups = (key, tuple(groups))
        return self._cached_groups[1]


def _why_account_closed(user: str, found: UserInfo | UnknownUser) -> str:
    """Says why a user's jobs may not start, or returns an empty string if they may."""
    if isinstance(found, UnknownUser):
        return f"{user}'s account cannot be found: {found.cause}"
    if found.user != user:
        return f"{user}'s account is gone, because uid {found.uid} is now {found.user}"
    return found.expired
