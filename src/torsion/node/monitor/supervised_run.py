"""What pbs_mom keeps in memory about a run that a shepherd has taken."""

from msgspec import Struct

from torsion.node.effects import StopRun
from torsion.node.launch.launch_queue import StandingOrder
from torsion.node.launch.shepherd_pool import ShepherdConnection
from torsion.node.monitor.journals import JournalClaim


class SupervisedRun(Struct):
    """A run from the moment that a shepherd takes it until the run has ended."""

    claim: JournalClaim
    shepherd: ShepherdConnection | None  # None while the shepherd is not connected.
    # When the walltime began, adjusted for suspensions. Until then, when the shepherd took the run.
    since: float
    has_begun: bool = False
    walltime_at_suspension_s: float | None = None  # None unless the run is suspended.
    shepherd_was_stopped: bool = False  # The last sample found the shepherd stopped by a signal.
    awaits_shutdown_checkpoint: bool = False

    # These are sent to the shepherd when it connects again.
    stop: StopRun | None = None
    wanted_walltime_s: int | None = None
    held_signals: tuple[int, ...] = ()
    standing_orders: dict[type, StandingOrder] = {}  # The latest order of each type.

    def used_walltime_s(self, now: float) -> float:
        if self.walltime_at_suspension_s:
            return self.walltime_at_suspension_s
        # A run that is not known to have begun may only be waiting.
        return now - self.since if self.has_begun else 0.0
