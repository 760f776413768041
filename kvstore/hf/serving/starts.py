"""Where a request starts: from the cache that came with it, from the prefix cache, or from another request."""

from contextlib import ExitStack
from typing import Any

import torch

from kvstore.files.sequence import export_sequence, import_sequence
from kvstore.hf.cache import PagedCache, compared
from kvstore.hf.model.identity import Identity
from kvstore.hf.model.layout import Patch
from kvstore.hf.prefix.rows import resume
from kvstore.hf.reuse.checkpoints import marks_for, take_checkpoints
from kvstore.hf.reuse.digests import MEDIA
from kvstore.hf.reuse.prefixes import Prompt
from kvstore.hf.serving.requests import Request, Start
from kvstore.hf.storage.states import states_of
from kvstore.hf.storage.store import Checkpoint, Pools, Row, Store
from kvstore.interrupts import uninterrupted


def start_from(cache: Any, patch: Patch, pools: Pools, prompt: torch.Tensor) -> Start:
    """What `generate` would keep of `cache` for this prompt, in `pools`. The cache stays as it is."""
    if not isinstance(cache, PagedCache):
        raise TypeError(f"cache is a {type(cache).__name__}, but it must be a PagedCache")
    batch = cache.batch
    batch.store.pools.check_serves(patch)
    if len(batch.rows) > 1:
        raise ValueError(f"cache has {len(batch.rows)} rows, but a request starts from one")
    if not batch.slots:
        return Start()
    if MEDIA in batch.rows[0].digests:
        raise ValueError("cache holds images or other media, but a scheduled request is token ids alone")
    with patch.runtime.lock, batch.store.pools.lock:
        reuse, kept = compared(batch, patch, Prompt.of(patch.model, prompt[None], {}), len(prompt) - 1, len(prompt))
        if not kept or not pools.fits(patch):
            return Start()
        [row], states = reuse.fork_rows(kept, states_of(cache.recurrent_layers))
        checkpoint = row.checkpoint_for(row.length) or row.checkpoint(row.length, states)
        batch.store.release([row])
        return Start(checkpoint if checkpoint.pools is pools else _copied(checkpoint, pools), kept)


@uninterrupted
def _copied(checkpoint: Checkpoint, pools: Pools) -> Checkpoint:
    """For a cache from before the model was patched again."""
    with pools.lock, ExitStack() as made:
        sources = []
        for group, source in zip(pools.groups, checkpoint.sequences(), strict=True):
            sequences = group.cache.sequences
            sources.append((sequences, sequence := import_sequence(sequences, export_sequence(*source))))
            made.callback(sequences.free, sequence)
        return Checkpoint(pools, sources, checkpoint.length, checkpoint.states, checkpoint.identity)


def first_row(
    patch: Patch, store: Store, identity: Identity, request: Request, holder: Request | None, shared: int
) -> Row:
    """Return the longest start for a request, and set its marks. `holder` has its first `shared` tokens."""
    prompt, prefix_cache = request.prompt, None if request.start else patch.options.prefix_cache
    checkpoint, length = request.start or Start()
    if prefix_cache:
        ids = torch.tensor(prompt, device="cpu")
        row, parting = resume(patch, store, identity, ids, torch.zeros_like(ids))
        request.marks = marks_for(patch, store.pools, len(prompt), parting) | request.marks
    elif checkpoint and checkpoint.pools is store.pools and checkpoint.identity == identity:
        row = store.resumed(checkpoint, prompt[:length])
    else:
        row = store.new_row()
    if holder and (lent := holder.can_lend(shared)) > row.length:
        store.release([row])
        row = holder.rows[0].fork(lent)
        row.forget_importance()
    if prefix_cache and not request.was_admitted:
        prefix_cache.count(row.length, len(prompt))
    request.was_admitted = True
    request.marks = {length: parts for length, parts in request.marks.items() if length >= row.length}
    return row


def pass_marks(request: Request) -> None:
    """Take the checkpoints that are due."""
    row, done = request.rows[0], request.done
    if due := [(done - length, parts) for length, parts in request.marks.items() if length <= done]:
        take_checkpoints([row], row.states, due)
        request.marks = {length: parts for length, parts in request.marks.items() if length > done}
