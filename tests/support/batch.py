"""A cache with sequences in it, and the check of its attention against the reference."""

import torch

from tests.support.accuracy import FLOAT_DTYPES, ROTATED_FORMATS, assert_attention, format_pair
from tests.support.reference import Exact


class Batch:
    """Holds a sequence of unit-normal tokens for each of `lengths`; `add` gives it others."""

    def __init__(self, backend, lengths=(), kv_dtype="f32", *, heads=4, kv_heads=2, head_dim=64, layers=1, **options):
        self.cache = backend.cache(layers, kv_heads, head_dim, kv_dtype=kv_dtype, **options)
        self.kv_dtype, self.layers = kv_dtype, layers
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self.v_head_dim = options.get("v_head_dim", head_dim)
        self.latent = options.get("v_from_k", False)
        self.seqs = []
        for length in lengths:
            self.add(*self.tokens(length))

    def tokens(self, count):
        k = torch.randn(count, self.kv_heads, self.head_dim)
        return k, None if self.latent else torch.randn(count, self.kv_heads, self.v_head_dim)

    def queries(self, count, dtype=None):
        """Random queries, by default in the keys' dtype, or float32 if those are quantized."""
        dtype = dtype or FLOAT_DTYPES.get(format_pair(self.kv_dtype)[0], torch.float32)
        return torch.randn(count, self.heads, self.head_dim).to(dtype)

    def add(self, k, v):
        seq = self.cache.new_sequence()
        self.seqs.append(seq)
        if len(k):
            self.append(seq, k, v)
        return seq

    def append(self, seq, k, v):
        """Write the same tokens to every layer."""
        step = self.cache.extend([seq], [len(k)])
        for layer in range(self.layers):
            self.cache.update(layer, step, k, v)
        return step

    def stored(self, layer=0):
        return [self.cache.get(layer, seq) for seq in self.seqs]

    def attend(self, seq, q, **options):
        return self.cache.attend(0, self.cache.view([seq], [len(q)]), q, return_lse=True, **options)

    def check(self, counts, q=None, given=None, **options):
        """Attend with `counts` queries at the end of each sequence, assert the result and return it."""
        q = self.queries(sum(counts)) if q is None else q
        out, lse = self.cache.attend(0, self.cache.view(self.seqs, counts), q, return_lse=True, **options)
        assert_attention(out, lse, q, self.stored(), counts, self.kv_dtype, given=given, **options)
        return out, lse


def ramp(backend, length, kv_dtype, key=0.0, **options):
    """Token j has the value j in every channel, so zero queries give the mean position of the keys they see."""
    batch = Batch(backend, kv_dtype=kv_dtype, **options)
    k, v = batch.tokens(length)
    batch.add(torch.full_like(k, key), torch.arange(float(length))[:, None, None].expand_as(v))
    return batch


def assert_mean_positions(batch, means, q=None, **options):
    q = torch.zeros_like(batch.queries(len(means), torch.float32)) if q is None else q
    out, _ = batch.check([len(means)], q, **options)
    expected = torch.tensor(means)[:, None, None].expand_as(out)
    if batch.kv_dtype in ROTATED_FORMATS:  # The only formats that do not store a constant token almost exactly.
        torch.testing.assert_close(out.mean(-1), expected.mean(-1), rtol=0.05, atol=0)
    else:
        torch.testing.assert_close(out, expected, rtol=1e-6 if batch.kv_dtype in FLOAT_DTYPES else 5e-3, atol=0)


class ExactBatch(Batch):
    """Remembers the tokens that it was given, so that `check` can hold the cache to the rule of `exact_tokens`."""

    as_given = False  # a float format's copies are in that format

    def __init__(self, backend, lengths=(), kv_dtype="rot2", *, exact_tokens=20, **options):
        self.exact_tokens, self.given, self.gaps = exact_tokens, {}, {}
        super().__init__(backend, lengths, kv_dtype, exact_tokens=exact_tokens, **options)

    def append(self, seq, k, v):
        self.note(seq, self.cache.length(seq), k, v)
        return super().append(seq, k, v)

    def note(self, seq, start, k, v):
        """Expect these copies from `start` on."""
        v = k[..., : self.v_head_dim] if v is None else v
        new = [
            x if self.as_given else x.to(FLOAT_DTYPES.get(name, x.dtype))
            for x, name in zip((k, v), format_pair(self.kv_dtype), strict=True)
        ]
        old = self.given.get(seq, [x[:0] for x in new])
        self.given[seq] = [torch.cat([a[:start], b, a[start + len(b) :]]) for a, b in zip(old, new, strict=True)]

    def copies(self, seq):
        k, v = self.given.get(seq) or self.cache.get(0, seq)
        length = self.cache.length(seq)
        return Exact(k[:length], v[:length], self.exact_tokens, self.gaps.get(seq, range(0)))

    def check(self, counts, q=None, **options):
        q = self.queries(sum(counts), torch.float32) if q is None else q
        out, lse = self.cache.attend(0, self.cache.view(self.seqs, counts), q, return_lse=True, **options)
        exact = [self.copies(seq) for seq in self.seqs]
        assert_attention(out, lse, q, self.stored(), counts, self.kv_dtype, exact=exact, **options)
        return out, lse
