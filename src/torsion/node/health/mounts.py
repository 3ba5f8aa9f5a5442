"""Choosing the mounts on which the health of a shared cluster's node depends.

This module only reads the lists of mounts. It never touches a mount, so it cannot hang.
"""

import os
import re
from pathlib import PurePosixPath
from typing import NamedTuple

# A file system type that starts with one of these is a network file system.
_NETWORK_TYPES = (
    "afs",
    "beegfs",
    "ceph",
    "cifs",
    "fuse.ceph",
    "fuse.glusterfs",
    "fuse.juicefs",
    "fuse.mfs",
    "glusterfs",
    "gpfs",
    "lustre",
    "nfs",
    "panfs",
    "smb",
    "wekafs",
)
# Desktops and container runtimes mount and unmount things in these directories all the time.
_TRANSIENT_DIRECTORIES = ("/media/", "/run/", "/var/lib/")
_NOT_AT_BOOT_OPTIONS = {"noauto", "x-systemd.automount"}


class Mount(NamedTuple):
    """One line of /proc/self/mounts or /etc/fstab."""

    point: str
    file_system_type: str
    options: list[str]

    @property
    def is_network(self) -> bool:
        kind = self.file_system_type
        return (kind.startswith(_NETWORK_TYPES) and kind != "nfsd") or "_netdev" in self.options

    @property
    def is_fuse(self) -> bool:
        return self.file_system_type.partition(".")[0] in ("fuse", "fuseblk")

    @property
    def is_made_by_user(self) -> bool:
        # The kernel lists the maker of a FUSE mount among its options.
        return self.is_fuse and "user_id=0" not in self.options


class MountChecks(NamedTuple):
    """Mount points, grouped by what the file system probe checks about them."""

    answering: list[str]  # These must not hang.
    working: list[str]  # These must neither hang nor fail.
    missing: list[str]  # These should be mounted, but are not listed under this name.


class Mounts:
    """Chooses the mounts to check, and remembers which were there at first."""

    def __init__(self) -> None:
        self._baseline: set[str] | None = None  # The network mounts that must stay mounted.

    def reset_baseline(self) -> None:
        """Accepts that missing mounts were removed on purpose, unless fstab still lists them."""
        self._baseline = None

    def current_checks(self) -> MountChecks:
        return self.choose(_read_text("/proc/self/mounts"), _read_text("/etc/fstab"))

    def choose(self, mounts_text: str, fstab_text: str) -> MountChecks:
        """Returns the checks that follow from the text of /proc/self/mounts and of /etc/fstab."""
        mounted = _parse(mounts_text)
        fstab = _parse(fstab_text)
        remote = _site_remote_mounts(mounted)
        automounts = {mount.point for mount in mounted if mount.file_system_type == "autofs"}
        # What is mounted below these, such as one user's home directory or a snapshot, may go stale
        # while the node is healthy.
        parents = (automounts | remote.keys()) - {"/"}
        permanent = {
            point
            for point, mount in remote.items()
            if mount.is_network
            and not _is_below(point, parents)
            and not point.startswith(_TRANSIENT_DIRECTORIES)
        }
        if self._baseline is None:
            self._baseline = permanent - automounts
        mounted_at_boot = {
            entry.point
            for entry in fstab
            if entry.is_network and _NOT_AT_BOOT_OPTIONS.isdisjoint(entry.options)
        }
        working = permanent | (remote.keys() & {entry.point for entry in fstab})
        missing = (mounted_at_boot | self._baseline) - {mount.point for mount in mounted}
        return MountChecks(sorted(remote.keys() - working), sorted(working), sorted(missing))


def _site_remote_mounts(mounted: list[Mount]) -> dict[str, Mount]:
    """Returns the network and FUSE mounts that no user controls, by mount point.

    A user could make their own mount hang or fail, and also any mount that they have mounted over.
    """
    user_points = {mount.point for mount in mounted if mount.is_made_by_user}
    return {
        mount.point: mount
        for mount in mounted
        if (mount.is_network or mount.is_fuse)
        and mount.point not in user_points
        and not _is_below(mount.point, user_points)
    }


def _is_below(point: str, directories: set[str]) -> bool:
    if not directories:
        return False
    return any(str(parent) in directories for parent in PurePosixPath(point).parents)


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


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except (FileNotFoundError, PermissionError):
        return ""
