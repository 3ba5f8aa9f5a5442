"""Measures how many short jobs run in a second, in comparison with xargs, HyperQueue and Slurm."""

import os
import pwd
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial

import psutil

from benchmarks import peers, plot
from benchmarks.cluster import (
    BIN_DIR,
    ONE_SECOND_JOB,
    TRUE_JOB,
    BenchCluster,
    personal_cluster,
    shared_cluster,
)
from benchmarks.measures import median_seconds, own_cpu_s
from benchmarks.rows import Row
from torsion import Client, JobRequest

JOBS = 5000
SLURM_JOBS = 500
QSUB_COMMANDS = 500
ONE_SECOND_JOBS = 1000
ROUNDS = 3


def array() -> Iterator[Row]:
    """Times an array from qsub until the last element's end is recorded."""
    missing = peers.what_is_missing()
    if missing:
        print(f"array: without the peers, which need {missing}")
    rates_by_slots = {}
    for slots, xargs_target in ((64, 0.6), (2, 0.4)):
        rates = _array_rates(slots, with_peers=not missing)
        rates_by_slots[slots] = rates
        for name, target in (("xargs", xargs_target), ("HyperQueue", 1.5), ("Slurm", 20)):
            if name in rates:
                yield Row(
                    f"array, {slots} slots: times {name}",
                    f"{rates['Torsion']:.0f} jobs/s; {name} {rates[name]:.0f}",
                    rates["Torsion"] / rates[name],
                    target,
                    higher_is_better=True,
                )
    if path := os.environ.get("TORSION_PLOT"):
        plot.draw(rates_by_slots, path)


