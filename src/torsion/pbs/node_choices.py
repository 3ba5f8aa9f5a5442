"""The resources that keep a job on some nodes, or off them. Bad text raises ValueError."""

from collections.abc import Callable

from torsion.pbs import node_spec
from torsion.pbs.node_spec import NodeChoices

_EVERY_PARTITION = {"ALL", "DEFAULT"}
_SET_RULES = ("ANYOF", "ONEOF", "FIRSTOF")


def _hosts(text: str) -> NodeChoices:
    hosts = node_spec.parse_hosts(text)
    return NodeChoices([], list(hosts)) if text.startswith("^") else NodeChoices([hosts], [])


def _partitions(text: str) -> NodeChoices:
    names = node_spec.parse_names(text)
    return NodeChoices([names] if _EVERY_PARTITION.isdisjoint(names) else [], [])


def _system(text: str) -> NodeChoices:
    """Every node runs Linux. Any other kind of system must be a property."""
    return NodeChoices([] if text.lower() == "linux" else [node_spec.parse_names(text)], [])


def _node_set(text: str) -> NodeChoices:
    rule, kind, names, *_ = [*text.split(":", 2), "", ""]
    if rule.upper() not in _SET_RULES or kind.upper() != "FEATURE" or not names:
        raise ValueError(f"{text[:200]!r} is not such as ANYOF:FEATURE:intel:amd")
    return NodeChoices([node_spec.parse_names(names)], [])


PARSERS: dict[str, Callable[[str], NodeChoices]] = {
    "feature": node_spec.parse_features,
    "neednodes": node_spec.parse_needed_nodes,
    **dict.fromkeys(("host", "hostlist"), _hosts),
    "excludenodes": lambda text: NodeChoices([], list(node_spec.parse_hosts(text))),
    "partition": _partitions,
    **dict.fromkeys(("arch", "opsys", "os"), _system),
    "nodeset": _node_set,
}


def choices_in(resources: dict[str, str]) -> NodeChoices:
    found = NodeChoices([], [])
    for name, text in resources.items():
        if name in PARSERS:
            among, avoided = PARSERS[name](text)
            found.among.extend(among)
            found.avoided.extend(avoided)
    return found


def wants_like_nodes(resources: dict[str, str]) -> bool:
    """Whether all of the job's nodes must have the same one of several properties."""
    text = resources.get("nodeset", "ANYOF")
    return not text.upper().startswith("ANYOF") and len(_node_set(text).among[0]) > 1
