"""Measures the CPU time and memory of a client, and the server's CPU time and stalls."""

import ctypes
import http.client
import re
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from benchmarks.growth.site import CaseFailed, Site
from torsion.client.session import Session

_PROBE_EVERY_S = 0.01
_WINDOW_S = 0.025
# The server has finished its work when it wants less than this share of a core.
_QUIET_SHARE = 0.5
_MAX_SETTLING_S = 120
# This small program starts each command and prints its usage. A process inherits the peak memory
# of its parent, so the benchmark's own large process cannot be the parent.
_LAUNCHER = """
import os, sys
words = ["env", *sys.stdin.read().split("\\0")]
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
pid = os.posix_spawnp("env", words, os.environ, file_actions=quiet)
_, status, usage = os.wait4(pid, 0)
print(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


class ClientCost(NamedTuple):
    cpu_s: float
    memory_mb: float


def cpu_s(pid: int) -> float:
    """Returns a process's CPU time to the nanosecond. psutil counts only hundredths of a second."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ProcessLookupError(pid)
    return time.clock_gettime(clock.value)


def _run_queue_wait_s(thread: int | str) -> float:
    """Returns for how long a thread has been ready to run while all the CPUs were taken."""
    return int(Path(f"/proc/{thread}/schedstat").read_text().split()[1]) / 1e9


def wait_until_quiet(pid: int) -> None:
    """Waits for the work that a server does after it has answered."""

    def wanted_cpu_s() -> float:
        return cpu_s(pid) + _run_queue_wait_s(pid)

    deadline = time.monotonic() + _MAX_SETTLING_S
    while time.monotonic() < deadline:
        began = time.monotonic()
        before_s = wanted_cpu_s()
        time.sleep(_WINDOW_S)
        wanted_s = wanted_cpu_s() - before_s
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
        if state == "S" and wanted_s < _QUIET_SHARE * (time.monotonic() - began):
            return
    raise CaseFailed(f"the server is still busy after {_MAX_SETTLING_S} s")


@contextmanager
def probing(site: Site, server_pid: int) -> Iterator[list[float]]:
    """Repeats the request of `qstat ID` in a thread, and collects how long each answer took.

    The time for which the server or this thread waited for a CPU is left out, because the
    benchmark's own clients and emulated nodes cause it.
    """
    request = {"type": "listjobs", "target": site.placeholders["probed"]}
    waits_s: list[float] = []
    failures: list[Exception] = []
    finished = threading.Event()

    def time_without_cpu_waits_s() -> float:
        return time.monotonic() - _run_queue_wait_s(server_pid) - _run_queue_wait_s("thread-self")

    def probe() -> None:
        try:
            while True:
                began = time_without_cpu_waits_s()
                with closing(Session(site.head.state_dir, 600)) as session:
                    session.ask(request)
                waits_s.append(max(0.0, time_without_cpu_waits_s() - began))
                if finished.wait(_PROBE_EVERY_S):
                    return
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=probe)
    thread.start()
    try:
        yield waits_s
    finally:
        finished.set()
        thread.join()
    if failures:
        raise CaseFailed(f"`qstat ID` failed meanwhile: {failures[0]}")


def run_command(site: Site, line: str, statuses: tuple[int, ...]) -> ClientCost:
    """Runs a command line, which must exit with one of the statuses, and returns its cost."""
    result = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _LAUNCHER],
        input="\0".join(shlex.split(line)),
        env=site.environment(),
        cwd=site.head.scratch,
        capture_output=True,
        text=True,
        check=True,
    )
    status, used_s, kilobytes = result.stdout.split()
    if int(status) not in statuses:
        raise CaseFailed(f"it exited with {status}: {result.stderr[-300:].strip()}")
    return ClientCost(float(used_s), int(kilobytes) / 1024)


def run_request(site: Site, line: str, body: str) -> ClientCost:
    """Sends a REST request, and returns its cost to `torsion web`, which is the server's client."""
    method, path = shlex.split(line)
    headers = {"Authorization": f"Bearer {site.web_token}", "Content-Type": "application/json"}
    proc_dir = Path(f"/proc/{site.web.pid}")
    (proc_dir / "clear_refs").write_text("5")  # This resets the process's peak memory.
    before_s = cpu_s(site.web.pid)
    with closing(http.client.HTTPConnection(site.web_address, timeout=600)) as connection:
        connection.request(method, quote(path, "/?=&"), body or None, headers)
        response = connection.getresponse()
        if response.status >= 300:
            raise CaseFailed(f"it answered {response.status}: {response.read()[:300]}")
        if response.getheader("Content-Type", "").startswith("text/event-stream"):
            # A stream never ends, so only its first event is read.
            next(text for text in response if text.startswith(b"data:"))
        else:
            response.read()
    peak = re.search(r"VmHWM:\s*(\d+)", (proc_dir / "status").read_text())
    return ClientCost(cpu_s(site.web.pid) - before_s, int(peak[1]) / 1024)
