"""Measures a server with thousands of emulated nodes, and a failover to a standby server."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.cluster import BIN_DIR, BenchCluster, scratch_directory
from benchmarks.measures import memory_mb, own_cpu_s
from benchmarks.rows import Row
from tests.support.failover import FAULTS, FLEET, server_pair
from tests.support.shell import wait_until
from torsion import JobRequest

NODE_COUNTS = (500, 5000)
FAILOVER_NODES = 100
FAILOVER_JOBS = 10_000
_SLOTS_PER_NODE = 32
_SETTLE_S = 10
_IDLE_S = 20


def nodes() -> Iterator[Row]:
    """Measures the idle server, the start of a wide job, and the nodes' return after a crash."""
    for count in NODE_COUNTS:
        with emulated_cluster(count) as cluster, cluster.client() as client:
            time.sleep(_SETTLE_S)
            server = cluster.server_process()
            before_s = own_cpu_s(server)
            time.sleep(_IDLE_S)
            percent = 100 * (own_cpu_s(server) - before_s) / _IDLE_S
            details = f"{memory_mb(server):.0f} MB"
            yield Row(f"{count} nodes: idle, % of a core", details, percent, target=15)

            width = count // 5
            resources = {"nodes": f"{width}:ppn={_SLOTS_PER_NODE}"}
            began = time.time()
            # An emulated node takes the script for a number of seconds, and logs when it starts.
            job_id = client.submit("999", resources=resources, options=["-rn"])
            start_log = wait_until((cluster.scratch / "begun").read_text)
            delay_s = float(start_log.split()[-1]) - began
            yield Row(f"{count} nodes: a job on {width} starts, s", "", delay_s, target=2)

            began = time.time()
            server.kill()
            cluster.run("torsion", "up")
            wait_for_nodes(cluster, count)
            job = client.job(job_id)
            if job.state != "running" or job.starts != 1:
                raise SystemExit(f"the job did not survive the restart: {job}")
            yield Row(f"{count} nodes: all back, s", "none lost", time.time() - began, target=60)


def failover() -> Iterator[Row]:
    """Times a failover until all nodes are back, for each way in which the leader can fail."""
    if os.geteuid() != 0:
        print("failover: skipped, because it needs root")
        return
    with scratch_directory() as scratch, server_pair(scratch) as pair:
        pair.add_fleet(FAILOVER_NODES, 1)
        for fault in FAULTS:
            with pair.client(pair.standby) as client:
                missing_jobs = FAILOVER_JOBS - client.summary().queues[0].queued
                client.submit_many([JobRequest("1")] * missing_jobs)
                time.sleep(3)
                began = time.time()
                with pair.leader_fails(fault):
                    # An earlier start may be on an order from the old leader.
                    started_at = _wait_for_start_after(pair, began + 2)
                    while "down" in client.summary().nodes:
                        time.sleep(0.1)
                    yield Row(
                        f"failover, {fault}: all nodes back, s",
                        f"the first job starts after {started_at - began:.1f}",
                        time.time() - began,
                        target=15,
                    )


@contextmanager
def emulated_cluster(node_count: int) -> Iterator[BenchCluster]:
    """Starts a server with emulated nodes, on loopback. Even root may submit jobs to it."""
    with scratch_directory() as scratch:
        scratch.chmod(0o755)
        cluster = BenchCluster(scratch)
        cluster.run("torsion", "init", "--listen", "127.0.0.1:0")
        try:
            cluster.run("qmgr", "-c", "set server acl_roots = root")
            make_token = [BIN_DIR / "torsion", "token", "--uses", "unlimited"]
            token = subprocess.check_output(make_token, env=cluster.environment, text=True).strip()
            arguments = [token, scratch, str(node_count), str(_SLOTS_PER_NODE)]
            command = [sys.executable, "-c", FLEET.read_text(), *arguments]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as emulator:
                try:
                    emulator.stdout.readline()
                    wait_for_nodes(cluster, node_count)
                    yield cluster
                finally:
                    emulator.kill()
        finally:
            cluster.run("torsion", "down")


def wait_for_nodes(cluster: BenchCluster, count: int) -> None:
    """Waits until at least this many nodes are up."""
    with cluster.client() as client:
        while True:
            by_state = client.summary().nodes
            if sum(by_state.values()) - by_state.get("down", 0) >= count:
                return
            time.sleep(0.5)


def _wait_for_start_after(pair, earliest: float) -> float:
    """Waits until a job has started after the given time, and returns when it started."""
    while True:
        for _, started_at in pair.begun():
            if started_at > earliest:
                return started_at
        time.sleep(0.1)
