"""flash-attn 3's inference functions, in place of its `flash_attn_interface`. Tuning hints have no effect."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .flash import checks
from .flash.calls import Keys, Packed, Rotary, Scoring, Window, attend, by_head
from .flash.repeats import attend_as_before
from .native.backends import vet
from .native.formats import FLOAT_DTYPES
from .native.merge import merge_states

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
_AXES = "batch", "queries", "heads", "dim"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend with q `[batch, queries, heads, dim]` over k and v `[batch, keys, kv_heads, dim]`."""
    _refuse(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    packed, keys = _queries(q, None), Keys.of_batch(q, k, v)
    scores = Scoring(softmax_scale, causal, window_size, softcap, None, attention_chunk, _packed_qv(qv, q, v))
    out, lse = (x.unflatten(0, q.shape[:2]) for x in attend(packed, keys, scores))
    return (out, by_head(lse)) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`flash_attn_func` for qkv `[batch, tokens, 3, heads, dim]`, or `[batch, tokens, heads + 2 * kv_heads, dim]`."""
    if num_heads_q is None or (isinstance(qkv, Tensor) and qkv.ndim == 5):
        checks.floats("qkv without num_heads_q", qkv, qkv, batch=None, tokens=None, parts=3, heads=None, dim=None)
        q, k, v = qkv.unbind(2)
    else:
        heads = checks.floats("qkv", qkv, qkv, batch=None, tokens=None, heads=None, dim=None)[2]
        if not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
            raise checks.ArgumentError(f"num_heads_q is {num_heads_q}, but must leave pairs of qkv's {heads} heads")
        q, k, v = qkv.tensor_split((num_heads_q, (heads + num_heads_q) // 2), 2)
    options = softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    return flash_attn_func(q, k, v, *options, return_attn_probs=return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend over packed sequences, of which only the first `seqused_q` queries and `seqused_k` keys count."""
    _refuse(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    checks.ints("cu_seqlens_q", cu_seqlens_q, q, starts=None)
    packed, order = _queries(q, cu_seqlens_q), None
    checks.ints("cu_seqlens_k", cu_seqlens_k, q, starts=packed.batch + 1)
    keys, qv = Keys.of_packed(packed, k, v, cu_seqlens_k, seqused_k), _packed_qv(qv, q, v)
    if seqused_q is not None:  # the others go to the end, where the operator gives them zeros
        checks.ints("seqused_q", seqused_q, q, batch=packed.batch)
        keys = keys._replace(lengths=checks.bounded("seqused_q", seqused_q, cu_seqlens_q.diff(), keys.lengths))
        rows, places = packed.places()
        order = ((places < 0) | (places >= seqused_q[rows])).argsort(stable=True)
        packed, qv = (
            Packed(q[order], pad(seqused_q.cumsum(0, dtype=torch.int32), (1, 0))),
            qv if qv is None else qv[order],
        )
    results = attend(packed, keys, Scoring(softmax_scale, causal, window_size, softcap, None, attention_chunk, qv))
    out, lse = results if order is None else (torch.empty_like(x).index_copy(0, order, x) for x in results)
    return (out, by_head(lse)) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """As version 2's. With `cu_seqlens_q` the queries are packed, and with `cu_seqlens_k_new` the new tokens.

    With `return_softmax_lse` it returns the output, the LSE, and two empty tensors in place of the splits' results.
    """
    if (
        qv is rotary_cos is rotary_sin is rotary_seqlens is q_descale is k_descale is v_descale is None
        and cache_batch_idx is cache_leftpad is cu_seqlens_q is cu_seqlens_k_new is None
        and not (attention_chunk or return_softmax_lse)
    ):
        scoring = softmax_scale, causal, window_size, softcap
        if (out := attend_as_before(q, k_cache, v_cache, k, v, cache_seqlens, page_table, scoring)) is not None:
            return out
    _refuse(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    packed, new = _queries(q, cu_seqlens_q), None
    checks.caches(q, k_cache, v_cache, "k_cache", "v_cache", blocks=None, slots=None)
    places = cache_seqlens, cache_batch_idx, cache_leftpad, page_table
    keys = Keys.of_cache(packed, k_cache, v_cache, *places, "page_table")
    if k is not None or v is not None:
        leading = {"batch": packed.batch} if cu_seqlens_k_new is None else {}
        k, v = checks.new_tokens(q, k_cache, v_cache, k, v, cache_seqlens, **leading, tokens=None)
        if cu_seqlens_k_new is None:
            new = Packed.of_batch(k), v.flatten(0, 1)
        else:
            checks.ints("cu_seqlens_k_new", cu_seqlens_k_new, q, starts=packed.batch + 1)
            new = Packed(k, cu_seqlens_k_new), v
    if rotary_seqlens is not None:
        checks.ints("rotary_seqlens", rotary_seqlens, q, batch=packed.batch)
    scores = Scoring(softmax_scale, causal, window_size, softcap, None, attention_chunk, _packed_qv(qv, q, v_cache))
    out, lse = attend(packed, keys, scores, new, Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens))
    out = torch.unflatten(out, 0, q.shape[:-2])
    if not return_softmax_lse:
        return out
    return out, by_head(lse.unflatten(0, q.shape[:-2])), lse.new_empty(0), lse.new_empty(0)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Join `[splits, batch, queries, heads, dim]` by their LSEs `[splits, batch, queries, heads]`, into any `out`."""
    parts = checks.floats("out_partial", out_partial, out_partial, splits=None, **dict.fromkeys(_AXES))
    sizes = dict(zip(_AXES, parts[1:], strict=True))
    checks.floats("lse_partial", lse_partial, out_partial, splits=parts[0], **{name: sizes[name] for name in _AXES[:3]})
    if out is not None:
        checks.floats("out", out, out_partial, **sizes)
    dtype = out_dtype or (out_partial if out is None else out).dtype
    if dtype not in (FLOAT_DTYPES.values() if out is None else [out.dtype]):
        raise checks.ArgumentTypeError(
            f"out_dtype is {dtype}, but must be float32, float16 or bfloat16, and that of out"
        )
    vet(out_partial)
    joined, lse = merge_states(out_partial, lse_partial)
    return joined.to(dtype) if out is None else out.copy_(joined), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """These kernels plan each call themselves. The result is one int32 zero, which an engine can keep and pass on."""
    checks.ints("cache_seqlens", cache_seqlens, cache_seqlens, batch=None)
    return cache_seqlens.new_zeros(1)


def _refuse(**scales: Tensor | None) -> None:
    for name, scale in scales.items():
        if scale is not None:
            raise checks.ArgumentError(
                f"{name} is for fp8 tensors, which are not supported: KVCache has smaller formats"
            )


def _queries(q: Tensor, starts: Tensor | None) -> Packed:
    if starts is None:
        checks.floats("q", q, q, batch=None, queries=None, heads=None, dim=None)
        return Packed.of_batch(q)
    checks.floats("q", q, q, tokens=None, heads=None, dim=None)
    checks.ints("cu_seqlens_q", starts, q, starts=None)
    checks.token_starts("cu_seqlens_q", starts, len(q))
    return Packed(q, starts)


def _packed_qv(qv: Tensor | None, q: Tensor, v: Tensor) -> Tensor | None:
    if qv is None:
        return None
    names = ("batch", "queries", "heads") if q.ndim == 4 else ("tokens", "heads")
    checks.floats("qv", qv, q, **dict(zip(names, q.shape, strict=False)), dim=v.shape[-1])
    return qv.flatten(0, -3).to(q.dtype)
