"""A plain prompt on a GPU goes to torch's fused attention, a bounded span of its keys at a time.

A pool on the host lends the GPU one span's blocks after another, still encoded.
"""

import functools
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..native import backends
from ..native.formats import FLOAT_DTYPES
from ..native.fused import fused_attention
from ..native.operators import call
from .pool import Pool
from .staging import upload
from .step import Step

FEWEST_QUERIES = 256  # of each sequence. For fewer, copying the keys costs more than the faster kernel saves.
SPAN_BYTES = 256 << 20  # of the keys and values of one span, while they are decoded
_SPANS_UNDER_WAY = 2  # from the host: one is read while the next is copied
_CENTRE_KEYS = 64  # of a span, from which its centre is taken
_TABLES = "block_table", "exact_table", "exact_bounds"

Result = tuple[Tensor, Tensor]


def suits(pool: Pool, layer: int, step: Step, q: Tensor, options: Mapping[str, Any]) -> bool:
    """Whether a dense call with these options of `attend` is one for `attend_prompts`."""
    if q.device.type == "cpu" or torch.compiler.is_compiling() or step.static:
        return False
    geometry, wants_grad = pool.geometry, torch.is_grad_enabled() and (q.requires_grad or pool.wants_grad[layer])
    return (
        all(FEWEST_QUERIES <= span.tokens <= span.length for span in step.spans)
        and all(name == "scale" or value is None for name, value in options.items())
        and all(FLOAT_DTYPES.get(name, q.dtype) == q.dtype for name in geometry.formats)
        and bool(step.spans and step.holds_first_key)
        and not (wants_grad or geometry.v_from_k or step.window or step.owner.has_holes)
        and step.sparse_sequences is None
        and step.prefill_ends is None
        and not (q.is_cuda and _is_encoded(pool) and backends.obstacle(q.device))  # offload needs no CUDA build
    )


def _is_encoded(pool: Pool) -> bool:
    return any(name not in FLOAT_DTYPES for name in pool.geometry.formats)


