"""Becoming a user, for good. Look-ups can hang, so only a process that can be killed does this."""

import ctypes
import grp
import os
import pwd
import resource
from collections.abc import Sequence
from contextlib import suppress

from torsion.model.user import UserAccount, job_shell
from torsion.system import cgroups
from torsion.user_database import Group, why_expired

PAM_SERVICE = "torsion"
PAM_RULES = b"session optional pam_limits.so\n"
# Before version 1.4, PAM reads only the system's rules. Those of runuser(1) set limits too.
_OLD_SYSTEMS_SERVICE = "runuser"

_Conversation = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)
_PAM_ACCT_EXPIRED, _PAM_CONV_ERR, _PAM_SILENT = 13, 19, 0x8000
_decline = _Conversation(lambda *_: _PAM_CONV_ERR)


class UserNotValid(Exception):
    """This host cannot act for that user."""


def look_up(user: str, uid: int) -> tuple[UserAccount, int]:
    """The account, and its group's id."""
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
    return UserAccount(
        user, uid, group, os.fsencode(entry.pw_dir), os.fsencode(shell)
    ), entry.pw_gid


def why_closed(user: str, uid: int) -> str:
    """Empty unless the account has expired on this host. Ask before giving up root."""
    return why_expired(user, uid, os.uname().nodename)


def require_open(account: UserAccount) -> None:
    if cause := why_closed(account.user, account.uid):
        raise UserNotValid(cause)


def become(
    account: UserAccount, gid: int, group: str = "", on_server: Sequence[Group] = ()
) -> UserAccount:
    """With another `group`, the user's own stays among the supplementary ones."""
    if os.geteuid() == 0:
        os.initgroups(account.user, gid)
        held = os.getgroups()
        if more := [each[1] for each in on_server if _must_add(account.user, each, held)]:
            os.setgroups(held + more)
        os.setresgid(gid, gid, gid)
        account = join(account, group, gid) if group else account
        os.setresuid(account.uid, account.uid, account.uid)
    return account


def _must_add(user: str, group: Group, held: list[int]) -> bool:
    """Whether to give the user one of their groups on the server, on the server's word."""
    name, gid, required = group
    if gid in held:
        return False
    with suppress(KeyError):
        entry = grp.getgrnam(name)
        return entry.gr_gid == gid and user in entry.gr_mem
    if required:
        raise UserNotValid(
            f"{os.uname().nodename} knows no group {name}, of which {user} is a member"
        )
    # The id is what opens files, unless this host has given it to another group.
    with suppress(KeyError):
        grp.getgrgid(gid)
        return False
    return True


def describe_missing(on_server: Sequence[Group]) -> str:
    """What to tell a user who is in groups on the server that this process is not in."""
    held = {os.getegid(), *os.getgroups()} if on_server else set()
    missing = ", ".join(f"{name} (gid {gid})" for name, gid, _ in on_server if gid not in held)
    if not missing:
        return ""
    return f"the groups on {os.uname().nodename} are not the server's, so the job lacks {missing}"


def join(account: UserAccount, group: str, own_gid: int) -> UserAccount:
    """Makes it this process's primary group, which takes root."""
    if group == account.group:
        return account
    host = os.uname().nodename
    try:
        gid = grp.getgrnam(group).gr_gid
    except KeyError:
        raise UserNotValid(f"{host} knows no group {group}") from None
    if account.uid and gid not in os.getgrouplist(account.user, own_gid):
        raise UserNotValid(f"on {host}, {account.user} is not in the group {group}")
    os.setresgid(gid, gid, gid)
    return account._replace(group=group)


def take_limits(user: str, rules_folder: str, *, to_run_job: bool = False) -> None:
    """Those of limits.conf, from pam_limits itself."""
    try:
        pam = ctypes.CDLL("libpam.so.0")
    except OSError:
        return
    handle = ctypes.c_void_p()
    conversation = (ctypes.c_void_p * 2)(ctypes.cast(_decline, ctypes.c_void_p), None)
    arguments = (os.fsencode(user), conversation)
    has_sites_rules = os.path.exists(f"/etc/pam.d/{PAM_SERVICE}")
    if not has_sites_rules and hasattr(pam, "pam_start_confdir"):
        folder = os.fsencode(rules_folder)
        if not pam.pam_start_confdir(
            PAM_SERVICE.encode(), *arguments, folder, ctypes.byref(handle)
        ):
            pam.pam_end(handle, pam.pam_open_session(handle, _PAM_SILENT))
        return
    service = PAM_SERVICE if has_sites_rules else _OLD_SYSTEMS_SERVICE
    if pam.pam_start(service.encode(), *arguments, ctypes.byref(handle)):
        return
    # SSSD tells of an expired account only in this way. Any other refusal is about logins.
    asks_about_account = has_sites_rules and to_run_job and user != "root"
    if asks_about_account and pam.pam_acct_mgmt(handle, _PAM_SILENT) == _PAM_ACCT_EXPIRED:
        raise UserNotValid(f"PAM says that {user}'s account on {os.uname().nodename} has expired")
    before = cgroups.own_groups() if to_run_job else {}
    pam.pam_end(handle, pam.pam_open_session(handle, _PAM_SILENT))
    _return_to(before)


def _return_to(folders: dict[str, str]) -> None:
    """pam_systemd moves its caller to a session's cgroup, out of reach of the job's limits."""
    now = cgroups.own_groups()
    for folder in {folder for name, folder in folders.items() if now.get(name) != folder}:
        with open(f"{folder}/cgroup.procs", "w") as file:
            file.write(str(os.getpid()))


def unlock_memory() -> None:
    """MPI over InfiniBand locks all the memory that it sends from."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    for limit in (hard, resource.RLIM_INFINITY):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
