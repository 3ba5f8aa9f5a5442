"""Models a node around the real state machine of pbs_mom, and the faults that strike a node.

The node feeds events to the state machine and performs its effects, as the real daemon does. The
shepherds, with their journals, and the spool outlive pbs_mom.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tests.simulation.shepherd import SimulatedShepherd
from torsion.model.run import Ending, OutputState, RunEnd, RunId, Usage
from torsion.model.settings import NO_CRIU, Hardware
from torsion.node import effects, events
from torsion.node.state_machine import NodeStateMachine
from torsion.protocol.framing import PROTOCOL_VERSION
from torsion.protocol.node_messages import (
    Deliver,
    Delivered,
    Hello,
    Launch,
    NodeLoad,
    Purge,
    SetSuspension,
    SetWalltime,
    SignalRun,
    Start,
    TakeCheckpoint,
)

if TYPE_CHECKING:
    from tests.simulation.network import Connection
    from tests.simulation.world import World


class SimulatedNode:
    """One host that runs jobs."""

    def __init__(self, world: World, name, cores):
        self.world = world
        self.random = world.random
        self.name = name
        self.cores = cores
        self.mom: NodeStateMachine | None = None  # None while pbs_mom is down.
        self.connection: Connection | None = None
        self.shepherds: dict[RunId, SimulatedShepherd] = {}  # One for each journal.
        self.spool: set[RunId] = set()  # The runs whose output has not been delivered.
        self.unhealthy_reason = ""
        self._booted_at = -self.random.uniform(0, 1000)
        self._no_criu = self.random.choice(("", "", NO_CRIU))
        self._boot_count = 0
        self._identity_count = 0  # How often the journal directory has been removed.
        self._unclaimed: dict[RunId, Start] = {}  # The orders that no shepherd has taken yet.
        self._events = deque()

    @property
    def boot(self):
        return f"{self.name}-boot{self._boot_count}/{self._identity_count}"

    @property
    def clock(self):
        """The seconds since the node was booted."""
        return self.world.time - self._booted_at

    def start_mom(self):
        """Starts pbs_mom, if it is down, and gives it what the journals say."""
        if self.mom:
            return
        hardware = Hardware(self.cores, 8 << 30, 1000, no_criu=self._no_criu, spool_dir="/spool")
        found = [
            events.RunFound(run, shepherd.boot, shepherd.limits, shepherd.end, shepherd.image)
            for run, shepherd in self.shepherds.items()
        ]
        hello = Hello(PROTOCOL_VERSION, self.name, self.boot, 1, hardware)
        self.mom = NodeStateMachine(hello, found, self.clock)
        for shepherd in list(self.shepherds.values()):
            if shepherd.is_active:
                shepherd.report_to_new_mom()

    def tell_mom(self, event):
        """Applies an event and performs its effects. The events that those cause wait in turn."""
        if not self.mom:
            return
        self._events.append(event)
        if len(self._events) > 1:
            return
        while self._events:
            for effect in self.mom.apply(self._events[0], self.clock):
                self._perform(effect)
            self._events.popleft()

    def disconnect(self):
        """Closes the node's end of its connection."""
        if self.connection:
            self.connection = None
            self.tell_mom(events.ServerDisconnected())

    def tick(self):
        for run, shepherd in list(self.shepherds.items()):
            if not shepherd.is_alive and shepherd.boot == self.boot and not shepherd.end:
                self.tell_mom(events.ShepherdFailed(run, "killed"))
            elif shepherd.is_prepared and shepherd.is_active:
                self.tell_mom(events.UsageSampled(run, Usage(), from_shepherd=True))
        self.tell_mom(events.NodeTick(NodeLoad(trouble=self.unhealthy_reason)))

    def advance_runs(self, *, faults):
        """Advances some of the runs by one step. Shepherds go on even while pbs_mom is down."""
        random = self.random
        claimed = [run for run in self._unclaimed if random.random() < 0.7]
        for run in claimed:
            order = self._unclaimed.pop(run)
            if faults and random.random() < 0.03:
                ending = random.choice((Ending.NEVER_BEGAN, Ending.USER_NOT_VALID))
                self.tell_mom(events.RunEnded(run, RunEnd(ending, "something is wrong here")))
            else:
                assert run not in self.shepherds, f"{run} was claimed twice"
                self.shepherds[run] = SimulatedShepherd(self, order)
        for shepherd in list(self.shepherds.values()):
            if shepherd.is_active and random.random() >= 0.3:
                shepherd.advance(faults=faults)

    def deliver_output(self, run):
        """Tries to deliver a run's output. Returns the output's state, and a note on a failure."""
        if run not in self.spool:
            return OutputState.UNKNOWN, ""
        if not self.world.random_faults_are_over and self.random.random() < 0.2:
            return OutputState.PENDING, "its host is down"
        self.spool.remove(run)
        return OutputState.DELIVERED, ""

    # Faults.

    def kill_mom(self):
        self.mom = None
        self.connection = None
        self._unclaimed.clear()

    def stop_mom(self):
        """Shuts pbs_mom down cleanly, which checkpoints the jobs that have `-c shutdown`."""
        if self.mom:
            for shepherd in self.shepherds.values():
                shepherd.note_mom_shutdown()
        self.kill_mom()

    def lose_power(self):
        """Reboots the node. Journals are not synced, so any part of one may be lost."""
        self.kill_mom()
        for run, shepherd in list(self.shepherds.items()):
            self.world.truth.note_part_died(run, shepherd.rank)
            shepherd.is_alive = False
            lost_from = self.random.choice(("nothing", "end", "began", "file"))
            if shepherd.stopped_at_image:  # The record of a final image is synced.
                shepherd.end = shepherd.end or RunEnd(Ending.CHECKPOINTED)
                continue
            if lost_from != "nothing":
                shepherd.end = None
                shepherd.image = None
            if lost_from == "began":
                shepherd.began_at = None
            if lost_from == "file":
                del self.shepherds[run]
        self._boot_count += 1
        self._booted_at = self.world.time

    def kill_a_shepherd(self):
        active = [shepherd for shepherd in self.shepherds.values() if shepherd.is_active]
        if active:
            shepherd = self.random.choice(active)
            shepherd.is_alive = False
            self.world.truth.note_shepherd_killed(shepherd.run, shepherd.rank)

    def damage_a_journal(self):
        """Destroys some of the records in one journal, and kills pbs_mom.

        The journal's shepherd dies too, because a living one would rewrite the journal.
        """
        if not self.shepherds:
            return
        shepherd = self.random.choice(list(self.shepherds.values()))
        self.kill_mom()
        shepherd.is_alive = False
        shepherd.journal_damage = "garbled"
        self.world.truth.note_journal_damaged(shepherd.run, shepherd.rank)
        lost = self.random.sample(("claim", "began", "image", "end"), self.random.randint(1, 4))
        if "claim" in lost:
            shepherd.has_lost_claim = True
        if "began" in lost:
            shepherd.began_at = None
        if "image" in lost:
            shepherd.image = None
        end_needs_image = shepherd.end and shepherd.end.ending is Ending.CHECKPOINTED
        if "end" in lost or (end_needs_image and "image" in lost):
            shepherd.end = None

    def remove_journal_directory(self):
        """Gives the node a new identity. The journals survive under their second names."""
        self.kill_mom()
        old_boot = self.boot
        self._identity_count += 1
        for shepherd in self.shepherds.values():
            if shepherd.boot == old_boot and shepherd.is_active:
                shepherd.boot = self.boot
            elif shepherd.stopped_at_image:
                shepherd.end = shepherd.end or RunEnd(Ending.CHECKPOINTED)

    # The state machine's effects.

    def _perform(self, effect: effects.Effect):
        # An order that comes before a shepherd has claimed the run is dropped. The server
        # repeats it.
        match effect:
            case Start():
                self._unclaimed[effect.run] = effect
            case Launch():
                if shepherd := self.shepherds.get(effect.run):
                    shepherd.launch = effect
            case SetSuspension():
                if shepherd := self.shepherds.get(effect.run):
                    shepherd.request_suspension(effect)
            case TakeCheckpoint():
                if shepherd := self.shepherds.get(effect.run):
                    shepherd.request_checkpoint(effect)
            case SetWalltime():
                self._set_walltime(effect)
            case effects.StopRun() | effects.KillRun():
                self._stop_or_kill(effect)
            case effects.DiscardRun():
                self.shepherds.pop(effect.run, None)
            case Purge():
                for deletion in effect.pending_deletions:
                    self.world.disks.delete(deletion)
                self.tell_mom(events.FilesDeleted(effect.pending_deletions))
            case Deliver():
                state, note = self.deliver_output(effect.run)
                self._send_to_server(Delivered(effect.run, state, note))
            case effects.DropConnection():
                self.disconnect()
            case SignalRun():
                pass  # The simulated jobs ignore every signal.
            case effects.TryStandbys():
                pass  # The simulation has only one server.
            case _:
                self._send_to_server(effect)

    def _send_to_server(self, message):
        if self.connection:
            self.connection.to_server.send(message)

    def _set_walltime(self, order: SetWalltime):
        run = order.run
        shepherd = self.shepherds.get(run)
        if run in self._unclaimed:
            self._unclaimed[run] = replace(self._unclaimed[run], walltime_s=order.walltime_s)
        elif shepherd and shepherd.is_active:
            shepherd.set_walltime(order.walltime_s)
        else:
            return
        self.tell_mom(events.WalltimeChanged(run, order.walltime_s))

    def _stop_or_kill(self, effect: effects.StopRun | effects.KillRun):
        if self._unclaimed.pop(effect.run, None):
            self.tell_mom(events.RunEnded(effect.run, RunEnd(Ending.NEVER_BEGAN, "stopped")))
        elif isinstance(effect, effects.StopRun):
            self.shepherds[effect.run].stop(effect)
        else:
            self.shepherds[effect.run].kill(effect)