def attend_prompts(pool: Pool, layer: int, step: Step, q: Tensor, scale: float | None) -> Result | None:
    """Return causal attention and its LSE on the device of `q`, or None where torch has no fused kernel for it."""
    scale = q.shape[2] ** -0.5 if scale is None else scale
    if not scale > 0:  # those kernels scale a row's maximum after they have found it
        return None
    if _is_encoded(pool):
        backends.vet(q)
    results, lender = [], _Lender(q.device)
    for row, own in enumerate(q.detach().split([span.tokens for span in step.spans])):
        if (result := _Prompt(pool, layer, step, row, lender, scale).attend(own)) is None:
            return None
        results.append(result)
    out, lse = (torch.cat(parts) if len(parts) > 1 else parts[0].contiguous() for parts in zip(*results, strict=True))
    return out, lse


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Lender:
    """Gathers a pool's blocks on one device. From the host they cross in a stream of their own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._under_way: deque[torch.cuda.Event] = deque()

    def gather(self, pool: Pool, layer: int, blocks: np.ndarray) -> list[Tensor]:
        """Pools of keys and of values that hold these blocks, in order."""
        index = upload(blocks, pool.device)
        sources = [part for part in pool.storage[layer][:2] if part is not None]
        if pool.device == self.device or self.device.type != "cuda":
            return [source.index_select(0, index).to(self.device) for source in sources]
        reading = torch.cuda.current_stream(self.device)
        self._under_way.append(reading.record_event())
        if len(self._under_way) >= _SPANS_UNDER_WAY:
            self._under_way.popleft().synchronize()
        gathered = []
        for source in sources:
            pinned = source.new_empty((len(index), *source.shape[1:]), pin_memory=True)
            torch.index_select(source, 0, index, out=pinned)
            with torch.cuda.stream(_copy_stream(self.device)):
                gathered.append(pinned.to(self.device, non_blocking=True))
            gathered[-1].record_stream(reading)
        reading.wait_stream(_copy_stream(self.device))
        return gathered


class _Prompt:
    """One sequence of a step."""

    def __init__(self, pool: Pool, layer: int, step: Step, row: int, lender: _Lender, scale: float) -> None:
        self.pool, self.layer, self.lender, self.scale = pool, layer, lender, scale
        self.length, self.geometry = step.spans[row].length, pool.geometry
        self.arrays = {name: step.arrays[name][row] for name in _TABLES if name in step.arrays}
        self.is_encoded = _is_encoded(pool)
        token_bytes = pool.heads * (self.geometry.head_dim + self.geometry.v_head_dim) * (6 if self.is_encoded else 2)
        self.span_tokens = max(SPAN_BYTES // token_bytes, 1)

    def attend(self, q: Tensor) -> Result | None:
        first, results = self.length - len(q), []
        for start, stop in self._spans(first, self.length):
            parts = self._parts(q[start - first : stop - first], start, stop)
            if (result := next(parts)) is None:
                return None
            out, lse = result
            for part in parts:
                if part is None:
                    return None
                out = out.float().lerp_(part[0].float(), (part[1] - lse).sigmoid_()[..., None])
                lse = torch.logaddexp(lse, part[1])
            results.append((out.to(q.dtype), lse))
        outs, lses = zip(*results, strict=True)
        return (torch.cat(outs), torch.cat(lses)) if len(results) > 1 else results[0]

    def _spans(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        return pairwise([*range(start, stop, self.span_tokens), stop])

    def _parts(self, q: Tensor, start: int, stop: int) -> Iterator[Result | None]:
        """Attention of the queries from `start` to `stop`, over disjoint keys."""
        if self.pool.copies:  # each query reads other keys exactly, which only our own kernel can do
            start = max(start - self.geometry.exact_tokens + 1, 0)
            yield self._natively(q, start, stop)
        else:
            yield self._fused(q, start, stop, causal=True)
        for span in self._spans(0, start):
            yield self._fused(q, *span, causal=False)

    def _paged(self, start: int, stop: int) -> tuple[list[Tensor], Tensor]:
        """Pools with the keys from `start` to `stop` on the device, and the table that finds them there."""
        size = self.pool.block_size
        blocks = self.arrays["block_table"][start // size : -(-stop // size)]
        table = upload([np.r_[np.zeros(start // size), : len(blocks)]], self.lender.device)
        return self.lender.gather(self.pool, self.layer, blocks), table

    def _fused(self, q: Tensor, start: int, stop: int, causal: bool) -> Result | None:
        pools, table = self._paged(start, stop)
        if not self.is_encoded:
            k, v = (part.flatten(0, 1)[start % self.pool.block_size :][: stop - start] for part in pools)
            return fused_attention(q, k, v, causal, self.scale)
        geometry, lengths = self.geometry, upload([stop], q.device)
        sizes = *geometry.formats, geometry.head_dim, geometry.v_head_dim
        k, v = call(torch.ops.kvstore.get.default, *pools, table, lengths, 0, start, stop, *sizes)
        if self.pool.copies and start < (exact := min(int(self.arrays["exact_bounds"][0]), stop)):
            copies = self.lender.gather(self.pool.copies, self.layer, self.arrays["exact_table"][:1])
            k[: exact - start], v[: exact - start] = (part[0, start:exact] for part in copies)
        # An offset that the keys share would use up the 16 bits. It adds the same to all of a query's scores.
        centre = k[:: max(len(k) // _CENTRE_KEYS, 1)].nan_to_num(0, 0, 0).mean(0)
        k, v = k.sub_(centre).to(q.dtype), v.to(q.dtype)
        if (result := fused_attention(q, k, v, causal, self.scale)) is None:
            return None
        added = (q.unflatten(1, (self.pool.heads, -1)) * centre[:, None]).sum(-1).flatten(1)
        return result[0], result[1] + self.scale * added

    def _natively(self, q: Tensor, start: int, stop: int) -> Result:
        assert self.pool.copies is not None
        geometry, device, (pools, table) = self.geometry, q.device, self._paged(start, stop)
        blocks = self.arrays["exact_table"]
        k_copies, v_copies = self.lender.gather(self.pool.copies, self.layer, blocks)
        return call(
            torch.ops.kvstore.attend.default,
            *(q, *pools, table, upload([stop], device), upload([0, len(q)], device)),
            *(*geometry.formats, geometry.v_head_dim),
            scale=self.scale,
            first_keys=upload([start], device),
            exact_k_pool=k_copies,
            exact_v_pool=v_copies,
            exact_table=upload([range(len(blocks))], device),
            exact_bounds=upload([self.arrays["exact_bounds"]], device),
            exact_tokens=upload([geometry.exact_tokens], device),
        )
