"""Control groups of version 1 or 2, which limit and measure a run's memory and CPUs.

Each shepherd has at most one group, and that is always beneath the daemon's own group.
"""

import errno
import os
import re
import signal
import time
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

from torsion.system import processes

# In version 2, a group that shares out memory can have no processes of its own. So the daemons
# move into a child group with this name.
_DAEMONS_LEAF = "torsion-daemons"
_UNIFIED = ""  # In /proc/self/cgroup, the hierarchy of version 2 names no controller.
_NO_LIMIT = 1 << 62
_EMPTY_WITHIN_S = 0.2


class CgroupsUnavailable(Exception):
    """The daemon cannot make cgroups. The text says why."""


class OomCause(Enum):
    """Which memory ran out when the kernel killed a process."""

    OWN_LIMIT = 1
    NODE = 2  # The node's memory, or the limit of a group around the daemon.


class CgroupLayout(NamedTuple):
    """The directory in which groups are made, for each controller.

    In version 2 the directories are all the same. A controller that is not used has an empty one.
    """

    prefix: str  # Of the names of the groups that belong to this state directory.
    memory: str
    cpuset: str = ""
    cpu: str = ""

    @property
    def version(self) -> int:
        return 2 if os.path.exists(f"{self.memory}/cgroup.controllers") else 1

    def directories(self) -> list[str]:
        """Returns the distinct directories."""
        return list(dict.fromkeys(filter(None, (self.memory, self.cpuset, self.cpu))))


def own_groups() -> dict[str, str]:
    """Returns the directory of this process's group, by controller. Version 2 has the key ""."""
    paths = {}
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), path))
    directories = {}
    for line in _read("/proc/self/mountinfo").splitlines():
        before, _, after = line.partition(" - ")
        root, mount_point = before.split()[3:5]
        file_system, *_, options = after.split()
        for controller in _mounted_controllers(file_system, options):
            path = paths.get(controller, "")
            if path and f"{path}/".startswith(f"{root.rstrip('/')}/"):
                directory = os.path.normpath(f"{mount_point}/{path.removeprefix(root)}")
                directories[controller] = directory.removesuffix(f"/{_DAEMONS_LEAF}")
    return directories


def claim_layout(prefix: str) -> CgroupLayout:
    """Finds where this daemon can make groups, and tries it. Raises CgroupsUnavailable.

    Call it before starting any child, because in version 2 this process may have to move.
    """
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
    """Returns the directory of the nearest group around this process that has a memory limit."""
    with suppress(OSError):
        own = own_groups()
        directory = own.get("memory") or own.get(_UNIFIED, "/")
        while os.path.exists(f"{directory}/cgroup.procs"):
            with suppress(FileNotFoundError):
                if memory_limit(directory) < _NO_LIMIT:
                    return directory
            directory = os.path.dirname(directory)
    return None


def memory_limit(directory: str) -> int:
    """Returns a group's memory limit in bytes, which is huge if there is no limit."""
    path = f"{directory}/memory.max"
    if not os.path.exists(path):
        path = f"{directory}/memory.limit_in_bytes"
    text = _read(path).strip()
    return int(text) if text.isdigit() else _NO_LIMIT


def memory_held(directory: str) -> int:
    """Returns the bytes of a group's memory that the kernel cannot take back.

    The kernel's own figures for usage and peak would count cached files too.
    """
    counts = _parse_counts(_read(f"{directory}/memory.stat"))
    names = ("anon", "shmem") if "anon" in counts else ("total_rss", "total_shmem")
    return sum(counts.get(name, 0) for name in names)


def group_name(layout: CgroupLayout, shepherd_pid: int, start_ticks: int) -> str:
    return f"{layout.prefix}-{shepherd_pid}-{start_ticks}"


def tidy(layout: CgroupLayout) -> None:
    """Empties and removes the groups of shepherds that were killed."""
    pattern = re.compile(rf"{layout.prefix}-([0-9]+)-([0-9]+)")
    for directory in layout.directories():
        for name in os.listdir(directory):
            match = pattern.fullmatch(name)
            if match and not processes.find(int(match[1]), int(match[2])):
                _remove_or_empty(f"{directory}/{name}")


