"""Access lists: those that grant rights, and those that say who may use a queue."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

_ENTRY = re.compile(r"[^\s@,*]+(@[A-Za-z0-9_.*-]+)?")
_RULE = re.compile(r"[+-]?([^\s@,]+( [^\s@,]+)*)?(@[\[\]A-Za-z0-9_.*-]+)?")
_RANGED = re.compile(r"([^\[]*)\[([0-9]{1,9})-([0-9]{1,9})\](.*)")


def parse_rule(text: str) -> str:
    if not text or not text.isprintable() or not _RULE.fullmatch(text):
        raise ValueError(f"{text!r} is not NAME or NAME@HOST, with or without a + or - before it")
    return text


def admits(rules: Iterable[str], name: str, host: str = "") -> bool:
    """A rule that starts with `-` denies, wherever it stands. A lone `+` admits all the rest."""
    admitted = False
    for rule in rules:
        pattern, _, host_pattern = rule.lstrip("+-").partition("@")
        matches = fnmatchcase(name, pattern or "*") and _is_host(host, host_pattern or "*")
        if matches and rule.startswith("-") and rule != "-":
            return False
        admitted = admitted or (matches and rule != "-")
    return admitted


def admits_host(rules: Iterable[str], host: str) -> bool:
    signed = ((rule[0] * rule.startswith("-"), rule.lstrip("+-")) for rule in rules)
    return admits((f"{sign}@{name}" if name else sign for sign, name in signed), "", host)


def _is_host(host: str, pattern: str) -> bool:
    """A short name and a long one match if either is the other's first part."""
    host, pattern = host.lower(), pattern.lower()
    short, short_pattern = host.partition(".")[0], pattern.partition(".")[0]
    if ranged := _RANGED.fullmatch(pattern):
        return _is_in_range(host, ranged) or _is_in_range(short, ranged)
    return fnmatchcase(host, pattern) or host == short_pattern or short == pattern


def _is_in_range(host: str, ranged: re.Match[str]) -> bool:
    """In `node[1-20]`, the brackets hold numbers, and not characters as the shell's do."""
    before, first, last, after = ranged.groups()
    return any(
        int(first) <= int(host[start : digits.end()]) <= int(last)
        and fnmatchcase(host[:start], before)
        and any(fnmatchcase(host[digits.end() :], end) for end in (after, after.partition(".")[0]))
        for digits in re.finditer("[0-9]{1,20}", host)
        for start in range(*digits.span())
    )


def parse_entry(text: str) -> str:
    if not _ENTRY.fullmatch(text):
        raise ValueError(f"{text!r} is not USER or USER@HOST")
    return text


def on_server(entries: Iterable[str], user: str, server: str) -> bool:
    """Whether the list admits this user on the server's own host."""
    own_names = (server, server.partition(".")[0], "localhost")
    return any(
        fnmatchcase(name, host or "*") for host in _hosts(entries, user) for name in own_names
    )


def on_named_host(entries: Iterable[str], user: str, host: str, server: str) -> bool:
    """Root on another host can pose as anyone there, so a pattern never grants it anything."""
    return host in _hosts(entries, user) and not on_server([f"{user}@{host}"], user, server)


def on_matching_host(entries: Iterable[str], user: str, host: str, server: str) -> bool:
    """As `on_named_host`, for a list in which a pattern is meant to reach other hosts."""
    patterns = [pattern for pattern in _hosts(entries, user) if "*" in pattern]
    matched = any(fnmatchcase(host, pattern) for pattern in patterns)
    return matched or on_named_host(entries, user, host, server)


def names_host(entries: Iterable[str], host: str) -> bool:
    return any(entry.partition("@")[2] == host for entry in entries)


def _hosts(entries: Iterable[str], user: str) -> list[str]:
    pairs = (entry.partition("@") for entry in entries)
    return [host for name, _, host in pairs if name == user]
