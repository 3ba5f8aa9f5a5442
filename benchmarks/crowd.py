"""One user's thousands of connections at once, beside another user and a node."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.rows import Row
from tests.support.hosts import started_network

SIZES = (200, 2000)
CROWD = Path(__file__).parents[1] / "tests/support/crowd.py"


def crowd() -> Iterator[Row]:
    if os.geteuid() != 0:
        print("crowd: skipped, because it needs root")
        return
    with (
        tempfile.TemporaryDirectory(prefix="torsion-bench-") as scratch,
        started_network(Path(scratch)) as network,
    ):
        network.add_node("n1")
        network.set("login_shell = never")

        def job_ms() -> float:
            times = []
            for _ in range(30):
                began = time.perf_counter()
                network.bob.ok("qsub", "-W", "block=true", stdin="true")
                times.append(time.perf_counter() - began)
            return median(times) * 1000

        alone = job_ms()
        for size in SIZES:
            flood = network.alice.spawn(
                sys.executable, "-c", CROWD.read_text(), str(size), stdin=subprocess.PIPE
            )
            if not flood.stdout.readline():
                raise SystemExit(flood.stderr.read())
            beside = job_ms()
            answered, slowest_s = flood.communicate()[0].split()
            figures = f"{answered} answers, the slowest in {float(slowest_s):.1f} s"
            yield Row(f"{size} clients: left unanswered", figures, flood.returncode, 0, False)
            figures = f"{beside:.0f} ms from qsub to its end; alone {alone:.0f}"
            yield Row(f"{size} clients: another's job, times", figures, beside / alone, 3, False)
        if "is down" in network.head.log("server"):
            raise SystemExit("the node dropped out")
