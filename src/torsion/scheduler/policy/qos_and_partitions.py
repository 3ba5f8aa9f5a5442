"""Which QOSes and partitions a job's credentials open to it."""

from collections.abc import Collection, Iterable, Sequence

from torsion.model.scheduler_records import Credential
from torsion.scheduler.config.keys import DEFAULT
from torsion.scheduler.config.policy import Attributes, Policy
from torsion.scheduler.config.value_types import unmarked

# A list that ends in & allows only what every such list has. One that ends in ^ alone decides.
_INTERSECTS, _OVERRIDES = "&", "^"


def open_qoses(policy: Policy, holders: Iterable[Credential]) -> list[str]:
    """The default comes first."""
    sources = [*map(policy.of, holders), policy.section("SYSCFG")]
    known = policy.sections.get("QOSCFG", {})
    allowed = _allowed(sources, "QDEF", "QLIST", known, [DEFAULT])
    defaults = [unmarked(source["QDEF"]) for source in sources if source.get("QDEF")]
    preferred = [name for name in (*defaults, DEFAULT) if name in allowed]
    return list(dict.fromkeys((*preferred, *allowed))) or [DEFAULT]


class Partitions:
    """The nodes of each partition. It keeps its answers, because many shapes ask the same."""

    def __init__(self, policy: Policy, nodes: Collection[str]) -> None:
        self._policy, self._nodes = policy, nodes
        self._found: dict[frozenset[str], tuple[str, ...]] = {}

    def open_nodes(self, holders: Iterable[Credential]) -> tuple[str, ...] | None:
        """Returns the nodes of the partitions that the job may use, or None if it may use all."""
        policy = self._policy
        if not policy.partitions:
            return None
        system, known = policy.section("SYSCFG"), [DEFAULT, *policy.partitions]
        sources = [*map(policy.of, holders), system]
        allowed = _allowed(sources, "PDEF", "PLIST", known, [] if "PLIST" in system else known)
        names = self._nodes_of(frozenset(allowed))
        return None if len(names) == len(self._nodes) else names

    def with_nodes(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Adds the nodes of each partition in `names`, which is how `-l partition=` names them."""
        asked = frozenset(self._policy.partitions).intersection(names)
        return (*names, *self._nodes_of(asked)) if asked else names

    def _nodes_of(self, partitions: frozenset[str]) -> tuple[str, ...]:
        if partitions not in self._found:
            partition_of = self._policy.partition_of
            nodes = (node for node in self._nodes if partition_of(node) in partitions)
            self._found[partitions] = tuple(nodes)
        return self._found[partitions]


def _allowed(
    sources: Sequence[Attributes],
    default_attribute: str,
    list_attribute: str,
    known: Collection[str],
    for_everyone: Collection[str],
) -> list[str]:
    lists: dict[str, list[list[str]]] = {"": [], _INTERSECTS: [], _OVERRIDES: []}
    for source in sources:
        entries = [source.get(default_attribute, ""), *source.get(list_attribute, ())]
        names = [name for name in map(unmarked, entries) if name]
        marks = (mark for mark in (_INTERSECTS, _OVERRIDES) if mark in "".join(entries))
        lists[next(marks, "")].append([*names, *known] if "ALL" in names else names)
    if lists[_OVERRIDES]:
        found = lists[_OVERRIDES][0]
    elif lists[_INTERSECTS]:
        first, *others = lists[_INTERSECTS]
        found = [name for name in first if all(name in other for other in others)]
    else:
        found = [*for_everyone, *(name for names in lists[""] for name in names)]
    return [name for name in found if name != "ALL"]
