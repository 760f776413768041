"""torch's own fused attention kernels, which alone give the LSE that joins their results.

Tensors are [tokens, heads, dim]. Causal queries are the last tokens of their keys, and each sees at least one key.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

# On an H100 cuDNN is 1.7 times as fast as flash, but first plans each new shape, which takes as long as a short prompt
# does. So it gets only numbers of queries and of keys that are powers of two, from this one on.
FEWEST_PLANNED = 2048
_LARGEST_HEAD_DIM = 256
_ALIGNMENT = 8  # channels: flash reads 16 bytes at a time

_aten = torch.ops.aten

Result = tuple[Tensor, Tensor]  # the output, and the LSE [tokens, heads]


def has_flash(q: Tensor) -> bool:
    """Whether torch has flash attention for the device and the dtype of `q`."""
    return (
        q.is_cuda
        and torch.version.cuda is not None
        and q.dtype in (torch.float16, torch.bfloat16)
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(q.device) >= (8, 0)
    )


def can_fuse(q: Tensor, v_head_dim: int, scale: float) -> bool:
    """Those kernels scale a row's maximum after they have found it, so the scale must be positive."""
    fits = max(q.shape[2], v_head_dim) <= _LARGEST_HEAD_DIM and 0 < scale < torch.finfo(torch.float32).max
    return fits and has_flash(q) and torch.backends.cuda.flash_sdp_enabled()


def spans_of(start: int, stop: int, most: int, planned: bool) -> Iterator[tuple[int, int]]:
    """Cut a range into spans of at most `most`. If `planned`, all but a short last one have a size for cuDNN."""
    while start < stop:
        size = min(stop - start, most)
        if planned and size >= FEWEST_PLANNED:
            size = 1 << (size.bit_length() - 1)
        yield start, start + size
        start += size


def fused_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, window: int = 0) -> Result:
    """Attention for one sequence. A `window` needs `causal`."""
    is_planned = all(len(x) >= FEWEST_PLANNED and len(x).bit_count() == 1 for x in (q, k))
    if is_planned and not window and (len(q) == len(k) or not causal):
        query, key, value = (_aligned(x, x.shape[2]).transpose(0, 1)[None] for x in (q, k, v))
        choice = torch._fused_sdp_choice(query, key, value, is_causal=causal, scale=scale, enable_gqa=True)
        if choice == SDPBackend.CUDNN_ATTENTION.value:
            cudnn = _aten._scaled_dot_product_cudnn_attention
            out, lse = cudnn(query, key, value, None, True, 0.0, causal, scale=scale)[:2]
            return out[0].transpose(0, 1), lse.reshape(-1, len(q)).T
    out, lse = _flash(q[None], k[None], v[None], (None, None, len(q), len(k)), None, causal, scale, window)
    return out[0], lse[0].T


def ragged_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, most: tuple[int, int], scale: float, window: int = 0
) -> Result:
    """Causal attention for several sequences, of which the longest has the `most` queries, and keys.

    `bounds` is int32 [3, batch + 1]: where each one's queries start, where its keys start, and how many keys it has.
    """
    out, lse = _flash(q, k, v, (bounds[0], bounds[1], *most), bounds[2, :-1], True, scale, window)
    return out, lse.T


def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sizes: tuple[object, ...],
    used: Tensor | None,
    causal: bool,
    scale: float,
    window: int,
) -> Result:
    channels = max(q.shape[-1], v.shape[-1])
    tensors = [_aligned(x, channels + -channels % _ALIGNMENT) for x in (q, k, v)]
    reach = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    out, lse = _aten._flash_attention_forward(
        *tensors, *sizes, 0.0, causal, False, scale=scale, seqused_k=used, **reach
    )[:2]
    return out[..., : v.shape[-1]], lse


def _aligned(x: Tensor, channels: int) -> Tensor:
    """`x` with zeros up to `channels`, in rows that start at multiples of 16 bytes. The kernels do not check that."""
    x = pad(x, (0, channels - x.shape[-1])) if x.shape[-1] < channels else x
    is_aligned = x.stride(-1) == 1 and not any(step % _ALIGNMENT for step in (x.storage_offset(), *x.stride()[:-1]))
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)
