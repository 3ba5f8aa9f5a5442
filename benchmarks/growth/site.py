"""The cluster that the cases are measured on: a server, a real node, emulated nodes and the web."""

import os
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Unpack

import psutil

from benchmarks.cluster import COMMANDS, Cluster
from benchmarks.many_hosts import await_nodes, fleet
from tests.support.shell import number_of, wait_until
from torsion import JobRequest
from torsion.client.submit.api_request import JobFields

# An emulated node takes the first word for the job's seconds. A real shell goes on past it.
LONG_SCRIPT = "7000 2>/dev/null\ntrap 'exit 85' USR1\nsleep 7000 &\nwait\n"
SHORT_SCRIPT = "0 2>/dev/null\necho done\n"
# A reservation of every node begins in five hours, so jobs with this walltime wait beside free
# slots, whatever becomes of the other jobs. That is when scheduling has the most to do.
WAITING_S = 10 * 3600
_RESERVED_FROM = "+5:00:00"
RUNNING_S = 7200


def waiting_job(more_s: int = 0, **fields: Unpack[JobFields]) -> JobRequest:
    return JobRequest(LONG_SCRIPT, resources={"walltime": WAITING_S + more_s}, **fields)


class Site:
    """`names` has the values of the placeholders in the cases. A dimension replaces some."""

    def __init__(self, head: Cluster, emulated_nodes: int) -> None:
        self.head, self.emulated_nodes = head, emulated_nodes
        self.client = head.client()
        self.names = {"queue": "batch", "queues": "batch", "node": "e0000", "nodes": "e0000"}
        self.web: psutil.Process
        self.web_address = self.web_token = ""

    def shell(self, line: str) -> str:
        """Runs commands that are not measured, and returns what they print."""
        done = subprocess.run(
            ["sh", "-e"],
            input=line,
            env=self.variables(),
            cwd=self.head.scratch,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"`{line[:200]}` failed: {done.stderr[-1000:]}")
        return done.stdout.strip()

    def variables(self) -> dict[str, str]:
        path = f"{COMMANDS}{os.pathsep}{os.environ['PATH']}"
        return self.head.variables | {"PATH": path, "TORSION_RETRY_SECONDS": "120"}

    def write(self, name: str, text: str) -> None:
        (self.head.scratch / name).write_text(text)

    def submit(self, jobs: list[JobRequest]) -> list[str]:
        """Returns short ids, so that many fit on a command line."""
        for job in jobs:
            job.work_dir = str(self.head.scratch)
        return [job_id.partition(".")[0] for job_id in self.client.submit_many(jobs)]

    def new_waiting(self) -> str:
        return self.submit([waiting_job()])[0]

    def new_running(self) -> str:
        resources = {"walltime": RUNNING_S, "nodes": "real"}
        options = ["-c", "signal=USR1", "-r", "y"]
        (job_id,) = self.submit([JobRequest(LONG_SCRIPT, resources=resources, options=options)])
        wait_until(lambda: "session_id" in self.shell(f"qstat -f {job_id}"), "a job to start")
        return job_id

    def await_nodes(self) -> None:
        await_nodes(self.head, self.emulated_nodes + 1)

    def add_common_things(self) -> None:
        """What the cases need along every dimension."""
        self.shell("qmgr -c 'set server login_shell = never, keep_completed = 7200'")
        self.shell("qmgr -c 'create queue other queue_type = e, enabled = true, started = true'")
        self.shell(f"setres -n ahead -s {_RESERVED_FROM} -d 1:00:00 ALL")
        self.write("long.sh", f"#PBS -l walltime={WAITING_S}\n{LONG_SCRIPT}")
        self.write("short.sh", f"#PBS -l walltime=60,nodes=real\n{SHORT_SCRIPT}")
        self.write("maui.cfg", "BACKFILLPOLICY FIRSTFIT\n")
        self.write("site.qmgr", "set server kill_delay = 2\n")
        self.write("node_file", "real\n")
        finished = self.shell("qsub short.sh")
        self.client.wait(finished)
        waiting, probed, array = self.submit(
            [waiting_job(), waiting_job(), waiting_job(array="1-10")]
        )
        self.names |= {
            "finished": str(number_of(finished)),
            "running": self.new_running(),
            "probed": probed,
            "waiting": waiting,
            "many": waiting,
            "array": array,
        }

    def quoted_names(self) -> dict[str, str]:
        return {name: shlex.join(words.split()) for name, words in self.names.items()}


@contextmanager
def site(emulated_nodes: int) -> Iterator[Site]:
    with ExitStack() as stack:
        head = stack.enter_context(fleet(emulated_nodes))
        made = Site(head, emulated_nodes)
        stack.enter_context(made.client)
        node = Cluster(head.folder())
        node.scratch.chmod(0o755)
        stack.callback(node.run, "torsion", "down", "--kill-jobs")
        node.run("torsion", "join", made.shell("torsion token"), "--name", "real", "--slots", "8")
        made.await_nodes()
        made.add_common_things()
        stack.enter_context(_serving_web(made))
        yield made


@contextmanager
def _serving_web(made: Site) -> Iterator[None]:
    made.web_token = made.client.make_token(24 * 3600)
    words = [COMMANDS / "torsion", "web", "--port", "0", "--no-link"]
    with subprocess.Popen(words, env=made.variables(), stdout=subprocess.PIPE, text=True) as web:
        try:
            made.web = psutil.Process(web.pid)
            made.web_address = web.stdout.readline().partition("http://")[2].partition("/")[0]
            if not made.web_address:
                raise SystemExit("`torsion web` did not start")
            yield
        finally:
            web.terminate()
