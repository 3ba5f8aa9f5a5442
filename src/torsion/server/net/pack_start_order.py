"""Packing a start order for one link, without what the node has already or need not know."""

from msgspec.structs import replace

from torsion.model.job import JobBody
from torsion.model.run import Allocation
from torsion.protocol import node_list
from torsion.protocol.node_messages import Start
from torsion.protocol.peer_cache import SentValues
from torsion.server.commit.engine import Engine

MOST_BODIES, MOST_BODY_BYTES = 128, 64 << 20
_MOST_NODE_LISTS = 32
_FIRST_PACKING_PROTOCOL = 2


class NodeLists:
    """Shared by all links, so that a run's list is packed once for all its nodes."""

    def __init__(self) -> None:
        # By identity, since to hash a list would cost as much as its length. Holding the list
        # keeps its identity from being reused.
        self._packed: dict[int, tuple[tuple[Allocation, ...], bytes]] = {}

    def packed(self, allotments: tuple[Allocation, ...]) -> bytes:
        found = self._packed.pop(id(allotments), None) or (allotments, node_list.pack(allotments))
        self._packed[id(allotments)] = found
        if len(self._packed) > _MOST_NODE_LISTS:
            del self._packed[next(iter(self._packed))]
        return found[1]


class StartPacker:
    def __init__(self, protocol: int, node_lists: NodeLists) -> None:
        self._packs = protocol >= _FIRST_PACKING_PROTOCOL
        self._node_lists = node_lists
        # By job, and by whether it is for a sister. In protocol 1 a node holds only the last.
        self._bodies = SentValues[tuple[int, bool]](
            MOST_BODIES if self._packs else 1, MOST_BODY_BYTES
        )

    def pack(self, order: Start, engine: Engine) -> Start:
        """The result must be sent. Nothing has changed if the store raises."""
        packed = replace(order)
        self._add_body(packed, engine)
        if self._packs and len(order.allotments) > 1:
            packed.allotments = (order.allotments[order.rank],)
            packed.node_list = self._node_lists.packed(order.allotments)
        return packed

    def _add_body(self, order: Start, engine: Engine) -> None:
        def is_needed(key: tuple[int, bool]) -> bool:
            job = engine.cluster.jobs.get(key[0])
            return job is not None and job.array is not None

        key = (order.run.number, order.rank > 0)
        spec = engine.spec(order.run.number)  # qalter can change it between two runs.
        if (number := self._bodies.find(key, spec)) is not None:
            order.body_number = number
            return
        if order.rank:
            # A sister needs no script, and gets no secrets.
            order.body = JobBody(replace(spec, submit_args=""), b"", b"")
        else:
            order.body = engine.body(order.run.number)
        size_bytes = len(order.body.script) + len(order.body.variables)
        order.body_number, order.dropped_bodies = self._bodies.add(key, spec, size_bytes, is_needed)
