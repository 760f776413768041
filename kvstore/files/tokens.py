"""Copies stored bytes between a pool's blocks and flat tensors, whose order does not depend on the block size."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..blocks.pool import Pool
from ..native.formats import HEADER_TOKENS
from .container import Tensors

ORIGINALS = ("original_keys", "original_values")
# Of a saved tensor's entries.
TOKENS_EACH = {"keys": 1, "values": 1, "centres": HEADER_TOKENS, **dict.fromkeys(ORIGINALS, 1)}


class Field(NamedTuple):
    """One kind of bytes in a block. Flat, it is [layers, kv_heads, entries, entry size]."""

    part: int  # of the pool: keys or values
    dtype: torch.dtype
    tokens_each: int  # that share an entry
    offset_bytes: int  # of the first entry, within a head of a block
    stride_bytes: int
    entry_bytes: int
    first_only: bool = False  # a sequence has just its first entry
    of_originals: bool = False

    def entries(self, tokens: int) -> int:
        return min(tokens, 1) if self.first_only else -(-tokens // self.tokens_each)


def _rows_of(pool: Pool, names: tuple[str, str], of_originals: bool) -> dict[str, Field]:
    return {
        name: Field(part, layout.dtype, 1, 0, layout.row_bytes, layout.row_bytes, of_originals=of_originals)
        for part, (name, layout) in enumerate(zip(names, pool.layouts, strict=False))
    }


def fields_of(pool: Pool) -> dict[str, Field]:
    fields = _rows_of(pool, ("keys", "values"), False)
    keys = pool.layouts[0]
    for name, dtype, offset, size, of_first_key in keys.header:
        offset += pool.block_size * keys.row_bytes
        fields[name] = Field(0, dtype, HEADER_TOKENS, offset, keys.header_bytes, size, of_first_key)
    return fields | _rows_of(pool.originals, ORIGINALS, True) if pool.originals else fields


def flat_shape(pool: Pool, field: Field, tokens: int) -> tuple[int, int, int, int]:
    return pool.geometry.num_layers, pool.heads, field.entries(tokens), field.entry_bytes // field.dtype.itemsize


def gather_tokens(pool: Pool, blocks: Sequence[int], tokens: int, key_zero: bool) -> dict[str, torch.Tensor]:
    """Return the first `tokens` that `blocks` hold. `key_zero` says that the first of them is the sequence's first."""
    fields = fields_of(pool)
    flat = {}
    for name, field in fields.items():
        shape = flat_shape(pool, field, tokens if key_zero or not field.first_only else 0)
        flat[name] = (pool.originals or pool).scratch(shape, field.dtype)
        for stored, entries in _matching_views(pool, field, blocks, flat[name]):
            entries.copy_(stored)
    return flat


def scatter_tokens(pool: Pool, blocks: Sequence[int], flat: Tensors, tokens: range) -> None:
    """Write a range of flat tokens, which starts a header, to the start of `blocks`."""
    for name, field in fields_of(pool).items():
        wanted = flat[name][:, :, field.entries(tokens.start) : field.entries(tokens.stop)]
        for stored, entries in _matching_views(pool, field, blocks, wanted):
            stored.copy_(entries)


def _matching_views(
    pool: Pool, field: Field, blocks: Sequence[int], flat: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield views of the pool and of `flat` that hold the same entries, each [blocks, kv_heads, entries, size]."""
    each = pool.block_size // field.tokens_each
    whole, rest = divmod(flat.shape[2], each)
    runs: list[list[int]] = []  # of neighbouring blocks: first column, blocks, entries in each
    for column in range(whole):
        if runs and blocks[column] == blocks[column - 1] + 1:
            runs[-1][1] += 1
        else:
            runs.append([column, 1, each])
    if rest:
        runs.append([whole, 1, rest])
    for parts, layer in zip(pool.with_originals[field.of_originals].parts, flat, strict=True):
        region = parts[field.part][..., field.offset_bytes :].unfold(2, field.entry_bytes, field.stride_bytes)
        stored = region.view(field.dtype)
        for column, count, entries in runs:
            span = layer[:, column * each : column * each + count * entries]
            yield (
                stored[blocks[column] : blocks[column] + count, :, :entries],
                span.unflatten(1, (count, entries)).transpose(0, 1),
            )
