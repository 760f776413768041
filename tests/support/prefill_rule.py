"""Sparse prefill's choice of tiles in plain PyTorch, and tokens that give it something to choose."""

import math

import torch

from tests.support import reference

TILE = 64
LOCAL = 512


def clustered(length, heads, kv_heads, head_dim):
    """Queries and keys that, like a text's, resemble their neighbours; each tile of keys has its own spread."""

    def tokens(count, spread):
        tiles = -(-length // TILE)
        centres, spreads = torch.randn(tiles, 1, count, head_dim), spread * torch.rand(tiles, 1, count, head_dim)
        return (centres + spreads * torch.randn(tiles, TILE, count, head_dim)).flatten(0, 1)[:length]

    return 2 * tokens(kv_heads, 0.5).repeat_interleave(heads // kv_heads, 1) + 0.5 * tokens(heads, 1), tokens(
        kv_heads, 1
    )


def skipped_tiles(q, k, sparse, *, softcap=None, alibi_slopes=None, window=None):
    """For each KV head, the tiles of `k` that are skipped by the 64 queries `q` at its end."""
    (length, kv_heads, head_dim), options = (
        k.shape,
        {"softcap": softcap, "alibi_slopes": alibi_slopes, "window": window},
    )
    first_key = max(length - window, 0) if window else 0
    begin = math.ceil(max(sparse.sink_tokens, first_key + 1) / TILE)
    tiles = range(begin, (length - TILE + 1 - max(sparse.local_tokens, LOCAL)) // TILE)
    if not tiles:
        return [[]] * kv_heads
    is_open = torch.isin(torch.arange(length) // TILE, torch.tensor(tiles))
    exact = reference.weights(q, k, mask=~is_open, **options)[1]

    keys = k[is_open].double().unflatten(0, (-1, TILE)).repeat_interleave(q.shape[1] // kv_heads, 2)
    scaled = q.double() * head_dim**-0.5
    estimates = torch.einsum("nhd,thd->nht", scaled, keys.mean(1))
    estimates += torch.einsum("nhd,thd->nht", scaled**2, keys.var(1, correction=0)) / 2
    if softcap:
        estimates = softcap * torch.tanh(estimates / softcap)
    if alibi_slopes is not None:
        distances = torch.arange(length - TILE, length)[:, None] - (torch.tensor(tiles) * TILE + TILE // 2)
        estimates -= alibi_slopes[:, None] * distances[:, None]
    shares = torch.cat([estimates + math.log(TILE), exact[..., None]], -1).softmax(-1)[..., :-1]
    weights, order = shares.unflatten(1, (kv_heads, -1)).mean((0, 2)).sort(stable=True)
    light = weights.cumsum(1) < 1 - sparse.prefill_mass
    return [sorted((own[chosen] + tiles.start).tolist()) for own, chosen in zip(order, light, strict=True)]
