"""A throwaway personal cluster with default settings."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

COMMANDS = Path(sys.executable).parent
TRUE_JOB = "#!/bin/sh\ntrue\n"


class Cluster:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.home = scratch / "home"
        self.variables = os.environ | {"TORSION_HOME": str(self.home)}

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
def cluster(slots: int) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="torsion-bench-") as scratch:
        started = Cluster(Path(scratch))
        try:
            started.run("torsion", "up", "--slots", str(slots))
            yield started
        finally:
            started.run("torsion", "down", "--kill-jobs")
