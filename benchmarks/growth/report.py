"""Comparing each case's cost at two sizes, of which one is ten times the other."""

import time
from collections.abc import Iterator

from benchmarks.growth.cases import CASES, Case
from benchmarks.growth.dimensions import DIMENSIONS
from benchmarks.growth.measuring import Cost, measure_all
from benchmarks.rows import Row

_LARGEST_RATIO = 15
_LONGEST_STALL_S = 0.2
# A figure below its floor is mostly noise, so a ratio's divisor is never less than this.
_FLOORS = Cost(server_cpu_s=0.01, stall_s=0.01, client_cpu_s=0.01, client_memory_mb=1)
_HEADING = f"{'':52}{'server CPU, ms':>22}{'stall, ms':>22}{'client CPU, ms':>22}{'client, MB':>22}"
_Pair = tuple[Cost, Cost]


def growth(only: str = "") -> Iterator[Row]:
    """`only` is a dimension, and perhaps after a colon a part of the cases' text."""
    name, _, text = only.partition(":")
    if name and name not in DIMENSIONS:
        raise SystemExit(f"no dimension {name}; there are {', '.join(DIMENSIONS)}")
    if not (cases := [case for case in CASES if text in case.line]):
        raise SystemExit(f"no case has the text {text!r}")
    for dimension in [name] if name else DIMENSIONS:
        yield from _along(dimension, cases)


def ratios(small: Cost, large: Cost) -> Cost:
    figures = zip(small, large, _FLOORS, strict=True)
    return Cost(*(after / max(before, floor) for before, after, floor in figures))


def _share_of_limits(pair: _Pair) -> float:
    return max(max(ratios(*pair)) / _LARGEST_RATIO, pair[1].stall_s / _LONGEST_STALL_S)


def _misses(pair: _Pair) -> bool:
    return _share_of_limits(pair) > 1


def _along(name: str, cases: list[Case]) -> Iterator[Row]:
    began, small = time.monotonic(), DIMENSIONS[name].small
    print(f"\n{name}: {small:,} and {10 * small:,}", flush=True)
    pairs, failures = _measure_pairs(name, cases)
    # One disturbed run should fail nothing, so a case that misses is measured again. The pairs are
    # kept whole, because the least of two small figures would raise the ratio.
    if missed := [case for case, pair in pairs.items() if _misses(pair)]:
        for case, again in _measure_pairs(name, missed)[0].items():
            pairs[case] = min(pairs[case], again, key=_share_of_limits)
    print(_HEADING)
    for case, pair in pairs.items():
        print(_line(case, pair))
    for case, cause in failures.items():
        print(f"{case.line:52.50}FAILED: {cause}")
    steepest = max(pairs, key=lambda case: max(ratios(*pairs[case])))
    slowest = max(pairs, key=lambda case: pairs[case][1].stall_s)
    ratio, stall_s = max(ratios(*pairs[steepest])), pairs[slowest][1].stall_s
    yield Row(f"{name}: largest ratio", steepest.line, ratio, _LARGEST_RATIO, False)
    yield Row(f"{name}: longest stall, s", slowest.line, stall_s, _LONGEST_STALL_S, False)
    totals = f"of {len(cases)}, in {time.monotonic() - began:.0f} s"
    yield Row(f"{name}: cases that failed", totals, len(failures), 0, False)


def _measure_pairs(name: str, cases: list[Case]) -> tuple[dict[Case, _Pair], dict[Case, str]]:
    dimension = DIMENSIONS[name]
    small = measure_all(dimension, dimension.small, cases)
    large = measure_all(dimension, 10 * dimension.small, cases)
    pairs, failures = {}, {}
    for case in small:
        pair = small[case], large[case]
        if causes := [cost for cost in pair if isinstance(cost, str)]:
            failures[case] = causes[0]
        else:
            pairs[case] = pair
    return pairs, failures


def _line(case: Case, pair: _Pair) -> str:
    """Each figure at both sizes, and their ratio."""
    cells = (
        f"{before * scale:9.0f}{after * scale:7.0f}{ratio:5.1f}x"
        for before, after, ratio, scale in zip(
            *pair, ratios(*pair), (1000, 1000, 1000, 1), strict=True
        )
    )
    return f"{case.line:52.50}{''.join(cells)}{'  MISSED' if _misses(pair) else ''}"
