"""Models the server's loop around the real engine and a real store in memory.

Closing a batch, writing it and performing its effects are separate steps, so that a crash can fall
between any two of them. One reply in ten is lost on its way to the user.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torsion.protocol.node_messages import Launch, Start
from torsion.rules.events import DisconnectNode, Now, ScriptUnreadable, SendOrder, SendReply
from torsion.rules.nodes import reload_connections
from torsion.server.commit.engine import Engine, create_cluster, for_steps
from torsion.store.interface import StoreDamaged
from torsion.store.sqlite import IN_MEMORY, SqliteStore

if TYPE_CHECKING:
    from tests.simulation.world import World

INCARNATION = "sim"
EPOCH = 1_800_000_000  # The wall-clock time at which the simulation begins.


class SimulatedServer:
    """The server's process, which can crash, and its store, which survives."""

    def __init__(self, world: World, steps_per_slice):
        self.world = world
        self.store = SqliteStore(IN_MEMORY)
        create_cluster(self.store, "head", INCARNATION)
        self.engine: Engine | None = None  # None while the server is down.
        self.pending_write = None  # The function that writes the closed batch.
        self.may_have_changed = False  # Since the last step.
        self._steps_per_slice = steps_per_slice
        self._is_committing = False
        self._started_at = 0.0

    @property
    def is_busy(self):
        cluster = self.world.cluster
        return bool(
            self._is_committing or self.engine.has_work_left or cluster.effects or cluster.changes
        )

    def now(self) -> Now:
        """Returns the server's clocks. Every call that can change the server is given them."""
        self.may_have_changed = True
        return Now(EPOCH + self.world.time, self.world.time - self._started_at)

    def apply(self, event):
        self.engine.apply(event, self.now())

    def start_server(self):
        if not self.engine:
            self._started_at = self.world.time
            self._load_engine()

    def crash_server(self):
        """Kills the server. A commit that is under way may or may not reach the disk."""
        if self.pending_write and self.world.random.random() < 0.5:
            self._write()
        self.engine = None
        self._abandon_commit()
        self.world.network.connections.clear()

    def reload_server(self):
        """Reloads the state from the store, as the server does after an exception in a rule.

        Whatever is not committed is lost, but the nodes stay connected.
        """
        random = self.world.random
        old_engine = self.engine
        if not old_engine:
            return
        if self.pending_write and random.random() < 0.7:
            self._write()
        if self._is_committing and not self.pending_write and random.random() < 0.7:
            self.advance_pipeline()
        self._abandon_commit()
        self._load_engine()
        reload_connections.keep_connections(old_engine.cluster, self.world.cluster)
        for effect in old_engine.unperformed_effects():
            if isinstance(effect, DisconnectNode):
                self.perform(effect)

    def advance_pipeline(self):
        """Takes the next step of a commit: closes a batch, writes it, or performs its effects."""
        if not self.engine:
            return
        if not self._is_committing:
            budget = for_steps(self._steps_per_slice)
            self.pending_write = self.engine.close_batch(self.now(), budget)
            self._is_committing = True
        elif self.pending_write:
            self._write()
        else:
            self._is_committing = False
            for effect in self.engine.finish_commit():
                self.perform(effect)

    def perform(self, effect):
        """Performs one of the engine's effects. Those that are not named here are not modelled."""
        match effect:
            case SendOrder():
                self._send_order(effect)
            case DisconnectNode():
                self.world.network.connections.pop(effect.connection_id, None)
            case SendReply():
                if self.world.random.random() < 0.9:
                    self.world.users.receive(effect.client, effect.reply)

    def _send_order(self, effect: SendOrder):
        connection = self.world.network.connections.get(effect.connection_id)
        order = effect.order
        if connection is None:
            return
        if isinstance(order, Start):
            try:
                self.engine.body(order.run.number)
            except StoreDamaged as error:
                # Like the real server, this one gives up a start whose script cannot be read.
                cluster = self.world.cluster
                cluster.set_time(self.now())
                event = ScriptUnreadable(connection.node.name, order.run, str(error))
                self.engine.apply(event, cluster.now)
                return
        connection.to_node.send(order)
        if isinstance(order, Start | Launch):
            self.world.truth.ordered_at[order.run] = self.world.time

    def _load_engine(self):
        self.engine = Engine(self.store, self.store.load(), self.now())

    def _abandon_commit(self):
        self.pending_write = None
        self._is_committing = False

    def _write(self):
        self.pending_write()
        self.pending_write = None
        self.world.store_checks.after_commit()
