"""Calls of the flash-attn drop-in, and what flash-attn's own rules say that they give."""

import itertools
from dataclasses import dataclass

import torch

from tests.support import reference
from tests.support.accuracy import largest_error

# The grid on which flash-attn tests itself.
HEAD_DIMS = (32, 59, 64, 80, 128, 256)
KV_HEADS = (6, 3, 1)
LENGTHS = ((1, 128), (1, 339), (3, 1024), (64, 800), (64, 256), (3, 799), (64, 2048), (16, 20000), (128, 128))
HEADS, BATCH = 6, 2


@dataclass(frozen=True)
class Features:
    layout: str = "plain"
    append: str = "none"
    causal: bool = False
    window: bool = False
    alibi: bool = False


LAYOUTS = ("plain", "leftpad", "batch index", "leftpad, batch index", "paged")
APPENDS = ("none", "plain", "rotary", "rotary, interleaved", "rotary, partial", "rotary, interleaved, partial")
FEATURES = [Features(*values) for values in itertools.product(LAYOUTS, APPENDS, *[(False, True)] * 3)]


def one_of(low, high, shape=()):
    values = torch.randint(low, high + 1, shape, dtype=torch.int32)
    return values if shape else values.item()


def random_call(head_dim, kv_heads, queries, slots, features, dtype):
    """Keyword arguments of `flash_attn_with_kvcache`."""
    call = {"q": torch.randn(BATCH, queries, HEADS, head_dim).to(dtype), "causal": features.causal}
    rows = (BATCH, slots)
    if features.layout == "paged":
        page = (256, 16, 7)[one_of(0, 2)]
        rows = (BATCH * -(-slots // page) + 3, page)
        call["block_table"] = torch.randperm(rows[0], dtype=torch.int32)[3:].view(BATCH, -1)
    if "batch index" in features.layout:
        rows = (BATCH + 1, slots)
        call["cache_batch_idx"] = torch.randperm(BATCH + 1, dtype=torch.int32)[:BATCH]
    call["k_cache"], call["v_cache"] = torch.randn(2, *rows, kv_heads, head_dim).to(dtype)

    new = 0 if features.append == "none" else (queries, one_of(1, queries))[one_of(0, 1)]
    call["cache_seqlens"] = one_of(0 if new else 1, slots - new, (BATCH,))
    if new:
        call["k"], call["v"] = torch.randn(2, BATCH, new, kv_heads, head_dim).to(dtype)
    if "rotary" in features.append:
        angles = 2 * torch.pi * torch.rand(slots + queries, head_dim // (4 if "partial" in features.append else 2))
        call.update(rotary_cos=angles.cos().to(dtype), rotary_sin=angles.sin().to(dtype))
        call["rotary_interleaved"] = "interleaved" in features.append
    if "leftpad" in features.layout:
        call["cache_leftpad"] = (torch.rand(BATCH) * call["cache_seqlens"]).int()
    if features.window:
        call["window_size"] = (one_of(0, slots - 1), one_of(0, slots - 1))
    if features.alibi:
        call["alibi_slopes"] = 0.3 * torch.rand(BATCH, HEADS)
    return call


def sequence_attention(q, k, v, row, call, dtype):
    """flash-attn's rules for one sequence whose padding has been cut off."""
    p, j = reference.positions(len(q), len(k))
    left, right = call.get("window_size", (-1, -1))
    right = 0 if call.get("causal") else right
    seen = ((j >= p[:, None] - left) | (left < 0)) & ((j <= p[:, None] + right) | (right < 0))
    slopes = call.get("alibi_slopes")
    slopes = slopes[row] if slopes is not None and slopes.ndim == 2 else slopes
    modifiers = {"scale": call.get("softmax_scale"), "softcap": call.get("softcap"), "alibi_slopes": slopes}
    return reference.attention(q, k, v, dtype=dtype, causal=False, mask=seen[:, None], **modifiers)


def assert_matches(out, lse, sequences, call):
    """Hold packed results to flash-attn's tolerance. `sequences` holds each one's (q, k, v)."""

    def packed(dtype):
        results = [sequence_attention(*sequence, row, call, dtype) for row, sequence in enumerate(sequences)]
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    exact, plain = packed(torch.float64), packed(out.dtype)
    factor = 5 if "alibi_slopes" in call else 3
    assert out.shape == exact[0].shape
    assert largest_error(out, exact[0]) <= factor * largest_error(plain[0], exact[0]) + 1e-5
    seen = exact[1].isfinite()
    assert torch.equal(lse == torch.inf, ~seen)
    assert largest_error(lse[seen], exact[1][seen]) <= factor * largest_error(plain[1][seen], exact[1][seen]) + 1e-5


def rotated(x, slots, call):
    if "rotary_cos" not in call:
        return x
    tables = call["rotary_cos"][slots], call["rotary_sin"][slots]
    return reference.rotate(x.float(), *tables, call.get("rotary_interleaved", True)).to(x.dtype)


def check_with_kvcache(function, call):
    """Call `function` and assert its results, and that the caches gained the new tokens and nothing else."""
    q, lengths = call["q"], call["cache_seqlens"].tolist()
    k_cache, v_cache = call["k_cache"].clone(), call["v_cache"].clone()
    out, lse = function(**call, return_softmax_lse=True)
    assert (out.dtype, lse.dtype, lse.shape) == (q.dtype, torch.float32, (len(q), q.shape[2], q.shape[1]))
    assert call["cache_seqlens"].tolist() == lengths

    sequences, page = [], k_cache.shape[1]
    table = call.get("block_table", call.get("cache_batch_idx", torch.arange(len(q)))[:, None])
    advances = call.get("causal", False) or tuple(call.get("window_size", (-1, -1))) != (-1, -1)
    for row, length in enumerate(lengths):
        slots = torch.arange(length + (call["k"].shape[1] if "k" in call else 0))
        if "k" in call:
            new = table[row, slots[length:] // page], slots[length:] % page
            k_cache[new], v_cache[new] = rotated(call["k"][row], slots[length:], call), call["v"][row]
        slots = slots[call["cache_leftpad"][row] :] if "cache_leftpad" in call else slots
        used = table[row, slots // page], slots % page
        queries = rotated(q[row], length + advances * torch.arange(q.shape[1]), call)
        sequences.append((queries, call["k_cache"][used], call["v_cache"][used]))
    if "rotary_cos" in call:
        torch.testing.assert_close(call["k_cache"], k_cache)
    else:
        assert torch.equal(call["k_cache"], k_cache)
    assert torch.equal(call["v_cache"], v_cache)
    assert_matches(out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1), sequences, call)
