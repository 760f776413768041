"""flash-attn 2.8's inference functions, on the caller's own tensors.

Every cache is handed to the operators as a pool, without a copy: one without paging has a single block per sequence.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import LONGEST_SEQUENCE
from ..native.backends import vet
from ..native.operators import call
from . import checks

_UNPAGED_NOTE = "without paging, a block is one row of the keys, and any cache_batch_idx takes the place of block_table"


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
    window_size: Sequence[int] | Tensor = (-1, -1),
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
    batch, queries, heads, _ = checks.floats("q", q, q, batch=None, queries=None, heads=None, dim=None)
    checks.caches(q, k_cache, v_cache, "k_cache", "v_cache", blocks=None, slots=None)
    vet(q)
    window, lookahead = _reach(window_size)
    slopes = checks.modifiers(q, batch, softmax_scale, softcap, alibi_slopes)
    table = _table(q, block_table, cache_batch_idx, cache_leftpad)
    lengths = _lengths(q, cache_seqlens, table.shape[1] * k_cache.shape[1])

    if k is not None or v is not None:
        if k is None or v is None or cache_seqlens is None:
            raise checks.ArgumentError("k, v and cache_seqlens must all be given to append tokens")
        first_new, lengths = lengths, lengths + checks.new_tokens(q, k_cache, v_cache, k, v)
    if rotary_cos is not None or rotary_sin is not None:
        if k is None:
            raise checks.ArgumentError("rotary_cos and rotary_sin need k and v")
        cos, sin = checks.rotary_tables(q, rotary_cos, rotary_sin)
        # Queries that are neither causal nor windowed all stand at the first new slot.
        stride = 1 if causal else min(1, window + lookahead + 1)
        last = first_new + max(k.shape[1] - 1, (queries - 1) * stride)
        lengths = checks.bounded("the last slot that rotary_cos must cover", last, len(cos) - 1, lengths)
        q = _rotate(q, cos, sin, first_new, stride, rotary_interleaved)
        k = _rotate(k, cos, sin, first_new, 1, rotary_interleaved)
    if cache_leftpad is not None:
        lengths = checks.bounded("cache_leftpad", cache_leftpad, lengths, lengths)

    try:
        if k is not None and v is not None:
            _append(k_cache, v_cache, k, v, table, lengths)
        out, lse = call(
            torch.ops.kvstore.attend.default,
            q.flatten(0, 1),
            k_cache,
            v_cache,
            table,
            lengths,
            _token_starts(q),
            causal=bool(causal),
            window=window,
            lookahead=lookahead,
            first_keys=cache_leftpad,
            scale=softmax_scale,
            softcap=softcap,
            alibi_slopes=slopes,
        )
    except ValueError as error:
        raise _refused(error, table.shape[1], k_cache.shape[1], block_table is not None) from None
    out = out.view(batch, queries, heads, v_cache.shape[-1])
    return (out, _flash_lse(lse.view(batch, queries, heads))) if return_softmax_lse else out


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
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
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
    if dropout_p != 0:
        raise checks.ArgumentError(f"dropout_p is {dropout_p}, but must be 0: kvstore is for inference only")
    checks.floats("q", q, q, tokens=None, heads=None, dim=None)
    (starts,) = checks.ints("cu_seqlens_q", cu_seqlens_q, q, starts=None)
    checks.ints("cu_seqlens_k", cu_seqlens_k, q, starts=starts)
    vet(q)
    window, lookahead = _reach(window_size)
    slopes = checks.modifiers(q, starts - 1, softmax_scale, softcap, alibi_slopes)

    if block_table is not None:
        checks.caches(q, k, v, "k", "v", pages=None, page=None)
        first_keys, lengths = None, cu_seqlens_k.diff()
    else:
        # All sequences share one block, in which each sees the ones before it as left padding.
        checks.caches(q, k, v, "k", "v", keys=None)
        first_keys, lengths = cu_seqlens_k[:-1], cu_seqlens_k[1:]
        lengths = checks.bounded("cu_seqlens_k[1:]", lengths, len(k), lengths)
        lengths = checks.bounded("cu_seqlens_k", first_keys, cu_seqlens_k[1:], lengths)
        k, v = (x[None] if len(x) else x.new_zeros(1, 1, *x.shape[1:]) for x in (k, v))
        block_table = lengths.new_zeros(starts - 1, 1)

    try:
        out, lse = call(
            torch.ops.kvstore.attend.default,
            q,
            k,
            v,
            block_table,
            lengths,
            cu_seqlens_q,
            causal=bool(causal),
            window=window,
            lookahead=lookahead,
            first_keys=first_keys,
            scale=softmax_scale,
            softcap=softcap,
            alibi_slopes=slopes,
        )
    except ValueError as error:
        raise _refused(error, block_table.shape[1], k.shape[1], first_keys is None) from None
    return (out, _flash_lse(lse), q.new_empty(0)) if return_attn_probs else out


def _refused(error: ValueError, pages: int, page_slots: int, paged: bool) -> checks.ArgumentError:
    """An operator's error, with what its names stand for in this call."""
    if paged:
        return checks.ArgumentError(f"{error} (a row of block_table has {pages} pages of {page_slots} slots)")
    return checks.ArgumentError(f"{error} ({_UNPAGED_NOTE})")


