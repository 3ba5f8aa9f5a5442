"""A run's share of its job's limits on this node, and whether it has exceeded them.

This module does no I/O. The walltime is enforced in `torsion.shepherd.job.wait_loop`.
"""

from typing import NamedTuple

from msgspec import Struct, structs

from torsion.model.run import Usage
from torsion.pbs import exit_status
from torsion.pbs.units import format_size
from torsion.protocol.node_messages import Start


class RunLimits(Struct, frozen=True, array_like=True):
    """What a run may use on this node. 0 means no limit. Journals store the fields by position."""

    walltime_s: int = 0
    kill_delay_s: int = 0
    memory_bytes: int = 0
    virtual_bytes: int = 0
    cpu_s: int = 0
    spent_cpu_s: float = 0.0  # What the job's earlier runs have used of `cpu_s`.


class ExceededLimit(NamedTuple):
    """Why a run must be stopped for using too much."""

    exit_status: int
    description: str


def limits_of(order: Start) -> RunLimits:
    """Returns this node's share of the job's limits.

    Memory is shared out by slots. CPU time is not, because the server adds it up over all nodes.
    """
    allocation = order.allocations[order.rank]
    limits = RunLimits(order.walltime_s, order.kill_delay_s, cpu_s=order.process_limits.cpu_s)
    if order.origin:
        limits = structs.replace(limits, spent_cpu_s=order.origin.usage.cpu_s)
    if not order.enforce_memory or not (
        allocation.memory_bytes or order.process_limits.virtual_bytes
    ):
        return limits
    total_slots = sum(len(part.slots) for part in order.allocations)
    virtual_bytes = order.process_limits.virtual_bytes * len(allocation.slots) // total_slots
    return structs.replace(
        limits, memory_bytes=allocation.memory_bytes, virtual_bytes=virtual_bytes
    )


def find_exceeded_limit(usage: Usage, limits: RunLimits) -> ExceededLimit | None:
    """Checks memory, virtual memory and CPU time. The walltime is enforced by a deadline."""
    if 0 < limits.memory_bytes < usage.memory_kb * 1024:
        excess = f"mem {usage.memory_kb}kb exceeded limit {format_size(limits.memory_bytes)}"
        return ExceededLimit(exit_status.OVER_MEMORY, f"it ran out of memory: {excess}")
    if 0 < limits.virtual_bytes < usage.virtual_kb * 1024:
        excess = f"vmem {usage.virtual_kb}kb exceeded limit {format_size(limits.virtual_bytes)}"
        return ExceededLimit(exit_status.OVER_MEMORY, excess)
    cpu_s = limits.spent_cpu_s + usage.cpu_s
    if 0 < limits.cpu_s < cpu_s:
        excess = f"cput {cpu_s:.0f} exceeded limit {limits.cpu_s}"
        return ExceededLimit(exit_status.OVER_CPU_TIME, excess)
    return None
