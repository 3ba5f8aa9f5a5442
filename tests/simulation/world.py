"""A whole cluster in one process, in which everything that happens follows from one seed.

`World.run` takes random steps, each of which is an ordinary action or a fault. It then stops the
faults, and requires every job to finish. The server's engine, its store and the nodes' state
machines are the real ones. Everything around them is modelled.

What is modelled:
    users.py         users, who submit and change jobs, and repeat unanswered requests
    server.py        the server's loop, which commits a batch and then performs its effects
    network.py       the connections between the server and the nodes
    node.py          a node, with its pbs_mom, its journals and its spool
    shepherd.py      one part of a run on a node, with its script
    image_disks.py   the disks that hold checkpoint images

Where faults are injected:
    faults.py        the list of the faults that are chosen at random
    store_damage.py  damage to the store's records, and the admin's repairs
    outage.py        a period in which some nodes stay dead
    breakages.py     deliberate bugs in Torsion, each of which the checks must catch

Where the promises are checked, against the facts that ground_truth.py collects:
    check_runs.py    whenever a node begins, restores, stops or kills a run
    check_store.py   after every reply and every commit, and at the end
    check_memory.py  after every step and every tick of the server
    check_outage.py  after every round of an outage

A failed check's message begins with the number of the promise in docs/reference/reliability.md.
All random choices come from `World.random`, so adding or moving one changes what every seed does.
"""

from random import Random

from tests.simulation import check_memory
from tests.simulation.check_runs import RunChecks
from tests.simulation.check_store import StoreChecks
from tests.simulation.faults import Faults
from tests.simulation.ground_truth import GroundTruth
from tests.simulation.image_disks import ImageDisks
from tests.simulation.network import Network
from tests.simulation.node import SimulatedNode
from tests.simulation.outage import Outage
from tests.simulation.server import SimulatedServer
from tests.simulation.store_damage import StoreDamage
from tests.simulation.users import Users
from torsion.protocol.requests import Configure, Manage
from torsion.rules.events import Tick
from torsion.rules.state import Cluster

_MAX_RECOVERY_ROUNDS = 2000


