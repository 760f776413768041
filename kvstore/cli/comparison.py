"""`kvstore eval --compare`: the few settings worth trying, against one reading of the exact cache."""

import sys
from dataclasses import replace
from typing import Any

from kvstore.evaluation.advice import EXACT, Setting, advise, is_faster, loses_nothing, settings_for
from kvstore.evaluation.measure import measure, step_seconds
from kvstore.evaluation.scores import Scores, compare
from kvstore.evaluation.trial import Trial
from kvstore.hf.patch import patch

_ROUNDS = 4  # of timed steps, in which the settings take turns and so meet the same noise


def compare_settings(model: Any, trial: Trial, common: dict[str, Any]) -> dict[Setting, Scores]:
    """`common` are options of `patch` that all settings get."""
    runs = {}
    for setting in settings_for(len(trial.document)):
        try:
            patch(model, **setting.options, **common)
        except ValueError as error:
            if not setting.options:
                raise
            print(f"leaving out {setting.flags}: {error}", file=sys.stderr)
            continue
        print(f"measuring {setting.flags}", file=sys.stderr)
        runs[setting] = replace(measure(model, trial, keeps_cache=True), decode_steps_seconds=[])
    for _ in range(_ROUNDS):
        for setting, run in runs.items():
            run.decode_steps_seconds.extend(step_seconds(patch(model, **setting.options, **common), run.cache, trial))
    return {setting: compare(run, runs[Setting()]) for setting, run in runs.items()}


def comparison_table(scores: dict[Setting, Scores]) -> str:
    exact, width = scores[Setting()], max(len(setting.flags) for setting in scores) + 2
    lines = [f"{'':{width}}{'KL, text':>9}{'KL, answers':>13}{'found':>7}{'cache MB':>10}  decode tokens/s"]
    for setting, own in scores.items():
        (low, high), ratio = own.decode_spread, own.decode_tokens_per_second / exact.decode_tokens_per_second
        speed = f"{own.decode_tokens_per_second:.1f} ({low:.1f} to {high:.1f})"
        speed += f", {ratio:.2f} times" if is_faster(own, exact) or is_faster(exact, own) else ""
        figures = (
            f"{own.kl:9.4f}{own.answer_kl:13.4f}{own.facts_found:7}{(own.used_bytes + own.original_bytes) / 1e6:10.1f}"
        )
        lines.append(
            f"{setting.flags:{width}}{figures}  {speed:34}  {'' if loses_nothing(own, exact) else 'loses'}".rstrip()
        )
    lines.append(f"\nThere are {len(exact.found)} questions. A speed has its quartiles, and a ratio only beyond them.")
    for name, setting in advise(scores).items():
        flags = "no cache flag" if setting.flags == EXACT else setting.flags
        lines.append(f"The {name} that loses nothing measurable:\n  {setting.call}\n  {flags}")
    return "\n".join(lines)
