"""The tokens that every contender attends over, and the cases of kvstore, of SDPA and of the machine's limit."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from kvstore.bench import machine
from kvstore.bench.timing import Case
from kvstore.blocks.step import Step
from kvstore.cache import KVCache
from kvstore.native.formats import FLOAT_DTYPES, KVDtype, parse_kv_dtype

Stored = tuple[torch.Tensor, torch.Tensor]

CHUNK_TOKENS = 8192
# Errors are taken on the last queries of the first KV head: float64 over everything would outlast the timing.
CHECKED_QUERIES = 32
# These bound the memory and the set-up of a case. Where they apply, only the flush before it keeps its data cold.
MOST_COPIED_BYTES, MOST_COPIES = 256 * machine.MIB, 256
MATMUL_SIZE = 1536  # large enough for the full rate, small enough to repeat in every round
LARGEST_ERROR = 0.02  # what is promised for quantized formats, and far above that of the others


def cold_bytes() -> int:
    """Enough data that one pass over it cannot stay in the L3."""
    return min(2 * machine.l3_bytes(), MOST_COPIED_BYTES)


def copies_beyond_l3(size_bytes: int) -> int:
    return min(-(-cold_bytes() // size_bytes), MOST_COPIES)


@functools.lru_cache(maxsize=2)
def _noise(tokens: int, kv_heads: int, head_dim: int) -> torch.Tensor:
    return torch.randn(2, tokens, kv_heads, head_dim, generator=torch.Generator().manual_seed(0)).bfloat16()


def _exact(q: torch.Tensor, chunks: Iterable[Stored], length: int) -> torch.Tensor:
    """Causal attention of q [queries, heads, dim] over the first KV head of `chunks`, in float64.

    Unit-normal tokens score far too little to overflow, so no maximum is subtracted.
    """
    positions, start = torch.arange(length - len(q), length)[:, None, None], 0
    totals, sums = torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
    for k, v in chunks:
        weights = (q.double() @ k[:, 0].double().T * q.shape[-1] ** -0.5).exp()
        weights *= torch.arange(start, start + len(k)) <= positions
        totals, sums = totals + weights @ v[:, 0].double(), sums + weights.sum(-1, keepdim=True)
        start += len(k)
    return totals / sums


def joined(chunks: Iterable[Stored]) -> Stored:
    k, v = zip(*chunks, strict=True)
    return torch.cat(k), torch.cat(v)


@dataclass(frozen=True)
class Shape:
    """`batch` sequences with the same tokens, each in its own memory."""

    length: int
    queries: int = 1
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    batch: int = 1

    @property
    def bf16_bytes(self) -> int:
        return self.batch * self.length * self.kv_heads * self.head_dim * 4

    @property
    def decode_flops(self) -> int:
        return self.batch * self.length * self.heads * self.head_dim * 4

    def chunks(self) -> Iterator[Stored]:
        """Unit-normal keys and values. Chunks differ by random signs, which is far quicker than drawing them all."""
        generator = torch.Generator().manual_seed(1)
        noise = _noise(min(self.length, CHUNK_TOKENS), self.kv_heads, self.head_dim)
        for start in range(0, self.length, CHUNK_TOKENS):
            signs = 2 * torch.randint(2, (2, 1, self.kv_heads, self.head_dim), generator=generator) - 1
            k, v = noise[:, : self.length - start] * signs.bfloat16()
            yield k, v

    def by_head(self, encode: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """[copies, keys and values, batch, kv_heads, length, row], where `encode` turns channels into a row."""
        row = encode(torch.zeros(self.head_dim, dtype=torch.bfloat16))
        size = 2, self.batch, self.kv_heads, self.length, len(row)
        size_bytes = math.prod(size) * row.itemsize
        copies = copies_beyond_l3(size_bytes) if self.queries == 1 else 1
        data = machine.huge_page_buffer(copies * size_bytes).view(row.dtype).view(copies, *size)
        for part, chunk in zip(data.split(CHUNK_TOKENS, -2), self.chunks(), strict=True):
            for index, tokens in enumerate(chunk):
                part[:, index] = encode(tokens).transpose(0, 1)
        return data

    def q(self, dtype: torch.dtype) -> torch.Tensor:
        """The same values in every dtype."""
        size = self.batch * self.queries, self.heads, self.head_dim
        return torch.randn(size, generator=torch.Generator().manual_seed(2)).bfloat16().to(dtype)

    def checked(self, x: torch.Tensor) -> torch.Tensor:
        """The part of x [tokens, heads, ...] on which errors are taken."""
        return x[-min(self.queries, CHECKED_QUERIES) :, : self.heads // self.kv_heads]

    @functools.cached_property
    def _answer(self) -> torch.Tensor:
        return _exact(self.checked(self.q(torch.float32)), self.chunks(), self.length)

    def error(self, out: torch.Tensor, stored: Iterable[Stored] | None = None) -> float:
        """The relative RMS error of `out`. A case that rounds or skips tokens passes those that it read."""
        exact = self._answer if stored is None else _exact(self.checked(self.q(torch.float32)), stored, self.length)
        return float((self.checked(out) - exact).norm() / exact.norm())


class Filled:
    """A cache holding the shape's tokens, by default in enough layers to outgrow the L3."""

    def __init__(self, shape: Shape, kv_dtype: KVDtype = "bf16", layers: int | None = None, **options: Any) -> None:
        def make(count: int) -> KVCache:
            return KVCache(count, shape.kv_heads, shape.head_dim, kv_dtype=kv_dtype, **options)

        self.layers = layers or copies_beyond_l3(make(1).stats().block_bytes * shape.batch * -(-shape.length // 32))
        self.shape, self.kv_dtype, self.cache = shape, kv_dtype, make(self.layers)
        self.q = shape.q(FLOAT_DTYPES.get(parse_kv_dtype(kv_dtype)[0], torch.bfloat16))
        self.seqs = [self.cache.new_sequence() for _ in range(shape.batch)]
        for k, v in shape.chunks():
            for seq in self.seqs:
                step = self.cache.extend([seq], [len(k)])
                for layer in range(self.layers):
                    self.cache.update(layer, step, k, None if options.get("v_from_k") else v)

    def step(self, seqs: Sequence[int] | None = None) -> Step:
        return self.cache.view(seqs or self.seqs, [self.shape.queries] * self.shape.batch)

    def stored(self) -> Iterator[Stored]:
        """The first KV head of the last sequence, in chunks."""
        for start in range(0, self.shape.length, CHUNK_TOKENS):
            k, v = self.cache.get(0, self.seqs[-1], start, min(start + CHUNK_TOKENS, self.shape.length))
            yield k[:, :1].clone(), v[:, :1].clone()

    def checked_error(self, **options: Any) -> float:
        """The error of `attend`, dense or with `sparse`, over the keys that it reads."""
        step = self.step()
        out, lse = self.cache.attend(0, step, self.q, return_lse=True, **options)
        if sparse := options.get("sparse"):
            chosen = self.cache.select(0, step, self.q)[-1, 0]
            k, v = (x[chosen[chosen >= 0], 0].double() for x in joined(self.stored()))
            q, out, lse = (self.shape.checked(x)[-1].double() for x in (self.q, out, lse))
            weights = (q @ k.T * q.shape[-1] ** -0.5 - lse[:, None]).exp()
            if sparse.compensate:  # what the LSE counts beyond these keys goes to the retrieved ones
                retrieved = weights[:, sparse.sink_tokens : len(k) - sparse.local_tokens]
                retrieved += (1 - weights.sum(1, keepdim=True)) / retrieved.shape[1]
            return float((out - weights @ v).norm() / (weights @ v).norm())
        return self.shape.error(out, None if self.kv_dtype in FLOAT_DTYPES else self.stored())

    def case(self, **options: Any) -> Case:
        step = self.step()
        calls = [functools.partial(self.cache.attend, layer, step, self.q, **options) for layer in range(self.layers)]
        return Case(calls, self.checked_error(**options))


def attend(shape: Shape, kv_dtype: KVDtype, layers: int | None = None) -> Case:
    return Filled(shape, kv_dtype, layers).case()


def sdpa(shape: Shape, kv_dtype: str, folded: bool) -> Case:
    """`folded` makes a KV head's query heads the rows of one problem, which only decode can do without a mask."""
    dtype = FLOAT_DTYPES[kv_dtype]
    q, data = shape.q(dtype), shape.by_head(lambda tokens: tokens.to(dtype))
    by_sequence = q.unflatten(0, (shape.batch, shape.queries))
    rows = q.unflatten(1, (shape.kv_heads, -1)) if folded else by_sequence.transpose(1, 2).contiguous()
    call = functools.partial(scaled_dot_product_attention, rows, is_causal=shape.queries > 1, enable_gqa=not folded)
    calls = [functools.partial(call, k, v) for k, v in data]
    out = calls[0]().flatten(1, 2) if folded else calls[0]().transpose(1, 2).flatten(0, 1)
    return Case(calls, shape.error(out))


def read(size_bytes: int, reader: machine.Reader) -> Case:
    """Reading that many bytes, at the rate of one long read: the limit leaves out the cost of a call."""
    timed_bytes = min(max(size_bytes, cold_bytes()), MOST_COPIED_BYTES) // machine.MIB * machine.MIB
    return Case([functools.partial(reader, machine.huge_page_buffer(timed_bytes))], repeats=timed_bytes / size_bytes)


def arithmetic(flops: int) -> Case:
    """Doing that many operations, at the rate of a float32 matrix product."""
    a, b, out = torch.ones(3, MATMUL_SIZE, MATMUL_SIZE)
    return Case([functools.partial(torch.mm, a, b, out=out)], repeats=2 * MATMUL_SIZE**3 / flops)
