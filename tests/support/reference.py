"""Attention as plainly as it can be written, in float64, with every option of `KVCache.attend`.

With a narrower `dtype` the same code is the plain PyTorch baseline from which the tolerances come.
"""

import math
from typing import NamedTuple

import torch

PER_TOKEN_OPTIONS = ("tree_mask", "visible", "floors", "q_positions")


class Exact(NamedTuple):
    """One sequence's copies under `exact_tokens`."""

    k: torch.Tensor
    v: torch.Tensor
    tokens: int
    gap: range = range(0)  # the tokens whose copies are gone

    def read(self, count, tree_mask=None):
        """Return bool [count, 1, length]: which keys each query reads from its copy."""
        (p, j), index = positions(count, len(self.k), tree_mask), torch.arange(len(self.k))
        first = index < min(self.gap.start if self.gap else 4, 4)
        return first | ((j > p[:, None, None] - self.tokens) & (index >= self.gap.stop))


def rotate(x, cos, sin, interleaved):
    """Turn the leading channels of x [tokens, heads, dim] by the angles cos, sin [tokens, rotary_dim / 2]."""
    half = cos.shape[-1]
    cos, sin = cos[:, None].to(x.dtype), sin[:, None].to(x.dtype)
    first = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., first] * sin + x[..., second] * cos
    return turned


def positions(count, length, tree_mask=None):
    """Return the positions of a sequence's last `count` tokens, which are the queries, and of all its keys."""
    j = torch.arange(length)
    if tree_mask is None:
        return torch.arange(length - count, length), j
    p = length - count + tree_mask[:, :count].sum(-1) - 1
    return p, torch.cat([j[: length - count], p])


def seen_keys(
    count, heads, length, *, causal=True, window=None, sink_tokens=0, mask=None, tree_mask=None, visible=None
):
    """Return bool [count, heads, length]: which keys each query head sees."""
    p, j = positions(count, length, tree_mask)
    p = p[:, None, None]
    seen = torch.ones(count, heads, length, dtype=torch.bool)
    if causal:
        seen &= j <= p
    if window is not None:
        seen &= (j > p - window) | (j < sink_tokens)
    if mask is not None:
        seen &= mask if mask.dtype == torch.bool else mask != -math.inf
    if tree_mask is not None:
        seen[..., length - count :] &= tree_mask[:, None, :count]
    if visible is not None:
        listed = torch.zeros(count, visible.shape[1], length + 1, dtype=torch.bool)
        listed.scatter_(-1, torch.where(visible < 0, length, visible).long(), True)
        seen &= listed[..., :length].repeat_interleave(heads // visible.shape[1], dim=1)
    return seen


def weights(
    q,
    k,
    *,
    dtype=torch.float64,
    scale=None,
    softcap=None,
    alibi_slopes=None,
    relative_bias=None,
    relative_kv=None,
    rope=None,
    q_positions=None,
    k_positions=None,
    sink_logits=None,
    exact=None,
    floors=None,
    **visibility,
):
    """Return the weights [count, heads, length], the LSE [count, heads] and the distances p - j [count, 1, length].

    `floors` is [count, heads, 3]: the logarithm of what is added to a key's weight, and the range of keys that get it.
    """
    (count, heads, dim), (length, kv_heads, _) = q.shape, k.shape
    q, k = q.to(dtype), k.to(dtype)
    p, j = positions(count, length, visibility.get("tree_mask"))
    p = p if q_positions is None else q_positions.long()
    j = j if k_positions is None else k_positions[:length].long()
    distance = p[:, None, None] - j

    if rope is not None:
        q = rotate(q, rope.cos[p], rope.sin[p], rope.interleaved)
    q = q * (dim**-0.5 if scale is None else scale)

    def products(keys):
        keys = keys if rope is None else rotate(keys, rope.cos[j], rope.sin[j], rope.interleaved)
        return torch.einsum("ngrd,lgd->ngrl", q.unflatten(1, (kv_heads, -1)), keys).flatten(1, 2)

    scores = products(k)
    if exact is not None:
        scores = products(exact.k.to(dtype)).where(exact.read(count, visibility.get("tree_mask")), scores)
    if relative_kv is not None:
        table = relative_kv.keys.to(dtype).expand(-1, heads, -1)
        rows = distance.clamp(0, len(table) - 1).expand_as(scores)
        scores = scores + torch.einsum("nhd,thd->nht", q, table).gather(-1, rows)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[:, None] * distance.abs()).to(dtype)
    if relative_bias is not None:
        buckets = relative_bias.buckets.long()[distance[:, 0].clamp(0, len(relative_bias.buckets) - 1)]
        scores = scores + relative_bias.table.to(dtype)[buckets].transpose(1, 2)
    mask = visibility.get("mask")
    if mask is not None and mask.is_floating_point():
        scores = scores + mask.to(dtype)

    if floors is not None:
        (logits, first, end), keys = floors.split(1, -1), torch.arange(length)
        scores = scores.logaddexp(logits.to(dtype)).where((keys >= first) & (keys < end), scores)
    scores = scores.masked_fill(~seen_keys(count, heads, length, **visibility), -math.inf)
    sink = torch.full((heads,), -math.inf) if sink_logits is None else sink_logits
    scores = torch.cat([scores, sink.to(dtype).expand(count, heads)[..., None]], dim=-1)
    lse = scores.logsumexp(-1)
    return scores.softmax(-1).masked_fill(lse[..., None] == -math.inf, 0)[..., :length], lse, distance


