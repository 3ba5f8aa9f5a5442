"""Compares each case's cost at two sizes, one ten times the other, and prints the results."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.growth.cases import CASES, Case
from benchmarks.growth.dimensions import DIMENSIONS, Dimension
from benchmarks.growth.measuring import Cost, measure_all
from benchmarks.rows import Row

_MAX_RATIO = 15
_MAX_STALL_S = 0.2
# Smaller figures are mostly noise, so a ratio's divisor is never less than these.
_NOISE = Cost(server_cpu_s=0.01, stall_s=0.01, client_cpu_s=0.01, client_memory_mb=1)
_HEADING = f"{'':52}{'server CPU, ms':>22}{'stall, ms':>22}{'client CPU, ms':>22}{'client, MB':>22}"
_COLUMN_SCALES = (1000, 1000, 1000, 1)


class Comparison(NamedTuple):
    """One case's costs on the small site and on the large one."""

    small: Cost
    large: Cost

    @property
    def ratios(self) -> list[float]:
        figures = zip(self.small, self.large, _NOISE, strict=True)
        return [large / max(small, noise) for small, large, noise in figures]

    @property
    def share_of_limit(self) -> float:
        """The worst figure, as a share of its limit."""
        return max(max(self.ratios) / _MAX_RATIO, self.large.stall_s / _MAX_STALL_S)

    @property
    def misses_limit(self) -> bool:
        return self.share_of_limit > 1


def growth(selection: str = "") -> Iterator[Row]:
    """Measures all dimensions, or the selection, which is `DIMENSION` or `DIMENSION:TEXT`.

    With a text, only the cases that contain it are measured.
    """
    chosen_name, _, text = selection.partition(":")
    if chosen_name and chosen_name not in DIMENSIONS:
        raise SystemExit(f"there is no dimension {chosen_name}; there are {', '.join(DIMENSIONS)}")
    cases = [case for case in CASES if text in case.line]
    if not cases:
        raise SystemExit(f"no case has the text {text!r}")
    names = [chosen_name] if chosen_name else list(DIMENSIONS)
    for name in names:
        yield from _report_dimension(name, cases)


def _report_dimension(name: str, cases: list[Case]) -> Iterator[Row]:
    began = time.monotonic()
    dimension = DIMENSIONS[name]
    print(f"\n{name}: {dimension.small_size:,} and {10 * dimension.small_size:,}", flush=True)
    comparisons, failures = _compare(dimension, cases)
    # One disturbed run should fail nothing, so a case that misses a limit is measured again. The
    # better comparison is kept whole, since the lower of two small costs would raise the ratio.
    missed = [case for case, comparison in comparisons.items() if comparison.misses_limit]
    if missed:
        repeated, _ = _compare(dimension, missed)
        for case, comparison in repeated.items():
            if comparison.share_of_limit < comparisons[case].share_of_limit:
                comparisons[case] = comparison

    print(_HEADING)
    for case, comparison in comparisons.items():
        print(_format_line(case, comparison))
    for case, reason in failures.items():
        print(f"{case.line:52.50}FAILED: {reason}")

    steepest = max(comparisons, key=lambda case: max(comparisons[case].ratios))
    ratio = max(comparisons[steepest].ratios)
    yield Row(f"{name}: largest ratio", steepest.line, ratio, target=_MAX_RATIO)
    slowest = max(comparisons, key=lambda case: comparisons[case].large.stall_s)
    stall_s = comparisons[slowest].large.stall_s
    yield Row(f"{name}: longest stall, s", slowest.line, stall_s, target=_MAX_STALL_S)
    totals = f"of {len(cases)}, in {time.monotonic() - began:.0f} s"
    yield Row(f"{name}: cases that failed", totals, len(failures), target=0)


def _compare(
    dimension: Dimension, cases: list[Case]
) -> tuple[dict[Case, Comparison], dict[Case, str]]:
    """Measures the cases at both sizes. Returns their comparisons, and why any of them failed."""
    small = measure_all(dimension, dimension.small_size, cases)
    large = measure_all(dimension, 10 * dimension.small_size, cases)
    comparisons = {
        case: Comparison(cost, large.costs[case])
        for case, cost in small.costs.items()
        if case in large.costs
    }
    return comparisons, large.failures | small.failures


def _format_line(case: Case, comparison: Comparison) -> str:
    """Returns a line of the table, with each figure at both sizes and their ratio."""
    line = f"{case.line:52.50}"
    columns = zip(
        comparison.small, comparison.large, comparison.ratios, _COLUMN_SCALES, strict=True
    )
    for small, large, ratio, scale in columns:
        line += f"{small * scale:9.0f}{large * scale:7.0f}{ratio:5.1f}x"
    if comparison.misses_limit:
        line += "  MISSED"
    return line
