"""A million jobs, and a tenth of that, to show how the cost grows."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.cluster import TRUE_JOB, Cluster, cluster
from benchmarks.rows import Row
from torsion import JobRequest

SIZES = (100_000, 1_000_000)
_SHAPES = 20
_ROUND_JOBS, _REMEMBERED_S = 10_000, 20


def waiting() -> Iterator[Row]:
    """Separate jobs behind a running one. An empty server takes turns with it for the commands."""
    with cluster(1, kills_jobs=False) as bench, cluster(1) as empty, bench.client() as client:
        for it in (bench, empty):
            (it.scratch / "job.sh").write_text("#!/bin/sh\nsleep 1800\n")
            it.run("qsub", "-l", "walltime=1800", "job.sh")
        try:
            for earlier, size in zip((0, *SIZES), SIZES, strict=False):
                each = (size - earlier) // _SHAPES
                client.submit_many(
                    JobRequest(f"{TRUE_JOB}# {it}", resources={"walltime": 60 + it // each})
                    for it in range(size - earlier)
                )
                yield from _of_waiting(bench, empty, size)
        finally:
            bench.run("qstop", "batch")
            client.delete("0")
            client.wait("0")


def _of_waiting(bench: Cluster, empty: Cluster, size: int) -> Iterator[Row]:
    megabytes = bench.daemon().memory_info().rss / 2**20
    bench.daemon().kill()
    restart_s = bench.run("torsion", "up")
    again = bench.daemon().memory_info().rss / 2**20
    yield Row(
        f"{size:,} waiting: GB",
        f"{megabytes:.0f} MB; {again:.0f} after a restart",
        max(megabytes, again) / 1024,
        1,
        False,
    )
    yield Row(f"{size:,} waiting: restart s", "after kill -9", restart_s, 20, False)
    while _grows(bench.home / "server_priv/accounting"):
        pass
    for words, on_empty in ((("qsub", "job.sh"),) * 2, (("qstat", str(size // 2)), ("qstat", "1"))):
        pairs = [(empty.run(*on_empty), bench.run(*words)) for _ in range(100)]
        least, ours = (median(times) * 1000 for times in zip(*pairs, strict=True))
        yield Row(
            f"{size:,} waiting: {words[0]}, times empty",
            f"{ours:.1f} ms; empty {least:.1f}",
            ours / least,
            1.5,
            False,
        )


def big_array() -> Iterator[Row]:
    """Whole commands, with their start-up. Some elements are running when it is deleted."""
    with cluster(2) as bench, bench.client() as client:
        (bench.scratch / "job.sh").write_text("#!/bin/sh\nsleep 1800\n")
        for number, size in enumerate(SIZES):
            accepted_s = bench.run("qsub", "-t", f"1-{size}", "job.sh")
            time.sleep(1)
            began = time.perf_counter()
            bench.run("qdel", f"{number}[]")
            client.wait(f"{number}[]")
            deleted_s = time.perf_counter() - began
            yield Row(f"array of {size:,}: accepted in ms", "", accepted_s * 1000, 100, False)
            yield Row(f"array of {size:,}: deleted in s", "", deleted_s, 1, False)


def endurance() -> Iterator[Row]:
    """Real jobs, nine tenths of them in arrays. History is kept briefly, so that it is pruned."""
    with cluster(64) as bench, bench.client() as client:
        bench.run(
            "qmgr", "-c", f"set server keep_completed = 0, job_history_duration = {_REMEMBERED_S}"
        )
        fields = {"output": "/dev/null", "error": "/dev/null"}
        jobs = [JobRequest(TRUE_JOB, **fields)] * (_ROUND_JOBS // 10)
        jobs.append(JobRequest(TRUE_JOB, array=f"1-{_ROUND_JOBS - len(jobs)}", **fields))
        daemons, at_first = [bench.daemon(it) for it in ("pbs_server", "pbs_mom")], []
        for done in range(_ROUND_JOBS, SIZES[-1] + 1, _ROUND_JOBS):
            if not client.wait(client.submit_many(jobs)[-1]).succeeded:
                raise SystemExit("a job has failed")
            sizes = [it.memory_info().rss / 2**20 for it in daemons]
            sizes += (
                sum(it.num_fds() for it in daemons),
                (bench.home / "server_priv/store.db").stat().st_size / 2**20,
            )
            at_first = sizes if done == SIZES[0] // 2 else at_first
            for name, first, now in zip(
                ("server MB", "mom MB", "descriptors", "store MB"), at_first, sizes, strict=False
            ):
                if done in SIZES:
                    figures = f"{now:.0f}; {first:.0f} after {SIZES[0] // 2:,}"
                    yield Row(f"{done:,} run: {name}, growth", figures, now / first, 1.25, False)


def _grows(folder: Path) -> bool:
    before = sum(it.stat().st_size for it in folder.iterdir())
    time.sleep(0.5)
    return sum(it.stat().st_size for it in folder.iterdir()) > before
