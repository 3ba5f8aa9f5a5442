"""What each node has, what is taken on it, and until when."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple, Protocol

from torsion.model.resource_request import ResourceRequest
from torsion.model.run import Allocation
from torsion.model.scheduler_records import Reservation
from torsion.model.settings import Node

Amounts = tuple[int, int, int]  # Slots, bytes of memory and GPUs.

_NAME = attrgetter("name")
_END = attrgetter("end")
# If a node's unreserved memory falls by less than this share of its total, the fall is ignored
# until the last figure is this old.
_JITTER_SHARE = 0.01
_JITTER_IGNORED_S = 30


def exactly(node: str) -> str:
    """Returns a name that only this node has. Its plain name could be another node's property."""
    return f"@{node}"


def plain_name(exact: str) -> str:
    """The inverse of `exactly`."""
    return exact.removeprefix("@")


class OccupancyOwner(Protocol):
    """The part of a job's effective policy that decides which other jobs may share its nodes."""

    user: str
    request: ResourceRequest
    reservations: frozenset[str]
    has_sharing_constraints: bool

    def may_use(self, reservation: Reservation) -> bool: ...


class Occupancy(NamedTuple):
    """Resources of one node that a run, a backfill reservation or a reservation holds for a time.

    Hot loops read the fields by position, so their order matters.
    """

    end: float
    start: float
    slots: int
    memory_bytes: int = 0
    gpus: int = 0
    exclusive: bool = False
    job_policy: OccupancyOwner | None = None
    number: int = -1  # The job's number.
    element: int | None = None
    reservation: Reservation | None = None


class NodePolicy(NamedTuple):
    """What the policy says about one node. A limit of 0 means no limit."""

    single_job: bool = False
    single_user: bool = False
    max_jobs: int = 0
    max_jobs_per_user: int = 0
    max_load: float = 0.0
    priority: float = 0.0
    speed: float = 1.0
    formula: tuple[tuple[str, float], ...] = (("PRIORITY", 1.0),)  # PRIORITYF's terms.


