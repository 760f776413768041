"""The exact copies of a saved sequence."""

import torch

from ..blocks.copies import CopiedSequences
from ..blocks.geometry import FIRST_TOKENS, Geometry
from ..blocks.pool import Pool
from ..blocks.sequences import Sequences
from ..blocks.step import Sequence
from ..errors import CorruptFileError
from ..native.formats import FLOAT_DTYPES
from .container import Tensors, expect_tensor
from .tokens import ORIGINALS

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


def with_copies(sequences: Sequences, tensors: Tensors, length: int, released: range) -> Tensors:
    """A cache with exact tokens and no originals takes its copies from those that were saved."""
    if not isinstance(sequences, CopiedSequences) or ORIGINALS[0] not in tensors:
        return tensors
    first = min(FIRST_TOKENS, released.start) if released else FIRST_TOKENS
    gap = range(first, max(sequences.unneeded(length).stop, released.stop)) or range(0)
    copies = {GAP: gap_tensor(gap)}
    for name, source, own in zip(
        COPIES[: len(sequences.pool.layouts)], ORIGINALS, sequences.pool.geometry.formats, strict=False
    ):
        saved = expect_tensor(tensors, source, None, (None, None, length - len(released), None))
        if own in FLOAT_DTYPES:  # its copies are in that format, which may have clipped
            saved = expect_tensor(tensors, source.removeprefix("original_"), None, tuple(saved.shape))
        copies[name] = torch.cat([saved[:, :, : gap.start], saved[:, :, gap.stop - len(released) :]], 2)
    return {**tensors, **copies}


def _as_given(tensors: Tensors, geometry: Geometry, names: tuple[str, str] = COPIES) -> list[torch.Tensor]:
    """The saved copies whose dtype is that of their tokens, and not a format's."""
    found = (
        tensors.get(name) for name, own in zip(names, geometry.formats, strict=True) if geometry.copies_as_given(own)
    )
    return [saved for saved in found if isinstance(saved, torch.Tensor) and saved.dtype in FLOAT_DTYPES.values()]


def make_room(pool: Pool, tensors: Tensors) -> None:
    """Copies of another dtype widen the pool's only if they must. Release 0.1 saved those of bf16 tokens as f16."""
    for saved in _as_given(tensors, pool.geometry, ORIGINALS if pool.originals else COPIES):
        is_same = saved.dtype == pool.copy_dtype
        if (
            pool.awaits_tokens
            or is_same
            or not saved.to(pool.copy_dtype).to(saved.dtype).allclose(saved, 0, 0, equal_nan=True)
        ):
            pool.fit_copies(saved.dtype)


def checked_gap(tensors: Tensors, geometry: Geometry, length: int, kv_heads: int) -> range:
    """Check the saved copies. Return the tokens that have none."""
    if GAP not in tensors:
        return range(length)
    start, stop = expect_tensor(tensors, GAP, torch.int64, (2,)).tolist()
    if not 0 <= start <= stop <= length or start > FIRST_TOKENS:
        raise CorruptFileError(f"{GAP} is {[start, stop]}, but must start by {FIRST_TOKENS} and end by {length}")
    sizes = geometry.head_dim, geometry.v_head_dim
    dtype = next((saved.dtype for saved in _as_given(tensors, geometry)), torch.float32)
    for name, layout, size in zip(COPIES, geometry.of_copies(dtype).layouts, sizes, strict=False):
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
                layer[blocks[first:], slots[first:]] = saved[:, first:].transpose(0, 1).to(layer)
