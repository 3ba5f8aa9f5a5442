"""Which ways of checkpointing a node has, and which of them a job gets."""

from msgspec.structs import replace

from torsion.model.resource_request import Checkpointing, Mechanism, RequestGroup, ResourceRequest
from torsion.model.run import Allocation
from torsion.model.settings import Node, Server
from torsion.pbs.escaping import one_line
from torsion.rules.state import Cluster
from torsion.scheduler.placement.fit import fits_when_idle

# Nodes have these among their properties. No admin can give one a name like them.
_CRIU, _ROOTS_CRIU, _SCRIPTS = "(CRIU)", "(CRIU for root)", "(checkpoint scripts)"
_OWN_WAY = "-c signal=USR1 lets a job save its own state"


def scripts_of(server: Server, node: Node) -> tuple[str | None, str | None]:
    return (
        node.checkpoint_script or server.checkpoint_script,
        node.restart_script or server.restart_script,
    )


def abilities(server: Server, node: Node) -> tuple[str, ...]:
    hardware = node.hardware
    has = {
        _CRIU: hardware and not hardware.no_criu,
        _ROOTS_CRIU: hardware and hardware.criu_for_root,
        _SCRIPTS: all(scripts_of(server, node)),
    }
    return tuple([name for name, present in has.items() if present])


def serving(mechanism: Mechanism | None, user: str) -> dict[str, Mechanism]:
    """By the ability that a node needs, in order of preference."""
    every = {_SCRIPTS: Mechanism.SCRIPTS, _ROOTS_CRIU if user == "root" else _CRIU: Mechanism.CRIU}
    return {name: it for name, it in every.items() if mechanism in (None, it)}


def confined(cluster: Cluster, shape: RequestGroup) -> ResourceRequest:
    """Its request, kept to the nodes that can checkpoint it, if there are any."""
    wanted = shape.checkpointing
    if wanted is None or wanted.signal or why_none(cluster, shape):
        return shape.request
    return on_one_able_node(shape.request, wanted.mechanism, shape.user)


def on_one_able_node(
    request: ResourceRequest, mechanism: Mechanism | None, user: str
) -> ResourceRequest:
    able = tuple(serving(mechanism, user))
    return replace(request, chunks=(request.as_one_chunk(),), among=(*request.among, able))


def why_none(cluster: Cluster, shape: RequestGroup) -> str:
    """Empty if some node could checkpoint a job of this shape, which asks for that."""
    wanted, request = shape.checkpointing, shape.request
    assert wanted is not None
    if wanted.signal:
        return ""
    if sum(it.count for it in request.chunks if it.scattered) > 1:
        return f"it spans nodes, where only the application can checkpoint; {_OWN_WAY}"
    names = serving(wanted.mechanism, shape.user)
    if able := [it for it in cluster.capacity.rooms.values() if not it.names.isdisjoint(names)]:
        fits = fits_when_idle(on_one_able_node(request, wanted.mechanism, shape.user), able)
        return "" if fits else f"it fits on no one node that can take checkpoints; {_OWN_WAY}"
    lacks = []
    if wanted.mechanism is not Mechanism.SCRIPTS:
        known = (it.record for it in cluster.nodes.values() if it.record.hardware)
        causes = (f" (on {it.name}, {it.hardware and it.hardware.no_criu})" for it in known)
        lacks.append(f"a working CRIU{one_line(next(causes, ''))}")
    if wanted.mechanism is not Mechanism.CRIU:
        lacks.append("a checkpoint_script and restart_script")
    return f"no node has {' or '.join(lacks)}; {_OWN_WAY}"


def for_run(
    cluster: Cluster,
    shape: RequestGroup,
    allotments: tuple[Allocation, ...],
    bound: Mechanism | None,
) -> Checkpointing | None:
    """A restart is `bound` to the mechanism of its image, and is refused there if it has gone."""
    wanted = shape.checkpointing
    if bound:
        # qalter may have taken its signal away.
        own = wanted if wanted and (wanted.signal or bound is not Mechanism.SIGNAL) else None
        return replace(own or Checkpointing(), mechanism=bound)
    if wanted is None or wanted.signal:
        return wanted
    names = cluster.capacity.rooms[allotments[0].node].names
    usable = [it for name, it in serving(wanted.mechanism, shape.user).items() if name in names]
    return replace(wanted, mechanism=usable[0]) if usable and len(allotments) == 1 else None
