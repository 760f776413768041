"""torch's own fused attention kernels, which alone give the LSE that joins their results."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

_aten = torch.ops.aten


def fused_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor] | None:
    """Return the output and the LSE, for tensors [tokens, heads, dim], from the kernel that SDPA would choose.

    None if that is no fused one. With `causal` there must be as many keys as queries.
    """
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    choice = torch._fused_sdp_choice(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
    if choice == SDPBackend.CUDNN_ATTENTION.value:
        out, lse = _aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)[:2]
    elif choice == SDPBackend.FLASH_ATTENTION.value:
        flash = _aten._scaled_dot_product_flash_attention
        flash = flash if q.is_cuda else _aten._scaled_dot_product_flash_attention_for_cpu
        out, lse = flash(q, k, v, 0.0, causal, scale=scale)[:2]
    else:
        return None
    return out[0].transpose(0, 1), lse.reshape(q.shape[1:3]).T
