"""Rows that start from the prefix cache, and leave their tokens to it."""

import hashlib
from dataclasses import fields

import numpy as np
import torch

from kvstore.hf.cache import PagedCache, hold, mark
from kvstore.hf.model import settings
from kvstore.hf.model.identity import MIXED, OFFLOADED, PER_CALL, Identity
from kvstore.hf.model.layout import Patch
from kvstore.hf.prefix.memory import Prefix
from kvstore.hf.reuse.checkpoints import reusable_tokens, unit_of
from kvstore.hf.reuse.prefixes import Prompt
from kvstore.hf.storage.states import States, row_of, stacked, states_of
from kvstore.hf.storage.store import PAD, Pools, Row, Store
from kvstore.retrieval.settings import reads_sparsely

# Options that leave the keys alone, or that enter the key in another form.
_NOT_IN_KEY = ("kv_dtype", "exact_tokens", "max_tokens", "offload", "on_attend", "compile", "prefix_cache")


def _key(patch: Patch, pools: Pools, identity: Identity | None) -> str | None:
    """All that decides the keys, beside their text. None where that is not known."""
    if not identity or MIXED in identity or PER_CALL in identity.adapters or identity.weights.endswith(OFFLOADED):
        return None
    model, device = patch.model, patch.model.device.type
    options = [getattr(patch.options, own.name) for own in fields(patch.options) if own.name not in _NOT_IN_KEY]
    groups = [(group.keys, group.cache.formats, group.cache.pool.geometry.exact_tokens) for group in pools.groups]
    modes = model.training, torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    described = identity, type(model).__name__, settings.fingerprint(model.config), options, groups, modes
    return hashlib.sha256(repr(described).encode()).hexdigest()


def _symbols(ids: torch.Tensor, digests: torch.Tensor) -> np.ndarray:
    """A number for each token of a text without left padding, as far as its inputs can be compared."""
    unknown = ((ids == PAD) | (digests < 0)).nonzero()
    return (ids.long() ^ digests)[: int(unknown[0]) if len(unknown) else None].numpy()


def resume(patch: Patch, store: Store, identity: Identity, ids: torch.Tensor, digests: torch.Tensor) -> tuple[Row, int]:
    """Return a row with as much of a prompt as was read before, and where the prompt parts from all of that."""
    sparse, key = patch.options.sparse, _key(patch, store.pools, identity)
    if key is None:
        return store.new_row(), 0
    symbols = _symbols(ids, digests)[: reusable_tokens(sparse, len(ids))]
    checkpoint, length, parting = patch.options.prefix_cache.find(store.pools, identity, key, symbols, unit_of(sparse))
    row = store.resumed(checkpoint, ids[:length].tolist(), digests[:length].tolist()) if length else store.new_row()
    return row, parting


def leave(patch: Patch, row: Row, states: States, prompt_tokens: int) -> None:
    """Give the prefix cache the row and its checkpoints, as far as any prompt would have computed the same keys."""
    sparse, key = patch.options.sparse, _key(patch, row.store.pools, row.identity)
    if key is None or (patch.options.streaming and row.origin):
        return
    symbols = _symbols(row.id_tensor()[row.left_padding :], row.digest_tensor()[row.left_padding :])
    if sparse is not None:  # the answer was read sparsely, and under sparse prefill the prompt's end densely
        symbols = symbols[: reusable_tokens(sparse, prompt_tokens) if reads_sparsely(sparse) else prompt_tokens]
    checkpoints = [each for each in row.checkpoints if each.length <= len(symbols)]
    is_known = any(each.length == len(symbols) for each in checkpoints)
    if not is_known and len(symbols) >= max(len(row.ids) - row.left_padding if states else row.earliest(), 1):
        checkpoints.append(row.checkpoint(len(symbols), states))
    for checkpoint in sorted(checkpoints, key=lambda each: each.is_parting):
        patch.options.prefix_cache.add(Prefix(key, symbols[: checkpoint.length], checkpoint))


def leave_batch(cache: PagedCache, patch: Patch) -> None:
    states = states_of(cache.recurrent_layers)
    for number, row in enumerate(cache.batch.read_ids()):
        leave(patch, row, row_of(states, number), (cache.prompt_length or 0) - row.left_padding)


def start_batch(cache: PagedCache, patch: Patch, prompt: Prompt, length: int) -> int:
    """Fill an empty cache from the prefix cache, and return the slot at which its first text parts from earlier ones.

    All rows need equally many slots, so those that find less than another first read up to there alone.
    """
    assert prompt.digests is not None
    store, identity, paddings = cache.batch.store, patch.identity(length), (prompt.ids != PAD).int().argmax(1).tolist()
    texts = [(ids[n:], digests[n:]) for ids, digests, n in zip(prompt.ids, prompt.digests, paddings, strict=True)]
    rows, partings = map(list, zip(*(resume(patch, store, identity, *text) for text in texts), strict=True))
    slots = max(padding + row.length if row.length else 0 for padding, row in zip(paddings, rows, strict=True))
    gaps = [slice(row.length, max(slots - padding, 0)) for padding, row in zip(paddings, rows, strict=True)]
    for (ids, digests), gap in zip(texts, gaps, strict=True):
        if gap.start < gap.stop and (PAD in ids[gap] or digests[gap].any() or identity.rotary_length):
            slots = 0  # ids alone do not tell how to read it
    hits = sum(row.length for row in rows) if slots else 0
    patch.options.prefix_cache.count(hits, int((prompt.ids != PAD).sum()))
    if slots:
        for number, gap in enumerate(gaps):
            if gap.start < gap.stop:
                _read_alone(patch, rows[number], texts[number][0], gap.stop, partings[number])
            rows[number].record(0, prompt.ids[number, :slots].tolist(), prompt.digests[number, :slots].tolist())
        hold(cache, rows, stacked([row.states for row in rows]))
    return paddings[0] + partings[0]


@torch.no_grad()
def _read_alone(patch: Patch, row: Row, ids: torch.Tensor, stop: int, parting: int) -> None:
    """Bring a row to the first `stop` tokens of its prompt."""
    alone = PagedCache(patch.model)
    alone.batch.store = row.store
    hold(alone, [row], row.states)
    alone.prompt_length = len(ids)
    mark(alone, patch, ids[None], parting)
    new = ids[None, row.length : stop].to(patch.model.device)
    patch.model.get_decoder()(input_ids=new, cache=alone, use_cache=True, return_dict=True)
    row.states, alone.batch.rows = states_of(alone.recurrent_layers), []
