"""Runs in a test host's new namespaces: gives it its name and its own files, then waits.

Arguments: the name, the host's folder, and the folder to be its /home.
"""

import ctypes
import os
import socket
import sys

import torsion
from torsion.daemon.state_directory_setup import closed_ancestor

_BIND, _RECURSIVE = 4096, 16384
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind=None, flags=0, options=None):
    if libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), options):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), target)


def held(path):
    """A name for the file that lasts when its own is hidden."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


name, folder, homes = sys.argv[1:]
socket.sethostname(name)
installation = {sys.prefix, sys.base_prefix, os.path.dirname(os.path.dirname(torsion.__file__))}
for tools in ("programs", "../../.criu", "../../.mpi"):
    if os.path.isdir(path := os.path.join(os.path.dirname(__file__), tools)):
        installation.add(path)
installation = {path: held(path) for path in sorted(map(os.path.realpath, installation))}
own = {f"/{it}": held(f"{folder}/{it}") for it in ("tmp", "var/spool")} | {"/home": held(homes)}
if os.path.exists(f"{folder}/mnt"):
    own["/mnt"] = held(f"{folder}/mnt")
for root, _, names in os.walk(f"{folder}/etc"):
    own |= {f"{root}/{it}".removeprefix(folder): held(f"{root}/{it}") for it in names}
for target, source in own.items():
    mount(source, target, flags=_BIND)
mount("shm", "/dev/shm", b"tmpfs")
# Python may be where ordinary users cannot go, such as under /root.
for path, source in installation.items():
    os.makedirs(path, exist_ok=True)
    while closed := closed_ancestor(f"{path}/any"):
        mount("open", closed, b"tmpfs", options=b"mode=755")
        os.makedirs(path, exist_ok=True)
    mount(source, path, flags=_BIND | _RECURSIVE)
print("ready", flush=True)
sys.stdin.read()
