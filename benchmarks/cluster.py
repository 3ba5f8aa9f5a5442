"""Starts the temporary clusters that the benchmarks measure. They have the default settings."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.hosts import USERS, Network
from torsion import Client
from torsion.client.session import Session
from torsion.daemon import pid_lock
from torsion.state_directory import StateDirectory

BIN_DIR = Path(sys.executable).parent
TRUE_JOB = "#!/bin/sh\ntrue\n"
LONG_JOB = "#!/bin/sh\nsleep 1800\n"
ONE_SECOND_JOB = "#!/bin/sh\nsleep 1\n"


class BenchCluster:
    """Runs commands against a cluster whose state directory is inside a scratch directory."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.state_path = scratch / "home"
        self.state_dir = StateDirectory(str(self.state_path))
        self.environment = os.environ | {"TORSION_HOME": str(self.state_path), "TORSION_SYSLOG": ""}

    def server_process(self) -> psutil.Process:
        return psutil.Process(pid_lock.holder(self.state_dir.server_lock))

    def mom_process(self) -> psutil.Process:
        return psutil.Process(pid_lock.holder(self.state_dir.mom_lock))

    def client(self) -> Client:
        return Client(self.state_path, patience_s=120)

    def session(self) -> Session:
        """Returns a connection of the kind that the commands use."""
        return Session(self.state_dir)

    def new_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def write(self, name: str, text: str) -> None:
        (self.scratch / name).write_text(text)

    def run(self, *words: str | Path, cwd: Path | None = None) -> float:
        """Runs one of the installation's programs, and returns how many seconds it took."""
        command = [BIN_DIR / words[0], *words[1:]]
        began = time.perf_counter()
        subprocess.run(
            command,
            env=self.environment,
            cwd=cwd or self.scratch,
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return time.perf_counter() - began


class SharedBenchCluster(BenchCluster):
    """A server and a node on separate hosts, and a user whose home directory is on both."""

    def __init__(self, network: Network) -> None:
        super().__init__(network.alice.work)
        self._user = network.alice
        self.containment = network.node("n1")["containment"]

    def new_directory(self) -> Path:
        directory = super().new_directory()
        os.chown(directory, USERS["alice"], -1)
        return directory

    def run(self, *words: str | Path, cwd: Path | None = None) -> float:
        began = time.perf_counter()
        self._user.ok("env", "-C", (cwd or self.scratch).relative_to(self.scratch), *words)
        return time.perf_counter() - began


@contextmanager
def scratch_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="torsion-bench-") as path:
        yield Path(path)


@contextmanager
def personal_cluster(slots: int, *, kills_jobs: bool = True) -> Iterator[BenchCluster]:
    """Starts a server and a node with `torsion up`, and stops them afterwards."""
    with scratch_directory() as scratch:
        cluster = BenchCluster(scratch)
        try:
            cluster.run("torsion", "up", "--slots", str(slots))
            # The systems that Torsion is compared with start no login shell either.
            cluster.run("qmgr", "-c", "set server login_shell = never")
            yield cluster
        finally:
            options = ["--kill-jobs"] if kills_jobs else []
            cluster.run("torsion", "down", *options)


@contextmanager
def shared_cluster(slots: int) -> Iterator[SharedBenchCluster]:
    """Starts a cluster whose hosts are namespaces, which needs root."""
    with scratch_directory() as scratch:
        network = Network(scratch)
        try:
            network.start()
            network.add_node("n1", slots=slots)
            network.set("login_shell = never")
            yield SharedBenchCluster(network)
        finally:
            network.destroy()
