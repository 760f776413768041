"""`kvstore eval`: one trial with the chosen cache and with an exact one, side by side."""

import argparse
import dataclasses
import json
import sys
from typing import Any

from kvstore.cli.loading import back_end, load_config, load_model, load_turn, position_limit
from kvstore.evaluation.measure import measure
from kvstore.evaluation.scores import Scores, compare
from kvstore.evaluation.trial import Trial, make_trial
from kvstore.hf.patch import patch

_CACHE_FLAGS = ("kv_dtype", "exact_tokens", "sparse_budget", "prefill_mass", "stream_window", "offload")
# A label, the field of `Scores`, its format, and whether the ratio to the exact cache's tells something.
_ROWS = (
    ("KL (nats a token)", "kl", ".5f", False),
    ("perplexity", "perplexity", ".3f", True),
    ("same top token", "top1_agreement", ".1%", False),
    ("facts found", "facts_found", "d", False),
    ("cache bytes", "used_bytes", ",d", True),
    ("prompt tokens/s", "prompt_tokens_per_second", ",.1f", True),
    ("decode tokens/s", "decode_tokens_per_second", ",.1f", True),
    ("keys read, prompt", "prompt_read_share", ".1%", False),
    ("keys read, decode", "decode_read_share", ".1%", False),
)


def report(arguments: argparse.Namespace, text: str, tokens: int, options: dict[str, Any]) -> None:
    """Measure `patch`'s `options` over at most `tokens` positions, and print the outcome."""
    config = load_config(arguments)
    limit = position_limit(config) or tokens
    if (arguments.tokens or 0) > limit:
        raise ValueError(f"--tokens is {tokens}, but the model takes {limit}")
    trial = make_trial(load_turn(arguments), text, min(tokens, limit), facts=arguments.facts, seed=arguments.seed)
    if (arguments.tokens or 0) > trial.tokens:
        raise ValueError(f"--tokens is {tokens}, but the text fills only {trial.tokens}: give a longer --text")

    model, runs, back_ends = load_model(config, arguments), {}, {}
    # The chosen settings go first, since only they can be refused.
    for name, own in {**({"chosen": options} if options else {}), "exact": {}}.items():
        back_ends[name] = back_end(patch(model, **own))
        print(f"measuring the {name} cache on {back_ends[name]}", file=sys.stderr)
        runs[name] = measure(model, trial)
    scores = {name: compare(runs[name], runs["exact"]) for name in reversed(runs)}

    dtype = str(model.dtype).removeprefix("torch.")
    settings = {name: value for name in _CACHE_FLAGS if (value := getattr(arguments, name)) not in (None, "auto")}
    title = f"{arguments.model} in {dtype}, {trial.tokens:,} tokens\n{_describe(settings)}"
    print(f"{title}\n\n{_table(trial, scores)}", file=sys.stderr if arguments.json else sys.stdout, flush=True)
    if arguments.json:
        record = {"model": arguments.model, "dtype": dtype, "settings": settings, "seed": arguments.seed}
        record |= {"tokens": trial.tokens, "document_tokens": len(trial.document), "depths": trial.depths}
        record |= {name: {"back_end": back_ends[name], **dataclasses.asdict(own)} for name, own in scores.items()}
        print(json.dumps(record, indent=1), flush=True)
    if arguments.plot is not None:
        from kvstore.evaluation.plot import save_plot  # matplotlib is optional

        save_plot(trial, scores, title, arguments.plot)


def _describe(settings: dict[str, Any]) -> str:
    values = {name: ",".join(value) if isinstance(value, tuple) else value for name, value in settings.items()}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in values.items())
    return f"chosen: {flags}" if flags else "no cache flag was given, so only the exact cache is measured"


def _table(trial: Trial, scores: dict[str, Scores]) -> str:
    compared, facts = len(scores) > 1, len(trial.questions)
    lines = [" " * 20 + "".join(f"{name:>15}" for name in scores) + f"{'ratio':>8}" * compared]
    for label, name, form, has_ratio in _ROWS:
        values = [getattr(own, name) for own in scores.values()]
        ratio = f"{values[1] / values[0]:8.3f}" if compared and has_ratio else ""
        lines.append(f"{label:20}" + "".join(f"{value:15{form}}" for value in values) + ratio)
    lines.append(
        f"\nThe document has {len(trial.document):,} tokens and {facts} facts. KL and perplexity are over the next"
        f" {len(trial.continuation) - 1} tokens."
    )
    if facts:
        lines.append("Facts from its start to its end, + where found:")
        lines += [f"  {name:8}{own.marks}" for name, own in scores.items()]
    if 2 * scores["exact"].facts_found < facts:
        lines.append("The model misses most facts even with an exact cache, so they say little about the settings.")
    return "\n".join(lines)
