"""The evidence on whether jobs fail because of a node. None of it is stored.

`rules.runs.start_failures` keeps the records of failed starts. `rules.nodes.fast_failures` keeps
the records of series, and explains the words that they use.
"""

from collections.abc import Hashable, Iterator
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from msgspec import Struct

from torsion.model.run import Run, RunPhase


class StartFailures(Struct):
    """One user's starts on one node, since one of those starts failed."""

    at: float = 0.0  # The uptime of the last failure.
    last_job: int = -1
    pause_s: float = 0.0  # The length of the user's last exclusion. It is 0 after a good start.
    node_starts: int = 0  # How many jobs the node had started when the failures began.
    good_starts: int = 0
    repeaters: tuple[int, ...] = ()  # The jobs that have failed twice since the last good start.


class SeriesRun(NamedTuple):
    """A run of a series, with the time at which its job was submitted."""

    run: Run
    submitted_at: float


class NodeStanding(Enum):
    """How far a node is trusted with the runs of one series."""

    TRUSTED = auto()
    # The runs fail there, but nothing shows yet that they work elsewhere. It is the last choice.
    AVOIDED = auto()
    # Parallel runs fail there. It is briefly left out, or else every next run might include it.
    LEFT_OUT = auto()
    EXCLUDED = auto()
    AWAITING_TRIAL = auto()  # It may have one run.
    ON_TRIAL = auto()  # It has that run, and gets no more until the result is known.


class SeriesResults(Struct, eq=False):
    """How the runs of one series have fared on one node."""

    # The runs that have neither failed fast nor proved good, by `run_key` and oldest first.
    undecided: dict[tuple[int, int], SeriesRun] = {}
    latest_good: SeriesRun | None = None

    # The fast failures since the last good run.
    failures: int = 0
    first_failed: SeriesRun | None = None
    last_failed: SeriesRun | None = None
    failed_at: float = 0.0  # The uptime of the last failure.
    cause: str = ""  # The cause of the last failure.
    # The nodes that could have caused the last failure. It is emptied when this node's fault is
    # recorded.
    suspects: tuple[str, ...] = ()

    # What the server has concluded from those failures.
    standing: NodeStanding = NodeStanding.TRUSTED
    until: float = 0.0  # The uptime until which the node is excluded or left out.
    trial: Run | None = None
    failed_trials: int = 0
    # Whether a trial failed here after a run that started since the first failure had proved good.
    confirmed: bool = False
    recorded_failures: int = 0  # How many of the failures the node's recorded fault covers.

    @property
    def last_good_start(self) -> float:
        return self.latest_good.run.started_at if self.latest_good else -inf

    @property
    def failing_since(self) -> float:
        """When the first of the failed runs started. There must be such a run."""
        assert self.first_failed is not None
        return self.first_failed.run.started_at

    def active_undecided(self) -> Iterator[SeriesRun]:
        """Yields the undecided runs that are still under way, oldest first."""
        return (entry for entry in self.undecided.values() if entry.run.phase is RunPhase.ACTIVE)

    def forget_failures(self) -> None:
        self.failures = 0
        self.first_failed = None


class Series(Struct, eq=False):
    """Runs that should fare alike on any node: one array's, or those of a user's similar jobs."""

    key: Hashable  # An array's number, or what the similar jobs have in common.
    user: str
    # The results by node. The trusted nodes are `working`, with the most recently used one last.
    working: dict[str, SeriesResults] = {}
    failing: dict[str, SeriesResults] = {}
    # By node: the one run that is to show whether that node works without the suspected node.
    probes: dict[str, Run] = {}
    active_at: float = 0.0  # The uptime of the latest start or result.
    good_runs: int = 0
    chance_failures: int = 0  # The failures that were followed by a good run on the same node.
    last_good_start: float = -inf
    nodes_at_fault: bool = False  # If it is false, the script is at fault, or it is not known yet.

    def results_on(self, node: str) -> SeriesResults:
        """Returns a node's results, which may be new. A working node moves to the end."""
        if node in self.failing:
            return self.failing[node]
        results = self.working.pop(node) if node in self.working else SeriesResults()
        self.working[node] = results
        return results


class SeriesTable(Struct):
    """All the series that the server is watching."""

    by_key: dict[Hashable, Series] = {}
    failing: dict[Series, None] = {}  # Those that fail on some node, as a set that keeps its order.
    swept_at: float = 0.0  # The uptime at which the series that are not needed were last removed.


def run_key(run: Run) -> tuple[int, int]:
    """Returns the key of a run in `SeriesResults.undecided`."""
    return run.number, run.attempt
