"""The namespaces in which a job can be restored with the pids that it had.

Its deputy is pid 1 there, so whatever ends the deputy ends every process of the job. The job's own
clock lets CRIU keep its monotonic time steady across a reboot or a move.
"""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torsion.system import processes

_TIME, _MOUNTS, _PIDS = 0x80, 0x20000, 0x20000000
_RECURSIVE_SLAVE = ctypes.c_ulong(0x4000 | 0x80000)
_NO_SUID_DEV_OR_EXEC = ctypes.c_ulong(0xE)
_LAST_PID = "/proc/sys/kernel/ns_last_pid"
# Those below are left for criu. Even when pids wrap around, they start again at 300.
_BEFORE_FIRST_PID = 999
_libc = ctypes.CDLL(None, use_errno=True)


def fork() -> int:
    """The child is pid 1."""
    with _for_one_child("pid"), _for_one_child("time"):
        _check(_libc.unshare(_PIDS), "cannot make a pid namespace")
        if _libc.unshare(_TIME) and ctypes.get_errno() != errno.EINVAL:  # Before Linux 5.6.
            _check(-1, "cannot make a time namespace")
        return os.fork()


def furnish() -> None:
    """By pid 1, while it is root. It still sees what the node mounts later."""
    _check(_libc.unshare(_MOUNTS), "cannot make a mount namespace")
    _check(_libc.mount(None, b"/", None, _RECURSIVE_SLAVE, None), "cannot detach its mounts")
    _check(
        _libc.mount(b"proc", b"/proc", b"proc", _NO_SUID_DEV_OR_EXEC, None), "cannot mount /proc"
    )
    # CRIU refuses a file that was opened in another mount namespace.
    os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), 0)
    os.close(nothing)
    set_last_pid(_BEFORE_FIRST_PID)


def fork_into(deputy: int) -> int:
    """The child sees what the job sees, but stays our own."""
    mounts = os.open(f"/proc/{deputy}/ns/mnt", os.O_RDONLY)
    try:
        with _for_one_child("pid"), open(f"/proc/{deputy}/ns/pid") as pids:
            _check(_libc.setns(pids.fileno(), 0), "cannot enter the job's pid namespace")
            pid = os.fork()
        if pid == 0 and _libc.setns(mounts, 0):
            os._exit(1)
        return pid
    finally:
        os.close(mounts)


def last_pid() -> int:
    with open(_LAST_PID) as file:
        return int(file.read())


def set_last_pid(pid: int) -> None:
    with open(_LAST_PID, "w") as file:
        file.write(str(pid))


def outer_pid(deputy: int, inner: int) -> int:
    """Of a child of the deputy. The deputy's own stands for one that has gone."""
    with suppress(OSError), open(f"/proc/{deputy}/task/{deputy}/children") as file:
        for pid in map(int, file.read().split()):
            if processes.status(pid).get(b"NSpid", [])[-1:] == [b"%d" % inner]:
                return pid
    return deputy


@contextmanager
def _for_one_child(kind: str) -> Iterator[None]:
    """Afterwards, the parent's children are born in its own namespace again."""
    parent = os.getpid()
    try:
        own = os.open(f"/proc/self/ns/{kind}", os.O_RDONLY)
    except FileNotFoundError:
        yield
        return
    try:
        yield
    finally:
        # A child's parent is outside its pid namespace, and so has no pid there.
        if os.getpid() == parent and os.getppid():
            _check(_libc.setns(own, 0), f"cannot return to its {kind} namespace")
        os.close(own)


def _check(result: int, complaint: str) -> None:
    if result:
        code = ctypes.get_errno()
        raise OSError(code, f"{complaint}: {os.strerror(code)}")
