"""The executor's own code: it becomes the user, and then executes the runs that its shepherd sends.

The shepherd's side is in `executor`.
"""

import _socket
import math
import os
import sys
from contextlib import suppress
from typing import NoReturn

from torsion.model.user import UserAccount
from torsion.pbs.escaping import describe_error
from torsion.shepherd import message_codec, messages
from torsion.shepherd.channel import UpwardChannel, Waiter
from torsion.shepherd.files.inode_cache import SpareDirectory
from torsion.shepherd.job.lifecycle import JobLifecycle
from torsion.shepherd.job.out_of_memory import OomEvidence
from torsion.shepherd.job.run_context import RunContext
from torsion.shepherd.launch_spec_cache import LaunchSpecReceiver
from torsion.shepherd.progress import SharedProgress
from torsion.shepherd.records import Ending, RunEnd
from torsion.shepherd.run_order import LaunchSpec, unpack_run_order
from torsion.state_directory import StateDirectory
from torsion.system import namespaces, oom_killer, processes, switch_user
from torsion.system.cgroups import Cgroup
from torsion.system.descriptors import close_all_but

SEND_WITHIN_S = 5.0


def main(
    connection: _socket.socket,
    spec: LaunchSpec,
    progress: SharedProgress,
    cgroup: Cgroup | None,
    *,
    runs_jobs: bool,
) -> NoReturn:
    """Runs in the child of the shepherd's fork, until the shepherd closes the connection."""
    try:
        close_all_but(connection.fileno())
        processes.become_subreaper()
        processes.set_name(processes.EXECUTOR_NAME)
        channel = UpwardChannel(Waiter(), message_codec.decode_to_executor)
        channel.open(connection, SEND_WITHIN_S)
        try:
            account = _become_user(spec, cgroup, runs_jobs=runs_jobs)
        except switch_user.UserNotValid as error:
            channel.send(messages.ExecutorFailed(RunEnd(Ending.USER_NOT_VALID, str(error))))
        except OSError as error:
            channel.send(messages.ExecutorFailed(RunEnd(Ending.NEVER_BEGAN, describe_error(error))))
        else:
            channel.send(messages.ExecutorReady(account))
            has_cpuset = bool(cgroup and cgroup.layout.cpuset)
            _serve(channel, spec, account, progress, has_cpuset=has_cpuset)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def _become_user(spec: LaunchSpec, cgroup: Cgroup | None, *, runs_jobs: bool) -> UserAccount:
    """Does everything that needs root, and then becomes the job's user.

    An executor that only salvages a run's files also acts for a user whose account has expired.
    """
    if os.getpid() == 1:
        namespaces.set_up()
    oom_killer.set_score(spec.oom_score)
    if cgroup:
        cgroup.enter()
    if spec.account:  # The job's user is the daemon's own.
        if spec.group:
            return switch_user.set_primary_group(spec.account, spec.group, os.getegid())
        return spec.account
    account, gid = switch_user.look_up(spec.user, spec.uid)
    if runs_jobs:
        switch_user.require_not_expired(account)
    _provide_spool_directory(spec.spool_directory, account.uid, gid)
    pam_rules = StateDirectory(spec.state_directory).pam_rules
    switch_user.apply_pam_limits(account.user, pam_rules, to_run_job=runs_jobs)
    switch_user.lift_memory_lock_limit()
    return switch_user.become(account, gid, spec.group, spec.server_groups if runs_jobs else ())


def _provide_spool_directory(path: bytes, uid: int, gid: int) -> None:
    """Makes the user's private directory in the spool, if root can.

    Shared storage may refuse root. The user then makes the directory, with the first file.
    """
    with suppress(OSError):
        os.mkdir(path, 0o700)
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            # Where all may write, anyone could have given this name to another directory of root's.
            others_may_write = os.stat(os.path.dirname(path)).st_mode & 0o022
            is_new = os.fstat(descriptor).st_uid == os.geteuid() and not os.listdir(descriptor)
            if is_new or not others_may_write:
                os.fchown(descriptor, uid, gid)
                os.fchmod(descriptor, 0o700)
        finally:
            os.close(descriptor)


def _serve(
    channel: UpwardChannel,
    spec: LaunchSpec,
    account: UserAccount,
    progress: SharedProgress,
    *,
    has_cpuset: bool,
) -> None:
    spare_directory = SpareDirectory(os.getppid())
    specs = LaunchSpecReceiver()
    while channel.connected:
        channel.wait(math.inf)
        if not channel.inbox:
            continue
        message = channel.inbox.pop(0)
        if isinstance(message, messages.LaunchSpecUpdate):
            spec = specs.take(message)
        elif isinstance(message, (messages.ExecuteRequest, messages.SalvageRequest)):
            order = unpack_run_order(message.packed_order)
            if not has_cpuset:
                processes.pin_to_cpus(order.cpus)
            oom_evidence = None
            if not spec.cgroup_layout:  # Otherwise the shepherd watches the run's cgroup.
                oom_evidence = OomEvidence()
                oom_evidence.begin([])
            context = RunContext(channel, spec, order, account, progress, spare_directory)
            lifecycle = JobLifecycle(context, oom_evidence)
            if isinstance(message, messages.ExecuteRequest):
                end = lifecycle.run(message.extra_output)
            else:
                end = lifecycle.salvage(message.extra_output, message.ending)
            channel.send(messages.EndReport(end, reusable=context.process_tree.empty))
