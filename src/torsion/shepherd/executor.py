"""A deputy: the child of a shepherd that has become the user and entered the cgroup.

It stays for one run after another, because becoming a user and joining a cgroup cost far more than
a short job does. It alone touches the user's paths, so it alone can be hung by them.
"""

import _socket
import math
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from torsion import user_database
from torsion.model.user import UserAccount
from torsion.pbs.escaping import describe_error
from torsion.shepherd import message_codec
from torsion.shepherd import untyped_messages as messages
from torsion.shepherd.channel import Channel, Waiter
from torsion.shepherd.files.inode_cache import SpareFolder
from torsion.shepherd.job import out_of_memory
from torsion.shepherd.job.lifecycle import JobLifecycle
from torsion.shepherd.launch_spec_cache import LaunchSpecReceiver, LaunchSpecSender
from torsion.shepherd.messages import LaunchSpecUpdate
from torsion.shepherd.progress import SharedProgress
from torsion.shepherd.run_order import LaunchSpec, read_launch_spec, unpack_run_order
from torsion.shepherd.untyped_messages import Remarks
from torsion.state_directory import StateDirectory
from torsion.system import namespaces, processes, switch_user
from torsion.system.cgroups import Cgroup, CgroupLayout
from torsion.system.clock import boot_clock
from torsion.system.descriptors import close_all_but

_SEND_WITHIN_S = 5.0
_EXIT_WITHIN_S = 0.5
# More than a deputy's own is what an earlier job left in /dev/shm, which would count for the next.
_MOST_OWN_BYTES = 16 << 20


class Executor:
    """The shepherd's handle on one."""

    def __init__(self, waiter: Waiter, template: LaunchSpec, *, contained: bool = True) -> None:
        self._for = _needs(template)
        self._users = user_database.version()
        self._born_at = boot_clock()
        self._templates = LaunchSpecSender(with_scripts=False)
        self.account: UserAccount | None = None  # Once it has become the user.
        self.board = SharedProgress()
        self.cgroup = (
            Cgroup(CgroupLayout(*template.cgroup_layout))
            if template.cgroup_layout and contained
            else None
        )
        self.cpu_s = 0.0  # Of the cgroup, when its last run ended.
        ours, theirs = _socket.socketpair()
        self.enclosed = template.needs_namespaces and contained
        self.pid = namespaces.fork() if self.enclosed else os.fork()
        if self.pid == 0:
            _be_deputy(theirs, template, self.board, self.cgroup, to_run_jobs=contained)
        theirs.close()
        self.channel = Channel(waiter)
        self.channel.open(ours, _SEND_WITHIN_S)
        self._reaped = False

    def suits(self, template: LaunchSpec) -> bool:
        if _needs(template) != self._for or template.needs_namespaces or self.fault():
            return False
        if template.memory_bytes and self.cgroup and self.cgroup.memory_bytes() > _MOST_OWN_BYTES:
            return False
        # Only a new one, which starts as root, can make the user's folder in the spool again.
        if _has_lost_spool(template):
            return False
        # A new one looks the user up again, and takes their groups and limits afresh.
        return user_database.still_holds(self._users, boot_clock() - self._born_at)

    def fault(self) -> str:
        """How it was put out of action, if it was."""
        if not self.channel.connected:
            return "killed"
        flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
        state = os.waitid(os.P_PID, self.pid, flags)
        return "" if state is None else "stopped" if state.si_code == os.CLD_STOPPED else "killed"

    def order(self, kind: str, template: LaunchSpec, *fields: Any) -> None:
        if message := self._templates.message_for(template):
            self.channel.send(*message_codec.encode(message))
        self.channel.send(kind, *fields)

    def outer_pid(self, pid: int) -> int:
        """Of one of its children."""
        return namespaces.outer_pid(self.pid, pid) if self.enclosed and pid else pid

    def kill(self) -> None:
        """The caller reaps it, with whatever else it leaves."""
        self.channel.close()
        if not self._reaped:
            self._reaped = True
            os.kill(self.pid, signal.SIGKILL)

    def dismiss(self, pause: Callable[[float], None]) -> None:
        self.kill()
        give_up_at = boot_clock() + _EXIT_WITHIN_S
        with suppress(ChildProcessError):
            while not os.waitpid(self.pid, os.WNOHANG)[0] and boot_clock() < give_up_at:
                pause(0.01)
        if self.cgroup:
            self.cgroup.remove()


