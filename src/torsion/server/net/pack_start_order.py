"""Packing a start order for one node, leaving out what the node has already or does not need.

`torsion.node.launch.unpack_start_order` is the other half.
"""

from msgspec.structs import replace

from torsion.model.job import JobBody
from torsion.model.run import Allocation
from torsion.protocol import node_list
from torsion.protocol.node_messages import Start
from torsion.protocol.peer_cache import SentValues
from torsion.server.commit.engine import Engine

# The limits on the job bodies that one node is asked to keep.
MAX_BODIES = 128
MAX_BODY_BYTES = 64 << 20
_MAX_NODE_LISTS = 32
_FIRST_PROTOCOL_WITH_PACKING = 2

# A job's number, and whether the body is the reduced one for sister nodes.
_BodyKey = tuple[int, bool]


class NodeLists:
    """Packed node lists. All connections share them, so a run's list is packed only once."""

    def __init__(self) -> None:
        # The key is the list's `id`, because hashing a list takes time in proportion to its length.
        # Holding on to the list keeps its `id` from being reused. The least recently used is first.
        self._packed: dict[int, tuple[tuple[Allocation, ...], bytes]] = {}

    def packed(self, allocations: tuple[Allocation, ...]) -> bytes:
        entry = self._packed.pop(id(allocations), None)
        if entry is None:
            entry = (allocations, node_list.pack(allocations))
        self._packed[id(allocations)] = entry
        if len(self._packed) > _MAX_NODE_LISTS:
            del self._packed[next(iter(self._packed))]
        return entry[1]


class StartPacker:
    """Packs the start orders for one connection, and remembers which job bodies its node holds."""

    def __init__(self, protocol: int, node_lists: NodeLists) -> None:
        self._node_can_unpack = protocol >= _FIRST_PROTOCOL_WITH_PACKING
        self._node_lists = node_lists
        # In protocol 1 a node holds only the last body that it was sent.
        max_bodies = MAX_BODIES if self._node_can_unpack else 1
        self._sent_bodies = SentValues[_BodyKey](max_bodies, MAX_BODY_BYTES)

    def pack(self, order: Start, engine: Engine) -> Start:
        """Returns a packed copy of the order, which the caller must send.

        If the store raises an error, the packer is unchanged.
        """
        packed = replace(order)
        sweep = engine.spec(order.run.number).sweep
        if sweep and order.element is not None and order.rank == 0:
            packed.row = engine.row(order.run.number, sweep, order.element)
        self._add_body(packed, engine)
        if self._node_can_unpack and len(order.allocations) > 1:
            packed.allocations = (order.allocations[order.rank],)
            packed.node_list = self._node_lists.packed(order.allocations)
        return packed

    def _add_body(self, order: Start, engine: Engine) -> None:
        def may_be_needed_again(key: _BodyKey) -> bool:
            job = engine.cluster.jobs.get(key[0])
            return job is not None and job.array is not None

        is_for_sister = order.rank > 0
        key = (order.run.number, is_for_sister)
        spec = engine.spec(order.run.number)  # qalter can change the spec between two runs.
        if (body_number := self._sent_bodies.find(key, spec)) is not None:
            order.body_number = body_number
            return
        if is_for_sister:
            # A sister node needs no script, and gets nothing that may hold a secret.
            order.body = JobBody(replace(spec, submit_args="", arguments=(), sweep=None), b"", b"")
        else:
            order.body = engine.body(order.run.number)
        size_bytes = len(order.body.script) + len(order.body.variables)
        order.body_number, order.dropped_bodies = self._sent_bodies.add(
            key, spec, size_bytes, may_be_needed_again
        )
