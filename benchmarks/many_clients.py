"""Measures how thousands of connections from one user affect another user and a node."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.cluster import scratch_directory
from benchmarks.rows import Row
from tests.support.hosts import Network, started_network

CLIENT_COUNTS = (200, 2000)
TIMED_JOBS = 30
_CLIENTS_PROGRAM = Path(__file__).parents[1] / "tests/support/crowd.py"


def crowd() -> Iterator[Row]:
    """Times bob's jobs, first alone and then while alice has many clients connected."""
    if os.geteuid() != 0:
        print("crowd: skipped, because it needs root")
        return
    with scratch_directory() as scratch, started_network(scratch) as network:
        network.add_node("n1")
        network.set("login_shell = never")
        alone_ms = _median_job_ms(network)
        for count in CLIENT_COUNTS:
            clients = network.alice.spawn(
                sys.executable,
                "-c",
                _CLIENTS_PROGRAM.read_text(),
                str(count),
                stdin=subprocess.PIPE,
            )
            if not clients.stdout.readline():
                raise SystemExit(clients.stderr.read())
            crowded_ms = _median_job_ms(network)
            answers, slowest_s = clients.communicate()[0].split()
            details = f"{answers} answers, the slowest in {float(slowest_s):.1f} s"
            yield Row(f"{count} clients: left unanswered", details, clients.returncode, target=0)
            details = f"{crowded_ms:.0f} ms from qsub to its end; alone {alone_ms:.0f}"
            slowdown = crowded_ms / alone_ms
            yield Row(f"{count} clients: another's job, times", details, slowdown, target=3)
        if "is down" in network.head.log("server"):
            raise SystemExit("the server lost its connection to the node")


def _median_job_ms(network: Network) -> float:
    times_s = []
    for _ in range(TIMED_JOBS):
        began = time.perf_counter()
        network.bob.ok("qsub", "-W", "block=true", stdin="true")
        times_s.append(time.perf_counter() - began)
    return median(times_s) * 1000
