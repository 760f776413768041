"""Drop-ins for flash-attn's inference functions."""

from .functions import flash_attn_varlen_func, flash_attn_with_kvcache

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache"]
