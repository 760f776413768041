"""`torch.ops.kvstore` under an engine that manages its own blocks."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import kvstore

BLOCKS, BLOCK_SIZE, HEADS, KV_HEADS, HEAD_DIM = 128, 32, 8, 2, 64
ops = torch.ops.kvstore


def ints(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def report(name: str, out: Tensor, expected: Tensor, limit: float) -> None:
    error = float((out - expected).norm() / expected.norm())
    print(f"{name:<28} differs from SDPA by {error:.1e}")
    if not error <= limit:
        raise SystemExit(f"that is more than {limit}")


def main() -> None:
    torch.manual_seed(0)
    lengths = [2000, 700]
    k, v = torch.randn(2, sum(lengths), KV_HEADS, HEAD_DIM)
    q = torch.randn(len(lengths), HEADS, HEAD_DIM)
    # Give each query head a key that stands out, as real text does, for retrieval to find.
    k[[100, 300, 500, 600, 2100, 2200, 2300, 2400]] = 2 * q.view(2, KV_HEADS, 4, HEAD_DIM).transpose(1, 2).flatten(0, 1)
    expected = torch.stack(
        [
            scaled_dot_product_attention(query[:, None], ks.transpose(0, 1), vs.transpose(0, 1), enable_gqa=True)[:, 0]
            for query, ks, vs in zip(q, k.split(lengths), v.split(lengths), strict=True)
        ]
    )

    # A step is three int32 tensors: each sequence's blocks, in any order; its length, counting the step's own
    # tokens; and where those tokens start among the packed ones.
    block_table = torch.randperm(BLOCKS, dtype=torch.int32).view(len(lengths), -1)
    prefill = (block_table, ints(lengths), ints([0, lengths[0], sum(lengths)]))
    decode = (block_table, ints(lengths), ints([0, 1, 2]))

    # A float pool is any tensor [blocks, block_size, kv_heads, head_dim].
    k_pool, v_pool = torch.empty(2, BLOCKS, BLOCK_SIZE, KV_HEADS, HEAD_DIM)
    ops.update(k_pool, v_pool, k, v, *prefill)
    out, _ = ops.attend(q, k_pool, v_pool, *decode)
    report("float32", out, expected, 1e-5)

    # Quantized pools and summaries are opaque bytes, so let a KVCache allocate them.
    sparse = kvstore.Sparse(selector="sketch", dense_layers=0)
    owner = kvstore.KVCache(1, KV_HEADS, HEAD_DIM, kv_dtype="q8_0", max_tokens=BLOCKS * BLOCK_SIZE, sparse=sparse)
    k_pool, v_pool, summaries = owner.storage(0)
    formats = {"k_format": "q8_0", "v_format": "q8_0"}
    ops.update(k_pool, v_pool, k, v, *prefill, **formats, summaries=summaries, selector="sketch")
    out, _ = ops.attend(q, k_pool, v_pool, *decode, **formats, v_head_dim=HEAD_DIM)
    report("q8_0", out, expected, 0.02)

    visible = ops.select(q, k_pool, summaries, *decode, "sketch", KV_HEADS, budget=400, width=400, k_format="q8_0")
    out, _ = ops.attend(q, k_pool, v_pool, *decode, **formats, v_head_dim=HEAD_DIM, visible=visible)
    report("q8_0, 400 retrieved keys", out, expected, 0.02)


if __name__ == "__main__":
    main()
