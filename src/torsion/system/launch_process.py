"""Starting a process, in a session of its own. One interface, two forms."""

import errno
import fcntl
import os
import resource
import termios
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, NoReturn

from torsion.system import processes, spawn

# Resource, soft limit and hard limit.
Limit = tuple[int, int, int]

# The shepherd can wear any soft value of these for a moment, and take its own back.
_HARMLESS = (resource.RLIMIT_CORE, resource.RLIMIT_MEMLOCK, resource.RLIMIT_STACK)


class ProcessSpec(NamedTuple):
    """The directory and umask are the shepherd's own."""

    program: bytes
    arguments: list[bytes]
    variables: dict[bytes, bytes]
    streams: tuple[int, int, int]
    limits: tuple[Limit, ...] = ()
    terminal: bool = False  # Its standard input is to be its controlling terminal.
    niceness: int = 0
    adopts: bool = False  # Its orphans stay beneath it, where CRIU finds them.


# Returns the pid once the program is running, and raises OSError if it could not be started.
Launcher = Callable[[ProcessSpec], int]


def tightened(limits: tuple[Limit, ...], ceilings: list[Limit]) -> tuple[Limit, ...]:
    """The limits, with none above its ceiling. One that is not listed is this process's own."""
    merged = {kind: (soft, hard) for kind, soft, hard in limits}
    for kind, *ceiling in ceilings:
        pairs = zip(merged.get(kind) or resource.getrlimit(kind), ceiling, strict=True)
        soft, hard = (new if old == resource.RLIM_INFINITY else min(old, new) for old, new in pairs)
        merged[kind] = (soft, hard)
    return tuple([(kind, soft, hard) for kind, (soft, hard) in merged.items()])


def launcher_for(launch: ProcessSpec) -> Launcher:
    for kind, _, hard in launch.limits:
        if kind not in _HARMLESS or hard != resource.getrlimit(kind)[1]:
            return one_shot
    changes_itself = launch.terminal or launch.niceness or launch.adopts
    return one_shot if changes_itself or not spawn.is_possible() else pooled


def pooled(launch: ProcessSpec) -> int:
    """Three times as fast as a fork, but only for what the shepherd can do to itself and undo."""
    own_limits = [(kind, resource.getrlimit(kind)) for kind, _, _ in launch.limits]
    moves = [(old, new) for new, old in enumerate(launch.streams) if old != new]
    try:
        _set_limits(launch)
        return spawn.spawn(launch.program, launch.arguments, launch.variables, moves)
    finally:
        for kind, limits in own_limits:
            resource.setrlimit(kind, limits)


def one_shot(launch: ProcessSpec) -> int:
    """Forks, so that the child can change itself for good before it becomes the program."""
    reading, writing = os.pipe()
    try:
        try:
            pid = os.fork()
            if pid == 0:
                _become(launch, writing)
        finally:
            os.close(writing)
        failure = os.read(reading, 16)
    finally:
        os.close(reading)
    if failure:
        os.waitpid(pid, 0)
        raise OSError(int(failure), os.strerror(int(failure)))
    return pid


def _become(launch: ProcessSpec, failures: int) -> NoReturn:
    try:
        os.setsid()
        for new, old in enumerate(launch.streams):
            os.dup2(old, new)
        if launch.terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        if launch.niceness:
            _give_way(launch.niceness)
        if launch.adopts:
            processes.adopt_orphans()
        _set_limits(launch)
        os.execve(launch.program, launch.arguments, launch.variables)
    except Exception as error:
        os.write(failures, b"%d" % (getattr(error, "errno", None) or errno.EINVAL))
    finally:
        os._exit(127)


def _give_way(niceness: int) -> None:
    os.nice(max(0, niceness - os.nice(0)))
    # Where the kernel shares the CPU out by sessions, only a session's own niceness counts.
    with suppress(OSError), open("/proc/self/autogroup", "w") as file:
        file.write(str(niceness))


def _set_limits(launch: ProcessSpec) -> None:
    for kind, soft, hard in launch.limits:
        resource.setrlimit(kind, (soft, hard))
