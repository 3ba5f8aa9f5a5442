"""The connection that each host keeps to the server, which carries its reports and its orders."""

import asyncio
import os
from collections.abc import Callable
from itertools import count

import msgspec

from torsion.daemon.daemonize import filesystem_view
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

_HELLO_TIMEOUT_S = 30.0
# This is less than a command waits for the server.
_MOMCTL_TIMEOUT_S = 8.0
_decode = msgspec.msgpack.Decoder(FromNode | MomctlAnswer | Delivered).decode


class NodeConnection(Connection):
    """One host's connection. It gives the host's messages to the rules, and sends the orders."""

    def __init__(
        self, nodes: "NodeConnections", number: int, identity: CertificateIdentity | None
    ) -> None:
        super().__init__()
        self._pipeline = nodes.pipeline
        self._nodes = nodes
        self._number = number  # The rules address their orders to this number.
        self.identity = identity  # It is None on a personal cluster.
        self.node: str | None = None  # The host's name, once it has sent `Hello`.
        self._start_packer: StartPacker | None = None  # It is made once the protocol is agreed.
        self._momctl_callbacks: dict[bytes, Callable[[MomctlAnswer], None]] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._nodes.connected[self._number] = self
        self._hello_timer = asyncio.get_running_loop().call_later(_HELLO_TIMEOUT_S, self.abort)
        # A node without a certificate must run as the same user as the server.
        if self.identity is None and self.peer()[1] != os.geteuid():
            self.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._hello_timer.cancel()
        del self._nodes.connected[self._number]
        if self.node is not None:
            self._pipeline.apply(NodeDisconnected(self._number, self.node))

    def received(self, payload: bytes) -> None:
        message = _decode(payload)
        identity = self.identity
        if self.node is None:
            if not isinstance(message, Hello):
                self.garbled("a node must open with Hello")
                return
            self._hello_timer.cancel()
            self.node = identity.name if identity else message.name
        name = self.node
        if isinstance(message, MomctlAnswer):
            self._take_momctl_answer(message)
        elif isinstance(message, Delivered):
            self._pipeline.run_step(lambda engine, now: engine.take_delivered(name, message, now))
        elif not _is_plausible(message):
            self.garbled(f"{name} reports usage that cannot be true")
        else:
            key = identity.key if identity else None
            if not self._pipeline.apply(NodeMessageReceived(self._number, name, message, key)):
                # The message is lost, but the node reports its whole state when it reconnects.
                self.abort()

    def send_order(self, order: ToNode) -> None:
        """Adds to an order what the rules do not know, such as the job's script, and sends it."""
        engine = self._pipeline.engine
        if isinstance(order, Start):
            order.local_hosts = self._hosts_with_same_files(engine.spec(order.run.number))
            assert self._start_packer is not None
            order = self._start_packer.pack(order, engine)
        elif isinstance(order, Welcome):
            if self._start_packer is None:
                self._start_packer = StartPacker(order.protocol, self._nodes.node_lists)
            server = engine.cluster.server
            order.server = server.name
            order.term = (server.incarnation, self._pipeline.store.epoch)
        self.send(order)

    def ask_momctl(
        self, question: MomctlQuestion, callback: Callable[[MomctlAnswer], None]
    ) -> None:
        """Sends momctl's question. `callback` is called once, with the answer or a failure."""
        self._momctl_callbacks[question.ticket] = callback
        no_answer = MomctlAnswer(question.ticket, [], "its pbs_mom does not answer")
        loop = asyncio.get_running_loop()
        loop.call_later(_MOMCTL_TIMEOUT_S, self._take_momctl_answer, no_answer)
        self.send(question)

    def _take_momctl_answer(self, answer: MomctlAnswer) -> None:
        if callback := self._momctl_callbacks.pop(answer.ticket, None):
            callback(answer)

    def _hosts_with_same_files(self, spec: JobSpec) -> tuple[str, ...]:
        """Returns those of the job's output hosts whose files this node can write directly."""
        cluster = self._pipeline.engine.cluster
        node = cluster.hosts.get(self.node or "")
        names = {spec.output_host, spec.error_host}
        if node is None or not cluster.server.shared:
            return tuple(names)

        def filesystem_view_of(name: str) -> str | None:
            if name == SERVER_HOST:
                return self._nodes.own_filesystem_view
            return cluster.hosts[name].filesystem_view if name in cluster.hosts else None

        return tuple([name for name in names if filesystem_view_of(name) == node.filesystem_view])


def _is_plausible(message: FromNode) -> bool:
    if isinstance(message, Report):
        return all(status.is_plausible() for status in message.runs)
    if isinstance(message, Update):
        return message.status.is_plausible()
    return True


class NodeConnections:
    """All the hosts' connections, by number, and what they share."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.own_filesystem_view = filesystem_view()
        self.node_lists = NodeLists()
        self._numbers = count()
        self.connected: dict[int, NodeConnection] = {}

    def new_connection(self, identity: CertificateIdentity | None = None) -> NodeConnection:
        return NodeConnection(self, next(self._numbers), identity)

    def disconnect_all(self) -> None:
        for connection in list(self.connected.values()):
            connection.abort()
