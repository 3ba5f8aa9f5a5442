"""Making a folder into this host's home."""

import os
from contextlib import suppress

from torsion.pbs.errors import PbsError
from torsion.state_directory import StateDirectory, host_name


def check_ownership(home: StateDirectory) -> None:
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
        if home.roles():
            raise PbsError(1, f"only the owner of {home.path} may start or stop its daemons")
        cause = "set TORSION_HOME to a folder of your own"
        raise PbsError(1, f"{home.path} holds another user's personal cluster", cause)


def claim(home: StateDirectory) -> None:
    os.makedirs(home.path, 0o700, exist_ok=True)
    if home.owning_host() is None:
        draft = f"{home.host_file}.{host_name()}.{os.getpid()}"
        try:
            with open(draft, "w") as file:
                file.write(f"{host_name()}\n")
            sync(draft)
        except OSError as error:
            with suppress(OSError):
                os.unlink(draft)
            raise PbsError(1, f"cannot write in {home.path}", error.strerror or "") from None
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


def node_name(home: StateDirectory) -> str:
    """The host's name when the node first ran. Its jobs stay its own if the host is renamed."""
    path = f"{home.mom_priv}/name"
    with suppress(FileExistsError):
        os.symlink(host_name(), path)
    return os.readlink(path)


def add_role(home: StateDirectory, role: str) -> None:
    """Also opens the home to users, who must reach its socket, commands and their jobs' files."""
    for path, mode in ((home.path, 0o755), (home.host_file, 0o644), (home.mom_priv, 0o711)):
        os.chmod(path, mode)
    kept = [old for old in home.roles() if old == "server" or role == "server"]
    write_whole(home.roles_file, " ".join(sorted({*kept, role})).encode() + b"\n", 0o644)


def closed_ancestor(path: str) -> str | None:
    """A folder on the way to this path that other users may not pass through."""
    path = os.path.realpath(path)
    while (parent := os.path.dirname(path)) != path:
        path = parent
        if not os.stat(path).st_mode & 0o001:
            return path
    return None


def write_whole(path: str, content: bytes, mode: int = 0o600) -> None:
    """After any crash, the file has either its old content or all of the new."""
    draft = f"{path}.new"
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fchmod(file.fileno(), mode)
        os.fsync(file.fileno())
    os.replace(draft, path)
    sync(os.path.dirname(path))


def sync(path: str) -> None:
    """Makes a file's content, or a folder's entries, survive a power loss."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def why_cramped(home: StateDirectory) -> str:
    room = os.statvfs(home.path)
    free, size = room.f_bavail * room.f_frsize, room.f_blocks * room.f_frsize
    if free < min(1 << 30, size // 20):
        return f"the disk that holds {home.path} has only {free >> 20} MB free"
    if room.f_favail < min(1000, room.f_files // 20):
        return f"the disk that holds {home.path} has room for only {room.f_favail} more files"
    return ""
