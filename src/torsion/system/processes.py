"""Finding and signalling processes. Each is held by pid and start time, never by pid alone."""

import ctypes
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

SHEPHERD_NAME = b"pbs_shepherd"
EXECUTOR_NAME, TASK_SERVER_NAME, CHECKPOINT_WORKER_NAME = b"pbs_deputy", b"pbs_keeper", b"pbs_clerk"
# They pass their own signals on to their tasks.
TASK_COMMANDS = (b"pbsdsh", b"pbs_tmrsh")
TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_KB = os.sysconf("SC_PAGE_SIZE") // 1024
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None, use_errno=True).prctl
_ALL_CPUS = os.sched_getaffinity(0)
_pinned_to: list[int] = []


class Process(NamedTuple):
    pid: int
    start_ticks: int  # Since boot.
    parent: int
    group: int
    name: bytes
    state: bytes
    threads: int
    cpu_ticks: int  # With that of the children it has waited for.
    resident_kb: int
    virtual_kb: int

    @property
    def is_helper(self) -> bool:
        """Whether it is a helper of Torsion's, and not the job's own. Only for counting."""
        return self.name in (EXECUTOR_NAME, TASK_SERVER_NAME)

    @property
    def dead(self) -> bool:
        """A process whose first thread has exited shows as a zombie while its others run on."""
        return self.state in (b"Z", b"X") and self.threads <= 1


def read(pid: int) -> Process | None:
    try:
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            # The name comes first, in parentheses, and may itself hold any character.
            head, _, tail = os.read(descriptor, 2048).rpartition(b")")
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    if not (fields := tail.split()):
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
    """That very process, if it is alive."""
    process = read(pid)
    return process if process and process.start_ticks == start_ticks and not process.dead else None


def status(pid: int) -> dict[bytes, list[bytes]]:
    """The words of each line of its status file. Empty if it has gone."""
    with suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/status", "rb") as file:
        return {name: rest.split() for name, _, rest in (line.partition(b":") for line in file)}
    return {}


def all_processes() -> Iterator[Process]:
    for name in os.listdir("/proc"):
        if name.isdigit() and (process := read(int(name))):
            yield process


class ProcessTable:
    def __init__(self, processes: Iterable[Process]) -> None:
        self._children: dict[int, list[Process]] = {}
        for process in processes:
            self._children.setdefault(process.parent, []).append(process)

    def children(self, pid: int) -> list[Process]:
        return self._children.get(pid, [])

    def descendants(self, pid: int) -> list[Process]:
        found = list(self.children(pid))
        seen = {pid}
        for process in found:
            # /proc is not read at one instant, so a reused pid could make a loop.
            if process.pid not in seen:
                seen.add(process.pid)
                found += self.children(process.pid)
        return found


def send(process: Process, number: int) -> None:
    """Does nothing if the process has gone, or is not ours to signal."""
    try:
        handle = os.pidfd_open(process.pid)
    except (AttributeError, OSError):
        handle = None
    try:
        with suppress(ProcessLookupError, PermissionError):
            if not find(process.pid, process.start_ticks):
                return
            if handle is None:
                os.kill(process.pid, number)
            else:
                signal.pidfd_send_signal(handle, number)
    finally:
        if handle is not None:
            os.close(handle)


def rename(name: bytes) -> None:
    _prctl(_PR_SET_NAME, name, 0, 0, 0)


def adopt_orphans() -> None:
    if _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def become_subreaper(name: bytes) -> None:
    adopt_orphans()
    rename(name)


def has_children() -> bool:
    """Those that have ended are reaped."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def pin(cpus: list[int]) -> None:
    """This process, and so those that it starts. An empty list is all that it began with."""
    global _pinned_to
    if cpus != _pinned_to:
        _pinned_to = cpus
        with suppress(OSError):
            os.sched_setaffinity(0, cpus or _ALL_CPUS)


def move(process: Process, cpus: list[int]) -> None:
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{process.pid}/task"):
            os.sched_setaffinity(int(thread), cpus)
