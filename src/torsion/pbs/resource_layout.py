"""How a job's resources combine into what it asks of nodes, by TORQUE's and Maui's rules."""

from msgspec.structs import replace

from torsion.model.job_refusal import JobRefused, Reason, resource_field
from torsion.model.job_request import Arrangement, Resources, Sharing
from torsion.model.resource_request import Chunk, ProcessLimits, ResourceRequest
from torsion.pbs import node_choices

_GPU_NAMES = ("gpu", "gpus")  # As generic resources, these mean the node's GPUs.
_EXCLUSIVE = (Sharing.SINGLE_JOB, Sharing.SINGLE_TASK)
_TOO_LARGE_TO_STORE = 2**63


def lay_out(resources: Resources, *, exclusive: bool = False) -> ResourceRequest:
    """Returns the scheduler's form of the resources. Raises JobRefused if they conflict."""
    chunks = _with_gpus(chunks_by_node(resources), resources)
    slots = _count_slots(chunks)
    slot_memory_bytes = resources.slot_memory_bytes or 0
    # As in TORQUE, the larger of a total and an amount for each slot holds.
    memory_bytes = max(resources.memory_bytes or 0, _total(slot_memory_bytes, slots, "pmem"))
    process_virtual_bytes = resources.process_virtual_bytes or 0
    virtual_bytes = resources.virtual_bytes or 0
    if virtual_bytes:
        virtual_bytes = max(virtual_bytes, _total(process_virtual_bytes, slots, "pvmem"))
    if slot_memory_bytes:
        chunks = tuple(_with_min_memory(chunk, slot_memory_bytes) for chunk in chunks)

    spread = _is_spread(resources)
    if resources.arrangement:
        chunks = _arranged(chunks, resources.arrangement)
    elif resources.chunks and not spread:
        chunks = _arranged(chunks, Arrangement.FREE)
    _check_node_set(resources, chunks)

    avoided = resources.avoided
    if chunks[0].without and all(chunk.without == chunks[0].without for chunk in chunks):
        avoided += chunks[0].without
        chunks = tuple(replace(chunk, without=()) for chunk in chunks)
    limits = ProcessLimits(
        resources.cpu_s or 0,
        virtual_bytes,
        resources.process_cpu_s or 0,
        process_virtual_bytes,
        resources.file_bytes or 0,
    )
    return ResourceRequest(
        chunks,
        memory_bytes=memory_bytes,
        walltime_s=resources.walltime_s or 0,
        exclusive=exclusive or resources.whole_nodes or resources.sharing in _EXCLUSIVE,
        process_limits=limits,
        among=resources.among,
        avoided=avoided,
        generic=tuple(item for item in resources.generic.items() if item[0] not in _GPU_NAMES),
        spread=spread,
        single_user=resources.sharing is Sharing.SINGLE_USER,
    )


def requested_slots(resources: Resources) -> int:
    return _count_slots(_requested_chunks(resources))


def chunks_by_node(resources: Resources) -> tuple[Chunk, ...]:
    """Returns the job's chunks, regrouped as `slots_per_node` says.

    As in Maui and Moab, that adds no slots. It only says how many of them go on each node.
    """
    chunks, per_node = _requested_chunks(resources), resources.slots_per_node
    if not per_node:
        if resources.sharing is Sharing.SINGLE_TASK:
            return tuple(replace(chunk, scattered=True) for chunk in chunks)
        return chunks
    exact = not resources.more_per_node
    if all(chunk.slots == per_node for chunk in chunks):
        return tuple(replace(chunk, scattered=exact) for chunk in chunks)
    first, slots = chunks[0], _count_slots(chunks)
    if len(chunks) > 1 or first.gpus or first.memory_bytes or resources.chunks:
        raise _conflict("nodes", "tpn", "they disagree; ask for nodes=N:ppn=N")
    if slots < per_node:
        cause = f"tpn={per_node} is more than all {slots} of its slots; ask for nodes=N:ppn=N"
        raise invalid_resource("tpn", cause)
    count, rest = divmod(slots, per_node)
    full = replace(first, count=count, slots=per_node, scattered=exact)
    return (full, replace(full, count=1, slots=rest)) if rest else (full,)


