"""The table of storage formats, as the native code states it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .. import _C

FORMAT_BITS = {name: bits for name, bits, _ in _C.formats()}  # of a value's code, without scales
FORMATS = tuple(FORMAT_BITS)
FLOAT_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, kind) for name, _, kind in _C.formats() if kind != "uint8"}
LARGEST_FLOAT32 = torch.finfo(torch.float32).max
LARGEST_HEAD_DIM = _C.LARGEST_HEAD_DIM
GROUP_CHANNELS = _C.GROUP_CHANNELS  # channels that share a scale
HEADER_TOKENS = _C.HEADER_TOKENS  # tokens that share a header
RUN_TOKENS = _C.RUN_TOKENS  # what is stored of a token depends on none before its run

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


class HeaderField(NamedTuple):
    name: str  # in a file
    dtype: torch.dtype
    offset_bytes: int
    size_bytes: int
    of_first_key: bool  # it is used only in a sequence's first header; the other fields serve the keys after that one


@dataclass(frozen=True)
class RowLayout:
    """One head of one block: a row for each slot, then a header for each `HEADER_TOKENS` slots."""

    dtype: torch.dtype  # uint8 where quantized
    row_bytes: int
    header_bytes: int
    header: tuple[HeaderField, ...]

    @classmethod
    def of(cls, format: str, channels: int, *, keys: bool) -> "RowLayout":
        row_bytes, header_bytes, fields = _C.row_layout(format, keys, channels)
        header = tuple(HeaderField(field[0], getattr(torch, field[1]), *field[2:]) for field in fields)
        return cls(FLOAT_DTYPES.get(format, torch.uint8), row_bytes, header_bytes, header)

    def head_bytes(self, block_size: int) -> int:
        return block_size * self.row_bytes + block_size // HEADER_TOKENS * self.header_bytes
