"""The names of the storage formats, and how many bytes each takes."""

from dataclasses import dataclass

import torch

from .. import _C

FLOAT_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
FORMATS = (*FLOAT_DTYPES, "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "rot4")
LARGEST_FLOAT32 = torch.finfo(torch.float32).max
LARGEST_HEAD_DIM = 576
GROUP_CHANNELS = 32  # channels that share a scale
HEADER_TOKENS = 32  # tokens that share a header

FormatName = str | torch.dtype
KVDtype = FormatName | tuple[FormatName, FormatName]

_ALIASES = {"fp32": "f32", "float32": "f32", "fp16": "f16", "float16": "f16", "bfloat16": "bf16"}


def _parse_format(name: object) -> str:
    if not isinstance(name, (str, torch.dtype)):
        raise TypeError(f"kv_dtype has {name!r}, but must be a format's name or a (keys, values) pair of them")
    plain = str(name).lower().removeprefix("torch.")
    plain = _ALIASES.get(plain, plain)
    if plain not in FORMATS:
        raise ValueError(f"kv_dtype has {name!r}, but the formats are {', '.join(FORMATS)}")
    return plain


def parse_kv_dtype(kv_dtype: KVDtype) -> tuple[str, str]:
    """Return the formats of the keys and of the values."""
    if not isinstance(kv_dtype, (tuple, list)):
        kv_dtype = (kv_dtype, kv_dtype)
    if len(kv_dtype) != 2:
        raise ValueError(f"kv_dtype is {kv_dtype!r}, but must be one format or a (keys, values) pair")
    return _parse_format(kv_dtype[0]), _parse_format(kv_dtype[1])


@dataclass(frozen=True)
class RowLayout:
    """One head of one block: a row for each slot, then a header for each `HEADER_TOKENS` slots."""

    dtype: torch.dtype  # uint8 where quantized
    row_bytes: int
    header_bytes: int

    @classmethod
    def of(cls, format: str, channels: int, *, keys: bool) -> "RowLayout":
        if format in FLOAT_DTYPES:
            return cls(FLOAT_DTYPES[format], channels * FLOAT_DTYPES[format].itemsize, 0)
        return cls(torch.uint8, *_C.quantized_layout(format, keys, channels))

    def head_bytes(self, block_size: int) -> int:
        return block_size * self.row_bytes + block_size // HEADER_TOKENS * self.header_bytes
