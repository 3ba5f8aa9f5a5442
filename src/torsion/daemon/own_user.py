"""The user who runs this daemon."""

import grp
import os
import pwd
from itertools import islice

from torsion.model.user import UserAccount, job_shell
from torsion.pbs.escaping import is_number


def own_account() -> UserAccount:
    """Works where the uid has no passwd entry, as in many containers."""
    uid, gid = os.geteuid(), os.getegid()
    try:
        entry = pwd.getpwuid(uid)
        user, home, shell = entry.pw_name, entry.pw_dir, entry.pw_shell
    except KeyError:
        user, home, shell = str(uid), "/", ""
    # $HOME is the user's own idea of home, unless sudo has left someone else's there.
    chosen = os.environ.get("HOME", "")
    if os.path.isabs(chosen) and os.path.isdir(chosen) and os.stat(chosen).st_uid == uid:
        home = chosen
    return UserAccount(user, uid, group_name(gid), os.fsencode(home), os.fsencode(job_shell(shell)))


def group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)


def local_users() -> dict[str, int]:
    """The ordinary ones in this host's own file. Asking a directory could hang."""
    with open("/etc/passwd", errors="replace") as file:
        entries = [line.split(":") for line in islice(file, 10_000)]
    users = {it[0]: int(it[2]) for it in entries if len(it) > 2 and is_number(it[2])}
    return {name: uid for name, uid in users.items() if 1000 <= uid < 60_000}
