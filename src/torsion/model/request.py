"""What a job asks of the cluster."""

from msgspec import Struct


class Chunk(Struct, frozen=True, array_like=True):
    """`count` different nodes with `slots` each. A node must have, or be called, all `names`."""

    count: int = 1
    slots: int = 1
    names: tuple[str, ...] = ()


class Request(Struct, frozen=True, array_like=True):
    """A limit of 0 is no limit. Memory is the job's total, divided among its nodes by slots."""

    chunks: tuple[Chunk, ...] = (Chunk(),)
    memory_bytes: int = 0
    walltime_s: int = 0

    @property
    def slots(self) -> int:
        return sum(chunk.count * chunk.slots for chunk in self.chunks)


class Shape(Struct, frozen=True, array_like=True, cache_hash=True):
    """All that the scheduler knows of a waiting job. Jobs of one shape share one of these."""

    user: str
    group: str
    account: str
    queue: str
    request: Request
