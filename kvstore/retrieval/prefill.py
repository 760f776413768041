"""Sparse prefill: which queries it covers, where a prompt may be cut, and what the kernel skipped."""

import functools
import warnings
from typing import Any

import numpy as np
import torch

from .. import _C
from ..blocks.pool import Pool
from ..blocks.step import Step
from ..errors import LONGEST_SEQUENCE
from .settings import Sparse, reads_sparsely

TILE_TOKENS: int = _C.PREFILL_TILE
FEWEST_LOCAL_TOKENS = 512


def cut_at(sparse: Sparse | None, start: int, count: int) -> int:
    """The size of a chunk of about `count` tokens from position `start` on. Under `prefill_mass` it ends a tile."""
    if not reads_sparsely(sparse):
        return count
    return max((start + count) // TILE_TOKENS, start // TILE_TOKENS + 1) * TILE_TOKENS - start


@functools.cache
def _say_dense() -> None:
    warnings.warn(
        "prefill_mass has no effect on a GPU, where choosing tiles takes about as long as reading them all: "
        "prompts are read densely",
        stacklevel=2,
    )


def mark_prompts(step: Step, on_gpu: bool) -> None:
    """Add to a step that has not been sent yet where each prompt's sparse queries end."""
    prompts = [span.tokens > 0 and not span.decode for span in step.spans]
    if on_gpu:
        if any(prompts):
            _say_dense()
    elif step.shape.tokens >= TILE_TOKENS if step.static else any(prompts):
        ends = [max(span.dense_from, 1) * is_prompt for span, is_prompt in zip(step.spans, prompts, strict=True)]
        keys = sum(span.dense_keys for span in step.spans if not span.decode)
        step.arrays["prefill_ends"] = np.array(ends + [0] * (step.shape.batch - len(ends)), np.int32)
        step.arrays["prompt_keys"] = np.array([keys], np.float64)


def attend(
    pool: Pool, layer: int, step: Step, q: torch.Tensor, sparse: Sparse, arguments: dict[str, Any], width: int = 0
) -> tuple[torch.Tensor, ...]:
    """Return the output, the LSE, the number of skipped tiles [query tiles, kv_heads], and the first `width`."""
    assert step.prefill_ends is not None
    # Dense layers skip nothing, but are planned as the others are, so that chunks change none of their bits either.
    ends = step.prefill_ends.clamp(max=1) if layer < sparse.dense_layers else step.prefill_ends
    rule = ends, sparse.prefill_mass, sparse.sink_tokens, max(sparse.local_tokens, FEWEST_LOCAL_TOKENS), width
    return pool.run_attention(torch.ops.kvstore._prefill.default, rule, layer, step, q, arguments)


def without_skipped(keys: torch.Tensor, step: Step, skipped: torch.Tensor) -> torch.Tensor:
    """Return lists of `keys` [tokens, lists, n] less the `skipped` tiles [query tiles, kv_heads, width]."""
    lists = max(keys.shape[1], skipped.shape[1])
    keys, first = keys.expand(-1, lists, -1).clone(), 0
    for span in step.spans:
        start = first + (span.tokens - span.length) % TILE_TOKENS
        first += span.tokens
        for token in range(start, first - TILE_TOKENS + 1, TILE_TOKENS):
            for own, tiles in zip(
                keys[token : token + TILE_TOKENS].chunk(skipped.shape[1], 1), skipped[token // TILE_TOKENS], strict=True
            ):
                dropped = torch.isin(own // TILE_TOKENS, tiles) | (own < 0)
                kept = own.masked_fill(dropped, LONGEST_SEQUENCE).sort().values
                own.copy_(kept.masked_fill(kept == LONGEST_SEQUENCE, -1))
    return keys
