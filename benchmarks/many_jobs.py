"""Measures a million jobs, and a tenth of that to show how the cost grows."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.cluster import LONG_JOB, TRUE_JOB, BenchCluster, personal_cluster
from benchmarks.measures import median_seconds, memory_mb
from benchmarks.rows import Row
from torsion import JobRequest

JOB_COUNTS = (100_000, 1_000_000)
COMMAND_ROUNDS = 100
JOBS_PER_ROUND = 10_000
_REQUEST_GROUPS = 20
_HISTORY_DURATION_S = 20


def waiting() -> Iterator[Row]:
    """Measures a server with many separate jobs waiting behind a running one.

    Commands are timed in turns on that server and on one that has nearly no jobs.
    """
    with (
        personal_cluster(1, kills_jobs=False) as full,
        personal_cluster(1) as empty,
        full.client() as client,
    ):
        for cluster in (full, empty):
            cluster.write("job.sh", LONG_JOB)
            cluster.run("qsub", "-l", "walltime=1800", "job.sh")
        try:
            submitted = 0
            for count in JOB_COUNTS:
                client.submit_many(_distinct_jobs(count - submitted))
                submitted = count
                yield from _measure_restart(full, count)
                yield from _measure_commands(full, empty, count)
        finally:
            full.run("qstop", "batch")
            client.delete("0")
            client.wait("0")


def big_array() -> Iterator[Row]:
    """Times qsub and qdel of a huge array, of which some elements run when it is deleted.

    The times include the commands' start-up.
    """
    with personal_cluster(2) as cluster, cluster.client() as client:
        cluster.write("job.sh", LONG_JOB)
        for number, count in enumerate(JOB_COUNTS):
            accepted_s = cluster.run("qsub", "-t", f"1-{count}", "job.sh")
            time.sleep(1)
            began = time.perf_counter()
            cluster.run("qdel", f"{number}[]")
            client.wait(f"{number}[]")
            deleted_s = time.perf_counter() - began
            yield Row(f"array of {count:,}: accepted in ms", "", accepted_s * 1000, target=100)
            yield Row(f"array of {count:,}: deleted in s", "", deleted_s, target=1)


def endurance() -> Iterator[Row]:
    """Runs many real jobs, and measures whether the daemons and the store keep growing.

    Nine tenths of the jobs are elements of arrays. History is kept briefly, so that it is pruned.
    """
    no_output = {"output": "/dev/null", "error": "/dev/null"}
    jobs = [JobRequest(TRUE_JOB, **no_output)] * (JOBS_PER_ROUND // 10)
    jobs.append(JobRequest(TRUE_JOB, array=f"1-{JOBS_PER_ROUND - len(jobs)}", **no_output))
    baseline_count = JOB_COUNTS[0] // 2
    with personal_cluster(64) as cluster, cluster.client() as client:
        settings = f"keep_completed = 0, job_history_duration = {_HISTORY_DURATION_S}"
        cluster.run("qmgr", "-c", f"set server {settings}")
        for count in range(JOBS_PER_ROUND, JOB_COUNTS[-1] + 1, JOBS_PER_ROUND):
            array_id = client.submit_many(jobs)[-1]
            if not client.wait(array_id).succeeded:
                raise SystemExit("a job has failed")
            if count == baseline_count:
                baseline = _sizes(cluster)
            if count in JOB_COUNTS:
                for name, size in _sizes(cluster).items():
                    details = f"{size:.0f}; {baseline[name]:.0f} after {baseline_count:,}"
                    growth = size / baseline[name]
                    yield Row(f"{count:,} run: {name}, growth", details, growth, target=1.25)


def _distinct_jobs(count: int) -> Iterator[JobRequest]:
    """Yields jobs that each have their own script. Their walltimes put them in a few groups."""
    group_size = count // _REQUEST_GROUPS
    for index in range(count):
        yield JobRequest(f"{TRUE_JOB}# {index}", resources={"walltime": 60 + index // group_size})


def _measure_restart(cluster: BenchCluster, count: int) -> Iterator[Row]:
    before_mb = memory_mb(cluster.server_process())
    cluster.server_process().kill()
    restart_s = cluster.run("torsion", "up")
    after_mb = memory_mb(cluster.server_process())
    details = f"{before_mb:.0f} MB; {after_mb:.0f} after a restart"
    yield Row(f"{count:,} waiting: GB", details, max(before_mb, after_mb) / 1024, target=1)
    yield Row(f"{count:,} waiting: restart s", "after kill -9", restart_s, target=20)


def _measure_commands(full: BenchCluster, empty: BenchCluster, count: int) -> Iterator[Row]:
    _wait_until_unchanged(full.state_path / "server_priv/accounting")
    for command, on_full, on_empty in (
        ("qsub", "job.sh", "job.sh"),
        ("qstat", str(count // 2), "1"),
    ):
        empty_s, full_s = median_seconds(
            COMMAND_ROUNDS,
            partial(empty.run, command, on_empty),
            partial(full.run, command, on_full),
        )
        details = f"{full_s * 1000:.1f} ms; empty {empty_s * 1000:.1f}"
        label = f"{count:,} waiting: {command}, times empty"
        yield Row(label, details, full_s / empty_s, target=1.5)


def _sizes(cluster: BenchCluster) -> dict[str, float]:
    """Returns the sizes that must not keep growing, by their names in the report."""
    server = cluster.server_process()
    mom = cluster.mom_process()
    return {
        "server MB": memory_mb(server),
        "mom MB": memory_mb(mom),
        "descriptors": server.num_fds() + mom.num_fds(),
        "store MB": (cluster.state_path / "server_priv/store.db").stat().st_size / 2**20,
    }


def _wait_until_unchanged(directory: Path) -> None:
    """Waits until the files in a directory have stopped growing."""

    def size_bytes() -> int:
        return sum(path.stat().st_size for path in directory.iterdir())

    while True:
        before_bytes = size_bytes()
        time.sleep(0.5)
        if size_bytes() <= before_bytes:
            return
