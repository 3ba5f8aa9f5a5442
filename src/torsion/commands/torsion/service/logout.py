"""Finds out whether systemd kills a user's daemons when the user logs out, and prevents it."""

import pwd
import re
import shlex
from contextlib import suppress

from torsion.commands.torsion.service import programs

# The service, object and interface of systemd-logind on D-Bus.
_LOGIND = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")


def why_logout_kills(pid: int) -> str:
    """Says why the process ends when its user logs out. It is empty if the process survives."""
    try:
        with open(f"/proc/{pid}/cgroup") as file:
            cgroups = file.read()
    except OSError:
        return ""
    if in_user_manager := re.search(r"/user@(\d+)\.service/", cgroups):
        if _linger_setting(in_user_manager[1]) == "Linger=no":
            return "systemd ends your services when you log out"
        return ""
    in_session = re.search(r"/user-(\d+)\.slice/session-[^/]*\.scope", cgroups)
    if in_session and _logind_kills_sessions_of(int(in_session[1])):
        return "systemd-logind kills a session's processes when you log out"
    return ""


def try_to_enable_linger(user: str) -> bool:
    """Asks systemd to run the user's own manager from boot on, and returns whether it does."""
    if _linger_setting(user) == "Linger=yes":
        return True
    programs.output_of("loginctl", "--no-ask-password", "enable-linger", user)
    return _linger_setting(user) == "Linger=yes"


def user_name(uid: int) -> str:
    """The user's name or, for a user who has none, the uid as text."""
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def _linger_setting(user: str) -> str:
    return programs.output_of("loginctl", "show-user", user, "--property=Linger")


def _logind_kills_sessions_of(uid: int) -> bool:
    settings = ("KillUserProcesses", "KillOnlyUsers", "KillExcludeUsers")
    lines = programs.output_of("busctl", "get-property", *_LOGIND, *settings).splitlines()
    if len(lines) != len(settings):
        return False
    # busctl prints a flag as `b true`, and a list as `as 2 "ada" "bob"`.
    kills_by_default = lines[0] == "b true"
    only_users = shlex.split(lines[1])[2:]
    spared_users = shlex.split(lines[2])[2:] or ["root"]
    # This is logind's own order: either list overrules the flag.
    user = user_name(uid)
    if user in spared_users:
        return False
    return user in only_users if only_users else kills_by_default
