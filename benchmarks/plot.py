"""A bar chart of a suite's timings."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.limit import ARITHMETIC
from benchmarks.suite import Suite

COLORS = {"kvstore": "#1b6ca8", "read": "#444444"}
PEER_COLOR = "#b5b5b5"
MOST_BARS = 100  # more are easier to read as a table


def save(suite: Suite, title: str, path: Path) -> None:
    timings = [timing for timing in suite.timings if timing.name != ARITHMETIC]
    figure = Figure(figsize=(8, 1.3 + 0.28 * len(timings)), layout="constrained")
    axes = figure.subplots()
    colors = [COLORS.get(timing.name.split()[0], PEER_COLOR) for timing in timings]
    bars = axes.barh([timing.name for timing in timings], [timing.median_ms for timing in timings], color=colors)
    axes.bar_label(bars, fmt="%.3g", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.01)
    axes.set_xlabel("median ms (less is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=130)
