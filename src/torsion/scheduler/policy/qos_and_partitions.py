"""Which QOSes and partitions a job's credentials give it access to."""

from collections.abc import Collection, Iterable, Sequence

from torsion.model.scheduler_records import Credential
from torsion.scheduler.config.keys import DEFAULT
from torsion.scheduler.config.policy import Attributes, Policy
from torsion.scheduler.config.value_types import without_mark


def allowed_qoses(policy: Policy, credentials: Iterable[Credential]) -> list[str]:
    """Returns the QOSes that the job may use, with its default first."""
    sources = [*map(policy.of, credentials), policy.section("SYSCFG")]
    known = policy.sections.get("QOSCFG", {})
    allowed = _combine_lists(sources, "QDEF", "QLIST", known, for_everyone=[DEFAULT])
    defaults = [without_mark(source["QDEF"]) for source in sources if source.get("QDEF")]
    preferred = [name for name in (*defaults, DEFAULT) if name in allowed]
    return list(dict.fromkeys((*preferred, *allowed))) or [DEFAULT]


class Partitions:
    """The nodes of each partition. It caches its answers, because many jobs ask the same."""

    def __init__(self, policy: Policy, nodes: Collection[str]) -> None:
        self._policy = policy
        self._nodes = nodes
        self._nodes_by_partitions: dict[frozenset[str], tuple[str, ...]] = {}

    def allowed_nodes(self, credentials: Iterable[Credential]) -> tuple[str, ...] | None:
        """Returns the nodes of the partitions that the job may use, or None if it may use all."""
        policy = self._policy
        if not policy.partitions:
            return None
        system = policy.section("SYSCFG")
        sources = [*map(policy.of, credentials), system]
        known = [DEFAULT, *policy.partitions]
        for_everyone = [] if "PLIST" in system else known
        allowed = _combine_lists(sources, "PDEF", "PLIST", known, for_everyone)
        names = self._nodes_of(frozenset(allowed))
        return None if len(names) == len(self._nodes) else names

    def expand(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Adds the nodes of each partition in `names`, which is where `-l partition=` puts it."""
        asked = frozenset(self._policy.partitions).intersection(names)
        return (*names, *self._nodes_of(asked)) if asked else names

    def _nodes_of(self, partitions: frozenset[str]) -> tuple[str, ...]:
        if partitions not in self._nodes_by_partitions:
            partition_of = self._policy.partition_of
            nodes = (node for node in self._nodes if partition_of(node) in partitions)
            self._nodes_by_partitions[partitions] = tuple(nodes)
        return self._nodes_by_partitions[partitions]


def _combine_lists(
    sources: Sequence[Attributes],
    default_attribute: str,
    list_attribute: str,
    known: Collection[str],
    for_everyone: Collection[str],
) -> list[str]:
    """Returns the names that the credentials' lists allow together.

    Ordinary lists are united. If some lists end in &, only what all of those have is allowed.
    The first list that ends in ^ decides alone.
    """
    ordinary: list[list[str]] = []
    intersecting: list[list[str]] = []
    overriding: list[list[str]] = []
    for source in sources:
        entries = [source.get(default_attribute, ""), *source.get(list_attribute, ())]
        names = [name for name in map(without_mark, entries) if name]
        if "ALL" in names:
            names += known
        text = "".join(entries)
        if "&" in text:
            intersecting.append(names)
        elif "^" in text:
            overriding.append(names)
        else:
            ordinary.append(names)
    if overriding:
        allowed = overriding[0]
    elif intersecting:
        first, *others = intersecting
        allowed = [name for name in first if all(name in other for other in others)]
    else:
        allowed = list(for_everyone)
        for names in ordinary:
            allowed += names
    return [name for name in allowed if name != "ALL"]
