"""Finding, signalling and naming processes.

A pid can be reused at any time, so a process is always identified by its pid and its start time.
"""

import ctypes
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

# The names of Torsion's own processes on a node, as `ps` shows them. pbs_mom recognises all but
# the fork server by name, even those of an earlier release, so these names must not change.
FORK_SERVER_NAME = b"pbs_forkserver"
SHEPHERD_NAME = b"pbs_shepherd"
EXECUTOR_NAME = b"pbs_deputy"
TASK_SERVER_NAME = b"pbs_keeper"
CHECKPOINT_WORKER_NAME = b"pbs_clerk"

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_KB = os.sysconf("SC_PAGE_SIZE") // 1024
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None, use_errno=True).prctl
_INITIAL_CPUS = os.sched_getaffinity(0)
_pinned_to: list[int] = []


class Process(NamedTuple):
    """One process, as /proc/PID/stat described it at one moment."""

    pid: int
    start_ticks: int  # Since the boot.
    parent: int
    group: int  # The id of its process group.
    name: bytes
    state: bytes  # As in `ps`: R is running, D is waiting in the kernel, T is stopped.
    threads: int
    cpu_ticks: int  # Including the time of the children that it has waited for.
    resident_kb: int
    virtual_kb: int

    @property
    def is_helper(self) -> bool:
        """Whether it is one of Torsion's processes within a run, and not the job's own.

        A job can give its processes any name, so use this only for counting.
        """
        return self.name in (EXECUTOR_NAME, TASK_SERVER_NAME)

    @property
    def dead(self) -> bool:
        """Whether it has exited.

        A process whose first thread has exited shows as a zombie while its other threads run on.
        """
        return self.state in (b"Z", b"X") and self.threads <= 1


def read(pid: int) -> Process | None:
    """Returns the process that has this pid now, or None if there is none."""
    try:
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            # The name comes first, in parentheses, and may itself contain any character.
            head, _, tail = os.read(descriptor, 2048).rpartition(b")")
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    fields = tail.split()
    if not fields:
        return None
    return Process(
        pid,
        start_ticks=int(fields[19]),
        parent=int(fields[1]),
        group=int(fields[2]),
        name=head.partition(b"(")[2],
        state=fields[0],
        threads=int(fields[17]),
        cpu_ticks=sum(map(int, fields[11:15])),
        resident_kb=int(fields[21]) * _PAGE_KB,
        virtual_kb=int(fields[20]) // 1024,
    )


def find(pid: int, start_ticks: int) -> Process | None:
    """Returns the process with this pid and start time, if it is alive."""
    process = read(pid)
    if process and process.start_ticks == start_ticks and not process.dead:
        return process
    return None


def status(pid: int) -> dict[bytes, list[bytes]]:
    """Returns the words of each line of /proc/PID/status, or nothing if the process has gone."""
    with suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/status", "rb") as file:
        lines = (line.partition(b":") for line in file)
        return {name: rest.split() for name, _, rest in lines}
    return {}


def all_processes() -> Iterator[Process]:
    for name in os.listdir("/proc"):
        if name.isdigit() and (process := read(int(name))):
            yield process


class ProcessTable:
    """Processes indexed by their parents."""

    def __init__(self, processes: Iterable[Process]) -> None:
        self._children: dict[int, list[Process]] = {}
        for process in processes:
            self._children.setdefault(process.parent, []).append(process)

    def children(self, pid: int) -> list[Process]:
        return self._children.get(pid, [])

    def descendants(self, pid: int) -> list[Process]:
        """Returns all the processes beneath one, with parents before their children."""
        found = list(self.children(pid))
        seen = {pid}
        for process in found:
            # /proc is not read at one instant, so a reused pid could make a loop.
            if process.pid not in seen:
                seen.add(process.pid)
                found += self.children(process.pid)
        return found


def send(process: Process, number: int) -> None:
    """Sends a signal to a process, unless it has gone or this user may not signal it."""
    # A pidfd that is opened before the start time is checked cannot name a later process.
    try:
        pidfd = os.pidfd_open(process.pid)
    except (AttributeError, OSError):
        pidfd = None
    try:
        with suppress(ProcessLookupError, PermissionError):
            if not find(process.pid, process.start_ticks):
                return
            if pidfd is None:
                os.kill(process.pid, number)
            else:
                signal.pidfd_send_signal(pidfd, number)
    finally:
        if pidfd is not None:
            os.close(pidfd)


def set_name(name: bytes) -> None:
    """Sets the name by which `ps` shows this process."""
    _prctl(_PR_SET_NAME, name, 0, 0, 0)


def become_subreaper() -> None:
    """Makes this process the new parent of any orphan among its descendants."""
    if _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def has_children() -> bool:
    """Reaps the children that have ended, and returns whether any are left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def pin_to_cpus(cpus: list[int]) -> None:
    """Confines this process, and so those that it starts, to some CPUs.

    An empty list stands for all the CPUs that the process began with.
    """
    global _pinned_to
    if cpus != _pinned_to:
        _pinned_to = cpus
        with suppress(OSError):
            os.sched_setaffinity(0, cpus or _INITIAL_CPUS)


def move_to_cpus(process: Process, cpus: list[int]) -> None:
    """Confines each thread of another process to some CPUs."""
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{process.pid}/task"):
            os.sched_setaffinity(int(thread), cpus)
