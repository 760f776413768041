"""A trial's document, read once with an exact cache and kept on disk, as that takes minutes."""

from pathlib import Path
from typing import Any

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
