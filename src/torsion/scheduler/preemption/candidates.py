"""What preemption could free on each node. It only says where to look, so it may be a bit old."""

from bisect import bisect_left
from collections.abc import Callable, Collection
from math import inf
from operator import itemgetter
from typing import NamedTuple

from torsion.scheduler.backfill.availability import Amounts, free_at_present
from torsion.scheduler.placement.node_resources import NodeResources
from torsion.scheduler.running_job import RunningJob

_RENEW_AFTER_S = 0.5
# Of a node that has changed since, an older offer says nothing.
_OUTDATED_AFTER_S = 5
_MOST_ASSESSED = 1500
_SLOTS = itemgetter(0)


class Victim(NamedTuple):
    claim: RunningJob
    manner: str  # As PREEMPTPOLICY. Empty for a run that is leaving anyway.
    slots: int
    loss: float  # In slot-seconds.

    @property
    def loss_per_slot(self) -> float:
        return self.loss / max(1, self.slots)


# The runs on a node, or with a licence, that may give way now.
VictimsOn = Callable[[NodeResources], list[Victim]]


class Offer(NamedTuple):
    version: int
    at: float
    # As more victims go: the slots, bytes and GPUs that are free, the loss, and how fast it grows.
    steps: list[tuple[int, int, int, float, int]]

    def loss(self, wanted: Amounts, now: float) -> float:
        """Infinite if so much cannot be freed."""
        steps = self.steps
        for position in range(bisect_left(steps, wanted[0], key=_SLOTS), len(steps)):
            _, memory_bytes, gpus, loss, rate = steps[position]
            if wanted[1] <= memory_bytes and wanted[2] <= gpus:
                return loss + rate * (now - self.at)
        return inf


class Offers:
    """To the jobs of one rank. A large cluster is gone through over several batches."""

    def __init__(self) -> None:
        self.by_room: dict[NodeResources, Offer] = {}
        self.complete = False

    def renew(self, rooms: Collection[NodeResources], now: float, victims_on: VictimsOn) -> int:
        """Returns the effort."""
        due: list[tuple[bool, float, NodeResources]] = []
        for room in rooms:
            offer = self.by_room.get(room)
            age_s = abs(now - offer.at) if offer else inf
            changed = offer is None or offer.version != room.version
            if changed or age_s >= _RENEW_AFTER_S:
                due.append((changed, age_s, room))
        due.sort(key=itemgetter(0, 1))
        effort = 0
        while due and effort < _MOST_ASSESSED:
            room = due.pop()[2]
            self.by_room[room] = _offer(room, victims_on(room), now)
            effort += 1 + len(room.running)
        self.complete = not (due and due[-1][0] and due[-1][1] > _OUTDATED_AFTER_S)
        return effort + len(rooms) // 8


def _offer(room: NodeResources, victims: list[Victim], now: float) -> Offer:
    slots, memory_bytes, gpus = free_at_present(room)
    monopolised = room.monopolised and not any(it.claim.spans[room].exclusive for it in victims)
    for span in room.running:
        if span.end > now:
            break
        slots, memory_bytes, gpus = slots + span[2], memory_bytes + span[3], gpus + span[4]
        monopolised &= not span.exclusive
    loss, rate = 0.0, 0
    steps = [(slots, max(0, memory_bytes), max(0, gpus), loss, rate)]
    for victim in sorted(victims, key=lambda it: it.loss_per_slot):
        span = victim.claim.spans[room]
        slots, loss = slots + span.slots, loss + victim.loss
        if victim.manner != "SUSPEND":
            memory_bytes, gpus = memory_bytes + span.memory_bytes, gpus + span.gpus
        rate += victim.slots * (victim.manner == "REQUEUE")
        steps.append((slots, max(0, memory_bytes), max(0, gpus), loss, rate))
    return Offer(room.version, now, [] if monopolised else steps)
