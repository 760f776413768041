"""The tensors that hold a cache's blocks, and what is done to a block in every layer at once."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from . import _C
from .formats import GROUP_CHANNELS, HEADER_TOKENS, Layout
from .memory import HostMemory, Memory

if TYPE_CHECKING:
    from .step import Step

FIRST_BLOCKS = 64  # of a pool that grows


class Storage(NamedTuple):
    """One layer's tensors, as the operators take them."""

    k_pool: torch.Tensor  # [blocks, block_size, kv_heads, channels]; quantized: uint8 [blocks, kv_heads, bytes]
    v_pool: torch.Tensor | None  # None in a latent cache
    summaries: torch.Tensor | None  # uint8 [blocks, kv_heads, bytes]


def mark_dynamic(tensor: torch.Tensor, *dims: int) -> None:
    """Spare torch.compile a recompilation when these sizes change, without importing it for those who never use it."""
    if "_dynamo" in vars(torch):
        for dim in dims:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)


@dataclass(frozen=True)
class Geometry:
    """What a block holds, and how many a pool may have."""

    layers: int
    heads: int
    block_size: int
    layouts: list[Layout]  # of the keys, then of the values unless they are part of the keys
    summary_bytes: int  # for one head of one block; 0 without retrieval
    max_blocks: int | None

    @property
    def head_bytes(self) -> list[int]:
        """One head's share of a block, for each part of a layer: keys, values, summaries."""
        tokens = [layout.head_bytes(self.block_size) for layout in self.layouts]
        return [*tokens, self.summary_bytes] if self.summary_bytes else tokens

    def region_bytes(self, parts: slice = slice(None)) -> list[int]:
        """A block's share of each region of memory, one for each of those parts of each layer."""
        return [self.heads * size for size in self.head_bytes[parts]] * self.layers


class Pool:
    def __init__(self, geometry: Geometry, memory: Memory | None = None) -> None:
        self.heads, self.block_size, self.layouts = geometry.heads, geometry.block_size, geometry.layouts
        self._head_bytes, max_blocks = geometry.head_bytes, geometry.max_blocks
        self.block_bytes = sum(geometry.region_bytes())
        self._grows = max_blocks is None
        self._memory: Memory = memory or HostMemory(geometry.region_bytes(), max_blocks)
        self.blocks = 0
        self.parts: list[list[torch.Tensor]] = []  # for each layer: keys, values, summaries as [blocks, heads, bytes]
        self.storage: list[Storage] = []
        self._resize(max_blocks or FIRST_BLOCKS, max_blocks or 1)

    def reserve(self, blocks: int) -> None:
        if blocks > self.blocks:
            self._resize(max(blocks, 2 * self.blocks), blocks)

    def expect_reads(self, scattered: bool, first_layer: int) -> None:
        """Say whether the next step retrieves single keys from `first_layer` on. It matters to a pool on disk."""

    def prefetch(self, layer: int, step: "Step", keys: torch.Tensor) -> None:
        """Say that a step is about to read `keys` [tokens, lists, n]. It matters to a pool on disk."""

    def scratch(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return a tensor on the host that may be as large as the pool."""
        return torch.empty(shape, dtype=dtype, device="cpu")

    def _resize(self, wanted: int, needed: int) -> None:
        count = len(self._head_bytes)
        with torch.inference_mode(False):  # or the tensors could never be written outside it
            regions = self._memory.resize(wanted, needed)
            shaped = [
                region.view(-1, self.heads, self._head_bytes[index % count]) for index, region in enumerate(regions)
            ]
            parts = [shaped[first : first + count] for first in range(0, len(shaped), count)]
            self.parts, self.storage, self.blocks = parts, [self._typed(layer) for layer in parts], len(shaped[0])

    def _typed(self, parts: list[torch.Tensor]) -> Storage:
        tensors = list(parts)
        for index, layout in enumerate(self.layouts):
            if layout.dtype != torch.uint8:
                tensors[index] = parts[index].view(layout.dtype).unflatten(2, (self.block_size, -1)).transpose(1, 2)
        tensors = [tensor.detach() for tensor in tensors]  # torch.compile would also trace the base of a view
        if self._grows:
            for tensor in tensors:
                mark_dynamic(tensor, 0)
        return Storage(
            tensors[0],
            tensors[1] if len(self.layouts) == 2 else None,
            tensors[-1] if len(tensors) > len(self.layouts) else None,
        )

    def anchor_views(self, layer: int, head_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A block selector's key counts [blocks, kv_heads] and anchors [blocks, kv_heads, anchors, head_dim]."""
        summaries, padded = self.parts[layer][-1], -(-head_dim // GROUP_CHANNELS) * GROUP_CHANNELS
        anchors = summaries[..., _C.SUMMARY_COUNT_BYTES :].view(torch.float32).unflatten(2, (-1, padded))
        return summaries.view(torch.int32)[..., 0], anchors[..., :head_dim]

    def copy_blocks(self, sources: list[int], targets: list[int]) -> None:
        for layer in self.parts:
            for part in layer:
                for source, target in zip(sources, targets, strict=True):
                    part[target] = part[source]

    def clear_blocks(self, blocks: list[int]) -> None:
        runs: list[list[int]] = []
        for block in sorted(blocks):
            if runs and runs[-1][1] == block:
                runs[-1][1] += 1
            else:
                runs.append([block, block + 1])
        for layer in self.parts:
            for part in layer:
                for start, stop in runs:
                    part[start:stop].zero_()

    def clear_after(self, block: int, length: int, holds_first_key: bool) -> None:
        """Clear what follows the last of a sequence's `length` tokens in `block`."""
        slot = length % self.block_size
        for index, layout in enumerate(self.layouts):
            rows_end = self.block_size * layout.row_bytes
            spans = [(slot * layout.row_bytes, rows_end)]
            if layout.header_bytes:
                spans.append((rows_end - (-slot // HEADER_TOKENS) * layout.header_bytes, self._head_bytes[index]))
                if length == 1 and holds_first_key:  # the first centre is made from the second key
                    spans.append((rows_end, rows_end + layout.header_bytes // 2))
            for layer in self.parts:
                for start, stop in spans:
                    layer[index][block, :, start:stop].zero_()
