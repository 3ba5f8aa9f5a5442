"""Which ways of checkpointing each node has, and which of them a job gets."""

from msgspec.structs import replace

from torsion.model.resource_request import Checkpointing, Mechanism, RequestGroup, ResourceRequest
from torsion.model.run import Allocation
from torsion.model.settings import Node, Server
from torsion.pbs.escaping import one_line
from torsion.rules.state import Cluster
from torsion.scheduler.placement.fit import fits_when_idle

# The scheduler sees a node's abilities as properties with these names. No admin can give a node a
# property with such a name.
_CRIU = "(CRIU)"
_CRIU_FOR_ROOT = "(CRIU for root)"
_SCRIPTS = "(checkpoint scripts)"

_SIGNAL_ADVICE = "-c signal=USR1 lets a job save its own state"


def scripts_of(server: Server, node: Node) -> tuple[str | None, str | None]:
    """Returns the site's checkpoint script and restart script for a node."""
    return (
        node.checkpoint_script or server.checkpoint_script,
        node.restart_script or server.restart_script,
    )


def abilities(server: Server, node: Node) -> tuple[str, ...]:
    """Returns the hidden properties that say how a node can take checkpoints."""
    names = []
    if node.hardware and not node.hardware.no_criu:
        names.append(_CRIU)
    if node.hardware and node.hardware.criu_for_root:
        names.append(_CRIU_FOR_ROOT)
    if all(scripts_of(server, node)):
        names.append(_SCRIPTS)
    return tuple(names)


def serving(mechanism: Mechanism | None, user: str) -> dict[str, Mechanism]:
    """Returns the mechanisms that a user's job may get, by the ability that a node needs for each.

    They are in order of preference. A `mechanism` of None accepts any.
    """
    criu = _CRIU_FOR_ROOT if user == "root" else _CRIU
    by_ability = {_SCRIPTS: Mechanism.SCRIPTS, criu: Mechanism.CRIU}
    return {name: offered for name, offered in by_ability.items() if mechanism in (None, offered)}


def confined(cluster: Cluster, group: RequestGroup) -> ResourceRequest:
    """Returns a job's request, limited to the nodes that can checkpoint it if there are any."""
    wanted = group.checkpointing
    if wanted is None or wanted.signal or why_none(cluster, group):
        return group.request
    return on_one_able_node(group.request, wanted.mechanism, group.user)


def on_one_able_node(
    request: ResourceRequest, mechanism: Mechanism | None, user: str
) -> ResourceRequest:
    """Changes a request to ask for all its slots on one node that has the mechanism."""
    any_ability = tuple(serving(mechanism, user))
    return replace(request, chunks=(request.as_one_chunk(),), among=(*request.among, any_ability))


def why_none(cluster: Cluster, group: RequestGroup) -> str:
    """Says why no node could checkpoint a job that asks for it. It is empty if some node could."""
    wanted, request = group.checkpointing, group.request
    assert wanted is not None
    if wanted.signal:
        return ""
    if sum(chunk.count for chunk in request.chunks if chunk.scattered) > 1:
        return f"it spans nodes, where only the application can checkpoint; {_SIGNAL_ADVICE}"
    needed = serving(wanted.mechanism, group.user)
    able = [node for node in cluster.resources.nodes.values() if not node.names.isdisjoint(needed)]
    if not able:
        return f"no node has {_what_nodes_lack(cluster, wanted.mechanism)}; {_SIGNAL_ADVICE}"
    if not fits_when_idle(on_one_able_node(request, wanted.mechanism, group.user), able):
        return f"it does not fit on any single node that can take checkpoints; {_SIGNAL_ADVICE}"
    return ""


def for_first_run(
    cluster: Cluster, group: RequestGroup, allocations: tuple[Allocation, ...]
) -> Checkpointing | None:
    """Returns how a run that starts without an image is checkpointed, or None if it cannot be."""
    wanted = group.checkpointing
    if wanted is None or wanted.signal:
        return wanted
    if len(allocations) > 1:
        return None
    node_properties = cluster.resources.nodes[allocations[0].node].names
    for ability, mechanism in serving(wanted.mechanism, group.user).items():
        if ability in node_properties:
            return replace(wanted, mechanism=mechanism)
    return None


def for_restart(group: RequestGroup, mechanism: Mechanism) -> Checkpointing:
    """Returns how a restart is checkpointed, which is always by the mechanism of its image.

    A node that no longer has that mechanism refuses the restart.
    """
    wanted = group.checkpointing
    # qalter may have taken away the job's checkpointing, or its signal.
    if wanted is None or (mechanism is Mechanism.SIGNAL and not wanted.signal):
        return Checkpointing(mechanism=mechanism)
    return replace(wanted, mechanism=mechanism)


def _what_nodes_lack(cluster: Cluster, mechanism: Mechanism | None) -> str:
    lacking = []
    if mechanism is not Mechanism.SCRIPTS:
        lacking.append(f"a working CRIU{one_line(_example_of_missing_criu(cluster))}")
    if mechanism is not Mechanism.CRIU:
        lacking.append("a checkpoint_script and restart_script")
    return " or ".join(lacking)


def _example_of_missing_criu(cluster: Cluster) -> str:
    for name, node in cluster.nodes.items():
        if node.record.hardware:
            return f" (on {name}, {node.record.hardware.no_criu})"
    return ""
