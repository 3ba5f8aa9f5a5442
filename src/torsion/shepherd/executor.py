"""A shepherd's handle on its executor: the child that becomes the user and enters the cgroup.

An executor serves one run after another, because becoming a user and joining a cgroup cost far more
than a short job does. Only the executor touches the user's paths, so a hung file system cannot hang
the shepherd. The executor's own code is in `executor_main`.
"""

import _socket
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum

from torsion import user_database
from torsion.model.user import UserAccount
from torsion.shepherd import executor_main, message_codec, messages
from torsion.shepherd.channel import Channel, Waiter
from torsion.shepherd.launch_spec_cache import LaunchSpecSender
from torsion.shepherd.progress import SharedProgress
from torsion.shepherd.run_order import LaunchSpec
from torsion.system import namespaces
from torsion.system.cgroups import Cgroup, CgroupLayout
from torsion.system.clock import boot_clock

_EXIT_WITHIN_S = 0.5
# An idle executor uses less memory than this. Any more is what an earlier job left in /dev/shm,
# and that would count against the next job's limit.
_MAX_IDLE_BYTES = 16 << 20


class ExecutorFault(StrEnum):
    """How an executor has been put out of action."""

    KILLED = "killed"
    STOPPED = "stopped"


class Executor:
    """One executor, as its shepherd sees it."""

    def __init__(self, waiter: Waiter, spec: LaunchSpec, *, runs_jobs: bool) -> None:
        """Forks the executor.

        Without `runs_jobs`, it only salvages a run's files, and gets no cgroup or namespaces.
        """
        self._fixed_settings = _fixed_settings(spec)
        self._user_database_version = user_database.version()
        self._started_at = boot_clock()
        self._specs = LaunchSpecSender(with_scripts=False)
        self._reported_leader = 0
        self._was_killed = False
        self.account: UserAccount | None = None  # Set when the executor has become the user.
        self.progress = SharedProgress()
        self.cgroup: Cgroup | None = None
        if spec.cgroup_layout and runs_jobs:
            self.cgroup = Cgroup(CgroupLayout(*spec.cgroup_layout))
        self.earlier_cpu_s = 0.0  # The cgroup's CPU time when the last run ended.
        self.has_namespaces = spec.needs_namespaces and runs_jobs
        own_end, childs_end = _socket.socketpair()
        self.pid = namespaces.fork() if self.has_namespaces else os.fork()
        if self.pid == 0:
            executor_main.main(childs_end, spec, self.progress, self.cgroup, runs_jobs=runs_jobs)
        childs_end.close()
        self.channel: Channel[messages.FromExecutor, messages.ToExecutor] = Channel(
            waiter, message_codec.decode_from_executor
        )
        self.channel.open(own_end, executor_main.SEND_WITHIN_S)

    def suits(self, spec: LaunchSpec) -> bool:
        """Whether the executor can be used again, for a run with this spec."""
        if _fixed_settings(spec) != self._fixed_settings or spec.needs_namespaces or self.fault():
            return False
        if spec.memory_bytes and self.cgroup and self.cgroup.memory_bytes() > _MAX_IDLE_BYTES:
            return False
        # Only a new executor, which starts as root, can make the user's spool directory again.
        if _spool_directory_is_missing(spec):
            return False
        # A new executor looks the user up again, and gets their current groups and limits.
        age_s = boot_clock() - self._started_at
        return user_database.still_holds(self._user_database_version, age_s)

    def fault(self) -> ExecutorFault | None:
        if not self.channel.connected:
            return ExecutorFault.KILLED
        state = os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if state is None:
            return None
        return ExecutorFault.STOPPED if state.si_code == os.CLD_STOPPED else ExecutorFault.KILLED

    def hand_over(
        self, spec: LaunchSpec, request: messages.ExecuteRequest | messages.SalvageRequest
    ) -> None:
        """Sends the request, after its launch spec if the executor needs that."""
        if (update := self._specs.message_for(spec)) is not None:
            self.channel.send(update)
        self.channel.send(request)

    def note_leader(self, pid: int) -> int:
        """Takes the pid from the executor's BeganReport, and returns it as the node sees it."""
        self._reported_leader = self._outer_pid(pid)
        return self._reported_leader

    def leader(self) -> int:
        """Returns the pid of the run's script, as the node sees it."""
        if not self.has_namespaces:
            return self.progress.leader
        return self._reported_leader or self._outer_pid(self.progress.leader)

    def kill(self) -> None:
        """Kills the executor. The caller must reap it, and deal with the processes it leaves."""
        self.channel.close()
        # Only once, because its pid may belong to another process after it has been reaped.
        if not self._was_killed:
            self._was_killed = True
            os.kill(self.pid, signal.SIGKILL)

    def dismiss(self, pause: Callable[[float], None]) -> None:
        """Kills and reaps the executor, and removes its cgroup."""
        self.kill()
        give_up_at = boot_clock() + _EXIT_WITHIN_S
        with suppress(ChildProcessError):
            while not os.waitpid(self.pid, os.WNOHANG)[0] and boot_clock() < give_up_at:
                pause(0.01)
        if self.cgroup:
            self.cgroup.remove()

    def _outer_pid(self, pid: int) -> int:
        return namespaces.outer_pid(self.pid, pid) if self.has_namespaces and pid else pid


def _fixed_settings(spec: LaunchSpec) -> tuple[object, ...]:
    """Returns what an executor applies only once, before it stops being root."""
    identity = (spec.user, spec.uid, spec.group, spec.server_groups)
    return (identity, spec.cgroup_layout, spec.oom_score, spec.spool_directory)


def _spool_directory_is_missing(spec: LaunchSpec) -> bool:
    # A spool outside the state directory is not checked, because it could hang the shepherd.
    is_local = spec.spool_directory.startswith(os.fsencode(f"{spec.state_directory}/"))
    return is_local and not os.path.isdir(spec.spool_directory)
