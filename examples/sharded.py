"""Share one cache among processes, by heads and then by tokens, and compare with a cache in one process.

torchrun --standalone --nproc-per-node 3 examples/sharded.py
"""

import os

import torch
import torch.distributed as dist

import kvstore
from kvstore.distributed import ShardedKVCache

KV_HEADS, HEADS, HEAD_DIM, PROMPT_TOKENS = 8, 16, 64, 1530


def last_output(cache: kvstore.KVCache | ShardedKVCache, device: torch.device) -> torch.Tensor:
    torch.manual_seed(0)  # every rank passes the same tensors
    seq = cache.new_sequence()
    for count in (PROMPT_TOKENS, 1, 1):
        q, k, v = (torch.randn(count, heads, HEAD_DIM).to(device) for heads in (HEADS, KV_HEADS, KV_HEADS))
        step = cache.extend([seq], [count])
        cache.update(0, step, k, v)
        out = cache.attend(0, step, q, precise=True)
    return out


def compare(device: torch.device) -> None:
    whole = kvstore.KVCache(1, KV_HEADS, HEAD_DIM, kv_dtype="rot4", device=device)
    expected = last_output(whole, device)
    for shard in ("heads", "tokens"):
        cache = ShardedKVCache(1, KV_HEADS, HEAD_DIM, kv_dtype="rot4", device=device, shard=shard)
        error = (last_output(cache, device) - expected).abs().max()
        share = cache.local_stats().used_bytes / whole.stats().used_bytes
        print(f"{shard}: rank {dist.get_rank()} holds {share:.0%} of the bytes, and differs by {error:.0e}\n", end="")


if __name__ == "__main__":
    on_gpus = kvstore.info()["cuda"] and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    dist.init_process_group("nccl" if on_gpus else "gloo")
    compare(torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"))
    dist.destroy_process_group()
