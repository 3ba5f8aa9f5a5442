"""The commands' speed, and the daemons' memory after bursts."""

import os
import resource
import select
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from statistics import median, quantiles

from benchmarks.cluster import TRUE_JOB, Cluster, cluster
from benchmarks.rows import Row
from benchmarks.throughput import array_s
from torsion.client.session import Session
from torsion.state_directory import StateDirectory

LISTED_JOBS, POLLERS = 10_000, 3
# What `python -c pass` took on the machine where TORQUE was measured.
_PYTHON_THERE_MS = 14
_ORIGIN = ("HOME", "LOGNAME", "PATH", "SHELL", "LANG")


def qsub() -> Iterator[Row]:
    """Held jobs, so that running them does not compete with the command being timed."""
    with cluster(2) as bench:
        (bench.scratch / "job.sh").write_text(TRUE_JOB)
        pairs = [
            (bench.run("python", "-c", "pass"), bench.run("qsub", "-h", "job.sh"))
            for _ in range(200)
        ]
    floor, ours = (median(times) * 1000 for times in zip(*pairs, strict=True))
    yield Row(
        "qsub: times python -c pass", f"{ours:.1f} ms; python {floor:.1f}", ours / floor, 2, False
    )


def start() -> Iterator[Row]:
    """From before the request is sent until the script's first line has written to a pipe."""
    with cluster(2) as bench, closing(Session(StateDirectory(str(bench.home)))) as session:
        os.mkfifo(fifo := bench.scratch / "started")
        script = f"#!/bin/sh\necho > '{fifo}'\n".encode()
        request = {
            "type": "submit",
            "script": script,
            "name": "s",
            "work_dir": bytes(bench.scratch),
        }
        delays = []
        with open(fifo, "r+b", buffering=0) as started:
            for _ in range(100):
                time.sleep(0.05)  # So that the node is idle.
                began = time.perf_counter()
                session.ask(request)
                if not select.select([started], [], [], 30)[0]:
                    raise SystemExit("a job did not start")
                delays.append((time.perf_counter() - began) * 1000)
                started.read(1)
    figures = f"95% within {quantiles(delays, n=20)[-1]:.1f} ms"
    yield Row("submit to start: median ms", figures, median(delays), 10, False)


def burst() -> Iterator[Row]:
    """The daemons' memory before and after 5,000 one-second jobs, on 1,000 slots."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    with cluster(1000) as bench:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        daemons = {name: bench.daemon(name) for name in ("pbs_server", "pbs_mom")}
        sizes: dict[str, list[float]] = {name: [] for name in daemons}
        for bursts in range(3):
            if bursts:
                array_s(bench, "#!/bin/sh\nsleep 1\n", 5000)
            time.sleep(8)  # For idle shepherds to retire, and memory to be handed back.
            for name, daemon in daemons.items():
                sizes[name].append(daemon.memory_info().rss / 2**20)
    for name, (before, once, twice) in sizes.items():
        figures = f"{before:.1f} MB; {once:.1f} after one burst, {twice:.1f} after two"
        yield Row(f"{name} memory: after / before", figures, twice / before, 1.25, False)


def listing() -> Iterator[Row]:
    """With 10,000 jobs behind a running one. TORQUE's times are in Python start-ups."""
    with cluster(2) as bench, closing(Session(StateDirectory(str(bench.home)))) as session:
        bench.run("qmgr", "-c", "set server resources_default.walltime = 1:00:00")
        (bench.scratch / "hog.sh").write_text("#!/bin/sh\nsleep 1800\n")
        bench.run("qsub", "-l", "ncpus=2", "hog.sh")
        (bench.scratch / "job.sh").write_text(TRUE_JOB)
        variables = {f"PBS_O_{it}".encode(): os.environb.get(it.encode(), b"") for it in _ORIGIN}
        request = {"type": "submit", "script": TRUE_JOB.encode(), "variables": variables}
        for number in range(LISTED_JOBS):
            session.ask(request | {"name": f"job{number}", "work_dir": bytes(bench.scratch)})
        time.sleep(2)  # For the accounting to catch up.
        for words, torque_ms in ((["qstat"], 108), (["qstat", "-f"], 706)):
            pairs = [(bench.run("python", "-c", "pass"), bench.run(*words)) for _ in range(15)]
            floor, ours = (median(times) * 1000 for times in zip(*pairs, strict=True))
            what, target = f"{' '.join(words)}: times python -c pass", torque_ms / _PYTHON_THERE_MS
            yield Row(
                what, f"{ours:.0f} ms; python {floor:.1f}", ours / floor, round(target, 1), False
            )
        with _polling(bench):
            delays = [bench.run("qsub", "job.sh") * 1000 for _ in range(100)]
    figures = f"median {median(delays):.0f} ms; slowest {max(delays):.0f}"
    yield Row("qsub beside qstat -f: 95% in ms", figures, quantiles(delays, n=20)[-1], 100, False)


@contextmanager
def _polling(bench: Cluster) -> Iterator[None]:
    done = threading.Event()

    def poll() -> None:
        while not done.is_set():
            bench.run("qstat", "-f", "-1")

    with ThreadPoolExecutor(POLLERS) as pool:
        pollers = [pool.submit(poll) for _ in range(POLLERS)]
        try:
            yield
        finally:
            done.set()
    for poller in pollers:
        poller.result()
