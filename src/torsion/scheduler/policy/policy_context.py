"""All that a shape's terms depend on, besides the shape."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from torsion.model.resource_request import RequestGroup
from torsion.model.scheduler_records import Reservation
from torsion.model.settings import Queue, Server
from torsion.scheduler.config.policy import Attributes, Policy
from torsion.scheduler.placement.node_names import NodeNames
from torsion.scheduler.placement.node_resources import NodeResources
from torsion.scheduler.policy.credential_policy import CredentialPolicy
from torsion.scheduler.policy.qos_and_partitions import Partitions
from torsion.scheduler.policy.usage_limits import QMGR_LIMITS
from torsion.scheduler.reservations.access import ReservationIndex
from torsion.scheduler.reservations.standing import StandingReservation, Zone

_RENEW_STANDING_S = 24 * 3600


class StandingOccurrences(NamedTuple):
    """A standing reservation's coming occurrences, and what they were worked out from."""

    attributes: Attributes
    share: tuple[list[NodeResources], int]
    made_at: float
    good_until: float
    occurrences: list[Reservation]


class PolicyContext:
    """The scheduler makes a new one when the policy, a reservation or a node's size changes."""

    def __init__(
        self,
        policy: Policy,
        server: Server,
        queues: Mapping[str, Queue],
        rooms: dict[str, NodeResources],
        *,
        keeps_usage: bool = True,
    ) -> None:
        """With `keeps_usage`, usage is counted while fairshare is off too."""
        self.policy, self.server, self.queues, self.rooms = policy, server, queues, rooms
        self.keeps_usage = keeps_usage
        self.slots = sum(room.slots for room in rooms.values())
        self.gpus = sum(room.gpus for room in rooms.values())
        self.memory_bytes = sum(room.memory_bytes or 0 for room in rooms.values())
        self.node_names = NodeNames(rooms.values())
        self.partitions = Partitions(policy, rooms)
        self.reservations: list[Reservation] = []
        self.index = ReservationIndex([])
        self.pools: dict[str, NodeResources] = {}
        self.shown = set[str]()  # Plans look further ahead than a standing reservation's DEPTH.
        self.credentials: dict[tuple[str, ...], CredentialPolicy] = {}
        self.series: dict[str, StandingOccurrences] = {}
        self.good_until = inf  # When a reservation ends, or more occurrences are due.
        self._administrative: Sequence[Reservation] = []
        self._queues_used: dict[str, Queue | None] = {}
        self._hosts: dict[tuple[str, ...], tuple[str, ...]] = {}

    def reserve(
        self,
        administrative: Sequence[Reservation],
        now: float,
        zone: Zone,
        earlier: dict[str, StandingOccurrences],
    ) -> None:
        """Takes these reservations, and the coming occurrences of the policy's standing ones."""
        self._administrative, self.reservations = administrative, list(administrative)
        self.shown = {reservation.name for reservation in administrative}
        self.good_until = min((reservation.end for reservation in administrative), default=inf)
        for name, attributes in self.policy.sections.get("SRCFG", {}).items():
            standing = StandingReservation(name, attributes, self.policy.partition_of)
            share, series = standing.share(self.node_names), earlier.get(name)
            if not (
                series
                and (series.attributes, series.share) == (attributes, share)
                and series.made_at <= now < series.good_until
            ):
                occurrences = list(standing.occurrences(now, zone, self.node_names))
                until = min([now + _RENEW_STANDING_S, *(each.end for each in occurrences)])
                series = StandingOccurrences(attributes, share, now, until, occurrences)
            self.series[name] = series
            self.reservations += series.occurrences
            self.shown.update(each.name for each in series.occurrences[: standing.depth])
            self.good_until = min(self.good_until, series.good_until)
        self.index = ReservationIndex(self.reservations)

    def credentials_of(self, shape: RequestGroup) -> CredentialPolicy:
        key = (shape.user, shape.group, shape.account, shape.queue, shape.qos)
        if key not in self.credentials:
            self.credentials[key] = CredentialPolicy(shape, self)
        return self.credentials[key]

    def queue(self, name: str) -> Queue | None:
        """Terms get their queue here, so that it is known which queues matter."""
        return self._queues_used.setdefault(name, self.queues.get(name))

    def hosts(self, patterns: tuple[str, ...]) -> tuple[str, ...]:
        """The names of the nodes that match."""
        if patterns not in self._hosts:
            self._hosts[patterns] = tuple(room.name for room in self.node_names.matching(patterns))
        return self._hosts[patterns]

    def still_holds(
        self, policy: Policy, server: Server, administrative: Sequence[Reservation]
    ) -> bool:
        """Whether terms would come out the same, but for changes to their own queues."""
        return (
            policy is self.policy
            and administrative == self._administrative
            and _what_terms_use(server) == _what_terms_use(self.server)
        )

    def take_changed_queues(self, queues: Mapping[str, Queue]) -> set[str]:
        """Returns those for which terms would now come out otherwise, and forgets them."""
        self.queues = queues
        changed = {
            name
            for name, used in self._queues_used.items()
            if (current := self.queues.get(name)) is not used
            and _what_terms_use(current) != _what_terms_use(used)
        }
        for name in changed:
            del self._queues_used[name]
        if changed:
            self.credentials.clear()
        return changed


def _what_terms_use(settings: Server | Queue | None) -> list[object]:
    if settings is None:
        return []
    values: list[object] = [getattr(settings, name) for name in QMGR_LIMITS]
    if isinstance(settings, Queue):
        values += (settings.started, settings.priority)
    return values