def attention(q, k, v, *, dtype=torch.float64, **options):
    """Attend within one sequence: q [count, heads, dim], k and v [length, kv_heads, dim] -> (out, lse)."""
    w, lse, distance = weights(q, k, dtype=dtype, **options)
    both = w
    if (exact := options.get("exact")) is not None:
        read = exact.read(len(q), options.get("tree_mask"))
        both, v = torch.cat([w * ~read, w * read], -1), torch.cat([v, exact.v.to(v.dtype)])
    out = torch.einsum("ngrl,lgd->ngrd", both.unflatten(1, (v.shape[1], -1)), v.to(dtype)).flatten(1, 2)
    relative_kv = options.get("relative_kv")
    if relative_kv is not None and relative_kv.values is not None:
        table = relative_kv.values.to(dtype).expand(-1, q.shape[1], -1)
        rows = distance.clamp(0, len(table) - 1).expand_as(w)
        per_row = w.new_zeros(*w.shape[:2], len(table), dtype=torch.float64).scatter_add_(-1, rows, w.double())
        out = out + torch.einsum("nht,thd->nhd", per_row.to(dtype), table)
    return out, lse


def per_sequence(q, lengths, counts, options):
    """Yield each sequence's share of the packed queries and of a batch's options."""
    first = 0
    for row, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        tokens = slice(first, first + count)
        first += count
        own = {name: value for name, value in options.items() if value is not None}
        own.update({name: own[name][tokens] for name in PER_TOKEN_OPTIONS if name in own})
        if "mask" in own:
            own["mask"] = own["mask"].expand(*q.shape[:2], max(lengths))[tokens, :, :length]
        own.update({name: own[name][row] for name in ("k_positions", "exact") if name in own})
        if "alibi_slopes" in own and own["alibi_slopes"].ndim == 2:
            own["alibi_slopes"] = own["alibi_slopes"][row]
        yield q[tokens], own


def packed_attention(q, stored, counts, **options):
    """Attend over a ragged batch: `stored` holds each sequence's (k, v), `counts` its number of queries."""
    shares = per_sequence(q, [len(k) for k, _ in stored], counts, options)
    results = [attention(queries, k, v, **own) for (queries, own), (k, v) in zip(shares, stored, strict=True)]
    return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results])
