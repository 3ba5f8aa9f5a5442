"""Becoming a user, for good. Look-ups can hang, so only a process that can be killed does this."""

import ctypes
import grp
import os
import pwd
import resource
from contextlib import suppress

from torsion.model.account import Account, job_shell

PAM_SERVICE = "torsion"
PAM_RULES = b"session optional pam_limits.so\n"

_Conversation = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)
_PAM_CONV_ERR, _PAM_SILENT = 19, 0x8000
_decline = _Conversation(lambda *_: _PAM_CONV_ERR)


class Unwelcome(Exception):
    """This host cannot act for that user."""


def look_up(user: str, uid: int) -> tuple[Account, int]:
    """The account, and its group's id."""
    host = os.uname().nodename
    if os.geteuid() not in (0, uid):
        raise Unwelcome(f"the daemon on {host} is not root, so it cannot act for {user}")
    try:
        entry = pwd.getpwnam(user)
    except KeyError:
        advice = "if its user directory is down, this is temporary"
        raise Unwelcome(f"{host} knows no user {user}; {advice}") from None
    if entry.pw_uid != uid:
        raise Unwelcome(
            f"users' names and ids must agree across hosts: {user} has uid {entry.pw_uid}"
            f" on {host}, but {uid} on the server"
        )
    try:
        group = grp.getgrgid(entry.pw_gid).gr_name
    except KeyError:
        group = str(entry.pw_gid)
    shell = job_shell(entry.pw_shell)
    return Account(user, uid, group, os.fsencode(entry.pw_dir), os.fsencode(shell)), entry.pw_gid


def become(account: Account, gid: int, group: str = "") -> Account:
    """With another `group`, the user's own stays among the supplementary ones."""
    if os.geteuid() == 0:
        os.initgroups(account.user, gid)
        os.setresgid(gid, gid, gid)
        account = join(account, group, gid) if group else account
        os.setresuid(account.uid, account.uid, account.uid)
    return account


def join(account: Account, group: str, own_gid: int) -> Account:
    """Makes it this process's primary group, which takes root."""
    if group == account.group:
        return account
    host = os.uname().nodename
    try:
        gid = grp.getgrnam(group).gr_gid
    except KeyError:
        raise Unwelcome(f"{host} knows no group {group}") from None
    if account.uid and gid not in os.getgrouplist(account.user, own_gid):
        raise Unwelcome(f"on {host}, {account.user} is not in the group {group}")
    os.setresgid(gid, gid, gid)
    return account._replace(group=group)


def take_limits(user: str, rules_folder: str) -> None:
    """Those of limits.conf, from pam_limits itself. Old systems need the site's own rules file."""
    try:
        pam = ctypes.CDLL("libpam.so.0")
    except OSError:
        return
    handle = ctypes.c_void_p()
    conversation = (ctypes.c_void_p * 2)(ctypes.cast(_decline, ctypes.c_void_p), None)
    arguments = (PAM_SERVICE.encode(), os.fsencode(user), conversation)
    if os.path.exists(f"/etc/pam.d/{PAM_SERVICE}"):
        failed = pam.pam_start(*arguments, ctypes.byref(handle))
    elif hasattr(pam, "pam_start_confdir"):
        failed = pam.pam_start_confdir(*arguments, os.fsencode(rules_folder), ctypes.byref(handle))
    else:
        return
    if not failed:
        pam.pam_end(handle, pam.pam_open_session(handle, _PAM_SILENT))


def unlock_memory() -> None:
    """MPI over InfiniBand locks all the memory that it sends from."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    for limit in (hard, resource.RLIM_INFINITY):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
