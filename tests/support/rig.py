"""The server's real rules and store, with a clock that a test moves and nodes that obey at once."""

from itertools import count
from typing import NamedTuple

from tests.support.bench import GB, MIDNIGHT
from torsion import __version__
from torsion.model.run import Ending, Image, RunEnd, RunPaths, Usage
from torsion.model.settings import Hardware
from torsion.model.sweep import Sweep
from torsion.pbs import exit_status
from torsion.protocol import node_messages, requests
from torsion.protocol.framing import PROTOCOL_VERSION
from torsion.protocol.replies import Problem
from torsion.rules.events import Caller, NodeMessageReceived, Now, SendOrder, SendReply, Tick
from torsion.rules.explain import pending_reason
from torsion.rules.jobs import lifecycle
from torsion.server.commit.engine import Engine, create_cluster
from torsion.store.sqlite import IN_MEMORY, SqliteStore

QUEUES = {"low": 1, "mid": 2, "high": 3}  # Each queue's priority.


class NodeSize(NamedTuple):
    slots: int
    gigabytes: int = 8
    gpus: int = 0


class Rig:
    """A run that is ordered to stop or to checkpoint lasts until `settle` or `finish_stopping`."""

    def __init__(self, nodes, *policy, server_name="head", queues=QUEUES):
        """`nodes` has each node's slots, or a tuple of its slots, gigabytes and GPUs.

        The nodes are called n1, n2 and so on, unless `nodes` is a dictionary by name.
        """
        if not isinstance(nodes, dict):
            nodes = {f"n{number}": size for number, size in enumerate(nodes, 1)}
        self.store = SqliteStore(IN_MEMORY)
        create_cluster(self.store, server_name, "0")
        self.now = Now(MIDNIGHT, 0)
        self._request_ids = count()
        self.sizes = {
            name: NodeSize(size) if isinstance(size, int) else NodeSize(*size)
            for name, size in nodes.items()
        }
        self._names = list(self.sizes)  # A node's index is the id of its connection.
        # The statuses that each node reports, by run id.
        self.node_runs = {name: {} for name in self.sizes}
        # The bytes that each node reports as in use, although no run has reserved them.
        self.unreserved = dict.fromkeys(self.sizes, 0)
        # A test may replace this. Given a node's name and a start order, it returns how that run
        # ends at once, or None to let the run start.
        self.immediate_end = lambda name, order: None
        # The orders to stop or to checkpoint that the nodes have yet to carry out, by run id.
        self.stopping = {}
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
        """Loads the server's state from the store, and connects every node."""
        self.engine = Engine(self.store, self.store.load(), self.now)
        for name, (slots, gigabytes, gpus) in self.sizes.items():
            hardware = Hardware(slots, gigabytes * GB, slots, gpus=gpus, version=__version__)
            self.send_from_node(
                name, node_messages.Hello(PROTOCOL_VERSION, name, "boot", 1, hardware)
            )
        self._report()
        self.commit()

    def ask(self, request, user="ada"):
        """Sends a request that must succeed, and returns the reply."""
        self.send(request, user)
        (reply,) = self.commit()
        assert not isinstance(reply, Problem) and not getattr(reply, "problems", 0), reply
        return reply

    def send(self, request, user="ada"):
        """Sends a request with a manager's rights. The next `commit` returns the reply."""
        caller = Caller(user, 1000, "lab", "head", manager=True, operator=True)
        self.engine.take_request(0, caller, b"%d" % next(self._request_ids), request, self.now)

    def set(self, *lines):
        """Adds lines to the scheduler's policy."""
        for line in lines:
            self.ask(requests.Configure("set", line))

    def submit(self, queue, resources="", user="ada", **fields):
        """Submits a job, and returns its number."""
        number = self.cluster.server.next_job_number
        self.ask(submission(queue, resources, **fields), user)
        return number

    def submit_sweep(self, queue, values):
        """Submits a sweep of `echo {}` with a block for each value, and returns its number."""
        blocks = [(row, b"%b\0" % value) for row, value in enumerate(values, 1)]
        self.ask(requests.UploadRows(b"table", blocks))
        sweep = Sweep(b"table", ("",), len(values), ((b"echo",), (0,)))
        command = {"script": b"", "is_command": True, "arguments": (b"echo", b"{}"), "sweep": sweep}
        return self.submit(queue, array=f"1-{len(values)}", **command)

    def signal(self, name, job):
        return self.ask(requests.Signal([str(job)], name))

    def commit(self):
        """Commits, and lets the nodes obey, until nothing more happens. Returns the replies."""
        replies, busy = [], True
        while busy:
            if write := self.engine.close_batch(self.now):
                write()
            node_answered = False
            for effect in self.engine.finish_commit():
                if isinstance(effect, SendReply):
                    replies.append(effect.reply)
                elif type(effect) is SendOrder:
                    name = self._names[effect.connection_id]
                    if self._handle_order(name, effect.order):
                        node_answered = True
            busy = node_answered or self.cluster.needs_scheduling or self.engine.has_work_left
        return replies

    def wait(self, seconds):
        """Moves the clock, and then delivers the nodes' reports and one tick."""
        self.now = Now(self.now.wall + seconds, self.now.uptime + seconds)
        self._report()
        self.engine.apply(Tick(), self.now)
        self.commit()

    def end(self, number, element=None, status=0, usage=None):
        """Ends the run of a job or an element with this exit status."""
        live = self.cluster.live_run(number, element)
        self._end(
            self.cluster.run_id(live.record), RunEnd(Ending.FINISHED, "", status, usage=usage)
        )
        self.commit()

    def finish_stopping(self, *numbers):
        """Ends those runs of these jobs that have an order to stop or to checkpoint."""
        for run_id, order in list(self.stopping.items()):
            if run_id.number not in numbers:
                continue
            if isinstance(order, node_messages.TakeCheckpoint):
                status = self._status(run_id)
                status.answer = (order.number, "")
                status.image = self._image(run_id)
                self._end(run_id, RunEnd(Ending.CHECKPOINTED))
            else:
                self._end(run_id, RunEnd(Ending.FINISHED, "", exit_status.DELETED))
        self.commit()

    def settle(self):
        """Ends every run that has an order to stop or to checkpoint, until none is left."""
        while self.stopping:
            self.finish_stopping(*(run_id.number for run_id in self.stopping))

    def fail_checkpoint(self, number):
        live = self.cluster.live_run(number, None)
        run_id = self.cluster.run_id(live.record)
        self._status(run_id).answer = (self.stopping.pop(run_id).number, "the disk is full")
        self.wait(0)

    def lose_part(self, number, name):
        """Has one node report that it has lost its part of the job's run."""
        (run_id,) = (run_id for run_id in self.node_runs[name] if run_id.number == number)
        del self.node_runs[name][run_id]
        status = node_messages.RunStatus(run_id, end=RunEnd(Ending.LOST, "gone"))
        self.send_from_node(name, node_messages.Update(status))
        self.commit()

    def states(self, *numbers):
        """Returns a state letter for each job, or for each unfinished element of an array.

        A run that has an order to stop or to checkpoint is E.
        """
        return "".join(map(self._state, numbers or range(self.cluster.server.next_job_number)))

    def nodes_of(self, number):
        run = self.cluster.live_run(number, None).record
        return [allocation.node for allocation in run.allocations]

    def reason(self, number, element=None):
        """Returns the server's explanation of the state of a job or an element."""
        if live := self.cluster.live_run(number, element):
            return pending_reason.about_run(self.cluster, live)
        job = self.cluster.jobs[number]
        return pending_reason.why_waiting(self.cluster, job, job.holds, False, None, element)

    def send_from_node(self, name, message):
        self.engine.apply(NodeMessageReceived(self._names.index(name), name, message), self.now)

    def _state(self, number):
        if (job := self.cluster.jobs.get(number)) is None:
            return "C"
        runs = [live.record for _, live in sorted(self.cluster.runs.of(number).items())]
        letters = "".join(
            "E" if run.open_checkpoint_request else lifecycle.state_in(run).value for run in runs
        )
        if job.array:
            return letters + "Q" * len(job.array.waiting)
        return letters or job.state.value

    def _report(self):
        for name, runs in self.node_runs.items():
            load = node_messages.NodeLoad(unreserved_bytes=self.unreserved[name])
            self.send_from_node(
                name, node_messages.Report(0, self.now.uptime, load, list(runs.values()))
            )

    def _handle_order(self, name, order):
        """Carries out an order on a node, and returns whether the node has sent an answer."""
        if isinstance(order, node_messages.Start):
            if sweep := self.engine.spec(order.run.number).sweep:
                order.row = self.engine.row(order.run.number, sweep, order.element)
            if end := self.immediate_end(name, order):
                status = node_messages.RunStatus(order.run, end=end)
                self.send_from_node(name, node_messages.Update(status))
                return True
            self.node_runs[name][order.run] = node_messages.RunStatus(order.run, prepared=True)
        status = self.node_runs[name].get(getattr(order, "run", None))
        if status is None:
            return False
        if isinstance(order, node_messages.Stop | node_messages.TakeCheckpoint):
            status.stopping |= isinstance(order, node_messages.Stop)
            self.stopping[order.run] = order
            return False
        if isinstance(order, node_messages.SetSuspension):
            status.suspension_serial = order.suspension_serial
        elif not isinstance(order, node_messages.Start) or len(order.allocations) == 1:
            # A run on several nodes begins only on a later order, when all of them are prepared.
            status.session = 1
        self.send_from_node(name, node_messages.Update(status))
        return True

    def _parts(self, run_id):
        """Returns the server's record of each part that a node still has, by rank."""
        parts = [
            self.cluster.nodes[name].parts[run_id]
            for name, runs in self.node_runs.items()
            if run_id in runs
        ]
        return sorted(parts, key=lambda part: part.rank)

    def _status(self, run_id):
        """Returns the status that the run's first node reports."""
        first_node = self._parts(run_id)[0].node.record.name
        return self.node_runs[first_node][run_id]

    def _image(self, run_id):
        run = self._parts(run_id)[0].live.record
        return Image(
            mechanism=run.checkpoints.settings.mechanism,
            user="ada",
            base=b"",
            directory=b"/images",
            name=f"ckpt.{run.attempt}",
            digest=b"",
            at=self.now.wall,
            usage=Usage(run.used_s(self.now.wall)),
            node="",
            session=1,
            start_count=run.start_count,
            final=True,
            paths=RunPaths(b"", b"", b"", b""),
            outputs={},
        )

    def _end(self, run_id, end):
        self.stopping.pop(run_id, None)
        for part in self._parts(run_id):
            status = self.node_runs[part.node.record.name].pop(run_id)
            status.end = RunEnd(Ending.FINISHED, "", exit_status.DELETED) if part.rank else end
            self.send_from_node(part.node.record.name, node_messages.Update(status))


def submission(queue, resources="", script=b"true", **fields):
    """Returns the request that submits a job. `resources` is a list as for `qsub -l`."""
    asked = {"walltime": "1:00:00"}
    asked.update(item.split("=", 1) for item in resources.split(",") if item)
    return requests.Submit(script, "job", b"/work", destination=queue, resources=asked, **fields)
