"""Measures how fast sweeps and pipelines run, and what a huge table costs."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks.cluster import BenchCluster, personal_cluster
from benchmarks.measures import median_seconds, memory_mb
from benchmarks.rows import Row
from benchmarks.throughput import JOBS, ROUNDS, time_array

ROW_COUNTS = (100_000, 1_000_000)
_RUNNING_S = 3


def sweep() -> Iterator[Row]:
    """Times a sweep, and two sweeps of half the size that `aftercorr` joins, against an array."""
    with personal_cluster(64) as cluster:
        array_s, sweep_s, pipeline_s = median_seconds(
            ROUNDS,
            partial(time_array, cluster, JOBS),
            partial(_time_sweep, cluster),
            partial(_time_pipeline, cluster),
        )
        logs_s = cluster.run("torsion", "logs", "whole")
    for name, elapsed_s in (("sweep", sweep_s), ("pipeline", pipeline_s)):
        details = f"{JOBS / elapsed_s:.0f} jobs/s; array {JOBS / array_s:.0f}"
        label = f"{name}: times the array's rate"
        yield Row(label, details, array_s / elapsed_s, target=0.9, higher_is_better=True)
    yield Row("logs: times the sweep's time", f"{logs_s:.2f} s", logs_s / sweep_s, target=0.2)


def big_sweep() -> Iterator[Row]:
    """Times the submission of a huge table, and compares the server's memory with an array's."""
    for count in ROW_COUNTS:
        with personal_cluster(2) as cluster:
            cluster.write("job.sh", "sleep 1")
            cluster.run("qsub", "-t", f"1-{count}", "job.sh")
            time.sleep(_RUNNING_S)
            array_mb = memory_mb(cluster.server_process())
        with personal_cluster(2) as cluster:
            rows = (f"samples/batch-{index}.fastq.gz,{index % 97},1\n" for index in range(count))
            cluster.write("table.csv", "file,depth,seconds\n" + "".join(rows))
            words = ("torsion", "run", "--csv", "table.csv", "--resume", "--", "sleep", "{seconds}")
            accepted_s = cluster.run(*words)
            time.sleep(_RUNNING_S)
            sweep_mb = memory_mb(cluster.server_process())
            resumed_s = cluster.run(*words)
        yield Row(f"sweep of {count:,}: accepted in s", "", accepted_s, target=10)
        yield Row(f"sweep of {count:,}: resumed in s", "", resumed_s, target=20)
        details = f"{sweep_mb:.0f} MB; array {array_mb:.0f}"
        yield Row(f"sweep of {count:,}: times array's memory", details, sweep_mb / array_mb, 1.1)


def _time_sweep(cluster: BenchCluster) -> float:
    return _run_echo(cluster, JOBS, "--name", "whole", "--wait")


def _time_pipeline(cluster: BenchCluster) -> float:
    first_s = _run_echo(cluster, JOBS // 2)
    return first_s + _run_echo(cluster, JOBS // 2, "--after", "aftercorr:last", "--wait")


def _run_echo(cluster: BenchCluster, count: int, *options: str) -> float:
    cluster.write("lines", "".join(f"line {index}\n" for index in range(count)))
    return cluster.run("torsion", "run", "--each", "lines", *options, "--", "echo", "{}")
