"""Making a folder into this host's home."""

import os
from contextlib import suppress

from torsion.home import Home, host_name
from torsion.pbs.errors import PbsError


def check_ownership(home: Home) -> None:
    """Pids, locks and sockets mean nothing on another host, even one that shares the folder."""
    owner = home.owning_host()
    if owner not in (None, host_name()):
        raise PbsError(
            1,
            f"{home.path} belongs to the host {owner}, and this is {host_name()}",
            f"set TORSION_HOME to another folder, or, if {owner} is gone or was renamed,"
            f" delete {home.host_file}",
        )
    if owner and os.stat(home.host_file).st_uid != os.geteuid():
        cause = "set TORSION_HOME to a folder of your own"
        raise PbsError(1, f"{home.path} holds another user's personal cluster", cause)


def claim(home: Home) -> None:
    os.makedirs(home.path, 0o700, exist_ok=True)
    if home.owning_host() is None:
        draft = f"{home.host_file}.{host_name()}.{os.getpid()}"
        with open(draft, "w") as file:
            file.write(f"{host_name()}\n")
        sync(draft)
        try:
            # A link appears whole, and for only one of two hosts that race, even on NFS.
            os.link(draft, home.host_file)
        except OSError:
            if home.owning_host() is None:
                os.replace(draft, home.host_file)
        if os.path.exists(draft):
            os.unlink(draft)
    check_ownership(home)
    for folder in (home.server_priv, home.mom_priv):
        os.makedirs(folder, 0o700, exist_ok=True)
    sync(home.path)
    with suppress(PermissionError):
        sync(os.path.dirname(home.path))


def node_name(home: Home) -> str:
    """The host's name when the node first ran. Its jobs stay its own if the host is renamed."""
    path = f"{home.mom_priv}/name"
    with suppress(FileExistsError):
        os.symlink(host_name(), path)
    return os.readlink(path)


def sync(path: str) -> None:
    """Makes a file's content, or a folder's entries, survive a power loss."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
