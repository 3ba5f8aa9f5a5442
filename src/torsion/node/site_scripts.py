"""The admin's scripts on this node. One that someone else could have written is never run."""

import os
import stat

from torsion.shepherd import hooks

_ON_SISTERS = {
    f"{role}{hooks.SISTER_SUFFIX}": role for role in hooks.ALL if role != hooks.PRECANCEL
}
_ON_FIRST = {role: role for role in hooks.ALL}


def find_hooks(folder: str, *, sister: bool) -> dict[str, bytes]:
    """Their paths by role. Raises OSError for one that must not or cannot be run."""
    roles = _ON_SISTERS if sister else _ON_FIRST
    found = {}
    for name in roles.keys() & os.listdir(folder):
        for_users = roles[name] in (hooks.USER_PROLOGUE, hooks.USER_EPILOGUE)
        check_script(path := f"{folder}/{name}", for_users=for_users and os.geteuid() == 0)
        found[roles[name]] = os.fsencode(path)
    return found


def check_script(path: str, *, for_users: bool = False) -> None:
    status = os.stat(path)
    needed = 0o505 if for_users else 0o500
    if not stat.S_ISREG(status.st_mode) or status.st_mode & needed != needed:
        raise OSError(0, "it is not executable" + " by every user" * for_users, path)
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
        raise OSError(0, "it must belong to root, and be writable by nobody else", path)
