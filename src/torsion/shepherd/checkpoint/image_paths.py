"""Where a job's images are, and their removal, in a process of its owner's."""

import os
import pwd
import signal
import sys
from contextlib import suppress

from torsion.pbs import job_variables
from torsion.pbs.escaping import describe_error
from torsion.protocol.msgpack_lite import unpack
from torsion.system.files import remove_tree

# A site's script writes NAME itself, so Torsion's own file has this after the name.
BESIDE_SCRIPTS = b".torsion"
UNFINISHED = b".unfinished"


def image_directory(base: bytes, job_id: str) -> bytes:
    return os.path.join(base, job_variables.image_directory_name(job_id))


def remove_image(folder: bytes, name: bytes) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        for entry in os.listdir(folder):
            if entry == name or entry.startswith(name + b"."):
                remove_tree(os.path.join(folder, entry))


def main(user: str, limit_s: str) -> None:
    """Reads a list of [folder, name, other paths]. Without a name, the whole folder goes."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(limit_s))
    errands = unpack(sys.stdin.buffer.read())
    try:
        entry = pwd.getpwnam(user) if os.geteuid() == 0 else None
    except KeyError:
        raise SystemExit(1) from None  # The user directory may be down.
    if entry and entry.pw_uid:
        os.initgroups(user, entry.pw_gid)
        os.setresgid(entry.pw_gid, entry.pw_gid, entry.pw_gid)
        os.setresuid(entry.pw_uid, entry.pw_uid, entry.pw_uid)
    for folder, name, others in errands:
        try:
            for path in others if name else (*others, folder):
                remove_tree(path)
            if name:
                remove_image(folder, name)
        except OSError as error:
            print(describe_error(error))
