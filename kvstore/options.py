"""The options of attention, and their translation into operator arguments."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict

import torch

from .errors import checked_bool, checked_float, checked_int, checked_tensor
from .native.formats import LARGEST_FLOAT32
from .retrieval.settings import Sparse


class RelativeBias(NamedTuple):
    """T5's bias: adds `table[buckets[clamp(p - j, 0, len(buckets) - 1)], head]` to a score."""

    buckets: torch.Tensor  # integers [distances]
    table: torch.Tensor  # [buckets, heads]


class RelativeKV(NamedTuple):
    """Shaw's tables: row `clamp(p - j, 0, distances - 1)` is added to key `j` and value `j`."""

    keys: torch.Tensor  # [distances, 1 or heads, head_dim]
    values: torch.Tensor | None = None  # [distances, 1 or heads, v_head_dim]


class Rope(NamedTuple):
    """Rotates queries and keys by position as they are read."""

    cos: torch.Tensor  # [positions, rotary_dim / 2]
    sin: torch.Tensor
    interleaved: bool = False


@dataclass(frozen=True)
class Streaming:
    """Keep the first `sink_tokens` and the latest `window` tokens, with positions counted inside the cache.

    The window includes the token being read, so the model never sees more than `sink_tokens + window` positions.
    """

    window: int = 1020
    sink_tokens: int = 4

    def __post_init__(self) -> None:
        for name, least in (("window", 1), ("sink_tokens", 0)):
            object.__setattr__(self, name, checked_int(name, getattr(self, name), least))

    @property
    def span(self) -> int:
        """The most tokens that a query sees."""
        return self.sink_tokens + self.window


class AttendOptions(TypedDict, total=False):
    """docs/api.md describes each. `None` leaves an option at its default."""

    scale: float | None
    causal: bool
    window: int | None
    sink_tokens: int | None
    mask: torch.Tensor | None
    tree_mask: torch.Tensor | None
    visible: torch.Tensor | None
    softcap: float | None
    alibi_slopes: torch.Tensor | None
    relative_bias: RelativeBias | None
    relative_kv: RelativeKV | None
    rope: Rope | None
    q_positions: torch.Tensor | None
    k_positions: torch.Tensor | None
    sink_logits: torch.Tensor | None
    precise: bool
    sparse: Sparse | Literal[False] | None


# Arguments of the attend operator that have no bearing on a key's score.
_NOT_SCORING = ("relative_values", "sink_logits", "visible", "precise", "query_first_keys", "exact_tokens")


def alibi_slopes(heads: int, max_bias: float = 8.0) -> torch.Tensor:
    """Return ALiBi's usual slopes, float32 [heads]. Heads past a power of two fall between the earlier ones."""
    heads = checked_int("heads", heads, 1)
    max_bias = checked_float("max_bias", max_bias)
    whole = 2 ** math.floor(math.log2(heads))
    steps = [head + 1.0 for head in range(whole)] + [head + 0.5 for head in range(heads - whole)]
    return torch.tensor([2 ** (-max_bias * step / whole) for step in steps], dtype=torch.float32)


def moved(value: Any, device: torch.device) -> Any:
    """Return a tensor, or a tuple or dict with tensors in it, on `device`. Anything else is returned as it is."""
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, dict):
        return {name: moved(item, device) for name, item in value.items()}
    if isinstance(value, tuple):
        items = [moved(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def _saturated(tensor: torch.Tensor) -> torch.Tensor:
    """float64 as float32. What is finite stays so: the lowest value weighs a key down, and only -inf hides it."""
    if tensor.dtype != torch.float64:
        return tensor
    return tensor.where(tensor.isinf(), tensor.clamp(-LARGEST_FLOAT32, LARGEST_FLOAT32)).float()


def as_float32(name: str, value: Any, device: torch.device) -> torch.Tensor:
    tensor = checked_tensor(name, value, device)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} is {tensor.dtype}, but must be a float tensor")
    return _saturated(tensor).float().contiguous()


def as_int32(name: str, value: Any, device: torch.device) -> torch.Tensor:
    tensor = checked_tensor(name, value, device)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} is {tensor.dtype}, but must be an integer tensor")
    if tensor.dtype == torch.int32:
        return tensor
    # Clamped, so that an index too large stays one, where wrapping would make it another key's.
    wide = tensor.long()
    narrow = wide.clamp(-(2**31), 2**31 - 1)
    # Looking would make a GPU wait, and break a compiled graph.
    if device.type == "cpu" and not torch.compiler.is_compiling() and not torch.equal(narrow, wide):
        raise ValueError(f"{name} holds {int(wide[narrow != wide][0])}, but its values must fit int32")
    return narrow.int()


def _require_type(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a kvstore.{kind.__name__}")


def operator_arguments(options: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Translate every option but `sparse`. The operator checks shapes and contents."""
    arguments: dict[str, Any] = {}
    for name, value in options.items():
        if name not in AttendOptions.__annotations__:
            raise TypeError(f"{name} is not an option; they are {', '.join(AttendOptions.__annotations__)}")
        if value is None or name == "sparse":
            continue
        if name in ("scale", "softcap"):
            arguments[name] = checked_float(name, value)
        elif name in ("causal", "precise"):
            arguments[name] = checked_bool(name, value)
        elif name in ("window", "sink_tokens"):
            arguments[name] = checked_int(name, value, 1 if name == "window" else 0)
        elif name in ("visible", "q_positions", "k_positions"):
            arguments[name] = as_int32(name, value, device)
        elif name == "mask":
            mask = _saturated(checked_tensor(name, value, device))
            arguments[name] = mask[(None,) * (3 - mask.dim())]
        elif name == "tree_mask":
            arguments[name] = checked_tensor(name, value, device)
        elif name == "alibi_slopes":
            slopes = as_float32(name, value, device)
            arguments[name] = slopes[None] if slopes.dim() == 1 else slopes
        elif name == "sink_logits":  # +inf would give inf - inf in the softmax, and an LSE that marks an empty part
            arguments[name] = as_float32(name, value, device).clamp(max=LARGEST_FLOAT32)
        elif name == "relative_bias":
            _require_type(name, value, RelativeBias)
            arguments["relative_buckets"] = as_int32("relative_bias.buckets", value.buckets, device)
            arguments["relative_table"] = as_float32("relative_bias.table", value.table, device)
        elif name == "relative_kv":
            _require_type(name, value, RelativeKV)
            arguments["relative_keys"] = as_float32("relative_kv.keys", value.keys, device)
            if value.values is not None:
                arguments["relative_values"] = as_float32("relative_kv.values", value.values, device)
        else:
            _require_type(name, value, Rope)
            arguments["rope_cos"] = as_float32("rope.cos", value.cos, device)
            arguments["rope_sin"] = as_float32("rope.sin", value.sin, device)
            arguments["rope_interleaved"] = checked_bool("rope.interleaved", value.interleaved)
    return arguments


def scoring_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of the attend operator's arguments that every operator over scores takes."""
    return {name: value for name, value in arguments.items() if name not in _NOT_SCORING}
