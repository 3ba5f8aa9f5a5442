"""The nodes of a parallel run, packed small, because each of them is sent the whole list.

A name is stored as the step from the number in the name before it, and equal entries are counted.
So nodes that are numbered in a row take the same few bytes however many they are.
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
    prefix: str
    digits: int  # 0 if the name has no number.
    suffix: str
    step: int
    slot_count: int
    ranks: int
    gpus: tuple[int, ...]


_decode = msgpack.Decoder(tuple[bool, list[tuple[_Entry, int]]]).decode


def pack(allotments: tuple[Allocation, ...]) -> bytes:
    split = [(*_split(allotment.node), allotment) for allotment in allotments]
    # Sorting by name puts n10 before n2. Such a list travels in the order of its numbers.
    is_by_name = all(first.node < second.node for first, second in pairwise(allotments))
    if is_by_name:
        split.sort(key=lambda parts: (parts[0], parts[2], len(parts[1]), parts[1]))
    entries, last_number = [], 0
    for prefix, digits, suffix, allotment in split:
        number = int(digits) if digits else last_number
        share = (len(allotment.slots), allotment.ranks, allotment.gpus)
        entries.append(_Entry(prefix, len(digits), suffix, number - last_number, *share))
        last_number = number
    counted = [(entry, len(list(repeats))) for entry, repeats in groupby(entries)]
    return zlib.compress(msgpack.encode((is_by_name, counted)))


@lru_cache(maxsize=2)
def unpack(packed: bytes) -> tuple[Allocation, ...]:
    """Each node's name, ranks, GPUs and number of slots. Its slots are numbered from 0."""
    is_by_name, counted = _decode(zlib.decompress(packed))
    allotments, number = [], 0
    for entry, repeats in counted:
        slots = tuple(range(entry.slot_count))
        for _ in range(repeats):
            number += entry.step
            digits = str(number).zfill(entry.digits) if entry.digits else ""
            name = f"{entry.prefix}{digits}{entry.suffix}"
            allotments.append(Allocation(name, slots, ranks=entry.ranks, gpus=entry.gpus))
    if is_by_name:
        allotments.sort(key=lambda allotment: allotment.node)
    return tuple(allotments)


def _split(name: str) -> tuple[str, str, str]:
    """What comes before the name's last number, its digits, and what follows."""
    match = _LAST_NUMBER.fullmatch(name)
    return (match[1], match[2], match[3]) if match else (name, "", "")
