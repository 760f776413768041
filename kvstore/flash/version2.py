"""flash-attn 2.8's inference functions."""

import torch
from torch import Tensor

from . import checks
from .calls import Keys, Packed, Rotary, Scoring, Window, attend, by_head
from .repeats import attend_as_before

Result = Tensor | tuple[Tensor, Tensor, Tensor]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Append `k` and `v` to the caches in place, if given, and attend over the caches.

    Args:
        q: `[batch, queries, heads, dim]`.
        k_cache, v_cache: `[batch, slots, kv_heads, dim]`, or `[pages, page, kv_heads, dim]` with `block_table`.
        k, v: `[batch, new tokens, kv_heads, dim]`.
        rotary_cos, rotary_sin: `[slots, rotary_dim / 2]`, applied to `q` and `k`.
        cache_seqlens: int32 `[batch]` or an int: slots in use before the append. `None` is the whole cache.
        cache_batch_idx, cache_leftpad: int32 `[batch]`: each sequence's row of the caches, and its first slot.
        block_table: int32 `[batch, pages]`.
        window_size: keys seen to the left and to the right of a query; negative is all of them.
        alibi_slopes: `[heads]` or `[batch, heads]`.
        num_splits: a tuning hint for flash-attn's kernels. These split the keys by length alone.

    Returns:
        The output `[batch, queries, heads, dim]`, and with `return_softmax_lse` the LSE `[batch, heads, queries]`.
    """
    if rotary_cos is rotary_sin is cache_batch_idx is cache_leftpad is alibi_slopes is None and not return_softmax_lse:
        scoring = softmax_scale, causal, window_size, softcap
        if (out := attend_as_before(q, k_cache, v_cache, k, v, cache_seqlens, block_table, scoring)) is not None:
            return out
    batch, queries, _, _ = checks.floats("q", q, q, batch=None, queries=None, heads=None, dim=None)
    checks.caches(q, k_cache, v_cache, "k_cache", "v_cache", blocks=None, slots=None)
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise checks.ArgumentError("block_table cannot be combined with cache_batch_idx or cache_leftpad")
    packed, new = Packed.of_batch(q), None
    places = cache_seqlens, cache_batch_idx, cache_leftpad, block_table
    keys = Keys.of_cache(packed, k_cache, v_cache, *places, "block_table")
    if k is not None or v is not None:
        k, v = checks.new_tokens(q, k_cache, v_cache, k, v, cache_seqlens, batch=batch, tokens=None)
        new = Packed.of_batch(k), v.flatten(0, 1)
    scores = Scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    out, lse = attend(packed, keys, scores, new, Rotary(rotary_cos, rotary_sin, rotary_interleaved))
    out = torch.unflatten(out, 0, (batch, queries))
    return (out, _flash_lse(lse.unflatten(0, (batch, queries)))) if return_softmax_lse else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """Attend over packed sequences of different lengths.

    Args:
        q: `[tokens, heads, dim]`.
        k, v: `[keys, kv_heads, dim]`, or `[pages, page, kv_heads, dim]` with `block_table`.
        cu_seqlens_q, cu_seqlens_k: int32 `[batch + 1]`: where each sequence starts.
        max_seqlen_q, max_seqlen_k, deterministic: these size flash-attn's launches and order its backward pass.
            The result does not depend on them.

    Returns:
        The output `[tokens, heads, dim]`. With `return_attn_probs` also the LSE `[heads, tokens]` and an empty tensor,
        as flash-attn gives without dropout.
    """
    _refuse_dropout(dropout_p)
    checks.floats("q", q, q, tokens=None, heads=None, dim=None)
    (starts,) = checks.ints("cu_seqlens_q", cu_seqlens_q, q, starts=None)
    checks.ints("cu_seqlens_k", cu_seqlens_k, q, starts=starts)
    packed = Packed(q, cu_seqlens_q)
    if block_table is None:
        keys = Keys.of_packed(packed, k, v, cu_seqlens_k)
    else:
        checks.caches(q, k, v, "k", "v", pages=None, page=None)
        keys = Keys.of_cache(packed, k, v, cu_seqlens_k.diff(), None, None, block_table, "block_table")
    out, lse = attend(packed, keys, Scoring(softmax_scale, causal, window_size, softcap, alibi_slopes))
    return (out, _flash_lse(lse), q.new_empty(0)) if return_attn_probs else out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Attend with q `[batch, queries, heads, dim]` over k and v `[batch, keys, kv_heads, dim]`."""
    _refuse_dropout(dropout_p)
    checks.floats("q", q, q, batch=None, queries=None, heads=None, dim=None)
    scores = Scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    out, lse = (x.unflatten(0, q.shape[:2]) for x in attend(Packed.of_batch(q), Keys.of_batch(q, k, v), scores))
    return (out, _flash_lse(lse), q.new_empty(0)) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_func` for qkv `[batch, tokens, 3, heads, dim]`."""
    checks.floats("qkv", qkv, qkv, batch=None, tokens=None, parts=3, heads=None, dim=None)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_func` for kv `[batch, keys, 2, kv_heads, dim]`."""
    checks.floats("kv", kv, kv, batch=None, keys=None, parts=2, kv_heads=None, dim=None)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, kv[:, :, 0], kv[:, :, 1], *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_varlen_func` for qkv `[tokens, 3, heads, dim]`."""
    checks.floats("qkv", qkv, qkv, tokens=None, parts=3, heads=None, dim=None)
    checks.ints("cu_seqlens", cu_seqlens, qkv, starts=None)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_varlen_func` for kv `[keys, 2, kv_heads, dim]`."""
    checks.floats("kv", kv, kv, keys=None, parts=2, kv_heads=None, dim=None)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def _refuse_dropout(dropout_p: float) -> None:
    if dropout_p != 0:
        raise checks.ArgumentError(f"dropout_p is {dropout_p}, but must be 0: kvstore is for inference only")


def _flash_lse(lse: Tensor) -> Tensor:
    """This version has +inf for a query that sees no key."""
    return by_head(lse.masked_fill(lse == -torch.inf, torch.inf))
