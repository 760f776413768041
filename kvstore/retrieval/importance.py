"""What users may read and set of retrieval's inputs: each key's importance, and the anchors of blocks."""

from typing import Any

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from ..blocks.pool import Pool
from ..blocks.step import Sequence, Step, state_of
from ..native.operators import call
from ..options import as_float32, scoring_arguments
from .state import Importance


def importance_by_head(pool: Pool, layer: int, sequence: Sequence, default_heads: int) -> torch.Tensor:
    """[length, heads]"""
    known = state_of(sequence).importance.get(layer)
    if known is None:
        return torch.zeros(sequence.length, default_heads, dtype=torch.float32, device=pool.device)
    return pad(known.by_head, (0, 0, 0, sequence.length - len(known.by_head)))


def importance_by_kv_head(pool: Pool, layer: int, step: Step) -> torch.Tensor | None:
    """[batch, keys, kv_heads], as the operators take it."""
    found = [state_of(span.sequence).importance.get(layer) for span in step.spans]
    if not any(found):
        return None
    none = torch.zeros(0, pool.heads, dtype=torch.float32, device=pool.device)
    tensors = [known.by_kv_head if known else none for known in found] + [none] * (step.shape.batch - len(found))
    return tensors[0][None] if len(tensors) == 1 else pad_sequence(tensors, batch_first=True)


def checked_importance(values: Any, length: int, kv_heads: int, device: torch.device) -> torch.Tensor:
    values = as_float32("values", values, device).detach()
    if values.dim() != 2 or len(values) != length or values.shape[1] % kv_heads or not values.shape[1]:
        raise ValueError(
            f"values has shape {list(values.shape)}, but must be [length = {length}, a multiple of kv_heads = "
            f"{kv_heads}]"
        )
    if not values.isfinite().all():
        raise ValueError("values holds NaN or infinity, but importance must be finite")
    return values


@torch.no_grad()
def observe(pool: Pool, layer: int, step: Step, q: torch.Tensor, arguments: dict[str, Any]) -> None:
    """Add the queries' dense attention weights to each key's importance."""
    # Both passes must see the same scores. In rotated formats, `attend` would refine some of the rounded ones.
    precise = arguments.get("precise", False) or any(name.startswith("rot") for name in pool.geometry.formats)
    lse = pool.attend(layer, step, q, {**arguments, "exact_tokens": None, "precise": precise})[1]
    mass = lse.new_empty(step.shape.batch, q.shape[1], step.longest)
    inputs = q, pool.storage[layer].k_pool, lse, step.block_table, step.cache_seqlens, step.cu_seqlens_q
    scoring = {"precise": precise, **scoring_arguments(arguments)}
    call(torch.ops.kvstore._mass.default, mass, *inputs, pool.geometry.formats[0], **scoring)
    totals: dict[Sequence, torch.Tensor] = {}
    for span, added in zip(step.spans, mass, strict=False):
        sequence = span.sequence
        before = totals[sequence] if sequence in totals else importance_by_head(pool, layer, sequence, q.shape[1])
        if before.shape[1] != q.shape[1]:
            raise ValueError(
                f"q has {q.shape[1]} heads, but sequence {sequence.id} has importance for {before.shape[1]}"
            )
        totals[sequence] = before + added[:, : span.length].T
    for sequence, total in totals.items():
        state_of(sequence).importance[layer] = Importance.of(total, pool.heads)


def read_anchors(pool: Pool, layer: int, step: Step) -> torch.Tensor:
    """Those of the step's one sequence, float32 [blocks, anchors, kv_heads, head_dim]."""
    geometry, (k_pool, _, summaries) = pool.geometry, pool.storage[layer]
    blocks = step.block_table[:, : len(step.spans[0].sequence.blocks)], step.cache_seqlens
    rule = geometry.selector, geometry.anchors, geometry.formats[0], geometry.head_dim
    importance = importance_by_kv_head(pool, layer, step)
    return call(torch.ops.kvstore._anchors.default, k_pool, summaries, *blocks, *rule, importance)


def write_anchors(pool: Pool, layer: int, sequence: Sequence, blocks: dict[int, int], values: torch.Tensor) -> None:
    """Store `values` [blocks, kv_heads, anchors, head_dim]. `blocks` has each one's id, by its place in the text."""
    counts, anchors = pool.anchor_views(layer)
    keys = [min(sequence.length - place * pool.block_size, pool.block_size) for place in blocks]
    ids = list(blocks.values())
    counts[ids], anchors[ids] = counts.new_tensor(keys)[:, None], values.detach().to(anchors)
    state_of(sequence).anchored_layers |= {layer}


def summarize(pool: Pool, step: Step) -> None:
    """Make the summaries of the step's sequences from their stored keys."""
    geometry = pool.geometry
    rule = geometry.selector, geometry.anchors, geometry.formats[0], geometry.head_dim
    for k_pool, _, summaries in pool.storage:
        tables = step.block_table, step.cache_seqlens
        call(
            torch.ops.kvstore._summarize.default,
            k_pool,
            summaries,
            *tables,
            *rule,
            step.released_blocks,
            step.sink_blocks,
        )
