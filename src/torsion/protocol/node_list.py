"""Packing the list of a parallel run's nodes into few bytes, because every node is sent the list.

The number in a node's name is stored as its difference from the number in the previous name. Equal
entries are then stored once, with a count. Consecutively numbered nodes therefore take the same
few bytes, however many there are.
"""

import re
import zlib
from functools import lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

from msgspec import msgpack

from torsion.model.run import Allocation

_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,15})([^0-9]*)", re.DOTALL)


class _Entry(NamedTuple):
    """One node in the packed list."""

    prefix: str  # The part of the name before its last number.
    digit_count: int  # 0 if the name has no number.
    suffix: str  # The part of the name after that number.
    step: int  # The difference from the previous node's number.
    slot_count: int
    ranks: int
    gpus: tuple[int, ...]


# A packed list says whether the nodes were sorted by name, and gives each entry with its count.
_decode = msgpack.Decoder(tuple[bool, list[tuple[_Entry, int]]]).decode


def pack(allocations: tuple[Allocation, ...]) -> bytes:
    nodes = [(*_split_name(allocation.node), allocation) for allocation in allocations]
    # Sorting by name puts n10 before n2, which makes the steps irregular. Such a list travels in
    # numerical order, and `unpack` sorts it by name again.
    is_sorted_by_name = all(first.node < second.node for first, second in pairwise(allocations))
    if is_sorted_by_name:
        nodes.sort(key=_numerical_order)
    entries = []
    previous_number = 0
    for prefix, digits, suffix, allocation in nodes:
        number = int(digits) if digits else previous_number
        step = number - previous_number
        slot_count = len(allocation.slots)
        entries.append(
            _Entry(prefix, len(digits), suffix, step, slot_count, allocation.ranks, allocation.gpus)
        )
        previous_number = number
    counted_entries = [(entry, len(list(repeats))) for entry, repeats in groupby(entries)]
    return zlib.compress(msgpack.encode((is_sorted_by_name, counted_entries)))


@lru_cache(maxsize=2)
def unpack(packed: bytes) -> tuple[Allocation, ...]:
    """Returns each node's name, ranks, GPUs and slots.

    Only the count of a node's slots is packed, so the slots come back numbered from 0.
    """
    is_sorted_by_name, counted_entries = _decode(zlib.decompress(packed))
    allocations = []
    number = 0
    for entry, count in counted_entries:
        slots = tuple(range(entry.slot_count))
        for _ in range(count):
            number += entry.step
            digits = str(number).zfill(entry.digit_count) if entry.digit_count else ""
            name = f"{entry.prefix}{digits}{entry.suffix}"
            allocations.append(Allocation(name, slots, ranks=entry.ranks, gpus=entry.gpus))
    if is_sorted_by_name:
        allocations.sort(key=lambda allocation: allocation.node)
    return tuple(allocations)


def _split_name(name: str) -> tuple[str, str, str]:
    """Returns the text before the name's last number, the number's digits, and the text after."""
    match = _LAST_NUMBER.fullmatch(name)
    return (match[1], match[2], match[3]) if match else (name, "", "")


def _numerical_order(node: tuple[str, str, str, Allocation]) -> tuple[str, str, int, str]:
    prefix, digits, suffix, _ = node
    return prefix, suffix, len(digits), digits
