"""Short jobs a second, beside xargs, HyperQueue and Slurm. They take turns."""

import os
import pwd
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import psutil

from benchmarks import peers, plot
from benchmarks.cluster import COMMANDS, TRUE_JOB, Cluster, cluster, shared_cluster
from benchmarks.rows import Row
from torsion import JobRequest

JOBS, SLURM_JOBS, ROUNDS = 5000, 500, 3


def array() -> Iterator[Row]:
    """From `qsub` to the last job's recorded end."""
    missing, rates = peers.what_is_missing(), {}
    if missing:
        print(f"array: without the peers, which need {missing}")
    for slots, target in ((64, 0.6), (2, 0.4)):
        with cluster(slots) as bench:
            contenders = {
                "xargs": partial(_xargs_s, bench, slots),
                "Torsion": partial(array_s, bench),
            }
            if not missing:
                contenders["HyperQueue"] = partial(_hyperqueue_s, bench, slots)
            rates[slots] = rate = _rates(contenders)
            if not missing:
                command = f"sbatch --array=1-{SLURM_JOBS} -o o.%a -e e.%a job.sh"
                with peers.slurm(slots) as slurm:
                    rate["Slurm"] = SLURM_JOBS / slurm.seconds(bench.folder(), TRUE_JOB, command)
        for name, least in (("xargs", target), ("HyperQueue", 1.5), ("Slurm", 20)):
            if name in rate:
                figures = f"{rate['Torsion']:.0f} jobs/s; {name} {rate[name]:.0f}"
                yield Row(
                    f"array, {slots} slots: times {name}",
                    figures,
                    rate["Torsion"] / rate[name],
                    least,
                    True,
                )
    if path := os.environ.get("TORSION_PLOT"):
        plot.draw(rates, path)


def profile() -> Iterator[Row]:
    """Where the processors' time goes while an array runs. It has no target."""
    for slots in (64, 2):
        with cluster(slots) as bench:
            array_s(bench, count=500)
            before, _, after = _cpu_s(bench), array_s(bench), _cpu_s(bench)
            shares = [f"{it} {(after[it] - before[it]) / JOBS * 1000:.2f}" for it in after]
            floor_ms = _xargs_s(bench, slots) * len(os.sched_getaffinity(0)) / JOBS * 1000
        print(f"ms a job at {slots} slots: {', '.join(shares)}; xargs, in all, {floor_ms:.2f}")
    yield from ()


def shared() -> Iterator[Row]:
    """As `array`, for an ordinary user on a root node, with cgroups, over TLS."""
    if os.geteuid() != 0:
        print("shared: skipped, because it needs root")
        return
    with shared_cluster(64) as bench:
        floor, ours = _rates(
            {"xargs": lambda: _xargs_s(bench, 64), "ours": lambda: array_s(bench)}
        ).values()
    figures = f"{ours:.0f} jobs/s; xargs {floor:.0f}; {bench.containment}"
    yield Row("shared array, 64: times xargs", figures, ours / floor, 0.25, True)


def separate() -> Iterator[Row]:
    """Through the Python API. Each has a script of its own."""
    with cluster(64) as bench, bench.client() as client:

        def submit(count: int, **fields: object) -> list[str]:
            folder = str(bench.folder())
            return client.submit_many(
                JobRequest(f"{TRUE_JOB}# {it}", work_dir=folder, **fields) for it in range(count)
            )

        def run_s() -> float:
            began = time.perf_counter()
            client.wait(submit(JOBS)[-1])
            while any(it.running for it in client.summary().queues):
                time.sleep(0.01)
            return time.perf_counter() - began

        in_array, ours = _rates({"array": lambda: array_s(bench), "separate": run_s}).values()
        bench.run("qstop", "batch")
        began = time.perf_counter()
        accepted = len(submit(10 * JOBS)) / (time.perf_counter() - began)
    yield Row("API: thousands accepted a second", f"{10 * JOBS} jobs", accepted / 1000, 10, True)
    yield Row(
        "API: times the array's rate",
        f"{ours:.0f} jobs/s; array {in_array:.0f}",
        ours / in_array,
        0.8,
        True,
    )


