"""Injects an outage: a period in which some nodes stay dead, and nothing else fails for good.

The nodes die together or one after another. Meanwhile, one other node may keep losing its
connection, the server may be restarted again and again, and users go on sending requests.
check_outage.py checks that no temporary state outlasts its limit.
"""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING

from tests.simulation.check_outage import NODE_LOST_TIMEOUT_S, ROUND_S, OutageChecks
from tests.simulation.node import SimulatedNode
from torsion.protocol.requests import Manage

if TYPE_CHECKING:
    from tests.simulation.world import World

_LAST_DEATH_AT_S = 160
_USERS_LEAVE_AT_S = 200
_MAX_OUTAGE_S = 2000
_FLAP_EVERY_S = 48
_FLAP_FOR_S = 20
_RESTART_EVERY_S = 72


class Death(StrEnum):
    """The ways in which a node can stay silent."""

    POWER_CUT = "power cut"
    PARTITION = "partition"
    MOM_KILLED = "pbs_mom killed"
    # This pbs_mom connects to the server each time that it is started, but never reports.
    MOM_CRASHING = "pbs_mom crashing"


class Outage:
    """One outage. The constructor plans it, and `run` carries it out in rounds."""

    def __init__(self, world: World):
        self.world = world
        self.random = random = world.random
        self._checks = OutageChecks(world)
        self._dead: dict[SimulatedNode, Death] = {}

        nodes = list(world.nodes.values())
        random.shuffle(nodes)
        doomed = nodes[: random.randint(1, len(nodes))]
        gaps_s = random.choice(((0,), (0, 0, 160), (24,), (0, 24, 160)))
        self._planned_deaths = []  # Pairs of a time in the outage and a node.
        at_s = 0
        for node in doomed:
            self._planned_deaths.append((min(at_s, _LAST_DEATH_AT_S), node))
            at_s += random.choice(gaps_s)
        has_flapping_node = len(doomed) < len(nodes) and random.random() < 0.3
        self._flapping_node = nodes[-1] if has_flapping_node else None
        self._restarts_server = random.random() < 0.4

    def run(self):
        """Goes on until the users have left, and nothing is in a temporary state."""
        self._fill_nodes()
        for elapsed_s in range(0, _MAX_OUTAGE_S, ROUND_S):
            self._inject_faults(elapsed_s)
            if elapsed_s < _USERS_LEAVE_AT_S and self.random.random() < 0.5:
                self._send_a_request()
            elif elapsed_s == _USERS_LEAVE_AT_S:
                self._shorten_scripts()
            self._run_round(elapsed_s)
            self._checks.after_round()
            if not self._checks.has_temporary_states and elapsed_s > _USERS_LEAVE_AT_S:
                self._checks.at_end()
                if self.random.random() < 0.5:
                    self._declare_nodes_dead()
                return
        raise AssertionError("5: temporary states follow one another for ever")

    def _fill_nodes(self):
        """Brings the whole cluster up, and starts some jobs for the outage to hit."""
        world = self.world
        world.server.start_server()
        for node in world.nodes.values():
            node.unhealthy_reason = ""
            world.step(world.network.connect, node)
        world.settle()
        timeout = ("node_lost_timeout", "=", str(NODE_LOST_TIMEOUT_S))
        world.users.send(Manage("set", "server", [], [timeout]))
        world.settle()
        world.truth.node_lost_timeout_s = NODE_LOST_TIMEOUT_S
        world.users.release_all()
        for _ in range(6):
            for _ in world.nodes:
                self._send_a_request()
            for node in world.nodes.values():
                world.step(world.network.connect, node)
                node.advance_runs(faults=True)
            world.settle()
            world.step(world.tick, 1)
        world.settle()
        world.random_faults_are_over = True

    def _inject_faults(self, elapsed_s):
        world = self.world
        while self._planned_deaths and self._planned_deaths[0][0] <= elapsed_s:
            _, node = self._planned_deaths.pop(0)
            self._kill(node)
        if self._restarts_server and elapsed_s % _RESTART_EVERY_S == ROUND_S:
            world.step(world.server.crash_server)
            world.step(world.server.start_server)
            self._checks.note_restart()

    def _kill(self, node: SimulatedNode):
        death = self.random.choice(list(Death))
        self._dead[node] = death
        self.world.add_to_trace(f"{node.name}: {death}")
        match death:
            case Death.POWER_CUT:
                node.lose_power()
            case Death.PARTITION:
                node.disconnect()
            case Death.MOM_KILLED | Death.MOM_CRASHING:
                self._close_at_server(node)
                node.kill_mom()
        self._checks.note_death(node.name)

    def _close_at_server(self, node: SimulatedNode):
        network = self.world.network
        for connection in list(network.connections.values()):
            if connection.node is node:
                network.close_at_server(connection)

    def _send_a_request(self):
        users = self.world.users
        actions = [users.submit, users.submit, users.submit, users.delete, users.change]
        if self.world.interrupts_jobs:
            actions += [users.interrupt] * 3
        self.world.step(self.random.choice(actions))

    def _shorten_scripts(self):
        """Lets the living nodes become idle. A job that fits on them then has no reason to wait."""
        for node in self.world.nodes.values():
            if node not in self._dead:
                for shepherd in node.shepherds.values():
                    shepherd.shorten_script()

    def _run_round(self, elapsed_s):
        world = self.world
        for node in world.nodes.values():
            if node is self._flapping_node and elapsed_s % _FLAP_EVERY_S < _FLAP_FOR_S:
                self._close_at_server(node)
                node.disconnect()
                self._checks.note_flap(node.name)
            elif node not in self._dead:
                world.network.connect(node)
            elif self._dead[node] is Death.MOM_CRASHING:
                world.network.connect(node)
                node.kill_mom()
            node.advance_runs(faults=False)
        world.users.retry_all()
        world.settle()
        world.store_damage.repair()
        world.settle()
        world.step(world.tick, ROUND_S)
        world.settle()

    def _declare_nodes_dead(self):
        """Follows doctor's advice, which must free the dead nodes of their jobs."""
        world = self.world
        for node in self._dead:
            world.step(world.users.declare_dead, node.name)
            world.settle()
            parts = world.cluster.nodes[node.name].parts
            assert not parts, "5: a node that was declared dead still has jobs"