def _needs(template: LaunchSpec) -> tuple[object, ...]:
    """What a deputy settles once, before it gives up being root."""
    who = (template.user, template.uid, template.group, template.server_groups)
    return (who, template.cgroup_layout, template.oom_score, template.spool_directory)


def _has_lost_spool(template: LaunchSpec) -> bool:
    """A spool outside the home is not looked at, because it could hang the shepherd."""
    folder = template.spool_directory
    return folder.startswith(os.fsencode(f"{template.state_directory}/")) and not os.path.isdir(
        folder
    )


def _be_deputy(
    connection: _socket.socket,
    template: LaunchSpec,
    board: SharedProgress,
    cgroup: Cgroup | None,
    *,
    to_run_jobs: bool,
) -> NoReturn:
    try:
        close_all_but(connection.fileno())
        processes.become_subreaper(processes.EXECUTOR_NAME)
        channel = Channel(Waiter())
        channel.open(connection, _SEND_WITHIN_S)
        try:
            account = _take_office(template, cgroup, to_run_jobs=to_run_jobs)
        except switch_user.UserNotValid as error:
            channel.send(messages.ENDED, messages.EndFields(messages.UNWELCOME, str(error)))
        except OSError as error:
            channel.send(
                messages.ENDED, messages.EndFields(messages.NEVER_BEGAN, describe_error(error))
            )
        else:
            channel.send(messages.ENLISTED, account)
            _serve(channel, template, account, board, pinned=bool(cgroup and cgroup.layout.cpuset))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def _take_office(template: LaunchSpec, cgroup: Cgroup | None, *, to_run_jobs: bool) -> UserAccount:
    """One that only salvages a run's files also acts for a user whose account has expired."""
    if os.getpid() == 1:
        namespaces.set_up()
    out_of_memory.set_oom_score(template.oom_score)
    if cgroup:
        cgroup.enter()
    if account := template.account:
        return (
            switch_user.join(account, template.group, os.getegid()) if template.group else account
        )
    account, gid = switch_user.look_up(template.user, template.uid)
    if to_run_jobs:
        switch_user.require_open(account)
    _provide_spool_folder(template.spool_directory, account.uid, gid)
    switch_user.take_limits(
        account.user, StateDirectory(template.state_directory).pam_rules, to_run_job=to_run_jobs
    )
    switch_user.unlock_memory()
    return switch_user.become(
        account, gid, template.group, template.server_groups if to_run_jobs else ()
    )


def _provide_spool_folder(folder: bytes, uid: int, gid: int) -> None:
    """On shared storage root may be refused. The user then makes it, with the first file."""
    with suppress(OSError):
        os.mkdir(folder, 0o700)
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            # Where all may write, anyone could have given this name to another folder of root's.
            is_open_to_all = os.stat(os.path.dirname(folder)).st_mode & 0o022
            is_new = os.fstat(descriptor).st_uid == os.geteuid() and not os.listdir(descriptor)
            if is_new or not is_open_to_all:
                os.fchown(descriptor, uid, gid)
                os.fchmod(descriptor, 0o700)
        finally:
            os.close(descriptor)


def _serve(
    channel: Channel,
    template: LaunchSpec,
    account: UserAccount,
    board: SharedProgress,
    *,
    pinned: bool,
) -> None:
    spare, templates = SpareFolder(os.getppid()), LaunchSpecReceiver()
    while channel.connected:
        channel.wait(math.inf)
        if not channel.inbox:
            continue
        kind, *fields = channel.inbox.pop(0)
        if kind == messages.TEMPLATE:
            template = templates.take(
                LaunchSpecUpdate(fields[0], fields[1] and read_launch_spec(fields[1]), fields[2])
            )
        elif kind in (messages.RUN, messages.SALVAGE):
            task, remarks = unpack_run_order(fields[0]), Remarks(*fields[1])
            if not pinned:
                processes.pin(task.cpus)
            evidence = None if template.cgroup_layout else out_of_memory.OomEvidence()
            if evidence:
                evidence.begin([])
            tending = JobLifecycle(channel, template, task, account, board, spare, evidence)
            if kind == messages.RUN:
                end = tending.run(remarks)
            else:
                end = tending.salvage(remarks, messages.EndFields(fields[2], ""))
            channel.send(messages.ENDED, end, tending.flock.empty)
