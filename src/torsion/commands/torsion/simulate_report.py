"""Replayed policies side by side: in a table, and in a plot."""

import os
from importlib.util import find_spec
from statistics import fmean

from torsion.pbs.errors import PbsError, UsageError
from torsion.pbs.units import format_duration
from torsion.simulator.replay import Replayed

_PLOT_FORMATS = ("png", "svg", "pdf")
_RUNTIMES = {
    "< 1 min": 60,
    "< 10 min": 600,
    "< 1 h": 3600,
    "< 6 h": 6 * 3600,
    "longer": float("inf"),
}
_POINTS = 400


def print_table(figures: dict[str, dict[str, float]]) -> None:
    rows = [("Policy", "Jobs", "Mean wait", "Mean bounded slowdown", "Longest wait", "Utilisation")]
    rows += (
        (
            name,
            f"{it['jobs']:.0f}",
            format_duration(it["mean_wait_s"]),
            f"{it['mean_bounded_slowdown']:.2f}",
            format_duration(it["max_wait_s"]),
            f"{it['utilisation']:.1%}",
        )
        for name, it in figures.items()
    )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="   ")


def check_can_plot(path: str) -> None:
    """Before a replay that may take minutes."""
    if path.rpartition(".")[2].lower() not in _PLOT_FORMATS:
        raise UsageError(f"--plot needs a name that ends in .{', .'.join(_PLOT_FORMATS)}")
    if not os.access(folder := os.path.dirname(path) or ".", os.W_OK):
        raise PbsError(1, f"cannot write a plot into {folder}")
    if find_spec("matplotlib") is None:
        raise PbsError(1, "--plot needs matplotlib", "install Torsion with its extra `plot`")


def plot(results: dict[str, Replayed], title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    waits, slowdowns = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    width = 0.8 / len(results)
    for position, (name, result) in enumerate(results.items()):
        hours = sorted((max(wait_s, 1) / 3600 for _, wait_s in result.started), reverse=True)
        ranks = sorted({round(len(hours) ** (step / _POINTS)) for step in range(_POINTS + 1)})
        label = name.replace("$", "\\$")
        waits.plot(
            [hours[it - 1] for it in ranks], [100 * it / len(hours) for it in ranks], label=label
        )
        groups: dict[str, list[float]] = {group: [] for group in _RUNTIMES}
        for (job, _), slowdown in zip(result.started, result.slowdowns(), strict=True):
            groups[next(it for it, below_s in _RUNTIMES.items() if job.run_s < below_s)].append(
                slowdown
            )
        places = [group - 0.4 + width * (position + 0.5) for group in range(len(groups))]
        slowdowns.bar(places, [fmean(it) if it else 0 for it in groups.values()], width)
    waits.set(
        xscale="log",
        yscale="log",
        xlabel="Wait (hours)",
        ylabel="Jobs that waited at least so long (%)",
    )
    waits.legend()
    slowdowns.set(yscale="log", xlabel="Runtime", ylabel="Mean bounded slowdown")
    slowdowns.set_xticks(range(len(_RUNTIMES)), list(_RUNTIMES))
    figure.savefig(path)
