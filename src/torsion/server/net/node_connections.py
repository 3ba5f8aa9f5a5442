"""Hosts' control connections."""

import asyncio
import os
from collections.abc import Callable
from itertools import count

import msgspec

from torsion.daemon.daemonize import file_view
from torsion.model.job import SERVER_HOST, JobSpec
from torsion.protocol.connection import Connection
from torsion.protocol.node_messages import (
    Delivered,
    FromNode,
    Hello,
    MomctlAnswer,
    MomctlQuestion,
    Report,
    Start,
    ToNode,
    Update,
    Welcome,
)
from torsion.rules.events import CertificateIdentity, NodeDisconnected, NodeMessageReceived
from torsion.server.commit.pipeline import Pipeline
from torsion.server.net.pack_start_order import NodeLists, StartPacker

_HELLO_WITHIN_S = 30.0
# Less than a command waits for the server.
_ANSWER_WITHIN_S = 8.0
_decode = msgspec.msgpack.Decoder(FromNode | MomctlAnswer | Delivered).decode


class NodeConnection(Connection):
    def __init__(
        self, links: "NodeConnections", number: int, credential: CertificateIdentity | None
    ) -> None:
        super().__init__()
        self._pipeline = links.pipeline
        self._links = links
        self._number = number
        self.credential = credential  # None on a personal cluster.
        self.node: str | None = None  # Its name, once it has said Hello.
        self._starts: StartPacker | None = None  # Once the protocol is agreed.
        self._askers: dict[bytes, Callable[[MomctlAnswer], None]] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._links.connected[self._number] = self
        self._hello_timer = asyncio.get_running_loop().call_later(_HELLO_WITHIN_S, self.abort)
        if self.credential is None and self.peer()[1] != os.geteuid():
            self.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._hello_timer.cancel()
        del self._links.connected[self._number]
        if self.node is not None:
            event = NodeDisconnected(self._number, self.node)
            self._pipeline.feed(lambda engine, now: engine.apply(event, now))

    def received(self, payload: bytes) -> None:
        message, credential = _decode(payload), self.credential
        if self.node is None:
            if not isinstance(message, Hello):
                self.garbled("a node must open with Hello")
                return
            self._hello_timer.cancel()
            self.node = credential.name if credential else message.name
        if isinstance(message, MomctlAnswer):
            self._pass_back(message)
            return
        if isinstance(message, Delivered):
            name = self.node
            self._pipeline.feed(lambda engine, now: engine.take_delivered(name, message, now))
            return
        if not _is_plausible(message):
            self.garbled(f"{self.node} reports usage that cannot be true")
            return
        event = NodeMessageReceived(
            self._number, self.node, message, credential.key if credential else None
        )
        if not self._pipeline.feed(lambda engine, now: engine.apply(event, now)):
            self.abort()

    def order(self, order: ToNode) -> None:
        if isinstance(order, Start):
            engine = self._pipeline.engine
            order.local_hosts = self._local_hosts(engine.spec(order.run.number))
            assert self._starts is not None
            order = self._starts.pack(order, engine)
        elif isinstance(order, Welcome):
            self._starts = self._starts or StartPacker(order.protocol, self._links.node_lists)
            server = self._pipeline.engine.cluster.server
            order.server, order.term = server.name, (server.incarnation, self._pipeline.store.epoch)
        self.send(order)

    def ask(self, question: MomctlQuestion, take: Callable[[MomctlAnswer], None]) -> None:
        """`take` is called exactly once."""
        self._askers[question.ticket] = take
        silence = MomctlAnswer(question.ticket, [], "its pbs_mom does not answer")
        asyncio.get_running_loop().call_later(_ANSWER_WITHIN_S, self._pass_back, silence)
        self.send(question)

    def _pass_back(self, finding: MomctlAnswer) -> None:
        if take := self._askers.pop(finding.ticket, None):
            take(finding)

    def _local_hosts(self, spec: JobSpec) -> tuple[str, ...]:
        cluster = self._pipeline.engine.cluster
        node = cluster.hosts.get(self.node or "")
        names = {spec.output_host, spec.error_host}
        if node is None or not cluster.server.shared:
            return tuple(names)

        def view(name: str) -> str | None:
            if name == SERVER_HOST:
                return self._links.own_view
            return cluster.hosts[name].view if name in cluster.hosts else None

        return tuple([name for name in names if view(name) == node.view])


def _is_plausible(message: FromNode) -> bool:
    if isinstance(message, Report):
        return all(it.is_plausible() for it in message.runs)
    return not isinstance(message, Update) or message.status.is_plausible()


class NodeConnections:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.own_view = file_view()
        self.node_lists = NodeLists()
        self._numbers = count()
        self.connected: dict[int, NodeConnection] = {}

    def connection(self, credential: CertificateIdentity | None = None) -> NodeConnection:
        return NodeConnection(self, next(self._numbers), credential)

    def drop_all(self) -> None:
        for link in list(self.connected.values()):
            link.abort()
