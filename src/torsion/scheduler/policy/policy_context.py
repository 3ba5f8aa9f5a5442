"""All that an effective policy depends on, besides the job's request group."""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

from torsion.model.resource_request import RequestGroup
from torsion.model.scheduler_records import Reservation
from torsion.model.settings import Queue, Server
from torsion.scheduler.config.policy import Attributes
from torsion.scheduler.placement.node_names import NodeNames
from torsion.scheduler.placement.node_resources import NodeResources
from torsion.scheduler.policy.credential_policy import CredentialPolicy
from torsion.scheduler.policy.limit_settings import QMGR_LIMITS
from torsion.scheduler.policy.qos_and_partitions import Partitions
from torsion.scheduler.reservations.access import ReservationIndex
from torsion.scheduler.reservations.standing import StandingReservation
from torsion.scheduler.settings import SchedulerSettings

_RENEW_STANDING_S = 24 * 3600


class StandingOccurrences(NamedTuple):
    """A standing reservation's coming occurrences, and what they were worked out from."""

    attributes: Attributes
    nodes_and_slots: tuple[list[NodeResources], int]
    made_at: float
    valid_until: float
    occurrences: list[Reservation]


class PolicyContext:
    """A snapshot of the settings and of the cluster's size, with what follows from them.

    The scheduler makes a new one when the policy, a reservation or a node's size changes.
    """

    def __init__(
        self,
        settings: SchedulerSettings,
        nodes: dict[str, NodeResources],
        *,
        counts_usage: bool = True,
    ) -> None:
        """`counts_usage` says whether runs are charged to fairshare ledgers."""
        self.policy = settings.policy
        self.nodes = nodes
        self.slots = sum(node.slots for node in nodes.values())
        self.gpus = sum(node.gpus for node in nodes.values())
        self.memory_bytes = sum(node.memory_bytes or 0 for node in nodes.values())
        self.node_names = NodeNames(nodes.values())
        self.partitions = Partitions(self.policy, nodes)
        self.pools = {
            name: _make_pool(name, count) for name, count in self.policy.generic_resources.items()
        }

        # These are filled by `load_reservations`.
        self.reservations: list[Reservation] = []
        self.index = ReservationIndex([])
        # Plans look further ahead than a standing reservation's DEPTH, which is all that is shown.
        self.shown = set[str]()
        self.standing: dict[str, StandingOccurrences] = {}
        self.valid_until = inf  # When a reservation ends, or more occurrences are due.
        self._administrative: list[Reservation] = []

        self._server = settings.server
        self._queues = settings.queues
        self._counts_usage = counts_usage
        self._queues_used: dict[str, Queue | None] = {}
        self._credential_policies: dict[tuple[str, ...], CredentialPolicy] = {}
        self._matching_names: dict[tuple[str, ...], tuple[str, ...]] = {}

    def load_reservations(
        self, settings: SchedulerSettings, now: float, earlier: dict[str, StandingOccurrences]
    ) -> None:
        """Lists the administrative reservations, and the coming occurrences of the standing ones.

        Occurrences in `earlier` are used again if they are still right.
        """
        self._administrative = settings.unexpired_reservations(now)
        self.reservations = list(self._administrative)
        self.shown = {reservation.name for reservation in self.reservations}
        self.valid_until = min((reservation.end for reservation in self.reservations), default=inf)
        for name, attributes in self.policy.sections.get("SRCFG", {}).items():
            standing = StandingReservation(name, attributes, self.policy.partition_of)
            nodes_and_slots = standing.nodes_and_slots(self.node_names)
            coming = earlier.get(name)
            if (
                coming is None
                or (coming.attributes, coming.nodes_and_slots) != (attributes, nodes_and_slots)
                or not coming.made_at <= now < coming.valid_until
            ):
                occurrences = list(standing.occurrences(now, settings.zone, self.node_names))
                until = min([now + _RENEW_STANDING_S, *(each.end for each in occurrences)])
                coming = StandingOccurrences(attributes, nodes_and_slots, now, until, occurrences)
            self.standing[name] = coming
            self.reservations += coming.occurrences
            shown = coming.occurrences[: standing.depth]
            self.shown.update(reservation.name for reservation in shown)
            self.valid_until = min(self.valid_until, coming.valid_until)
        self.index = ReservationIndex(self.reservations)

    def credential_policy(self, request_group: RequestGroup) -> CredentialPolicy:
        key = (
            request_group.user,
            request_group.group,
            request_group.account,
            request_group.queue,
            request_group.qos,
        )
        if key not in self._credential_policies:
            self._credential_policies[key] = CredentialPolicy(
                request_group,
                self.policy,
                self._server,
                self.queue(request_group.queue),
                self.partitions,
                counts_usage=self._counts_usage,
            )
        return self._credential_policies[key]

    def forget_credential_policies(self) -> None:
        self._credential_policies.clear()

    def queue(self, name: str) -> Queue | None:
        """Returns a PBS queue's settings, and records that an effective policy depends on them."""
        return self._queues_used.setdefault(name, self._queues.get(name))

    def matching_node_names(self, patterns: tuple[str, ...]) -> tuple[str, ...]:
        if patterns not in self._matching_names:
            nodes = self.node_names.matching(patterns)
            self._matching_names[patterns] = tuple(node.name for node in nodes)
        return self._matching_names[patterns]

    def still_matches(self, settings: SchedulerSettings, now: float) -> bool:
        """Whether effective policies would come out the same, apart from changes to PBS queues."""
        return (
            settings.policy is self.policy
            and settings.unexpired_reservations(now) == self._administrative
            and _relevant_values(settings.server) == _relevant_values(self._server)
        )

    def update_queues(self, queues: Mapping[str, Queue]) -> set[str]:
        """Takes the latest PBS queues, and returns those whose jobs need new effective policies."""
        self._queues = queues
        changed = set[str]()
        for name, used in self._queues_used.items():
            current = queues.get(name)
            if current is not used and _relevant_values(current) != _relevant_values(used):
                changed.add(name)
        for name in changed:
            del self._queues_used[name]
        if changed:
            self.forget_credential_policies()
        return changed


def _make_pool(name: str, count: int) -> NodeResources:
    pool = NodeResources(name)
    pool.slots = count
    return pool


def _relevant_values(settings: Server | Queue | None) -> list[object]:
    """Returns the values of the settings that effective policies depend on."""
    if settings is None:
        return []
    values: list[object] = [getattr(settings, name) for name in QMGR_LIMITS]
    if isinstance(settings, Queue):
        values += (settings.started, settings.priority)
    return values
