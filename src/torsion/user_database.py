"""Facts from this host's user database: account expiry, groups, and how long to cache a look-up.

Shepherds import this module, so it uses the standard library alone.
"""

import ctypes
import os
import re
import time
from contextlib import suppress
from functools import lru_cache

# A group as the server knows it: its name, its id, and whether a node must know it by that name.
Group = tuple[str, int, bool]
Version = tuple[object, ...]

_DAY_S = 24 * 3600
_NSSWITCH_FILE = "/etc/nsswitch.conf"
_FILES = (_NSSWITCH_FILE, "/etc/passwd", "/etc/shadow", "/etc/group")
_LOCAL_SOURCES = {"files", "systemd"}
_LOCAL_ANSWER_VALID_S = 30.0
# A network directory gives no sign of a change, so its answers are reused only for a moment.
_NETWORK_ANSWER_VALID_S = 1.0
_DEFAULT_MIN_GID = 1000
_NOGROUP_GID = 65534
_SHADOW_BUFFER_BYTES = 1 << 16


class _ShadowEntry(ctypes.Structure):
    """C's `struct spwd`. Python 3.13 and later have no module for the shadow file."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("password", ctypes.c_char_p),
        ("password_ageing", ctypes.c_long * 5),
        ("expires_on", ctypes.c_long),
        ("flags", ctypes.c_ulong),
    )


def version() -> Version:
    """Returns a value that changes whenever the local user files or the date do.

    No network directory is asked, so this function cannot hang.
    """
    today = int(time.time() // _DAY_S)
    return (today, *map(_file_signature, _FILES))


def still_holds(asked_in: Version, age_s: float) -> bool:
    """Returns whether a cached answer may be used again, given the `version` before its look-up."""
    valid_s = _NETWORK_ANSWER_VALID_S if _uses_network(asked_in) else _LOCAL_ANSWER_VALID_S
    return age_s < valid_s and asked_in == version()


def why_expired(user: str, uid: int, host: str) -> str:
    """Returns a sentence that says when the user's account expired, or "" if it has not.

    An expired password does not count. Only root can read the date, and the look-up can hang.
    Root's own date is ignored, because root must be able to manage the cluster.
    """
    if uid == 0:
        return ""
    entry = _ShadowEntry()
    found = ctypes.c_void_p()
    buffer = ctypes.create_string_buffer(_SHADOW_BUFFER_BYTES)
    buffer_size = ctypes.c_size_t(len(buffer))
    ctypes.CDLL(None).getspnam_r(
        os.fsencode(user), ctypes.byref(entry), buffer, buffer_size, ctypes.byref(found)
    )
    # As in pam_unix, an account is closed from the start of its expiry day, and -1 means never.
    if not found or not 0 <= entry.expires_on <= time.time() // _DAY_S:
        return ""
    date = time.strftime("%Y-%m-%d", time.gmtime(entry.expires_on * _DAY_S))
    return f"{user}'s account on {host} expired on {date}"


def local_groups() -> dict[str, bool]:
    """Maps each group in /etc/group to whether it is a site group: for people, and with members.

    The other groups are users' private groups or system groups, such as wheel and docker, whose
    ids mean something different on each host.
    """
    min_gid = _DEFAULT_MIN_GID
    login_defs = _read_text("/etc/login.defs")
    if configured := re.search(r"(?m)^\s*GID_MIN\s+([0-9]{1,10})\b", login_defs):
        min_gid = int(configured[1])
    entries = re.findall(r"(?m)^([^:\n]+):[^:\n]*:([0-9]{1,10}):(.*)$", _read_text("/etc/group"))
    return {
        name: bool(members) and int(gid) >= min_gid and int(gid) != _NOGROUP_GID
        for name, gid, members in entries
    }


def site_groups() -> frozenset[str]:
    """Returns the names of the site groups in /etc/group, as `local_groups` defines them."""
    return frozenset(name for name, is_site_group in local_groups().items() if is_site_group)


def _file_signature(path: str) -> object:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_ctime_ns
    return None


@lru_cache(maxsize=1)
def _uses_network(_: Version) -> bool:
    """Returns whether users or groups come from a network directory, such as LDAP.

    The argument only tells the cache when to read nsswitch.conf again.
    """
    nsswitch = _read_text(_NSSWITCH_FILE)
    lines = re.findall(r"(?m)^\s*(?:passwd|shadow|group)\s*:([^#\n]*)", nsswitch)
    # Words in brackets, such as [NOTFOUND=return], are actions and not sources.
    sources = re.sub(r"\[[^]]*\]", " ", " ".join(lines)).split()
    return not _LOCAL_SOURCES.issuperset(sources)


def _read_text(path: str) -> str:
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""
