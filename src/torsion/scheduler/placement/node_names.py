"""Finding nodes by name or pattern, without a walk over all of them for each question."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import attrgetter

from torsion.pbs.host_regex import compile_host_pattern
from torsion.scheduler.placement.node_resources import NodeResources

_ALL = ("ALL", "[ALL]")


class NodeNames:
    """It keeps its answers, so it must be replaced when a node comes, goes or changes."""

    def __init__(self, rooms: Iterable[NodeResources]) -> None:
        self._rooms = rooms
        self._by_pattern: dict[str, list[NodeResources]] = {}
        self._matching: dict[tuple[tuple[str, ...], tuple[str, ...]], list[NodeResources]] = {}

    def has(self, name: str) -> bool:
        """Whether a node has exactly this name, with or without its domain."""
        rooms = self._by_alias.get(name.lower(), ())
        return any(name in (room.name, room.name.partition(".")[0]) for room in rooms)

    def matching(
        self, patterns: Sequence[str], features: Sequence[str] = ()
    ) -> list[NodeResources]:
        """The nodes that match a pattern and have all the features, by name. Do not change it."""
        key = (tuple(patterns), tuple(features))
        if key not in self._matching:
            found = {room for pattern in patterns for room in self._matches(pattern)}
            suitable = (room for room in found if room.names.issuperset(features))
            self._matching[key] = sorted(suitable, key=attrgetter("name"))
        return self._matching[key]

    def unmatched(self, patterns: Sequence[str]) -> list[str]:
        return [pattern for pattern in patterns if not self._matches(pattern)]

    @cached_property
    def _by_alias(self) -> dict[str, list[NodeResources]]:
        """As in Maui, case does not matter. A node also goes by its name without the domain."""
        by_alias: dict[str, list[NodeResources]] = {}
        for room in self._rooms:
            for alias in {room.name.lower(), room.name.lower().partition(".")[0]}:
                by_alias.setdefault(alias, []).append(room)
        return by_alias

    def _matches(self, pattern: str) -> list[NodeResources]:
        """A pattern that is a node's name means that node alone, so `n1` is not `n10`."""
        by_alias = self._by_alias
        if pattern not in _ALL and pattern.lower() in by_alias:
            return by_alias[pattern.lower()]
        if pattern not in self._by_pattern:
            aliases: Iterable[str] = by_alias
            if pattern not in _ALL:
                expression = re.compile(compile_host_pattern(pattern).pattern, re.IGNORECASE)
                aliases = filter(expression.search, by_alias)
            self._by_pattern[pattern] = [room for alias in aliases for room in by_alias[alias]]
        return self._by_pattern[pattern]
