"""Measuring the server while a client works, and measuring that client."""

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

from benchmarks.growth.site import Site
from torsion.client.session import Session
from torsion.state_directory import StateDirectory

_PROBE_EVERY_S = 0.01
_WINDOW_S = 0.025
# The server has finished its work when it wants less than this share of a core.
_QUIET_SHARE = 0.5
_LONGEST_SETTLING_S = 120
# A process starts with the peak memory of its parent, so the parent must be a small one.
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
    """Of all its threads, to the nanosecond. psutil counts only hundredths of a second."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ProcessLookupError(pid)
    return time.clock_gettime(clock.value)


def _kept_waiting_s(thread: int | str) -> float:
    """For how long a thread has been ready to run, while all the processors were taken."""
    return int(Path(f"/proc/{thread}/schedstat").read_text().split()[1]) / 1e9


def await_quiet(pid: int) -> None:
    """Waits for the work that a server does after it has answered."""
    give_up_at = time.monotonic() + _LONGEST_SETTLING_S
    while time.monotonic() < give_up_at:
        began, wanted_s = time.monotonic(), cpu_s(pid) + _kept_waiting_s(pid)
        time.sleep(_WINDOW_S)
        wanted_s = cpu_s(pid) + _kept_waiting_s(pid) - wanted_s
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
        if state == "S" and wanted_s < _QUIET_SHARE * (time.monotonic() - began):
            return
    raise RuntimeError(f"the server is still busy after {_LONGEST_SETTLING_S} s")


@contextmanager
def probing(site: Site, pid: int) -> Iterator[list[float]]:
    """Asks what `qstat ID` asks, again and again, and collects how long each answer took.

    The time for which the server or this thread waited for a processor is left out, because the
    benchmark's own clients and emulated nodes cause it.
    """
    request = {"type": "listjobs", "target": site.names["probed"]}
    waits_s: list[float] = []
    failures: list[Exception] = []
    finished = threading.Event()

    def own_time_s() -> float:
        return time.monotonic() - _kept_waiting_s(pid) - _kept_waiting_s("thread-self")

    def probe() -> None:
        try:
            while True:
                began = own_time_s()
                with closing(Session(StateDirectory(str(site.head.home)), 600)) as session:
                    session.ask(request)
                waits_s.append(max(0.0, own_time_s() - began))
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
        raise RuntimeError(f"`qstat ID` failed meanwhile: {failures[0]}")


def run_command(site: Site, line: str, statuses: tuple[int, ...]) -> ClientCost:
    done = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _LAUNCHER],
        input="\0".join(shlex.split(line)),
        env=site.variables(),
        cwd=site.head.scratch,
        capture_output=True,
        text=True,
        check=True,
    )
    status, used_s, kilobytes = done.stdout.split()
    if int(status) not in statuses:
        raise RuntimeError(f"it exited with {status}: {done.stderr[-300:].strip()}")
    return ClientCost(float(used_s), int(kilobytes) / 1024)


def run_request(site: Site, line: str, body: str) -> ClientCost:
    """The server's client is `torsion web`, so that is the process which is measured."""
    method, path = shlex.split(line)
    headers = {"Authorization": f"Bearer {site.web_token}", "Content-Type": "application/json"}
    process = Path(f"/proc/{site.web.pid}")
    (process / "clear_refs").write_text("5")  # This resets its peak memory.
    before_s = cpu_s(site.web.pid)
    with closing(http.client.HTTPConnection(site.web_address, timeout=600)) as connection:
        connection.request(method, quote(path, "/?="), body or None, headers)
        response = connection.getresponse()
        if response.status >= 300:
            raise RuntimeError(f"it answered {response.status}: {response.read()[:300]}")
        if response.getheader("Content-Type", "").startswith("text/event-stream"):
            next(line for line in response if line.startswith(b"data:"))
        else:
            response.read()
    peak = re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())
    return ClientCost(cpu_s(site.web.pid) - before_s, int(peak[1]) / 1024)
