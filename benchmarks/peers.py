"""Runs Slurm and HyperQueue, the systems that Torsion is compared with.

Each runs in a network namespace that has only loopback, so they need root.
"""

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

# These settings follow Slurm's guide to high throughput. They leave out its scheduling delays,
# which would keep a single node idle.
# Without an epilog, version 22.05 refills a slot only once a second.
_SLURM_CONF = """ClusterName=bench
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket={directory}/munge
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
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
# This program runs one job to warm up, and then prints how long the whole batch takes.
_HYPERQUEUE_PROGRAM = """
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


class Slurm:
    """Runs Slurm's commands against a cluster that `started_slurm` has started."""

    def __init__(self, nsenter: list[str], environment: dict[str, str]) -> None:
        self._nsenter = nsenter
        self._environment = environment

    def run(self, *words: str, cwd: Path | None = None) -> str:
        """Runs a command, and returns its output."""
        result = subprocess.run(
            [*self._nsenter, *words], env=self._environment, cwd=cwd, capture_output=True, text=True
        )
        return result.stdout

    def time_jobs(self, directory: Path, script: str, submit_command: str) -> float:
        """Returns the seconds from a shell command that submits job.sh until no job is left."""
        (directory / "job.sh").write_text(script)
        began = time.perf_counter()
        self.run("sh", "-c", submit_command, cwd=directory)
        while self.run("squeue", "--noheader"):
            time.sleep(0.1)
        return time.perf_counter() - began


def what_is_missing() -> str:
    """Returns what this machine lacks for running both systems, or "" if it lacks nothing."""
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    if os.geteuid() != 0:
        return "root"
    if not all(shutil.which(program, path=PATH) for program in programs):
        return "Debian's munge, slurmctld, slurmd and slurm-client"
    return "" if importlib.util.find_spec("hyperqueue") else "hyperqueue from PyPI"


def time_hyperqueue(directory: Path, script: str, count: int, slots: int) -> float:
    """Returns the seconds that HyperQueue takes to run a script `count` times."""
    (directory / "job.sh").write_text(script)
    environment = os.environ | {"HOME": str(directory), "TMPDIR": str(directory)}
    with _private_network() as nsenter:
        command = [*nsenter, sys.executable, "-c", _HYPERQUEUE_PROGRAM, str(count), str(slots)]
        result = subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, check=True
        )
    return float(result.stdout.split()[-1])


@contextmanager
def started_slurm(slots: int) -> Iterator[Slurm]:
    """Starts a Slurm cluster of one node, and stops it afterwards."""
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-bench-"))
        os.chmod(directory, 0o755)
        config = Path(directory, "slurm.conf")
        config.write_text(_SLURM_CONF.format(directory=directory, slots=slots))
        environment = {"PATH": PATH, "SLURM_CONF": str(config)}
        nsenter = stack.enter_context(_private_network())
        slurm = Slurm(nsenter, environment)
        slurm.run("mungekey", "--create", f"--keyfile={directory}/key")
        munged = [
            "munged",
            "--foreground",
            "--num-threads=10",
            f"--socket={directory}/munge",
            f"--key-file={directory}/key",
            f"--pid-file={directory}/pid",
            f"--seed-file={directory}/seed",
        ]
        for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            daemon = subprocess.Popen(
                [*nsenter, *command],
                env=environment,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)
            wait_until(Path(directory, "munge").exists, "munged")
        wait_until(lambda: slurm.run("sinfo", "-ho%t") == "idle\n", "Slurm's node")
        yield slurm


@contextmanager
def _private_network() -> Iterator[list[str]]:
    """Makes a network namespace, and yields the prefix that runs a command inside it."""
    # With 127.0.0.1 alone, Slurm's look-ups find no address.
    setup = "ip link set lo up; ip address add 127.0.0.2/8 dev lo; hostname localhost"
    script = f"PATH={PATH}; {setup}; echo ready; exec cat"
    with hold_namespaces("--net", "--uts", "sh", "-c", script) as process:
        yield ["nsenter", f"--target={process.pid}", "--net", "--uts"]
