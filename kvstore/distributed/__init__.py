"""One cache over the ranks of a torch.distributed group."""

from .cache import ShardedKVCache

__all__ = ["ShardedKVCache"]
