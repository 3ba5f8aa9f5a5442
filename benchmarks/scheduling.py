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

NODES = 1000
REQUEST_GROUPS = 200
JOBS = 100_000
USERS = 50
_WARM_UP_ENDS = 3000
_TIMED_ENDS = 3000
_GB = 2**30
_SITE_POLICY = """
FSPOLICY DEDICATEDPS
FSUSERWEIGHT 100
XFACTORWEIGHT 10
USERCFG[DEFAULT] FSTARGET=2 MAXPROC=2000,4000
"""


def job_end() -> Iterator[Row]:
    """Times the scheduler from a job's end until the next pass has started all that it can."""
    site = validate.load(_SITE_POLICY, "a site's policy", validate.Inventory())[0]
    for name, configuration in (("default", PRESETS["default"]), ("fairshare", site)):
        delays, busy = _time_ends(configuration)
        figures = f"95% within {quantiles(delays, n=20)[-1]:.1f} ms; {busy:.0%} of slots busy"
        yield Row(f"job's end, {name}: median ms", figures, median(delays), 5, False)


def trace() -> Iterator[Row]:
    """Replays the log that TORSION_TRACE names. Logs are public data, and not in the project."""
    if not (path := os.environ.get("TORSION_TRACE")):
        print("trace: skipped, because TORSION_TRACE names no log")
        return
    log = read_trace(path)
    figures = {}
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


def _request_group(random: Random, number: int) -> RequestGroup:
    sizes = ((1, 1), (1, 1), (1, 2), (1, 4), (1, 8), (1, 16), (1, 32), (4, 32), (32, 32))
    count, slots = random.choice(sizes)
    properties = ("fast",) if random.random() < 0.1 else ()
    gpus = 1 if random.random() < 0.05 else 0
    chunk = Chunk(count, slots, properties, gpus)
    if random.random() < 0.1:
        chunk = Chunk(slots * count, scattered=False)
    memory_bytes = count * slots * random.choice((0, 1, 2, 4, 8 if slots < 16 else 4)) * _GB
    walltime_s = random.choice((1, 2, 4, 12, 24, 48)) * 3600 + number
    request = ResourceRequest((chunk,), memory_bytes, walltime_s)
    return RequestGroup(f"user{number % USERS}", "lab", "", "batch", request)


def _node(number: int) -> Node:
    hardware = Hardware(32, 128 * _GB, 32, gpus=4 if number % 10 == 0 else 0)
    properties = ("fast",) if number % 4 == 0 else ()
    return Node(f"node{number:04}", properties=properties, hardware=hardware)


def _time_ends(configuration: SchedulerConfig) -> tuple[list[float], float]:
    """Returns the milliseconds that each end took, and the median share of busy slots."""
    random = Random(1)
    now = 1.8e9
    scheduler = Scheduler(configuration, Server("", ""), {}, lambda at: 0)
    for node in map(_node, range(NODES)):
        scheduler.resources.define(node)
        scheduler.resources.set_in_service(node.name, True)
    request_groups = [_request_group(random, number) for number in range(REQUEST_GROUPS)]
    ends: list[tuple[float, int, RunningJob]] = []
    numbers = iter(range(10 * JOBS))

    def submit() -> None:
        request_group = random.choice(request_groups)
        scheduler.enqueue(Job(next(numbers), request_group, now, now, eligible_at=now))

    def schedule() -> int:
        """Returns how many jobs start."""
        before = len(ends)
        for job, allocations in scheduler.starts(now):
            walltime_s = job.request_group.request.walltime_s
            run = RunningJob(job.number, None, allocations, now, walltime_s)
            scheduler.begin(run, job.request_group, now)
            scheduler.withdraw(job)
            heappush(ends, (now + walltime_s * random.random(), job.number, run))
        return len(ends) - before

    for _ in range(JOBS):
        submit()
    delays_ms = []
    busy_shares = []
    started = schedule()
    for _ in range(_WARM_UP_ENDS + _TIMED_ENDS):
        for _ in range(started):
            submit()
        now, _, run = heappop(ends)
        began = time.perf_counter()
        for part in range(len(run.allocations)):
            scheduler.release(run, part)
        scheduler.finish(run, now, now, 0, typical=True)
        started = schedule()
        delays_ms.append((time.perf_counter() - began) * 1000)
        free_slots = sum(len(node.free_slots) for node in scheduler.resources.open)
        busy_shares.append(1 - free_slots / scheduler.context(now).slots)
    return delays_ms[_WARM_UP_ENDS:], median(busy_shares[_WARM_UP_ENDS:])
