"""`kvstore eval`: one trial with the chosen cache and with an exact one, side by side."""

import argparse
import dataclasses
import json
import sys
from itertools import permutations
from typing import Any

from kvstore.cli.comparison import compare_settings, comparison_table
from kvstore.cli.loading import back_end, load_config, load_model, load_turn, position_limit
from kvstore.evaluation.advice import advise, is_faster
from kvstore.evaluation.facts import own_question
from kvstore.evaluation.measure import measure
from kvstore.evaluation.scores import Scores, compare
from kvstore.evaluation.trial import Trial, make_trial
from kvstore.hf.patch import patch

_CACHE_FLAGS = ("kv_dtype", "exact_tokens", "refine", "sparse_budget", "prefill_mass", "stream_window", "offload")
# A label, the field of `Scores`, its format, and whether the ratio to the exact cache's tells something.
_ROWS = (
    ("KL (nats a token)", "kl", ".5f", False),
    ("KL on the answers", "answer_kl", ".5f", False),
    ("perplexity", "perplexity", ".3f", True),
    ("same top token", "top1_agreement", ".1%", False),
    ("facts found", "facts_found", "d", False),
    ("cache bytes", "used_bytes", ",d", True),
    ("bytes of originals", "original_bytes", ",d", False),
    ("prompt tokens/s", "prompt_tokens_per_second", ",.1f", False),  # one reading has no spread to judge by
    ("decode tokens/s", "decode_tokens_per_second", ",.1f", True),
    ("keys read, prompt", "prompt_read_share", ".1%", False),
    ("keys read, decode", "decode_read_share", ".1%", False),
)


def report(
    arguments: argparse.Namespace, text: str, questions: list[tuple[str, str]], tokens: int, options: dict[str, Any]
) -> None:
    """Measure `patch`'s `options` over at most `tokens` positions, and print the outcome."""
    config = load_config(arguments)
    limit = position_limit(config) or tokens
    if (arguments.tokens or 0) > limit:
        raise ValueError(f"--tokens is {tokens}, but the model takes {limit}")
    turn = load_turn(arguments)
    asked = [own_question(turn, *pair) for pair in questions]
    trial = make_trial(turn, text, min(tokens, limit), facts=arguments.facts, seed=arguments.seed, asked=asked)
    if asked:
        ending = turn.tokenizer.decode(trial.document[-12:])
        print(f"the questions follow {len(trial.document):,} tokens, which end in {ending!r}", file=sys.stderr)
    if (arguments.tokens or 0) > trial.tokens:
        raise ValueError(f"--tokens is {tokens}, but the text fills only {trial.tokens}: give a longer --text")

    model, common = load_model(config, arguments), {"compile": arguments.compile}
    dtype = str(model.dtype).removeprefix("torch.") + (
        f" with {arguments.quantize} weights" if arguments.quantize else ""
    )
    title = f"{arguments.model} in {dtype}, {trial.tokens:,} tokens"
    record = {"model": arguments.model, "dtype": dtype, "seed": arguments.seed, "tokens": trial.tokens}
    record |= {"document_tokens": len(trial.document), "depths": trial.depths}
    if arguments.compare:
        compared = compare_settings(model, trial, common)
        table = comparison_table(compared)
        record["settings"] = {setting.flags: dataclasses.asdict(own) for setting, own in compared.items()}
        record |= {name: {"call": setting.call, "flags": setting.flags} for name, setting in advise(compared).items()}
    else:
        runs, back_ends = {}, {}
        # The chosen settings go first, since only they can be refused.
        for name, own in {**({"chosen": options} if options.keys() - common else {}), "exact": common}.items():
            back_ends[name] = back_end(patch(model, **own))
            print(f"measuring the {name} cache on {back_ends[name]}", file=sys.stderr)
            runs[name] = measure(model, trial)
        scores = {name: compare(runs[name], runs["exact"]) for name in reversed(runs)}
        settings = {name: value for name in _CACHE_FLAGS if (value := getattr(arguments, name)) not in (None, "auto")}
        title, table, record["settings"] = f"{title}\n{_describe(settings)}", _table(trial, scores), settings
        record |= {name: {"back_end": back_ends[name], **dataclasses.asdict(own)} for name, own in scores.items()}
    print(f"{title}\n\n{table}", file=sys.stderr if arguments.json else sys.stdout, flush=True)
    if arguments.json:
        print(json.dumps(record, indent=1), flush=True)
    if arguments.plot is not None:
        from kvstore.evaluation.plot import save_plot  # matplotlib is optional

        save_plot(trial, scores, title, arguments.plot)


def _describe(settings: dict[str, Any]) -> str:
    values = {name: ",".join(value) if isinstance(value, tuple) else value for name, value in settings.items()}
    flags = " ".join(f"--{name.replace('_', '-')}" + f" {x}" * (x is not True) for name, x in values.items())
    return f"chosen: {flags}" if flags else "no cache flag was given, so only the exact cache is measured"


def _table(trial: Trial, scores: dict[str, Scores]) -> str:
    compared, facts = len(scores) > 1, len(trial.questions)
    lines = [" " * 20 + "".join(f"{name:>15}" for name in scores) + f"{'ratio':>8}" * compared]
    for label, name, form, has_ratio in _ROWS:
        values = [getattr(own, name) for own in scores.values()]
        is_decode = name == "decode_tokens_per_second"
        is_noise = is_decode and not any(is_faster(*pair) for pair in permutations(scores.values(), 2))
        ratio = f"{values[1] / values[0]:8.3f}" if compared and has_ratio and not is_noise else ""
        lines.append(f"{label:20}" + "".join(f"{value:15{form}}" for value in values) + ratio)
        if is_decode:
            spreads = ("{:,.1f}-{:,.1f}".format(*own.decode_spread) for own in scores.values())
            lines.append(f"{'  its quartiles':20}" + "".join(f" {spread:>14}" for spread in spreads))
    lines.append(
        f"\nThe document has {len(trial.document):,} tokens and {facts} facts. KL and perplexity are over the next"
        f" {len(trial.continuation) - 1} tokens."
    )
    if facts:
        lines.append("Facts from its start to its end, then any questions of yours, + where found:")
        lines += [f"  {name:8}{own.marks}" for name, own in scores.items()]
    if 2 * scores["exact"].facts_found < facts:
        lines.append("The model misses most facts even with an exact cache, so they say little about the settings.")
    return "\n".join(lines)
