"""A program that checks the node's file systems once. It is a separate process as it may hang.

It prints each path before it touches that path, so the last line of a hung probe names the culprit.
When it finishes, its last line says what is wrong, or is empty.
"""

import errno
import os

# The kinds of check.
WRITABLE = "writable"  # The directory has free space, and a file can be written there.
ANSWERING = "answering"  # The mount does not hang.
WORKING = "working"  # The mount neither hangs nor fails.
MOUNTED = "mounted"  # Something is mounted there.

_DEFAULT_MIN_FREE_BYTES = 32 << 20
# A good mount may refuse root, as under root squashing or Kerberos, or be hidden by another mount.
_HARMLESS_ERRORS = {errno.EACCES, errno.EPERM, errno.ENOKEY, errno.EKEYEXPIRED, errno.ENOENT}


def main(min_free_bytes: str, *checks: str) -> None:
    """Makes the checks, each written as KIND:PATH, until one finds trouble.

    An empty `min_free_bytes` means the default amount, or a sixteenth of a small disk.
    """
    trouble = ""
    for check in checks:
        kind, _, path = check.partition(":")
        _print_line(path)
        if kind == WRITABLE:
            trouble = _why_unwritable(path, min_free_bytes)
        elif kind == MOUNTED:
            trouble = _why_not_mounted(path)
        elif kind == WORKING:
            trouble = _why_failing(path)
        else:
            _why_failing(path)  # For ANSWERING, all that matters is that this returns.
        if trouble:
            break
    _print_line(trouble)


def _print_line(text: str) -> None:
    """Prints the text on one line, with escapes for anything but printable ASCII."""
    print(ascii(text)[1:-1], flush=True)


def _why_unwritable(directory: str, min_free_bytes: str) -> str:
    try:
        disk = os.statvfs(directory)
        free_bytes = disk.f_bavail * disk.f_frsize
        if min_free_bytes:
            needed_bytes = int(min_free_bytes)
        else:
            needed_bytes = min(_DEFAULT_MIN_FREE_BYTES, disk.f_blocks * disk.f_frsize // 16)
        if disk.f_blocks and free_bytes < needed_bytes:
            amounts = f"{free_bytes >> 10}kb free, under {needed_bytes >> 10}kb"
            return f"the disk that holds {directory} is full: {amounts}"
        path = f"{directory}/.torsion-health-{os.urandom(6).hex()}"
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(path)
        os.write(descriptor, b"\0")
        os.close(descriptor)
    except OSError as error:
        return f"cannot write in {directory}: {error.strerror}"
    return ""


def _why_failing(mount_point: str) -> str:
    try:
        os.statvfs(mount_point)
        os.stat(mount_point)
    except OSError as error:
        if error.errno not in _HARMLESS_ERRORS:
            return f"the file system at {mount_point} has failed: {error.strerror}"
    return ""


def _why_not_mounted(mount_point: str) -> str:
    # The name in fstab may lead to the mount through a symbolic link.
    if os.path.ismount(os.path.realpath(mount_point)):
        return ""
    remedy = "if that is meant, make sure that /etc/fstab does not mount it, and run momctl -C"
    return f"the network file system at {mount_point} is not mounted; {remedy}"
