"""A run's share of its job's limits on one node, and whether it has gone beyond them. Pure."""

from msgspec import Struct, structs

from torsion.model.run import Usage
from torsion.pbs import exit_status
from torsion.pbs.units import format_size
from torsion.protocol.node_messages import Start


class RunLimits(Struct, frozen=True, array_like=True):
    walltime_s: int = 0
    kill_delay_s: int = 0
    memory_bytes: int = 0
    virtual_bytes: int = 0
    cpu_s: int = 0
    spent_cpu_s: float = 0.0  # By the job's earlier runs.


def limits_of(order: Start) -> RunLimits:
    """The job's totals are shared out by slots, except CPU time, which the server adds up."""
    own = order.allotments[order.rank]
    limits = RunLimits(order.walltime_s, order.kill_delay_s, cpu_s=order.ceilings.cpu_s)
    if order.origin:
        limits = structs.replace(limits, spent_cpu_s=order.origin.usage.cpu_s)
    if not order.enforce_memory or not (own.memory_bytes or order.ceilings.virtual_bytes):
        return limits
    slots = sum(len(allotment.slots) for allotment in order.allotments)
    virtual_bytes = order.ceilings.virtual_bytes * len(own.slots) // slots
    return structs.replace(limits, memory_bytes=own.memory_bytes, virtual_bytes=virtual_bytes)


def find_excess(usage: Usage, limits: RunLimits) -> tuple[int, str] | None:
    if 0 < limits.memory_bytes < usage.memory_kb * 1024:
        what = f"mem {usage.memory_kb}kb exceeded limit {format_size(limits.memory_bytes)}"
        return exit_status.OVER_MEMORY, f"it ran out of memory: {what}"
    if 0 < limits.virtual_bytes < usage.virtual_kb * 1024:
        what = f"vmem {usage.virtual_kb}kb exceeded limit {format_size(limits.virtual_bytes)}"
        return exit_status.OVER_MEMORY, what
    if 0 < limits.cpu_s < (cpu_s := limits.spent_cpu_s + usage.cpu_s):
        return exit_status.OVER_CPU_TIME, f"cput {cpu_s:.0f} exceeded limit {limits.cpu_s}"
    return None
