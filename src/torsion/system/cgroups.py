"""Control groups, version 1 or 2, always beneath the daemon's own."""

import errno
import os
import re
import signal
import time
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

from torsion.system import processes

# In version 2, a group that shares out memory can have no processes of its own.
_DAEMONS_LEAF = "torsion-daemons"
_UNIFIED = ""
_NO_LIMIT = 1 << 62
_EMPTY_WITHIN_S = 0.2


class CgroupsUnavailable(Exception):
    pass


class OomCause(Enum):
    OWN_LIMIT = 1
    NODE = 2  # Or a group around the daemon.


class CgroupLayout(NamedTuple):
    """The folders in which groups are made. They are all the same in version 2."""

    prefix: str  # Of the names of this home's groups.
    memory: str
    cpuset: str = ""
    cpu: str = ""

    @property
    def version(self) -> int:
        return 2 if os.path.exists(f"{self.memory}/cgroup.controllers") else 1

    def folders(self) -> list[str]:
        return list(dict.fromkeys(filter(None, self[1:])))


def own_groups() -> dict[str, str]:
    """This process's folder for each version 1 controller, and for the unified hierarchy."""
    paths = {}
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), path))
    found = {}
    for line in _read("/proc/self/mountinfo").splitlines():
        before, _, after = line.partition(" - ")
        root, point = before.split()[3:5]
        kind, *_, options = after.split()
        for name in {"cgroup2": [_UNIFIED], "cgroup": options.split(",")}.get(kind, []):
            if name in paths and f"{paths[name]}/".startswith(f"{root.rstrip('/')}/"):
                folder = os.path.normpath(f"{point}/{paths[name].removeprefix(root)}")
                found[name] = folder.removesuffix(f"/{_DAEMONS_LEAF}")
    return found


def claim_layout(prefix: str) -> CgroupLayout:
    """Call it before starting any child, for in version 2 this process may have to move."""
    try:
        own = own_groups()
        if "memory" in own:
            cpu = own.get(_UNIFIED) or own.get("cpuacct", "")
            layout = CgroupLayout(prefix, own["memory"], own.get("cpuset", ""), cpu)
        elif _UNIFIED in own:
            layout = _claim_unified(prefix, own[_UNIFIED])
        else:
            raise CgroupsUnavailable("no memory controller is mounted")
        Cgroup(layout).remove()
    except OSError as error:
        raise CgroupsUnavailable(f"{error.filename}: {error.strerror}") from None
    return layout


def nearest_limited_group() -> str | None:
    """The nearest group around this process that has a memory limit, if any has."""
    with suppress(OSError):
        own = own_groups()
        folder = own.get("memory") or own.get(_UNIFIED, "/")
        while os.path.exists(f"{folder}/cgroup.procs"):
            with suppress(FileNotFoundError):
                if memory_limit(folder) < _NO_LIMIT:
                    return folder
            folder = os.path.dirname(folder)
    return None


def memory_limit(folder: str) -> int:
    path = f"{folder}/memory.max"
    text = _read(path if os.path.exists(path) else f"{folder}/memory.limit_in_bytes").strip()
    return int(text) if text.isdigit() else _NO_LIMIT


def memory_held(folder: str) -> int:
    """What the kernel cannot take back. Its own peak and usage figures count cached files too."""
    counts = _counts(_read(f"{folder}/memory.stat"))
    names = ("anon", "shmem") if "anon" in counts else ("total_rss", "total_shmem")
    return sum(counts.get(name, 0) for name in names)


def group_name(layout: CgroupLayout, shepherd_pid: int, start_ticks: int) -> str:
    return f"{layout.prefix}-{shepherd_pid}-{start_ticks}"


def tidy(layout: CgroupLayout) -> None:
    """Empties and removes the groups of shepherds that were killed."""
    pattern = re.compile(rf"{layout.prefix}-([0-9]+)-([0-9]+)")
    for folder in layout.folders():
        for match in filter(None, map(pattern.fullmatch, os.listdir(folder))):
            if not processes.find(int(match[1]), int(match[2])):
                _remove(f"{folder}/{match[0]}")


