"""A call of `generate` that starts from the prefix cache."""

import torch

from kvstore.engine.identity import Identity
from kvstore.engine.rows import PAD, Row
from kvstore.hf.cache import PagedCache, plan_checkpoints
from kvstore.hf.model.state import Patch
from kvstore.hf.reuse.prefixes import Prompt


def resume(cache: PagedCache, patch: Patch, prompt: Prompt, identity: Identity, key: str) -> int:
    """Fill an empty cache from the prefix cache, and return the slot at which its first text leaves earlier ones.

    All rows need equally many slots, so those that find less than another first read up to there alone.
    """
    assert prompt.digests is not None and patch.prefix_cache is not None
    store, paddings = cache.runner.store, (prompt.ids != PAD).int().argmax(1).tolist()
    texts = [(ids[n:], digests[n:]) for ids, digests, n in zip(prompt.ids, prompt.digests, paddings, strict=True)]
    rows, branches = zip(*(patch.prefix_cache.resume(store, key, *text, len(text[0])) for text in texts), strict=True)
    slots = max(padding + row.length if row.length else 0 for padding, row in zip(paddings, rows, strict=True))
    gaps = [slice(row.length, max(slots - padding, 0)) for padding, row in zip(paddings, rows, strict=True)]
    for (ids, digests), gap in zip(texts, gaps, strict=True):
        if gap.start < gap.stop and (PAD in ids[gap] or digests[gap].any() or identity.rotary_length):
            slots = 0  # ids alone do not tell how to read it
    patch.prefix_cache.count(sum(row.length for row in rows) if slots else 0, int((prompt.ids != PAD).sum()))
    for number, (row, gap) in enumerate(zip(rows, gaps, strict=True) if slots else ()):
        row.identity = identity
        if gap.start < gap.stop:
            _read_alone(patch, row, texts[number][0], gap.stop, branches[number])
        row.record(0, prompt.ids[number, :slots].tolist(), prompt.digests[number, :slots].tolist())
    cache.runner.replace(list(rows) if slots else [])
    return paddings[0] + branches[0]


@torch.no_grad()
def _read_alone(patch: Patch, row: Row, ids: torch.Tensor, stop: int, branch: int) -> None:
    """Bring a row to the first `stop` tokens of its prompt."""
    alone = PagedCache(patch.model)
    alone.runner.store, alone.prompt_length = row.store, len(ids)
    alone.runner.replace([row])
    plan_checkpoints(alone, patch, ids[None], branch)
    new = ids[None, row.length : stop].to(patch.model.device)
    patch.model.get_decoder()(input_ids=new, cache=alone, use_cache=True, return_dict=True)
