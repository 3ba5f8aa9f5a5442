"""Looking a user up, and taking on their ids, groups and limits.

A look-up in the user directory can hang, so only a process that can be killed may make one.
"""

import ctypes
import grp
import os
import pwd
import resource
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from torsion.model.user import UserAccount, job_shell
from torsion.system import cgroups, processes
from torsion.user_database import Group, why_expired

PAM_SERVICE = "torsion"
PAM_RULES = b"session optional pam_limits.so\n"
# Before version 1.4, PAM reads only the system's rules. The rules of runuser(1) set limits too.
_OLD_PAM_SERVICE = "runuser"

_PAM_ACCT_EXPIRED = 13
_PAM_CONV_ERR = 19
_PAM_SILENT = 0x8000
_PamConversation = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
)
# Nobody is there to answer a question from a PAM module.
_refuse_conversation = _PamConversation(lambda *_: _PAM_CONV_ERR)


class UserNotValid(Exception):
    """This host cannot act for a user. The text says why."""


class ProcessOwner(NamedTuple):
    """The ids of a process that has become a user, so that another can act as that user too."""

    uid: int
    gid: int
    groups: list[int]

    @classmethod
    def of(cls, pid: int) -> "ProcessOwner | None":
        """Reads the ids from /proc, which needs no look-up. None if the process has gone."""
        status = processes.status(pid)
        if not status:
            return None
        groups = [int(group) for group in status[b"Groups"]]
        return cls(int(status[b"Uid"][0]), int(status[b"Gid"][0]), groups)

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Gives this process only the user's rights to files, for the length of the block.

        The real uid stays root's, so the user cannot signal or trace this process.
        """
        if os.geteuid() == self.uid:
            yield
            return
        os.setgroups(self.groups)
        os.setegid(self.gid)
        os.seteuid(self.uid)
        try:
            yield
        finally:
            os.seteuid(0)
            os.setegid(0)
            os.setgroups([])

    def become(self) -> None:
        """Makes this process the user's for good."""
        if os.geteuid() != self.uid:
            os.setgroups(self.groups)
            os.setresgid(self.gid, self.gid, self.gid)
            os.setresuid(self.uid, self.uid, self.uid)


def look_up(user: str, uid: int) -> tuple[UserAccount, int]:
    """Returns the user's account on this host, and the id of their primary group.

    `uid` is the user's id on the server. Raises UserNotValid.
    """
    host = os.uname().nodename
    if os.geteuid() not in (0, uid):
        raise UserNotValid(f"the daemon on {host} is not root, so it cannot act for {user}")
    try:
        entry = pwd.getpwnam(user)
    except KeyError:
        advice = "if its user directory is down, this is temporary"
        raise UserNotValid(f"{host} knows no user {user}; {advice}") from None
    if entry.pw_uid != uid:
        raise UserNotValid(
            f"users' names and ids must agree across hosts: {user} has uid {entry.pw_uid}"
            f" on {host}, but {uid} on the server"
        )
    try:
        group = grp.getgrgid(entry.pw_gid).gr_name
    except KeyError:
        group = str(entry.pw_gid)
    shell = job_shell(entry.pw_shell)
    account = UserAccount(user, uid, group, os.fsencode(entry.pw_dir), os.fsencode(shell))
    return account, entry.pw_gid


def require_not_expired(account: UserAccount) -> None:
    """Raises UserNotValid if the account has expired on this host. Only root can tell."""
    if cause := why_expired(account.user, account.uid, os.uname().nodename):
        raise UserNotValid(cause)


def become(
    account: UserAccount, gid: int, group: str = "", server_groups: Sequence[Group] = ()
) -> UserAccount:
    """Makes this process the user's for good, if it is root's, and returns the account as it holds.

    A `group` becomes the primary group, and the user's own then stays as a supplementary group.
    """
    if os.geteuid() != 0:
        return account
    os.initgroups(account.user, gid)
    held_gids = os.getgroups()
    added_gids = [
        server_group[1]
        for server_group in server_groups
        if _must_add(account.user, server_group, held_gids)
    ]
    if added_gids:
        os.setgroups(held_gids + added_gids)
    os.setresgid(gid, gid, gid)
    if group:
        account = set_primary_group(account, group, gid)
    os.setresuid(account.uid, account.uid, account.uid)
    return account


