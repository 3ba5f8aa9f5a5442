"""The evidence on which nodes are judged. A restarted server gathers it afresh."""

from collections.abc import Hashable
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from msgspec import Struct

from torsion.model.run import Run


class StartFailures(Struct):
    """One user's starts on one node, since one of them failed there."""

    at: float = 0.0  # The uptime of the last failure.
    last_job: int = -1
    pause_s: float = 0.0  # How long the user was last kept off. 0 after a good start.
    node_starts: int = 0  # How many jobs the node had started when the failures began.
    good_starts: int = 0
    repeaters: tuple[int, ...] = ()  # The jobs that have failed twice since the last good start.


class SeriesRun(NamedTuple):
    run: Run
    submitted_at: float


class NodeStanding(Enum):
    """Where a node stands with a series."""

    TRUSTED = auto()
    AVOIDED = auto()  # The runs fail there, and nothing shows yet that they would not elsewhere.
    SET_ASIDE = auto()  # It is briefly left out, or else every parallel run might include it.
    EXCLUDED = auto()
    AWAITING_TRIAL = auto()  # It may have one run.
    ON_TRIAL = auto()  # It has that run, and gets no more until the result is known.


class SeriesResults(Struct, eq=False):
    """How the runs of a series have fared on one node."""

    # By job and attempt, oldest first: the runs that have neither failed nor done well yet.
    undecided: dict[tuple[int, int], SeriesRun] = {}
    trial: Run | None = None
    latest_good: SeriesRun | None = None
    # The fast failures since the last good run: how many, the first, the last, and its cause.
    failures: int = 0
    first_failed: SeriesRun | None = None
    last_failed: SeriesRun | None = None
    failed_at: float = 0.0
    cause: str = ""
    # The nodes that could have caused the last failure, until this one is named for it.
    suspects: tuple[str, ...] = ()
    phase: NodeStanding = NodeStanding.TRUSTED
    until: float = 0.0  # When an exclusion ends.
    failed_trials: int = 0
    confirmed: bool = False
    named: int = 0  # How many of the failures the node's record has.


class Series(Struct, eq=False):
    """Runs that should fare alike on any node: an array's, or one user's similar jobs'."""

    key: Hashable
    user: str
    # By node. Those that do not fail are in the order of their latest news.
    working: dict[str, SeriesResults] = {}
    failing: dict[str, SeriesResults] = {}
    # By node: the one run that is to show whether it works without the suspected node.
    probes: dict[str, Run] = {}
    active_at: float = 0.0
    good_runs: int = 0
    chance_failures: int = 0  # Those that a good run followed on the same node.
    last_good_start: float = -inf
    nodes_at_fault: bool = False  # Otherwise the script is, or nobody knows.


class SeriesTable(Struct):
    """All the series that the server is watching."""

    by_key: dict[Hashable, Series] = {}
    failing: dict[Series, None] = {}  # Those that fail on some node, as a set that keeps its order.
    swept_at: float = 0.0  # The uptime at which the series that are not needed were last removed.
