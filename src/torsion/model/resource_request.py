"""What a job asks of the cluster."""

from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace


class Chunk(Struct, frozen=True, array_like=True):
    """One term of a request such as `nodes=2:ppn=8`: `count` equal pieces, each on one node."""

    count: int = 1
    slots: int = 1
    names: tuple[str, ...] = ()  # Each must be the name of a piece's node, or a property of it.
    gpus: int = 0
    memory_bytes: int = 0  # For each piece. 0 means the piece's share of the job's memory.
    ranks: int | None = None  # A piece's lines in the node file. None means one for each slot.
    scattered: bool = True  # No two pieces of scattered chunks share a node.
    without: tuple[str, ...] = ()  # Names and properties that its nodes must not have.

    def suits(self, names: frozenset[str]) -> bool:
        """Whether a node with these names and properties may take one of its pieces."""
        return names.issuperset(self.names) and names.isdisjoint(self.without)


class ProcessLimits(Struct, frozen=True, array_like=True):
    """The limits that have no bearing on where a job runs. A value of 0 means no limit."""

    cpu_s: int = 0
    virtual_bytes: int = 0
    process_cpu_s: int = 0
    process_virtual_bytes: int = 0
    file_bytes: int = 0


class Mechanism(StrEnum):
    """A way of taking checkpoints."""

    CRIU = "criu"
    SIGNAL = "signal"  # The application saves its own state.
    SCRIPTS = "scripts"  # The site's checkpoint_script and restart_script.


class Checkpointing(Struct, frozen=True, array_like=True):
    """How a job is checkpointed, from `qsub -c`."""

    mechanism: Mechanism | None = None  # None means whichever mechanism the node has.
    signal: int = 0  # The signal that makes the application save its state, or 0.
    interval_s: float = 0.0  # The time between periodic checkpoints, or 0 for none.
    depth: int = 1  # How many images are kept.
    at_shutdown: bool = False
    directory: bytes = b""  # Where images are written. It is empty for the node's own directory.


class FailurePolicy(Struct, frozen=True, array_like=True):
    """What is done when a run of a job fails."""

    retries: int = 0  # For the job, or for each element.
    # What the limit is multiplied by for a retry, after a run was killed for exceeding it.
    memory_factor: float = 1.0
    time_factor: float = 1.0
    max_failures: int = 0  # After so many, an array starts no more elements. 0 means no limit.


class RetryState(Struct, frozen=True, array_like=True):
    """How far the retries of a job or an element have got."""

    count: int = 0
    # The raised limits. 0 means that the job's own request holds.
    memory_bytes: int = 0
    walltime_s: int = 0
    # What the failed runs have used.
    spent_walltime_s: float = 0.0
    spent_cpu_s: float = 0.0

    @property
    def is_raised(self) -> bool:
        return bool(self.memory_bytes or self.walltime_s)


class ResumePlaceholder(Struct, frozen=True, array_like=True):
    """Marks a request group as the resume placeholder of one interrupted job or element."""

    number: int
    element: int | None
    suspended: bool  # Whether it resumes a suspended run. Otherwise it starts a new run.


class ResourceRequest(Struct, frozen=True, array_like=True):
    """The resources that a job asks for, and the nodes that it accepts. 0 means no limit."""

    chunks: tuple[Chunk, ...] = (Chunk(),)
    memory_bytes: int = 0  # The job's total, which is divided among its nodes by their slots.
    walltime_s: int = 0
    exclusive: bool = False
    process_limits: ProcessLimits = ProcessLimits()
    # Node names and properties. A node must have one from each tuple in `among`, and none of those
    # in `avoided`.
    among: tuple[tuple[str, ...], ...] = ()
    avoided: tuple[str, ...] = ()
    generic: tuple[tuple[str, int], ...] = ()  # Amounts of generic resources, such as licences.
    spread: bool = False  # Whether the job explicitly asked for a separate node for each piece.
    single_user: bool = False  # Whether the job shares nodes only with its owner's other jobs.

    @property
    def slots(self) -> int:
        return sum(chunk.count * chunk.slots for chunk in self.chunks)

    @property
    def gpus(self) -> int:
        return sum(chunk.count * chunk.gpus for chunk in self.chunks)

    @property
    def total_memory_bytes(self) -> int:
        """The job's memory, whether it was given as a total or for each chunk."""
        of_chunks = sum(chunk.count * chunk.memory_bytes for chunk in self.chunks)
        return max(self.memory_bytes, of_chunks)

    def raised_to(self, retry: RetryState) -> "ResourceRequest":
        """Returns the request of a retry. More memory is divided among the chunks as before."""
        request = replace(self, walltime_s=retry.walltime_s or self.walltime_s)
        old_bytes, new_bytes = self.total_memory_bytes, retry.memory_bytes
        if not (old_bytes and new_bytes):
            return request
        chunks = [
            replace(chunk, memory_bytes=chunk.memory_bytes * new_bytes // old_bytes)
            for chunk in self.chunks
        ]
        memory_bytes = self.memory_bytes * new_bytes // old_bytes
        return replace(request, chunks=tuple(chunks), memory_bytes=memory_bytes)

    def as_one_chunk(self) -> Chunk:
        """Returns a chunk that asks for all the request's pieces together on one node."""
        names: list[str] = []
        without: list[str] = []
        memory_bytes = ranks = 0
        for chunk in self.chunks:
            names += chunk.names
            without += chunk.without
            memory_bytes += chunk.count * chunk.memory_bytes
            ranks += chunk.count * (chunk.slots if chunk.ranks is None else chunk.ranks)
        return Chunk(
            count=1,
            slots=self.slots,
            names=tuple(dict.fromkeys(names)),
            gpus=self.gpus,
            memory_bytes=memory_bytes,
            ranks=ranks,
            without=tuple(dict.fromkeys(without)),
        )


class RequestGroup(Struct, frozen=True, array_like=True, cache_hash=True):
    """All that the scheduler knows about a waiting job, apart from its place in the queue.

    Jobs that are equal in all these fields share one object, and the scheduler treats them alike.
    So a scheduling pass takes time for each group, and not for each job.
    """

    user: str
    group: str
    account: str
    queue: str
    request: ResourceRequest
    priority: int = 0  # From `qsub -p`. It orders the job among its owner's jobs.
    kill_delay_s: int | None = None
    fault_tolerant: bool = False  # Whether the job goes on if it loses a sister node.
    qos: str = ""  # Empty for the default QOS of the job's credentials.
    reservation: str = ""  # The reservation outside which the job may not run, if there is one.
    system_priority: int = 0  # From setspri. A job that has one goes before all that have none.
    checkpointing: Checkpointing | None = None
    # A signal to send to the job, and how many seconds before the end of its walltime.
    warning: tuple[int, int] | None = None
    placeholder: ResumePlaceholder | None = None
    failure_policy: FailurePolicy | None = None

    def raised_to(self, retry: RetryState | None) -> "RequestGroup":
        """Returns the group of a run that may be a retry with more memory or time."""
        if retry is None or not retry.is_raised:
            return self
        return replace(self, request=self.request.raised_to(retry))
