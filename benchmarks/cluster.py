"""Throwaway clusters with default settings."""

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
from torsion.daemon import pid_lock
from torsion.state_directory import StateDirectory

COMMANDS = Path(sys.executable).parent
TRUE_JOB = "#!/bin/sh\ntrue\n"


class Cluster:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.home = scratch / "home"
        self.variables = os.environ | {"TORSION_HOME": str(self.home), "TORSION_SYSLOG": ""}

    def daemon(self, name: str = "pbs_server") -> psutil.Process:
        home = StateDirectory(str(self.home))
        return psutil.Process(
            pid_lock.holder(home.server_lock if name == "pbs_server" else home.mom_lock)
        )

    def client(self) -> Client:
        return Client(self.home, patience_s=120)

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def run(self, *words: str | Path, cwd: Path | None = None) -> float:
        """Runs one of the installation's programs, and returns how many seconds it took."""
        command = [COMMANDS / words[0], *words[1:]]
        began = time.perf_counter()
        subprocess.run(
            command,
            env=self.variables,
            cwd=cwd or self.scratch,
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return time.perf_counter() - began


@contextmanager
def cluster(slots: int, *, kills_jobs: bool = True) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="torsion-bench-") as scratch:
        started = Cluster(Path(scratch))
        try:
            started.run("torsion", "up", "--slots", str(slots))
            started.run("qmgr", "-c", "set server login_shell = never")  # As for the peers.
            yield started
        finally:
            started.run("torsion", "down", *["--kill-jobs"] * kills_jobs)


class SharedCluster(Cluster):
    """A server and a node, each a host of its own, and a user whose home both have."""

    def __init__(self, network: Network) -> None:
        super().__init__(network.alice.work)
        self._user = network.alice
        self.containment = network.node("n1")["containment"]

    def folder(self) -> Path:
        os.chown(folder := super().folder(), USERS["alice"], -1)
        return folder

    def run(self, *words: str | Path, cwd: Path | None = None) -> float:
        began = time.perf_counter()
        self._user.ok("env", "-C", (cwd or self.scratch).relative_to(self.scratch), *words)
        return time.perf_counter() - began


@contextmanager
def shared_cluster(slots: int) -> Iterator[SharedCluster]:
    with tempfile.TemporaryDirectory(prefix="torsion-bench-") as scratch:
        network = Network(Path(scratch))
        try:
            network.start()
            network.add_node("n1", slots=slots)
            network.set("login_shell = never")
            yield SharedCluster(network)
        finally:
            network.destroy()