def _must_add(user: str, server_group: Group, held_gids: list[int]) -> bool:
    """Whether to give the user a group that they have on the server, and did not get here."""
    name, gid, is_required = server_group
    if gid in held_gids:
        return False
    with suppress(KeyError):
        entry = grp.getgrnam(name)
        return entry.gr_gid == gid and user in entry.gr_mem
    if is_required:
        raise UserNotValid(
            f"{os.uname().nodename} knows no group {name}, of which {user} is a member"
        )
    # This host does not know the name. The id alone opens the group's files, so the user gets the
    # id, unless this host has given it to another group.
    with suppress(KeyError):
        grp.getgrgid(gid)
        return False
    return True


def describe_missing_groups(server_groups: Sequence[Group]) -> str:
    """Returns a note on the user's groups on the server that this process is not in, if any."""
    if not server_groups:
        return ""
    held_gids = {os.getegid(), *os.getgroups()}
    missing = [f"{name} (gid {gid})" for name, gid, _ in server_groups if gid not in held_gids]
    if not missing:
        return ""
    host = os.uname().nodename
    return f"the groups on {host} are not the server's, so the job lacks {', '.join(missing)}"


def set_primary_group(account: UserAccount, group: str, own_gid: int) -> UserAccount:
    """Changes this process's primary group, which only root can do, and returns the new account."""
    if group == account.group:
        return account
    host = os.uname().nodename
    try:
        gid = grp.getgrnam(group).gr_gid
    except KeyError:
        raise UserNotValid(f"{host} knows no group {group}") from None
    if account.uid != 0 and gid not in os.getgrouplist(account.user, own_gid):
        raise UserNotValid(f"on {host}, {account.user} is not in the group {group}")
    os.setresgid(gid, gid, gid)
    return account._replace(group=group)


def apply_pam_limits(user: str, rules_directory: str, *, to_run_job: bool = False) -> None:
    """Has pam_limits give this process the user's limits from limits.conf.

    The site's /etc/pam.d/torsion is used if it exists, and else Torsion's own rules in
    `rules_directory`. Raises UserNotValid if the site's rules say that the account has expired.
    """
    try:
        pam = ctypes.CDLL("libpam.so.0")
    except OSError:
        return
    handle = ctypes.c_void_p()
    conversation = (ctypes.c_void_p * 2)(ctypes.cast(_refuse_conversation, ctypes.c_void_p), None)
    user_name = os.fsencode(user)
    site_has_rules = os.path.exists(f"/etc/pam.d/{PAM_SERVICE}")
    if not site_has_rules and hasattr(pam, "pam_start_confdir"):
        failure = pam.pam_start_confdir(
            PAM_SERVICE.encode(),
            user_name,
            conversation,
            os.fsencode(rules_directory),
            ctypes.byref(handle),
        )
        if not failure:
            pam.pam_end(handle, pam.pam_open_session(handle, _PAM_SILENT))
        return
    service = PAM_SERVICE if site_has_rules else _OLD_PAM_SERVICE
    if pam.pam_start(service.encode(), user_name, conversation, ctypes.byref(handle)):
        return
    # SSSD reports an expired account only in this way. Any other refusal is about logins.
    checks_account = site_has_rules and to_run_job and user != "root"
    if checks_account and pam.pam_acct_mgmt(handle, _PAM_SILENT) == _PAM_ACCT_EXPIRED:
        raise UserNotValid(f"PAM says that {user}'s account on {os.uname().nodename} has expired")
    cgroups_before = cgroups.own_groups() if to_run_job else {}
    pam.pam_end(handle, pam.pam_open_session(handle, _PAM_SILENT))
    _return_to_cgroups(cgroups_before)


def _return_to_cgroups(before: dict[str, str]) -> None:
    """Undoes pam_systemd's move to a session's cgroup, where the job's limits would not hold."""
    after = cgroups.own_groups()
    left = {directory for name, directory in before.items() if after.get(name) != directory}
    for directory in left:
        with open(f"{directory}/cgroup.procs", "w") as file:
            file.write(str(os.getpid()))


def lift_memory_lock_limit() -> None:
    """Raises the limit on locked memory as far as possible, for MPI over InfiniBand."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    for limit in (hard, resource.RLIM_INFINITY):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
