"""Settings that name a queue, a node or a QOS which is not there."""

from collections.abc import Collection

from torsion.pbs.escaping import counted
from torsion.scheduler.config.keys import DEFAULT, GLOBAL_NODE, SettingKey
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.config.value_types import unmarked
from torsion.scheduler.placement.node_names import NodeNames
from torsion.scheduler.placement.node_resources import NodeResources
from torsion.scheduler.reservations.standing import StandingReservation


class Inventory:
    """Each is None where it is not known."""

    def __init__(
        self, queues: Collection[str] | None = None, rooms: Collection[NodeResources] | None = None
    ) -> None:
        self.queues = queues
        self.rooms = None if rooms is None else NodeNames(rooms)


def remark_on(policy: Policy, key: SettingKey, inventory: Inventory) -> str:
    """To follow the setting's name."""
    queues, rooms = inventory.queues, inventory.rooms
    if key.label != DEFAULT and key.label.upper() == DEFAULT and key.name != "SRCFG":
        return f"is only for one that is called {key.label}; write {DEFAULT} for all"
    is_absent = queues is not None and key.label != DEFAULT and key.label not in queues
    if key.name == "CLASSCFG" and is_absent:
        return f"has no effect until there is a queue {key.label}"
    if key.attribute == "PDEF":
        return "gives access to that partition, but jobs do not prefer it"
    return _about_qoses(policy, key) or (
        _about_nodes(policy, key, rooms) if rooms is not None else ""
    )


def _about_qoses(policy: Policy, key: SettingKey) -> str:
    if (
        key.name == "QOSCFG"
        and key.label != DEFAULT
        and policy.offered_qoses.isdisjoint((key.label, "ALL"))
    ):
        return f"has no effect until a QDEF or QLIST names {key.label}"
    if key.attribute in ("QDEF", "QLIST"):
        value = policy.section(key.name, key.label)[key.attribute]
        for qos in map(unmarked, [value] if key.attribute == "QDEF" else value):
            if qos not in ("", "ALL", DEFAULT) and not policy.section("QOSCFG", qos):
                return f"names {qos}, and there is no QOSCFG[{qos}]"
    return ""


def _about_nodes(policy: Policy, key: SettingKey, rooms: NodeNames) -> str:
    attributes = policy.section(key.name, key.label)
    if key.name == "NODECFG" and key.label not in (DEFAULT, GLOBAL_NODE):
        return "" if rooms.has(key.label) else f"has no effect until there is a node {key.label}"
    if key.attribute == "HOSTLIST":
        missing = rooms.unmatched(attributes["HOSTLIST"])
        return f"has {missing[0]}, which matches no node" if missing else ""
    if "FEATURES" in key.attribute and not rooms.matching(["ALL"], attributes[key.attribute]):
        return "has no effect until a node has them all" if key.name == "SRCFG" else "fits no node"
    if key.attribute == "TASKCOUNT":
        standing = StandingReservation(key.label, attributes, policy.partition_of)
        if (tasks := standing.tasks_on(rooms)) < attributes["TASKCOUNT"]:
            return f"is more than the {counted(tasks, 'task')} that its nodes have room for"
    return ""