class Cgroup:
    """The group of the shepherd that creates this object. It serves one run after another."""

    def __init__(self, layout: CgroupLayout) -> None:
        shepherd = processes.read(os.getpid())
        assert shepherd is not None
        name = group_name(layout, shepherd.pid, shepherd.start_ticks)
        self.layout = layout
        self._is_unified = layout.version == 2
        self._directories = [f"{parent}/{name}" for parent in layout.directories()]
        self._memory = f"{layout.memory}/{name}"
        self._cpuset = f"{layout.cpuset}/{name}" if layout.cpuset else ""
        self._all_cpus = sorted(os.sched_getaffinity(0))
        self._cpus: list[int] = []
        self._limit_bytes = 0
        self._oom_counters: list[int] = []  # In version 1: of this group, and of its parent.
        self._own_oom_count = 0
        try:
            self._create()
        except OSError:
            self.remove()
            raise
        events_name = "memory.events" if self._is_unified else "memory.oom_control"
        self._events_file = f"{self._memory}/{events_name}"
        self._cpu_usage_file = _cpu_usage_file(f"{layout.cpu}/{name}") if layout.cpu else ""

    def enter(self) -> None:
        """Moves the calling process into the group."""
        for directory in self._directories:
            _write(f"{directory}/cgroup.procs", "0")

    def leave(self) -> None:
        """Moves the calling process back to the daemons' group."""
        for parent in self.layout.directories():
            leaf = f"{parent}/{_DAEMONS_LEAF}"
            directory = leaf if os.path.isdir(leaf) else parent
            _write(f"{directory}/cgroup.procs", "0")

    def pin(self, cpus: list[int]) -> None:
        """Confines the group to some CPUs. An empty list stands for all."""
        cpus = cpus or self._all_cpus
        if self._cpuset and cpus != self._cpus:
            _write(f"{self._cpuset}/cpuset.cpus", ",".join(map(str, cpus)))
            self._cpus = cpus

    def limit_memory(self, limit_bytes: int) -> None:
        """Sets the group's memory limit, where 0 is no limit.

        A group with a limit gets no swap, which would let a job go far beyond its limit, slowly.
        """
        if limit_bytes == self._limit_bytes:
            return
        if self._is_unified:
            settings = [
                ("swap.max", "0" if limit_bytes else "max"),
                ("max", str(limit_bytes or "max")),
            ]
        else:
            settings = self._version_1_settings(limit_bytes)
            if limit_bytes and not self._oom_counters:
                with suppress(OSError):
                    self._oom_counters = [
                        _open_oom_counter(self._memory),
                        _open_oom_counter(self.layout.memory),
                    ]
        for name, value in settings:
            with suppress(FileNotFoundError):  # Swap may not be accounted.
                _write(f"{self._memory}/memory.{name}", value)
        self._limit_bytes = limit_bytes

    def memory_bytes(self) -> int:
        return memory_held(self._memory)

    def cpu_s(self) -> float:
        """Returns the CPU time that the group has used since it was made."""
        if not self._cpu_usage_file:
            return 0.0
        text = _read(self._cpu_usage_file)
        if text[0].isdigit():
            return int(text) / 1e9
        return _parse_counts(text)["usage_usec"] / 1e6

    def oom_cause(self) -> OomCause | None:
        """Returns why the kernel has killed a process of this group for memory, if it has."""
        events = _parse_counts(_read(self._events_file))
        hit_limit = bool(self._limit_bytes) and self._hit_own_limit(events)
        # Linux before 4.13 does not count kills. There, a kill follows whenever the limit is hit.
        if not events.get("oom_kill", hit_limit):
            return None
        return OomCause.OWN_LIMIT if hit_limit else OomCause.NODE

    def remove(self) -> None:
        """Kills what is in the group and removes it. What cannot be removed soon is left."""
        while self._oom_counters:
            os.close(self._oom_counters.pop())
        give_up_at = time.monotonic() + _EMPTY_WITHIN_S
        for directory in self._directories:
            while not _remove_or_empty(directory) and time.monotonic() < give_up_at:
                time.sleep(0.005)

    def _create(self) -> None:
        for directory in self._directories:
            os.makedirs(directory, 0o755, exist_ok=True)
            os.chmod(directory, 0o755)  # MPI libraries and Java read their limits here.
        if self._cpuset and not self._is_unified:
            _write(f"{self._cpuset}/cpuset.mems", _read(f"{self.layout.cpuset}/cpuset.mems"))
        self.pin([])

    def _version_1_settings(self, limit_bytes: int) -> list[tuple[str, str]]:
        limit = str(limit_bytes or -1)
        usual_swappiness = _read(f"{self.layout.memory}/memory.swappiness")
        return [
            # The limit on memory with swap may never be below that on memory, so it is lifted.
            ("memsw.limit_in_bytes", "-1"),
            ("limit_in_bytes", limit),
            ("memsw.limit_in_bytes", limit),
            # Where swap is not accounted, this is what keeps a job at its limit from swapping.
            ("swappiness", "0" if limit_bytes else usual_swappiness),
        ]

    def _hit_own_limit(self, events: dict[str, int]) -> bool:
        if self._is_unified:
            return events["oom"] > 0
        if not self._oom_counters:
            return int(_read(f"{self._memory}/memory.failcnt")) > 0
        # When an ancestor runs out of memory, the parent's counter goes up and then this group's.
        # So only the difference is due to this group's own limit.
        own_count, parents_count = map(_take_count, self._oom_counters)
        self._own_oom_count += own_count - parents_count
        return self._own_oom_count > 0


