"""What a cache's blocks hold, and the checks of the tensors that must fit them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from .. import _C
from ..errors import checked_bool, checked_float, checked_int, checked_tensor
from ..native.formats import FLOAT_DTYPES, LARGEST_HEAD_DIM, KVDtype, RowLayout, parse_kv_dtype

BLOCK_SIZES = (32, 64, 128, 256)
MOST_EXACT_TOKENS = 2**20  # a static step's table has room for them all
FIRST_TOKENS = 4  # that every query reads exactly, as they draw much of the attention
HEAVY_SHARE = 1 / 128  # for `refine=True`. A larger one reads fewer originals, and loses more.


@dataclass(frozen=True)
class Geometry:
    num_layers: int
    num_kv_heads: int
    head_dim: int
    v_head_dim: int
    v_from_k: bool
    formats: tuple[str, str]
    block_size: int
    selector: str = ""  # that the summaries serve; empty without retrieval
    anchors: int = 0
    exact_tokens: int = 0  # the latest, of which there are copies
    refine: float = 0.0  # the share of attention from which a key is read from its original; 0 without originals

    @classmethod
    def checked(
        cls, layers: Any, heads: Any, head_dim: Any, v_head_dim: Any, v_from_k: Any, kv_dtype: KVDtype, block_size: Any
    ) -> "Geometry":
        layers, heads = checked_int("num_layers", layers, 1, 2**16), checked_int("num_kv_heads", heads, 1, 2**16)
        head_dim, v_from_k = checked_int("head_dim", head_dim, 1, LARGEST_HEAD_DIM), checked_bool("v_from_k", v_from_k)
        most = head_dim if v_from_k else LARGEST_HEAD_DIM
        v_head_dim = checked_int("v_head_dim", head_dim if v_head_dim is None else v_head_dim, 1, most)
        formats = parse_kv_dtype(kv_dtype)
        if v_from_k and formats[0] != formats[1]:
            raise ValueError(f"kv_dtype is {kv_dtype!r}, but v_from_k stores keys and values once, in one format")
        if (block_size := checked_int("block_size", block_size, -(2**63))) not in BLOCK_SIZES:
            raise ValueError(f"block_size is {block_size}, but must be 32, 64, 128 or 256")
        return cls(layers, heads, head_dim, v_head_dim, v_from_k, formats, block_size)

    def with_exact_tokens(self, count: Any) -> "Geometry":
        count = checked_int("exact_tokens", count, 0, MOST_EXACT_TOKENS)
        return replace(self, exact_tokens=count) if self.is_quantized else self

    def with_refine(self, refine: Any) -> "Geometry":
        if (share := heavy_share(refine)) and not self.is_quantized:
            raise ValueError(
                f"refine needs a quantized kv_dtype, such as 'rot4': {self.formats[0]} and {self.formats[1]} are read "
                "exactly without it"
            )
        return replace(self, refine=share)

    @property
    def is_quantized(self) -> bool:
        return any(name not in FLOAT_DTYPES for name in self.formats)

    def copies_as_given(self, name: str) -> bool:
        """Whether copies of what is stored in that format have the dtype of their tokens."""
        return bool(self.refine) or name not in FLOAT_DTYPES

    def of_copies(self, dtype: torch.dtype = torch.float32) -> "Geometry":
        """That of the exact copies, which have `dtype` where the format is quantized. Originals always do."""
        keys, values = (parse_kv_dtype(dtype)[0] if self.copies_as_given(name) else name for name in self.formats)
        return replace(self, formats=(keys, values), selector="", anchors=0, exact_tokens=0, refine=0.0)

    @property
    def layouts(self) -> list[RowLayout]:
        """Of the keys, then of the values unless they are part of the keys."""
        keys = RowLayout.of(self.formats[0], self.head_dim, keys=True)
        return [keys] if self.v_from_k else [keys, RowLayout.of(self.formats[1], self.v_head_dim, keys=False)]

    @property
    def head_bytes(self) -> list[int]:
        """One head's share of a block, for each part of a layer: keys, values, summaries."""
        parts = [layout.head_bytes(self.block_size) for layout in self.layouts]
        if self.selector:
            parts.append(_C.summary_bytes(self.selector, self.anchors, self.head_dim, self.block_size))
        return parts

    def region_bytes(self, parts: slice = slice(None)) -> list[int]:
        """A block's share of each region of memory, one for each of those parts of each layer."""
        return [self.num_kv_heads * size for size in self.head_bytes[parts]] * self.num_layers

    def checked_layer(self, layer: Any) -> int:
        return checked_int("layer", layer, 0, self.num_layers - 1, IndexError)

    def check_queries(self, q: Any, device: torch.device, tokens: int | None) -> None:
        _check_rows("q", q, device, tokens, None, self.head_dim)
        if q.shape[1] == 0 or q.shape[1] % self.num_kv_heads:
            raise ValueError(f"q has {q.shape[1]} heads, but must have a multiple of kv_heads = {self.num_kv_heads}")

    def check_tokens(self, k: Any, v: Any, device: torch.device, tokens: int | None) -> None:
        _check_rows("k", k, device, tokens, self.num_kv_heads, self.head_dim)
        if not self.v_from_k:
            _check_rows("v", v, device, tokens, self.num_kv_heads, self.v_head_dim)
            if k.shape[0] != v.shape[0]:
                raise ValueError(f"k has {k.shape[0]} tokens, but v has {v.shape[0]}")
        elif v is not None:
            raise ValueError("v must be None, as v_from_k takes the values from the keys")


def heavy_share(refine: Any) -> float:
    """What a caller's `refine` stands for; 0 for none."""
    if isinstance(refine, (bool, np.bool_)):
        return HEAVY_SHARE if refine else 0.0
    if not 0 < (share := checked_float("refine", refine)) < 1:
        raise ValueError(f"refine is {refine!r}, but must be True, False or a share of attention between 0 and 1")
    return share


def dtype_of(k: torch.Tensor, v: torch.Tensor | None) -> torch.dtype:
    """The narrowest that holds both."""
    return k.dtype if v is None or v.dtype == k.dtype else torch.float32


def _check_rows(name: str, value: Any, device: torch.device, tokens: int | None, heads: int | None, size: int) -> None:
    """`None` allows any number."""
    shape = checked_tensor(name, value, device).shape
    if (
        len(shape) != 3
        or shape[2] != size
        or (tokens is not None and shape[0] != tokens)
        or (heads is not None and shape[1] != heads)
    ):
        sizes = {"tokens": tokens, "kv_heads" if heads else "heads": heads, "head size": size}
        wanted = ", ".join(what if count is None else f"{what} = {count}" for what, count in sizes.items())
        raise ValueError(f"{name} has shape {list(shape)}, but must be [{wanted}]")
    if value.dtype not in FLOAT_DTYPES.values():
        raise TypeError(f"{name} is {value.dtype}, but must be float32, float16 or bfloat16")
