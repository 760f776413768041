"""The rule of `refine` in float64, and a batch that is held to it."""

from itertools import pairwise
from typing import NamedTuple

import torch

from tests.support import reference
from tests.support.accuracy import assert_attention
from tests.support.batch import ExactBatch

TILE = 64


class Originals(NamedTuple):
    """Stands where the reference takes an `Exact`."""

    k: torch.Tensor
    v: torch.Tensor
    keys: torch.Tensor  # bool [count, heads, length]: those that each query reads from here

    def read(self, count, tree_mask=None):
        return self.keys


def stretches(length):
    """Each counts its own mass."""
    edges = [0, 2048, 4096, *range(8192, length + 8192, 8192)]
    return [slice(start, min(stop, length)) for start, stop in pairwise(edges) if start < length]


def keys_from_originals(q, codes, exact, share, first_tokens=4, **options):
    """A decoding query's exact tokens, and the keys with over `share` of the mass so far in a head of its group."""
    length, kv_heads, _ = codes.shape
    is_exact = exact.read(len(q), options.get("tree_mask")) | (torch.arange(length) < first_tokens)
    weights = reference.weights(q, codes, exact=Originals(exact.k, exact.v, is_exact), **options)[0]
    exact_mass, rough = (weights * is_exact).sum(-1, keepdim=True), weights * ~is_exact
    heavy = torch.zeros_like(rough, dtype=torch.bool)
    for keys in stretches(length):
        own = rough[..., keys]
        tile_ends = (torch.arange(own.shape[-1]) // TILE * TILE + TILE - 1).clamp(max=own.shape[-1] - 1)
        if options.get("window") and (sinks := options.get("sink_tokens", 0) - keys.start) > 0:
            tile_ends[:sinks].clamp_(max=sinks - 1)  # the sink tokens end a tile
        heavy[..., keys] = own > share * (exact_mass + own.cumsum(-1)[..., tile_ends])
    by_group = heavy.unflatten(1, (kv_heads, -1)).any(2)
    return by_group.repeat_interleave(q.shape[1] // kv_heads, 1) | is_exact


class RefinedBatch(ExactBatch):
    as_given = True

    def __init__(self, backend, lengths=(), kv_dtype="rot2", *, refine=1 / 32, **options):
        super().__init__(backend, lengths, kv_dtype, refine=refine, **options)

    def queries(self, count, dtype=None):
        """Attention as peaked as a model's, so that some keys are heavy."""
        return super().queries(count, dtype or torch.float32) * 2

    def check(self, counts, q=None, decode=None, **options):
        q, decode = self.queries(sum(counts)) if q is None else q, decode or [True] * len(counts)
        step, stored = self.cache.view(self.seqs, counts, decode=decode), self.stored()
        out, lse = self.cache.attend(0, step, q, return_lse=True, **options)
        rule = {name: value for name, value in options.items() if name != "precise"}
        shares = reference.per_sequence(q, [len(k) for k, _ in stored], counts, rule)
        read = []
        for seq, (codes, _), (queries, own), decodes in zip(self.seqs, stored, shares, decode, strict=True):
            exact = self.copies(seq)
            keys = torch.ones(len(queries), 1, len(codes), dtype=torch.bool)
            if decodes and "visible" not in own and len(queries):
                keys = keys_from_originals(queries, codes, exact, self.cache.refine, **own)
            read.append(Originals(exact.k, exact.v, keys))
        assert_attention(out, lse, q, stored, counts, self.kv_dtype, exact=read, **options)
        return out, lse
