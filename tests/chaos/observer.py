"""Follows the server's events and the jobs' ledgers during a chaos run.

A ledger is a file in which one user's job scripts note what they do. The observer records both for
the checker, and itself checks what can be seen only at the moment when it happens.
"""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tests.chaos.site import OWNERS, now
from tests.support.shell import wait_until
from torsion import Client

_COUNT_EVERY_S = 0.25
_CHECK_WAITING_EVERY_S = 2
_MAX_START_OR_STOP_S = 120


class End(NamedTuple):
    """The server's event for the end of a job."""

    seen_at: float
    exit_status: int | None


@dataclass
class Run:
    """A run, as its script reported it in the ledger."""

    began_at: float
    pid: int
    host: str
    is_owner: bool
    nodes: set[str]
    is_restart: bool
    overlaps_earlier: bool  # Whether an earlier run of the job was still alive.
    ended_at: float | None = None
    notes: dict[str, str] = field(default_factory=dict)


class Observer:
    def __init__(self, site):
        self._site = site
        self.client = Client(site.head.home, patience_s=600)
        # These six are by job id. An event's time is when it was seen, so it is never too early.
        self.runs = defaultdict(list)
        self.starts = defaultdict(list)
        self.ends = defaultdict(list)
        self.restarts = Counter()
        self.output_at_end = {}
        self.comment_at_end = {}
        self.violations = []
        self.unfinished_count = 0
        self.progressed_at = now()
        self._ledger_offsets = defaultdict(int)
        self._cursor = 0
        self._waiting_checked_at = 0.0

    def watch(self, stop):
        counted_at = 0.0
        while not stop.is_set():
            self.read_events()
            if now() - counted_at > _COUNT_EVERY_S:
                counted_at = now()
                queues = self.client.summary().queues
                self.unfinished_count = sum(
                    queue.running + queue.suspended + queue.queued for queue in queues
                )
            if now() - self._waiting_checked_at > _CHECK_WAITING_EVERY_S:
                self._check_waiting_jobs()

    def await_start_if_ordered(self, job_id):
        """Waits until `watch` has seen the job's start, if the server has ordered one."""
        if self.client.job(job_id).starts:
            wait_until(lambda: self.starts.get(job_id), f"the start of {job_id} to be seen")

    def read_events(self):
        """Reads the new events and ledger lines, and returns whether the cursor has moved."""
        old_cursor = self._cursor
        events, self._cursor = self.client.next_events(old_cursor)
        seen_at = now()
        self.read_ledgers()
        for event in events:
            if event.kind == "started":
                self.starts[event.job_id].append(seen_at)
            elif event.kind == "restarted":
                self.restarts[event.job_id] += 1
            elif event.kind == "ended":
                self.ends[event.job_id].append(End(seen_at, event.exit_status))
                self.progressed_at = seen_at
                self._check_processes_gone(event.job_id)
                self.read_output(event.job_id)
                self.comment_at_end[event.job_id] = event.detail
        return self._cursor != old_cursor

    def read_ledgers(self):
        for user in OWNERS:
            path = self._site.directory / "mnt" / user
            with open(path) as file:
                file.seek(self._ledger_offsets[path])
                text = file.read()
            # The last line may be half written, and is then read again next time.
            self._ledger_offsets[path] += text.rfind("\n") + 1
            for line in text.split("\n")[:-1]:
                self._record_ledger_line(*line.split())

    def _record_ledger_line(self, event, job_id, at, pid, host, is_owner, detail=""):
        runs, at, pid = self.runs[job_id], float(at), int(pid)
        if event in ("began", "rebegan"):
            overlaps = any(not run.ended_at and _belongs_to_job(run.pid, job_id) for run in runs)
            new_run = Run(
                began_at=at,
                pid=pid,
                host=host,
                is_owner=is_owner == "yes",
                nodes=set(detail.split(",")[1:]),
                is_restart=event == "rebegan",
                overlaps_earlier=overlaps,
            )
            runs.append(new_run)
            return
        run = next(run for run in reversed(runs) if run.pid == pid)
        if event == "step":
            run = _run_for_step(int(detail), runs, run, at)
        run.notes[event] = detail
        if event in ("ended", "saved"):
            run.ended_at = at

    def _check_processes_gone(self, job_id):
        runs = self.runs[job_id]
        if not runs:
            return
        last_run = runs[-1]
        pids = [last_run.pid, last_run.notes.get("left")]
        if any("step" in run.notes for run in runs):
            # Under CRIU a job does not know its real pids, so all of the node's are checked.
            (host,) = (host for host in self._site.hosts if host.name == last_run.host)
            pids = [process.pid for process in host.processes()]
        # The processes are checked again, because they may end and be confirmed in between.
        if any(_belongs_to_job(pid, job_id) for pid in pids):
            job = self.client.job(job_id)
            admitted = "unconfirmed" in job.reason or "silent" in job.reason
            if not admitted and any(_belongs_to_job(pid, job_id) for pid in pids):
                self.violations.append(f"6: {job_id} is complete, and its processes live: {job}")

    def read_output(self, job_id):
        """Records the owner and the text of the job's output file, if the file exists."""
        index = job_id.partition("[")[2].partition("]")[0]
        for user in OWNERS:
            suffix = f"-{index}" if index else ""
            path = self._site.head.path(f"/home/{user}/{job_id}{suffix}")
            with suppress(FileNotFoundError):
                self.output_at_end[job_id] = (path.stat().st_uid, path.read_text())

    def _check_waiting_jobs(self):
        self._waiting_checked_at = now()
        for job in islice(self.client.jobs(states=("queued", "held", "waiting")), 200):
            if not job.reason.removeprefix("Not Running:").strip():
                self.violations.append(f"5: {job.id} waits with no reason")
        summary = self.client.summary()
        if max(summary.longest_start_s, summary.longest_stop_s) > _MAX_START_OR_STOP_S:
            self.violations.append(f"5: a job is stuck in starting or stopping: {summary}")


def _run_for_step(step, runs, latest, at):
    """Returns the run that took this step, and adds that run to `runs` if it is new.

    A job cannot tell that CRIU has restored it, so steps in sequence count as one run. A step that
    is out of sequence shows another run: a restart from an older image, or a second copy.
    """
    for run in reversed(runs):
        if run.pid == latest.pid and int(run.notes.get("step", 0)) == step - 1:
            if run is not runs[-1]:
                runs[-1].overlaps_earlier = True
            return run
    runs.append(replace(latest, began_at=at, ended_at=None, overlaps_earlier=False, notes={}))
    return runs[-1]


def _belongs_to_job(pid, job_id):
    with suppress(OSError):
        return f"PBS_JOBID={job_id}\0".encode() in Path(f"/proc/{pid}/environ").read_bytes()
    return False
