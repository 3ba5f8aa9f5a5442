"""The resources that keep a job on some nodes, or off them. Bad text raises ValueError."""

from collections.abc import Callable

from torsion.pbs import node_spec
from torsion.pbs.node_spec import NodeChoices

_EVERY_PARTITION = {"ALL", "DEFAULT"}
_SET_RULES = ("ANYOF", "ONEOF", "FIRSTOF")


def needs_common_property(node_set: str) -> bool:
    """Whether a `nodeset` needs all of a job's nodes to have the same one of several properties."""
    return not node_set.upper().startswith("ANYOF") and len(_parse_node_set(node_set).among[0]) > 1


def _parse_host_list(text: str) -> NodeChoices:
    if text.startswith("^"):
        return _parse_excluded_hosts(text)
    return NodeChoices([node_spec.parse_hosts(text)], [])


def _parse_excluded_hosts(text: str) -> NodeChoices:
    return NodeChoices([], list(node_spec.parse_hosts(text)))


def _parse_partitions(text: str) -> NodeChoices:
    names = node_spec.parse_alternatives(text)
    return NodeChoices([names] if _EVERY_PARTITION.isdisjoint(names) else [], [])


def _parse_system(text: str) -> NodeChoices:
    """Every node runs Linux. Any other kind of system must be a property of the node."""
    return NodeChoices([] if text.lower() == "linux" else [node_spec.parse_alternatives(text)], [])


def _parse_node_set(text: str) -> NodeChoices:
    rule, _, rest = text.partition(":")
    kind, _, names = rest.partition(":")
    if rule.upper() not in _SET_RULES or kind.upper() != "FEATURE" or not names:
        raise ValueError(f"{text[:200]!r} is not such as ANYOF:FEATURE:intel:amd")
    return NodeChoices([node_spec.parse_alternatives(names)], [])


PARSERS: dict[str, Callable[[str], NodeChoices]] = {
    "feature": node_spec.parse_features,
    "neednodes": node_spec.parse_needed_nodes,
    "host": _parse_host_list,
    "hostlist": _parse_host_list,
    "excludenodes": _parse_excluded_hosts,
    "partition": _parse_partitions,
    **dict.fromkeys(("arch", "opsys", "os"), _parse_system),
    "nodeset": _parse_node_set,
}
