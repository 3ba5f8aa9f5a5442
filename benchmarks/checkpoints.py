"""Measures how long it takes to checkpoint and restore a small job with CRIU."""

import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.cluster import personal_cluster
from benchmarks.measures import percentile_95
from benchmarks.rows import Row

CYCLES = 100
_TICKING_JOB = "#!/bin/sh\nwhile :; do echo; sleep 0.005; done\n"


def cycle() -> Iterator[Row]:
    """Times a job from the start of qhold until it has written again after qrls."""
    if os.geteuid() != 0 or not shutil.which("criu"):
        print("cycle: skipped, because it needs root, and criu on the PATH")
        return
    cycles_s = []
    holds_s = []
    with personal_cluster(2) as cluster:
        cluster.write("job.sh", _TICKING_JOB)
        output = cluster.scratch / "ticks"
        output.touch()
        cluster.run("qsub", "-c", "enabled", "-k", "o", "-o", output, "job.sh")
        _wait_until_larger(output, 0)
        for _ in range(CYCLES):
            began = time.perf_counter()
            holds_s.append(cluster.run("qhold", "0"))
            size_bytes = output.stat().st_size
            cluster.run("qrls", "0")
            _wait_until_larger(output, size_bytes)
            cycles_s.append(time.perf_counter() - began)
    details = f"95% within {percentile_95(cycles_s):.2f} s; qhold {median(holds_s):.2f}"
    yield Row("checkpoint cycle: median s", details, median(cycles_s), target=0.5)


def _wait_until_larger(output: Path, size_bytes: int) -> None:
    deadline = time.monotonic() + 60
    while output.stat().st_size <= size_bytes:
        if time.monotonic() > deadline:
            raise SystemExit("the job has written nothing for a minute")
        time.sleep(0.002)
