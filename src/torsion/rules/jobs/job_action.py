"""The form in which a rule, such as qdel's, says what to do to each job that a request names."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torsion.model.job import Job
from torsion.model.run import RunPhase
from torsion.protocol.requests import WaitForRunChange
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.tables.runs import LiveRun

RUNS_PER_STEP = 32
# An action on one run. It may return a change in the run that the client can then wait for.
RunAction = Callable[[LiveRun], WaitForRunChange | None]


class FollowUp:
    """The work on a job's runs. An array may have so many runs that this takes several steps."""

    def __init__(self) -> None:
        self.steps: deque[Callable[[], None]] = deque()  # The steps that are yet to be taken.
        # These two go into the reply.
        self.pending: list[WaitForRunChange] = []
        self.warnings: list[str] = []

    def for_runs(
        self, runs: list[LiveRun], action: RunAction, if_changed: RunAction | None = None
    ) -> None:
        """Applies the action to each run: at once if there are few, and otherwise in later steps.

        A run that ends or changes phase before its step is given to `if_changed`, or is skipped.
        """
        for start in range(0, len(runs), RUNS_PER_STEP):
            portion = [(live, live.record.phase) for live in runs[start : start + RUNS_PER_STEP]]
            step = partial(self._act_on, portion, action, if_changed)
            if len(runs) <= RUNS_PER_STEP:
                step()
            else:
                self.steps.append(step)

    def afterwards(self, step: Callable[[], None]) -> None:
        """Takes a step after all the queued ones, which is at once if there are none."""
        if self.steps:
            self.steps.append(step)
        else:
            step()

    def _act_on(
        self, runs: list[tuple[LiveRun, RunPhase]], action: RunAction, if_changed: RunAction | None
    ) -> None:
        for live, earlier_phase in runs:
            chosen = action if live.record.phase is earlier_phase else if_changed
            if chosen is None:
                continue
            if awaited := chosen(live):
                self.pending.append(awaited)


class JobAction(NamedTuple):
    """What a request does to each of its jobs."""

    # This changes one job, and may return a warning. To refuse the job, it raises PbsError before
    # it changes anything.
    act: Callable[[SelectedJob], str | None]
    # A request for all jobs skips the jobs for which this is false.
    applies: Callable[[Job], bool] = lambda job: True
    follow_up: FollowUp | None = None
