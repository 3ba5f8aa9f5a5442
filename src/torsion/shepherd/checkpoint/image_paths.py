"""Where a job's images are, and the helper process that removes them as their owner."""

import os
import pwd
import signal
import sys
from contextlib import suppress

from torsion.pbs import job_variables
from torsion.pbs.escaping import describe_error
from torsion.protocol.msgpack_lite import unpack
from torsion.system.files import remove_tree

# A site's checkpoint script uses the image's name itself, so Torsion's own file adds this to it.
SUFFIX_BESIDE_SCRIPTS = b".torsion"
UNFINISHED_NAME = b".unfinished"  # Of an image file while it is being written.


def image_directory(base: bytes, job_id: str) -> bytes:
    """Returns the directory that holds all the images of one job."""
    return os.path.join(base, job_variables.image_directory_name(job_id))


def remove_image(directory: bytes, name: bytes) -> None:
    """Removes the entry with an image's name, and any entry that adds an extension to it."""
    with suppress(FileNotFoundError, NotADirectoryError):
        for entry in os.listdir(directory):
            if entry == name or entry.startswith(name + b"."):
                remove_tree(os.path.join(directory, entry))


def main(user: str, limit_s: str) -> None:
    """Removes what a packed list on stdin names, and prints a line for each failure.

    Each item is `[directory, image name, other paths]`. An empty name stands for the directory.
    """
    # The alarm is not caught, so it ends this process even in a call that a file system has hung.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(limit_s))
    removals = unpack(sys.stdin.buffer.read())
    if os.geteuid() == 0:
        _become(user)
    for directory, name, other_paths in removals:
        try:
            for path in other_paths:
                remove_tree(path)
            if name:
                remove_image(directory, name)
            else:
                remove_tree(directory)
        except OSError as error:
            print(describe_error(error))


def _become(user: str) -> None:
    try:
        entry = pwd.getpwnam(user)
    except KeyError:
        raise SystemExit(1) from None  # The user directory may be down, so the server tries again.
    if entry.pw_uid != 0:
        os.initgroups(user, entry.pw_gid)
        os.setresgid(entry.pw_gid, entry.pw_gid, entry.pw_gid)
        os.setresuid(entry.pw_uid, entry.pw_uid, entry.pw_uid)
