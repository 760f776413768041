"""A suite's timings as a bar chart or as lines against the prompt's length, and the formats' KL against bytes."""

import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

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


def save_lines(lines: dict[str, dict[int, float]], colors: dict[str, str], title: str, path: Path) -> None:
    """Each of `lines` maps tokens to seconds. Both axes are logarithmic."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for name, points in lines.items():
        if points:
            label = f"{name}: {points[max(points)]:,.1f} s at {max(points):,}"
            axes.loglog(list(points), list(points.values()), "o-", color=colors[name], label=label)
    lengths = sorted({length for points in lines.values() for length in points})
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_formatter("")
    axes.set(xlabel="tokens", ylabel="seconds (less is better)")
    axes.grid(color="#e5e5e5")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=130)


def save_kl(records: list[Path], path: Path) -> None:
    """One panel for each of the `quality_formats` records."""
    figure = Figure(figsize=(5 * len(records), 4.4), layout="constrained")
    for axes, file in zip(figure.subplots(1, len(records), squeeze=False, sharey=True)[0], records, strict=True):
        record = json.loads(file.read_text())
        for name, row in record["settings"].items():
            point = row["bytes"] / 1024, row["kl"]
            axes.semilogy(*point, "o", color=COLORS["kvstore"] if "rot" in name else COLORS["read"])
            side = {"xytext": (-6, -3), "ha": "right"} if "rot" in name else {"xytext": (6, -3)}
            axes.annotate(name, point, textcoords="offset points", fontsize=9, **side)
        axes.set(xlabel="KiB a token", ylabel="KL from an f32 cache (nats)", xmargin=0.1)
        axes.set_xlim(left=0)
        axes.set_title(f"{Path(record['model']).name}, {record['tokens']:,} tokens", fontsize=10)
        axes.label_outer()
        axes.grid(color="#e5e5e5")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
