"""The tensors that hold blocks, and the operators that write and read them."""

from array import array
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch

from .. import _C
from ..errors import CacheFullError
from ..interrupts import uninterrupted
from ..native.formats import GROUP_CHANNELS, HEADER_TOKENS
from ..native.operators import call, mark_dynamic, mark_static
from .allocator import Allocator
from .geometry import Geometry
from .host import HOST, HostMemory
from .step import Step

FIRST_BLOCKS = 64  # of a pool that grows
# Free blocks keep their pages up to this size, or an eighth of those in use. Beams and windows take them again at once.
IDLE_BYTES = 16 << 20

_DECODE = torch.ops.kvstore._decode.default
# Added to queries so that a backward pass reaches attention, and raises, when only keys or values want a gradient.
with torch.inference_mode(False):
    _GRADIENT_PROBE = torch.zeros((), requires_grad=True, device="cpu")


class Storage(NamedTuple):
    """One layer's tensors, as the operators take them."""

    k_pool: torch.Tensor  # [blocks, block_size, kv_heads, channels]; quantized: uint8 [blocks, kv_heads, bytes]
    v_pool: torch.Tensor | None  # None in a latent cache
    summaries: torch.Tensor | None  # uint8 [blocks, kv_heads, bytes]


class Memory(Protocol):
    """Regions that each hold the same number of blocks, and start as zeros."""

    def resize(self, wanted: int, needed: int) -> list[torch.Tensor]:
        """Grow to `wanted` blocks, or at least `needed`. Return each region as flat bytes, with its own storage."""

    def discard(self, start: int, stop: int) -> None:
        """Say that the contents of these blocks are no longer needed."""


def runs_of(blocks: Iterable[int]) -> list[list[int]]:
    """[start, stop] for each run of neighbours among rising `blocks`."""
    runs: list[list[int]] = []
    for block in blocks:
        if runs and runs[-1][1] == block:
            runs[-1][1] += 1
        else:
            runs.append([block, block + 1])
    return runs


