"""A plain prompt on a GPU goes to torch's fused attention, a bounded span of its keys at a time.

A pool in host memory lends the GPU one span's blocks after another, still encoded.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..blocks.pool import Pool
from ..blocks.staging import upload
from ..blocks.step import Span, Step
from ..native import backends
from ..native.formats import FLOAT_DTYPES
from ..native.fused import FEWEST_PLANNED, Result, can_fuse, fused_attention, ragged_attention, spans_of
from ..native.lending import Lender
from ..native.operators import call
from .pinned import is_pinned

FEWEST_QUERIES = 256  # For fewer, copying earlier keys costs more than the faster kernel saves.
SPAN_BYTES = 256 << 20  # of the keys and values of one span, while they are decoded
_CENTRE_KEYS = 64  # of a span, from which its centre is taken
_PLAIN = {"scale", "sink_logits", "window", "sink_tokens", "released_blocks", "sink_blocks"}  # arguments of `attend`


def is_prompt(pool: Pool, span: Span) -> bool:
    """Whether a sequence is worth sending there."""
    return not span.decode and (span.tokens >= FEWEST_QUERIES or _shares_a_call(pool, span))


def _shares_a_call(pool: Pool, span: Span) -> bool:
    """Such a one costs next to nothing beside others, however short it is."""
    return span.tokens == span.length and not (pool.originals or pool).geometry.is_quantized


def suits(pool: Pool, layer: int, step: Step, q: Tensor, arguments: Mapping[str, Any]) -> bool:
    """Whether a call with these arguments of the attend operator is one for `attend_prompts`."""
    if torch.compiler.is_compiling() or step.static or len(q) < FEWEST_QUERIES or not arguments.keys() <= _PLAIN:
        return False
    wants_grad = torch.is_grad_enabled() and (q.requires_grad or pool.wants_grad[layer])
    pool = pool.originals or pool
    geometry, window, sinks = pool.geometry, _window(step, arguments), arguments.get("sink_logits")
    spans = [span for span in step.spans if span.tokens]
    return (
        can_fuse(q, geometry.v_head_dim, arguments.get("scale", 1.0))
        and all(not span.decode and _has_its_keys(step, span, window) for span in spans)
        and len(q) >= FEWEST_QUERIES * sum(not _shares_a_call(pool, span) for span in spans)
        and all(FLOAT_DTYPES.get(name, q.dtype) == q.dtype for name in geometry.formats)
        and step.holds_first_key
        and (sinks is None or (sinks.shape == q.shape[1:2] and not sinks.requires_grad))
        and not (wants_grad or geometry.v_from_k or step.owner.has_holes)
        and not (window and (arguments.get("sink_tokens") or _reads_copies(pool) or window > _span_tokens(pool)))
        and not (
            q.is_cuda and pool.geometry.is_quantized and backends.obstacle(q.device)
        )  # offload needs no CUDA build
    )


def attend_prompts(
    pool: Pool,
    layer: int,
    step: Step,
    q: Tensor,
    arguments: Mapping[str, Any],
    stored: Sequence[Any] | None = None,
    tokens: slice = slice(None),
) -> Result:
    """Return the output and the LSE, on the device of `q`.

    `stored` has the keys and values that were just written, of which those `tokens` are this step's.
    """
    pool = pool.originals or pool
    if pool.geometry.is_quantized:
        backends.vet(q)
    own = None
    if stored and not pool.geometry.is_quantized and all(x.dtype == q.dtype for x in stored):
        own = stored[0][tokens].detach(), stored[1][tokens].detach()
    prompts = _Prompts(pool, layer, step, q.detach(), arguments, own)
    results = [result for rows in prompts.batches() for result in prompts.attend(rows)]
    out, lse = (torch.cat(parts) if len(parts) > 1 else parts[0].contiguous() for parts in zip(*results, strict=True))
    if "sink_logits" in arguments:  # as one more part, whose values are zeros
        out, lse = _merged((out, lse), (out.new_zeros(()), arguments["sink_logits"].to(q.device)))
    return out.to(q.dtype), lse


def _reads_copies(pool: Pool) -> bool:
    return pool.copies is not None and pool.geometry.is_quantized


def _span_tokens(pool: Pool) -> int:
    token_bytes = (
        pool.heads * (pool.geometry.head_dim + pool.geometry.v_head_dim) * (6 if pool.geometry.is_quantized else 2)
    )
    return max(SPAN_BYTES // token_bytes, 1)


def _window(step: Step, arguments: Mapping[str, Any]) -> int:
    """0 where none hides a key."""
    return window if (window := arguments.get("window", 0)) < step.longest else 0


def _first_key(span: Span, window: int) -> int:
    return max(span.length - span.tokens - window + 1, 0) if window else 0


def _has_its_keys(step: Step, span: Span, window: int) -> bool:
    gone = step.owner.released_tokens(span.sequence)
    return span.tokens <= span.length and (not gone or gone.stop <= _first_key(span, window))


def _merged(a: Result, b: Result) -> Result:
    """Attention over the keys of both, in float32. It uses `a` up."""
    return a[0].float().lerp_(b[0].float(), (b[1] - a[1]).sigmoid_()[..., None]), torch.logaddexp(a[1], b[1])


class _Prompts:
    """One layer's prompts. A `row` is a sequence's place in the step, and `start` and `stop` count its keys."""

    def __init__(
        self, pool: Pool, layer: int, step: Step, q: Tensor, arguments: Mapping[str, Any], own: Result | None
    ) -> None:
        self.pool, self.layer, self.step, self.q, self.own = pool, layer, step, q, own
        self.scale, self.window = arguments.get("scale", q.shape[2] ** -0.5), _window(step, arguments)
        self.starts, self.lender = [0, *accumulate(span.tokens for span in step.spans)], Lender(q.device)

    def batches(self) -> Iterator[range]:
        """Neighbouring rows that share a call: short prompts in a float format, while their keys fit one span."""
        first, keys, most = 0, 0, 0 if self.pool.geometry.is_quantized else _span_tokens(self.pool)
        for row, span in enumerate(self.step.spans):
            own = span.length - _first_key(span, self.window) if 1 < span.tokens < FEWEST_PLANNED else most + 1
            if row and keys + own > most:
                yield range(first, row)
                first, keys = row, 0
            keys += own
        yield range(first, len(self.step.spans))

    def attend(self, rows: range) -> list[Result]:
        if len(rows) > 1:
            return [self._together(rows)]
        row, span, most = rows.start, self.step.spans[rows.start], _span_tokens(self.pool)
        if not span.tokens:
            return []
        first, planned = span.length - span.tokens, not self.window and span.tokens >= FEWEST_PLANNED
        # Each query reads other keys exactly, which only our own kernel can do. It is slower, so it gets short spans.
        natively = _reads_copies(self.pool)
        spans = list(spans_of(first, span.length, min(most, FEWEST_PLANNED) if natively else most, planned))
        queries = self.q[self.starts[row] : self.starts[row + 1]].split([stop - start for start, stop in spans])
        # From its edge on, not all of a span's queries read the keys in the same way.
        reach = self.window or (self.pool.geometry.exact_tokens if natively else 1)
        edges = [max(start - reach + 1, 0) for start, _ in spans]
        results = [
            self._natively(row, q, edge, stop) if natively else self._fused(q, *self._keys(row, edge, stop), True)
            for q, edge, (_, stop) in zip(queries, edges, spans, strict=True)
        ]
        for index, edge in enumerate(() if self.window else edges):
            for start, stop in spans_of(edges[index - 1] if index else 0, edge, most, planned):
                keys = self._keys(row, start, stop)
                for later in range(index, len(spans)):
                    results[later] = _merged(results[later], self._fused(queries[later], *keys, False))
        return [(out.to(self.q.dtype), lse) for out, lse in results]

    def _together(self, rows: range) -> Result:
        spans, size = self.step.spans[rows.start : rows.stop], self.pool.block_size
        tokens, starts = slice(self.starts[rows.start], self.starts[rows.stop]), self.starts[rows.start : rows.stop + 1]
        if self.own and all(span.tokens == span.length for span in spans):
            (k, v), used = (x[tokens] for x in self.own), [span.length for span in spans]
            sizes = used
        else:
            firsts = [_first_key(span, self.window) // size * size for span in spans]
            used = [span.length - first for span, first in zip(spans, firsts, strict=True)]
            blocks = [
                self._blocks(row, *keys) for row, *keys in zip(rows, firsts, (s.length for s in spans), strict=True)
            ]
            k, v = (part.flatten(0, 1) for part in self._gather(self.pool, *blocks))
            sizes = [len(own) * size for own in blocks]
        bounds = upload([np.subtract(starts, starts[0]), [0, *accumulate(sizes)], [*used, 0]], self.q.device)
        most = max(span.tokens for span in spans), max(used)
        return ragged_attention(self.q[tokens], k, v, bounds, most, self.scale, self.window)

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, centre: Tensor | None, causal: bool) -> Result:
        out, lse = fused_attention(q, k, v, causal, self.scale, self.window)
        if centre is not None:
            lse = lse + self.scale * (q.unflatten(1, (self.pool.heads, -1)) * centre[:, None]).sum(-1).flatten(1)
        return out, lse

    def _blocks(self, row: int, start: int, stop: int) -> Tensor:
        first, last = (self.step.owner.column_of(self.step.spans[row].sequence, key) for key in (start, stop - 1))
        return self.step.block_table[row, first : last + 1]

    def _gather(self, pool: Pool, *blocks: Tensor) -> list[Tensor]:
        """Pools of keys and of values on the device that hold these blocks, in order."""
        return self.lender.gather(pool.storage[self.layer][:2], blocks, is_pinned(pool, self.layer))

    def _paged(self, pool: Pool, blocks: Tensor, skipped: int = 0) -> list[Any]:
        """Pools on the device that have these blocks, and a table that finds them there after `skipped` columns."""
        if pool.device == self.q.device and not is_pinned(pool, self.layer):
            return [*pool.storage[self.layer][:2], pad(blocks, (skipped, 0))[None]]
        return [*self._gather(pool, blocks), upload([np.r_[np.zeros(skipped), : len(blocks)]], self.q.device)]

    def _keys(self, row: int, start: int, stop: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Keys and values in the queries' dtype, and the centre that was taken from the keys."""
        pool, step, span = self.pool, self.step, self.step.spans[row]
        if self.own and start >= span.length - span.tokens:
            k, v = (x[self.starts[row + 1] - (span.length - start) :][: stop - start] for x in self.own)
            return k, v, None
        blocks, (skipped, slot) = self._blocks(row, start, stop), divmod(start, pool.block_size)
        if not pool.geometry.is_quantized:
            k, v = (part.flatten(0, 1)[slot:][: stop - start] for part in self._gather(pool, blocks))
            return k, v, None
        paged = *self._paged(pool, blocks, skipped), upload([stop], self.q.device)
        sizes = *pool.geometry.formats, pool.geometry.head_dim, pool.geometry.v_head_dim
        k, v = call(torch.ops.kvstore.get.default, *paged, 0, start, stop, *sizes)
        if pool.copies and start < (exact := min(int(step.arrays["exact_bounds"][row, 0]), stop)):
            assert step.exact_table is not None
            copies = self._gather(pool.copies, step.exact_table[row, :1])
            k[: exact - start], v[: exact - start] = (part[0, start:exact] for part in copies)
        # An offset that the keys share would use up the 16 bits. It adds the same to all of a query's scores.
        centre = k[:: max(len(k) // _CENTRE_KEYS, 1)].nan_to_num(0, 0, 0).mean(0)
        return k.sub_(centre).to(self.q.dtype), v.to(self.q.dtype), centre

    def _natively(self, row: int, q: Tensor, start: int, stop: int) -> Result:
        pool, step, geometry = self.pool, self.step, self.pool.geometry
        assert pool.copies is not None and step.exact_table is not None
        copies = self._paged(pool.copies, step.exact_table[row])
        ints = upload([stop, 0, len(q), start, geometry.exact_tokens, *step.arrays["exact_bounds"][row]], q.device)
        length, tokens, first_keys, exact_tokens, bounds = ints.split([1, 2, 1, 1, 3])
        return call(
            torch.ops.kvstore.attend.default,
            *(q, *self._paged(pool, self._blocks(row, start, stop), start // pool.block_size), length, tokens),
            *(*geometry.formats, geometry.v_head_dim),
            **dict(zip(("exact_k_pool", "exact_v_pool", "exact_table"), copies, strict=True)),
            scale=self.scale,
            first_keys=first_keys,
            exact_bounds=bounds[None],
            exact_tokens=exact_tokens,
        )
