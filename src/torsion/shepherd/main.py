"""The shepherd's main loop: one run after another, each from its order to its journalled end.

If the shepherd already is the job's user and the run needs nothing more, the shepherd executes the
run itself, which is fastest. Any other run goes to an executor, and the shepherd monitors it.
"""

import math
import os
from contextlib import ExitStack, closing, suppress

from torsion.pbs.escaping import describe_error
from torsion.shepherd import journal, messages
from torsion.shepherd.channel import MomChannel
from torsion.shepherd.executor import Executor
from torsion.shepherd.files.inode_cache import SAME_OWNER, SpareDirectory, SpareFile
from torsion.shepherd.job import out_of_memory
from torsion.shepherd.job.lifecycle import JobLifecycle
from torsion.shepherd.job.run_context import RunContext
from torsion.shepherd.launch_spec_cache import LaunchSpecReceiver
from torsion.shepherd.monitor.run_monitor import RunMonitor
from torsion.shepherd.progress import JournalProgress
from torsion.shepherd.records import Ending, RunEnd
from torsion.shepherd.run_order import LaunchSpec, RunOrder, unpack_run_order
from torsion.system import oom_killer, processes
from torsion.system.clock import boot_clock
from torsion.system.files import make_searchable_directories, remove_file

# An idle shepherd soon ends its executor, so that a user has no process on a node for long after
# their last job there.
_RELEASE_AFTER_IDLE_S = 2.0


class Shepherd:
    """The state that a shepherd keeps from one run to the next.

    It has only one run at a time, so every orphan that it adopts belongs to that run.
    """

    def __init__(self, channel: MomChannel) -> None:
        self._channel = channel
        self._executor: Executor | None = None
        self._spare_files: dict[bytes, SpareFile] = {}
        self._spare_directory = SpareDirectory(os.getpid())
        # Where this shepherd or its executor may have left a spare directory.
        self._spare_directory_paths: set[bytes] = set()
        self._oom_evidence = out_of_memory.OomEvidence()
        self._has_unkillable_processes = False

    def serve(self) -> int:
        """Takes runs until pbs_mom lets the shepherd go, and returns the shepherd's exit status.

        The status is 1 if processes of a run are left, which the fork server must then kill.
        """
        channel = self._channel
        specs = LaunchSpecReceiver()
        spec: LaunchSpec | None = None
        release_at = math.inf
        reusable = True
        while channel.connected and reusable:
            channel.wait(release_at - boot_clock())
            if boot_clock() >= release_at:
                release_at = math.inf
                self._release_resources()
            if not channel.inbox:
                continue
            message = channel.inbox.pop(0)
            if isinstance(message, messages.LaunchSpecUpdate):
                spec = specs.take(message)
            elif isinstance(message, messages.RunRequest) and spec:
                order = unpack_run_order(message.packed_order)
                end = self._run_with_journal(spec, order, message.packed_order)
                reusable = self._can_take_run_after(order)
                channel.send(messages.EndReport(end, reusable))
                release_at = boot_clock() + _RELEASE_AFTER_IDLE_S
        self._release_resources()
        return 1 if self._has_unkillable_processes else 0

    def _run_with_journal(self, spec: LaunchSpec, order: RunOrder, packed_order: bytes) -> RunEnd:
        self._channel.begin_run(order.journal_path)
        try:
            writer = journal.JournalWriter(order.journal_path)
        except OSError as error:
            return RunEnd(Ending.NEVER_BEGAN, describe_error(error))
        self._channel.journal_writer = writer
        with closing(writer):
            with ExitStack() as cleanup:
                try:
                    self._provide_files(cleanup, spec, order)
                except OSError as error:
                    end = RunEnd(Ending.NEVER_BEGAN, describe_error(error))
                else:
                    end = self._run(spec, order, packed_order, writer)
            # If this fails, pbs_mom is still told. The run is lost only if it misses that too.
            with suppress(OSError):
                writer.add(journal.ENDED, end)
        self._channel.journal_writer = None
        return end

    def _run(
        self, spec: LaunchSpec, order: RunOrder, packed_order: bytes, writer: journal.JournalWriter
    ) -> RunEnd:
        if boot_clock() > order.expires_at:
            return RunEnd(Ending.NEVER_BEGAN, "the order to start it came too late")
        self._spare_directory_paths.add(self._spare_directory.path_beside(order.tmpdir))
        if order.needs_executor:
            return self._run_in_executor(spec, order, packed_order, writer)
        return self._run_directly(spec, order, writer)

    def _run_in_executor(
        self, spec: LaunchSpec, order: RunOrder, packed_order: bytes, writer: journal.JournalWriter
    ) -> RunEnd:
        oom_killer.set_score(out_of_memory.RESERVED_SCORE)
        processes.pin_to_cpus([])
        self._oom_evidence.close()  # Its cgroup has the name that the executor's cgroup needs.
        monitor = RunMonitor(self._channel, spec, order, writer, self._executor)
        try:
            return monitor.run(packed_order)
        finally:
            self._executor = monitor.executor

    def _run_directly(
        self, spec: LaunchSpec, order: RunOrder, writer: journal.JournalWriter
    ) -> RunEnd:
        oom_killer.set_score(spec.oom_score)
        processes.pin_to_cpus(order.cpus)
        assert spec.account is not None
        self._dismiss_executor()
        self._oom_evidence.begin(spec.oom_cgroup_layout)
        context = RunContext(
            self._channel, spec, order, spec.account, JournalProgress(writer), self._spare_directory
        )
        end = JobLifecycle(context, self._oom_evidence).run(messages.NO_EXTRA_OUTPUT)
        self._has_unkillable_processes = not context.process_tree.empty
        return end

    def _provide_files(self, cleanup: ExitStack, spec: LaunchSpec, order: RunOrder) -> None:
        """Makes the node files and the script, which `cleanup` removes again.

        Their directories do not belong to the user, so a prologue can trust these paths.
        """
        files = [
            (b"nodes" + suffix, order.node_file + suffix, content, 0o644, SAME_OWNER)
            for suffix, content in order.node_files.items()
        ]
        if order.script_path:
            changes_user = spec.account is None and os.geteuid() == 0
            owner = spec.uid if changes_user else SAME_OWNER
            files.append((b"script", order.script_path, spec.script, 0o700, owner))
        for label, path, content, mode, owner in files:
            # The paths in an image come from a node whose state directory may be elsewhere.
            if order.restart_image:
                make_searchable_directories(os.path.dirname(path))
            cleanup.callback(remove_file, path)
            if label not in self._spare_files:
                self._spare_files[label] = SpareFile(label)
            self._spare_files[label].provide(path, content, mode, owner)

    def _can_take_run_after(self, order: RunOrder) -> bool:
        # A shepherd that has outlived one pbs_mom may be of another release than the next.
        if self._has_unkillable_processes or self._channel.was_disconnected:
            return False
        # A process that a prologue left behind must not be taken for the next job's. Such a
        # process is found as a child that remains when the executor is gone.
        if order.hooks:
            self._dismiss_executor()
        if order.needs_executor and self._executor is None:
            return not processes.has_children()
        return True

    def _release_resources(self) -> None:
        """Gives up the executor, cgroup and spare files that are kept to speed up the next run."""
        self._dismiss_executor()
        self._oom_evidence.close()
        for spare in self._spare_files.values():
            spare.discard()
        while self._spare_directory_paths:
            with suppress(OSError):
                os.rmdir(self._spare_directory_paths.pop())

    def _dismiss_executor(self) -> None:
        if self._executor:
            self._executor.dismiss(self._channel.waiter.wait)
            self._executor = None
