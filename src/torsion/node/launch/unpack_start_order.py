"""Restoring what the server has left out of a start order."""

from torsion.model.job import JobBody
from torsion.protocol import node_list
from torsion.protocol.node_messages import Start
from torsion.protocol.peer_cache import ReceivedValues


class StartUnpacker:
    """One for each link. It must see every start order, even one that the rules then drop."""

    def __init__(self) -> None:
        self.bodies = ReceivedValues[JobBody]()

    def unpack(self, order: Start) -> None:
        order.body = self.bodies.take(order.body_number, order.body, order.dropped_bodies)
        if order.node_list:
            everyone, rank = node_list.unpack(order.node_list), order.rank
            order.allotments = everyone[:rank] + order.allotments + everyone[rank + 1 :]
