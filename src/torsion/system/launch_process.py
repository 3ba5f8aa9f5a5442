"""Starting a program in a session of its own: by posix_spawn where possible, and else by a fork."""

import errno
import fcntl
import os
import resource
import termios
from contextlib import suppress
from typing import NamedTuple, NoReturn

from torsion.system import processes, spawn

# A resource, its soft limit and its hard limit.
Limit = tuple[int, int, int]

# The parent can safely take on any soft limit for these resources for a moment, so that a spawned
# child inherits it.
_HARMLESS_RESOURCES = (resource.RLIMIT_CORE, resource.RLIMIT_MEMLOCK, resource.RLIMIT_STACK)


class ProcessSpec(NamedTuple):
    """How to start a program. It inherits the caller's working directory and umask."""

    program: bytes
    arguments: list[bytes]
    variables: dict[bytes, bytes]
    streams: tuple[int, int, int]  # The descriptors for its standard input, output and error.
    limits: tuple[Limit, ...] = ()
    has_terminal: bool = False  # Its standard input becomes its controlling terminal.
    niceness: int = 0
    is_subreaper: bool = False  # Its orphans stay beneath it, where CRIU finds them.


def tightened(limits: tuple[Limit, ...], ceilings: list[Limit]) -> tuple[Limit, ...]:
    """Returns the limits, lowered to the ceilings.

    For a resource that has a ceiling but is not in `limits`, this process's own limit is lowered.
    """
    merged = {kind: (soft, hard) for kind, soft, hard in limits}
    for kind, soft_ceiling, hard_ceiling in ceilings:
        soft, hard = merged.get(kind) or resource.getrlimit(kind)
        merged[kind] = (_lowered(soft, soft_ceiling), _lowered(hard, hard_ceiling))
    return tuple([(kind, soft, hard) for kind, (soft, hard) in merged.items()])


def find_program(name: bytes, search_path: bytes) -> bytes:
    """Returns the file that a shell with this PATH would run. Raises FileNotFoundError."""
    if b"/" in name:
        return name
    for directory in search_path.split(b":"):
        path = os.path.join(directory, name)
        if os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))


def launch(process: ProcessSpec) -> int:
    """Starts the program, and returns its pid once it is running. Raises OSError if that fails."""
    return _launch_by_fork(process) if _needs_fork(process) else launch_by_spawn(process)


def launch_by_spawn(process: ProcessSpec) -> int:
    """Starts the program with posix_spawn, which is three times as fast as a fork.

    The child gets only those settings that this process can apply to itself and then undo.
    """
    own_limits = [(kind, resource.getrlimit(kind)) for kind, _, _ in process.limits]
    redirections = [
        (source, target) for target, source in enumerate(process.streams) if source != target
    ]
    try:
        _set_limits(process.limits)
        return spawn.spawn(process.program, process.arguments, process.variables, redirections)
    finally:
        for kind, limits in own_limits:
            resource.setrlimit(kind, limits)


def _needs_fork(process: ProcessSpec) -> bool:
    for kind, _, hard in process.limits:
        if kind not in _HARMLESS_RESOURCES or hard != resource.getrlimit(kind)[1]:
            return True
    if process.has_terminal or process.niceness or process.is_subreaper:
        return True
    return not spawn.is_possible()


def _launch_by_fork(process: ProcessSpec) -> int:
    """Forks, so that the child can make lasting changes to itself before it runs the program."""
    # The pipe closes when the program starts. A child that fails first writes its errno there.
    reading, writing = os.pipe()
    try:
        try:
            pid = os.fork()
            if pid == 0:
                _exec_in_child(process, writing)
        finally:
            os.close(writing)
        failure = os.read(reading, 16)
    finally:
        os.close(reading)
    if failure:
        os.waitpid(pid, 0)
        raise OSError(int(failure), os.strerror(int(failure)))
    return pid


def _exec_in_child(process: ProcessSpec, failure_pipe: int) -> NoReturn:
    try:
        os.setsid()
        for target, source in enumerate(process.streams):
            os.dup2(source, target)
        if process.has_terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        if process.niceness:
            _lower_priority(process.niceness)
        if process.is_subreaper:
            processes.become_subreaper()
        _set_limits(process.limits)
        os.execve(process.program, process.arguments, process.variables)
    except Exception as error:
        code = getattr(error, "errno", None) or errno.EINVAL
        os.write(failure_pipe, b"%d" % code)
    finally:
        os._exit(127)


def _lower_priority(niceness: int) -> None:
    os.nice(max(0, niceness - os.nice(0)))
    # Where the kernel shares the CPU out by sessions, only a session's own niceness counts.
    with suppress(OSError), open("/proc/self/autogroup", "w") as file:
        file.write(str(niceness))


def _set_limits(limits: tuple[Limit, ...]) -> None:
    for kind, soft, hard in limits:
        resource.setrlimit(kind, (soft, hard))


def _lowered(limit: int, ceiling: int) -> int:
    return ceiling if limit == resource.RLIM_INFINITY else min(limit, ceiling)
