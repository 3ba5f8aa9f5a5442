"""What each node has free."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from torsion.model.run import Allocation
from torsion.model.scheduler_records import Reservation
from torsion.model.settings import Node

if TYPE_CHECKING:
    from torsion.scheduler.policy.job_policy import EffectivePolicy

_NAME, _END = attrgetter("name"), attrgetter("end")
# A fall in a node's unreserved memory of less than this share of its total is taken late.
_JITTER_SHARE, _JITTER_IGNORED_S = 0.01, 30


def exactly(node: str) -> str:
    """A name of the node's that no other has, even as a property."""
    return f"@{node}"


def name_in(exact: str) -> str:
    return exact.removeprefix("@")


class Span(NamedTuple):
    """A share of a node for a time: a run's, a waiting job's booking, or a reservation's."""

    end: float
    start: float
    slots: int
    memory_bytes: int = 0
    gpus: int = 0
    exclusive: bool = False
    terms: "EffectivePolicy | None" = None
    number: int = -1
    element: int | None = None
    reservation: Reservation | None = None


class NodePolicy(NamedTuple):
    """What the policy says of one node. A limit of 0 is no limit."""

    single_job: bool = False
    single_user: bool = False
    most_jobs: int = 0
    most_jobs_per_user: int = 0
    most_load: float = 0.0
    priority: float = 0.0
    speed: float = 1.0
    formula: tuple[tuple[str, float], ...] = (("PRIORITY", 1.0),)


class NodeResources:
    """One node's slots, memory and GPUs. It may be overfull after an admin shrinks it.

    A counted resource is a room too, with no `names` and a slot for each licence.
    """

    __slots__ = (
        *("free_slots", "gained_at", "gpus", "in_service", "is_open", "load", "memory_bytes"),
        *("monopolised", "name", "names", "reserved", "restricts", "rules", "running"),
        *("running_slots", "shunned", "slots", "taken", "taken_bytes", "taken_gpus", "version"),
        *("base_bytes", "gpu_numbers", "unreserved_at", "unreserved_bytes"),
    )

    def __init__(self, name: str) -> None:
        self.name = name
        self.names = frozenset[str]()
        self.slots = 0
        self.gpus = 0
        self.gpu_numbers: tuple[int, ...] = ()
        self.memory_bytes: int | None = None  # None until the node has said.
        self.taken: set[int] = set()
        self.taken_gpus: set[int] = set()
        self.taken_bytes = 0
        # The memory in use that no run has reserved, and when that figure was taken.
        self.unreserved_bytes, self.unreserved_at = 0, 0.0
        self.base_bytes = 0  # The part of it that stays when all runs have ended.
        self.free_slots: list[int] = []
        self.is_open = False
        self.monopolised = False
        self.shunned: set[str] = set()  # Users whose jobs it cannot run for now.
        self.in_service = False
        self.load = 0.0
        self.rules = NodePolicy()
        self.restricts = 0  # How many of its rules and jobs make it matter who shares it.
        self.running: list[Span] = []  # By their ends.
        self.running_slots = 0
        self.reserved: tuple[Span, ...] = ()
        self.version = 0  # Raised by all that changes what it will have free, and when.
        self.gained_at = 0  # When, among the cluster's gains, something last became free here.

    @property
    def full(self) -> bool:
        return self.monopolised or len(self.taken) >= self.slots

    @property
    def unavailable_bytes(self) -> int:
        return self.taken_bytes + self.unreserved_bytes

    @property
    def overloaded(self) -> bool:
        return 0 < self.rules.most_load <= self.load

    def admits(self, user: str) -> bool:
        """Unless it is closed to the user's jobs for nobody knows how long."""
        idle_but_loaded = self.overloaded and not self.running
        return self.in_service and user not in self.shunned and not idle_but_loaded

    def size(self) -> tuple[frozenset[str], int, int, int | None]:
        return self.names, self.slots, self.gpus, self.memory_bytes

    def add_run(self, span: Span) -> None:
        insort(self.running, span, key=_END)
        self._count(span, 1)

    def remove_run(self, span: Span) -> None:
        del self.running[self.running.index(span, bisect_left(self.running, span.end, key=_END))]
        self._count(span, -1)

    def _count(self, span: Span, sign: int) -> None:
        self.running_slots += sign * span.slots
        self.restricts += sign * bool(span.terms and span.terms.request.single_user)
        self.version += 1

    def resize(self, node: Node, abilities: tuple[str, ...]) -> None:
        names = (self.name, self.name.partition(".")[0], exactly(self.name))
        self.names = frozenset((*names, *node.properties, *abilities))
        self.slots, self.gpus = node.slots, node.gpu_count
        self.gpu_numbers = node.gpu_numbers
        self.memory_bytes = node.hardware.memory_bytes if node.hardware else None
        self.free_slots = [slot for slot in range(self.slots) if slot not in self.taken]

    def free_gpus(self, count: int) -> tuple[int, ...]:
        return tuple([gpu for gpu in self.gpu_numbers if gpu not in self.taken_gpus][:count])

    def has_free(self, slots: int, memory_bytes: int, gpus: int) -> bool:
        return (
            len(self.taken) + slots <= self.slots
            and (not memory_bytes or self._holds(self.unavailable_bytes + memory_bytes))
            and (not gpus or len(self.taken_gpus) + gpus <= self.gpus)
        )

    def has_in_all(self, slots: int, memory_bytes: int, gpus: int) -> bool:
        return slots <= self.slots and gpus <= self.gpus and self._holds(memory_bytes)

    def _holds(self, memory_bytes: int) -> bool:
        return self.memory_bytes is None or memory_bytes <= self.memory_bytes


