"""Compares the results of `torsion simulate` for several policies, in a table and in a plot."""

import os
from importlib.util import find_spec
from statistics import fmean

from torsion.pbs.errors import PbsError, UsageError
from torsion.pbs.units import format_duration
from torsion.simulator.replay import Replayed

_HEADINGS = ("Policy", "Jobs", "Mean wait", "Mean bounded slowdown", "Longest wait", "Utilisation")
_PLOT_FORMATS = ("png", "svg", "pdf")
# The plot groups jobs by runtime. A job is in the first group whose limit it stays below.
_RUNTIME_LIMITS_S = {
    "< 1 min": 60,
    "< 10 min": 600,
    "< 1 h": 3600,
    "< 6 h": 6 * 3600,
    "longer": float("inf"),
}
_CURVE_POINTS = 400
_BAR_GROUP_WIDTH = 0.8


def print_table(figures_by_policy: dict[str, dict[str, float]]) -> None:
    rows = [_HEADINGS]
    for name, figures in figures_by_policy.items():
        rows.append(
            (
                name,
                f"{figures['jobs']:.0f}",
                format_duration(figures["mean_wait_s"]),
                f"{figures['mean_bounded_slowdown']:.2f}",
                format_duration(figures["max_wait_s"]),
                f"{figures['utilisation']:.1%}",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="   ")


def check_can_plot(path: str) -> None:
    """Raises PbsError if `plot` would fail, so that no replay of several minutes is wasted."""
    if path.rpartition(".")[2].lower() not in _PLOT_FORMATS:
        raise UsageError(f"--plot needs a name that ends in .{', .'.join(_PLOT_FORMATS)}")
    directory = os.path.dirname(path) or "."
    if not os.access(directory, os.W_OK):
        raise PbsError(1, f"cannot write a plot into {directory}")
    if find_spec("matplotlib") is None:
        raise PbsError(1, "--plot needs matplotlib", "install Torsion with its extra `plot`")


def plot(results: dict[str, Replayed], title: str, path: str) -> None:
    """Draws each policy's distribution of waits, and its mean slowdown by runtime."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    wait_axes = figure.add_subplot(1, 2, 1)
    slowdown_axes = figure.add_subplot(1, 2, 2)
    bar_width = _BAR_GROUP_WIDTH / len(results)
    groups = range(len(_RUNTIME_LIMITS_S))
    for position, (name, result) in enumerate(results.items()):
        label = name.replace("$", "\\$")  # matplotlib would take a $ for the start of a formula.
        wait_axes.plot(*_wait_curve(result), label=label)
        offset = bar_width * (position + 0.5) - _BAR_GROUP_WIDTH / 2
        slowdown_axes.bar([group + offset for group in groups], _mean_slowdowns(result), bar_width)
    wait_axes.set(
        xscale="log",
        yscale="log",
        xlabel="Wait (hours)",
        ylabel="Jobs that waited at least this long (%)",
    )
    wait_axes.legend()
    slowdown_axes.set(yscale="log", xlabel="Runtime", ylabel="Mean bounded slowdown")
    slowdown_axes.set_xticks(groups, list(_RUNTIME_LIMITS_S))
    figure.savefig(path)


def _wait_curve(result: Replayed) -> tuple[list[float], list[float]]:
    """Returns waits in hours, and the percentage of the jobs that waited at least that long."""
    longest_first = sorted((max(wait_s, 1) / 3600 for _, wait_s in result.started), reverse=True)
    count = len(longest_first)
    # The points are spaced evenly on the logarithmic axis.
    ranks = sorted({round(count ** (step / _CURVE_POINTS)) for step in range(_CURVE_POINTS + 1)})
    return [longest_first[rank - 1] for rank in ranks], [100 * rank / count for rank in ranks]


def _mean_slowdowns(result: Replayed) -> list[float]:
    """The mean bounded slowdown in each group of runtimes, or 0 for a group with no jobs."""
    slowdowns_by_group: dict[str, list[float]] = {group: [] for group in _RUNTIME_LIMITS_S}
    for (job, _), slowdown in zip(result.started, result.slowdowns(), strict=True):
        group = next(name for name, limit_s in _RUNTIME_LIMITS_S.items() if job.run_s < limit_s)
        slowdowns_by_group[group].append(slowdown)
    return [fmean(slowdowns) if slowdowns else 0 for slowdowns in slowdowns_by_group.values()]
