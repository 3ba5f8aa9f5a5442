"""The admin's scripts on this node. One that someone else could have written is never run."""

import os
import stat

from torsion.shepherd.job import prologue_epilogue

_ON_SISTERS = {
    f"{role}{prologue_epilogue.SISTER_SUFFIX}": role
    for role in prologue_epilogue.SITE_HOOKS
    if role != prologue_epilogue.PRECANCEL
}
_ON_FIRST = {role: role for role in prologue_epilogue.SITE_HOOKS}


def find_hooks(folder: str, job_type: str, *, sister: bool) -> dict[str, bytes]:
    """Their paths by role. Raises OSError for one that must not or cannot be run."""
    roles = _ON_SISTERS if sister else _ON_FIRST
    found, present = {}, os.listdir(folder)
    if job_type and not sister:
        roles = _for_type(job_type, present)
    for name in roles.keys() & present:
        for_users = roles[name] in (
            prologue_epilogue.USER_PROLOGUE,
            prologue_epilogue.USER_EPILOGUE,
        )
        check_script(path := f"{folder}/{name}", for_users=for_users and os.geteuid() == 0)
        found[roles[name]] = os.fsencode(path)
    return found


def _for_type(job_type: str, present: list[str]) -> dict[str, str]:
    roles = dict(_ON_FIRST)
    for role in (prologue_epilogue.PROLOGUE, prologue_epilogue.EPILOGUE):
        name = f"{role}.{job_type}"
        # A type called `user` must not have prologue.user run as root.
        if name in present and name not in _ON_FIRST | _ON_SISTERS:
            roles[name] = roles.pop(role)
    return roles


def check_script(path: str, *, for_users: bool = False) -> None:
    status = os.stat(path)
    needed = 0o505 if for_users else 0o500
    if not stat.S_ISREG(status.st_mode) or status.st_mode & needed != needed:
        raise OSError(0, "it is not executable" + " by every user" * for_users, path)
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
        raise OSError(0, "it must belong to root, and be writable by nobody else", path)
