"""Finds nodes by name or by pattern, without walking over all nodes for each question."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import attrgetter

from torsion.pbs.host_regex import compile_host_pattern
from torsion.scheduler.placement.node_resources import NodeResources

_ALL = ("ALL", "[ALL]")


class NodeNames:
    """An index of nodes by name.

    It caches its answers, so it must be replaced when a node comes, goes or changes.
    """

    def __init__(self, nodes: Iterable[NodeResources]) -> None:
        self._nodes = nodes
        self._by_pattern: dict[str, list[NodeResources]] = {}
        self._matching: dict[tuple[tuple[str, ...], tuple[str, ...]], list[NodeResources]] = {}

    def has(self, name: str) -> bool:
        """Whether a node has exactly this name, with or without its domain."""
        nodes = self._by_alias.get(name.lower(), ())
        return any(name in (node.name, node.name.partition(".")[0]) for node in nodes)

    def matching(
        self, patterns: Sequence[str], features: Sequence[str] = ()
    ) -> list[NodeResources]:
        """Returns the nodes that match a pattern and have all the features, sorted by name.

        The list is cached, so the caller must not change it.
        """
        key = (tuple(patterns), tuple(features))
        if key not in self._matching:
            found = {node for pattern in patterns for node in self._matches(pattern)}
            suitable = (node for node in found if node.names.issuperset(features))
            self._matching[key] = sorted(suitable, key=attrgetter("name"))
        return self._matching[key]

    def unmatched(self, patterns: Sequence[str]) -> list[str]:
        """Returns the patterns that match no node."""
        return [pattern for pattern in patterns if not self._matches(pattern)]

    @cached_property
    def _by_alias(self) -> dict[str, list[NodeResources]]:
        """The nodes by name, with and without the domain. As in Maui, case does not matter."""
        by_alias: dict[str, list[NodeResources]] = {}
        for node in self._nodes:
            for alias in {node.name.lower(), node.name.lower().partition(".")[0]}:
                by_alias.setdefault(alias, []).append(node)
        return by_alias

    def _matches(self, pattern: str) -> list[NodeResources]:
        by_alias = self._by_alias
        # A pattern that is a node's name means that node alone, so `n1` does not match `n10`.
        if pattern not in _ALL and pattern.lower() in by_alias:
            return by_alias[pattern.lower()]
        if pattern not in self._by_pattern:
            aliases: Iterable[str] = by_alias
            if pattern not in _ALL:
                expression = re.compile(compile_host_pattern(pattern).pattern, re.IGNORECASE)
                aliases = filter(expression.search, by_alias)
            self._by_pattern[pattern] = [node for alias in aliases for node in by_alias[alias]]
        return self._by_pattern[pattern]
