"""Weighing the results of a series: whether failures are chance, and what other nodes show.

Nothing here restricts a node. `fast_failures` explains the method and its words.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torsion.rules.tables.failures import NodeStanding, Series, SeriesResults, run_key

FAST_S = 10  # A script that exits with an error within this time is a fast failure.
MIN_FAILURES = 3
# Until this many runs have been good, the rate of failures is only a rough estimate. It then
# excuses no more than `_MAX_EXCUSED_EARLY` failures in a row.
_GOOD_RUNS_FOR_A_RATE = 100
_MAX_EXCUSED_EARLY = 15
# The accepted odds that a series which fails at random gets a healthy node excluded.
_FALSE_ALARM_ODDS = 0.01
# A job that was submitted more than this long before the failed ones may be unlike them.
_SUBMITTED_TOGETHER_S = 60


class Witness(NamedTuple):
    """A run which shows that the series can work on a node that is not failing."""

    submitted_at: float
    is_good: bool  # If it is false, the run is still running and is undecided.


def is_beyond_chance(series: Series, failures: int) -> bool:
    """Whether this many failures in a row on one node are too many to be chance.

    A script that often fails on healthy nodes must fail more times in a row.
    """
    if failures < MIN_FAILURES:
        return False
    if not series.chance_failures:
        return True
    if series.good_runs < _GOOD_RUNS_FOR_A_RATE and failures > _MAX_EXCUSED_EARLY:
        return True
    runs = series.good_runs + series.chance_failures
    failure_rate = series.chance_failures / runs
    # This is how often chance alone would have given such a streak among all the runs so far.
    expected_streaks = runs * failure_rate**failures
    return expected_streaks < _FALSE_ALARM_ODDS


def likeliest_cause(series: Series, suspects: tuple[str, ...]) -> str:
    """Returns the suspect with the most failures in a row.

    Among equals, a node that is already failing comes first, then the one with the fewest undecided
    runs, and then the one whose last good run is the oldest.
    """

    def suspicion(name: str) -> tuple[int, bool, int, float]:
        results = series.results_on(name)
        is_failing = results.standing is not NodeStanding.TRUSTED
        return results.failures, is_failing, -len(results.undecided), -results.last_good_start

    return max(suspects, key=suspicion)


def partners(series: Series, results: SeriesResults) -> Iterator[SeriesResults]:
    """Yields the results of the other nodes that could have caused a node's last failure."""
    # A good run clears its nodes from first to last, so those that still have failures are at the
    # end. Callers stop at the first such node.
    for name in reversed(results.suspects):
        partner = series.failing.get(name) or series.working[name]
        if partner is not results:
            yield partner


def has_survivor(results: SeriesResults) -> bool:
    """Whether a failing node still has an undecided run that started before its failures."""
    oldest = next(results.active_undecided(), None)
    return oldest is not None and oldest.run.started_at <= results.failing_since


def witnesses(series: Series) -> Iterator[Witness]:
    """Yields at most one witness for each working node, the most recently used node first."""
    failing = series.failing.values()
    first_failures = [results.first_failed for results in failing if results.first_failed]
    failing_since = min(first.run.started_at for first in first_failures)
    submitted_since = min(first.submitted_at for first in first_failures) - _SUBMITTED_TOGETHER_S
    on_failing_nodes = {key for results in failing for key in results.undecided}
    for results in reversed(series.working.values()):
        good = results.latest_good
        if good and good.submitted_at >= submitted_since:
            outcome = good.run.outcome
            if outcome is None or outcome.at >= failing_since:
                yield Witness(good.submitted_at, is_good=True)
                continue
        for entry in results.active_undecided():
            avoids_failing_nodes = run_key(entry.run) not in on_failing_nodes
            if avoids_failing_nodes and entry.submitted_at >= submitted_since:
                yield Witness(entry.submitted_at, is_good=False)
                break