class ClusterResources:
    def __init__(self) -> None:
        self.rooms: dict[str, NodeResources] = {}
        self.names: list[str] = []  # Of the rooms, in order.
        # In service and not full, by name. Placement looks at no others.
        self.open: list[NodeResources] = []
        self.allotments = 0  # How many are taken.
        self.has_load_limits = False
        self._in_service: list[NodeResources] | None = None
        self._shunnings = 0
        self.gains = 0
        self.memory_changed = False  # Until the scheduler has taken note.
        self.epoch = 0  # Raised by all that changes whether a job could ever fit.
        self.resized = True  # Until the scheduler has taken note.

    def define(self, node: Node, abilities: tuple[str, ...] = ()) -> None:
        if (room := self.rooms.get(node.name)) is None:
            room = self.rooms[node.name] = NodeResources(node.name)
            insort(self.names, node.name)
        before = room.size()
        room.resize(node, abilities)
        self.resized |= room.size() != before
        self._review(room)

    def note_gain(self, room: NodeResources, *, lasting: bool = False) -> None:
        room.gained_at = self.gains = self.gains + 1
        self.epoch += lasting

    def set_load(self, name: str, load: float) -> None:
        room = self.rooms[name]
        overloaded, room.load = room.overloaded, load
        if overloaded and not room.overloaded:
            self.note_gain(room, lasting=True)

    def set_unreserved(self, name: str, unreserved_bytes: int, now: float) -> None:
        """Takes a node's report. A rise counts at once, because it keeps running jobs safe."""
        room = self.rooms[name]
        fall = room.unreserved_bytes - unreserved_bytes
        is_jitter = abs(fall) < _JITTER_SHARE * (room.memory_bytes or 0)
        if fall > 0 and is_jitter and now - room.unreserved_at < _JITTER_IGNORED_S:
            return
        base_bytes = min(room.base_bytes, unreserved_bytes)
        if all(span.memory_bytes for span in room.running):
            base_bytes = unreserved_bytes
        room.unreserved_at = now
        if fall or base_bytes != room.base_bytes:
            room.unreserved_bytes, room.base_bytes = unreserved_bytes, base_bytes
            room.version += 1
            self.memory_changed |= fall > 0 or not is_jitter
        if fall > 0:
            self.note_gain(room)

    def note_refusal(self, name: str, wanted_bytes: int) -> None:
        """The node has found that it has less than this free, whatever it has reported."""
        room = self.rooms[name]
        if room.memory_bytes is not None:
            at_least = room.memory_bytes - room.taken_bytes - wanted_bytes + 1
            room.unreserved_bytes = max(room.unreserved_bytes, at_least)
            room.version += 1

    def set_shunned(self, name: str, user: str, shunned: bool) -> None:
        room = self.rooms[name]
        self._shunnings += shunned - (user in room.shunned)
        if shunned:
            room.shunned.add(user)
            self.epoch += 1
        else:
            room.shunned.discard(user)
            self.note_gain(room, lasting=True)

    def remove(self, name: str) -> None:
        self.set_in_service(name, False)
        self._shunnings -= len(self.rooms.pop(name).shunned)
        del self.names[bisect_left(self.names, name)]
        self.resized = True

    def set_in_service(self, name: str, in_service: bool) -> None:
        room = self.rooms[name]
        if in_service and not room.in_service:
            self.note_gain(room, lasting=True)
        if in_service != room.in_service:
            room.in_service, self._in_service = in_service, None
            self.epoch += 1
        self._review(room)

    def in_service(self) -> list[NodeResources]:
        if self._in_service is None:
            self._in_service = [room for room in self.rooms.values() if room.in_service]
        return self._in_service

    def bookable(self, user: str) -> list[NodeResources]:
        if not self._shunnings and not self.has_load_limits:
            return self.in_service()
        return [it for it in self.in_service() if it.admits(user)]

    def take(self, allotments: Iterable[Allocation]) -> None:
        for allotment in allotments:
            room = self.rooms[allotment.node]
            self.allotments += 1
            room.taken.update(allotment.slots)
            room.taken_gpus.update(allotment.gpus)
            room.taken_bytes += allotment.memory_bytes
            room.monopolised |= allotment.exclusive
            for slot in allotment.slots:
                if slot < room.slots:
                    room.free_slots.remove(slot)
            self._review(room)

    def release(self, allotment: Allocation) -> None:
        room = self.rooms[allotment.node]
        self.allotments -= 1
        room.taken.difference_update(allotment.slots)
        room.taken_gpus.difference_update(allotment.gpus)
        room.taken_bytes -= allotment.memory_bytes
        room.monopolised &= not allotment.exclusive
        for slot in allotment.slots:
            if slot < room.slots:
                insort(room.free_slots, slot)
        self.note_gain(room)
        self._review(room)

    def _review(self, room: NodeResources) -> None:
        is_open = room.in_service and not room.full
        if is_open != room.is_open:
            room.is_open, position = is_open, bisect_left(self.open, room.name, key=_NAME)
            if is_open:
                self.open.insert(position, room)
            else:
                del self.open[position]
