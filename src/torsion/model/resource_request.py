"""What a job asks of the cluster."""

from enum import StrEnum

from msgspec import Struct


class Chunk(Struct, frozen=True, array_like=True):
    """`count` pieces, each on one node. That node must have, or be called, all `names`."""

    count: int = 1
    slots: int = 1
    names: tuple[str, ...] = ()
    gpus: int = 0
    memory_bytes: int = 0  # 0: its share of the job's.
    ranks: int | None = None  # Lines in the node file. None: one for each slot.
    scattered: bool = True  # No two pieces of scattered chunks share a node.
    without: tuple[str, ...] = ()  # Names and properties that its nodes must not have.

    def suits(self, names: frozenset[str]) -> bool:
        """Whether a node with these names and properties may take one of its pieces."""
        return names.issuperset(self.names) and names.isdisjoint(self.without)


class ProcessLimits(Struct, frozen=True, array_like=True):
    """Limits that have no bearing on where a job runs. 0 is no limit."""

    cpu_s: int = 0
    virtual_bytes: int = 0
    process_cpu_s: int = 0
    process_virtual_bytes: int = 0
    file_bytes: int = 0


class Mechanism(StrEnum):
    CRIU = "criu"
    SIGNAL = "signal"  # The application saves its own state.
    SCRIPTS = "scripts"


class Checkpointing(Struct, frozen=True, array_like=True):
    mechanism: Mechanism | None = None  # None: whichever its node has.
    signal: int = 0
    interval_s: float = 0.0
    depth: int = 1
    at_shutdown: bool = False
    folder: bytes = b""  # Empty for the node's own.


class ResumePlaceholder(Struct, frozen=True, array_like=True):
    """Whose place a shape holds in the scheduler: a job's or element's that was interrupted."""

    number: int
    element: int | None
    suspended: bool


class ResourceRequest(Struct, frozen=True, array_like=True):
    """A limit of 0 is no limit. Memory is the job's total, divided among its nodes by slots."""

    chunks: tuple[Chunk, ...] = (Chunk(),)
    memory_bytes: int = 0
    walltime_s: int = 0
    exclusive: bool = False
    ceilings: ProcessLimits = ProcessLimits()
    # Names and properties. A node must have one from each of `among`, and none of `avoided`.
    among: tuple[tuple[str, ...], ...] = ()
    avoided: tuple[str, ...] = ()
    counted: tuple[tuple[str, int], ...] = ()  # Of cluster-wide resources, such as licences.
    spread: bool = False  # It asked in so many words for a node to each piece.
    single_user: bool = False  # It shares nodes with its owner's jobs alone.

    @property
    def slots(self) -> int:
        return sum(chunk.count * chunk.slots for chunk in self.chunks)

    @property
    def gpus(self) -> int:
        return sum(chunk.count * chunk.gpus for chunk in self.chunks)

    def as_one_chunk(self) -> Chunk:
        chunks = self.chunks
        return Chunk(
            1,
            self.slots,
            tuple(dict.fromkeys(name for it in chunks for name in it.names)),
            self.gpus,
            sum(it.count * it.memory_bytes for it in chunks),
            sum(it.count * (it.slots if it.ranks is None else it.ranks) for it in chunks),
            without=tuple(dict.fromkeys(name for chunk in chunks for name in chunk.without)),
        )


class RequestGroup(Struct, frozen=True, array_like=True, cache_hash=True):
    """All that the scheduler knows of a waiting job. Jobs of one shape share one of these."""

    user: str
    group: str
    account: str
    queue: str
    request: ResourceRequest
    priority: int = 0  # Among its owner's jobs.
    kill_delay_s: int | None = None
    fault_tolerant: bool = False
    qos: str = ""  # Empty for its credentials' default.
    reservation: str = ""  # The only place where it may run.
    system_priority: int = 0
    checkpointing: Checkpointing | None = None
    warning: tuple[int, int] | None = None  # A signal, and how long before the walltime it comes.
    stand_in: ResumePlaceholder | None = None
