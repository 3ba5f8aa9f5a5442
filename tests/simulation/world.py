"""A cluster in one process. All that happens follows from the seed.

The server is the real engine on the real store. The network loses, delays and repeats messages.
"""

from collections import defaultdict, deque
from random import Random

from msgspec import msgpack

from tests.simulation.damage import Damages
from tests.simulation.disks import LOCAL, SHARED, Disks
from tests.simulation.machine import Machine
from tests.simulation.outage import Outage
from tests.simulation.truth import LONGEST_STALL_S, SHORTEST_SILENCE_S, Truth
from torsion.model.job import Condition
from torsion.node.events import ServerConnected
from torsion.protocol.node_messages import Delivered, FromNode, Launch, Start, ToNode
from torsion.protocol.replies import Retry
from torsion.protocol.requests import (
    Alter,
    Checkpoint,
    Configure,
    Delete,
    Hold,
    Manage,
    Move,
    Rerun,
    Signal,
    Submit,
    SubmitMany,
    Swap,
)
from torsion.rules.events import (
    Caller,
    DisconnectNode,
    NodeDisconnected,
    NodeMessageReceived,
    Now,
    ScriptUnreadable,
    SendOrder,
    SendReply,
    Tick,
)
from torsion.rules.nodes import reload_connections
from torsion.server.commit.engine import Engine, for_steps, found_cluster
from torsion.store.interface import StoreDamaged
from torsion.store.sqlite import IN_MEMORY, SqliteStore

CALLER = Caller("alice", 1000, "alice", "head", manager=True, operator=True)
EPOCH = 1_800_000_000
CHECKPOINTS = (
    *(None, "enabled", "shutdown,depth=2", f"interval=0.05,dir={SHARED}", f"dir={LOCAL}"),
    *("signal=USR1", "signal=USR1,interval=2"),
)


class Link:
    """Either end may believe in it after the other has given up."""

    def __init__(self, machine):
        self.machine = machine
        self.to_server, self.to_node = [], []
        self.delivered = deque(maxlen=12)

    def send_to_server(self, message):
        self.to_server.append(msgpack.encode(message))


