"""Models the users, who submit, change and delete jobs, and repeat unanswered requests.

To exercise a new job option, add it to `_new_submission`. To exercise a new request, add a method
here, and give it a weight in `World._choose_weights`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tests.simulation.image_disks import LOCAL_DIRECTORY, SHARED_DIRECTORY
from tests.simulation.server import EPOCH
from torsion.model.job import Condition
from torsion.protocol.replies import Retry
from torsion.protocol.requests import (
    Alter,
    Checkpoint,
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
from torsion.rules.events import Caller

if TYPE_CHECKING:
    from tests.simulation.world import World

_CALLER = Caller("alice", 1000, "alice", "head", manager=True, operator=True)
_NO_CLIENT = -1  # Stands for a request that is sent once, and whose reply nobody reads.
_CHECKPOINT_OPTIONS = (
    None,
    "enabled",
    "shutdown,depth=2",
    f"interval=0.05,dir={SHARED_DIRECTORY}",
    f"dir={LOCAL_DIRECTORY}",
    "signal=USR1",
    "signal=USR1,interval=2",
)


class Users:
    """Sends requests. Each has a client of its own, whose number is also the request's id."""

    def __init__(self, world: World):
        self.world = world
        self.random = world.random
        self.truth = world.truth
        self.unanswered = set()  # The clients that wait for a reply.
        self._requests = []  # By client.
        self._moved_to_narrow = set()  # The jobs that qmove put there, bypassing the routing.

    # Requests and replies.

    def send(self, request):
        client = len(self._requests)
        self._requests.append(request)
        self.unanswered.add(client)
        self._ask_server(client)

    def receive(self, client, reply):
        if not isinstance(reply, Retry):
            self.unanswered.discard(client)
        if client != _NO_CLIENT:
            self.world.store_checks.after_reply(self._requests[client], reply)

    def retry(self):
        if self.unanswered:
            self._ask_server(self.random.choice(sorted(self.unanswered)))

    def retry_all(self):
        for client in sorted(self.unanswered):
            self._ask_server(client)

    # Actions that are chosen at random.

    def submit(self):
        self.send(self._new_submission())

    def submit_many(self):
        count = self.random.randint(2, 4)
        self.send(SubmitMany([self._new_submission() for _ in range(count)]))

    def delete(self):
        if job_id := self._recent_job_id():
            self.truth.deletions_asked.add(_number_of(job_id))
            self.send(Delete([job_id]))

    def hold_or_release(self):
        if job_id := self._recent_job_id():
            self.send(Hold([job_id], release=self.random.random() < 0.6))

    def change_many(self):
        """Holds, releases or deletes several jobs, which takes several slices if they are small."""
        random = self.random
        chosen = [self._recent_job_id() for _ in range(5)]
        job_ids = list(dict.fromkeys(job_id for job_id in chosen if job_id))
        everything = random.random() < 0.15
        if random.random() < 0.5:
            self.send(Hold(job_ids, release=random.random() < 0.6, everything=everything))
        else:
            self.truth.deletions_asked.update(map(_number_of, job_ids))
            self.send(Delete(job_ids, everything=everything))

    def interrupt(self):
        """Holds, releases, checkpoints, suspends or resumes a job that runs or has an image."""
        if not self.world.server.engine:
            return
        cluster = self.world.cluster
        numbers = sorted({*cluster.runs, *cluster.checkpoints})
        if not numbers:
            return
        checkpointable = [
            number for number in numbers if cluster.jobs[number].request_group.checkpointing
        ]
        job_ids = [str(self.random.choice(numbers + 3 * checkpointable))]
        requests = (
            Hold(job_ids),
            Hold(job_ids),
            Hold(job_ids, release=True),
            Hold(job_ids, release=True),
            Checkpoint(job_ids),
            Signal(job_ids, "suspend"),
            Signal(job_ids, "resume"),
        )
        self.send(self.random.choice(requests))

    def change(self):
        """Alters, moves, reorders or reruns a job."""
        random = self.random
        job_id = self._recent_job_id()
        if not job_id:
            return
        requests = (
            Alter([job_id], priority=random.randint(0, 2)),
            Alter([job_id], resources={"mem": "1gb"}),
            Move([job_id], random.choice(("batch", "entry", "narrow"))),
            Swap([job_id, self._recent_job_id()]),
            Rerun([job_id]),
        )
        request = random.choice(requests)
        if isinstance(request, Move) and request.destination == "narrow":
            self._moved_to_narrow.add(_number_of(job_id))
        if isinstance(request, Rerun):
            self.truth.reruns_asked.add(_number_of(job_id))
        self.send(request)

    # Actions that let stuck jobs finish.

    def release_all(self):
        if jobs := self.world.cluster.jobs:
            self.send(Hold([str(number) for number in jobs], release=True))

    def resume_all(self):
        if suspended := self.world.cluster.runs.suspended:
            self.send(Signal([str(number) for number in suspended], "resume"))

    def undo_deadlock(self):
        """Moves dependent jobs back out of the queue "narrow".

        With qmove, users can fill that queue with jobs that wait for a job which is routed there.
        """
        jobs = [
            job for job in self.world.cluster.jobs.values() if job.request_group.queue == "narrow"
        ]
        for job in jobs:
            is_dependent = job.dependent or (job.array and job.array.follows)
            if is_dependent and job.number in self._moved_to_narrow:
                self.send(Move([str(job.number)], "batch"))

    def declare_dead(self, node_name):
        """Tells the server, as an admin, that a node is dead."""
        server = self.world.server
        node = self.world.cluster.nodes[node_name]
        if not node.answering:
            self.truth.declared_dead.update(node.parts)
            self.truth.given_up.update(node.parts)
        request = Manage("set", "node", [node_name], [("state", "=", "dead")])
        request_id = b"dead%d" % len(self.world.trace)
        server.engine.take_request(_NO_CLIENT, _CALLER, request_id, request, server.now())

    def _ask_server(self, client):
        server = self.world.server
        request = self._requests[client]
        if not server.engine:
            return
        if isinstance(request, Delete) and request.everything:
            self.truth.deletions_asked.update(self.world.cluster.jobs)
        server.engine.take_request(client, _CALLER, b"%d" % client, request, server.now())

    def _new_submission(self) -> Submit:
        """Returns a job with random options. Its name is unique, and identifies it to checks."""
        random = self.random
        name = f"job{len(self.truth.submissions)}"
        array = random.choice((None, None, None, "1-4", "1-4", "0-10:2%2"))
        dependencies = self.truth.dependencies[name] = self._new_dependencies(array)

        node_count = len(self.world.nodes)
        sizes = ["nodes=1", "nodes=1", "ncpus=2"]
        if node_count > 1:
            sizes += ["nodes=2", "nodes=1:ppn=2+1", "procs=4", f"nodes={node_count}"]
        resource, amount = random.choice(sizes).split("=", 1)
        request = Submit(
            f"true # {name}".encode(),
            name,
            b"/work",
            resources={resource: amount, "walltime": random.choice(("0", "3", "100"))},
            exclusive=random.random() < 0.1,
            held=random.random() < 0.1,
            rerunnable=random.choice((None, True, False)),
            array=array,
            depend=",".join(map(_as_text, dependencies)) or None,
            destination=random.choice(("batch", "batch", "entry")),
            not_before=random.choice((None, None, None, int(EPOCH + self.world.time + 20))),
        )
        if self.world.interrupts_jobs:
            request.checkpoint = random.choice(_CHECKPOINT_OPTIONS)
            request.resources["walltime"] = random.choice(("0", "3", "100", "100"))
            request.destination = random.choice(4 * [request.destination] + ["urgent"])
        if request.rerunnable is not False and random.random() < 0.4:
            request.resources["retries"] = random.choice(("1", "2"))
            if request.resources["walltime"] == "3" and random.random() < 0.5:
                request.resources["retry_time"] = "2"
        if array and random.random() < 0.15:
            request.resources["max_failures"] = "1"
        self.truth.submissions[name] = request
        return request

    def _new_dependencies(self, array):
        """Returns dependencies on recent jobs, in the form that `GroundTruth` keeps them in."""
        random = self.random
        recent = sorted(self.truth.printed_ids.values())[-6:]
        alike = [number for number in recent if self.truth.submission_of(number).array == array]
        if array and alike and random.random() < 0.6:
            parents = random.sample(alike, min(len(alike), random.choice((1, 1, 2))))
            conditions = [Condition.NAMESAKE_SUCCEEDED]
        else:
            parents = random.sample(recent, min(len(recent), random.choice((0, 0, 0, 1, 2))))
            conditions = [each for each in Condition if each is not Condition.NAMESAKE_SUCCEEDED]
        terms = [(random.choice(conditions), parent) for parent in parents]
        if len(terms) > 1 and random.random() < 0.5:
            return [terms]
        return [[term] for term in terms]

    def _recent_job_id(self):
        """Returns the id of a recent job or of one of its elements, or None if there is no job."""
        if not self.truth.printed_ids:
            return None
        number = self.random.choice(sorted(self.truth.printed_ids.values())[-5:])
        return self.random.choice((f"{number}", f"{number}", f"{number}[2]"))


def _as_text(alternatives):
    return "?".join(f"{condition}:{parent}" for condition, parent in alternatives)


def _number_of(job_id):
    return int(job_id.partition("[")[0])
