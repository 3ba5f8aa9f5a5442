"""Lists the faults that a seed injects at random, and chooses the node that each one strikes.

To add a fault, write a method on the part that it damages, and add that method to `Faults.all`.
Smaller failures, such as a start or a checkpoint that fails, are injected in node.py and
shepherd.py wherever the argument `faults` is true.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tests.simulation.world import World

MAX_STALL_S = 200


class Faults:
    """The faults of one world. `World.stress` selects one by the name of its method."""

    def __init__(self, world: World):
        self.world = world
        self.random = world.random
        self.all = (
            world.server.crash_server,
            self.kill_mom,
            self.lose_power,
            self.kill_shepherd,
            world.network.cut_connection,
            world.network.lose_message,
            world.network.repeat_message,
            world.network.delay_message,
            self.stall,
            self.change_health,
            self.declare_dead,
            self.stop_mom,
            self.damage_journal,
            world.store_damage.damage_record,
            world.server.reload_server,
        )

    def kill_mom(self):
        self.world.random_node().kill_mom()

    def stop_mom(self):
        self.world.random_node().stop_mom()

    def lose_power(self):
        self.world.random_node().lose_power()

    def kill_shepherd(self):
        self.world.random_node().kill_a_shepherd()

    def damage_journal(self):
        if self.random.random() < 0.2:
            self.world.random_node().remove_journal_directory()
        else:
            self.world.random_node().damage_a_journal()

    def change_health(self):
        """Makes a node's health check fail, or pass again."""
        reason = self.random.choice(("", "", "the disk is full"))
        self.world.random_node().unhealthy_reason = reason

    def declare_dead(self):
        """Has an admin declare a node dead, whether or not it is."""
        world = self.world
        name = world.random_node().name
        if world.server.engine and name in world.cluster.nodes and self.random.random() < 0.3:
            world.users.declare_dead(name)

    def stall(self):
        """Lets a long time pass in which no message is delivered and no run advances."""
        self.world.tick(self.random.choice((10, 35, 50, MAX_STALL_S)))
        self.world.tick(1)
