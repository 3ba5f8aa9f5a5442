"""Slurm and HyperQueue, each in a network namespace that has only loopback. They need root."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.hosts import PATH, hold_namespaces
from tests.support.shell import wait_until

# As Slurm's guide to high throughput has it, but with no delays, which would leave one node idle.
# Without an epilog, version 22.05 refills a slot only once a second.
_SLURM = """ClusterName=bench
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile=/dev/null
SlurmdLogFile=/dev/null
SlurmctldDebug=error
SlurmdDebug=error
MailProg=/bin/true
Epilog=/bin/true
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
MessageTimeout=30
MinJobAge=10
MaxArraySize=100001
MaxJobCount=500000
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs={slots}
PartitionName=batch Nodes=localhost Default=YES State=UP
"""
_HYPERQUEUE = """
import os, sys, time
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig
count, slots = map(int, sys.argv[1:])
with LocalCluster(worker_config=WorkerConfig(cores=slots)) as cluster:
    client = cluster.client()
    for size in (1, count):
        job = Job()
        for index in range(size):
            job.program(["/bin/sh", "job.sh"], stdout=f"o.{index}", stderr=f"e.{index}")
        began = time.perf_counter()
        client.wait_for_jobs([client.submit(job)])
    print(time.perf_counter() - began, flush=True)
    os._exit(0)
"""


def what_is_missing() -> str:
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    if os.geteuid() != 0:
        return "root"
    if not all(shutil.which(it, path=PATH) for it in programs):
        return "Debian's munge, slurmctld, slurmd and slurm-client"
    return "" if importlib.util.find_spec("hyperqueue") else "hyperqueue from PyPI"


@contextmanager
def _apart() -> Iterator[list[str]]:
    """The words that run a command there."""
    # With 127.0.0.1 alone, Slurm's look-ups find no address.
    network = "ip link set lo up; ip address add 127.0.0.2/8 dev lo; hostname localhost"
    script = f"PATH={PATH}; {network}; echo ready; exec cat"
    with hold_namespaces("--net", "--uts", "sh", "-c", script) as holder:
        yield ["nsenter", f"--target={holder.pid}", "--net", "--uts"]


def hyperqueue_s(folder: Path, script: str, count: int, slots: int) -> float:
    (folder / "job.sh").write_text(script)
    with _apart() as enter:
        words = [*enter, sys.executable, "-c", _HYPERQUEUE, str(count), str(slots)]
        variables = os.environ | {"HOME": str(folder), "TMPDIR": str(folder)}
        return float(
            subprocess.run(
                words, cwd=folder, env=variables, capture_output=True, check=True
            ).stdout.split()[-1]
        )


class Slurm:
    def __init__(self, enter: list[str], variables: dict[str, str]) -> None:
        self._enter, self._variables = enter, variables

    def run(self, *words: str, cwd: Path | None = None) -> str:
        found = subprocess.run(
            [*self._enter, *words], env=self._variables, cwd=cwd, capture_output=True, text=True
        )
        return found.stdout

    def seconds(self, folder: Path, script: str, command: str) -> float:
        """From a shell command that submits until no job is left."""
        (folder / "job.sh").write_text(script)
        began = time.perf_counter()
        self.run("sh", "-c", command, cwd=folder)
        while self.run("squeue", "--noheader"):
            time.sleep(0.1)
        return time.perf_counter() - began


@contextmanager
def slurm(slots: int) -> Iterator[Slurm]:
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slurm-bench-"))
        os.chmod(folder, 0o755)
        Path(folder, "slurm.conf").write_text(_SLURM.format(folder=folder, slots=slots))
        variables = {"PATH": PATH, "SLURM_CONF": f"{folder}/slurm.conf"}
        started = Slurm(enter := cleanup.enter_context(_apart()), variables)
        started.run("mungekey", "--create", f"--keyfile={folder}/key")
        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munged = ["munged", "--foreground", "--num-threads=10"]
        munged += (f"--{option}={folder}/{name}" for option, name in files.items())
        for words in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
            daemon = cleanup.enter_context(
                subprocess.Popen([*enter, *words], env=variables, **quiet)
            )
            cleanup.callback(daemon.terminate)
            wait_until(Path(folder, "munge").exists, "munged")
        wait_until(lambda: started.run("sinfo", "-ho%t") == "idle\n", "Slurm's node")
        yield started
