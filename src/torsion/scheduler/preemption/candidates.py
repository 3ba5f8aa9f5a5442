"""The runs that could be preempted, and a summary of what that would free on each node.

The summaries only tell the search for victims which nodes to look at first, so they may be a
little out of date.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection
from math import inf
from operator import attrgetter, itemgetter
from typing import NamedTuple

from torsion.scheduler.backfill.availability import free_at_present
from torsion.scheduler.placement.node_resources import Amounts, NodeResources
from torsion.scheduler.running_job import RunningJob

_RENEW_AFTER_S = 0.5
# An offer that is older than this is useless if its node has changed since.
_OUTDATED_AFTER_S = 5
_MAX_EFFORT = 1500
_SLOTS = itemgetter(0)


class Victim(NamedTuple):
    """A run that may be preempted, and what that would cost."""

    running_job: RunningJob
    preempt_policy: str  # A value of PREEMPTPOLICY, or "" for a run that is leaving anyway.
    slots: int
    loss: float  # The work that would be lost, in slot-seconds.

    @property
    def loss_per_slot(self) -> float:
        return self.loss / max(1, self.slots)


# Returns the runs on a node, or in a pool, that may be preempted now.
VictimsOn = Callable[[NodeResources], list[Victim]]


class Offer(NamedTuple):
    """What preemption could free on one node, and at what loss."""

    node_version: int
    made_at: float
    # One step for each further victim, cheapest first: the slots, bytes and GPUs that are then
    # free, the loss so far, and by how much that loss grows each second.
    steps: list[tuple[int, int, int, float, int]]

    def loss(self, wanted: Amounts, now: float) -> float:
        """Returns the loss for freeing so much, which is infinite if that cannot be done."""
        steps = self.steps
        for position in range(bisect_left(steps, wanted[0], key=_SLOTS), len(steps)):
            _, memory_bytes, gpus, loss, loss_per_s = steps[position]
            if wanted[1] <= memory_bytes and wanted[2] <= gpus:
                return loss + loss_per_s * (now - self.made_at)
        return inf


class Offers:
    """Every node's offer to the preemptors of one level."""

    def __init__(self) -> None:
        self.by_node: dict[NodeResources, Offer] = {}
        self.complete = False  # Every node has an offer that is good enough to use.

    def renew(self, nodes: Collection[NodeResources], now: float, victims_on: VictimsOn) -> int:
        """Renews the offers that need it most, and returns the effort.

        A large cluster takes several calls, in several batches.
        """
        due: list[tuple[bool, float, NodeResources]] = []
        for node in nodes:
            offer = self.by_node.get(node)
            age_s = abs(now - offer.made_at) if offer else inf
            has_changed = offer is None or offer.node_version != node.version
            if has_changed or age_s >= _RENEW_AFTER_S:
                due.append((has_changed, age_s, node))
        due.sort(key=itemgetter(0, 1))
        effort = 0
        while due and effort < _MAX_EFFORT:
            node = due.pop()[2]
            self.by_node[node] = _make_offer(node, victims_on(node), now)
            effort += 1 + len(node.running)
        self.complete = True
        if due:
            has_changed, age_s, _ = due[-1]
            self.complete = not (has_changed and age_s > _OUTDATED_AFTER_S)
        return effort + len(nodes) // 8


def _make_offer(node: NodeResources, victims: list[Victim], now: float) -> Offer:
    slots, memory_bytes, gpus = free_at_present(node)
    stays_exclusive = node.is_taken_exclusively and not any(
        victim.running_job.occupancies[node].exclusive for victim in victims
    )
    # The runs that are evicted already, or over their walltimes, leave at no cost.
    for occupancy in node.running:
        if occupancy.end > now:
            break
        slots += occupancy.slots
        memory_bytes += occupancy.memory_bytes
        gpus += occupancy.gpus
        if occupancy.exclusive:
            stays_exclusive = False
    if stays_exclusive:
        return Offer(node.version, now, [])

    loss = 0.0
    loss_per_s = 0
    steps = [(slots, max(0, memory_bytes), max(0, gpus), loss, loss_per_s)]
    for victim in sorted(victims, key=attrgetter("loss_per_slot")):
        occupancy = victim.running_job.occupancies[node]
        slots += occupancy.slots
        loss += victim.loss
        if victim.preempt_policy != "SUSPEND":  # A suspended run keeps its memory and GPUs.
            memory_bytes += occupancy.memory_bytes
            gpus += occupancy.gpus
        if victim.preempt_policy == "REQUEUE":
            loss_per_s += victim.slots
        steps.append((slots, max(0, memory_bytes), max(0, gpus), loss, loss_per_s))
    return Offer(node.version, now, steps)