class World:
    """Holds the parts of one simulated cluster, and chooses what happens next."""

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.time = 0.0
        self.trace = []  # A line for each step, which is shown when a check fails.
        # Half of the seeds have checkpoints, suspension and preemption.
        self.interrupts_jobs = seed % 2 == 1
        # A third of the seeds in each half end with an outage.
        self.has_outage = seed % 6 >= 4
        self.random_faults_are_over = False

        self.truth = GroundTruth(self)
        self.run_checks = RunChecks(self)
        self.store_checks = StoreChecks(self)
        self.memory_checks = check_memory.MemoryChecks(self)

        self.server = SimulatedServer(self, steps_per_slice=random.choice((1, 3, 1000)))
        names = [f"node{number}" for number in range(random.choice((1, 2, 3, 5, 8)))]
        self.nodes = {name: SimulatedNode(self, name, random.randint(2, 4)) for name in names}
        self.network = Network(self)
        self.disks = ImageDisks()
        self.users = Users(self)
        self.store_damage = StoreDamage(self)
        self.faults = Faults(self)

        self.server.start_server()
        self._configure_cluster()
        self._weights = self._choose_weights()

    @property
    def cluster(self) -> Cluster:
        """The state in the server's memory. The server must be up."""
        return self.server.engine.cluster

    def random_node(self) -> SimulatedNode:
        return self.random.choice(list(self.nodes.values()))

    def stress(self, fault_name):
        """Makes one fault frequent, and leaves the others out. The name may also be "outage"."""
        self.has_outage = fault_name == "outage"
        for fault in self.faults.all:
            self._weights[fault] = 12 if fault.__name__ == fault_name else 0

    def run(self, steps):
        """Takes random steps, then has the outage if this seed has one, and then recovers."""
        weights_by_action = dict(self._weights)
        if self.interrupts_jobs:
            # Rarer faults leave time for a job to be interrupted again and again.
            for fault in self.faults.all:
                weights_by_action[fault] /= 4
        actions = list(weights_by_action)
        weights = list(weights_by_action.values())
        for _ in range(steps):
            self.step(self.random.choices(actions, weights)[0])
        if self.has_outage:
            Outage(self).run()
        self._recover()

    def step(self, action, *arguments):
        """Performs one action, and checks the server's memory if that may have changed."""
        self.trace.append(f"{self.time:.3f} {action.__name__}")
        action(*arguments)
        if self.server.engine and self.server.may_have_changed:
            self.memory_checks.after_step(self.cluster)
        self.server.may_have_changed = False

    def add_to_trace(self, text):
        self.trace.append(f"{self.time:.3f} {text}")

    def tick(self, seconds=None):
        """Advances the time, and tells every node and the server."""
        self.time += seconds or self.random.choice((0.01, 0.2, 1, 3))
        for node in self.nodes.values():
            node.tick()
        if self.server.engine:
            self.truth.note_silent_nodes(self.cluster)
            self.server.apply(Tick())
            self.memory_checks.after_tick(self.cluster)

    def advance_runs(self):
        self.random_node().advance_runs(faults=True)

    def settle(self):
        """Delivers messages and commits batches until the server has nothing left to do."""
        while True:
            self.network.deliver_all()
            self.step(self.server.advance_pipeline)
            if not self.server.is_busy and not self.network.busy_channels():
                return

    def _configure_cluster(self):
        """Commits the settings at once, since a crash could otherwise put them after some jobs."""
        send = self.users.send
        timeout = ("node_lost_timeout", "=", str(self.truth.node_lost_timeout_s))
        send(Manage("set", "server", [], [timeout]))
        for name, settings in (
            ("narrow", {"max_queuable": "6", "max_running": "2"}),
            ("entry", {"queue_type": "route", "route_destinations": "narrow"}),
            ("urgent", {"Priority": "10"}),
        ):
            assignments = [(key, "=", value) for key, value in settings.items()]
            assignments += [("enabled", "=", "t"), ("started", "=", "t")]
            send(Manage("create", "queue", [name], assignments))
        if self.interrupts_jobs:
            policy = self.random.choice(("REQUEUE", "SUSPEND", "CHECKPOINT"))
            send(Configure("set", "CLASSCFG[urgent] JOBFLAGS=PREEMPTOR"))
            send(Configure("set", f"CLASSCFG[batch] JOBFLAGS=PREEMPTEE PREEMPTPOLICY={policy}"))
        self.settle()

    def _choose_weights(self):
        """Returns how likely each action is. Each seed has its own mix, and lacks some faults."""
        faults = {fault: self.random.choice((0, 0.2, 1, 3)) for fault in self.faults.all}
        return faults | {
            self.users.submit: 3,
            self.users.submit_many: 0.4,
            self.users.change_many: 0.5,
            self.users.delete: 1,
            self.users.hold_or_release: 1,
            self.users.interrupt: 12 if self.interrupts_jobs else 0,
            self.users.change: self.random.choice((0, 2)),
            self.users.retry: 4,
            self.network.deliver_message: 25 * len(self.nodes),
            self.server.advance_pipeline: 40,
            self.advance_runs: 10 * len(self.nodes),
            self.tick: 10,
            self.server.start_server: 6,
            self.network.connect: 5 + 3 * len(self.nodes),
        }

    def _recover(self):
        """Ends the faults and releases the holds. Every job must finish, and leave nothing."""
        self.random_faults_are_over = True
        self.server.start_server()
        for round_number in range(_MAX_RECOVERY_ROUNDS):
            for node in self.nodes.values():
                node.unhealthy_reason = ""
                self.step(self.network.connect, node)
                node.advance_runs(faults=False)
            self.users.retry_all()
            if self.cluster.jobs and not self.users.unanswered and round_number % 8 == 0:
                self.users.release_all()
                self.users.resume_all()
            self.store_damage.repair()
            self.users.undo_deadlock()
            self.settle()
            if self._is_empty():
                self.store_checks.at_end()
                return
            self.step(self.tick, 20 if self._only_time_must_pass() else 1)
            self.settle()
        raise AssertionError(f"5: never finished: {list(self.cluster.jobs.values())}")

    def _only_time_must_pass(self):
        """Returns whether some runs are under way, and all of them have begun."""
        began_at = [
            shepherd.began_at
            for node in self.nodes.values()
            for shepherd in node.shepherds.values()
            if not shepherd.end
        ]
        return bool(began_at) and all(began_at)

    def _is_empty(self):
        return not (
            self.users.unanswered
            or check_memory.has_leftovers(self.cluster)
            or any(node.shepherds for node in self.nodes.values())
        )
