"""Finds the settings that name a queue, a node or a QOS that does not exist."""

from collections.abc import Collection

from torsion.pbs.escaping import counted
from torsion.scheduler.config.keys import DEFAULT, GLOBAL_NODE, SettingKey
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.config.value_types import without_mark
from torsion.scheduler.placement.node_names import NodeNames
from torsion.scheduler.placement.node_resources import NodeResources
from torsion.scheduler.reservations.standing import StandingReservation


class Inventory:
    """The queues and nodes that exist. Either is None if it is not known, and is not checked."""

    def __init__(
        self, queues: Collection[str] | None = None, nodes: Collection[NodeResources] | None = None
    ) -> None:
        self.queues = queues
        self.node_names = None if nodes is None else NodeNames(nodes)


def remark_on(policy: Policy, key: SettingKey, inventory: Inventory) -> str:
    """Returns a warning that can follow the setting's name, or ""."""
    if key.label != DEFAULT and key.label.upper() == DEFAULT and key.name != "SRCFG":
        return f"is only for one that is called {key.label}; write {DEFAULT} for all"
    names_a_queue = key.name == "CLASSCFG" and key.label != DEFAULT
    if names_a_queue and inventory.queues is not None and key.label not in inventory.queues:
        return f"has no effect until there is a queue {key.label}"
    if key.attribute == "PDEF":
        return "gives access to that partition, but jobs do not prefer it"
    if remark := _remark_on_qoses(policy, key):
        return remark
    if inventory.node_names is None:
        return ""
    return _remark_on_nodes(policy, key, inventory.node_names)


def _remark_on_qoses(policy: Policy, key: SettingKey) -> str:
    defines_a_qos = key.name == "QOSCFG" and key.label != DEFAULT
    if defines_a_qos and policy.offered_qoses.isdisjoint((key.label, "ALL")):
        return f"has no effect until a QDEF or QLIST names {key.label}"
    if key.attribute in ("QDEF", "QLIST"):
        value = policy.section(key.name, key.label)[key.attribute]
        entries = [value] if key.attribute == "QDEF" else value
        for qos in map(without_mark, entries):
            if qos not in ("", "ALL", DEFAULT) and not policy.section("QOSCFG", qos):
                return f"names {qos}, and there is no QOSCFG[{qos}]"
    return ""


def _remark_on_nodes(policy: Policy, key: SettingKey, nodes: NodeNames) -> str:
    attributes = policy.section(key.name, key.label)
    if key.name == "NODECFG" and key.label not in (DEFAULT, GLOBAL_NODE):
        return "" if nodes.has(key.label) else f"has no effect until there is a node {key.label}"
    if key.attribute == "HOSTLIST":
        unmatched = nodes.unmatched(attributes["HOSTLIST"])
        return f"has {unmatched[0]}, which matches no node" if unmatched else ""
    if "FEATURES" in key.attribute and not nodes.matching(["ALL"], attributes[key.attribute]):
        return "has no effect until a node has them all" if key.name == "SRCFG" else "fits no node"
    if key.attribute == "TASKCOUNT":
        tasks = StandingReservation(key.label, attributes, policy.partition_of).task_count(nodes)
        if tasks < attributes["TASKCOUNT"]:
            return f"is more than the {counted(tasks, 'task')} that its nodes have room for"
    return ""
