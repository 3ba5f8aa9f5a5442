"""The scheduler alone, in this process: one job's end on a large cluster, and a replayed log."""

import os
import time
from collections.abc import Iterator
from heapq import heappop, heappush
from random import Random
from statistics import median, quantiles

from benchmarks.rows import Row
from torsion.commands.torsion.simulate import read_trace
from torsion.model.job import Job
from torsion.model.resource_request import Chunk, RequestGroup, ResourceRequest
from torsion.model.scheduler_records import SchedulerConfig
from torsion.model.settings import Hardware, Node, Server
from torsion.scheduler.config import validate
from torsion.scheduler.config.policy import PRESETS
from torsion.scheduler.running_job import RunningJob
from torsion.scheduler.scheduler import Scheduler
from torsion.simulator import replay

NODES, SHAPES, JOBS, USERS = 1000, 200, 100_000, 50
_WARM_UP_ENDS, _TIMED_ENDS = 3000, 3000
_GB = 2**30
_SITE_POLICY = """
FSPOLICY DEDICATEDPS
FSUSERWEIGHT 100
XFACTORWEIGHT 10
USERCFG[DEFAULT] FSTARGET=2 MAXPROC=2000,4000
"""


def job_end() -> Iterator[Row]:
    """From a job's end until the pass that follows has started all that it can."""
    site = validate.load(_SITE_POLICY, "a site's policy", validate.Inventory())[0]
    for name, configuration in (("default", PRESETS["default"]), ("fairshare", site)):
        delays, busy = _ends(configuration)
        figures = f"95% within {quantiles(delays, n=20)[-1]:.1f} ms; {busy:.0%} of slots busy"
        yield Row(f"job's end, {name}: median ms", figures, median(delays), 5, False)


def trace() -> Iterator[Row]:
    """Of the log that TORSION_TRACE names. Logs are public data, and not part of the project."""
    if not (path := os.environ.get("TORSION_TRACE")):
        print("trace: skipped, because TORSION_TRACE names no log")
        return
    log, figures = read_trace(path), {}
    for name in ("easy", "default"):
        began = time.perf_counter()
        result = replay.replay(
            log.jobs, log.nodes or {replay.POOL: log.slots}, PRESETS[name], lambda at: 0
        )
        figures[name] = result.figures() | {"seconds": time.perf_counter() - began}
    easy, ours = figures.values()
    for key, target in (("mean_bounded_slowdown", 0.55), ("mean_wait_s", 1), ("max_wait_s", 1.25)):
        both = f"{ours[key]:.1f}; EASY {easy[key]:.1f}"
        yield Row(f"{key}: of EASY's", both, ours[key] / easy[key], target, False)
    print(f"{len(log.jobs)} jobs replay in {ours['seconds']:.1f} s; EASY {easy['seconds']:.1f}")


def _shape(random: Random, number: int) -> RequestGroup:
    count, slots = random.choice(
        ((1, 1), (1, 1), (1, 2), (1, 4), (1, 8), (1, 16), (1, 32), (4, 32), (32, 32))
    )
    chunk = Chunk(count, slots, ("fast",) * (random.random() < 0.1), int(random.random() < 0.05))
    chunks = (Chunk(slots * count, scattered=False),) if random.random() < 0.1 else (chunk,)
    memory_bytes = count * slots * random.choice((0, 1, 2, 4, 8 if slots < 16 else 4)) * _GB
    walltime_s = random.choice((1, 2, 4, 12, 24, 48)) * 3600 + number
    return RequestGroup(
        f"user{number % USERS}",
        "lab",
        "",
        "batch",
        ResourceRequest(chunks, memory_bytes, walltime_s),
    )


def _ends(configuration: SchedulerConfig) -> tuple[list[float], float]:
    random, now = Random(1), 1.8e9
    scheduler = Scheduler(configuration, Server("", ""), {}, lambda at: 0)
    for number in range(NODES):
        hardware = Hardware(32, 128 * _GB, 32, gpus=4 * (number % 10 == 0))
        node = Node(f"node{number:04}", properties=("fast",) * (number % 4 == 0), hardware=hardware)
        scheduler.capacity.define(node)
        scheduler.capacity.set_in_service(node.name, True)
    shapes = [_shape(random, number) for number in range(SHAPES)]
    ends: list[tuple[float, int, RunningJob]] = []
    numbers = iter(range(10 * JOBS))

    def submit() -> None:
        scheduler.enqueue(Job(next(numbers), random.choice(shapes), now, now, eligible_at=now))

    def schedule() -> int:
        before = len(ends)
        for job, allotments in scheduler.starts(now):
            walltime_s = job.shape.request.walltime_s
            scheduler.begin(
                claim := RunningJob(job.number, None, allotments, now, walltime_s), job.shape, now
            )
            scheduler.withdraw(job)
            heappush(ends, (now + walltime_s * random.random(), job.number, claim))
        return len(ends) - before

    for _ in range(JOBS):
        submit()
    delays, busy, started = [], [], schedule()
    for _ in range(_WARM_UP_ENDS + _TIMED_ENDS):
        for _ in range(started):
            submit()
        now, _, claim = heappop(ends)
        began = time.perf_counter()
        for rank in range(len(claim.allotments)):
            scheduler.release(claim, rank)
        scheduler.finish(claim, now, now, 0, typical=True)
        started = schedule()
        delays.append((time.perf_counter() - began) * 1000)
        busy.append(
            1
            - sum(len(it.free_slots) for it in scheduler.capacity.open)
            / scheduler.context(now).slots
        )
    return delays[_WARM_UP_ENDS:], median(busy[_WARM_UP_ENDS:])