def profile() -> Iterator[Row]:
    """Prints where the CPU time goes while an array runs. It has no target, and so no rows."""
    for slots in (64, 2):
        with personal_cluster(slots) as cluster:
            time_array(cluster, JOBS // 10)  # This starts the shepherds.
            before_s = _cpu_s_by_consumer(cluster)
            time_array(cluster, JOBS)
            after_s = _cpu_s_by_consumer(cluster)
            xargs_cpu_s = _time_xargs(cluster, slots, JOBS) * len(os.sched_getaffinity(0))
        shares = [
            f"{name} {(after_s[name] - before_s[name]) / JOBS * 1000:.2f}" for name in after_s
        ]
        xargs_ms = xargs_cpu_s / JOBS * 1000
        print(f"ms a job at {slots} slots: {', '.join(shares)}; xargs, in all, {xargs_ms:.2f}")
    yield from ()


def shared() -> Iterator[Row]:
    """Times an ordinary user's array on a node that runs as root, with cgroups and over TLS."""
    if os.geteuid() != 0:
        print("shared: skipped, because it needs root")
        return
    with shared_cluster(64) as cluster:
        xargs_rate, rate = _jobs_per_second(
            partial(_time_xargs, cluster, 64, JOBS), partial(time_array, cluster, JOBS)
        )
    details = f"{rate:.0f} jobs/s; xargs {xargs_rate:.0f}; {cluster.containment}"
    ratio = rate / xargs_rate
    yield Row("shared array, 64: times xargs", details, ratio, target=0.25, higher_is_better=True)


def separate() -> Iterator[Row]:
    """Times separate jobs that come through the Python API, each with a script of its own."""
    with personal_cluster(64) as cluster, cluster.client() as client:
        array_rate, separate_rate = _jobs_per_second(
            partial(time_array, cluster, JOBS), partial(_time_separate_jobs, cluster, client)
        )
        cluster.run("qstop", "batch")
        began = time.perf_counter()
        job_ids = _submit_separate_jobs(cluster, client, 10 * JOBS)
        accepted_rate = len(job_ids) / (time.perf_counter() - began)
    yield Row(
        "API: thousands accepted a second",
        f"{len(job_ids)} jobs",
        accepted_rate / 1000,
        target=10,
        higher_is_better=True,
    )
    yield Row(
        "API: times the array's rate",
        f"{separate_rate:.0f} jobs/s; array {array_rate:.0f}",
        separate_rate / array_rate,
        target=0.8,
        higher_is_better=True,
    )


def qsubs() -> Iterator[Row]:
    """Times a loop of qsub commands until the last job's end, and the same with Slurm's sbatch."""
    if missing := peers.what_is_missing():
        print(f"qsubs: skipped, because it needs {missing}")
        return
    count = QSUB_COMMANDS
    with personal_cluster(2) as cluster:
        cluster.write("job.sh", TRUE_JOB)
        began = time.perf_counter()
        cluster.run("/bin/sh", "-c", f"for n in $(seq {count}); do {BIN_DIR}/qsub job.sh; done")
        with cluster.client() as client:
            client.wait_all([str(count - 2), str(count - 1)])  # The last job in each slot.
        torsion_s = time.perf_counter() - began
        with peers.started_slurm(2) as slurm:
            loop = f"for n in $(seq {count}); do sbatch -o o.%j -e e.%j job.sh; done"
            slurm_s = slurm.time_jobs(cluster.new_directory(), TRUE_JOB, loop)
    details = f"{torsion_s:.1f} s; Slurm {slurm_s:.1f}"
    yield Row(f"{count} qsubs: times Slurm's time", details, torsion_s / slurm_s, target=1)


def logins() -> Iterator[Row]:
    """Times an array with a login shell for each element, and xargs starting the same shells."""
    count = JOBS // 10
    shell = pwd.getpwuid(os.getuid()).pw_shell
    with personal_cluster(64) as cluster:
        cluster.run("qmgr", "-c", "set server login_shell = always")
        xargs_rate = count / _time_xargs(cluster, 64, count, f"{shell} -lc true")
        rate = count / time_array(cluster, count)
    details = f"{rate:.0f} jobs/s; xargs {xargs_rate:.0f}"
    ratio = rate / xargs_rate
    yield Row("array with logins: times xargs", details, ratio, target=0.8, higher_is_better=True)


def seconds() -> Iterator[Row]:
    """Times an array of one-second jobs on 64 slots."""
    with personal_cluster(64) as cluster:
        xargs_s = _time_xargs(cluster, 64, ONE_SECOND_JOBS, "sleep 1")
        torsion_s = time_array(cluster, ONE_SECOND_JOBS, ONE_SECOND_JOB)
    details = f"{torsion_s:.2f} s; xargs {xargs_s:.2f}"
    ratio = xargs_s / torsion_s
    yield Row("one-second jobs: times xargs", details, ratio, target=0.98, higher_is_better=True)


def time_array(cluster: BenchCluster, count: int, script: str = TRUE_JOB) -> float:
    """Runs an array, and returns the seconds from qsub until its end."""
    directory = cluster.new_directory()
    (directory / "job.sh").write_text(script)
    elapsed_s = cluster.run("qsub", "-t", f"1-{count}", "-W", "block=true", "job.sh", cwd=directory)
    if len(os.listdir(directory)) != 2 * count + 1:
        raise SystemExit("some output files are missing")
    return elapsed_s


def _array_rates(slots: int, *, with_peers: bool) -> dict[str, float]:
    """Returns each system's jobs per second."""
    with personal_cluster(slots) as cluster:
        timers = {
            "xargs": partial(_time_xargs, cluster, slots, JOBS),
            "Torsion": partial(time_array, cluster, JOBS),
        }
        if with_peers:
            timers["HyperQueue"] = partial(_time_hyperqueue, cluster, slots)
        rates = dict(zip(timers, _jobs_per_second(*timers.values()), strict=True))
        if with_peers:
            command = f"sbatch --array=1-{SLURM_JOBS} -o o.%a -e e.%a job.sh"
            with peers.started_slurm(slots) as slurm:
                slurm_s = slurm.time_jobs(cluster.new_directory(), TRUE_JOB, command)
            rates["Slurm"] = SLURM_JOBS / slurm_s
    return rates


def _jobs_per_second(*timers: Callable[[], float]) -> list[float]:
    """Returns the median rate of each timer, which runs `JOBS` jobs and returns the seconds."""
    return [JOBS / elapsed_s for elapsed_s in median_seconds(ROUNDS, *timers)]


def _submit_separate_jobs(cluster: BenchCluster, client: Client, count: int) -> list[str]:
    directory = str(cluster.new_directory())
    return client.submit_many(
        JobRequest(f"{TRUE_JOB}# {index}", work_dir=directory) for index in range(count)
    )


def _time_separate_jobs(cluster: BenchCluster, client: Client) -> float:
    began = time.perf_counter()
    client.wait(_submit_separate_jobs(cluster, client, JOBS)[-1])
    while any(queue.running for queue in client.summary().queues):
        time.sleep(0.01)
    return time.perf_counter() - began


def _time_hyperqueue(cluster: BenchCluster, slots: int) -> float:
    return peers.time_hyperqueue(cluster.new_directory(), TRUE_JOB, JOBS, slots)


def _time_xargs(cluster: BenchCluster, slots: int, count: int, command: str = "true") -> float:
    directory = cluster.new_directory()
    (directory / "job.sh").write_text(f'{command} > "o.$1" 2> "e.$1"\n')
    pipeline = f"seq {count} | xargs -P {slots} -n1 /bin/sh job.sh"
    began = time.perf_counter()
    subprocess.run(pipeline, shell=True, cwd=directory, check=True)
    return time.perf_counter() - began


def _cpu_s_by_consumer(cluster: BenchCluster) -> dict[str, float]:
    mom = cluster.mom_process()
    machine = psutil.cpu_times()
    shepherds = [
        process.cpu_times()
        for process in mom.children(recursive=True)
        if process.name() == "pbs_shepherd"
    ]
    return {
        "script": sum(times.children_user + times.children_system for times in shepherds),
        "shepherd": sum(times.user + times.system for times in shepherds),
        "pbs_mom": own_cpu_s(mom),
        "pbs_server": own_cpu_s(cluster.server_process()),
        "idle": machine.idle + machine.iowait,
    }
