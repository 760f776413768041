"""`flash_attn_with_kvcache` for shapes that have come before.

An engine makes the same call in every layer and step, and on a short sequence the checks and index tensors cost more
than attention does. So they are made once for each set of shapes. That is for the CPU: a CUDA graph would keep the
addresses of the index tensors, and replays no Python anyway.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..native.operators import call
from . import checks
from .calls import Keys, Packed, Scoring, Window

_MOST_PLANS = 1024  # a few for each batch size
_UPDATE, _ATTEND = torch.ops.kvstore.update.default, torch.ops.kvstore.attend.default
_DEFAULTS = {"causal": True, "window": 0, "lookahead": -1, "scale": None, "softcap": 0.0}  # in `attend`


class _Repeat(NamedTuple):
    rows: Tensor  # the block table of a cache without pages
    query_starts: Tensor
    new_starts: Tensor
    new_counts: Tensor
    out_shape: tuple[int, ...]
    options: dict[str, Any]  # the operator's, without its defaults: each argument given costs time


_plans: dict[tuple[Any, ...], _Repeat] = {}


def _plan(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any, seqlens: Tensor, scores: Scoring) -> _Repeat:
    """Check what the operators would not, or only after the append."""
    batch, queries, heads, _ = checks.floats("q", q, q, batch=None, queries=None, heads=None, dim=None)
    checks.caches(q, k_cache, v_cache, "k_cache", "v_cache", blocks=None, slots=None)
    checks.modifiers(q, batch, scores.softmax_scale, scores.softcap, None)
    packed = new = Packed.of_batch(q)
    if k is not None or v is not None:
        new = Packed.of_batch(checks.new_tokens(q, k_cache, v_cache, k, v, seqlens, batch=batch, tokens=None)[0])
    rows = Keys.of_cache(packed, k_cache, v_cache, seqlens, None, None, None, "").table
    shape = batch, queries, heads, v_cache.shape[3]
    options = {name: value for name, value in scores.options().items() if value != _DEFAULTS[name]}
    return _Repeat(rows, packed.starts, new.starts, new.starts.diff(), shape, options)


def attend_as_before(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Any,
    v: Any,
    seqlens: Any,
    table: Tensor | None,
    scoring: tuple[float | None, bool, Window, float],
) -> Tensor | None:
    """Append and attend. `None` leaves the call to the general route, which also names what is wrong with it."""
    if type(q) is not Tensor or type(seqlens) is not Tensor or torch.compiler.is_compiling() or not q.is_cpu:
        return None
    try:
        if k is not None and (k.requires_grad or v.requires_grad):
            return None
        new_shapes = None if k is None and v is None else (k.shape, v.shape)
        key = q.shape, q.dtype, k_cache.shape, v_cache.shape, new_shapes, seqlens.shape, seqlens.dtype, scoring
        if (plan := _plans.get(key)) is None:
            if any(isinstance(each, Tensor) for each in (*scoring, *scoring[2])):  # its value could change
                return None
            if len(_plans) >= _MOST_PLANS:
                _plans.clear()
            plan = _plans[key] = _plan(q, k_cache, v_cache, k, v, seqlens, Scoring(*scoring))
        rows, query_starts, new_starts, new_counts, out_shape, options = plan
        table = rows if table is None else table
        if k is not None:
            seqlens = seqlens + new_counts
            k, v = k.flatten(0, 1), v.flatten(0, 1)
            call(_UPDATE, k_cache, v_cache, k, v, table, seqlens, new_starts, check_history=True)
        out, _ = call(_ATTEND, q.flatten(0, 1), k_cache, v_cache, table, seqlens, query_starts, **options)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None
    return out.view(*out_shape)
