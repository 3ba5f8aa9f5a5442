"""Emulated nodes by the thousand, and a leader that fails under them."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.cluster import COMMANDS, Cluster
from benchmarks.rows import Row
from tests.support.failover import FAULTS, FLEET, server_pair
from tests.support.shell import wait_until
from torsion import JobRequest

SIZES = (500, 5000)
_IDLE_S = 20


@contextmanager
def fleet(size: int) -> Iterator[Cluster]:
    """On loopback. The server's own user may submit, even if that is root."""
    with tempfile.TemporaryDirectory(prefix="torsion-bench-") as scratch:
        bench = Cluster(Path(scratch))
        bench.scratch.chmod(0o755)
        bench.run("torsion", "init", "--listen", "127.0.0.1:0")
        try:
            bench.run("qmgr", "-c", "set server acl_roots = root")
            asking = [COMMANDS / "torsion", "token", "--uses", "unlimited"]
            token = subprocess.check_output(asking, env=bench.variables, text=True).strip()
            words = [sys.executable, "-c", FLEET.read_text(), token, scratch, str(size), "32"]
            with subprocess.Popen(words, stdout=subprocess.PIPE) as nodes:
                try:
                    nodes.stdout.readline()
                    await_nodes(bench, size)
                    yield bench
                finally:
                    nodes.kill()
        finally:
            bench.run("torsion", "down")


def await_nodes(bench: Cluster, size: int) -> None:
    with bench.client() as client:
        while size > sum(
            count for state, count in client.summary().nodes.items() if state != "down"
        ):
            time.sleep(0.5)


def nodes() -> Iterator[Row]:
    for size in SIZES:
        with fleet(size) as bench, bench.client() as client:
            time.sleep(10)
            server = bench.daemon()
            before_s = sum(server.cpu_times()[:2])
            time.sleep(_IDLE_S)
            share = (sum(server.cpu_times()[:2]) - before_s) / _IDLE_S
            memory = f"{server.memory_info().rss >> 20} MB"
            yield Row(f"{size} nodes: idle, % of a core", memory, share * 100, 15, False)

            began, wide = time.time(), size // 5
            job_id = client.submit("999", resources={"nodes": f"{wide}:ppn=32"}, options=["-rn"])
            begun_at = float(wait_until((bench.scratch / "begun").read_text).split()[-1])
            yield Row(f"{size} nodes: a job on {wide} starts, s", "", begun_at - began, 2, False)

            began = time.time()
            server.kill()
            bench.run("torsion", "up")
            await_nodes(bench, size)
            if (job := client.job(job_id)).state != "running" or job.starts != 1:
                raise SystemExit(f"the job did not outlast the restart: {job}")
            yield Row(f"{size} nodes: all back, s", "none lost", time.time() - began, 60, False)


def failover() -> Iterator[Row]:
    """With 10,000 jobs waiting, and 100 nodes."""
    if os.geteuid() != 0:
        print("failover: skipped, because it needs root")
        return
    with (
        tempfile.TemporaryDirectory(prefix="torsion-bench-") as scratch,
        server_pair(Path(scratch)) as pair,
    ):
        pair.add_fleet(100, 1)
        for fault in FAULTS:
            with pair.client(pair.standby) as client:
                client.submit_many([JobRequest("1")] * (10_000 - client.summary().queues[0].queued))
                time.sleep(3)
                began = time.time()
                with pair.leader_fails(fault):
                    while not (later := [at for _, at in pair.begun() if at > began + 2]):
                        time.sleep(0.1)
                    while "down" in client.summary().nodes:
                        time.sleep(0.1)
                    figures = f"the first job starts after {later[0] - began:.1f}"
                    yield Row(
                        f"failover, {fault}: all nodes back, s",
                        figures,
                        time.time() - began,
                        15,
                        False,
                    )
