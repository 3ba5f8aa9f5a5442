"""Watches the server's events and the jobs' own ledgers, and checks what holds only at a moment."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from tests.chaos.site import OWNERS, now
from torsion import Client

_COUNT_EVERY_S, _LOOK_EVERY_S = 0.25, 2
_LONGEST_PASSING_S = 120


@dataclass
class Run:
    """A run, as its script reported it in the ledger."""

    began_at: float
    pid: int
    host: str
    is_owner: bool
    nodes: set[str]
    is_restart: bool
    found_it_alive: bool  # The job's run before it, which had not ended.
    ended_at: float | None = None
    notes: dict[str, str] = field(default_factory=dict)


class Witness:
    def __init__(self, network):
        self._network = network
        self.client = Client(network.head.home, patience_s=600)
        self.runs = defaultdict(list)  # By job, as are these:
        self.starts = defaultdict(list)  # When each was seen, which is never before it happened.
        self.ends = defaultdict(list)  # The same, with the exit status.
        self.restarts = Counter()
        self.output_at_end = {}
        self.comment_at_end = {}
        self.violations = []
        self.unfinished = 0
        self.progressed_at = now()
        self._offsets, self._cursor, self._looked_at = defaultdict(int), 0, 0.0

    def watch(self, stop):
        counted_at = 0.0
        while not stop.is_set():
            self.follow()
            if now() - counted_at > _COUNT_EVERY_S:
                counted_at, queues = now(), self.client.summary().queues
                self.unfinished = sum(queue.running + queue.queued for queue in queues)
            if now() - self._looked_at > _LOOK_EVERY_S:
                self._look_at_those_waiting()

    def follow(self):
        """Returns whether there was any news."""
        before = self._cursor
        events, self._cursor = self.client.next_events(before)
        seen_at = now()
        self.read_ledgers()
        for event in events:
            if event.kind == "started":
                self.starts[event.job_id].append(seen_at)
            elif event.kind == "restarted":
                self.restarts[event.job_id] += 1
            elif event.kind == "ended":
                self.ends[event.job_id].append((seen_at, event.exit_status))
                self.progressed_at = seen_at
                self._check_gone(event.job_id)
                self.look_at_output(event.job_id)
                self.comment_at_end[event.job_id] = event.detail
        return self._cursor != before

    def read_ledgers(self):
        for path in (self._network.directory / "mnt" / user for user in OWNERS):
            with open(path) as file:
                file.seek(self._offsets[path])
                text = file.read()
            self._offsets[path] += text.rfind("\n") + 1
            for line in text.split("\n")[:-1]:
                self._take(*line.split())

    def _take(self, what, job_id, at, pid, host, is_owner, more=""):
        runs, pid = self.runs[job_id], int(pid)
        if what.endswith("began"):
            nodes = set(more.split(",")[1:])
            beside = any(not run.ended_at and _works_for(run.pid, job_id) for run in runs)
            runs.append(
                Run(float(at), pid, host, is_owner == "yes", nodes, what == "rebegan", beside)
            )
            return
        run = next(run for run in reversed(runs) if run.pid == pid)
        if what == "step":
            run = _run_that_took(int(more), runs, run, float(at))
        run.notes[what] = more
        if what in ("ended", "saved"):
            run.ended_at = float(at)

    def _check_gone(self, job_id):
        pids = [pid for run in self.runs[job_id][-1:] for pid in (run.pid, run.notes.get("left"))]
        if any("step" in run.notes for run in self.runs[job_id]):
            # Under CRIU, a job does not know its own.
            node = self.runs[job_id][-1].host
            (host,) = (host for host in self._network.hosts if host.name == node)
            pids = [process.pid for process in host.processes()]
        # The order matters: it may be confirmed, and gone, between two looks.
        if any(_works_for(pid, job_id) for pid in pids):
            job = self.client.job(job_id)
            admitted = "unconfirmed" in job.reason or "silent" in job.reason
            if not admitted and any(_works_for(pid, job_id) for pid in pids):
                self.violations.append(f"6: {job_id} is complete, and its processes live: {job}")

    def look_at_output(self, job_id):
        index = job_id.partition("[")[2].partition("]")[0]
        for user in OWNERS:
            suffix = f"-{index}" if index else ""
            path = self._network.head.path(f"/home/{user}/{job_id}{suffix}")
            with suppress(FileNotFoundError):
                self.output_at_end[job_id] = (path.stat().st_uid, path.read_text())

    def _look_at_those_waiting(self):
        self._looked_at = now()
        for job in islice(self.client.jobs(states=("queued", "held", "waiting")), 200):
            if not job.reason.removeprefix("Not Running:").strip():
                self.violations.append(f"5: {job.id} waits with no reason")
        summary = self.client.summary()
        if max(summary.longest_start_s, summary.longest_stop_s) > _LONGEST_PASSING_S:
            self.violations.append(f"5: a job is stuck in starting or stopping: {summary}")


def _run_that_took(step, runs, latest, at):
    """A job cannot tell that CRIU has restored it, so it counts as one run while it counts on.

    A step that is out of turn shows another run: a restart from an older image, or a second copy.
    """
    for run in reversed(runs):
        if run.pid == latest.pid and int(run.notes.get("step", 0)) == step - 1:
            if run is not runs[-1]:
                runs[-1].found_it_alive = True
            return run
    runs.append(replace(latest, began_at=at, ended_at=None, found_it_alive=False, notes={}))
    return runs[-1]


def _works_for(pid, job_id):
    with suppress(OSError):
        return f"PBS_JOBID={job_id}\0".encode() in Path(f"/proc/{pid}/environ").read_bytes()
    return False
