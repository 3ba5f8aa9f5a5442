"""Connections from nodes."""

import asyncio
import os
from itertools import count

import msgspec

from torsion.cluster.events import Heard, LinkClosed
from torsion.server.pipeline import Pipeline
from torsion.wire.connection import Connection
from torsion.wire.link import FromNode, Hello, Start, ToNode

_HELLO_WITHIN_S = 30.0
_decode = msgspec.msgpack.Decoder(FromNode).decode


class Link(Connection):
    def __init__(self, pipeline: Pipeline, number: int, connected: dict[int, "Link"]) -> None:
        super().__init__()
        self._pipeline = pipeline
        self._number = number
        self._connected = connected
        self._node: str | None = None
        self._last_body_of: int | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._connected[self._number] = self
        self._hello_timer = asyncio.get_running_loop().call_later(_HELLO_WITHIN_S, self.abort)
        if self.peer()[1] != os.geteuid():
            self.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._hello_timer.cancel()
        del self._connected[self._number]
        if self._node is not None:
            event = LinkClosed(self._number, self._node)
            self._pipeline.feed(lambda engine, now: engine.apply(event, now))

    def received(self, payload: bytes) -> None:
        message = _decode(payload)
        if self._node is None:
            if not isinstance(message, Hello):
                self.garbled("a node must open with Hello")
                return
            self._hello_timer.cancel()
            self._node = message.name
        event = Heard(self._number, self._node, message)
        if not self._pipeline.feed(lambda engine, now: engine.apply(event, now)):
            self.abort()

    def order(self, order: ToNode) -> None:
        if isinstance(order, Start) and order.run.number != self._last_body_of:
            order.body = self._pipeline.engine.body(order.run.number)
            self._last_body_of = order.run.number
        self.send(order)


class Links:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._numbers = count()
        self.connected: dict[int, Link] = {}

    def connection(self) -> Link:
        return Link(self._pipeline, next(self._numbers), self.connected)

    def drop_all(self) -> None:
        for link in list(self.connected.values()):
            link.abort()
