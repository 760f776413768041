"""The exact copies of a saved sequence."""

import torch

from ..blocks.copies import FIRST_TOKENS, CopiedSequences
from ..blocks.geometry import Geometry
from ..blocks.sequences import Sequences
from ..blocks.step import Sequence
from ..errors import CorruptFileError
from .container import Tensors, expect_tensor

COPIES = ("exact_keys", "exact_values")  # [layers, kv_heads, tokens outside the gap, head size]
GAP = "exact_gap"  # int64 [2]: the first token without a copy, and the first after it that has one


def gap_tensor(gap: range) -> torch.Tensor:
    return torch.tensor([gap.start, gap.stop] if gap else [0, 0], device="cpu")


def export_copies(sequences: Sequences, sequence: Sequence) -> dict[str, torch.Tensor]:
    if not isinstance(sequences, CopiedSequences):
        return {}
    pool, gap = sequences.copies.pool, sequences.saved_gap(sequence)
    pool.reserve(1)
    slots, tensors = sequences.slots(sequence, gap), {GAP: gap_tensor(gap)}
    for name, *layers in zip(COPIES[: len(pool.layouts)], *pool.storage, strict=False):
        tensors[name] = torch.stack([layer[slots].transpose(0, 1) for layer in layers]).cpu()
    return tensors


def checked_gap(tensors: Tensors, geometry: Geometry, length: int, kv_heads: int) -> range:
    """Check the saved copies. Return the tokens that have none."""
    if GAP not in tensors:
        return range(length)
    start, stop = expect_tensor(tensors, GAP, torch.int64, (2,)).tolist()
    if not 0 <= start <= stop <= length or start > FIRST_TOKENS:
        raise CorruptFileError(f"{GAP} is {[start, stop]}, but must start by {FIRST_TOKENS} and end by {length}")
    sizes = geometry.head_dim, geometry.v_head_dim
    for name, layout, size in zip(COPIES, geometry.of_copies.layouts, sizes, strict=False):
        expect_tensor(tensors, name, layout.dtype, (geometry.num_layers, kv_heads, length - (stop - start), size))
    return range(start, stop) or range(0)


def import_copies(
    sequences: Sequences, sequence: Sequence, tensors: Tensors, gap: range, twin: Sequence | None, shared: int
) -> None:
    """A cache without `exact_tokens` has no use for them. The first `shared` tokens are also those of `twin`."""
    if not isinstance(sequences, CopiedSequences):
        return
    shared = sequences.give_copy(sequence, gap, twin, shared)
    if len(gap) < sequence.length:
        pool, first = sequences.copies.pool, shared and shared - len(gap)
        blocks, slots = sequences.slots(sequence, gap)
        for name, *layers in zip(COPIES[: len(pool.layouts)], *pool.storage, strict=False):
            for layer, saved in zip(layers, tensors[name].detach(), strict=True):
                layer[blocks[first:], slots[first:]] = saved[:, first:].transpose(0, 1).to(pool.device)
