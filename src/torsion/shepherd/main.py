"""A shepherd's life: one run after another, each from its order to its journalled end.

It tends a run itself where it is the job's user already and nothing more is needed, which is
fastest. Any other run it guards while a deputy tends it.
"""

import math
import os
from contextlib import ExitStack, closing, suppress

from torsion.pbs.escaping import describe_error
from torsion.shepherd import journal
from torsion.shepherd import untyped_messages as messages
from torsion.shepherd.channel import MomChannel
from torsion.shepherd.executor import Executor
from torsion.shepherd.files.inode_cache import SpareFile, SpareFolder, make_folders, remove_file
from torsion.shepherd.job import out_of_memory
from torsion.shepherd.job.lifecycle import JobLifecycle
from torsion.shepherd.launch_spec_cache import LaunchSpecReceiver
from torsion.shepherd.messages import LaunchSpecUpdate
from torsion.shepherd.monitor import RunMonitor
from torsion.shepherd.progress import JournalProgress
from torsion.shepherd.run_order import (
    LaunchSpec,
    RunOrder,
    read_launch_spec,
    unpack_run_order,
)
from torsion.shepherd.untyped_messages import EndFields, Remarks
from torsion.system import processes
from torsion.system.clock import boot_clock

# So that a user has no process on a node for long after their last job there.
_DISMISS_AFTER_S = 2.0


class Shepherd:
    def __init__(self, channel: MomChannel) -> None:
        self._channel = channel
        self._deputy: Executor | None = None
        self._spare_files: dict[bytes, SpareFile] = {}
        self._spare_folder = SpareFolder(os.getpid())
        self._parking_places: set[bytes] = set()
        self._oom_evidence = out_of_memory.OomEvidence()
        self._clean = True  # Nothing of an earlier run is among its children.

    def serve(self) -> int:
        """One run at a time, so every orphan is that run's. Returns 1 if any is left."""
        channel, templates, template = self._channel, LaunchSpecReceiver(), None
        dismiss_at, reusable = math.inf, True
        while channel.connected and reusable:
            channel.wait(dismiss_at - boot_clock())
            if boot_clock() >= dismiss_at:
                dismiss_at = math.inf
                self._rest()
            if not channel.inbox:
                continue
            kind, *fields = channel.inbox.pop(0)
            if kind == messages.TEMPLATE:
                template = templates.take(
                    LaunchSpecUpdate(
                        fields[0], fields[1] and read_launch_spec(fields[1]), fields[2]
                    )
                )
            elif kind == messages.RUN and template:
                task = unpack_run_order(fields[0])
                end = self._run(template, task, fields[0])
                # What a prologue leaves behind must not be taken for the next job's.
                reusable = self._clean and not channel.was_orphaned and not self._has_strays(task)
                channel.send(messages.ENDED, end, reusable)
                dismiss_at = boot_clock() + _DISMISS_AFTER_S
        self._rest()
        return 0 if self._clean else 1

    def _run(self, template: LaunchSpec, task: RunOrder, packed_task: bytes) -> EndFields:
        self._channel.journal_path, self._channel.amended_walltime_s = task.journal_path, None
        self._channel.standing.clear()
        try:
            writer = journal.JournalWriter(task.journal_path)
        except OSError as error:
            return EndFields(messages.NEVER_BEGAN, describe_error(error))
        self._channel.journal_writer = writer
        with closing(writer):
            with ExitStack() as cleanup:
                try:
                    self._lend_files(cleanup, template, task)
                except OSError as error:
                    end = EndFields(messages.NEVER_BEGAN, describe_error(error))
                else:
                    end = self._attempt(template, task, packed_task, writer)
            # If this fails pbs_mom is still told. Only if it misses that too is the run lost.
            with suppress(OSError):
                writer.add(journal.ENDED, end)
        self._channel.journal_writer = None
        return end

    def _attempt(
        self,
        template: LaunchSpec,
        task: RunOrder,
        packed_task: bytes,
        writer: journal.JournalWriter,
    ) -> EndFields:
        if boot_clock() > task.expires_at:
            return EndFields(messages.NEVER_BEGAN, "the order to start it came too late")
        self._parking_places.add(self._spare_folder.path_beside(task.variables[b"TMPDIR"]))
        out_of_memory.set_oom_score(
            out_of_memory.RESERVED_SCORE if task.needs_executor else template.oom_score
        )
        processes.pin([] if task.needs_executor else task.cpus)
        if task.needs_executor:
            self._oom_evidence.close()  # A deputy's cgroup has the same name.
            guard = RunMonitor(self._channel, template, task, writer, self._deputy)
            try:
                return guard.run(packed_task)
            finally:
                self._deputy = guard.deputy
        assert template.account is not None
        self._dismiss_deputy()
        ledger, spare = JournalProgress(writer), self._spare_folder
        evidence = self._oom_evidence
        evidence.begin(template.oom_cgroup_layout)
        tending = JobLifecycle(
            self._channel, template, task, template.account, ledger, spare, evidence
        )
        end = tending.run(Remarks())
        self._clean = tending.flock.empty
        return end

    def _lend_files(self, cleanup: ExitStack, template: LaunchSpec, task: RunOrder) -> None:
        """The folders are not the user's, so a prologue can trust these paths."""
        node_file = task.node_file
        files = [
            (b"nodes" + it, node_file + it, text, 0o644, -1) for it, text in task.node_files.items()
        ]
        if task.script_path:
            owner = template.uid if template.account is None and os.geteuid() == 0 else -1
            files.append((b"script", task.script_path, template.script, 0o700, owner))
        for label, path, content, mode, owner in files:
            if task.restart_image:  # The node that took its image may have its home elsewhere.
                make_folders(os.path.dirname(path))
            cleanup.callback(remove_file, path)
            if label not in self._spare_files:
                self._spare_files[label] = SpareFile(label)
            self._spare_files[label].lend(path, content, mode, owner)

    def _rest(self) -> None:
        self._dismiss_deputy()
        self._oom_evidence.close()
        for spare in self._spare_files.values():
            spare.discard()
        while self._parking_places:
            with suppress(OSError):
                os.rmdir(self._parking_places.pop())

    def _has_strays(self, task: RunOrder) -> bool:
        if task.hooks:
            self._dismiss_deputy()
        return task.needs_executor and self._deputy is None and processes.has_children()

    def _dismiss_deputy(self) -> None:
        if self._deputy:
            self._deputy.dismiss(self._channel.waiter.wait)
            self._deputy = None
