"""Which mounts a shared node's health depends on. Nothing here touches them, so nothing hangs."""

import os
import re
from pathlib import PurePosixPath
from typing import NamedTuple

_NETWORK_KINDS = (
    *("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "panfs", "afs", "wekafs"),
    *("glusterfs", "fuse.glusterfs", "fuse.ceph", "fuse.juicefs", "fuse.mfs"),
)
# Desktops and container runtimes mount and unmount things here as they go.
_PASSING_FOLDERS = ("/media/", "/run/", "/var/lib/")


class Mount(NamedTuple):
    point: str
    kind: str
    options: list[str]

    @property
    def is_network(self) -> bool:
        is_known = self.kind.startswith(_NETWORK_KINDS) and self.kind != "nfsd"
        return is_known or "_netdev" in self.options

    @property
    def is_fuse(self) -> bool:
        return self.kind.partition(".")[0] in ("fuse", "fuseblk")

    @property
    def is_a_users(self) -> bool:
        """The kernel lists who made a FUSE mount."""
        return self.is_fuse and "user_id=0" not in self.options


class MountChecks(NamedTuple):
    """Mount points, by what the probe asks of them."""

    answering: list[str]  # These must not hang.
    working: list[str]  # These must not fail either.
    missing: list[str]  # These should be mounted, and are not listed under this name.


class Mounts:
    def __init__(self) -> None:
        self._at_first: set[str] | None = None

    def forget(self) -> None:
        """Accepts that those which have gone are meant to be gone, unless fstab has them."""
        self._at_first = None

    def wanted(self) -> MountChecks:
        return self.choose(_read("/proc/self/mounts"), _read("/etc/fstab"))

    def choose(self, mounts_text: str, fstab_text: str) -> MountChecks:
        mounted, fstab = _parse(mounts_text), _parse(fstab_text)
        # A user could make any of these hang or fail, also by mounting over one of the site's.
        of_users = {mount.point for mount in mounted if mount.is_a_users}
        remote = {
            mount.point: mount
            for mount in mounted
            if (mount.is_network or mount.is_fuse)
            and mount.point not in of_users
            and not _is_below(mount.point, of_users)
        }
        automounts = {mount.point for mount in mounted if mount.kind == "autofs"}
        parents = (automounts | remote.keys()) - {"/"}
        # One user's automounted home, or a snapshot, may go stale while the node is well.
        lasting = {
            point
            for point, mount in remote.items()
            if mount.is_network
            and not _is_below(point, parents)
            and not point.startswith(_PASSING_FOLDERS)
        }
        if self._at_first is None:
            self._at_first = lasting - automounts
        at_boot = {
            entry.point
            for entry in fstab
            if entry.is_network and {"noauto", "x-systemd.automount"}.isdisjoint(entry.options)
        }
        working = lasting | (remote.keys() & {entry.point for entry in fstab})
        missing = (at_boot | self._at_first) - {mount.point for mount in mounted}
        return MountChecks(sorted(remote.keys() - working), sorted(working), sorted(missing))


def _is_below(point: str, folders: set[str]) -> bool:
    return bool(folders) and any(str(parent) in folders for parent in PurePosixPath(point).parents)


def _parse(text: str) -> list[Mount]:
    """Reads the format of fstab(5), in which a space within a name is written in octal."""
    mounts = []
    for line in text.split("\n"):
        fields = re.findall(r"[^ \t]+", line)
        if len(fields) >= 3 and not fields[0].startswith("#") and fields[1].startswith("/"):
            point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), fields[1])
            options = fields[3].split(",") if len(fields) > 3 else []
            mounts.append(Mount(os.path.normpath(point), fields[2], options))
    return mounts


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except (FileNotFoundError, PermissionError):
        return ""
