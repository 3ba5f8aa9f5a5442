"""The nodes that a user's jobs stay away from, because earlier ones have failed there."""

from collections.abc import Collection, Iterator
from enum import IntEnum

from torsion.scheduler.placement.fit import fits_when_idle
from torsion.scheduler.placement.node_resources import ClusterResources, NodeResources
from torsion.scheduler.policy.job_policy import EffectivePolicy

_NO_ROOMS = frozenset[NodeResources]()
# If nearly every node is a last choice, a placement must not search them all for a better one.
_MOST_PASSED_OVER = 64
_MOST_CACHED = 10_000


class NodeAccess(IntEnum):
    """How freely a user's jobs go to a node. See also `NodeResources.shunned`."""

    OPEN = 0
    LAST_CHOICE = 1  # Only when no other node has room.
    IF_NEEDED = 2  # Only jobs that could never start without it.
    PAUSED = 3  # None, for the few seconds until a run there has a result.


class Exclusions:
    def __init__(self, capacity: ClusterResources) -> None:
        self._capacity = capacity
        self.by_user: dict[str, dict[NodeResources, NodeAccess]] = {}
        self._closed: dict[EffectivePolicy, frozenset[NodeResources]] = {}
        self._closed_epoch = -1

    def set(self, room: NodeResources, user: str, access: NodeAccess) -> None:
        rooms = self.by_user.setdefault(user, {})
        before = rooms.pop(room, NodeAccess.OPEN)
        if access is not NodeAccess.OPEN:
            rooms[room] = access
        elif not rooms:
            del self.by_user[user]
        if access is not before and max(access, before) >= NodeAccess.IF_NEEDED:
            self._capacity.note_gain(room, lasting=True)

    def closed_to(self, terms: EffectivePolicy) -> frozenset[NodeResources]:
        """The nodes that such a job may not have now."""
        if terms.user not in self.by_user:
            return _NO_ROOMS
        if self._closed_epoch != self._capacity.epoch or len(self._closed) > _MOST_CACHED:
            self._closed, self._closed_epoch = {}, self._capacity.epoch
        if terms not in self._closed:
            self._closed[terms] = self._find_closed(terms)
        return self._closed[terms]

    def offered(
        self, terms: EffectivePolicy, rooms: Collection[NodeResources]
    ) -> Collection[NodeResources]:
        """Those of `rooms` that such a job may have, with its last choices at the end."""
        if restricted := self.by_user.get(terms.user):
            return _Offered(rooms, restricted, self.closed_to(terms))
        return rooms

    def bookable(self, terms: EffectivePolicy) -> list[NodeResources]:
        rooms = self._capacity.bookable(terms.user)
        if closed := self.closed_to(terms):
            return [room for room in rooms if room not in closed]
        return rooms

    def _find_closed(self, terms: EffectivePolicy) -> frozenset[NodeResources]:
        restricted = self.by_user[terms.user]
        paused = frozenset(room for room in restricted if restricted[room] is NodeAccess.PAUSED)
        closed = frozenset(room for room in restricted if restricted[room] is NodeAccess.IF_NEEDED)
        if not closed:
            return paused
        others = [room for room in self._capacity.bookable(terms.user) if room not in closed]
        if terms.reservation:
            others = [room for room in others if _has_reservation(room, terms)]
        return closed | paused if fits_when_idle(terms.request, others) else paused


class _Offered(Collection[NodeResources]):
    """A view, because a placement on a large cluster seldom looks beyond the first nodes."""

    def __init__(
        self,
        rooms: Collection[NodeResources],
        restricted: Collection[NodeResources],
        closed: frozenset[NodeResources],
    ) -> None:
        self._rooms, self._restricted, self._closed = rooms, restricted, closed

    def __iter__(self) -> Iterator[NodeResources]:
        last_choices = []
        for room in self._rooms:
            if room not in self._restricted:
                yield room
            elif room not in self._closed:
                last_choices.append(room)
                if len(last_choices) == _MOST_PASSED_OVER:
                    yield from last_choices
                    last_choices = []
        yield from last_choices

    def __len__(self) -> int:
        return sum(room not in self._closed for room in self._rooms)

    def __contains__(self, room: object) -> bool:
        return room in self._rooms and room not in self._closed


def _has_reservation(room: NodeResources, terms: EffectivePolicy) -> bool:
    reservations = (span.reservation for span in room.reserved if span.reservation)
    return any(
        reservation.name in terms.reservations and reservation.answers_to(terms.reservation)
        for reservation in reservations
    )
