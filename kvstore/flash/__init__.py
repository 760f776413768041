"""Drop-ins for flash-attn's inference functions. Those of version 3 are in `kvstore.flash_attn_3`."""

from .version2 import flash_attn_varlen_func, flash_attn_with_kvcache

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache"]
