"""The server's real rules and store, with a clock that a test moves and nodes that obey at once."""

from itertools import count

from tests.support.bench import GB, MIDNIGHT
from torsion import __version__
from torsion.model.run import Ending, Image, RunEnd, RunPaths, Usage
from torsion.model.settings import Hardware
from torsion.pbs import exit_status
from torsion.protocol import node_messages, requests
from torsion.protocol.framing import PROTOCOL_VERSION
from torsion.protocol.replies import Problem
from torsion.rules.events import Caller, NodeMessageReceived, Now, SendOrder, SendReply, Tick
from torsion.rules.explain import pending_reason
from torsion.rules.jobs import lifecycle
from torsion.server.commit.engine import Engine, create_cluster
from torsion.store.sqlite import IN_MEMORY, SqliteStore

QUEUES = {"low": 1, "mid": 2, "high": 3}


class Rig:
    """Runs that are told to stop or to save themselves linger until `settle` or `leave`."""

    def __init__(self, nodes, *policy, server_name="head", queues=QUEUES):
        """`nodes` has each one's slots, or its slots, gigabytes and GPUs.

        The nodes are called n1, n2 and so on, unless `nodes` is a dictionary by name.
        """
        if not isinstance(nodes, dict):
            nodes = {f"n{number}": size for number, size in enumerate(nodes, 1)}
        self.store = SqliteStore(IN_MEMORY)
        create_cluster(self.store, server_name, "0")
        self.now, self._ids = Now(MIDNIGHT, 0), count()
        self.sizes = {
            name: (size, 8, 0) if isinstance(size, int) else size for name, size in nodes.items()
        }
        self._names = list(self.sizes)
        self.held = {name: {} for name in self.sizes}  # Each node's runs, by id.
        self.unreserved = dict.fromkeys(self.sizes, 0)  # The bytes that each node reports.
        # Given a node's name and a start order, it may return how that run ends at once.
        self.sudden_end = lambda name, order: None
        self.leaving = {}  # By run id: the order to stop, or to checkpoint.
        self.restart()
        for name, priority in queues.items():
            settings = {"queue_type": "execution", "Priority": str(priority)}
            settings |= {"enabled": "true", "started": "true"}
            assignments = [(key, "=", value) for key, value in settings.items()]
            self.ask(requests.Manage("create", "queue", [name], assignments))
        self.set(*policy)

    @property
    def cluster(self):
        return self.engine.cluster

    def restart(self):
        self.engine = Engine(self.store, self.store.load(), self.now)
        for name, (slots, gigabytes, gpus) in self.sizes.items():
            hardware = Hardware(slots, gigabytes * GB, slots, gpus=gpus, version=__version__)
            self._say(name, node_messages.Hello(PROTOCOL_VERSION, name, "boot", 1, hardware))
        self._report()
        self.commit()

    def ask(self, request, user="ada"):
        self.send(request, user)
        (reply,) = self.commit()
        assert not isinstance(reply, Problem) and not getattr(reply, "problems", 0), reply
        return reply

    def send(self, request, user="ada"):
        caller = Caller(user, 1000, "lab", "head", manager=True, operator=True)
        self.engine.take_request(0, caller, b"%d" % next(self._ids), request, self.now)

    def set(self, *lines):
        for line in lines:
            self.ask(requests.Configure("set", line))

    def submit(self, queue, resources="", user="ada", **fields):
        number = self.cluster.server.next_job_number
        self.ask(submission(queue, resources, **fields), user)
        return number

    def signal(self, name, job):
        return self.ask(requests.Signal([str(job)], name))

    def commit(self):
        """Until all is quiet. Returns the replies."""
        replies, busy = [], True
        while busy:
            if write := self.engine.close_batch(self.now):
                write()
            effects = self.engine.finish_commit()
            replies += (it.reply for it in effects if isinstance(it, SendReply))
            told = [
                self._handle_order(self._names[it.connection_id], it.order)
                for it in effects
                if type(it) is SendOrder
            ]
            busy = any(told) or self.cluster.needs_scheduling or self.engine.has_work_left
        return replies

    def wait(self, seconds):
        self.now = Now(self.now.wall + seconds, self.now.uptime + seconds)
        self._report()
        self.engine.apply(Tick(), self.now)
        self.commit()

    def end(self, number, element=None, status=0):
        live = self.cluster.live_run(number, element)
        self._end(self.cluster.run_id(live.record), RunEnd(Ending.FINISHED, "", status))
        self.commit()

    def leave(self, *numbers):
        for run_id in [it for it in self.leaving if it.number in numbers]:
            order, end = self.leaving[run_id], RunEnd(Ending.FINISHED, "", exit_status.DELETED)
            if isinstance(order, node_messages.TakeCheckpoint):
                status, end = self._status(run_id), RunEnd(Ending.CHECKPOINTED)
                status.answer, status.image = (order.number, ""), self._image(run_id)
            self._end(run_id, end)
        self.commit()

    def settle(self):
        while self.leaving:
            self.leave(*(it.number for it in self.leaving))

    def fail_checkpoint(self, number):
        live = self.cluster.live_run(number, None)
        run_id = self.cluster.run_id(live.record)
        self._status(run_id).answer = (self.leaving.pop(run_id).number, "the disk is full")
        self.wait(0)

    def lose_part(self, number, name):
        (run_id,) = (it for it in self.held[name] if it.number == number)
        del self.held[name][run_id]
        self._say(
            name,
            node_messages.Update(node_messages.RunStatus(run_id, end=RunEnd(Ending.LOST, "gone"))),
        )
        self.commit()

    def states(self, *numbers):
        """A letter for each job, or for each unfinished element. One that is told to leave is E."""
        return "".join(map(self._state, numbers or range(self.cluster.server.next_job_number)))

    def nodes_of(self, number):
        return [it.node for it in self.cluster.live_run(number, None).record.allocations]

    def reason(self, number, element=None):
        if live := self.cluster.live_run(number, element):
            return pending_reason.about_run(self.cluster, live)
        job = self.cluster.jobs[number]
        return pending_reason.why_waiting(self.cluster, job, job.holds, False, None, element)

    def _state(self, number):
        if (job := self.cluster.jobs.get(number)) is None:
            return "C"
        runs = [it.record for _, it in sorted(self.cluster.runs.of(number).items())]
        letters = "".join(
            "E" if it.open_checkpoint_request else lifecycle.state_in(it).value for it in runs
        )
        return letters + "Q" * len(job.array.waiting) if job.array else letters or job.state.value

    def _say(self, name, message):
        self.engine.apply(NodeMessageReceived(self._names.index(name), name, message), self.now)

    def _report(self):
        for name, runs in self.held.items():
            load = node_messages.NodeLoad(unreserved_bytes=self.unreserved[name])
            self._say(name, node_messages.Report(0, self.now.uptime, load, list(runs.values())))

    def _handle_order(self, name, order):
        if isinstance(order, node_messages.Start):
            if end := self.sudden_end(name, order):
                self._say(name, node_messages.Update(node_messages.RunStatus(order.run, end=end)))
                return True
            self.held[name][order.run] = node_messages.RunStatus(order.run, prepared=True)
        if (status := self.held[name].get(getattr(order, "run", None))) is None:
            return False
        if isinstance(order, node_messages.Stop | node_messages.TakeCheckpoint):
            status.stopping |= isinstance(order, node_messages.Stop)
            self.leaving[order.run] = order
            return False
        if isinstance(order, node_messages.SetSuspension):
            status.suspension_serial = order.suspension_serial
        elif not isinstance(order, node_messages.Start) or len(order.allocations) == 1:
            status.session = 1
        self._say(name, node_messages.Update(status))
        return True

    def _parts(self, run_id):
        found = (
            self.cluster.nodes[it].parts[run_id] for it in self.held if run_id in self.held[it]
        )
        return sorted(found, key=lambda part: part.rank)

    def _status(self, run_id):
        return self.held[self._parts(run_id)[0].node.record.name][run_id]

    def _image(self, run_id):
        run = self._parts(run_id)[0].live.record
        usage, paths = Usage(run.used_s(self.now.wall)), RunPaths(b"", b"", b"", b"")
        where = (
            run.checkpoints.settings.mechanism,
            "ada",
            b"",
            b"/images",
            f"ckpt.{run.attempt}",
            b"",
        )
        return Image(*where, self.now.wall, usage, "", 1, run.start_count, True, paths, {})

    def _end(self, run_id, end):
        self.leaving.pop(run_id, None)
        for part in self._parts(run_id):
            status = self.held[part.node.record.name].pop(run_id)
            status.end = RunEnd(Ending.FINISHED, "", exit_status.DELETED) if part.rank else end
            self._say(part.node.record.name, node_messages.Update(status))


def submission(queue, resources="", **fields):
    asked = {"walltime": "1:00:00"} | dict(it.split("=", 1) for it in resources.split(",") if it)
    return requests.Submit(b"true", "job", b"/work", destination=queue, resources=asked, **fields)
