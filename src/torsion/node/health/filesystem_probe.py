"""One look at the node's file systems, in a process of its own because any of them may hang.

It prints each path before it touches it, and last of all what is wrong, or an empty line.
"""

import errno
import os

# Each argument after the first is one of these words, a colon and a path.
WRITABLE, ANSWERING, WORKING, MOUNTED = "writable", "answering", "working", "mounted"
_USUAL_LEAST_BYTES = 32 << 20
# A good mount may refuse root, as under root squashing or Kerberos, or be hidden by another.
_HARMLESS = {errno.EACCES, errno.EPERM, errno.ENOKEY, errno.EKEYEXPIRED, errno.ENOENT}


def main(least_bytes: str, *demands: str) -> None:
    """An empty `least_bytes` is the usual amount, or a sixteenth of a small disk."""
    trouble = ""
    for demand in demands:
        kind, _, path = demand.partition(":")
        print(ascii(path)[1:-1], flush=True)
        if kind == WRITABLE:
            trouble = _examine(path, least_bytes)
        elif kind == MOUNTED:
            trouble = _why_missing(path)
        elif (failure := _why_failing(path)) and kind == WORKING:
            trouble = failure
        if trouble:
            break
    print(ascii(trouble)[1:-1], flush=True)


def _examine(folder: str, least_bytes: str) -> str:
    try:
        disk = os.statvfs(folder)
        free = disk.f_bavail * disk.f_frsize
        least = int(least_bytes or min(_USUAL_LEAST_BYTES, disk.f_blocks * disk.f_frsize // 16))
        if disk.f_blocks and free < least:
            return (
                f"the disk that holds {folder} is full: {free >> 10}kb free, under {least >> 10}kb"
            )
        path = f"{folder}/.torsion-health-{os.urandom(6).hex()}"
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(path)
        os.write(descriptor, b"\0")
        os.close(descriptor)
    except OSError as error:
        return f"cannot write in {folder}: {error.strerror}"
    return ""


def _why_failing(point: str) -> str:
    try:
        os.statvfs(point)
        os.stat(point)
    except OSError as error:
        if error.errno not in _HARMLESS:
            return f"the file system at {point} has failed: {error.strerror}"
    return ""


def _why_missing(point: str) -> str:
    """The name in fstab may lead to the mount through a symbolic link."""
    if os.path.ismount(os.path.realpath(point)):
        return ""
    remedy = "if that is meant, make sure that /etc/fstab does not mount it, and run momctl -C"
    return f"the network file system at {point} is not mounted; {remedy}"
