"""Models the connections between the server and the nodes, and the faults of the network.

Messages are encoded as they are on the wire. Each waits in a channel until a step delivers it, and
can be lost, delayed or repeated meanwhile.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from msgspec import msgpack

from torsion.node.events import ServerConnected
from torsion.protocol.node_messages import Delivered, FromNode, ToNode
from torsion.rules.events import NodeDisconnected, NodeMessageReceived

if TYPE_CHECKING:
    from tests.simulation.node import SimulatedNode
    from tests.simulation.world import World


class Channel:
    """One direction of a connection."""

    def __init__(self, connection: Connection):
        self.connection = connection
        self.in_flight = []

    def send(self, message):
        self.in_flight.append(msgpack.encode(message))


class Connection:
    """A node's connection to the server. Either end may use it after the other has closed it."""

    def __init__(self, number, node: SimulatedNode):
        self.number = number
        self.node = node
        self.to_server = Channel(self)
        self.to_node = Channel(self)
        self.recently_delivered = deque(maxlen=12)  # Pairs of a channel and a message.


class Network:
    """Opens and closes connections, and carries their messages."""

    def __init__(self, world: World):
        self.world = world
        self.random = world.random
        # The connections that the server takes to be open, by number.
        self.connections: dict[int, Connection] = {}
        self._last_number = 0

    def connect(self, node: SimulatedNode | None = None):
        """Starts pbs_mom on the given node or a random one, and connects it if need be."""
        node = node or self.world.random_node()
        node.start_mom()
        if node.connection not in self.connections.values():
            node.disconnect()
        if self.world.server.engine and not node.connection:
            self._last_number += 1
            node.connection = Connection(self._last_number, node)
            self.connections[self._last_number] = node.connection
            node.tell_mom(ServerConnected())

    def close_at_server(self, connection: Connection):
        """Closes the server's end of a connection. The node does not notice yet."""
        del self.connections[connection.number]
        self.world.server.apply(NodeDisconnected(connection.number, connection.node.name))

    def busy_channels(self) -> list[Channel]:
        return [
            channel
            for connection in self.connections.values()
            for channel in (connection.to_server, connection.to_node)
            if channel.in_flight
        ]

    def deliver_message(self):
        if channel := self._random_busy_channel():
            self._deliver_next(channel)

    def deliver_all(self):
        while channels := self.busy_channels():
            self._deliver_next(channels[0])

    # Faults.

    def cut_connection(self):
        """Closes one end of a connection, without telling the other end."""
        if not self.connections or self.random.random() < 0.5:
            self.world.random_node().disconnect()
        else:
            number = self.random.choice(sorted(self.connections))
            self.close_at_server(self.connections[number])

    def lose_message(self):
        if channel := self._random_busy_channel():
            channel.in_flight.pop(self.random.randrange(len(channel.in_flight)))

    def repeat_message(self):
        """Sends a message again, perhaps long after the first copy arrived."""
        used = [each for each in self.connections.values() if each.recently_delivered]
        if used:
            channel, data = self.random.choice(self.random.choice(used).recently_delivered)
            channel.in_flight.append(data)

    def delay_message(self):
        """Moves a channel's next message behind the others."""
        if channel := self._random_busy_channel():
            channel.in_flight.append(channel.in_flight.pop(0))

    def _random_busy_channel(self) -> Channel | None:
        channels = self.busy_channels()
        return self.random.choice(channels) if channels else None

    def _deliver_next(self, channel: Channel):
        connection = channel.connection
        data = channel.in_flight.pop(0)
        connection.recently_delivered.append((channel, data))
        if channel is connection.to_server:
            self._deliver_to_server(connection, msgpack.decode(data, type=FromNode | Delivered))
        elif connection.node.connection is connection:
            connection.node.tell_mom(msgpack.decode(data, type=ToNode))

    def _deliver_to_server(self, connection: Connection, message):
        server = self.world.server
        name = connection.node.name
        if isinstance(message, Delivered):
            server.engine.take_delivered(name, message, server.now())
            return
        server.apply(NodeMessageReceived(connection.number, name, message))
        node = self.world.cluster.nodes.get(name)
        if node and node.connection_id == connection.number and node.answering:
            self.world.truth.heard_at[name] = self.world.time