def _mounted_controllers(file_system: str, options: str) -> list[str]:
    if file_system == "cgroup2":
        return [_UNIFIED]
    return options.split(",") if file_system == "cgroup" else []


def _cpu_usage_file(directory: str) -> str:
    version_1_file = f"{directory}/cpuacct.usage"
    return version_1_file if os.path.exists(version_1_file) else f"{directory}/cpu.stat"


def _claim_unified(prefix: str, directory: str) -> CgroupLayout:
    """Enables the controllers for the children of the daemon's group, in version 2."""
    offered = _read(f"{directory}/cgroup.controllers").split()
    if "memory" not in offered:
        raise CgroupsUnavailable(f"{directory} was not given the memory controller")
    wanted = [name for name in ("memory", "cpuset") if name in offered]
    # Only the root group lacks this file, and it may have both processes and controllers.
    if os.path.exists(f"{directory}/cgroup.type"):
        if set(_read(f"{directory}/cgroup.procs").split()) - {str(os.getpid())}:
            raise CgroupsUnavailable(
                f"{directory} has other processes; give pbs_mom a group of its own"
            )
        os.makedirs(f"{directory}/{_DAEMONS_LEAF}", 0o755, exist_ok=True)
        _write(f"{directory}/{_DAEMONS_LEAF}/cgroup.procs", "0")
    _write(f"{directory}/cgroup.subtree_control", " ".join(f"+{name}" for name in wanted))
    return CgroupLayout(prefix, directory, directory if "cpuset" in wanted else "", directory)


def _remove_or_empty(directory: str) -> bool:
    """Removes a group. If the group still has processes, it kills them and returns False."""
    try:
        os.rmdir(directory)
    except OSError as error:
        if error.errno != errno.EBUSY:
            return True
        with suppress(OSError):
            _kill_members(directory)
        return False
    return True


def _kill_members(directory: str) -> None:
    members = [processes.read(int(pid)) for pid in _read(f"{directory}/cgroup.procs").split()]
    # A pid may have gone to a process outside the group before it was read, so check again.
    remaining_pids = _read(f"{directory}/cgroup.procs").split()
    for process in members:
        if process and str(process.pid) in remaining_pids:
            processes.send(process, signal.SIGKILL)


def _open_oom_counter(directory: str) -> int:
    """Returns an eventfd that counts the times that a version 1 group runs out of memory."""
    counter = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
    try:
        with open(f"{directory}/memory.oom_control", "rb") as control:
            _write(f"{directory}/cgroup.event_control", f"{counter} {control.fileno()}")
    except OSError:
        os.close(counter)
        raise
    return counter


def _take_count(counter: int) -> int:
    """Reads an eventfd, which resets it."""
    try:
        return os.eventfd_read(counter)
    except BlockingIOError:
        return 0


def _parse_counts(text: str) -> dict[str, int]:
    """Parses lines that each have a name and a number."""
    words = text.split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def _read(path: str) -> str:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        pieces = []
        while piece := os.read(descriptor, 1 << 16):
            pieces.append(piece)
        return os.fsdecode(b"".join(pieces))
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
