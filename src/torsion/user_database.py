"""This host's users and groups: whether an account has expired, and how long an answer holds.

Standard library only, for shepherds use it too.
"""

import ctypes
import os
import re
import time
from contextlib import suppress
from functools import lru_cache

# A group as the server has it: its name, its id, and whether a node must know it by that name.
Group = tuple[str, int, bool]
Version = tuple[object, ...]

_DAY_S = 24 * 3600
_FILES = ("/etc/nsswitch.conf", "/etc/passwd", "/etc/shadow", "/etc/group")
_LOCAL_SOURCES = {"files", "systemd"}
# A network directory gives no sign of a change, so its answers are reused only for a moment.
_LOCAL_ANSWER_HOLDS_S, _NETWORK_ANSWER_HOLDS_S = 30.0, 1.0
_USUAL_LOWEST_GID, _NO_GROUP_GID = 1000, 65534
_SHADOW_ENTRY_BYTES = 1 << 16


class _ShadowEntry(ctypes.Structure):
    """`struct spwd`. Python's own module for it is gone since 3.13."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("password", ctypes.c_char_p),
        ("password_ageing", ctypes.c_long * 5),
        ("expires_on", ctypes.c_long),
        ("flags", ctypes.c_ulong),
    )


def version() -> Version:
    """It changes with the local files and with the date. It asks no directory, so cannot hang."""
    return (int(time.time() // _DAY_S), *map(_signature, _FILES))


def still_holds(asked_in: Version, age_s: float) -> bool:
    """Whether an answer may be used again. `asked_in` is the version from before the look-up."""
    holds_s = _NETWORK_ANSWER_HOLDS_S if _uses_network(asked_in) else _LOCAL_ANSWER_HOLDS_S
    return age_s < holds_s and asked_in == version()


def why_expired(user: str, uid: int, host: str) -> str:
    """Empty unless the account itself has expired; its password does not count. This can hang.

    Only root can read the date. Root's own is ignored, for root must be able to manage the cluster.
    """
    if uid == 0:
        return ""
    entry, found = _ShadowEntry(), ctypes.c_void_p()
    strings = ctypes.create_string_buffer(_SHADOW_ENTRY_BYTES)
    size = ctypes.c_size_t(len(strings))
    ctypes.CDLL(None).getspnam_r(
        os.fsencode(user), ctypes.byref(entry), strings, size, ctypes.byref(found)
    )
    # As pam_unix has it: an account is closed from the start of that day, and -1 is never.
    if not found or not 0 <= entry.expires_on <= time.time() // _DAY_S:
        return ""
    date = time.strftime("%Y-%m-%d", time.gmtime(entry.expires_on * _DAY_S))
    return f"{user}'s account on {host} expired on {date}"


def local_groups() -> dict[str, bool]:
    """The groups in this host's own file, each with whether it is for people and has members.

    The others are users' private groups, or the system's, such as wheel and docker, whose ids mean
    something else on each host.
    """
    lowest = _USUAL_LOWEST_GID
    if configured := re.search(r"(?m)^\s*GID_MIN\s+([0-9]{1,10})\b", _text("/etc/login.defs")):
        lowest = int(configured[1])
    entries = re.findall(r"(?m)^([^:\n]+):[^:\n]*:([0-9]{1,10}):(.*)$", _text("/etc/group"))
    return {
        name: bool(members) and int(gid) >= lowest and int(gid) != _NO_GROUP_GID
        for name, gid, members in entries
    }


def site_groups() -> frozenset[str]:
    """The groups of people that this host's own file has."""
    return frozenset(name for name, for_people in local_groups().items() if for_people)


def _signature(path: str) -> object:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_ctime_ns
    return None


@lru_cache(maxsize=1)
def _uses_network(_: Version) -> bool:
    """The argument only tells the cache when to read the file again."""
    lines = re.findall(r"(?m)^\s*(?:passwd|shadow|group)\s*:([^#\n]*)", _text(_FILES[0]))
    sources = re.sub(r"\[[^]]*\]", " ", " ".join(lines)).split()
    return not _LOCAL_SOURCES.issuperset(sources)


def _text(path: str) -> str:
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""
