"""Access lists, of which there are two kinds.

*Rules*, such as those of `acl_users`, say who may use a queue or the server. *Entries*, such as
those of `managers`, grant rights, and are matched more strictly.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

_ENTRY = re.compile(r"[^\s@,*]+(@[A-Za-z0-9_.*-]+)?")
_RULE = re.compile(r"[+-]?([^\s@,]+( [^\s@,]+)*)?(@[\[\]A-Za-z0-9_.*-]+)?")
_HOST_RANGE = re.compile(r"([^\[]*)\[([0-9]{1,9})-([0-9]{1,9})\](.*)")


def parse_rule(text: str) -> str:
    if not text or not text.isprintable() or not _RULE.fullmatch(text):
        raise ValueError(f"{text!r} is not NAME or NAME@HOST, with or without a + or - before it")
    return text


def admits(rules: Iterable[str], name: str, host: str = "") -> bool:
    """Whether the rules admit a user or group.

    A rule that starts with `-` denies, wherever it stands. A lone `+` admits everyone else, and a
    lone `-` has no effect.
    """
    admitted = False
    for rule in rules:
        if rule == "-":
            continue
        pattern, _, host_pattern = rule.lstrip("+-").partition("@")
        if fnmatchcase(name, pattern or "*") and _host_matches(host, host_pattern or "*"):
            if rule.startswith("-"):
                return False
            admitted = True
    return admitted


def admits_host(rules: Iterable[str], host: str) -> bool:
    """Whether rules that name only hosts, such as those of `acl_hosts`, admit this one."""
    return admits(map(_as_user_rule, rules), "", host)


def parse_entry(text: str) -> str:
    if not _ENTRY.fullmatch(text):
        raise ValueError(f"{text!r} is not USER or USER@HOST")
    return text


def on_server(entries: Iterable[str], user: str, server: str) -> bool:
    """Whether the entries list this user on the server's own host."""
    own_names = (server, server.partition(".")[0], "localhost")
    hosts = _hosts_of_user(entries, user)
    return any(fnmatchcase(name, host or "*") for host in hosts for name in own_names)


def on_named_host(entries: Iterable[str], user: str, host: str, server: str) -> bool:
    """Whether the entries list this user with the exact name of a host that is not the server's.

    Root on another host can act as anyone there, so a pattern never grants that host anything.
    """
    return host in _hosts_of_user(entries, user) and not on_server([f"{user}@{host}"], user, server)


def on_matching_host(entries: Iterable[str], user: str, host: str, server: str) -> bool:
    """Like `on_named_host`, for a list in which a pattern is meant to cover other hosts."""
    patterns = [pattern for pattern in _hosts_of_user(entries, user) if "*" in pattern]
    matched = any(fnmatchcase(host, pattern) for pattern in patterns)
    return matched or on_named_host(entries, user, host, server)


def names_host(entries: Iterable[str], host: str) -> bool:
    """Whether any entry has exactly this host."""
    return any(entry.partition("@")[2] == host for entry in entries)


def _as_user_rule(host_rule: str) -> str:
    sign = "-" if host_rule.startswith("-") else ""
    host = host_rule.lstrip("+-")
    return f"{sign}@{host}" if host else sign


def _host_matches(host: str, pattern: str) -> bool:
    """A short name and a long one match if the short one is the other's first part."""
    host, pattern = host.lower(), pattern.lower()
    short_host, short_pattern = host.partition(".")[0], pattern.partition(".")[0]
    if host_range := _HOST_RANGE.fullmatch(pattern):
        return _is_in_range(host, host_range) or _is_in_range(short_host, host_range)
    return fnmatchcase(host, pattern) or host == short_pattern or short_host == pattern


def _is_in_range(host: str, host_range: re.Match[str]) -> bool:
    """In `node[1-20]`, the brackets hold numbers, and not characters as the shell's do."""
    prefix, first, last, suffix = host_range.groups()
    for digits in re.finditer("[0-9]{1,20}", host):
        rest = host[digits.end() :]
        if not (fnmatchcase(rest, suffix) or fnmatchcase(rest, suffix.partition(".")[0])):
            continue
        # The prefix may itself end in digits.
        for start in range(*digits.span()):
            number = int(host[start : digits.end()])
            if int(first) <= number <= int(last) and fnmatchcase(host[:start], prefix):
                return True
    return False


def _hosts_of_user(entries: Iterable[str], user: str) -> list[str]:
    parts = (entry.partition("@") for entry in entries)
    return [host for name, _, host in parts if name == user]
