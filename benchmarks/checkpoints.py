"""Holding and releasing a small job under CRIU."""

import os
import shutil
import time
from collections.abc import Iterator
from statistics import median, quantiles

from benchmarks.cluster import cluster
from benchmarks.rows import Row

CYCLES = 100
_TICKING = "#!/bin/sh\nwhile :; do echo; sleep 0.005; done\n"


def cycle() -> Iterator[Row]:
    """From the start of qhold until, after qrls, the job has written again."""
    if os.geteuid() != 0 or not shutil.which("criu"):
        print("cycle: skipped, because it needs root, and criu on the PATH")
        return
    with cluster(2) as bench:
        (bench.scratch / "job.sh").write_text(_TICKING)
        (output := bench.scratch / "ticks").touch()
        bench.run("qsub", "-c", "enabled", "-k", "o", "-o", output, "job.sh")

        def await_more_than(size: int) -> None:
            give_up_at = time.monotonic() + 60
            while output.stat().st_size <= size:
                if time.monotonic() > give_up_at:
                    raise SystemExit("the job does not go on")
                time.sleep(0.002)

        await_more_than(0)
        times, holds = [], []
        for _ in range(CYCLES):
            began = time.perf_counter()
            holds.append(bench.run("qhold", "0"))
            size = output.stat().st_size
            bench.run("qrls", "0")
            await_more_than(size)
            times.append(time.perf_counter() - began)
    figures = f"95% within {quantiles(times, n=20)[-1]:.2f} s; qhold {median(holds):.2f}"
    yield Row("checkpoint cycle: median s", figures, median(times), 0.5, False)