def invalid_resource(name: str, cause: str) -> JobRefused:
    return JobRefused(Reason.INVALID_RESOURCE, resource_field(name), cause, resource=name)


def _requested_chunks(resources: Resources) -> tuple[Chunk, ...]:
    if resources.chunks:
        others = {"nodes": resources.nodes, "ncpus": resources.cores, "procs": resources.slots}
        for name, given in others.items():
            if given:
                raise _conflict("select", name, "give only one")
        return resources.chunks
    if cores := resources.cores:
        if resources.slots:
            raise _conflict("procs", "ncpus", "give only one")
        node, *more_nodes = resources.nodes or (Chunk(),)
        if more_nodes or node.count > 1 or node.slots not in (1, cores):
            cause = f"nodes={resources.spelling['nodes']} and ncpus={cores} disagree; give only one"
            raise _conflict("nodes", "ncpus", cause)
        return (replace(node, slots=cores),)
    if resources.slots:
        return (*resources.nodes, Chunk(resources.slots, scattered=False))
    return resources.nodes or (Chunk(),)


def _with_gpus(chunks: tuple[Chunk, ...], resources: Resources) -> tuple[Chunk, ...]:
    """Gives the job's GPUs per node to each chunk that does not ask for its own."""
    gpus = resources.gpus_per_node or max(resources.generic.get(name, 0) for name in _GPU_NAMES)
    if not gpus:
        return chunks
    if resources.slots and not resources.slots_per_node and _count_slots(chunks) > 1:
        raise _conflict("procs", "gpus", "ask for nodes=N:ppn=N:gpus=N")
    return tuple(
        replace(chunk, gpus=chunk.gpus or gpus, names=chunk.names + resources.gpu_properties)
        for chunk in chunks
    )


def _with_min_memory(chunk: Chunk, slot_bytes: int) -> Chunk:
    if 0 < chunk.memory_bytes < slot_bytes * chunk.slots:
        return replace(chunk, memory_bytes=slot_bytes * chunk.slots)
    return chunk


def _is_spread(resources: Resources) -> bool:
    has_exact_slots = resources.slots_per_node > 0 and not resources.more_per_node
    return has_exact_slots or resources.spread or resources.arrangement is Arrangement.SCATTER


def _arranged(chunks: tuple[Chunk, ...], arrangement: Arrangement) -> tuple[Chunk, ...]:
    if arrangement is not Arrangement.PACK:
        scattered = arrangement is Arrangement.SCATTER
        return tuple(replace(chunk, scattered=scattered) for chunk in chunks)
    whole = ResourceRequest(chunks).as_one_chunk()
    if max(whole.slots, whole.gpus, whole.memory_bytes, whole.ranks or 0) >= _TOO_LARGE_TO_STORE:
        raise invalid_resource("place", "it is too large")
    return (whole,)


def _check_node_set(resources: Resources, chunks: tuple[Chunk, ...]) -> None:
    """Refuses a Moab `nodeset` that needs all nodes to share any one of several properties."""
    node_set = resources.spelling.get("nodeset")
    if node_set is None or "nodeset" in resources.recorded:
        return
    if node_choices.needs_common_property(node_set) and sum(chunk.count for chunk in chunks) > 1:
        cause = "a job on several nodes cannot leave open which property they share; name one"
        raise invalid_resource("nodeset", cause)


def _total(slot_bytes: int, slots: int, name: str) -> int:
    if slot_bytes * slots >= _TOO_LARGE_TO_STORE:
        raise invalid_resource(name, "it is too large")
    return slot_bytes * slots


def _count_slots(chunks: tuple[Chunk, ...]) -> int:
    return sum(chunk.count * chunk.slots for chunk in chunks)


def _conflict(first: str, second: str, cause: str) -> JobRefused:
    return JobRefused(Reason.CONFLICTING_RESOURCES, "resources", cause, first=first, second=second)