class World:
    incarnation = "sim"

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.time = 0.0
        self.store = SqliteStore(IN_MEMORY)
        found_cluster(self.store, "head", self.incarnation)
        self.truth, self.disks, self.damages = Truth(self), Disks(), Damages(self)
        self.steps_per_slice = random.choice((1, 3, 1000))
        # Half of the seeds have checkpoints, suspension and preemption.
        self.interrupts = seed % 2 == 1
        # A third of each kind end with an outage, in which some nodes stay dead.
        self.has_outage = seed % 6 >= 4
        names = [f"node{number}" for number in range(random.choice((1, 2, 3, 5, 8)))]
        self.machines = {name: Machine(self, name, random.randint(2, 4)) for name in names}
        self.heard_at = defaultdict(float)
        self.links, self.link_count = {}, 0
        self.requests, self.unanswered = [], set()
        self.moved_past_route = set()
        self.engine = None
        self.commit, self.batch_open = None, False
        self.trace, self.healing = [], False
        self.start_server()
        timeout = [("node_lost_timeout", "=", str(SHORTEST_SILENCE_S))]
        self.request(Manage("set", "server", [], timeout))
        self._make_queues()
        # Each seed has its own mix of faults, and lacks some altogether.
        self.faults = faults = (
            *(self.crash_server, self.kill_mom, self.lose_power, self.kill_shepherd),
            *(self.cut_link, self.lose_message, self.repeat_message, self.delay_message),
            *(self.stall, self.fall_ill, self.declare_dead, self.stop_mom),
            *(self.damage_journal, self.damage_record, self.reload_server),
        )
        self.weights = {fault: random.choice((0, 0.2, 1, 3)) for fault in faults} | {
            self.submit: 3,
            self.submit_many: 0.4,
            self.change_many: 0.5,
            self.delete: 1,
            self.hold: 1,
            self.interrupt: 12 * self.interrupts,
            self.change: random.choice((0, 2)),
            self.retry: 4,
            self.deliver: 25 * len(names),
            self.advance_pipeline: 40,
            self.work: 10 * len(names),
            self.tick: 10,
            self.start_server: 6,
            self.connect: 5 + 3 * len(names),
        }

    def stress(self, fault):
        """Makes one fault frequent, and leaves the others out. "outage" stands for the outage."""
        self.has_outage = fault == "outage"
        for each in self.faults:
            self.weights[each] = 12 if each.__name__ == fault else 0

    def run(self, steps):
        actions, weights = zip(*self.weights.items(), strict=True)
        if self.interrupts:
            # Time enough between faults for a job to be interrupted again and again.
            rates = zip(actions, weights, strict=True)
            weights = [it / 4 if action in self.faults else it for action, it in rates]
        for _ in range(steps):
            self.step(self.random.choices(actions, weights)[0])
        if self.has_outage:
            Outage(self).run()
        self.heal()

    def step(self, action, *arguments):
        self.trace.append(f"{self.time:.3f} {action.__name__}")
        action(*arguments)
        if self.engine and self._server_has_acted:
            self.truth.check_memory(self.engine.cluster)
        self._server_has_acted = False

    def heal(self):
        """With the faults over and the holds released, everything must finish and leave nothing."""
        self.healing = True
        self.start_server()
        for round_ in range(2000):
            for machine in self.machines.values():
                machine.trouble = ""
                self.step(self.connect, machine)
                machine.work(faults=False)
            self.retry_all()
            if self.engine.cluster.jobs and not self.unanswered and round_ % 8 == 0:
                self.request(Hold(list(map(str, self.engine.cluster.jobs)), release=True))
                if suspended := self.engine.cluster.runs.suspended:
                    self.request(Signal(list(map(str, suspended)), "resume"))
            self.damages.repair()
            self._undo_deadlock()
            self.settle()
            if self._is_empty():
                self.truth.check_all_done()
                return
            began = [it for m in self.machines.values() for it in m.journal.values() if not it.end]
            self.step(self.tick, 20 if began and all(it.began_at for it in began) else 1)
            self.settle()
        raise AssertionError(f"5: never finished: {list(self.engine.cluster.jobs.values())}")

    # Users.

    def submit(self):
        self.request(self._submission())

    def submit_many(self):
        self.request(SubmitMany([self._submission() for _ in range(self.random.randint(2, 4))]))

    def _submission(self):
        random, name = self.random, f"job{len(self.truth.submissions)}"
        known = sorted(self.truth.printed.values())[-6:]
        parents = random.sample(known, min(len(known), random.choice((0, 0, 0, 1, 2))))
        conditions = [(random.choice(list(Condition)), parent) for parent in parents]
        self.truth.submissions[name] = conditions
        sizes = ["nodes=1", "nodes=1", "ncpus=2"]
        if len(self.machines) > 1:
            sizes += ["nodes=2", "nodes=1:ppn=2+1", "procs=4", f"nodes={len(self.machines)}"]
        resources = dict([random.choice(sizes).split("=", 1)])
        resources["walltime"] = random.choice(("0", "3", "100"))
        request = Submit(
            f"true # {name}".encode(),
            name,
            b"/work",
            resources=resources,
            exclusive=random.random() < 0.1,
            held=random.random() < 0.1,
            rerunnable=random.choice((None, True, False)),
            array=random.choice((None, None, None, "1-4", "0-10:2%2")),
            depend=",".join(f"{kind}:{parent}" for kind, parent in conditions) or None,
            destination=random.choice(("batch", "batch", "entry")),
            not_before=random.choice((None, None, None, int(EPOCH + self.time + 20))),
        )
        if self.interrupts:
            request.checkpoint = random.choice(CHECKPOINTS)
            request.resources["walltime"] = random.choice(("0", "3", "100", "100"))
            request.destination = random.choice((*[request.destination] * 4, "urgent"))
        if request.rerunnable is False:
            self.truth.run_once.add(name)
        return request

    def delete(self):
        if target := self._target():
            self.truth.deletions_asked.add(int(target.partition("[")[0]))
            self.request(Delete([target]))

    def change_many(self):
        """A request of this size is done in slices, unless those are large."""
        random = self.random
        targets = list(dict.fromkeys(filter(None, (self._target() for _ in range(5)))))
        everything = random.random() < 0.15
        if random.random() < 0.5:
            self.request(Hold(targets, release=random.random() < 0.6, everything=everything))
        else:
            self.truth.deletions_asked.update(int(each.partition("[")[0]) for each in targets)
            self.request(Delete(targets, everything=everything))

    def hold(self):
        if target := self._target():
            self.request(Hold([target], release=self.random.random() < 0.6))

    def interrupt(self):
        """A running job, or one that has an image."""
        cluster, random = self.engine and self.engine.cluster, self.random
        if not cluster or not (numbers := sorted({*cluster.runs, *cluster.checkpoints})):
            return
        able = [it for it in numbers if cluster.jobs[it].shape.checkpointing]
        target = [f"{random.choice(numbers + 3 * able)}"]
        requests = (
            *(Hold(target), Hold(target), Hold(target, release=True), Hold(target, release=True)),
            *(Checkpoint(target), Signal(target, "suspend"), Signal(target, "resume")),
        )
        self.request(random.choice(requests))

    def change(self):
        random, target = self.random, self._target()
        if not target:
            return
        request = random.choice(
            (
                Alter([target], priority=random.randint(0, 2)),
                Alter([target], resources={"mem": "1gb"}),
                Move([target], random.choice(("batch", "entry", "narrow"))),
                Swap([target, self._target()]),
                Rerun([target]),
            )
        )
        if isinstance(request, Move) and request.destination == "narrow":
            self.moved_past_route.add(int(target.partition("[")[0]))
        if isinstance(request, Rerun):
            self.truth.reruns_asked.add(int(target.partition("[")[0]))
        self.request(request)

    def retry(self):
        if self.unanswered:
            self._ask(self.random.choice(sorted(self.unanswered)))

    def retry_all(self):
        for client in sorted(self.unanswered):
            self._ask(client)

    # The server.

    def start_server(self):
        if not self.engine:
            self.started_at = self.time
            self.engine = Engine(self.store, self.store.load(), self.now())

    def crash_server(self):
        """A commit that was under way may or may not have reached the disk."""
        if self.commit and self.random.random() < 0.5:
            self._write()
        self.engine, self.commit, self.batch_open = None, None, False
        self.links.clear()

    def reload_server(self):
        """As after an exception in a rule: what is not committed is lost, but the links stay."""
        if not (old := self.engine):
            return
        if self.commit and self.random.random() < 0.7:
            self._write()
        if self.batch_open and not self.commit and self.random.random() < 0.7:
            self.advance_pipeline()
        self.commit, self.batch_open = None, False
        self.engine = Engine(self.store, self.store.load(), self.now())
        reload_connections.keep_connections(old.cluster, self.engine.cluster)
        for effect in old.unperformed_effects():
            if isinstance(effect, DisconnectNode):
                self.perform(effect)

    def damage_record(self):
        self.damages.damage_a_record()

    def advance_pipeline(self):
        if not self.engine:
            return
        if not self.batch_open:
            self.commit = self.engine.close_batch(self.now(), for_steps(self.steps_per_slice))
            self.batch_open = True
        elif self.commit:
            self._write()
        else:
            self.batch_open = False
            for effect in self.engine.committed():
                self.perform(effect)

    def perform(self, effect):
        if isinstance(effect, SendOrder) and effect.link in self.links:
            if isinstance(effect.order, Start) and not self._has_script(effect):
                return
            self.links[effect.link].to_node.append(msgpack.encode(effect.order))
            if isinstance(effect.order, Start | Launch):
                self.truth.ordered_at[effect.order.run] = self.time
        elif isinstance(effect, DisconnectNode):
            self.links.pop(effect.link, None)
        elif isinstance(effect, SendReply) and self.random.random() < 0.9:
            if not isinstance(effect.reply, Retry):
                self.unanswered.discard(effect.client)
            if effect.client >= 0:
                self.truth.answered(self.requests[effect.client], effect.reply)

    def _has_script(self, start):
        """As the server's shell does, it gives up a start whose script cannot be read."""
        run, node = start.order.run, self.links[start.link].machine.name
        try:
            self.engine.body(run.number)
        except StoreDamaged as error:
            self.engine.cluster.set_time(self.now())
            self.engine.apply(ScriptUnreadable(node, run, str(error)), self.engine.cluster.now)
            return False
        return True

    # Nodes.

    def connect(self, machine=None):
        machine = machine or self._machine()
        machine.start_mom()
        if machine.link not in self.links.values():
            machine.hang_up()
        if self.engine and not machine.link:
            self.link_count += 1
            machine.link = self.links[self.link_count] = Link(machine)
            machine.tell(ServerConnected())

    def work(self):
        self._machine().work(faults=True)

    def kill_mom(self):
        self._machine().kill_mom()

    def stop_mom(self):
        self._machine().stop_mom()

    def lose_power(self):
        self._machine().lose_power()

    def damage_journal(self):
        if self.random.random() < 0.2:
            self._machine().remove_journal_folder()
        else:
            self._machine().damage_a_journal()

    def fall_ill(self):
        self._machine().trouble = self.random.choice(("", "", "the disk is full"))

    def declare_dead(self):
        """Rightly or not."""
        name = self._machine().name
        if self.engine and name in self.engine.cluster.nodes and self.random.random() < 0.3:
            self.set_dead(name)

    def set_dead(self, name):
        node = self.engine.cluster.nodes[name]
        if not node.answering:
            self.truth.declared_dead.update(node.parts)
            self.truth.given_up.update(node.parts)
        request = Manage("set", "node", [name], [("state", "=", "dead")])
        self.engine.ask(-1, CALLER, b"dead%d" % len(self.trace), request, self.now())

    def kill_shepherd(self):
        self._machine().kill_a_shepherd()

    # Time and the network.

    def tick(self, seconds=None):
        self.time += seconds or self.random.choice((0.01, 0.2, 1, 3))
        for machine in self.machines.values():
            machine.tick()
        if self.engine:
            self.truth.note_silences(self.engine.cluster)
            self.engine.apply(Tick(), self.now())
            self.truth.check_deadlines(self.engine.cluster)

    def stall(self):
        self.tick(self.random.choice((10, 35, 50, LONGEST_STALL_S)))
        self.tick(1)

    def deliver(self):
        if queue := self._busy_queue():
            self._deliver(*queue)

    def lose_message(self):
        if queue := self._busy_queue():
            queue[2].pop(self.random.randrange(len(queue[2])))

    def repeat_message(self):
        """Perhaps long after the first copy arrived."""
        if used := [link for link in self.links.values() if link.delivered]:
            queue, data = self.random.choice(self.random.choice(used).delivered)
            queue.append(data)

    def delay_message(self):
        if queue := self._busy_queue():
            queue[2].append(queue[2].pop(0))

    def cut_link(self):
        if not self.links or self.random.random() < 0.5:
            self._machine().hang_up()
            return
        number = self.random.choice(sorted(self.links))
        link = self.links.pop(number)
        self.engine.apply(NodeDisconnected(number, link.machine.name), self.now())

    def _busy_queues(self):
        return [
            (number, link, queue)
            for number, link in self.links.items()
            for queue in (link.to_server, link.to_node)
            if queue
        ]

    def _busy_queue(self):
        queues = self._busy_queues()
        return self.random.choice(queues) if queues else None

    def _deliver(self, number, link, queue):
        data, machine = queue.pop(0), link.machine
        link.delivered.append((queue, data))
        if queue is link.to_node:
            if machine.link is link:
                machine.tell(msgpack.decode(data, type=ToNode))
            return
        message = msgpack.decode(data, type=FromNode | Delivered)
        if isinstance(message, Delivered):
            self.engine.take_delivered(machine.name, message, self.now())
            return
        self.engine.apply(NodeMessageReceived(number, machine.name, message), self.now())
        node = self.engine.cluster.nodes.get(machine.name)
        if node and node.link == number and node.answering:
            self.heard_at[machine.name] = self.time

    def _make_queues(self):
        """At once, for a crash could otherwise put them after the first jobs."""
        for name, settings in (
            ("narrow", {"max_queuable": "6", "max_running": "2"}),
            ("entry", {"queue_type": "route", "route_destinations": "narrow"}),
            ("urgent", {"Priority": "10"}),
        ):
            assignments = [(key, "=", value) for key, value in settings.items()]
            assignments += [("enabled", "=", "t"), ("started", "=", "t")]
            self.request(Manage("create", "queue", [name], assignments))
        if self.interrupts:
            manner = self.random.choice(("REQUEUE", "SUSPEND", "CHECKPOINT"))
            self.request(Configure("set", "CLASSCFG[urgent] JOBFLAGS=PREEMPTOR"))
            self.request(
                Configure("set", f"CLASSCFG[batch] JOBFLAGS=PREEMPTEE PREEMPTPOLICY={manner}")
            )
        self.settle()

    def _undo_deadlock(self):
        """Users can fill a queue, by qmove, with jobs that wait for one which is routed there."""
        inside = [job for job in self.engine.cluster.jobs.values() if job.shape.queue == "narrow"]
        for job in inside:
            if job.dependent and job.number in self.moved_past_route:
                self.request(Move([str(job.number)], "batch"))

    def settle(self):
        while True:
            while queues := self._busy_queues():
                self._deliver(*queues[0])
            self.step(self.advance_pipeline)
            cluster = self.engine.cluster
            is_busy = self.batch_open or self.engine.has_work_left or self._busy_queues()
            if not (is_busy or cluster.effects or cluster.changes):
                return

    def _is_empty(self):
        cluster = self.engine.cluster
        return not (
            self.unanswered
            or cluster.jobs
            or cluster.runs
            or cluster.runs.stopping
            or cluster.runs.preparing
            or cluster.dependencies
            or cluster.scheduler.pending_queues()
            or cluster.scheduler.state.runs.all
            or cluster.jobs.start_failures
            or cluster.checkpoints
            or cluster.pending_deletions
            or cluster.deliveries
            or cluster.placeholders
            or cluster.runs.suspended
            or cluster.runs.checkpointable
            or cluster.scheduler.state.runs.preemptible
            or cluster.routing.group_count
            or cluster.jobs.unfinished.of()
            or any(node.parts for node in cluster.nodes.values())
            or any(machine.journal for machine in self.machines.values())
        )

    def _write(self):
        self.commit()
        self.commit = None
        self.truth.check_store()

    def request(self, request):
        self.requests.append(request)
        self.unanswered.add(len(self.requests) - 1)
        self._ask(len(self.requests) - 1)

    def _ask(self, client):
        request = self.requests[client]
        if self.engine:
            if isinstance(request, Delete) and request.everything:
                self.truth.deletions_asked.update(self.engine.cluster.jobs)
            self.engine.ask(client, CALLER, b"%d" % client, request, self.now())

    def _target(self):
        if not self.truth.printed:
            return None
        number = self.random.choice(sorted(self.truth.printed.values())[-5:])
        return self.random.choice((f"{number}", f"{number}", f"{number}[2]"))

    def _machine(self):
        return self.random.choice(list(self.machines.values()))

    def now(self):
        """The server is given the time with everything that can change it."""
        self._server_has_acted = True
        return Now(EPOCH + self.time, self.time - self.started_at)
