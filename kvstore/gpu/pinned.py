"""`offload="cpu"` with `sparse` or `refine`: keys and values in pinned host memory, where a GPU reads a few."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..blocks.copies import CopiedSequences
from ..blocks.device import DevicePool
from ..blocks.geometry import MOST_EXACT_TOKENS, Geometry
from ..blocks.pool import Pool, Storage
from ..blocks.sequences import Growth, Sequences
from ..blocks.staging import upload
from ..blocks.step import Step
from ..native import backends
from ..native.lending import Lender
from ..retrieval.settings import Sparse

MOST_IN_PLACE = 8  # dense queries of a sequence. For more, the kernels would read each key across the bus repeatedly.
MOST_COPIED_TOKENS = 16_384  # of a step, whose copies take the GPU's memory in every layer


def pins(offload: Any, sparse: Sparse | None, device: Any) -> bool:
    """Whether a cache with these arguments has such a pool. Without the CUDA kernels, the CPU's read its blocks."""
    return offload == "cpu" and sparse is not None and backends.has_gpu_kernels(backends.torch_device(device))


def with_local_tokens(geometry: Geometry, sparse: Sparse) -> Geometry:
    """A float format gets copies of its latest tokens, which lie on the GPU. A quantized one has what was asked for."""
    if geometry.is_quantized or sparse.dense_layers >= geometry.num_layers:
        return geometry
    return replace(geometry, exact_tokens=min(sparse.local_tokens, MOST_EXACT_TOKENS))


def extend_uncopied(sequences: Sequences, growth: Growth) -> bool:
    """Extend by a long step with no copies of its local tokens, which change no result. False: it is no such step."""
    is_long = sum(count for _, count in growth) > MOST_COPIED_TOKENS and sequences.window is None
    if not is_long or not isinstance(sequences, CopiedSequences) or sequences.pool.geometry.is_quantized:
        return False
    sequences.copies.pool.reserve(sequences.copies.allocator.used + 2 * len(growth))  # so that nothing fails later
    sequences.extend(growth, keep_all=True)
    old = [sequences.copy_of(sequence) for sequence, _ in growth]
    for sequence, _ in growth:
        sequence.copy = None
        sequences.give_copy(sequence, range(sequence.length), None, 0)
    for each in old:
        sequences.copies.free(each)
    return True


def is_pinned(pool: Pool, layer: int) -> bool:
    return isinstance(pool, PinnedPool) and layer >= pool.dense_layers


class PinnedPool(DevicePool):
    """Its summaries, its copies and its first `dense_layers` are on the GPU."""

    def __init__(self, geometry: Geometry, device: torch.device, dense_layers: int) -> None:
        backends.vet_pinned(device)
        self.dense_layers, parts = dense_layers, range(len(geometry.head_bytes))
        layers = range(geometry.num_layers)
        pinned = [layer >= dense_layers and part < len(geometry.layouts) for layer in layers for part in parts]
        self.gpu_block_bytes = sum(size for size, own in zip(geometry.region_bytes(), pinned, strict=True) if not own)
        super().__init__(geometry, device, pinned)

    def attend(
        self, layer: int, step: Step, q: torch.Tensor, arguments: dict[str, Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if layer < self.dense_layers:  # local copies would only cost it the kernel for its format
            return super().attend(
                layer, step, q, arguments if self.geometry.is_quantized else {**arguments, "exact_tokens": None}
            )
        is_listed = arguments.get("visible") is not None and "use_visible" not in arguments
        if torch.compiler.is_compiling() or step.static or is_listed or not _has_many_queries(step):
            return super().attend(layer, step, q, arguments)
        blocks = upload(np.unique(np.concatenate([[0], *(span.sequence.blocks for span in step.spans)])), self.device)
        k_pool, *v_pool = Lender(self.device).gather(self.storage[layer][:2], [blocks], pinned=True)
        borrower, renumbered = copy.copy(self), copy.copy(step)
        borrower.storage = [Storage(k_pool, next(iter(v_pool), None), None)] * len(self.storage)
        renumbered.block_table = torch.searchsorted(blocks, step.block_table, out_int32=True)
        return Pool.attend(borrower, layer, renumbered, q, arguments)


class PoolOverPinned(DevicePool):
    """Its originals are in pinned memory."""

    def make_copies(self, geometry: Geometry) -> DevicePool:
        return PinnedPool(geometry, self.device, 0)


def _has_many_queries(step: Step) -> bool:
    """Those that retrieve do not count."""
    retrieves = step.sparse_sequences is not None
    return any(span.tokens > MOST_IN_PLACE and not (span.decode and retrieves) for span in step.spans)
