"""The chart in the manual."""


def draw(rates: dict[int, dict[str, float]], path: str) -> None:
    """`rates` are by slots, and then by name."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.2), layout="constrained", dpi=110)
    for axes, (slots, rate) in zip(
        figure.subplots(1, len(rates), sharex=True), rates.items(), strict=True
    ):
        names = sorted(rate, key=rate.__getitem__)
        colours = ["#2563c9" if name == "Torsion" else "#aab2c0" for name in names]
        axes.bar_label(
            axes.barh(names, [rate[it] for it in names], color=colours), fmt="%.0f", padding=3
        )
        axes.set(title=f"{slots} slots", xlabel="jobs a second", xmargin=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
