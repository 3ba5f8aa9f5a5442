"""Measuring a run by its executor's cgroup, and noticing when the kernel kills for memory there."""

from torsion.pbs import exit_status
from torsion.pbs.units import format_size
from torsion.shepherd.executor import Executor
from torsion.shepherd.job import out_of_memory
from torsion.shepherd.messages import KillReason
from torsion.shepherd.records import Usage
from torsion.system.cgroups import Cgroup, OomCause


class UsageMeter:
    """The measurements of one run. If the executor has no cgroup, there are none."""

    def __init__(self, memory_limit_bytes: int) -> None:
        self._memory_limit_bytes = memory_limit_bytes
        self._peak_bytes = 0
        self.cgroup_cpu_s = 0.0  # As last read. It includes the executor's earlier runs.
        self.oom_cause: OomCause | None = None

    def apply_memory_limit(self, cgroup: Cgroup) -> None:
        limit_bytes = self._memory_limit_bytes
        if limit_bytes:
            # The executor is in the cgroup too, and must not use up any of the job's memory.
            executor_mb = (cgroup.memory_bytes() >> 20) + 3
            limit_bytes += executor_mb << 20
        cgroup.limit_memory(limit_bytes)

    def sample_memory(self, cgroup: Cgroup) -> None:
        self._peak_bytes = max(self._peak_bytes, cgroup.memory_bytes())

    def oom_kill_reason(self, executor: Executor) -> KillReason | None:
        """Returns a reason to end the run if the kernel has killed one of its processes for memory.

        The kernel kills only the largest process, and the script might go on without it.
        """
        if executor.cgroup and not self.oom_cause:
            self.oom_cause = executor.cgroup.oom_cause()
        if self.oom_cause is None:
            return None
        if self.oom_cause is OomCause.NODE:
            return out_of_memory.NODE_RAN_OUT
        self._peak_bytes = max(self._peak_bytes, self._memory_limit_bytes)
        limit = format_size(self._memory_limit_bytes)
        note = f"job killed: it ran out of memory: mem exceeded limit {limit}"
        return KillReason(exit_status.OVER_MEMORY, note, 0)

    def added_to(self, usage: Usage, executor: Executor | None) -> Usage:
        """Returns the usage, raised to what the cgroup shows."""
        cpu_s = usage.cpu_s
        if executor and executor.cgroup:
            self.cgroup_cpu_s = executor.cgroup.cpu_s()
            cpu_s = max(cpu_s, self.cgroup_cpu_s - executor.earlier_cpu_s)
        memory_kb = max(usage.memory_kb, self._peak_bytes >> 10)
        return Usage(usage.walltime_s, cpu_s, memory_kb, usage.virtual_kb)
