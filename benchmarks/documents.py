"""A trial's document, read once with an exact cache and kept on disk, as that takes minutes."""

import copy
from pathlib import Path
from typing import Any

import torch

import kvstore
from kvstore.evaluation.chat import ChatTurn
from kvstore.evaluation.trial import Trial, language_reference, make_trial
from kvstore.hf import PagedCache

SCORED_TOKENS = 256


def read_document(model: Any, tokenizer: Any, tokens: int, seed: int, folder: Path) -> tuple[Trial, Any]:
    """Return the trial, and a `DynamicCache` with its document."""
    trial = make_trial(ChatTurn.of(tokenizer), language_reference(), tokens, seed=seed, scored_tokens=SCORED_TOKENS)
    path = folder / f"{Path(model.name_or_path).name}-{tokens}-{seed}.safetensors"
    kvstore.patch(model)
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        PagedCache(model).prefill(model, trial.document).save(path)
    return trial, PagedCache.load(path, model).prefill(model, trial.document).to_dynamic()


def stored_anew(model: Any, trial: Trial, document: Any) -> PagedCache:
    """The document's keys and values, in a cache with the options that `model` is now patched with."""
    cache = PagedCache.from_dynamic(document, model)
    cache.runner.rows[0].record(0, trial.document)
    return cache.prefill(model, trial.document)


def keys_after(model: Any, cache: PagedCache, ids: list[int]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each layer's keys and values for a prompt that follows what `cache` holds. The layers must be of one kind."""
    runner = copy.deepcopy(cache).prefill(model, [*cache.runner.rows[0].ids, *ids], progress=False).runner
    (own,), (table,) = runner.store.caches, runner.rows[0].tables
    return [own.get(layer, table.id, cache.get_seq_length()) for layer in range(own.num_layers)]


def followed_by(cache: PagedCache, ids: list[int], layers: list[tuple[torch.Tensor, torch.Tensor]]) -> PagedCache:
    """A fork of `cache` that also holds a prompt whose keys and values are known."""
    fork = copy.deepcopy(cache)
    (own,), (row,) = fork.runner.store.caches, fork.runner.rows
    step = own.extend([row.tables[0].id], [len(ids)])
    for layer, pair in enumerate(layers):
        own.update(layer, step, *pair)
    row.record(row.length, ids)
    row.length = fork.prompt_length = len(row.ids)
    fork.runner.measure()
    return fork
