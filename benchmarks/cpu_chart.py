"""The README's chart: a panel of bars for each figure, with the first engine in colour."""

import matplotlib
from matplotlib.figure import Figure

OURS, THEIRS = "#2563eb", "#a8b0bd"


def draw(title, panels, path):
    """`panels` maps a heading to each engine's figure."""
    figure = Figure(figsize=(10, 2.3), layout="constrained", facecolor="white")
    figure.suptitle(title, x=0.01, ha="left", fontweight="bold")
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (heading, values) in zip(all_axes, panels.items(), strict=True):
        colours = [OURS] + [THEIRS] * (len(values) - 1)
        bars = axes.barh(list(values), list(values.values()), color=colours, height=0.65)
        axes.bar_label(bars, fmt=lambda value: f"{value:,.{int(value < 100)}f}", padding=3)
        axes.set_title(heading, loc="left", fontsize=10)
        axes.set(xlim=(0, 1.3 * max(values.values())), xticks=[])
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    all_axes[0].invert_yaxis()
    # Without a date or random ids, the same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "megarun"}):
        figure.savefig(path, metadata={"Date": None})
