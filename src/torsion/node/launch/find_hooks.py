"""Finding the site's prologue and epilogue scripts on this node, and checking that they are safe.

A hook's *role*, such as "prologue", says when it runs. Its file may have a longer name.
"""

import os
import stat

from torsion.shepherd.job import prologue_epilogue
from torsion.shepherd.job.prologue_epilogue import SITE_HOOKS

# These map file names to roles.
_ROLES_ON_FIRST_NODE = {role: role for role in SITE_HOOKS}
_ROLES_ON_SISTERS = {
    f"{role}{prologue_epilogue.SISTER_SUFFIX}": role
    for role in SITE_HOOKS
    if role != prologue_epilogue.PRECANCEL
}
_ROLES_RUN_AS_USER = (prologue_epilogue.USER_PROLOGUE, prologue_epilogue.USER_EPILOGUE)


def find_hooks(directory: str, job_type: str, *, sister: bool) -> dict[str, bytes]:
    """Returns the hooks' paths by role. Raises OSError for one that must not or cannot be run."""
    file_names = os.listdir(directory)
    if sister:
        roles = _ROLES_ON_SISTERS
    elif job_type:
        roles = _roles_for_job_type(job_type, file_names)
    else:
        roles = _ROLES_ON_FIRST_NODE
    paths = {}
    for name in roles.keys() & file_names:
        role = roles[name]
        path = f"{directory}/{name}"
        require_safe_script(path, for_users=role in _ROLES_RUN_AS_USER and os.geteuid() == 0)
        paths[role] = os.fsencode(path)
    return paths


def require_safe_script(path: str, *, for_users: bool = False) -> None:
    """Raises OSError if the script is not executable, or if another user could have written it."""
    status = os.stat(path)
    needed_mode = 0o505 if for_users else 0o500
    if not stat.S_ISREG(status.st_mode) or status.st_mode & needed_mode != needed_mode:
        why = "it is not executable by every user" if for_users else "it is not executable"
        raise OSError(0, why, path)
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
        raise OSError(0, "it must belong to root, and be writable by nobody else", path)


def _roles_for_job_type(job_type: str, file_names: list[str]) -> dict[str, str]:
    """Lets prologue.TYPE and epilogue.TYPE, where they exist, replace the usual scripts."""
    roles = dict(_ROLES_ON_FIRST_NODE)
    for role in (prologue_epilogue.PROLOGUE, prologue_epilogue.EPILOGUE):
        name = f"{role}.{job_type}"
        # A job type called `user` must not make prologue.user run as root.
        is_reserved = name in _ROLES_ON_FIRST_NODE or name in _ROLES_ON_SISTERS
        if name in file_names and not is_reserved:
            del roles[role]
            roles[name] = role
    return roles
