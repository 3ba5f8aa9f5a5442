"""A shepherd's side of checkpoints and restarts. It directs the deputy and a clerk, and waits."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torsion.pbs.escaping import describe_error
from torsion.shepherd import journal, progress
from torsion.shepherd import untyped_messages as messages
from torsion.shepherd.channel import Channel
from torsion.shepherd.checkpoint import worker
from torsion.shepherd.checkpoint.dump_restore import DumpRestore
from torsion.shepherd.checkpoint.worker import CheckpointFailure, ImageMissing
from torsion.shepherd.executor import Executor
from torsion.shepherd.job.process_tree import UNKILLABLE_AFTER_S
from torsion.shepherd.records import Image
from torsion.shepherd.run_order import (
    LaunchSpec,
    RunOrder,
    read_image,
)
from torsion.shepherd.untyped_messages import EndFields, ExecutorState
from torsion.system.clock import boot_clock

_CLEAR_UP_WITHIN_S = 10.0


class CheckpointCoordinator:
    def __init__(
        self,
        mom: Channel,
        template: LaunchSpec,
        task: RunOrder,
        writer: journal.JournalWriter,
        pause: Callable[[float], None],
        cancelled: Callable[[], object],
    ) -> None:
        assert template.checkpoint_method is not None
        self._mom, self._template, self._task, self._method = (
            mom,
            template,
            task,
            template.checkpoint_method,
        )
        self._journal, self._pause, self._cancelled = writer, pause, cancelled
        # Each is a demand's number, or 0 for pbs_mom's own, and whether it stops the job.
        self._wanted: tuple[int, bool] | None = None
        self._posing_for: tuple[int, bool] | None = None
        self._highest, self._answer = 0, (0, "")
        self._taken = 0
        self._image: Image | None = None
        self.restored = False

    @property
    def busy(self) -> bool:
        return bool(self._wanted or self._posing_for)

    @property
    def final_image(self) -> Image | None:
        return self._image if self._image and self._image.final else None

    def want(self, number: int, stop: bool) -> None:
        if number and number == self._answer[0]:
            self._mom.stand(messages.CHECKPOINT, *self._answer, self._image)
        elif not number or number > self._highest:
            self._highest = max(self._highest, number)
            earlier_number, earlier_stop = self._wanted or (0, False)
            self._wanted = (max(number, earlier_number), stop or earlier_stop)

    def prompt(self, deputy: Executor) -> None:
        """The deputy answers once the script is running."""
        starting = self._task.restart_image and not self.restored
        if self._wanted and not (self._posing_for or self.final_image or starting):
            self._posing_for, self._wanted = self._wanted, None
            deputy.channel.send(messages.POSE)

    def take_cue(self, deputy: Executor, kind: str, fields: list[Any]) -> None:
        if kind == messages.RESTORE:
            deputy.channel.send(messages.RESTORE, *self._restore(deputy, fields[0]))
        elif kind == messages.POSE and self._posing_for:
            (number, stop), failure = self._posing_for, fields[0]
            if not failure:
                failure = self._checkpoint(deputy, ExecutorState(*fields[1]), stop)
                deputy.channel.send(messages.SAVED, self.final_image)
            self._posing_for = None
            if failure and (self._cancelled() or deputy.board.stage == progress.ENDING):
                return  # The run's end is the answer.
            if number:
                self._answer = (number, failure)
            self._mom.stand(messages.CHECKPOINT, number, failure, self._image)

    def _restore(self, deputy: Executor, tmpdir: bytes) -> tuple[int, EndFields | None]:
        assert self._task.restart_image is not None
        paperwork = None
        try:
            paperwork = DumpRestore(self._template, self._task, self._method, deputy)
            pid = self._employ(partial(paperwork.bring_back, self._task.restart_image, tmpdir))
        except (CheckpointFailure, OSError) as error:
            if paperwork:
                self._clear_up(partial(paperwork.abandon_restore, tmpdir))
            if self._cancelled():
                return 0, EndFields(messages.NEVER_BEGAN, "it was stopped before it began")
            ending = messages.UNSEEN if isinstance(error, ImageMissing) else messages.UNRESTORED
            return 0, EndFields(ending, _describe(error))
        self.restored = True
        return pid, None

    def _checkpoint(self, deputy: Executor, holdings: ExecutorState, stop: bool) -> str:
        """Returns why it failed."""
        task, paperwork = self._task, None
        self._taken += 1
        name = f"ckpt.{task.variables[b'PBS_JOBID'].decode()}.{task.attempt}-{self._taken}"
        try:
            paperwork = DumpRestore(self._template, task, self._method, deputy)
            self._image = image = self._take_image(paperwork, deputy, holdings, name, stop)
        except (CheckpointFailure, OSError) as error:
            if paperwork:
                self._clear_up(partial(paperwork.clear_up, name))
            return _describe(error)
        with suppress(OSError):
            self._journal.add(journal.IMAGE, image)
            if image.final:
                # The server may be down, and the node about to be.
                end = EndFields(messages.CHECKPOINTED, "", 0, time.time(), 0, image.usage)
                self._journal.add(journal.CONCLUDED, end)
                self._journal.sync()
        return ""

    def _take_image(
        self,
        paperwork: DumpRestore,
        deputy: Executor,
        holdings: ExecutorState,
        name: str,
        stop: bool,
    ) -> Image:
        mechanism = self._method.mechanism
        if mechanism == messages.CRIU:
            return read_image(self._employ(partial(paperwork.dump, holdings, name, stop)))
        if mechanism == messages.SCRIPTS:
            self._employ(lambda _: paperwork.run_script(holdings, name, stop))
        else:
            self._employ(lambda _: paperwork.make_folder())
        status = 0
        if stop := stop or mechanism == messages.OWN_SIGNAL:
            outputs, status = self._have_it_leave(deputy)
            holdings = holdings._replace(outputs=outputs)
        try:
            image = read_image(self._employ(partial(paperwork.pack_files, holdings, name, stop)))
        except (CheckpointFailure, OSError):
            if not stop:
                raise
            self._clear_up(paperwork.clear_up_draft)
            image = paperwork.in_place(holdings, name)
        return image._replace(exit_status=status)

    def _have_it_leave(self, deputy: Executor) -> tuple[dict[str, bytes], int]:
        """Returns where its output now is, and its exit status."""
        deputy.channel.send(messages.LEAVE)
        inbox, give_up_at = (
            deputy.channel.inbox,
            boot_clock() + self._method.limit_s + 2 * UNKILLABLE_AFTER_S,
        )
        while not (answers := [it for it in inbox if it[0] == messages.LEAVE]):
            ending = any(it[0] in (messages.ENDED, messages.CONCLUDED) for it in inbox)
            if ending or self._cancelled() or deputy.fault() or boot_clock() > give_up_at:
                raise CheckpointFailure("it was cut short")
            self._pause(give_up_at - boot_clock())
        inbox.remove(answers[0])
        _, failure, outputs, status = answers[0]
        if failure:
            raise CheckpointFailure(failure)
        return outputs, status

    def _employ(self, work: worker.Work) -> Any:
        return worker.employ(work, self._pause, self._method.limit_s, self._cancelled)

    def _clear_up(self, work: Callable[[], None]) -> None:
        with suppress(CheckpointFailure, OSError):
            worker.employ(lambda _: work(), self._pause, _CLEAR_UP_WITHIN_S, bool)


def _describe(error: Exception) -> str:
    return describe_error(error) if isinstance(error, OSError) else str(error)