def qsubs() -> Iterator[Row]:
    """500 commands, one after another, until the last job's end."""
    if missing := peers.what_is_missing():
        print(f"qsubs: skipped, because it needs {missing}")
        return
    with cluster(2) as bench:
        (bench.scratch / "job.sh").write_text(TRUE_JOB)
        began = time.perf_counter()
        loop = f"for n in $(seq 500); do {COMMANDS}/qsub job.sh; done"
        bench.run("/bin/sh", "-c", loop)
        with bench.client() as client:
            client.wait_all(["498", "499"])
        ours = time.perf_counter() - began
        with peers.slurm(2) as slurm:
            loop = "for n in $(seq 500); do sbatch -o o.%j -e e.%j job.sh; done"
            theirs = slurm.seconds(bench.folder(), TRUE_JOB, loop)
    yield Row(
        "500 qsubs: times Slurm's time",
        f"{ours:.1f} s; Slurm {theirs:.1f}",
        ours / theirs,
        1,
        False,
    )


def logins() -> Iterator[Row]:
    """The array with a login for each element, beside xargs starting the same logins."""
    count, shell = JOBS // 10, pwd.getpwuid(os.getuid()).pw_shell
    with cluster(64) as bench:
        bench.run("qmgr", "-c", "set server login_shell = always")
        floor = count / _xargs_s(bench, 64, f"{shell} -lc true", count)
        ours = count / array_s(bench, count=count)
    figures = f"{ours:.0f} jobs/s; xargs {floor:.0f}"
    yield Row("array with logins: times xargs", figures, ours / floor, 0.8, True)


def seconds() -> Iterator[Row]:
    """1,000 jobs of one second, on 64 slots."""
    with cluster(64) as bench:
        floor = _xargs_s(bench, 64, "sleep 1", 1000)
        ours = array_s(bench, "#!/bin/sh\nsleep 1\n", 1000)
    yield Row(
        "one-second jobs: times xargs",
        f"{ours:.2f} s; xargs {floor:.2f}",
        floor / ours,
        0.98,
        True,
    )


def array_s(bench: Cluster, script: str = TRUE_JOB, count: int = JOBS) -> float:
    folder = bench.folder()
    (folder / "job.sh").write_text(script)
    taken_s = bench.run("qsub", "-t", f"1-{count}", "-W", "block=true", "job.sh", cwd=folder)
    if len(os.listdir(folder)) != 2 * count + 1:
        raise SystemExit("some output files are missing")
    return taken_s


def _rates(contenders: dict[str, Callable[[], float]]) -> dict[str, float]:
    rounds = [[timed() for timed in contenders.values()] for _ in range(ROUNDS)]
    return {name: JOBS / median(times) for name, *times in zip(contenders, *rounds, strict=True)}


def _cpu_s(bench: Cluster) -> dict[str, float]:
    mom, machine = bench.daemon("pbs_mom"), psutil.cpu_times()
    shepherds = [
        it.cpu_times() for it in mom.children(recursive=True) if it.name() == "pbs_shepherd"
    ]
    return {
        "script": sum(it.children_user + it.children_system for it in shepherds),
        "shepherd": sum(it.user + it.system for it in shepherds),
        "pbs_mom": sum(mom.cpu_times()[:2]),
        "pbs_server": sum(bench.daemon().cpu_times()[:2]),
        "idle": machine.idle + machine.iowait,
    }


def _hyperqueue_s(bench: Cluster, slots: int) -> float:
    return peers.hyperqueue_s(bench.folder(), TRUE_JOB, JOBS, slots)


def _xargs_s(bench: Cluster, slots: int, command: str = "true", count: int = JOBS) -> float:
    folder = bench.folder()
    (folder / "job.sh").write_text(f'{command} > "o.$1" 2> "e.$1"\n')
    began = time.perf_counter()
    line = f"seq {count} | xargs -P {slots} -n1 /bin/sh job.sh"
    subprocess.run(line, shell=True, cwd=folder, check=True)
    return time.perf_counter() - began
