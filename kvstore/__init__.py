"""A paged, quantized, retrieval-sparse KV cache with flash decoding for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

import torch  # noqa: F401 (the extension needs its libraries loaded)

from . import flash_attn_3
from .blocks.step import Step
from .cache import KVCache
from .errors import CacheFullError, CorruptFileError, UnsupportedModelError
from .flash.version2 import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from .native.backends import info
from .native.merge import merge_states
from .options import RelativeBias, RelativeKV, Rope, Streaming, alibi_slopes
from .retrieval.settings import Sparse

if TYPE_CHECKING:
    from . import distributed as distributed
    from . import hf as hf
    from .engine.prefixes.cache import PrefixCache as PrefixCache
    from .hf.patch import patch as patch
    from .hf.patch import unpatch as unpatch

# `patch`, `unpatch`, `PrefixCache` and `hf` are public too, but `import *` must not need transformers.
__all__ = [
    "CacheFullError",
    "CorruptFileError",
    "KVCache",
    "RelativeBias",
    "RelativeKV",
    "Rope",
    "Sparse",
    "Step",
    "Streaming",
    "UnsupportedModelError",
    "alibi_slopes",
    "flash_attn_3",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "info",
    "merge_states",
]


def __getattr__(name: str) -> Any:
    if name in ("hf", "distributed"):
        return importlib.import_module(f".{name}", __name__)
    if name in ("patch", "unpatch", "PrefixCache"):
        return getattr(importlib.import_module(".hf", __name__), name)
    raise AttributeError(f"module 'kvstore' has no attribute {name!r}")