def _reach(window_size: Sequence[int] | Tensor) -> tuple[int, int]:
    """The operator's `window`, which counts the query and is 0 for none, and its `lookahead`."""
    if len(window_size) != 2:
        raise checks.ArgumentError(f"window_size is {window_size}, but must be (left, right)")
    left, right = (max(-1, min(int(side), LONGEST_SEQUENCE - 1)) for side in window_size)
    return left + 1, right


def _table(q: Tensor, block_table: Tensor | None, rows: Tensor | None, leftpad: Tensor | None) -> Tensor:
    if block_table is not None:
        if rows is not None or leftpad is not None:
            raise checks.ArgumentError("block_table cannot be combined with cache_batch_idx or cache_leftpad")
        checks.ints("block_table", block_table, q, batch=len(q), pages=None)
        return block_table
    if leftpad is not None:
        checks.ints("cache_leftpad", leftpad, q, batch=len(q))
    if rows is None:
        return torch.arange(len(q), dtype=torch.int32, device=q.device)[:, None]
    checks.ints("cache_batch_idx", rows, q, batch=len(q))
    return rows[:, None]


def _lengths(q: Tensor, cache_seqlens: int | Tensor | None, capacity: int) -> Tensor:
    if isinstance(cache_seqlens, Tensor):
        checks.ints("cache_seqlens", cache_seqlens, q, batch=len(q))
        return cache_seqlens
    length = capacity if cache_seqlens is None else cache_seqlens
    if not 0 <= length <= capacity:
        raise checks.ArgumentError(
            f"cache_seqlens is {length}, but must be from 0 to the {capacity} slots of a sequence"
        )
    return q.new_full((len(q),), length, dtype=torch.int32)


def _token_starts(x: Tensor) -> Tensor:
    return torch.arange(x.shape[0] + 1, dtype=torch.int32, device=x.device) * x.shape[1]


def _append(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor) -> None:
    # Two calls, since the caches may be views of one tensor, which a compiled call that wrote both would copy.
    # Each checks every page that attention is about to read, so a bad one stops the append before it starts.
    update, step = torch.ops.kvstore.update.default, (table, lengths, _token_starts(k))
    call(update, k_cache, None, k.detach().flatten(0, 1), None, *step, check_history=True)
    call(update, None, v_cache, None, v.detach().flatten(0, 1), *step, check_history=True)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, first_slots: Tensor, stride: int, interleaved: bool) -> Tensor:
    """Turn token `i` of x `[batch, tokens, heads, dim]` by the angles of slot `first_slots + i * stride`."""
    slots = (first_slots[:, None] + stride * torch.arange(x.shape[1], device=x.device)).clamp(0, len(cos) - 1)
    cos, sin, pairs = cos[slots, None].float(), sin[slots, None].float(), cos.shape[1]
    axis = -1 if interleaved else -2
    a, b = x[..., : 2 * pairs].float().unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * pairs :]], -1)


def _flash_lse(lse: Tensor) -> Tensor:
    """Heads before queries, and +inf for a query that sees no key."""
    return lse.masked_fill(lse == -torch.inf, torch.inf).transpose(-1, -2).contiguous()
