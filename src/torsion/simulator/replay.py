"""Runs past jobs again through the server's own scheduler, on a clock that skips ahead."""

from collections.abc import Callable
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from torsion.model.job import Job
from torsion.model.resource_request import Chunk, RequestGroup
from torsion.model.scheduler_records import SchedulerConfig
from torsion.model.settings import Node, Server
from torsion.scheduler.config.keys import split_key
from torsion.scheduler.placement.fit import fits_when_idle
from torsion.scheduler.reservations.standing import Zone
from torsion.scheduler.running_job import RunningJob
from torsion.scheduler.scheduler import Scheduler
from torsion.simulator.workload_logs import LoggedJob

# The name of the only node of a machine that is one pool of processors.
POOL = "pool"
# Shorter jobs count as this long, or they alone would decide the mean slowdown.
_MIN_RUNTIME_S = 10
_STARTS_PER_PROGRESS_REPORT = 256
# When nothing runs and nothing is left to arrive, reservations and fairshare may still let a job
# start later. The clock then moves in these steps, for at most this long.
_IDLE_STEP_S = 3600
_MAX_IDLE_S = 60 * 24 * 3600


class Replayed(NamedTuple):
    """What became of the jobs of a log."""

    started: list[tuple[LoggedJob, float]]  # Each job, with the seconds that it waited.
    too_large: int
    never_started: int
    slots: int

    def slowdowns(self) -> list[float]:
        """Returns each job's bounded slowdown."""
        return [
            max(1, (wait_s + job.run_s) / max(job.run_s, _MIN_RUNTIME_S))
            for job, wait_s in self.started
        ]

    def figures(self) -> dict[str, float]:
        started = self.started
        count = max(1, len(started))
        slot_seconds = sum(job.run_s * job.request_group.request.slots for job, _ in started)
        first = min((job.submitted_at for job, _ in started), default=0)
        last = max((job.submitted_at + wait_s + job.run_s for job, wait_s in started), default=1)
        return {
            "jobs": len(started),
            "mean_wait_s": sum(wait_s for _, wait_s in started) / count,
            "mean_bounded_slowdown": sum(self.slowdowns()) / count,
            "max_wait_s": max((wait_s for _, wait_s in started), default=0),
            "utilisation": slot_seconds / self.slots / (last - first),
        }


def needs_nodes(configuration: SchedulerConfig) -> list[str]:
    """Returns the settings that mean nothing on a machine that is one pool of processors."""
    found = []
    for text, setting in configuration.settings.items():
        key = split_key(text)
        if (
            key.name in ("NODEACCESSPOLICY", "NODEMAXLOAD", "NODECFG", "SRCFG")
            or key.attribute == "HOSTLIST"
            or key.attribute.endswith("NODE")
            or "DEDICATED" in setting.value.upper().split(",")
        ):
            found.append(text)
    return found


def replay(
    jobs: list[LoggedJob],
    nodes: dict[str, int],
    configuration: SchedulerConfig,
    zone: Zone,
    progress: Callable[[int], None] = lambda started: None,
) -> Replayed:
    """Replays the jobs on nodes that have these slots. `progress` is told how many have started."""
    is_pool = list(nodes) == [POOL]
    if is_pool:
        dropped = needs_nodes(configuration)
        kept = {key: value for key, value in configuration.settings.items() if key not in dropped}
        configuration = replace(configuration, settings=kept)
    scheduler = Scheduler(configuration, Server("", ""), {}, zone)
    for name, slots in nodes.items():
        scheduler.resources.define(Node(name, np=slots))
        scheduler.resources.set_in_service(name, True)

    began_at = min((job.submitted_at for job in jobs), default=0)
    runnable: dict[RequestGroup, RequestGroup] = {}
    for logged in {job.request_group for job in jobs}:
        if replayed := _as_replayed(scheduler, logged, is_pool, began_at):
            runnable[logged] = replayed
    arrivals = [job for job in jobs if job.request_group in runnable]
    arrivals.sort(key=lambda job: job.submitted_at)
    started = _run_jobs(scheduler, arrivals, runnable, progress)
    return Replayed(
        started,
        too_large=len(jobs) - len(arrivals),
        never_started=len(arrivals) - len(started),
        slots=sum(nodes.values()),
    )


def _as_replayed(
    scheduler: Scheduler, logged: RequestGroup, is_pool: bool, now: float
) -> RequestGroup | None:
    """Returns what the job asks of the simulated machine, or None if it is too large for it."""
    if is_pool:
        slots = logged.request.slots
        if slots > scheduler.context(now).slots:
            return None
        request = replace(logged.request, chunks=(Chunk(slots=slots),), exclusive=False)
        return replace(logged, request=request)
    request = scheduler.effective_policy(logged, now).request
    return logged if fits_when_idle(request, scheduler.resources.nodes.values()) else None


def _run_jobs(
    scheduler: Scheduler,
    arrivals: list[LoggedJob],
    runnable: dict[RequestGroup, RequestGroup],
    progress: Callable[[int], None],
) -> list[tuple[LoggedJob, float]]:
    """Moves the clock from event to event. All ends and arrivals of one moment share one pass."""
    started: list[tuple[LoggedJob, float]] = []
    ends: list[tuple[float, int, RunningJob]] = []  # A heap. A job's number is its index.
    arrived = 0
    now = last_start = 0.0
    while len(started) < len(arrivals):
        next_arrival = arrivals[arrived].submitted_at if arrived < len(arrivals) else inf
        next_pass = inf
        if arrived > len(started):
            next_pass = min(scheduler.due_at, scheduler.next_reservation_change(now))
        if next_arrival == inf and not ends:
            if now - max(last_start, arrivals[-1].submitted_at) > _MAX_IDLE_S:
                break
            next_pass = min(next_pass, now + _IDLE_STEP_S)
        now = min(next_arrival, ends[0][0] if ends else inf, next_pass)

        while ends and ends[0][0] <= now:
            _, number, run = heappop(ends)
            for part in range(len(run.allocations)):
                scheduler.release(run, part)
            logged = arrivals[number]
            cpu_s = logged.run_s * logged.request_group.request.slots
            scheduler.finish(run, now, now, cpu_s, typical=True)
        while arrived < len(arrivals) and arrivals[arrived].submitted_at <= now:
            request_group = runnable[arrivals[arrived].request_group]
            scheduler.enqueue(Job(arrived, request_group, now, now, eligible_at=now))
            arrived += 1
        for job, allocations in scheduler.starts(now):
            run = RunningJob(
                job.number, None, allocations, now, job.request_group.request.walltime_s
            )
            scheduler.begin(run, job.request_group, now)
            scheduler.withdraw(job)
            logged = arrivals[job.number]
            heappush(ends, (now + logged.run_s, job.number, run))
            started.append((logged, now - logged.submitted_at))
            last_start = now
            if len(started) % _STARTS_PER_PROGRESS_REPORT == 0:
                progress(len(started))
    return started
