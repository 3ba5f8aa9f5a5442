"""Restoring the parts that the server leaves out of a start order to keep the order small.

`torsion.server.net.pack_start_order` is the other half.
"""

from torsion.model.job import JobBody
from torsion.protocol import node_list
from torsion.protocol.node_messages import Start
from torsion.protocol.peer_cache import ReceivedValues


class StartUnpacker:
    """Keeps the job bodies that the server has sent on one connection.

    It must see every start order on that connection, even one that the state machine then drops.
    """

    def __init__(self) -> None:
        self.bodies = ReceivedValues[JobBody]()

    def unpack(self, order: Start) -> None:
        """Fills in the order's body, and the allocations of a parallel run's other nodes."""
        order.body = self.bodies.take(order.body_number, order.body, order.dropped_bodies)
        if order.node_list:
            all_nodes = node_list.unpack(order.node_list)
            rank = order.rank
            order.allocations = all_nodes[:rank] + order.allocations + all_nodes[rank + 1 :]
