"""Past jobs, run again through the server's own scheduler on a clock that skips ahead."""

from collections.abc import Callable
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from torsion.model.job import Job
from torsion.model.resource_request import Chunk, RequestGroup
from torsion.model.scheduler_records import SchedulerConfig
from torsion.model.settings import Node, Server
from torsion.scheduler.config.maui_parser import split_key
from torsion.scheduler.placement.fit import fits_when_idle
from torsion.scheduler.reservations.standing import Zone
from torsion.scheduler.running_job import RunningJob
from torsion.scheduler.scheduler import Scheduler
from torsion.simulator.workload_logs import LoggedJob

# Shorter jobs count as this long, or the mean slowdown would be theirs alone.
_SHORTEST_S = 10
_PROGRESS_EVERY = 256
# With nothing running, how long to wait for reservations and fairshare to let a job start.
_IDLE_STEP_S, _IDLE_PATIENCE_S = 3600, 60 * 24 * 3600
POOL = "pool"


class Replayed(NamedTuple):
    started: list[tuple[LoggedJob, float]]  # Each job, and how long it waited.
    too_large: int
    never_started: int
    slots: int

    def slowdowns(self) -> list[float]:
        return [
            max(1, (wait_s + job.run_s) / max(job.run_s, _SHORTEST_S))
            for job, wait_s in self.started
        ]

    def figures(self) -> dict[str, float]:
        started, count = self.started, max(1, len(self.started))
        work = sum(job.run_s * job.shape.request.slots for job, _ in started)
        first = min((job.submitted_at for job, _ in started), default=0)
        last = max((job.submitted_at + wait_s + job.run_s for job, wait_s in started), default=1)
        return {
            "jobs": len(started),
            "mean_wait_s": sum(wait_s for _, wait_s in started) / count,
            "mean_bounded_slowdown": sum(self.slowdowns()) / count,
            "max_wait_s": max((wait_s for _, wait_s in started), default=0),
            "utilisation": work / self.slots / (last - first),
        }


def needs_nodes(configuration: SchedulerConfig) -> list[str]:
    """The settings that mean nothing on a machine that is one pool of processors."""
    return [
        text
        for text in configuration.settings
        if (key := split_key(text)).name in ("NODEACCESSPOLICY", "NODEMAXLOAD", "NODECFG", "SRCFG")
        or key.attribute == "HOSTLIST"
        or key.attribute.endswith("NODE")
        or "DEDICATED" in configuration.settings[text].value.upper().split(",")
    ]


def replay(
    jobs: list[LoggedJob],
    nodes: dict[str, int],
    configuration: SchedulerConfig,
    zone: Zone,
    progress: Callable[[int], None] = lambda started: None,
) -> Replayed:
    """All that happens in one second is applied, and then there is one pass."""
    pooled = list(nodes) == [POOL]
    if pooled:
        unfit = needs_nodes(configuration)
        settings = {key: it for key, it in configuration.settings.items() if key not in unfit}
        configuration = replace(configuration, settings=settings)
    scheduler = Scheduler(configuration, Server("", ""), {}, zone)
    for name, slots in nodes.items():
        scheduler.capacity.define(Node(name, np=slots))
        scheduler.capacity.set_in_service(name, True)
    began_at = min((job.submitted_at for job in jobs), default=0)
    shapes = {it: _runnable(scheduler, it, pooled, began_at) for it in {job.shape for job in jobs}}
    arrivals = sorted((job for job in jobs if shapes[job.shape]), key=lambda job: job.submitted_at)
    started = _run(scheduler, arrivals, shapes, progress)
    return Replayed(
        started, len(jobs) - len(arrivals), len(arrivals) - len(started), sum(nodes.values())
    )


def _runnable(
    scheduler: Scheduler, shape: RequestGroup, pooled: bool, now: float
) -> RequestGroup | None:
    if pooled:
        request = replace(
            shape.request, chunks=(Chunk(slots=shape.request.slots),), exclusive=False
        )
        return (
            replace(shape, request=request)
            if request.slots <= scheduler.context(now).slots
            else None
        )
    rooms = scheduler.capacity.rooms.values()
    return shape if fits_when_idle(scheduler.effective_policy(shape, now).request, rooms) else None


def _run(
    scheduler: Scheduler,
    arrivals: list[LoggedJob],
    shapes: dict[RequestGroup, RequestGroup | None],
    progress: Callable[[int], None],
) -> list[tuple[LoggedJob, float]]:
    started: list[tuple[LoggedJob, float]] = []
    ends: list[tuple[float, int, RunningJob]] = []
    arrived, now, last_start = 0, 0.0, 0.0
    while len(started) < len(arrivals):
        arrival = arrivals[arrived].submitted_at if arrived < len(arrivals) else inf
        due = (
            min(scheduler.due_at, scheduler.next_reservation_change(now))
            if arrived > len(started)
            else inf
        )
        if arrival == inf and not ends:
            if now - max(last_start, arrivals[-1].submitted_at) > _IDLE_PATIENCE_S:
                break
            due = min(due, now + _IDLE_STEP_S)
        now = min(arrival, ends[0][0] if ends else inf, due)
        while ends and ends[0][0] <= now:
            _, number, claim = heappop(ends)
            for rank in range(len(claim.allotments)):
                scheduler.release(claim, rank)
            cpu_s = arrivals[number].run_s * arrivals[number].shape.request.slots
            scheduler.finish(claim, now, now, cpu_s, typical=True)
        while arrived < len(arrivals) and arrivals[arrived].submitted_at <= now:
            shape = shapes[arrivals[arrived].shape]
            assert shape is not None
            scheduler.enqueue(Job(arrived, shape, now, now, eligible_at=now))
            arrived += 1
        for job, allotments in scheduler.starts(now):
            logged, last_start = arrivals[job.number], now
            claim = RunningJob(job.number, None, allotments, now, job.shape.request.walltime_s)
            scheduler.begin(claim, job.shape, now)
            scheduler.withdraw(job)
            heappush(ends, (now + logged.run_s, job.number, claim))
            started.append((logged, now - logged.submitted_at))
            if len(started) % _PROGRESS_EVERY == 0:
                progress(len(started))
    return started
