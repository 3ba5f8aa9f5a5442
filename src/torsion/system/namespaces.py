"""The pid, time and mount namespaces in which CRIU can restore a job with the pids that it had.

The job's executor is pid 1 there, so the end of the executor ends every process of the job. The
time namespace lets CRIU keep the job's monotonic clock steady across a reboot or a move.
"""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torsion.system import processes

_CLONE_NEWTIME = 0x80
_CLONE_NEWNS = 0x20000
_CLONE_NEWPID = 0x20000000
_RECURSIVE_SLAVE = ctypes.c_ulong(0x4000 | 0x80000)  # MS_REC and MS_SLAVE.
_NO_SUID_DEV_OR_EXEC = ctypes.c_ulong(0xE)
_LAST_PID_FILE = "/proc/sys/kernel/ns_last_pid"
# A job's pids come after this one. That leaves the lowest pids to criu, because even pids that
# wrap around start again at 300.
_BEFORE_FIRST_PID = 999
_libc = ctypes.CDLL(None, use_errno=True)


def fork() -> int:
    """Forks a child into new pid and time namespaces, where it is pid 1."""
    with _for_one_child("pid"), _for_one_child("time"):
        _check(_libc.unshare(_CLONE_NEWPID), "cannot make a pid namespace")
        # Linux before 5.6 has no time namespaces, and answers EINVAL.
        if _libc.unshare(_CLONE_NEWTIME) and ctypes.get_errno() != errno.EINVAL:
            _check(-1, "cannot make a time namespace")
        return os.fork()


def set_up() -> None:
    """Gives the child of `fork` a mount namespace with a /proc of its own.

    The child calls this while it is still root. It goes on seeing what the node mounts later.
    """
    _check(_libc.unshare(_CLONE_NEWNS), "cannot make a mount namespace")
    _check(_libc.mount(None, b"/", None, _RECURSIVE_SLAVE, None), "cannot detach its mounts")
    _check(
        _libc.mount(b"proc", b"/proc", b"proc", _NO_SUID_DEV_OR_EXEC, None), "cannot mount /proc"
    )
    # CRIU refuses a file that was opened in another mount namespace, so stdin is opened again.
    null_device = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null_device, 0)
    os.close(null_device)
    set_last_pid(_BEFORE_FIRST_PID)


def fork_into(init_pid: int) -> int:
    """Forks a child of this process into the pid and mount namespaces of another process."""
    mount_namespace = os.open(f"/proc/{init_pid}/ns/mnt", os.O_RDONLY)
    try:
        with _for_one_child("pid"), open(f"/proc/{init_pid}/ns/pid") as pid_namespace:
            _check(_libc.setns(pid_namespace.fileno(), 0), "cannot enter the job's pid namespace")
            pid = os.fork()
        if pid == 0 and _libc.setns(mount_namespace, 0):
            os._exit(1)
        return pid
    finally:
        os.close(mount_namespace)


def last_pid() -> int:
    """Returns the pid that was last given out in this process's pid namespace."""
    with open(_LAST_PID_FILE) as file:
        return int(file.read())


def set_last_pid(pid: int) -> None:
    with open(_LAST_PID_FILE, "w") as file:
        file.write(str(pid))


def outer_pid(init_pid: int, inner_pid: int) -> int:
    """Returns the node's pid for a child of a namespace's pid 1, or `init_pid` if it has gone."""
    with suppress(OSError), open(f"/proc/{init_pid}/task/{init_pid}/children") as file:
        for pid in map(int, file.read().split()):
            pids_by_namespace = processes.status(pid).get(b"NSpid", [])
            if pids_by_namespace[-1:] == [b"%d" % inner_pid]:
                return pid
    return init_pid


@contextmanager
def _for_one_child(kind: str) -> Iterator[None]:
    """Ensures that children forked after the block are in the parent's own namespace again."""
    parent_pid = os.getpid()
    try:
        own_namespace = os.open(f"/proc/self/ns/{kind}", os.O_RDONLY)
    except FileNotFoundError:
        yield
        return
    try:
        yield
    finally:
        # The child may have the same number for its pid. But its parent is outside its pid
        # namespace, so `getppid` gives it 0.
        if os.getpid() == parent_pid and os.getppid():
            _check(_libc.setns(own_namespace, 0), f"cannot return to its {kind} namespace")
        os.close(own_namespace)


def _check(result: int, error_text: str) -> None:
    if result:
        code = ctypes.get_errno()
        raise OSError(code, f"{error_text}: {os.strerror(code)}")
