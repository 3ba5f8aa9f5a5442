"""What one scheduling pass, or one round of preemption, leaves for the next."""

from math import inf

from torsion.scheduler.backfill.availability import OpeningsCache
from torsion.scheduler.backfill.job_reservations import BackfillReservation, PreemptorReservation
from torsion.scheduler.placement.node_resources import NodeResources, Occupancy
from torsion.scheduler.policy.credential_policy import PreemptionLevel
from torsion.scheduler.preemption.candidates import Offers

# A search over more nodes than this is repeated only after a pause that grows with their number.
_MAX_NODES_WITHOUT_PAUSE = 16
_SEARCH_PAUSE_S_PER_NODE = 0.005


class PassMemory:
    """The results of the last scheduling pass. Each pass makes its reservations afresh."""

    def __init__(self) -> None:
        self.reservations: list[BackfillReservation] = []  # Without the starvation reservation.
        self.starvation_reservation: BackfillReservation | None = None
        self.starvation_epoch = -1  # The epoch in which that reservation was made.
        # What the reservations held on each node when `NoFitCache` last looked.
        self.planned: dict[NodeResources, tuple[Occupancy, ...]] = {}
        self.openings: OpeningsCache = {}
        self.due_at = inf  # When a pass may start a job even though nothing has happened.
        self.unfinished = False  # The last slice of scheduling has left work for the next.
        self._searched_at = -inf

    def may_search(self, now: float, node_count: int) -> bool:
        """Rations the searches whose cost grows with the cluster. A yes counts as a search."""
        pause_s = node_count * _SEARCH_PAUSE_S_PER_NODE
        if node_count > _MAX_NODES_WITHOUT_PAUSE and 0 <= now - self._searched_at < pause_s:
            return False
        self._searched_at = now
        return True


class PreemptionMemory:
    """The results of the last round of preemption."""

    def __init__(self) -> None:
        self.reservations: list[PreemptorReservation] = []
        self.offers: dict[PreemptionLevel, Offers] = {}  # By the preemptors' level.
        self.unfinished = False  # The last round has left work for the next.
        self.round_count = 0