class NodeResources:
    """One node's slots, memory and GPUs, and its timeline.

    More may be taken than the node has, after an admin has shrunk it. The pool of a generic
    resource is also one of these, with no `names` and with one slot for each unit.
    """

    __slots__ = (
        "base_bytes",
        "excluded_users",
        "free_slots",
        "gpu_numbers",
        "gpus",
        "in_service",
        "is_open",
        "is_taken_exclusively",
        "last_gain",
        "load",
        "memory_bytes",
        "name",
        "names",
        "policy",
        "reserved",
        "restricts",
        "running",
        "running_slots",
        "slots",
        "taken",
        "taken_bytes",
        "taken_gpus",
        "unreserved_at",
        "unreserved_bytes",
        "version",
    )

    def __init__(self, name: str) -> None:
        # What the node has.
        self.name = name
        self.names = frozenset[str]()  # The names and properties by which a job can ask for it.
        self.slots = 0
        self.gpus = 0
        self.gpu_numbers: tuple[int, ...] = ()
        self.memory_bytes: int | None = None  # None until the node has reported it.

        # What is taken at present.
        self.taken: set[int] = set()
        self.free_slots: list[int] = []
        self.taken_gpus: set[int] = set()
        self.taken_bytes = 0
        self.is_taken_exclusively = False
        self.unreserved_bytes = 0  # Memory that is in use although no run has reserved it.
        self.unreserved_at = 0.0  # When that figure was taken.
        self.base_bytes = 0  # The part that stays in use when all runs have ended.
        self.load = 0.0

        # Which jobs may start on it.
        self.in_service = False
        self.is_open = False  # It is in service and not full.
        self.excluded_users: set[str] = set()  # It cannot run their jobs for the time being.
        self.policy = NodePolicy()
        # Above 0 if its policy, its reservations or its runs restrict which jobs may share it.
        self.restricts = 0

        # Its timeline.
        self.running: list[Occupancy] = []  # Sorted by end.
        self.running_slots = 0
        self.reserved: tuple[Occupancy, ...] = ()  # By administrative and standing reservations.
        self.version = 0  # Raised by everything that changes what it will have free, and when.
        self.last_gain = 0  # The cluster's `gains` when something last became free here.

    @property
    def full(self) -> bool:
        return self.is_taken_exclusively or len(self.taken) >= self.slots

    @property
    def unavailable_bytes(self) -> int:
        return self.taken_bytes + self.unreserved_bytes

    @property
    def overloaded(self) -> bool:
        return 0 < self.policy.max_load <= self.load

    def admits(self, user: str) -> bool:
        """False if the node is closed to the user's jobs, and nobody knows for how long."""
        idle_but_loaded = self.overloaded and not self.running
        return self.in_service and user not in self.excluded_users and not idle_but_loaded

    def size(self) -> tuple[frozenset[str], int, int, int | None]:
        return self.names, self.slots, self.gpus, self.memory_bytes

    def resize(self, node: Node, abilities: tuple[str, ...]) -> None:
        names = (self.name, self.name.partition(".")[0], exactly(self.name))
        self.names = frozenset((*names, *node.properties, *abilities))
        self.slots = node.slots
        self.gpus = node.gpu_count
        self.gpu_numbers = node.gpu_numbers
        self.memory_bytes = node.hardware.memory_bytes if node.hardware else None
        self.free_slots = [slot for slot in range(self.slots) if slot not in self.taken]

    def add_run(self, occupancy: Occupancy) -> None:
        insort(self.running, occupancy, key=_END)
        self._count_run(occupancy, 1)

    def remove_run(self, occupancy: Occupancy) -> None:
        first_with_same_end = bisect_left(self.running, occupancy.end, key=_END)
        del self.running[self.running.index(occupancy, first_with_same_end)]
        self._count_run(occupancy, -1)

    def has_overdue_run(self, now: float) -> bool:
        """Whether a run is evicted or over its walltime: ended on the timeline, but not in fact."""
        return bool(self.running) and self.running[0].end <= now

    def free_gpus(self, count: int) -> tuple[int, ...]:
        """Returns the numbers of the first `count` free GPUs."""
        return tuple([gpu for gpu in self.gpu_numbers if gpu not in self.taken_gpus][:count])

    def has_free(self, slots: int, memory_bytes: int, gpus: int) -> bool:
        return (
            len(self.taken) + slots <= self.slots
            and (not memory_bytes or self._has_memory(self.unavailable_bytes + memory_bytes))
            and (not gpus or len(self.taken_gpus) + gpus <= self.gpus)
        )

    def has_in_all(self, slots: int, memory_bytes: int, gpus: int) -> bool:
        return slots <= self.slots and gpus <= self.gpus and self._has_memory(memory_bytes)

    def _has_memory(self, memory_bytes: int) -> bool:
        return self.memory_bytes is None or memory_bytes <= self.memory_bytes

    def _count_run(self, occupancy: Occupancy, sign: int) -> None:
        self.running_slots += sign * occupancy.slots
        if occupancy.job_policy and occupancy.job_policy.request.single_user:
            self.restricts += sign
        self.version += 1


Shares = dict[NodeResources, Amounts]  # How much a job takes on each of its nodes.


