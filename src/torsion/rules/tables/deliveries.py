"""The table of the output that waits in nodes' spools."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torsion.model.delivery import Delivery
from torsion.rules.tables.base import GroupedTable


class ScheduledDelivery(NamedTuple):
    """Output that waits in a spool, with the time of the next try to deliver it."""

    delivery: Delivery
    due_at: float  # The uptime at which its node is next told to try.


class DeliveryTable(GroupedTable[str, str, ScheduledDelivery]):
    """The deliveries that their nodes have not finished, by node and then by key."""

    def __init__(self) -> None:
        super().__init__()
        self._rest_of_round: deque[ScheduledDelivery] = deque()

    def put(self, delivery: Delivery, due_at: float = 0.0) -> None:
        self._put(delivery.node, delivery.key, ScheduledDelivery(delivery, due_at))

    def remove(self, delivery: Delivery) -> None:
        self._discard(delivery.node, delivery.key)

    def find(self, node: str, number: int, attempt: int) -> Delivery | None:
        """Returns the delivery of a run's output, if that node has one to make."""
        scheduled = self.of(node).get(Delivery(node, number, None, attempt).key)
        return scheduled.delivery if scheduled else None

    def next_in_round(
        self, max_count: int, includes_node: Callable[[str], bool]
    ) -> Iterator[ScheduledDelivery]:
        """Yields some deliveries, going on where the last call stopped."""
        rest = self._rest_of_round
        if not rest:
            for node, deliveries in self._rows.items():
                if includes_node(node):
                    rest.extend(deliveries.values())
        for _ in range(min(len(rest), max_count)):
            queued = rest.popleft().delivery
            current = self.of(queued.node).get(queued.key)
            if current is not None and includes_node(queued.node):
                yield current
