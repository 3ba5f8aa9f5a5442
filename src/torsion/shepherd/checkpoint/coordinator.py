"""The shepherd's side of checkpoints and restarts. It directs the executor and the workers.

A checkpoint goes like this:

1. pbs_mom sends an ImageRequest.
2. The shepherd sends a QuiesceRequest, and the executor answers once the script is running.
3. A checkpoint worker takes the image. If the job must exit by itself for that, the shepherd sends
   an ExitRequest in between.
4. The shepherd sends a DumpResult to the executor, and a CheckpointReport to pbs_mom.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torsion.pbs import job_variables
from torsion.pbs.escaping import describe_error
from torsion.shepherd import journal, messages
from torsion.shepherd.channel import MomChannel
from torsion.shepherd.checkpoint import worker
from torsion.shepherd.checkpoint.dump_restore import DumpRestore
from torsion.shepherd.checkpoint.worker import CheckpointFailure, ImageMissing
from torsion.shepherd.executor import Executor
from torsion.shepherd.job.process_tree import UNKILLABLE_AFTER_S
from torsion.shepherd.messages import ExecutorState, ImageRequest
from torsion.shepherd.progress import ENDING
from torsion.shepherd.records import Ending, Image, Mechanism, RunEnd
from torsion.shepherd.run_end import STOPPED_BEFORE_BEGINNING
from torsion.shepherd.run_order import LaunchSpec, RunOrder, read_image
from torsion.system.clock import boot_clock

_CLEAN_UP_WITHIN_S = 10.0


class CheckpointCoordinator:
    """The checkpoints and the restore of one run."""

    def __init__(
        self,
        mom: MomChannel,
        spec: LaunchSpec,
        order: RunOrder,
        writer: journal.JournalWriter,
        pause: Callable[[float], None],
        is_cancelled: Callable[[], bool],
    ) -> None:
        assert spec.checkpoint_method is not None
        self._mom = mom
        self._spec = spec
        self._order = order
        self._method = spec.checkpoint_method
        self._journal = writer
        self._pause = pause
        self._is_cancelled = is_cancelled
        self._waiting_request: ImageRequest | None = None
        self._current_request: ImageRequest | None = None
        # The server repeats a request until it has the answer. These two recognise a repetition.
        self._highest_number = 0
        self._last_answered_number = 0
        self._last_failure = ""
        self._checkpoint_count = 0
        self._image: Image | None = None
        self.restored = False

    @property
    def busy(self) -> bool:
        return bool(self._waiting_request or self._current_request)

    @property
    def final_image(self) -> Image | None:
        """The image at which the run has stopped, if it has."""
        return self._image if self._image and self._image.final else None

    def add_request(self, request: ImageRequest) -> None:
        """Queues a request from pbs_mom. Requests that wait together become one checkpoint."""
        number = request.number
        if number and number == self._last_answered_number:
            self._answer(number, self._last_failure)
        elif not number or number > self._highest_number:
            self._highest_number = max(self._highest_number, number)
            if earlier := self._waiting_request:
                request = ImageRequest(max(number, earlier.number), request.stop or earlier.stop)
            self._waiting_request = request

    def begin_if_wanted(self, executor: Executor) -> None:
        """Begins a checkpoint if a request is waiting, and nothing else is in progress."""
        is_restoring = self._order.restart_image and not self.restored
        if self._waiting_request and not (
            self._current_request or self.final_image or is_restoring
        ):
            self._current_request = self._waiting_request
            self._waiting_request = None
            executor.channel.send(messages.QuiesceRequest())

    def restore(self, executor: Executor, tmpdir: bytes) -> None:
        """Restores the run's image, and answers the executor's RestoreRequest."""
        try:
            result = messages.RestoreResult(self._restore(executor, tmpdir), None)
        except (CheckpointFailure, OSError) as error:
            result = messages.RestoreResult(0, self._end_after_failed_restore(error))
        else:
            self.restored = True
        executor.channel.send(result)

    def take_checkpoint(self, executor: Executor, report: messages.QuiesceReport) -> None:
        """Takes the checkpoint for which the executor has quiesced, and answers pbs_mom."""
        request = self._current_request
        if request is None:
            return
        failure = report.obstacle
        if not failure:
            try:
                self._checkpoint(executor, report.state, stop=request.stop)
            except (CheckpointFailure, OSError) as error:
                failure = _describe(error)
            executor.channel.send(messages.DumpResult(self.final_image))
        self._current_request = None
        if failure and (self._is_cancelled() or executor.progress.stage == ENDING):
            return  # The run's end is the answer.
        if request.number:
            self._last_answered_number = request.number
            self._last_failure = failure
        self._answer(request.number, failure)

    def _answer(self, number: int, failure: str) -> None:
        self._mom.send_lasting(messages.CheckpointReport(number, failure, self._image))

    def _restore(self, executor: Executor, tmpdir: bytes) -> int:
        """Returns the pid of the restored script, or 0 if the script must be started again."""
        image = self._order.restart_image
        assert image is not None
        steps = DumpRestore(self._spec, self._order, self._method, executor)
        try:
            return int(self._run_in_worker(partial(steps.restore, image, tmpdir)))
        except (CheckpointFailure, OSError):
            self._clean_up(partial(steps.clean_up_after_restore, tmpdir))
            raise

    def _end_after_failed_restore(self, error: Exception) -> RunEnd:
        if self._is_cancelled():
            return STOPPED_BEFORE_BEGINNING
        ending = Ending.IMAGE_UNSEEN if isinstance(error, ImageMissing) else Ending.UNRESTORED
        return RunEnd(ending, _describe(error))

    def _checkpoint(self, executor: Executor, state: ExecutorState, *, stop: bool) -> None:
        order = self._order
        self._checkpoint_count += 1
        name = job_variables.image_name(order.job_id, order.attempt, self._checkpoint_count)
        steps = DumpRestore(self._spec, order, self._method, executor)
        try:
            if self._method.mechanism is Mechanism.CRIU:
                image = self._image_from_worker(partial(steps.dump, state, name, stop))
            else:
                image = self._take_image_without_criu(steps, executor, state, name, stop=stop)
        except (CheckpointFailure, OSError):
            self._clean_up(partial(steps.remove_failed_image, name))
            raise
        self._image = image
        with suppress(OSError):
            self._journal.add(journal.IMAGE, image)
            if image.final:
                # This must survive, because the server may be down and the node about to go down.
                end = RunEnd(Ending.CHECKPOINTED, at=time.time(), usage=image.usage)
                self._journal.add(journal.CONCLUDED, end)
                self._journal.sync()

    def _take_image_without_criu(
        self, steps: DumpRestore, executor: Executor, state: ExecutorState, name: str, *, stop: bool
    ) -> Image:
        """Has the site's script or the job itself save the job's state, and stores its files."""
        if self._method.mechanism is Mechanism.SCRIPTS:
            self._run_in_worker(lambda _: steps.run_checkpoint_script(state, name, stop))
        else:
            self._run_in_worker(lambda _: steps.make_image_directory())
            stop = True  # A job that saves its own state always exits.
        status = 0
        if stop:
            report = self._have_job_exit(executor)
            state = state._replace(outputs=report.outputs)
            status = report.exit_status
        try:
            image = self._image_from_worker(partial(steps.store_files, state, name, stop))
        except (CheckpointFailure, OSError):
            if not stop:
                raise
            # The job has exited already, so its files stay where they are for the restart.
            self._clean_up(steps.remove_unfinished_image)
            image = steps.in_place_image(state, name)
        return image._replace(exit_status=status)

    def _have_job_exit(self, executor: Executor) -> messages.ExitReport:
        executor.channel.send(messages.ExitRequest())
        inbox = executor.channel.inbox
        give_up_at = boot_clock() + self._method.limit_s + 2 * UNKILLABLE_AFTER_S
        while (report := _take_exit_report(inbox)) is None:
            run_is_ending = any(
                isinstance(other, (messages.EndReport, messages.ConcludedReport)) for other in inbox
            )
            if (
                run_is_ending
                or self._is_cancelled()
                or executor.fault()
                or boot_clock() > give_up_at
            ):
                raise CheckpointFailure("it was cut short")
            self._pause(give_up_at - boot_clock())
        if report.failure:
            raise CheckpointFailure(report.failure)
        return report

    def _image_from_worker(self, work: worker.Work) -> Image:
        return read_image(self._run_in_worker(work))

    def _run_in_worker(self, work: worker.Work) -> Any:
        return worker.run_in_worker(work, self._pause, self._method.limit_s, self._is_cancelled)

    def _clean_up(self, work: Callable[[], None]) -> None:
        """Does the work in a worker that no request to stop cancels, and ignores a failure."""
        with suppress(CheckpointFailure, OSError):
            worker.run_in_worker(lambda _: work(), self._pause, _CLEAN_UP_WITHIN_S, lambda: False)


def _take_exit_report(inbox: list[messages.FromExecutor]) -> messages.ExitReport | None:
    """Takes the report out of the inbox, and leaves the other messages for the monitor."""
    for index, report in enumerate(inbox):
        if isinstance(report, messages.ExitReport):
            del inbox[index]
            return report
    return None


def _describe(error: Exception) -> str:
    return describe_error(error) if isinstance(error, OSError) else str(error)