class ClusterResources:
    """The resources of all nodes, with counters that tell the scheduler's caches what changed."""

    def __init__(self) -> None:
        self.nodes: dict[str, NodeResources] = {}
        self.names: list[str] = []  # The nodes' names, sorted.
        # The nodes that are in service and not full, sorted by name. Placement looks at no others.
        self.open: list[NodeResources] = []
        self.allocation_count = 0
        self.has_load_limits = False

        self.gains = 0  # Raised whenever something becomes free on a node.
        self.epoch = 0  # Raised by everything that changes whether a job could ever fit.
        self.size_version = 0  # Raised when a node comes, goes, or changes its size or names.
        self.memory_version = 0  # Raised when a node's unreserved memory changes enough to matter.

        self._in_service: list[NodeResources] | None = None
        self._exclusion_count = 0

    def define(self, record: Node, abilities: tuple[str, ...] = ()) -> None:
        """Adds a node, or takes over the new size and properties of a known one."""
        node = self.nodes.get(record.name)
        if node is None:
            node = self.nodes[record.name] = NodeResources(record.name)
            insort(self.names, record.name)
        old_size = node.size()
        node.resize(record, abilities)
        if node.size() != old_size:
            self.size_version += 1
        self._update_open(node)

    def remove(self, name: str) -> None:
        self.set_in_service(name, False)
        self._exclusion_count -= len(self.nodes.pop(name).excluded_users)
        del self.names[bisect_left(self.names, name)]
        self.size_version += 1

    def note_gain(self, node: NodeResources, *, lasting: bool = False) -> None:
        """Records that something has become free. A `lasting` gain was not on the timeline."""
        self.gains += 1
        node.last_gain = self.gains
        if lasting:
            self.epoch += 1

    def advance_epoch(self) -> None:
        """Drops every conclusion that a job can never fit, or cannot start any sooner."""
        self.epoch += 1

    def set_load(self, name: str, load: float) -> None:
        node = self.nodes[name]
        was_overloaded = node.overloaded
        node.load = load
        if was_overloaded and not node.overloaded:
            self.note_gain(node, lasting=True)

    def set_unreserved(self, name: str, unreserved_bytes: int, now: float) -> None:
        """Takes a node's report of the memory that is in use without a reservation.

        A rise counts at once, because that keeps running jobs safe.
        """
        node = self.nodes[name]
        fall = node.unreserved_bytes - unreserved_bytes
        is_jitter = abs(fall) < _JITTER_SHARE * (node.memory_bytes or 0)
        if fall > 0 and is_jitter and now - node.unreserved_at < _JITTER_IGNORED_S:
            return
        idle_bytes = min(node.base_bytes, unreserved_bytes)
        if all(occupancy.memory_bytes for occupancy in node.running):
            # Every run has reserved its memory, so none of the unreserved memory is theirs.
            idle_bytes = unreserved_bytes
        node.unreserved_at = now
        if fall or idle_bytes != node.base_bytes:
            node.unreserved_bytes = unreserved_bytes
            node.base_bytes = idle_bytes
            node.version += 1
            if fall > 0 or not is_jitter:
                self.memory_version += 1
        if fall > 0:
            self.note_gain(node)

    def note_refusal(self, name: str, wanted_bytes: int) -> None:
        """Records that the node has less than `wanted_bytes` free, whatever it has reported."""
        node = self.nodes[name]
        if node.memory_bytes is not None:
            at_least = node.memory_bytes - node.taken_bytes - wanted_bytes + 1
            node.unreserved_bytes = max(node.unreserved_bytes, at_least)
            node.version += 1

    def set_excluded(self, name: str, user: str, excluded: bool) -> None:
        node = self.nodes[name]
        self._exclusion_count -= len(node.excluded_users)
        if excluded:
            node.excluded_users.add(user)
            self.advance_epoch()
        else:
            node.excluded_users.discard(user)
            self.note_gain(node, lasting=True)
        self._exclusion_count += len(node.excluded_users)

    def set_in_service(self, name: str, in_service: bool) -> None:
        node = self.nodes[name]
        if in_service and not node.in_service:
            self.note_gain(node, lasting=True)
        if in_service != node.in_service:
            node.in_service = in_service
            self._in_service = None
            self.advance_epoch()
        self._update_open(node)

    def in_service(self) -> list[NodeResources]:
        if self._in_service is None:
            self._in_service = [node for node in self.nodes.values() if node.in_service]
        return self._in_service

    def reservable(self, user: str) -> list[NodeResources]:
        """Returns the nodes on which the user's jobs can be given backfill reservations."""
        if not self._exclusion_count and not self.has_load_limits:
            return self.in_service()
        return [node for node in self.in_service() if node.admits(user)]

    def take(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            node = self.nodes[allocation.node]
            self.allocation_count += 1
            node.taken.update(allocation.slots)
            node.taken_gpus.update(allocation.gpus)
            node.taken_bytes += allocation.memory_bytes
            if allocation.exclusive:
                node.is_taken_exclusively = True
            for slot in allocation.slots:
                if slot < node.slots:
                    node.free_slots.remove(slot)
            self._update_open(node)

    def release(self, allocation: Allocation) -> None:
        node = self.nodes[allocation.node]
        self.allocation_count -= 1
        node.taken.difference_update(allocation.slots)
        node.taken_gpus.difference_update(allocation.gpus)
        node.taken_bytes -= allocation.memory_bytes
        if allocation.exclusive:
            node.is_taken_exclusively = False
        for slot in allocation.slots:
            if slot < node.slots:
                insort(node.free_slots, slot)
        self.note_gain(node)
        self._update_open(node)

    def _update_open(self, node: NodeResources) -> None:
        is_open = node.in_service and not node.full
        if is_open == node.is_open:
            return
        node.is_open = is_open
        position = bisect_left(self.open, node.name, key=_NAME)
        if is_open:
            self.open.insert(position, node)
        else:
            del self.open[position]
