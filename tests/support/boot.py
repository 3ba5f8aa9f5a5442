"""Runs in a test host's new namespaces: gives the host its name and its own files, then waits.

The arguments are the name, the host's directory, the directory to be its /home, and then the
directories that every user must be able to reach. It runs for every host of every test, so it
imports very little.
"""

import ctypes
import os
import sys

_BIND, _RECURSIVE = 4096, 16384
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind=None, flags=0, options=None):
    if libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), options):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), target)


def lasting_name(path):
    """Returns a name for the file that still works when a mount hides its own."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def closed_directory(path):
    """Returns the nearest directory, from this one upwards, that other users may not enter."""
    while path != "/":
        if not os.stat(path).st_mode & 0o001:
            return path
        path = os.path.dirname(path)
    return None


def main(name, directory, homes, *installed):
    if libc.sethostname(name.encode(), len(name)):
        raise OSError(ctypes.get_errno(), "cannot set the host name")
    paths = sorted({os.path.realpath(path) for path in installed if os.path.isdir(path)})
    installation = {path: lasting_name(path) for path in paths}
    own_files = {path: lasting_name(directory + path) for path in ("/tmp", "/var/spool")}
    own_files["/home"] = lasting_name(homes)
    if os.path.exists(f"{directory}/mnt"):
        own_files["/mnt"] = lasting_name(f"{directory}/mnt")
    for parent, _, names in os.walk(f"{directory}/etc"):
        for path in (f"{parent}/{name}" for name in names):
            own_files[path.removeprefix(directory)] = lasting_name(path)
    for target, source in own_files.items():
        mount(source, target, flags=_BIND)
    mount("shm", "/dev/shm", b"tmpfs")
    # Python may be where ordinary users cannot go, such as under /root.
    for path, source in installation.items():
        os.makedirs(path, exist_ok=True)
        while closed := closed_directory(path):
            mount("open", closed, b"tmpfs", options=b"mode=755")
            os.makedirs(path, exist_ok=True)
        mount(source, path, flags=_BIND | _RECURSIVE)
    print("ready", flush=True)
    sys.stdin.read()


main(*sys.argv[1:])
