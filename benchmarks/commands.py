"""Measures the speed of the commands, and the daemons' memory after bursts of jobs."""

import os
import resource
import select
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from statistics import median

from benchmarks.cluster import LONG_JOB, ONE_SECOND_JOB, TRUE_JOB, BenchCluster, personal_cluster
from benchmarks.measures import median_seconds, memory_mb, percentile_95
from benchmarks.rows import Row
from benchmarks.throughput import time_array

QSUB_ROUNDS = 200
STARTED_JOBS = 100
BURST_JOBS = 5000
BURST_SLOTS = 1000
LISTED_JOBS = 10_000
LISTING_ROUNDS = 15
POLLERS = 3
QSUBS_BESIDE_POLLERS = 100
# In this time, idle shepherds exit and the daemons give their free memory back.
_IDLE_S = 8
# What TORQUE's commands took to list the jobs, and what `python -c pass` took on that machine.
_TORQUE_MS = {"qstat": 108, "qstat -f": 706}
_PYTHON_BESIDE_TORQUE_MS = 14
# qsub passes these variables to the job, with the prefix PBS_O_.
_ORIGIN_VARIABLES = (b"HOME", b"LOGNAME", b"PATH", b"SHELL", b"LANG")


def qsub() -> Iterator[Row]:
    """Times qsub. The jobs are held, so that running them does not compete with the command."""
    with personal_cluster(2) as cluster:
        cluster.write("job.sh", TRUE_JOB)
        python_ms, qsub_ms = _time_beside_python(cluster, "qsub -h job.sh", QSUB_ROUNDS)
    details = f"{qsub_ms:.1f} ms; python {python_ms:.1f}"
    yield Row("qsub: times python -c pass", details, qsub_ms / python_ms, target=2)


def start() -> Iterator[Row]:
    """Times a job from just before its submission until its first line has written to a pipe."""
    delays_ms = []
    with personal_cluster(2) as cluster, closing(cluster.session()) as session:
        fifo = cluster.scratch / "started"
        os.mkfifo(fifo)
        request = {
            "type": "submit",
            "script": f"#!/bin/sh\necho > '{fifo}'\n".encode(),
            "name": "s",
            "work_dir": bytes(cluster.scratch),
        }
        with open(fifo, "r+b", buffering=0) as pipe:
            for _ in range(STARTED_JOBS):
                time.sleep(0.05)  # This lets the node become idle.
                began = time.perf_counter()
                session.ask(request)
                readable, _, _ = select.select([pipe], [], [], 30)
                if not readable:
                    raise SystemExit("a job did not start")
                delays_ms.append((time.perf_counter() - began) * 1000)
                pipe.read(1)
    details = f"95% within {percentile_95(delays_ms):.1f} ms"
    yield Row("submit to start: median ms", details, median(delays_ms), target=10)


def burst() -> Iterator[Row]:
    """Measures the daemons' memory before and after two bursts of one-second jobs."""
    # The daemons start with the usual limit on open files, whatever this process has.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    with personal_cluster(BURST_SLOTS) as cluster:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        daemons = {"pbs_server": cluster.server_process(), "pbs_mom": cluster.mom_process()}
        sizes_mb: dict[str, list[float]] = {name: [] for name in daemons}
        for burst_count in range(3):
            if burst_count:
                time_array(cluster, BURST_JOBS, ONE_SECOND_JOB)
            time.sleep(_IDLE_S)
            for name, daemon in daemons.items():
                sizes_mb[name].append(memory_mb(daemon))
    for name, (before, after_one, after_two) in sizes_mb.items():
        details = f"{before:.1f} MB; {after_one:.1f} after one burst, {after_two:.1f} after two"
        yield Row(f"{name} memory: after / before", details, after_two / before, target=1.25)


def listing() -> Iterator[Row]:
    """Times qstat with many jobs waiting, and then qsub while other clients run qstat.

    The targets for qstat are TORQUE's times, as multiples of Python's start-up time.
    """
    with personal_cluster(2) as cluster:
        _fill_queue(cluster)
        for command, torque_ms in _TORQUE_MS.items():
            python_ms, qstat_ms = _time_beside_python(cluster, command, LISTING_ROUNDS)
            yield Row(
                f"{command}: times python -c pass",
                f"{qstat_ms:.0f} ms; python {python_ms:.1f}",
                qstat_ms / python_ms,
                target=round(torque_ms / _PYTHON_BESIDE_TORQUE_MS, 1),
            )
        with _polling_with_qstat(cluster):
            delays_ms = [cluster.run("qsub", "job.sh") * 1000 for _ in range(QSUBS_BESIDE_POLLERS)]
    details = f"median {median(delays_ms):.0f} ms; slowest {max(delays_ms):.0f}"
    yield Row("qsub beside qstat -f: 95% in ms", details, percentile_95(delays_ms), target=100)


def _time_beside_python(cluster: BenchCluster, command: str, rounds: int) -> tuple[float, float]:
    """Returns the median milliseconds of `python -c pass`, and those of the command."""
    python_s, command_s = median_seconds(
        rounds, lambda: cluster.run("python", "-c", "pass"), lambda: cluster.run(*command.split())
    )
    return python_s * 1000, command_s * 1000


def _fill_queue(cluster: BenchCluster) -> None:
    """Starts a job that takes all the slots, and submits many more behind it."""
    cluster.run("qmgr", "-c", "set server resources_default.walltime = 1:00:00")
    cluster.write("long.sh", LONG_JOB)
    cluster.run("qsub", "-l", "ncpus=2", "long.sh")
    cluster.write("job.sh", TRUE_JOB)
    request = {
        "type": "submit",
        "script": TRUE_JOB.encode(),
        "variables": {b"PBS_O_" + name: os.environb.get(name, b"") for name in _ORIGIN_VARIABLES},
        "work_dir": bytes(cluster.scratch),
    }
    with closing(cluster.session()) as session:
        for number in range(LISTED_JOBS):
            session.ask(request | {"name": f"job{number}"})
    time.sleep(2)  # This lets the accounting log catch up.


@contextmanager
def _polling_with_qstat(cluster: BenchCluster) -> Iterator[None]:
    done = threading.Event()

    def poll() -> None:
        while not done.is_set():
            cluster.run("qstat", "-f", "-1")

    with ThreadPoolExecutor(POLLERS) as pool:
        pollers = [pool.submit(poll) for _ in range(POLLERS)]
        try:
            yield
        finally:
            done.set()
    for poller in pollers:
        poller.result()