def trim(allocator: Allocator, discard: Callable[[int, int], None], block_bytes: int) -> None:
    """Give the system the pages of free blocks, once they are many."""
    if allocator.idle > max(IDLE_BYTES // block_bytes, allocator.used // 8):
        for start, stop in runs_of(allocator.give_back()):
            discard(start, stop)


class Pool:
    """It has no memory until `reserve` is called. Several caches may draw on one."""

    prefetches = False  # whether `prefetch` does anything

    def __init__(
        self, geometry: Geometry, memory: Memory | None = None, device: torch.device = HOST, claims_copies: bool = False
    ) -> None:
        """`claims_copies`: they take up room before they are written."""
        self.geometry, self.device, self.allocator = geometry, device, Allocator()
        self.heads, self.block_size, self.layouts = geometry.num_kv_heads, geometry.block_size, geometry.layouts
        self._head_bytes = geometry.head_bytes
        self.own_block_bytes = sum(geometry.region_bytes())  # without the originals
        self.memory: Memory = memory or HostMemory(geometry.region_bytes())
        self.blocks = 0
        self.parts: list[list[torch.Tensor]] = []  # for each layer: keys, values, summaries as [blocks, heads, bytes]
        self.storage: list[Storage] = []
        self.wants_grad = [False] * geometry.num_layers  # whether a layer's newest keys or values require a gradient
        self.is_capped = False
        # See `fit_copies`. Originals are too large to claim room for float32 in case it is needed.
        self.copy_dtype = torch.bfloat16 if claims_copies and geometry.refine else torch.float32
        self.awaits_tokens = True
        has_copies = geometry.exact_tokens or geometry.refine
        self.copies = self.beside(geometry.of_copies(self.copy_dtype)) if has_copies else None
        self.originals = self.copies if geometry.refine else None  # copies of all tokens, by this pool's block ids

    def beside(self, geometry: Geometry) -> "Pool":
        """A pool for this one's copies."""
        return Pool(geometry)

    @property
    def with_originals(self) -> tuple["Pool", ...]:
        """The pools that a block's id is for."""
        return (self, self.originals) if self.originals else (self,)

    @property
    def block_bytes(self) -> int:
        return self.own_block_bytes + (self.originals.own_block_bytes if self.originals else 0)

    def fit_copies(self, dtype: torch.dtype) -> None:
        """Call before writing tokens of `dtype`. Their copies lose nothing: f16 lacks range, and bf16 lacks bits.

        Blocks exist before tokens do, so copies start as `copy_dtype`, and change to that of the first tokens unless a
        graph writes those. Tokens of another dtype widen them.
        """
        if self.copies is None or not self.geometry.is_quantized:  # a float format's copies are in that format
            return
        wider = dtype if dtype == self.copy_dtype else torch.float32
        if torch.compiler.is_compiling() or (self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            if wider != self.copy_dtype:
                raise TypeError(
                    f"tokens are {dtype}, but a graph cannot widen the exact copies from {self.copy_dtype}: call "
                    "update with such tokens outside it first"
                )
        elif (fitting := dtype if self.awaits_tokens else wider) != self.copy_dtype:
            self._retype_copies(self.copies, fitting)
        self.awaits_tokens = False

    @uninterrupted
    def _retype_copies(self, copies: "Pool", dtype: torch.dtype) -> None:
        new = self.beside(self.geometry.of_copies(dtype))
        blocks, is_capped = copies.blocks, copies.is_capped
        if self.awaits_tokens:  # they hold nothing, and their room may be needed
            vars(copies).update(vars(self.beside(copies.geometry)), allocator=copies.allocator)
        try:  # on a GPU, a static step sees by their growth that they moved
            new.reserve(blocks + (not self.awaits_tokens and self.device.type != "cpu"), exactly=is_capped)
        except CacheFullError:
            del new
            copies.reserve(blocks, exactly=is_capped)
            raise
        for sources, targets in () if self.awaits_tokens else zip(copies.storage, new.storage, strict=False):
            for source, target in zip(sources, targets, strict=True):
                if source is not None and target is not None:
                    target[: copies.blocks] = source[: copies.blocks]
        vars(copies).update(vars(new), allocator=copies.allocator)
        self.copy_dtype = dtype

    def reserve(self, blocks: int, exactly: bool = False) -> None:
        """Have room for that many blocks, and unless `exactly` for more to come."""
        if self.originals:
            self.originals.reserve(blocks, exactly)
        if blocks > self.blocks:
            self.is_capped = exactly
            self.resize(blocks if exactly else max(blocks, 2 * self.blocks, FIRST_BLOCKS), blocks, grows=not exactly)

    @uninterrupted  # once the memory has moved, the old tensors read zeros
    @torch.inference_mode(False)  # or the tensors could never be written outside it
    def resize(self, wanted: int, needed: int, grows: bool) -> None:
        self.parts = self.parts_of(self.memory.resize(wanted, needed))
        self.storage, self.blocks = [self.typed(layer, grows) for layer in self.parts], len(self.parts[0][0])

    def parts_of(self, regions: list[torch.Tensor]) -> list[list[torch.Tensor]]:
        count = len(self._head_bytes)
        shaped = [region.view(-1, self.heads, self._head_bytes[index % count]) for index, region in enumerate(regions)]
        return [shaped[first : first + count] for first in range(0, len(shaped), count)]

    def lend(self, layer: int) -> Storage:
        """A layer's tensors, for a caller who may keep them."""
        return self.storage[layer]

    def typed(self, parts: list[torch.Tensor], grows: bool) -> Storage:
        tensors = list(parts)
        for index, layout in enumerate(self.layouts):
            if layout.dtype != torch.uint8:
                tensors[index] = parts[index].view(layout.dtype).unflatten(2, (self.block_size, -1)).transpose(1, 2)
        tensors = [tensor.detach() for tensor in tensors]  # torch.compile would also trace the base of a view
        for tensor in tensors:
            mark_static(tensor)
            if grows:
                mark_dynamic(tensor, 0)
        return Storage(
            tensors[0],
            tensors[1] if len(self.layouts) == 2 else None,
            tensors[-1] if len(tensors) > len(self.layouts) else None,
        )

    def release(self, blocks: "array[int]") -> None:
        self.allocator.release(blocks)
        self.trim()

    def trim(self) -> None:
        trim(self.allocator, self._discard, self.block_bytes)

    def _discard(self, start: int, stop: int) -> None:
        for pool in self.with_originals:
            pool.memory.discard(start, stop)

    def write(
        self, layer: int, step: Step, k: torch.Tensor, v: torch.Tensor | None, starts: torch.Tensor | None = None
    ) -> None:
        """Store the step's tokens: at the end of each sequence, or from `starts` on, with no copies but originals."""
        wants_grad = k.requires_grad or (v is not None and v.requires_grad)
        if wants_grad != self.wants_grad[layer]:
            self.wants_grad[layer] = wants_grad
        if wants_grad:
            k, v = k.detach(), None if v is None else v.detach()
        geometry, (k_pool, v_pool, summaries) = self.geometry, self.storage[layer]
        more: dict[str, Any] = {}
        if summaries is not None:
            more.update(summaries=summaries, selector=geometry.selector, anchors=geometry.anchors)
        if step.window is not None:
            more.update(released_blocks=step.released_blocks, sink_blocks=step.sink_blocks)
        if starts is not None or not step.holds_first_key:
            more.update(starts=starts, holds_first_key=step.holds_first_key)
        if self.copies and (self.originals or starts is None) and step.writes_copies:
            more.update(self.copies.as_copies(layer, step))
        paging = step.block_table, step.cache_seqlens, step.cu_seqlens_q
        call(torch.ops.kvstore.update.default, k_pool, v_pool, k, v, *paging, *geometry.formats, **more)

    def as_copies(self, layer: int, step: Step) -> dict[str, Any]:
        """The operators' arguments for this pool of exact copies."""
        k_pool, v_pool, _ = self.storage[layer]
        tables = {"exact_table": step.exact_table, "exact_bounds": step.exact_bounds}
        return {"exact_k_pool": k_pool, "exact_v_pool": v_pool, **tables}

    def run_attention(
        self, operator: Any, rule: Iterable[Any], layer: int, step: Step, q: torch.Tensor, arguments: dict[str, Any]
    ) -> Any:
        """Call an operator that takes the attend operator's arguments after a `rule` of its own."""
        if self.wants_grad[layer] and not q.requires_grad:
            q = q + _GRADIENT_PROBE
        if self.copies and arguments.get("exact_tokens", step.exact_tokens) is not None:
            arguments = {**self.copies.as_copies(layer, step), "exact_tokens": step.exact_tokens, **arguments}
            if self.originals:
                arguments.update(refine=self.geometry.refine, fetch_originals=self.originals.should_fetch(step))
        geometry, (k_pool, v_pool, _) = self.geometry, self.storage[layer]
        paging = step.block_table, step.cache_seqlens, step.cu_seqlens_q
        return call(operator, *rule, q, k_pool, v_pool, *paging, *geometry.formats, geometry.v_head_dim, **arguments)

    def attend(
        self, layer: int, step: Step, q: torch.Tensor, arguments: dict[str, Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the output and the LSE. `arguments` are the operator's."""
        return self.run_attention(torch.ops.kvstore.attend.default, (), layer, step, q, arguments)

    def decode(
        self, layer: int, step: Step, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor | None, scale: float
    ) -> torch.Tensor:
        """`write` and `attend` in one call, for one token of each sequence, with no option but the step's window.

        Tensors are a model's, and want no gradient: [batch, heads, 1, dim] in, and [batch, 1, heads, dim] out.
        """
        geometry, (k_pool, v_pool, summaries) = self.geometry, self.storage[layer]
        paging = step.block_table, step.cache_seqlens, step.cu_seqlens_q
        more: tuple[Any, ...] = () if step.window is None else (step.released_blocks, step.sink_blocks, step.window)
        if summaries is not None or self.copies:
            more = *(more or (None, 0, 0)), summaries, geometry.selector, geometry.anchors or 1
        if self.copies:
            more = *more, *self.copies.storage[layer][:2], step.exact_table, step.exact_bounds, step.exact_tokens
        if self.originals:
            more = *more, geometry.refine, self.originals.should_fetch(step)
        return _DECODE(q, k, v, k_pool, v_pool, *paging, *geometry.formats, geometry.v_head_dim, scale, *more)[0]

    def read(self, layer: int, step: Step, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the float32 keys and values of the step's first sequence."""
        geometry, (k_pool, v_pool, _) = self.geometry, self.storage[layer]
        tokens = step.block_table, step.cache_seqlens, 0, start, stop
        sizes = *geometry.formats, geometry.head_dim, geometry.v_head_dim, step.released_blocks, step.sink_blocks
        k, v = call(torch.ops.kvstore.get.default, k_pool, v_pool, *tokens, *sizes)
        return k, k[..., : geometry.v_head_dim].clone() if geometry.v_from_k else v

    def expect_reads(self, scattered: bool, first_layer: int) -> None:
        """Say whether the next step retrieves single keys from `first_layer` on. It matters to a pool on disk."""

    def prefetch(self, layer: int, step: Step, keys: torch.Tensor) -> None:
        """Say that a step is about to read `keys` [tokens, lists, n]. It matters to a pool on disk."""

    def should_fetch(self, step: Step) -> bool:
        """Of originals: whether the kernel is to ask for a step's heavy keys at once. It matters to a pool on disk."""
        return False

    def scratch(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return a tensor on the host that may be as large as the pool."""
        return torch.empty(shape, dtype=dtype, device="cpu")

    def anchor_views(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A block selector's key counts [blocks, kv_heads] and anchors [blocks, kv_heads, anchors, head_dim]."""
        summaries, head_dim = self.parts[layer][-1], self.geometry.head_dim
        anchors = summaries[..., _C.SUMMARY_COUNT_BYTES :].view(torch.float32)
        padded = head_dim + -head_dim % GROUP_CHANNELS
        return summaries.view(torch.int32)[..., 0], anchors.unflatten(2, (-1, padded))[..., :head_dim]

    def copy_blocks(self, sources: "array[int]", targets: "array[int]") -> None:
        for layer in self.parts:
            for part in layer:
                for source, target in zip(sources, targets, strict=True):
                    part[target] = part[source]

    def clear_blocks(self, blocks: list[int]) -> None:
        runs = runs_of(sorted(blocks))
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
            spans.append((rows_end - (-slot // HEADER_TOKENS) * layout.header_bytes, self._head_bytes[index]))
            for field in layout.header if length == 1 and holds_first_key else ():
                if not field.of_first_key:
                    spans.append((rows_end + field.offset_bytes, rows_end + field.offset_bytes + field.size_bytes))
            for start, stop in spans:
                for layer in self.parts if start < stop else ():
                    layer[index][block, :, start:stop].zero_()
