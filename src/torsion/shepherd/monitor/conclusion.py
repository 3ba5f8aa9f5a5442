"""Concluding a monitored run: settling its exit status, and running the site's epilogues."""

from contextlib import suppress

from torsion.pbs import exit_status
from torsion.pbs.escaping import one_line
from torsion.pbs.output_paths import STAGE_OUT
from torsion.shepherd import journal
from torsion.shepherd.executor import Executor
from torsion.shepherd.job import prologue_epilogue
from torsion.shepherd.job.prologue_epilogue import Hooks
from torsion.shepherd.messages import NO_EXTRA_OUTPUT, ExtraOutput
from torsion.shepherd.monitor.usage_meter import UsageMeter
from torsion.shepherd.records import Ending, RunEnd
from torsion.shepherd.run_end import with_notes, with_output_of
from torsion.shepherd.run_order import LaunchSpec, RunOrder
from torsion.system.cgroups import OomCause


class Conclusion:
    """How a run ended, as its shepherd settles it once the job's processes are gone."""

    def __init__(self, spec: LaunchSpec, writer: journal.JournalWriter, meter: UsageMeter) -> None:
        self._first_node = spec.first_node
        self._journal = writer
        self._meter = meter
        self._precancel_output = NO_EXTRA_OUTPUT
        self.end: RunEnd | None = None  # Set by `settle`.
        self.notes: list[str] = []  # The shepherd's own notes for the run's end.
        self.stop_requeues = False  # The job will run again after a StopRequest.

    def run_precancel(self, hooks: Hooks, leader: int) -> None:
        """Runs epilogue.precancel for a job that is being deleted."""
        end = RunEnd(Ending.FINISHED, "", exit_status.DELETED, session=leader)
        _, self._precancel_output = hooks.run_as_daemon(prologue_epilogue.PRECANCEL, end)

    def settle(
        self,
        end: RunEnd,
        executor: Executor,
        order: RunOrder,
        hooks: Hooks,
        *,
        files_are_done: bool = False,
    ) -> ExtraOutput:
        """Sets `self.end`, runs the epilogue, and returns what to add to the job's output.

        Unless `files_are_done`, the end is journalled now, in case the shepherd gets no further.
        """
        end, oom_notice = self._with_oom_kill(end, executor)
        if executor.has_namespaces and end.session:
            end = end._replace(session=executor.leader())
        if end.usage:
            end = end._replace(usage=self._meter.added_to(end.usage, executor))
        self.end = end
        if not files_are_done:
            with suppress(OSError):
                provisional = self._if_interrupted(with_notes(end, *self.notes), order)
                self._journal.add(journal.CONCLUDED, provisional)
        epilogue_output = self._run_epilogue(hooks, end)
        stopped_to_requeue = self.stop_requeues and end.exit_status == exit_status.DELETED
        return ExtraOutput(
            self._precancel_output.output + epilogue_output.output,
            oom_notice + self._precancel_output.error + epilogue_output.error,
            requeued=stopped_to_requeue or order.runs_again_after(with_notes(end, *self.notes)),
        )

    def final_end(self, note: str, delivery: RunEnd) -> RunEnd:
        """Returns the settled end, with the final note and with what became of the output."""
        assert self.end is not None
        return with_notes(with_output_of(self.end._replace(note=note), delivery), *self.notes)

    def _with_oom_kill(self, end: RunEnd, executor: Executor) -> tuple[RunEnd, bytes]:
        """Returns the end as a kill for memory changes it, and a notice for the job's error."""
        reason = self._meter.oom_kill_reason(executor)
        if not reason or not end.usage:
            return end, b""
        end = end._replace(node_out_of_memory=self._meter.oom_cause is OomCause.NODE)
        if end.exit_status == exit_status.OVER_MEMORY:
            return end, b""  # The executor has told the user already.
        self.notes.append(reason.note)
        end = end._replace(ending=Ending.FINISHED, exit_status=reason.exit_status)
        return end, f"=>> PBS: {reason.note}\n".encode()

    def _run_epilogue(self, hooks: Hooks, end: RunEnd) -> ExtraOutput:
        try:
            result, output = hooks.run_as_daemon(prologue_epilogue.EPILOGUE, end)
        except OSError as error:
            self.notes.append(f"the epilogue cannot be run: {error}")
            return NO_EXTRA_OUTPUT
        self.notes.append(result.failure)
        return output

    def _if_interrupted(self, end: RunEnd, order: RunOrder) -> RunEnd:
        """Returns the end that holds if the shepherd dies before the stage-out is complete.

        pbs_mom sees the loss of output in that record, and so keeps the run's TMPDIR.
        """
        stages_out = any(key.startswith(STAGE_OUT) for key in order.staged_files)
        if not stages_out or not end.usage or end.ending is Ending.CHECKPOINTED:
            return end
        node = one_line(self._first_node.encode())
        kept = f"on {node}, its TMPDIR is kept as {one_line(order.tmpdir)}"
        return end._replace(output_loss=f"stageout may not have finished; {kept}")
