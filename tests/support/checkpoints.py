"""CRIU for tests, and jobs whose output shows any gap or repeat."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.support.shell import wait_until

CYCLES = int(os.environ.get("TORSION_CYCLES", 30))
_FETCHED_CRIU_DIRECTORY = (Path(__file__).parents[2] / ".criu/bin").resolve()

# This prints at least 100 primes, and continues until the file `gate` exists. It then exits with 7.
SIEVE = f"""#!{sys.executable} -Su
import itertools, os, time
composites, found = {{}}, 0
for number in itertools.count(2):
    if number in composites:
        for prime in composites.pop(number):
            composites.setdefault(number + prime, []).append(prime)
        continue
    composites[number * number], found = [number], found + 1
    os.write(1, b"%d\\n" % number)
    time.sleep(0.002)
    if found >= 100 and os.path.exists(os.environ["PBS_O_WORKDIR"] + "/gate"):
        raise SystemExit(7)
"""
# This counts until the file `gate` exists.
COUNTER = """cd "$PBS_O_WORKDIR"; n=0
until [ -e gate ]; do echo $((n += 1)); sleep 0.02; done
"""
# This counts too, but on USR1 it saves its own state and exits.
SAVING_COUNTER = """cd "$PBS_O_WORKDIR"; n=0
[ -z "$TORSION_RESTART_COUNT" ] || n=$(cat "$TMPDIR/state")
trap 'leaving=yes' USR1
until [ -e gate ]; do
    if [ "$leaving" ]; then echo $n > "$TMPDIR/state"; exit 85; fi
    echo $((n += 1)); sleep 0.02
done
"""


@cache
def working_criu():
    """Returns the path of a CRIU that works on this machine, or None."""
    path = f"{_FETCHED_CRIU_DIRECTORY}:{os.environ['PATH']}:/usr/sbin"
    program = shutil.which("criu", path=path) if os.geteuid() == 0 else None
    if program and subprocess.run([program, "check"], capture_output=True).returncode == 0:
        return program
    return None


def need_criu():
    return working_criu() or pytest.skip("needs root and a working criu; see `make criu`")


def add_criu_node(network, name, **options):
    """Adds a node that has CRIU, and lets root submit.

    Root may lack a capability that CRIU needs for other users' jobs.
    """
    programs = Path(need_criu()).parent
    host = network.add_host(name, **options)
    host.root.variables["PATH"] += f":{programs}"
    network.join(host, "--slots", "4")
    network.set("acl_roots = root@head")
    return host


class Criu:
    """The real CRIU, behind a wrapper in `directory` that can stall it at a given stage."""

    def __init__(self, directory):
        program = need_criu()
        self.directory = directory
        directory.mkdir()
        scripts = {
            "criu": f'exec {program} "$@" $(cat {directory}/options 2>/dev/null)',
            "stall": f'[ ! -p "{directory}/$CRTOOLS_SCRIPT_ACTION" ] || '
            f'{{ : >{directory}/stalled; read -r _ <"{directory}/$CRTOOLS_SCRIPT_ACTION"; }}; true',
        }
        for name, text in scripts.items():
            (directory / name).write_text(f"#!/bin/sh\n{text}\n")
            (directory / name).chmod(0o755)

    def stall_at(self, stage):
        """Makes CRIU wait at a stage, such as `post-dump`, until `end_stall`."""
        self._pipe = self.directory / stage
        os.mkfifo(self._pipe)
        self._writer = os.open(self._pipe, os.O_RDWR)
        (self.directory / "options").write_text(f"--action-script {self.directory}/stall")

    def await_stall(self):
        wait_until((self.directory / "stalled").exists, "criu to stall")

    def end_stall(self):
        for name in ("options", "stalled"):
            (self.directory / name).unlink(missing_ok=True)
        os.write(self._writer, b"\n")
        self._pipe.unlink()


def primes(count):
    found, number = [], 1
    while len(found) < count:
        number += 1
        if all(number % divisor for divisor in range(2, int(number**0.5) + 1)):
            found.append(number)
    return found


def numbers_in(path):
    return [int(word) for word in path.read_text().split()] if path.exists() else []


class Logs:
    """Stands for a job's output file, which may be in the spool."""

    def __init__(self, shell, job_id):
        self._shell, self.name = shell, job_id

    def exists(self):
        return True

    def read_text(self):
        return self._shell.run("torsion", "logs", self.name).stdout


def await_growth(output):
    """Waits until the output, which is a path or a `Logs`, has grown."""

    def size():
        return len(output.read_text()) if output.exists() else 0

    before = size()
    wait_until(lambda: size() > before, f"{output.name} to grow")


def assert_counts_up(path):
    numbers = numbers_in(path)
    assert numbers
    assert numbers == list(range(1, len(numbers) + 1))


def image_of(job):
    return Path(job["checkpoint_dir"], job["checkpoint_name"])


def refusal_of(shell, *words):
    """Runs a command that must fail, and returns its error output."""
    result = shell.run(*words)
    assert result.returncode, result
    return result.stderr


def failed_restart(shell, job_id):
    """Releases a job whose restart must fail, and returns why it is held again."""
    shell.ok("qrls", job_id)
    job = shell.wait_for(job_id, "H")
    assert job["checkpoint_restart_status"].startswith("Failure")
    return job["comment"]


def restart(shell, job_id, output):
    """Releases a job, and returns once the job is writing output again."""
    shell.ok("qrls", job_id)
    wait_until(lambda: "session_id" in shell.job(job_id), "the restart")
    await_growth(output)
