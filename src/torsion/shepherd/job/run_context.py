"""The objects and the few helpers that all the stages of a run's lifecycle share."""

import math
import os

from torsion.model.user import UserAccount
from torsion.pbs import exit_status
from torsion.shepherd.channel import UpwardChannel
from torsion.shepherd.files.inode_cache import SpareDirectory
from torsion.shepherd.files.job_output import JobOutput
from torsion.shepherd.files.tmpdir_and_staging import Workspace
from torsion.shepherd.files.transfer_client import MAX_CONNECT_S, TransferClient, TransferSource
from torsion.shepherd.job.prologue_epilogue import HookResult, Hooks
from torsion.shepherd.job.start_script import Script, starting_variables
from torsion.shepherd.job.wait_loop import WaitLoop
from torsion.shepherd.messages import ExtraOutput, SharedDirectoryReport
from torsion.shepherd.progress import ProgressRecorder
from torsion.shepherd.records import Ending, RunEnd
from torsion.shepherd.run_end import STOPPED_BEFORE_BEGINNING
from torsion.shepherd.run_order import LaunchSpec, RunOrder
from torsion.system.clock import boot_clock

# The shepherd's deadline for a step is this much later than the step's own limit, which can tell
# the user more about the cause.
DEADLINE_MARGIN_S = 5.0


class RunAbandoned(Exception):
    """The run ends before its script starts, in the way that `end` says."""

    def __init__(self, end: RunEnd) -> None:
        self.end = end


class RunContext:
    """One run on this node, within the shepherd or executor that executes it as the user."""

    def __init__(
        self,
        channel: UpwardChannel,
        spec: LaunchSpec,
        order: RunOrder,
        account: UserAccount,
        progress: ProgressRecorder,
        spare_directory: SpareDirectory,
    ) -> None:
        self.channel = channel
        self.spec = spec
        self.order = order
        self.account = account
        self.progress = progress
        self.loop = WaitLoop(channel, spec, order, progress)
        self.process_tree = self.loop.process_tree
        source = TransferSource(
            spec.state_directory, spec.first_node, order.job_id, order.attempt, spec.setup_limit_s
        )
        self.transfers = TransferClient(source, self.loop.pause, self._note_copy_progress)
        self.output = JobOutput(spec, order, self.transfers, self._note_copy_progress)
        self.script = Script(spec, order, account, self.loop, self.output)
        self.workspace = Workspace(
            order,
            starting_variables(spec, account) if order.staged_files else {},
            spec.named_variables,
            spec.start_dir or account.home,
            None if spec.parallel or spec.checkpoint_method else spare_directory,
        )
        self._hooks = Hooks(spec, order, account, self.loop.pause)
        self.notes: list[str] = []  # For the run's end.
        self.stage_in_by = math.inf  # Finite only while files are being staged in.
        self.restart_image = None if spec.rank else order.restart_image
        self.restored_pid = 0  # Of the script, if CRIU has restored it.
        # Whether TMPDIR and the spooled output must stay, because a restart needs them here.
        self.keeps_files = bool(self.restart_image and self.restart_image.in_place)

    def expect_step(self) -> None:
        """Tells the shepherd that a step begins which may take as long as the set-up limit."""
        self.progress.expect_progress_within(self.spec.setup_limit_s + DEADLINE_MARGIN_S)

    def tell_user(self, note: str, prefix: str = "PBS: ") -> None:
        """Writes a note to the job's standard error, and keeps it for the run's end."""
        self.notes.append(note)
        self.output.error.append(f"{prefix}{note}\n".encode())

    def add_extra_output(self, extra: ExtraOutput) -> None:
        if extra.output or extra.error:
            self.output.output.append(extra.output)
            self.output.error.append(extra.error)

    def report_shared_directories(self) -> None:
        """Tells pbs_mom what the probes have found, so that later runs need no probe."""
        for host, directory in self.transfers.take_shared_directories():
            self.channel.send(SharedDirectoryReport(host, directory))

    def run_user_hook(self, role: str, end: RunEnd | None) -> HookResult:
        """Runs a prologue as the user, or an epilogue if there is an `end`."""
        if role not in self.order.hooks:
            return HookResult()
        self.expect_step()
        home = self.account.home
        os.chdir(home if os.access(home, os.X_OK) else "/")
        streams = (self.output.output.descriptor, self.output.error.descriptor)

        def is_cancelled() -> bool:
            # A request to stop cancels a prologue, but not an epilogue.
            return end is None and self.loop.stop_reason is not None

        result = self._hooks.run(role, streams, end, is_cancelled)
        self.process_tree.note_other_child()
        return result

    def _note_copy_progress(self) -> None:
        """Called throughout a copy. It extends the shepherd's deadline, and limits a stage-in."""
        limit_s = self.spec.setup_limit_s
        self.progress.expect_progress_within(limit_s + MAX_CONNECT_S)
        if self.stage_in_by < math.inf and self.loop.stop_reason:
            raise RunAbandoned(STOPPED_BEFORE_BEGINNING)
        if boot_clock() > self.stage_in_by:
            note = f"stagein did not finish within {limit_s} s"
            raise RunAbandoned(RunEnd(Ending.FINISHED, note, exit_status.SETUP_FAILED))
