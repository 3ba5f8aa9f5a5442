"""Creating and checking this host's state directory."""

import os
import stat
from contextlib import suppress

from torsion.daemon.durable_files import sync, write_whole
from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory, host_name

# A disk is nearly full below these amounts, or below a twentieth of its size if that is less.
_MIN_FREE_BYTES = 1 << 30
_MIN_FREE_INODES = 1000


def check_ownership(state_dir: StateDirectory) -> None:
    """Raises PbsError if the state directory belongs to another host or another user.

    Its pids, locks and sockets mean nothing on another host, even if that host shares the files.
    """
    owner = state_dir.owning_host()
    if owner not in (None, host_name()):
        raise PbsError(
            1,
            f"{state_dir.path} belongs to the host {owner}, and this is {host_name()}",
            f"set TORSION_HOME to another directory, or, if {owner} is gone or was renamed,"
            f" delete {state_dir.host_file}",
        )
    if owner and os.stat(state_dir.host_file).st_uid != os.geteuid():
        if state_dir.roles():
            raise PbsError(
                1, f"only the owner of {state_dir.path} may manage its daemons and store"
            )
        remedy = "set TORSION_HOME to a directory of your own"
        raise PbsError(1, f"{state_dir.path} holds another user's personal cluster", remedy)


def claim(state_dir: StateDirectory) -> None:
    """Creates the state directory if need be, and makes sure that it is this host's and user's."""
    os.makedirs(state_dir.path, 0o700, exist_ok=True)
    if state_dir.owning_host() is None:
        _create_host_file(state_dir)
    check_ownership(state_dir)
    for directory in (state_dir.server_priv, state_dir.mom_priv):
        os.makedirs(directory, 0o700, exist_ok=True)
    sync(state_dir.path)
    with suppress(PermissionError):
        sync(os.path.dirname(state_dir.path))


def _create_host_file(state_dir: StateDirectory) -> None:
    temporary = f"{state_dir.host_file}.{host_name()}.{os.getpid()}"
    try:
        with open(temporary, "w") as file:
            file.write(f"{host_name()}\n")
        sync(temporary)
    except OSError as error:
        with suppress(OSError):
            os.unlink(temporary)
        raise PbsError(1, f"cannot write in {state_dir.path}", error.strerror or "") from None
    try:
        # Linking is atomic even on NFS, so only one of two racing hosts succeeds.
        os.link(temporary, state_dir.host_file)
    except OSError:
        if state_dir.owning_host() is None:
            os.replace(temporary, state_dir.host_file)
    if os.path.exists(temporary):
        os.unlink(temporary)


def node_name(state_dir: StateDirectory) -> str:
    """Returns the name of a personal cluster's node, which is the host's name when it first ran.

    The name is stored so that the node keeps its jobs if the host is renamed.
    """
    path = f"{state_dir.mom_priv}/name"
    with suppress(FileExistsError):
        os.symlink(host_name(), path)
    return os.readlink(path)


def add_role(state_dir: StateDirectory, role: str) -> None:
    """Gives this host a role in a shared cluster. "node" and "login" replace each other.

    The state directory is opened to all users, who must reach its socket, its commands and their
    jobs' files.
    """
    os.chmod(state_dir.path, 0o755)
    os.chmod(state_dir.host_file, 0o644)
    os.chmod(state_dir.mom_priv, 0o711)
    kept = [old for old in state_dir.roles() if old == "server" or role == "server"]
    line = " ".join(sorted({*kept, role}))
    write_whole(state_dir.roles_file, f"{line}\n".encode(), 0o644)


def closed_ancestor(path: str) -> str | None:
    """Returns a directory above this path that other users may not enter, if there is one."""
    path = os.path.realpath(path)
    while (parent := os.path.dirname(path)) != path:
        path = parent
        if not os.stat(path).st_mode & stat.S_IXOTH:
            return path
    return None


def why_short_of_space(state_dir: StateDirectory) -> str:
    """Returns a warning if the state directory's disk is short of space or inodes, or else ""."""
    disk = os.statvfs(state_dir.path)
    free_bytes = disk.f_bavail * disk.f_frsize
    size_bytes = disk.f_blocks * disk.f_frsize
    if free_bytes < min(_MIN_FREE_BYTES, size_bytes // 20):
        return f"the disk that holds {state_dir.path} has only {free_bytes >> 20} MB free"
    if disk.f_favail < min(_MIN_FREE_INODES, disk.f_files // 20):
        return f"the disk that holds {state_dir.path} has room for only {disk.f_favail} more files"
    return ""
