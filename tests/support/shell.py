"""Running the installed commands, and waiting for what they bring about."""

import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from torsion.system import cgroups, processes

COMMANDS = Path(sys.executable).parent
PROGRAMS = Path(__file__).with_name("programs")
HOST = os.uname().nodename
PATIENCE_S = int(os.environ.get("TORSION_TEST_PATIENCE", 120))


def python_program(name):
    """Returns the words that run a program of tests/support/programs, on any test host."""
    return sys.executable, PROGRAMS / name


def wait_until(condition, what="the condition"):
    """Waits until the condition returns a true value, and returns that value."""
    began = time.monotonic()
    while True:
        checked_at = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now < began + PATIENCE_S, f"timed out waiting for {what}"
        # A check often runs a command, which competes for the processor with the awaited work.
        # So the pause grows with the time waited, and with the time that a check takes.
        time.sleep(max(0.02, min(0.4, (now - began) / 2, 40 * (now - checked_at))))


def find_processes(is_ours):
    """Returns the live processes for whose directory in /proc `is_ours` is true."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(psutil.Error, OSError):
            if is_ours(f"/proc/{pid}") and is_alive(process := psutil.Process(int(pid))):
                found.append(process)
    return found


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_stopped(process):
    """Returns whether the process is stopped, or is a shell in vfork whose child is stopped."""
    if (status := process.status()) == psutil.STATUS_DISK_SLEEP:
        with suppress(psutil.NoSuchProcess):
            return {child.status() for child in process.children()} == {psutil.STATUS_STOPPED}
    return status == psutil.STATUS_STOPPED


def number_of(job_id):
    return int(re.match(r"\d+", job_id)[0])


class Shell:
    """A user who runs Torsion's commands. `work` is their directory, as the test sees it."""

    # The words before each command, which take it to another host or user.
    prefix = ()
    # A `ForkedCommands`, which conftest.py sets for each test. Without one, every program starts
    # from its file, as the benchmarks need.
    forks = None

    def __init__(self, work, variables):
        self.work, self.variables = work, variables
        self._spawned = []

    def spawn(self, *words, env=None, **options):
        """Starts a command without waiting for it. `close` kills it if it is still running."""
        defaults = {
            "cwd": self.work,
            "umask": 0o022,
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        process = subprocess.Popen(
            list(map(os.fsdecode, (*self.prefix, *words))),
            env=self.variables | (env or {}),
            encoding="utf-8",
            errors="surrogateescape",
            **(defaults | options),
        )
        self._spawned.append(process)
        return process

    def run(self, *words, stdin="", **options):
        """Runs a command, which may fail but must not crash, and returns its result."""
        result = self._execute(words, stdin, options)
        assert "Traceback" not in result.stderr and "internal error" not in result.stderr, result
        return result

    def _execute(self, words, stdin, options):
        if self.forks and options.keys() <= {"env"} and (place := self._place_for_fork()):
            variables = self.variables | (options.get("env") or {})
            if result := self.forks.run(words, stdin, variables, **place):
                return result
        process = self.spawn(*words, stdin=subprocess.PIPE, **options)
        output, errors = process.communicate(stdin, timeout=4 * PATIENCE_S)
        self._spawned.remove(process)
        return subprocess.CompletedProcess(words, process.returncode, output, errors)

    def _place_for_fork(self):
        """Returns where a forked command must go to match `prefix`, or None if it cannot."""
        return None if self.prefix else {"directory": self.work}

    def ok(self, *words, **options):
        """Runs a command that must succeed, and returns its output."""
        result = self.run(*words, **options)
        assert result.returncode == 0, result
        return result.stdout

    def up(self, *words, **options):
        return self.ok("torsion", "up", *words, **options)

    def qmgr(self, command):
        return self.ok("qmgr", "-c", command)

    def qsub(self, script, *words, **options):
        return self.ok("qsub", *words, stdin=script, **options).strip()

    def torsion(self, *words, **options):
        """Runs a subcommand that must succeed, and returns its output without the last line end."""
        return self.ok("torsion", *words, **options).removesuffix("\n")

    def output_of(self, script, *words, **options):
        """Runs a job that must succeed, and returns its output."""
        path = self.work / f"output-{time.monotonic_ns()}"
        target = path.name if self.prefix else path
        result = self.run("qsub", "-W", "block=true", "-o", target, *words, stdin=script, **options)
        output = path.read_text(errors="surrogateescape") if path.exists() else None
        assert result.returncode == 0 and output is not None, (result, output)
        return output

    def jobs(self, *words):
        """Returns each listed job's attributes, by job id."""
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
        """Returns the state letter of each row of qstat's table."""
        return "".join(line.split()[4] for line in self.ok("qstat", *words).splitlines()[2:])

    def wait_for(self, job_id, state="C"):
        wait_until(lambda: self.states(job_id) == state, f"{job_id} to be {state}")
        return self.job(job_id)

    def process_in(self, name):
        """Returns the process whose pid a job writes to this file."""
        path = self.work / name
        wait_until(lambda: path.exists() and path.read_text().endswith("\n"), name)
        return psutil.Process(int(path.read_text()))

    def start_gated(self, *words, then="", before=""):
        """Starts a job that runs until `open_gate`, and returns its id and its shell's process."""
        name = f"pid-{time.monotonic_ns()}"
        script = (
            f'#!/bin/sh\ncd "$PBS_O_WORKDIR"\n{before}\necho $$ > {name}\n'
            f"until [ -e gate ]; do sleep 0.05; done\n{then}\n"
        )
        return self.qsub(script, *words), self.process_in(name)

    def open_gate(self):
        (self.work / "gate").touch()

    def close(self):
        for process in self._spawned:
            with process:
                process.kill()


def kill_all(find):
    """Kills the processes that `find` returns, until it returns none."""

    def all_gone():
        survivors = find()
        for process in survivors:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return not survivors

    wait_until(all_gone, "the processes to die")


def remove_cgroups(prefix):
    """Removes the cgroups that a cluster's runs have left behind."""
    own = cgroups.own_groups()
    layout = cgroups.CgroupLayout(prefix, *(own.get(name, "") for name in ("memory", "cpuset", "")))

    def all_gone():
        """Ignores the groups of live shepherds, as another test's host may have this name."""
        cgroups.tidy(layout)
        names = [
            group.name
            for directory in layout.directories()
            for group in Path(directory).glob(f"{prefix}-*")
        ]
        return all(processes.find(*map(int, name.split("-")[2:])) for name in names)

    wait_until(all_gone, "the cgroups to go")


def check_no_faults(home):
    """Checks that no log in this state directory has a traceback."""
    for path in (*home.glob("*_logs/*"), *home.glob("mom_priv/shepherds.err")):
        assert "Traceback" not in path.read_text(), path.read_text()
