"""The tokens that every contender attends over, and kvstore's cases."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import kvstore
from benchmarks import machine
from benchmarks.suite import Case
from tests import reference
from tests.accuracy import FLOAT_DTYPES, assert_attention, format_pair, relative_rms

Format = str | tuple[str, str]
Stored = tuple[torch.Tensor, torch.Tensor]

CHUNK_TOKENS = 8192
# Errors are taken on the last queries of the first KV head: float64 over everything would outlast the timing.
CHECKED_QUERIES = 32


@functools.cache
def _noise(kv_heads: int, head_dim: int) -> torch.Tensor:
    return torch.randn(2, CHUNK_TOKENS, kv_heads, head_dim, generator=torch.Generator().manual_seed(0)).bfloat16()


def copies_beyond_l3(size_bytes: int) -> int:
    """How many times data must be repeated so that one pass over all of it cannot stay in the L3."""
    return -(-2 * machine.l3_bytes() // size_bytes)


@dataclass(frozen=True)
class Shape:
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
        for start in range(0, self.length, CHUNK_TOKENS):
            signs = 2 * torch.randint(2, (2, 1, self.kv_heads, self.head_dim), generator=generator) - 1
            k, v = _noise(self.kv_heads, self.head_dim)[:, : self.length - start] * signs.bfloat16()
            yield k, v

    def tokens(self) -> Stored:
        k, v = zip(*self.chunks(), strict=True)
        return torch.cat(k), torch.cat(v)

    def q(self, dtype: torch.dtype) -> torch.Tensor:
        generator = torch.Generator().manual_seed(2)
        return torch.randn(self.batch * self.queries, self.heads, self.head_dim, generator=generator).to(dtype)

    def checked(self, x: torch.Tensor) -> torch.Tensor:
        """The part of x [tokens, heads, ...] on which errors are taken."""
        return x[-min(self.queries, CHECKED_QUERIES) :, : self.heads // self.kv_heads]

    def error(self, out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> float:
        return relative_rms(self.checked(out), reference.attention(self.checked(q), k[:, :1], v[:, :1], **options)[0])


class Filled:
    """A cache holding the shape's tokens, by default in enough layers to outgrow the L3."""

    def __init__(self, shape: Shape, kv_dtype: Format = "bf16", layers: int | None = None, **options: Any) -> None:
        make = functools.partial(
            kvstore.KVCache, num_kv_heads=shape.kv_heads, head_dim=shape.head_dim, kv_dtype=kv_dtype, **options
        )
        self.layers = layers or copies_beyond_l3(make(1).stats().block_bytes * shape.batch * -(-shape.length // 32))
        self.shape, self.kv_dtype, self.cache = shape, kv_dtype, make(self.layers)
        self.q = shape.q(FLOAT_DTYPES.get(format_pair(kv_dtype)[0], torch.bfloat16))
        self.seqs = [self.cache.new_sequence() for _ in range(shape.batch)]
        for k, v in shape.chunks():
            for seq in self.seqs:
                step = self.cache.extend([seq], [len(k)])
                for layer in range(self.layers):
                    self.cache.update(layer, step, k, None if options.get("v_from_k") else v)

    def step(self, seqs: Sequence[int] | None = None) -> Any:
        return self.cache.view(seqs or self.seqs, [self.shape.queries] * self.shape.batch)

    @functools.cached_property
    def stored(self) -> Stored:
        """The first KV head of the last sequence."""
        length = self.shape.length
        starts = range(0, length, CHUNK_TOKENS)
        chunks = (self.cache.get(0, self.seqs[-1], start, min(start + CHUNK_TOKENS, length)) for start in starts)
        k, v = zip(*((k[:, :1].clone(), v[:, :1].clone()) for k, v in chunks), strict=True)
        return torch.cat(k), torch.cat(v)

    def checked_error(self, **options: Any) -> float:
        """Assert the accuracy promise for `attend(**options)` and return its error."""
        shape, step, group = self.shape, self.step(), self.shape.heads // self.shape.kv_heads
        out, lse = self.cache.attend(0, step, self.q, return_lse=True, **options)
        if options.pop("sparse", False):
            options["visible"] = self.cache.select(0, step, self.q)
        for name in {"alibi_slopes", "sink_logits"} & set(options):
            options[name] = options[name][:group]
        if "visible" in options:
            options["visible"] = options["visible"][:, :1]
        if bias := options.get("relative_bias"):
            options["relative_bias"] = kvstore.RelativeBias(bias.buckets, bias.table[:, :group])
        q = shape.checked(self.q)
        assert_attention(shape.checked(out), shape.checked(lse), q, [self.stored], [len(q)], self.kv_dtype, **options)
        return shape.error(out, self.q, *self.stored, **options)

    def case(self, **options: Any) -> Case:
        step = self.step()
        calls = [functools.partial(self.cache.attend, layer, step, self.q, **options) for layer in range(self.layers)]
        return Case(calls, self.checked_error(**options))


def attend(shape: Shape, kv_dtype: Format, layers: int | None = None) -> Case:
    return Filled(shape, kv_dtype, layers).case()


def read(size_bytes: int) -> Case:
    return Case([machine.reader(size_bytes) for _ in range(copies_beyond_l3(size_bytes))])


def matmul() -> Case:
    return Case([machine.matmul()])
