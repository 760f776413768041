"""FlashInfer's paged decode on tensor cores. Running this module builds its kernels, which it then keeps."""

import functools
from collections.abc import Callable

import torch

PAGE_TOKENS = 32
WORKSPACE_BYTES = 256 << 20


def decode_calls(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layers: int) -> list[Callable[[], torch.Tensor]]:
    """A call for each layer, in which every query [batch, heads, dim] has its own copy of the tokens."""
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    (batch, heads, head_dim), pages = q.shape, len(k) // PAGE_TOKENS
    paged = torch.stack([x.bfloat16().unflatten(0, (pages, -1)).transpose(1, 2) for x in (k, v)], 1)
    pools = [paged.repeat(batch, 1, 1, 1, 1).to(k.dtype) for _ in range(layers)]
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=q.device)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True, backend="fa2")
    ids = torch.arange(batch * pages + 1, dtype=torch.int32, device=q.device)
    tables = ids[::pages].contiguous(), ids[:-1], torch.full_like(ids[:batch], PAGE_TOKENS)
    wrapper.plan(*tables, heads, k.shape[1], head_dim, PAGE_TOKENS, q_data_type=q.dtype, kv_data_type=k.dtype)
    return [functools.partial(wrapper.run, q, pool) for pool in pools]


if __name__ == "__main__":
    query, keys = (torch.zeros(size, 128, dtype=torch.bfloat16, device="cuda") for size in (32, 8 * PAGE_TOKENS))
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        tokens = keys.view(PAGE_TOKENS, 8, -1).to(dtype)
        decode_calls(query[None], tokens, tokens, 1)[0]()
