"""A real personal cluster, driven through the installed commands."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from torsion.daemon import lock
from torsion.home import Home

COMMANDS = Path(sys.executable).parent
HOST = os.uname().nodename
PATIENCE_S = 120


def wait_until(condition, what="the condition"):
    """Returns the condition's first true value."""
    give_up_at = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def number_of(job_id):
    return int(re.match(r"\d+", job_id)[0])


class Cluster:
    def __init__(self, folder, home=None):
        self.work = folder / "work"
        self.user_home = folder / "user"
        self.work.mkdir(parents=True)
        self.user_home.mkdir()
        self.home = Path(home or folder / "state")
        self.paths = Home(str(self.home))
        self.variables = {
            "HOME": str(self.user_home),
            "LANG": "C.UTF-8",
            "PATH": f"{COMMANDS}:/usr/bin:/bin",
            "TORSION_HOME": str(self.home),
        }
        self._spawned = []

    def spawn(self, *words, env=None, **options):
        options = {"cwd": self.work, "umask": 0o022, "stdin": subprocess.DEVNULL} | options
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        process = subprocess.Popen(
            list(map(os.fsdecode, words)),
            env=self.variables | (env or {}),
            encoding="utf-8",
            errors="surrogateescape",
            **options,
        )
        self._spawned.append(process)
        return process

    def run(self, *words, stdin="", **options):
        process = self.spawn(*words, stdin=subprocess.PIPE, **options)
        output, errors = process.communicate(stdin, timeout=4 * PATIENCE_S)
        self._spawned.remove(process)
        assert "Traceback" not in errors
        assert "internal error" not in errors
        return subprocess.CompletedProcess(words, process.returncode, output, errors)

    def ok(self, *words, **options):
        result = self.run(*words, **options)
        assert result.returncode == 0, result
        return result.stdout

    def up(self, *words, **options):
        return self.ok("torsion", "up", *words, **options)

    def qmgr(self, command):
        return self.ok("qmgr", "-c", command)

    def qsub(self, script, *words, **options):
        return self.ok("qsub", *words, stdin=script, **options).strip()

    def output_of(self, script, *words, **options):
        """Runs a job that must succeed."""
        path = self.work / f"output-{time.monotonic_ns()}"
        result = self.run("qsub", "-W", "block=true", "-o", path, *words, stdin=script, **options)
        assert result.returncode == 0, result
        return path.read_text(errors="surrogateescape")

    def jobs(self, *words):
        """Attributes by job id."""
        found = {}
        for line in self.ok("qstat", "-f", "-1", *words).splitlines():
            if line.startswith("Job Id: "):
                attributes = found[line.removeprefix("Job Id: ")] = {}
            elif line:
                name, _, value = line.strip().partition(" = ")
                attributes[name] = value
        return found

    def job(self, job_id):
        (attributes,) = self.jobs(job_id).values()
        return attributes

    def states(self, *words):
        """One letter for each row of the table."""
        return "".join(line.split()[4] for line in self.ok("qstat", *words).splitlines()[2:])

    def wait_for(self, job_id, state="C"):
        wait_until(lambda: self.states(job_id) == state, f"{job_id} to be {state}")
        return self.job(job_id)

    def process_in(self, name):
        """The process whose pid a job writes to this file."""
        path = self.work / name
        wait_until(lambda: path.exists() and path.read_text().endswith("\n"), name)
        return psutil.Process(int(path.read_text()))

    def start_gated(self, *words, then="", before=""):
        """A job that runs until `open_gate`. Returns its id and its shell."""
        name = f"pid-{time.monotonic_ns()}"
        script = (
            f'#!/bin/sh\ncd "$PBS_O_WORKDIR"\n{before}\necho $$ > {name}\n'
            f"until [ -e gate ]; do sleep 0.05; done\n{then}\n"
        )
        return self.qsub(script, *words), self.process_in(name)

    def open_gate(self):
        (self.work / "gate").touch()

    def daemon(self, name):
        pid = lock.holder(self.paths.server_lock if name == "pbs_server" else self.paths.mom_lock)
        return pid and psutil.Process(pid)

    def kill(self, name):
        daemon = self.daemon(name)
        daemon.kill()
        wait_until(lambda: not is_alive(daemon) and not self.daemon(name), f"{name} to die")

    def accounting(self, kind=None):
        """Each record's type, job id and fields."""
        records = []
        for path in sorted(Path(self.paths.accounting).iterdir()):
            for line in path.read_text().splitlines():
                _, letter, job_id, message = line.split(";", 3)
                if kind in (None, letter):
                    fields = dict(word.split("=", 1) for word in message.split())
                    records.append((letter, job_id, fields))
        return records

    def processes(self):
        """Every live process that this cluster started: they all inherit its TORSION_HOME."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get("TORSION_HOME") == str(self.home) and is_alive(process):
                    found.append(process)
        return found

    def destroy(self):
        def all_gone():
            survivors = self.processes()
            for process in survivors:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
            return not survivors

        wait_until(all_gone, "the cluster's processes to die")
        for process in self._spawned:
            with process:
                process.kill()

    def check_no_faults(self):
        for path in (*self.home.glob("*_logs/*"), *self.home.glob("mom_priv/shepherds.err")):
            assert "Traceback" not in path.read_text(), path.read_text()
