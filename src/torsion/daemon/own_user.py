"""The account that this process runs as, and the other accounts in this host's /etc/passwd."""

import grp
import os
import pwd
from itertools import islice

from torsion.model.user import UserAccount, job_shell
from torsion.pbs.escaping import is_number

_MAX_PASSWD_LINES = 10_000
_ORDINARY_UIDS = range(1000, 60_000)


def own_account() -> UserAccount:
    """Returns this process's account, even if its uid has no passwd entry, as in a container."""
    uid, gid = os.geteuid(), os.getegid()
    try:
        entry = pwd.getpwuid(uid)
        user, home, shell = entry.pw_name, entry.pw_dir, entry.pw_shell
    except KeyError:
        user, home, shell = str(uid), "/", ""
    # $HOME overrides the passwd entry, unless sudo has left another user's directory in it.
    override = os.environ.get("HOME", "")
    if os.path.isabs(override) and os.path.isdir(override) and os.stat(override).st_uid == uid:
        home = override
    return UserAccount(user, uid, group_name(gid), os.fsencode(home), os.fsencode(job_shell(shell)))


def group_name(gid: int) -> str:
    """Returns the group's name, or its number if it has no name."""
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)


def local_users() -> dict[str, int]:
    """Maps each ordinary user in /etc/passwd to their uid.

    No network directory is asked, because that could hang.
    """
    uids = {}
    with open("/etc/passwd", errors="replace") as file:
        for line in islice(file, _MAX_PASSWD_LINES):
            fields = line.split(":")
            if len(fields) > 2 and is_number(fields[2]):
                uids[fields[0]] = int(fields[2])
    return {name: uid for name, uid in uids.items() if uid in _ORDINARY_UIDS}