class Cgroup:
    """One shepherd's, used for one run after another."""

    def __init__(self, layout: CgroupLayout) -> None:
        own = processes.read(os.getpid())
        assert own is not None
        name = group_name(layout, own.pid, own.start_ticks)
        self.layout = layout
        self._unified = layout.version == 2
        self._folders = [f"{folder}/{name}" for folder in layout.folders()]
        self._memory, self._cpuset, cpu = (it and f"{it}/{name}" for it in layout[1:])
        self._all_cpus = sorted(os.sched_getaffinity(0))
        self._cpus: list[int] = []
        self._limit_bytes = 0
        self._oom_alerts: list[int] = []  # In version 1: of this group, and of its parent.
        self._own_ooms = 0
        try:
            for folder in self._folders:
                os.makedirs(folder, 0o755, exist_ok=True)
                os.chmod(folder, 0o755)  # MPI libraries and Java read their limits here.
            if self._cpuset and not self._unified:
                _write(f"{self._cpuset}/cpuset.mems", _read(f"{layout.cpuset}/cpuset.mems"))
            self.pin([])
        except OSError:
            self.remove()
            raise
        self._events = f"{self._memory}/memory.{'events' if self._unified else 'oom_control'}"
        accounted = cpu and os.path.exists(f"{cpu}/cpuacct.usage")
        self._cpu = cpu and f"{cpu}/{'cpuacct.usage' if accounted else 'cpu.stat'}"

    def enter(self) -> None:
        for folder in self._folders:
            _write(f"{folder}/cgroup.procs", "0")

    def leave(self) -> None:
        """Back to the daemons' group."""
        for folder in self.layout.folders():
            leaf = f"{folder}/{_DAEMONS_LEAF}"
            _write(f"{leaf if os.path.isdir(leaf) else folder}/cgroup.procs", "0")

    def pin(self, cpus: list[int]) -> None:
        cpus = cpus or self._all_cpus
        if self._cpuset and cpus != self._cpus:
            _write(f"{self._cpuset}/cpuset.cpus", ",".join(map(str, cpus)))
            self._cpus = cpus

    def limit_memory(self, limit_bytes: int) -> None:
        """0 is no limit. Swap would let a job go far beyond its limit, slowly, so it gets none."""
        if limit_bytes == self._limit_bytes:
            return
        if self._unified:
            steps = [("swap.max", "0" if limit_bytes else "max"), ("max", limit_bytes or "max")]
        else:
            # Memory with swap may never be below memory alone, so it is lifted first.
            limit = limit_bytes or -1
            steps = [("memsw.limit_in_bytes", -1), ("limit_in_bytes", limit)]
            steps.append(("memsw.limit_in_bytes", limit))
            # Where swap is not accounted, this is what keeps a job at its limit from swapping.
            usual = _read(f"{self.layout.memory}/memory.swappiness")
            steps.append(("swappiness", "0" if limit_bytes else usual))
            if limit_bytes and not self._oom_alerts:
                with suppress(OSError):
                    self._oom_alerts = [
                        _alert_on_oom(it) for it in (self._memory, self.layout.memory)
                    ]
        for name, value in steps:
            with suppress(FileNotFoundError):  # Swap may not be accounted.
                _write(f"{self._memory}/memory.{name}", str(value))
        self._limit_bytes = limit_bytes

    def memory_bytes(self) -> int:
        return memory_held(self._memory)

    def cpu_s(self) -> float:
        if not self._cpu:
            return 0.0
        text = _read(self._cpu)
        return int(text) / 1e9 if text[0].isdigit() else _counts(text)["usage_usec"] / 1e6

    def oom_cause(self) -> OomCause | None:
        """Why the kernel has killed a process of this group for memory, if it has."""
        events = _counts(_read(self._events))
        hit_limit = bool(self._limit_bytes) and self._hit_own_limit(events)
        # Before Linux 4.13 kills are not counted, and one follows whenever the limit is hit.
        if not events.get("oom_kill", hit_limit):
            return None
        return OomCause.OWN_LIMIT if hit_limit else OomCause.NODE

    def _hit_own_limit(self, events: dict[str, int]) -> bool:
        if self._unified:
            return events["oom"] > 0
        if not self._oom_alerts:
            return int(_read(f"{self._memory}/memory.failcnt")) > 0
        # A group is alerted for its ancestors too, just after its parent is.
        own, parents = map(_take_count, self._oom_alerts)
        self._own_ooms += own - parents
        return self._own_ooms > 0

    def remove(self) -> None:
        while self._oom_alerts:
            os.close(self._oom_alerts.pop())
        give_up_at = time.monotonic() + _EMPTY_WITHIN_S
        for folder in self._folders:
            while not _remove(folder) and time.monotonic() < give_up_at:
                time.sleep(0.005)


def _claim_unified(prefix: str, folder: str) -> CgroupLayout:
    offered = _read(f"{folder}/cgroup.controllers").split()
    if "memory" not in offered:
        raise CgroupsUnavailable(f"{folder} was not given the memory controller")
    wanted = [name for name in ("memory", "cpuset") if name in offered]
    if os.path.exists(f"{folder}/cgroup.type"):  # It is not the root, which is exempt.
        if set(_read(f"{folder}/cgroup.procs").split()) - {str(os.getpid())}:
            raise CgroupsUnavailable(
                f"{folder} has other processes; give pbs_mom a group of its own"
            )
        os.makedirs(f"{folder}/{_DAEMONS_LEAF}", 0o755, exist_ok=True)
        _write(f"{folder}/{_DAEMONS_LEAF}/cgroup.procs", "0")
    _write(f"{folder}/cgroup.subtree_control", " ".join(f"+{name}" for name in wanted))
    return CgroupLayout(prefix, folder, folder if "cpuset" in wanted else "", folder)


def _remove(folder: str) -> bool:
    """False if it still has processes, which are then killed."""
    try:
        os.rmdir(folder)
    except OSError as error:
        if error.errno != errno.EBUSY:
            return True
        with suppress(OSError):
            members = [processes.read(int(pid)) for pid in _read(f"{folder}/cgroup.procs").split()]
            still = _read(f"{folder}/cgroup.procs").split()
            for process in members:
                if process and str(process.pid) in still:
                    processes.send(process, signal.SIGKILL)
        return False
    return True


def _alert_on_oom(folder: str) -> int:
    """A descriptor that counts the times that a version 1 group runs out of memory."""
    alert = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
    try:
        with open(f"{folder}/memory.oom_control", "rb") as control:
            _write(f"{folder}/cgroup.event_control", f"{alert} {control.fileno()}")
    except OSError:
        os.close(alert)
        raise
    return alert


def _take_count(alert: int) -> int:
    try:
        return os.eventfd_read(alert)
    except BlockingIOError:
        return 0


def _counts(text: str) -> dict[str, int]:
    words = text.split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def _read(path: str) -> str:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.fsdecode(b"".join(iter(lambda: os.read(descriptor, 1 << 16), b"")))
    finally:
        os.close(descriptor)


def _write(path: str, text: str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, text.encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)
