"""Draws the manual's chart of throughput."""


def draw(rates_by_slots: dict[int, dict[str, float]], path: str) -> None:
    """Draws one panel for each number of slots, with a bar for each system's jobs per second."""
    from matplotlib.figure import Figure  # The benchmarks need matplotlib only for this chart.

    figure = Figure(figsize=(8, 2.2), layout="constrained", dpi=110)
    panels = figure.subplots(1, len(rates_by_slots), sharex=True)
    for axes, (slots, rates) in zip(panels, rates_by_slots.items(), strict=True):
        names = sorted(rates, key=rates.get)
        colours = ["#2563c9" if name == "Torsion" else "#aab2c0" for name in names]
        bars = axes.barh(names, [rates[name] for name in names], color=colours)
        axes.bar_label(bars, fmt="%.0f", padding=3)
        axes.set(title=f"{slots} slots", xlabel="jobs a second", xmargin=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
