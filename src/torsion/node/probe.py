"""One look at the node's file systems, in a process of its own because any of them may hang.

It prints each path before it touches it, and last of all what is wrong, or an empty line.
"""

import os
import re
from contextlib import suppress

_REMOTE_KINDS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "panfs", "fuse", "afs")
_USUAL_LEAST_BYTES = 32 << 20


def main(least_bytes: str, mounts: str, *folders: str) -> None:
    """An empty `least_bytes` is the usual amount, or a sixteenth of a small disk."""
    trouble = ""
    for folder in folders:
        print(ascii(folder)[1:-1], flush=True)
        trouble = trouble or _examine(folder, least_bytes)
    for point in _remote_mounts() if mounts else ():
        print(ascii(point)[1:-1], flush=True)
        with suppress(OSError):  # Only a hang counts. A user's own mount may refuse even root.
            os.statvfs(point)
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


def _remote_mounts() -> list[str]:
    with open("/proc/self/mounts", errors="surrogateescape") as file:
        mounts = [line.split()[1:3] for line in file]
    return [
        re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point)
        for point, kind in mounts
        if kind.startswith(_REMOTE_KINDS) and kind not in ("nfsd", "fusectl")
    ]
