"""What retrieval-sparse attention costs a real model: recall against budget, perplexity and passkeys."""

import copy
import dataclasses
import json
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch

import kvstore
from benchmarks.quality import Scores, arguments, load, text
from benchmarks.suite import Suite
from kvstore.hf import PagedCache
from kvstore.retrieval.settings import selector_of

SELECTORS = ("sketch", "minmax", "mean", "max", "strided", "important")
SHARES = (16, 8, 4, 2)  # budgets, as fractions of the context
TARGET_SHARE = 8
DOORS = ("red", "blue", "green", "yellow", "black", "white", "orange", "purple", "silver", "golden")
OBSERVED_QUERIES = 128  # the last of the prompt, as `patch` does for `important`
RECALL_QUERIES = 32
ORACLES = ("oracle, each query head", "oracle, each KV head")


def document(tokenizer: Any, tokens: int, later: int) -> tuple[torch.Tensor, torch.Tensor, dict[str, int]]:
    """Return a prompt with a passkey at each tenth of its depth, the `later` tokens of its text, and the keys."""
    keys = dict(zip(DOORS, random.Random(0).sample(range(10_000, 100_000), len(DOORS)), strict=True))
    notes = [
        torch.tensor(tokenizer.encode(f"\n\nThe passkey of the {door} door is {key}. Remember it.\n\n"))
        for door, key in keys.items()
    ]
    filler = text(tokenizer, tokens - sum(map(len, notes)))
    halves = filler[:-later].tensor_split(2 * len(notes))
    pieces = [piece for index, note in enumerate(notes) for piece in (halves[2 * index], note, halves[2 * index + 1])]
    return torch.cat(pieces), filler[-later:], keys


def continued(model: Any, cache: PagedCache, ids: torch.Tensor) -> torch.Tensor:
    """The last hidden states of `ids` on a fork of `cache`. They follow the prompt, so every query is sparse."""
    return model.get_decoder()(input_ids=ids[None], cache=copy.deepcopy(cache)).last_hidden_state[0]


def reread(model: Any, plain: Any, prompt: torch.Tensor) -> PagedCache:
    """A cache of `prompt` under the model's present options, from a stock cache that starts with it.

    The end of the prompt is read again, so that a selector that needs importance observes its queries.
    """
    cache = PagedCache.from_dynamic(plain, model)
    cache.crop(len(prompt) - OBSERVED_QUERIES - cache.get_seq_length())
    cache.prompt_length = len(prompt)
    model.get_decoder()(input_ids=prompt[None, -OBSERVED_QUERIES:], cache=cache)
    return cache


def passkeys_found(model: Any, tokenizer: Any, cache: PagedCache, keys: dict[str, int]) -> list[bool]:
    """Whether greedy decoding gives each key: it does if each of its tokens is the likeliest after those before."""
    found = []
    for door, key in keys.items():
        question, answer = tokenizer.encode(f"\n\nThe passkey of the {door} door is"), tokenizer.encode(f" {key}")
        hidden = continued(model, cache, torch.tensor(question + answer[:-1]))[-len(answer) :]
        found.append(model.get_output_embeddings()(hidden).argmax(1).tolist() == answer)
    return found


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
        sparse = kvstore.Sparse(selector=selector, dense_layers=0)
        cache = kvstore.KVCache(1, kv_heads, head_dim, kv_dtype="f32", sparse=sparse)
        seq = cache.new_sequence()
        cache.update(0, cache.extend([seq], [length - later]), k[:-later], k[:-later])
        if selector == "important":
            cache.observe(0, cache.view([seq], [OBSERVED_QUERIES]), q[-later - OBSERVED_QUERIES : -later])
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


@torch.no_grad()
def main() -> None:
    options = arguments(__doc__, tokens=8192)
    model, tokenizer = load(options.model)
    tokens = min(options.tokens, model.config.max_position_embeddings)
    budgets, budget, later = [tokens // share for share in SHARES], tokens // TARGET_SHARE, tokens // 16
    prompt, rest, keys = document(tokenizer, tokens, later)
    print(f"{options.model} in float32: a prompt of {len(prompt)} tokens, then {later} more", flush=True)

    queries: dict[int, torch.Tensor] = defaultdict(lambda: torch.empty(0))

    def record(cache: kvstore.KVCache, layer: int, step: Any, q: torch.Tensor, **_: Any) -> None:
        queries[layer] = torch.cat((queries[layer], q))[-later - OBSERVED_QUERIES :]

    dense = PagedCache(kvstore.patch(model, on_attend=record)).prefill(model, prompt)
    whole = copy.deepcopy(dense)
    model.get_decoder()(input_ids=rest[None], cache=whole)
    stored = {index: layer.keys[0].transpose(0, 1) for index, layer in enumerate(whole.to_dynamic().layers)}
    found = {"dense": passkeys_found(kvstore.patch(model), tokenizer, dense, keys)}
    scored_from = tokens - tokens // 4  # fewer scored tokens leave the perplexity to chance
    scored = torch.cat((prompt, rest))[scored_from:]
    exact = continued(model, reread(model, dense.to_dynamic(), prompt[:scored_from]), scored)

    layers = [
        layer_recalls(queries[i], stored[i], later, budgets) for i in stored if i >= kvstore.Sparse().dense_layers
    ]
    recalls = {name: torch.tensor([layer[name] for layer in layers]).mean(0).tolist() for name in layers[0]}
    print(f"recall, mean over the sparse layers, at budgets {budgets}")
    for name, values in recalls.items():
        print(f"  {name:<26}" + "".join(f"{value:8.4f}" for value in values), flush=True)

    print(f"at a budget of 1/{TARGET_SHARE} of the context, scoring the last {len(scored)} tokens")
    print(f"  {'dense':<10}{Scores.of(model, exact, exact, scored)}  {_marks(found['dense'])}")
    scores, plain = {}, dense.to_dynamic()
    for selector in SELECTORS:
        kvstore.patch(model, sparse=kvstore.Sparse(1 / TARGET_SHARE, selector=selector))
        hidden = continued(model, reread(model, plain, prompt[:scored_from]), scored)
        scores[selector] = Scores.of(model, hidden, exact, scored)
        found[selector] = passkeys_found(model, tokenizer, reread(model, plain, prompt), keys)
        print(f"  {selector:<10}{scores[selector]}  {_marks(found[selector])}", flush=True)

    suite, auto, at = Suite("quality_sparse"), selector_of(kvstore.Sparse()), budgets.index(budget)
    for oracle in ORACLES:
        suite.at_least(f"auto's mass over that of the {oracle}", recalls[auto][at] / recalls[oracle][at], 0.95)
    suite.at_most("auto's rise in perplexity, %", scores[auto].perplexity_rise_percent, 1.0)
    lost = sum(by_dense and not by_auto for by_dense, by_auto in zip(found["dense"], found[auto], strict=True))
    suite.at_most("passkeys that dense attention finds and auto does not", lost, 0)
    name = f"quality_sparse_{Path(options.model).name}"
    results = {
        "budgets": budgets,
        "recall": recalls,
        "passkeys": found,
        "scores": {s: x._asdict() for s, x in scores.items()},
    }
    (options.out / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")
    plot(recalls, budgets, f"{Path(options.model).name}, {tokens:,} tokens", options.out / f"{name}.png")


def _marks(found: list[bool]) -> str:
    return "passkeys by depth " + "".join("+" if hit else "-" for hit in found)


if __name__ == "__main__":
    main()
