"""A stretch of a simulation in which some nodes stay dead, and nothing else goes wrong for good.

Nodes die together or one after another. Meanwhile one may flap, the server may be restarted again
and again, and users go on using it. `Bounds` checks that no passing state outlasts its bound.
"""

from tests.simulation.bounds import ROUND_S, TIMEOUT_S, Bounds
from torsion.protocol.requests import Hold, Manage
from torsion.rules.events import NodeDisconnected

# A crashing pbs_mom greets the server each time it is started, but never reports.
MANNERS = ("power cut", "partition", "pbs_mom killed", "pbs_mom crashing")
_USERS_LEAVE_AFTER_S = 200
_FLAP_EVERY_S, _FLAP_FOR_S = 48, 20
_RESTART_EVERY_S = 72


class Outage:
    def __init__(self, world):
        self.world, self.random = world, world.random
        self.bounds = Bounds(world)
        self.dead = {}  # By machine: the manner of its death.
        machines = list(world.machines.values())
        self.random.shuffle(machines)
        doomed = machines[: self.random.randint(1, len(machines))]
        gaps_s = self.random.choice(((0,), (0, 0, 160), (24,), (0, 24, 160)))
        self.deaths, at_s = [], 0
        for machine in doomed:
            self.deaths.append((min(at_s, 160), machine))
            at_s += self.random.choice(gaps_s)
        flaps = len(doomed) < len(machines) and self.random.random() < 0.3
        self.flapping = machines[-1] if flaps else None
        self.restarts = self.random.random() < 0.4

    def run(self):
        world = self.world
        self._fill_the_nodes()
        for elapsed_s in range(0, 2000, ROUND_S):
            while self.deaths and self.deaths[0][0] <= elapsed_s:
                self._kill(self.deaths.pop(0)[1])
            if self.restarts and elapsed_s % _RESTART_EVERY_S == ROUND_S:
                world.step(world.crash_server)
                world.step(world.start_server)
                self.bounds.note_restart()
            if elapsed_s < _USERS_LEAVE_AFTER_S and self.random.random() < 0.5:
                self._use()
            elif elapsed_s == _USERS_LEAVE_AFTER_S:
                self._end_long_scripts()
            self._round(elapsed_s)
            if not self.bounds.check() and elapsed_s > _USERS_LEAVE_AFTER_S:
                self.bounds.check_what_is_left()
                if self.random.random() < 0.5:
                    self._follow_doctors_advice()
                return
        raise AssertionError("5: passing states follow one another for ever")

    def _follow_doctors_advice(self):
        world, nodes = self.world, self.world.engine.cluster.nodes
        for name in (machine.name for machine in self.dead):
            world.step(world.set_dead, name)
            world.settle()
            assert not nodes[name].parts, "5: a node that was declared dead still has jobs"

    def _fill_the_nodes(self):
        world = self.world
        world.start_server()
        for machine in world.machines.values():
            machine.trouble = ""
            world.step(world.connect, machine)
        world.settle()
        world.request(Manage("set", "server", [], [("node_lost_timeout", "=", str(TIMEOUT_S))]))
        world.settle()
        world.truth.timeout_s = TIMEOUT_S
        if world.engine.cluster.jobs:
            world.request(Hold(list(map(str, world.engine.cluster.jobs)), release=True))
        for _ in range(6):
            for _ in world.machines:
                self._use()
            for machine in world.machines.values():
                world.step(world.connect, machine)
                machine.work(faults=True)
            world.settle()
            world.step(world.tick, 1)
        world.settle()
        world.healing = True

    def _use(self):
        world = self.world
        actions = [world.submit, world.submit, world.submit, world.delete, world.change]
        if world.interrupts:
            actions += [world.interrupt] * 3
        world.step(self.random.choice(actions))

    def _kill(self, machine):
        self.dead[machine] = manner = self.random.choice(MANNERS)
        self.world.trace.append(f"{self.world.time:.3f} {machine.name}: {manner}")
        if manner == "power cut":
            machine.lose_power()
        elif manner == "partition":
            machine.hang_up()
        else:
            self._close_link(machine)
            machine.kill_mom()
        self.bounds.note_death(machine.name)

    def _close_link(self, machine):
        world = self.world
        for number in [number for number, link in world.links.items() if link.machine is machine]:
            del world.links[number]
            world.engine.apply(NodeDisconnected(number, machine.name), world.now())

    def _end_long_scripts(self):
        """Once the living nodes are idle, a job that fits on them has no reason to wait."""
        for machine in self.world.machines.values():
            if machine not in self.dead:
                machine.end_scripts_soon()

    def _round(self, elapsed_s):
        world = self.world
        for machine in world.machines.values():
            if machine is self.flapping and elapsed_s % _FLAP_EVERY_S < _FLAP_FOR_S:
                self._close_link(machine)
                machine.hang_up()
                self.bounds.note_flap(machine.name)
            elif machine not in self.dead:
                world.connect(machine)
            elif self.dead[machine] == "pbs_mom crashing":
                world.connect(machine)
                machine.kill_mom()
            machine.work(faults=False)
        world.retry_all()
        world.settle()
        world.damages.repair()
        world.settle()
        world.step(world.tick, ROUND_S)
        world.settle()
