"""Which facts each setting finds, and its KL along the scored text. It needs matplotlib."""

import os

from matplotlib.figure import Figure

from kvstore.evaluation.scores import Scores
from kvstore.evaluation.trial import Trial

_MARKS = {True: ("found", "o", "#1b6ca8"), False: ("missed", "x", "#c0392b")}


def save_plot(trial: Trial, scores: dict[str, Scores], title: str, path: str | os.PathLike[str]) -> None:
    """`scores` begins with the exact cache's."""
    facts_inches = 0.9 + 0.3 * len(scores)
    figure = Figure(figsize=(8, facts_inches + 3), layout="constrained")
    facts, text = figure.subplots(2, height_ratios=[facts_inches - 0.6, 2.2])
    for outcome, (label, marker, color) in _MARKS.items():
        points = [
            (100 * depth, row)
            for row, own in enumerate(scores.values())
            for depth, found in zip(trial.depths, own.found, strict=True)
            if found == outcome
        ]
        facts.scatter([x for x, _ in points], [y for _, y in points], marker=marker, color=color, label=label)
    labels = [f"{name}: {own.facts_found} of {len(own.found)}" for name, own in scores.items()]
    facts.set_yticks(range(len(scores)), labels)
    facts.set(xlim=(-1, 101), ylim=(len(scores) - 0.5, -0.5), xlabel="depth of the fact in the document (%)")
    facts.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)

    for name, own in list(scores.items())[1:] or scores.items():
        text.plot(own.kl_by_token, linewidth=1, label=f"{name}: mean {own.kl:.2g}")
    text.set(xlabel="tokens after the document", ylabel="KL from the exact cache (nats)", ylim=(0, None))
    text.legend(frameon=False)
    for axes in (facts, text):
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=130)
