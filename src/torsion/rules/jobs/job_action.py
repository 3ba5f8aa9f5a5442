"""What a command such as qdel does to each job that it names."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torsion.model.job import Job
from torsion.model.run import RunPhase
from torsion.protocol.requests import WaitForRunChange
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun

RUNS_AT_ONCE = 32
# It may return what the client can wait for.
RunAction = Callable[[LiveRun], WaitForRunChange | None]


class FollowUp:
    """The work on a job's runs. An array may have so many that this takes steps of its own."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.steps: deque[Callable[[], None]] = deque()
        self.pending: list[WaitForRunChange] = []
        self.warnings: list[str] = []

    def for_runs(
        self, runs: list[LiveRun], action: RunAction, if_changed: RunAction | None = None
    ) -> None:
        """A run that ends or changes phase before its turn is given to `if_changed`, if any."""
        for start in range(0, len(runs), RUNS_AT_ONCE):
            some = [(live, live.record.phase) for live in runs[start : start + RUNS_AT_ONCE]]
            step = partial(self._act_on, some, action, if_changed)
            if len(runs) <= RUNS_AT_ONCE:
                step()
            else:
                self.steps.append(step)

    def afterwards(self, step: Callable[[], None]) -> None:
        if self.steps:
            self.steps.append(step)
        else:
            step()

    def _act_on(
        self, runs: list[tuple[LiveRun, RunPhase]], action: RunAction, if_changed: RunAction | None
    ) -> None:
        for live, phase in runs:
            chosen = action if live.record.phase is phase else if_changed
            if chosen and (awaited := chosen(live)):
                self.pending.append(awaited)


class JobAction(NamedTuple):
    """`act` may return a warning, or refuse the job by raising before it changes anything."""

    act: Callable[[SelectedJob], str | None]
    # A request for all jobs passes over those of which this is false.
    applies: Callable[[Job], bool] = lambda job: True
    follow_up: FollowUp | None = None
