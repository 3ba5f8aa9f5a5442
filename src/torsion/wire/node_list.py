"""The nodes of a parallel run, packed small, because each of them is sent the whole list.

A name is stored as the step from the number in the name before it, and equal entries are counted.
So nodes that are numbered in a row take the same few bytes however many they are.
"""

import re
import zlib
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from msgspec import msgpack

from torsion.model.run import Allotment

_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,15})([^0-9]*)", re.DOTALL)


class _Entry(NamedTuple):
    prefix: str
    digits: int  # 0 if the name has no number.
    suffix: str
    step: int
    slot_count: int
    ranks: int
    gpus: tuple[int, ...]


_decode = msgpack.Decoder(list[tuple[_Entry, int]]).decode


def pack(allotments: tuple[Allotment, ...]) -> bytes:
    entries, last_number = [], 0
    for allotment in allotments:
        prefix, digits, suffix = allotment.node, "", ""
        if match := _LAST_NUMBER.fullmatch(allotment.node):
            prefix, digits, suffix = match.groups()
        number = int(digits) if digits else last_number
        share = (len(allotment.slots), allotment.ranks, allotment.gpus)
        entries.append(_Entry(prefix, len(digits), suffix, number - last_number, *share))
        last_number = number
    counted = [(entry, len(list(repeats))) for entry, repeats in groupby(entries)]
    return zlib.compress(msgpack.encode(counted))


@lru_cache(maxsize=2)
def unpack(packed: bytes) -> tuple[Allotment, ...]:
    """Each node's name, ranks, GPUs and number of slots. Its slots are numbered from 0."""
    allotments, number = [], 0
    for entry, repeats in _decode(zlib.decompress(packed)):
        slots = tuple(range(entry.slot_count))
        for _ in range(repeats):
            number += entry.step
            digits = str(number).zfill(entry.digits) if entry.digits else ""
            name = f"{entry.prefix}{digits}{entry.suffix}"
            allotments.append(Allotment(name, slots, ranks=entry.ranks, gpus=entry.gpus))
    return tuple(allotments)
