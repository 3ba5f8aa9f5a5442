"""Starts the site that the cases run on: a server, a real node, emulated nodes and a web server."""

import os
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Unpack

import psutil

from benchmarks.cluster import BIN_DIR, BenchCluster
from benchmarks.many_hosts import emulated_cluster, wait_for_nodes
from tests.support.shell import number_of, wait_until
from torsion import JobRequest
from torsion.client.submit.api_request import JobFields

# An emulated node takes a script's first word for its duration in seconds. A real shell fails to
# run that word as a command, and goes on.
LONG_SCRIPT = "7000 2>/dev/null\ntrap 'exit 85' USR1\nsleep 7000 &\nwait\n"
SHORT_SCRIPT = "0 2>/dev/null\necho done\n"
# A reservation of every node begins in five hours, so jobs with this walltime wait beside free
# slots, whatever becomes of the other jobs. That is when the scheduler has the most to do.
WAITING_WALLTIME_S = 10 * 3600
_RESERVED_FROM = "+5:00:00"
RUNNING_WALLTIME_S = 7200


class CaseFailed(Exception):
    """A case, or a command that prepares for it, did not do its work."""


def waiting_job(extra_s: int = 0, **fields: Unpack[JobFields]) -> JobRequest:
    """Returns a job whose walltime is too long for it to start."""
    return JobRequest(LONG_SCRIPT, resources={"walltime": WAITING_WALLTIME_S + extra_s}, **fields)


class Site:
    """A running cluster, with the jobs and files that the cases refer to."""

    def __init__(self, head: BenchCluster, emulated_node_count: int) -> None:
        self.head = head
        self.client = head.client()
        # The values of the placeholders in the cases. Each dimension replaces some of them.
        self.placeholders = {"queue": "batch", "queues": "batch", "node": "e0000", "nodes": "e0000"}
        self.web: psutil.Process
        self.web_address = ""
        self.web_token = ""
        self._node_count = emulated_node_count + 1

    def shell(self, commands: str) -> str:
        """Runs commands that are not measured, and returns what they print."""
        result = subprocess.run(
            ["sh", "-e"],
            input=commands,
            env=self.environment(),
            cwd=self.head.scratch,
            capture_output=True,
            text=True,
        )
        if result.returncode:
            raise CaseFailed(f"`{commands[:200]}` failed: {result.stderr[-1000:]}")
        return result.stdout.strip()

    def environment(self) -> dict[str, str]:
        path = f"{BIN_DIR}{os.pathsep}{os.environ['PATH']}"
        return self.head.environment | {"PATH": path, "TORSION_RETRY_SECONDS": "120"}

    def submit(self, jobs: list[JobRequest]) -> list[str]:
        """Submits jobs, and returns their ids without the server's name, to keep commands short."""
        for job in jobs:
            job.work_dir = str(self.head.scratch)
        return [job_id.partition(".")[0] for job_id in self.client.submit_many(jobs)]

    def new_waiting_job(self) -> str:
        return self.submit([waiting_job()])[0]

    def new_running_job(self) -> str:
        resources = {"walltime": RUNNING_WALLTIME_S, "nodes": "real"}
        options = ["-c", "signal=USR1", "-r", "y"]
        (job_id,) = self.submit([JobRequest(LONG_SCRIPT, resources=resources, options=options)])
        wait_until(lambda: "session_id" in self.shell(f"qstat -f {job_id}"), "a job to start")
        return job_id

    def wait_for_nodes(self) -> None:
        wait_for_nodes(self.head, self._node_count)

    def prepare_for_cases(self) -> None:
        """Adds the settings, files and jobs that the cases need in every dimension."""
        self.shell("qmgr -c 'set server login_shell = never, keep_completed = 7200'")
        self.shell("qmgr -c 'create queue other queue_type = e, enabled = true, started = true'")
        self.shell(f"setres -n ahead -s {_RESERVED_FROM} -d 1:00:00 ALL")
        self.head.write("long.sh", f"#PBS -l walltime={WAITING_WALLTIME_S}\n{LONG_SCRIPT}")
        self.head.write("short.sh", f"#PBS -l walltime=60,nodes=real\n{SHORT_SCRIPT}")
        self.head.write("maui.cfg", "BACKFILLPOLICY FIRSTFIT\n")
        self.head.write("site.qmgr", "set server kill_delay = 2\n")
        self.head.write("node_file", "real\n")
        finished = self.shell("qsub short.sh")
        self.client.wait(finished)
        waiting, probed, array = self.submit(
            [waiting_job(), waiting_job(), waiting_job(array="1-10")]
        )
        self.placeholders |= {
            "finished": str(number_of(finished)),
            "running": self.new_running_job(),
            "probed": probed,
            "waiting": waiting,
            "many": waiting,
            "array": array,
        }

    def quoted_placeholders(self) -> dict[str, str]:
        return {name: shlex.join(words.split()) for name, words in self.placeholders.items()}


@contextmanager
def started_site(emulated_node_count: int) -> Iterator[Site]:
    with ExitStack() as stack:
        head = stack.enter_context(emulated_cluster(emulated_node_count))
        site = Site(head, emulated_node_count)
        stack.enter_context(site.client)
        node = BenchCluster(head.new_directory())
        node.scratch.chmod(0o755)
        stack.callback(node.run, "torsion", "down", "--kill-jobs")
        node.run("torsion", "join", site.shell("torsion token"), "--name", "real", "--slots", "8")
        site.wait_for_nodes()
        site.prepare_for_cases()
        stack.enter_context(_serving_web(site))
        yield site


@contextmanager
def _serving_web(site: Site) -> Iterator[None]:
    site.web_token = site.client.make_token(24 * 3600)
    command = [BIN_DIR / "torsion", "web", "--port", "0", "--no-link"]
    with subprocess.Popen(
        command, env=site.environment(), stdout=subprocess.PIPE, text=True
    ) as web:
        try:
            site.web = psutil.Process(web.pid)
            site.web_address = web.stdout.readline().partition("http://")[2].partition("/")[0]
            if not site.web_address:
                raise SystemExit("`torsion web` did not start")
            yield
        finally:
            web.terminate()
