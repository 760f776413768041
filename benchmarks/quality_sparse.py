"""What retrieval-sparse attention costs a real model: recall against budget, perplexity and hidden facts."""

import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch

import kvstore
from benchmarks.quality import load, make_parser, save
from benchmarks.suite import Suite
from kvstore.evaluation.chat import ChatTurn
from kvstore.evaluation.measure import measure
from kvstore.evaluation.scores import compare
from kvstore.evaluation.trial import language_reference, make_trial
from kvstore.hf import PagedCache
from kvstore.retrieval.settings import QUESTION_TOKENS, selector_of

SELECTORS = ("sketch", "minmax", "mean", "max", "strided", "important")
SHARES = (16, 8, 4, 2)  # budgets, as fractions of the context
TARGET_SHARE = 8
RECALL_QUERIES = 32
ORACLES = ("oracle, each query head", "oracle, each KV head")


def layer_recalls(q: torch.Tensor, k: torch.Tensor, later: int, budgets: list[int]) -> dict[str, list[float]]:
    """Mean recall at each budget for the last queries of one layer. `q` ends where the keys `k` do."""
    (length, kv_heads, head_dim), last = k.shape, q[-RECALL_QUERIES:]
    scores = torch.einsum("tgrc,jgc->tgrj", last.unflatten(1, (kv_heads, -1)), k) * head_dim**-0.5
    future = torch.arange(length) > torch.arange(length - len(last), length)[:, None, None, None]
    weights = scores.masked_fill(future, -torch.inf).softmax(-1)
    recalls = {}
    for name, mass in zip(ORACLES, (weights, weights.mean(2)), strict=True):
        kept = mass.sort(descending=True).values.cumsum(-1)
        recalls[name] = [float(kept[..., budget - 1].mean()) for budget in budgets]
    for selector in SELECTORS:
        sparse = kvstore.Sparse(selector=selector, dense_layers=0, compensate=False)
        cache = kvstore.KVCache(1, kv_heads, head_dim, kv_dtype="f32", sparse=sparse)
        seq = cache.new_sequence()
        cache.update(0, cache.extend([seq], [length - later]), k[:-later], k[:-later])
        if selector == "important":
            cache.observe(0, cache.view([seq], [QUESTION_TOKENS]), q[-later - QUESTION_TOKENS : -later])
        cache.update(0, cache.extend([seq], [later]), k[-later:], k[-later:])
        step = cache.view([seq], [len(last)], decode=[True])
        settings = (dataclasses.replace(sparse, budget=budget) for budget in budgets)
        recalls[selector] = [float(cache.recall(0, step, last, sparse=setting).mean()) for setting in settings]
    return recalls


def plot(recalls: dict[str, list[float]], budgets: list[int], title: str, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
    for name, values in recalls.items():
        axes.plot(budgets, values, "--" if name in ORACLES else "o-", label=name)
    axes.set_xscale("log", base=2)
    axes.set_xticks(budgets, map(str, budgets))
    axes.set(xlabel="budget (keys)", ylabel="share of the attention mass kept", title=title)
    axes.legend()
    figure.savefig(path, dpi=110)


def mean_recalls(model: Any, ids: list[int], budgets: list[int]) -> dict[str, list[float]]:
    """Over the sparse layers, on a dense pass's queries and keys. The last sixteenth of `ids` follows the prompt."""
    later, queries = len(ids) // 16, defaultdict(lambda: torch.empty(0))

    def record(cache: kvstore.KVCache, layer: int, step: Any, q: torch.Tensor, scale: float, **_: Any) -> None:
        usual = q * (scale * q.shape[2] ** 0.5)  # for the usual scale, which not every model has
        queries[layer] = torch.cat((queries[layer], usual))[-later - QUESTION_TOKENS :]

    stored = PagedCache(kvstore.patch(model, on_attend=record)).prefill(model, ids).to_dynamic().layers
    sparse_layers = range(kvstore.Sparse().dense_layers, len(stored))
    layers = [layer_recalls(queries[i], stored[i].keys[0].transpose(0, 1), later, budgets) for i in sparse_layers]
    return {name: torch.tensor([layer[name] for layer in layers]).mean(0).tolist() for name in layers[0]}


def main() -> None:
    options = make_parser(__doc__, tokens=8192).parse_args()
    model, tokenizer, tokens = load(options)
    # Fewer scored tokens leave the perplexity to chance.
    trial = make_trial(ChatTurn.of(tokenizer), language_reference(), tokens, scored_tokens=tokens // 4)
    print(
        f"{options.model} in float32: a document of {len(trial.document)} tokens, then {len(trial.continuation)} more"
    )

    budgets = [tokens // share for share in SHARES]
    recalls = mean_recalls(model, trial.document + trial.continuation, budgets)
    print(f"recall, mean over the sparse layers, at budgets {budgets}")
    for name, values in recalls.items():
        print(f"  {name:<26}" + "".join(f"{value:8.4f}" for value in values), flush=True)

    print(f"at a budget of 1/{TARGET_SHARE} of the context")
    dense = measure(kvstore.patch(model), trial)
    scores = {"dense": compare(dense, dense)}
    print(f"  {'dense':<10}{scores['dense']}", flush=True)
    for selector in SELECTORS:
        kvstore.patch(model, sparse=kvstore.Sparse(1 / TARGET_SHARE, selector=selector, compensate=False))
        scores[selector] = compare(measure(model, trial), dense)
        print(f"  {selector:<10}{scores[selector]}", flush=True)

    suite, auto, at = Suite("quality_sparse"), selector_of(kvstore.Sparse()), SHARES.index(TARGET_SHARE)
    for oracle in ORACLES:
        suite.at_least(f"auto's mass over that of the {oracle}", recalls[auto][at] / recalls[oracle][at], 0.95)
    suite.at_most("auto's rise in perplexity, %", scores[auto].perplexity_rise_percent, 1.0)
    suite.at_most("facts that dense attention finds and auto does not", scores[auto].facts_lost, 0)
    rows = {name: dataclasses.asdict(row) for name, row in scores.items()}
    path = save(options, suite.name, {"budgets": budgets, "recall": recalls, "scores": rows})
    plot(recalls, budgets, f"{Path(options.model).name}, {tokens:,} tokens", path.with_suffix(".png"))


if __name__ == "__main__":
    main()
