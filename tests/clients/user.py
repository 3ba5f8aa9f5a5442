"""Someone who has the clients in a virtual environment of their own, and a personal cluster."""

import json
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.shell import PATIENCE_S, wait_until

VENV = Path(__file__).parents[2] / ".venv-clients"
PROGRAMS = Path(__file__).with_name("programs")
DELETED, NEVER_RAN = 271, None


class User:
    def __init__(self, cluster):
        self.cluster = cluster
        self.variables = {
            "PATH": f"{VENV}/bin:{cluster.variables['PATH']}",
            "TORSION_TEST_PATIENCE": str(PATIENCE_S),
            # Parsl renames its processes, which would wipe the variables that they are found by.
            "SPT_NOENV": "1",
        }

    def start(self, program, *words, **options):
        return self.cluster.spawn(VENV / "bin" / program, *words, env=self.variables, **options)

    def run(self, script, *words):
        """Runs one of the programs, and returns its report of what the client saw."""
        process = self.start("python", PROGRAMS / script, *words)
        output, errors = process.communicate(timeout=4 * PATIENCE_S)
        assert process.returncode == 0, output + errors
        return json.loads(output.splitlines()[-1])

    def final_statuses(self):
        """Waits until the jobs and the client have ended, and returns each job's exit status."""
        wait_until(lambda: set(self.cluster.states()) == {"C"}, "every job to end")
        wait_until(lambda: not self._processes(), "the client's and the jobs' processes to end")
        return {
            job_id: int(job["exit_status"]) if "exit_status" in job else NEVER_RAN
            for job_id, job in self.cluster.jobs().items()
        }

    def _processes(self):
        found = []
        for process in self.cluster.processes():
            with suppress(psutil.Error, OSError):
                variables = process.environ()
                if "PBS_JOBID" in variables or str(VENV) in variables.get("PATH", ""):
                    found.append(process)
        return found
