"""Argument checks of the flash-attn drop-in.

The operators check their own arguments, but an append is three operator calls. Whatever the later ones could refuse
has to be refused before the first one writes, and under flash-attn's names.
"""

from typing import Any

import torch
from torch import Tensor

from ..native.formats import FLOAT_DTYPES, LARGEST_FLOAT32, LARGEST_HEAD_DIM

_FLOATS = tuple(FLOAT_DTYPES.values())


class ArgumentError(ValueError, RuntimeError):
    """flash-attn raises RuntimeError, so code that was written for it catches that."""


class ArgumentTypeError(TypeError, RuntimeError):
    pass


def _shape(
    name: str, x: Tensor, q: Tensor, dtypes: tuple[torch.dtype, ...], sizes: dict[str, int | None]
) -> torch.Size:
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"{name} is {type(x).__name__}, but must be a tensor")
    if x.dtype not in dtypes:
        raise ArgumentTypeError(f"{name} is {x.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if x.device != q.device:
        raise ArgumentError(f"{name} is on {x.device}, but q is on {q.device}")
    shape = x.shape
    if len(shape) != len(sizes) or any(n is not None and n != shape[dim] for dim, n in enumerate(sizes.values())):
        wanted = ", ".join(label if n is None else f"{label} = {n}" for label, n in sizes.items())
        raise ArgumentError(f"{name} has shape {list(x.shape)}, but must be [{wanted}]")
    return shape


def floats(name: str, x: Tensor, q: Tensor, **sizes: int | None) -> torch.Size:
    """Return the shape of `x`, having matched it to `sizes`, in which `None` is any size."""
    return _shape(name, x, q, _FLOATS, sizes)


def ints(name: str, x: Tensor, q: Tensor, **sizes: int | None) -> torch.Size:
    return _shape(name, x, q, (torch.int32,), sizes)


def caches(q: Tensor, k: Tensor, v: Tensor, k_name: str, v_name: str, **leading: int | None) -> None:
    *rows, kv_heads, dim = floats(k_name, k, q, **leading, kv_heads=None, dim=q.shape[-1])
    v_dim = floats(v_name, v, q, **dict(zip(leading, rows, strict=True)), kv_heads=kv_heads, dim=None)[-1]
    if kv_heads == 0 or q.shape[-2] == 0 or q.shape[-2] % kv_heads != 0:
        raise ArgumentError(f"q has {q.shape[-2]} heads, but must have a multiple of the {kv_heads} of {k_name}")
    for name, size in ((k_name, dim), (v_name, v_dim)):
        if not 1 <= size <= LARGEST_HEAD_DIM:
            raise ArgumentError(f"{name} has head size {size}, but it must be from 1 to {LARGEST_HEAD_DIM}")


def new_tokens(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None, lengths: Any, **leading: int | None
) -> tuple[Tensor, Tensor]:
    if k is None or v is None or lengths is None:
        raise ArgumentError("k, v and cache_seqlens must all be given to append tokens")
    *rows, _, _ = floats("k", k, q, **leading, kv_heads=k_cache.shape[2], dim=k_cache.shape[3])
    floats("v", v, q, **dict(zip(leading, rows, strict=True)), kv_heads=v_cache.shape[2], dim=v_cache.shape[3])
    return k, v


def rotary_tables(q: Tensor, cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, Tensor]:
    if cos is None or sin is None:
        raise ArgumentError("rotary_cos and rotary_sin must be given together")
    slots, pairs = floats("rotary_cos", cos, q, slots=None, pairs=None)
    floats("rotary_sin", sin, q, slots=slots, pairs=pairs)
    if 2 * pairs > q.shape[-1]:
        raise ArgumentError(f"rotary_cos turns {2 * pairs} channels, but q has only {q.shape[-1]}")
    return cos, sin


def modifiers(q: Tensor, batch: int, scale: float | None, softcap: float, slopes: Tensor | None) -> Tensor | None:
    """Return the ALiBi slopes as the operator takes them."""
    if scale is not None and not abs(scale) <= LARGEST_FLOAT32:
        raise ArgumentError(f"softmax_scale is {scale}, but must be finite in float32")
    if not 0 <= softcap <= LARGEST_FLOAT32:
        raise ArgumentError(f"softcap is {softcap}, but must be finite and not negative")
    if slopes is None:
        return None
    rows = {"batch": batch} if isinstance(slopes, Tensor) and slopes.ndim > 1 else {}
    floats("alibi_slopes", slopes, q, **rows, heads=q.shape[-2])
    return torch.atleast_2d(slopes.float())


def bounded(name: str, values: Tensor, most: Tensor | int, lengths: Tensor) -> Tensor:
    """Refuse sequences whose `values` are not from 0 to `most`, and return `lengths`.

    Where looking at the values would stall a GPU or break a graph, those sequences get an impossible length instead,
    which the operators refuse.
    """
    wrong = (values < 0) | (values > most)
    if values.device.type != "cpu" or torch.compiler.is_compiling():
        return lengths.masked_fill(wrong, -1)
    if wrong.any():
        row = int(wrong.nonzero()[0])
        limit = int(most[row]) if isinstance(most, Tensor) else most
        raise ArgumentError(f"{name} is {int(values[row])} for sequence {row}, but must be from 0 to {limit}")
    return lengths


def token_starts(name: str, starts: Tensor, tokens: int) -> None:
    """On the host, before an append. Elsewhere attention refuses them after it."""
    if starts.device.type == "cpu" and not torch.compiler.is_compiling():
        values = starts.tolist()
        if values[:1] != [0] or values != sorted(values) or values[-1] > tokens:
            raise ArgumentError(f"{name} must rise from 0 to at most the {tokens} tokens")
