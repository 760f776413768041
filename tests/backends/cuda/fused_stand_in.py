"""CPU kernels for the two attention operators that torch has on CUDA alone.

They keep the real ones' demands on their arguments, and their results have the shapes of torch's own meta kernels.
"""

import contextlib
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import torch
from torch.nn.attention import SDPBackend

from kvstore.native import fused

aten = torch.ops.aten


class FusedCall(NamedTuple):
    kernel: str
    queries: int | list[int]  # a list for a ragged call
    keys: int | list[int]
    causal: bool
    window: int = 0


def attention(q, k, v, causal, scale, left=None):
    """Causal queries are the last tokens of their keys."""
    assert len(k) >= (len(q) if causal else 1), "flash gives a query without keys an LSE of +inf"
    hidden = torch.full((len(q), len(k)), -torch.inf)
    mask = hidden.triu(len(k) - len(q) + 1 if causal else len(k))
    mask += hidden.tril(-len(q) if left is None else len(k) - len(q) - left - 1)
    with torch.autocast("cpu", enabled=False):
        k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhc,khc->hqk", q.float(), k) * scale + mask
        return torch.einsum("hqk,khc->qhc", scores.softmax(-1), v).to(q.dtype), scores.logsumexp(-1)


def require_aligned(*tensors):
    for x in tensors:
        assert x.dtype == tensors[0].dtype and x.stride(-1) == 1
        assert not any(size % 8 for size in (x.shape[-1], x.storage_offset(), *x.stride()[:-1]))


def flash(
    calls, q, k, v, q_starts, k_starts, most_q, most_k, dropout, causal, debug, *, scale, seqused_k=None, **window
):
    require_aligned(q, k, v)
    left = window.get("window_size_left")
    assert q.shape[-1] == k.shape[-1] == v.shape[-1] <= 256 and not dropout and scale > 0
    assert left is None or (causal and left >= 0 and window["window_size_right"] == 0)
    if q_starts is None:
        calls.append(FusedCall("flash", q.shape[1], k.shape[1], causal, 0 if left is None else left + 1))
        return [x[None] for x in attention(q[0], k[0], v[0], causal, scale, left)]
    assert all(x.dtype == torch.int32 and x.is_contiguous() for x in (q_starts, k_starts, seqused_k))
    counts, used = q_starts.diff().tolist(), seqused_k.tolist()
    calls.append(FusedCall("flash", counts, used, causal, 0 if left is None else left + 1))
    assert (most_q, most_k, len(q), len(k)) == (max(counts), max(used), q_starts[-1], k_starts[-1]) and most_q > 1
    keys = [
        [x[start:stop][:size] for x in (k, v)] for (start, stop), size in zip(pairwise(k_starts), used, strict=True)
    ]
    parts = [attention(own, *kv, causal, scale, left) for own, kv in zip(q.split(counts), keys, strict=True)]
    return [torch.cat(results, dim) for dim, results in enumerate(zip(*parts, strict=True))]


def cudnn(calls, q, k, v, bias, wants_lse, dropout=0.0, causal=False, *, scale):
    require_aligned(q, k, v)
    assert bias is None and wants_lse and not dropout and (q.shape[2] == k.shape[2] or not causal)
    calls.append(FusedCall("cudnn", q.shape[2], k.shape[2], causal))
    out, lse = attention(*(x[0].transpose(0, 1) for x in (q, k, v)), causal, scale)
    return out.transpose(0, 1)[None], lse[None, ..., None]


def choice(q, k, v, **_):
    return (SDPBackend.MATH if q.shape[-1] % 8 or v.shape[-1] % 8 else SDPBackend.CUDNN_ATTENTION).value


@contextlib.contextmanager
def active(device_type="cpu"):
    """Gives tensors of that kind of device fused attention, in any dtype. The list gets each call."""
    calls = []

    def kernel(op, stand_in):
        def run(*args, **kwargs):
            results = stand_in(calls, *args, **kwargs)
            meta_args, meta_kwargs = torch.utils._pytree.tree_map_only(
                torch.Tensor, lambda x: x.to("meta"), (args, kwargs)
            )
            expected = op(*meta_args, **meta_kwargs)
            assert [x.shape for x in results] == [x.shape for x in expected[:2]]
            return *results, *(torch.empty(0) if isinstance(x, torch.Tensor) else x for x in expected[2:])

        return run

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(fused, "has_flash", lambda q: q.device.type == device_type),
        mock.patch.object(torch, "_fused_sdp_choice", choice),
    ):
        for op, stand_in in ((aten._flash_attention_forward, flash), (aten._scaled_dot_product_cudnn_attention, cudnn)):
            library.impl(op.default, kernel(op.default, stand_in), "CPU")
        yield calls
