"""What stands in for a layer's keys and values: for the model during a pass, and for its user between passes."""

import re
from typing import Any

import numpy as np
import torch

from kvstore.errors import UnsupportedModelError
from kvstore.hf import compat


class Handle:
    """Leads the attention function to a layer's keys or values, wherever the model carries it.

    `fresh` holds the states [batch, heads, tokens, dim] that attention has yet to store.
    """

    def __init__(self, layer: Any, is_value: bool, rows: int, fresh: torch.Tensor | None = None) -> None:
        self.layer, self.is_value, self.rows, self.fresh = layer, is_value, rows, fresh

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Under an indexer it shows no slots. The model then builds an empty mask, where attention needs none."""
        spec = self.layer.spec
        return self.rows, spec.kv_heads, 0 if spec.indexed else self.layer.slots(), spec.stock_dims[self.is_value]

    @property
    def device(self) -> torch.device:
        return self.layer.spec.device

    @property
    def dtype(self) -> torch.dtype:
        return self.layer.spec.dtype

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *_args: Any, **_kwargs: Any) -> "Handle":
        """Nothing moves: queries go to the cache."""
        return self

    def contiguous(self) -> "Handle":
        return self

    def __getitem__(self, index: Any) -> torch.Tensor:
        raise UnsupportedModelError("it slices keys or values after caching them")

    @classmethod
    def __torch_function__(cls, function: Any, *_args: Any, **_kwargs: Any) -> Any:
        raise UnsupportedModelError(
            f"{getattr(function, '__name__', function)} was applied to cached keys or values, which only attention"
            " can read; PagedCache.to_dynamic() makes tensors of them"
        )


def handles_of(key: Any, value: Any) -> tuple[Handle, Handle]:
    """Check that attention was given one layer's keys and values as the cache returned them."""
    if not (isinstance(key, Handle) and isinstance(value, Handle)):
        raise UnsupportedModelError(
            "attention was given keys and values that did not come from the paged cache (as happens in training with"
            " checkpoints, and in an unpatched model built from a patched one's config)"
        )
    if key.layer is not value.layer or key.is_value or not value.is_value:
        raise UnsupportedModelError("attention mixes the keys and values of different layers")
    return key, value


def sink_logits_of(kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The per-head logits that models pass under either of two names."""
    return kwargs.get("s_aux", kwargs.get("sinks"))


def chosen_keys_of(kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The same for what a model's indexer has chosen."""
    return kwargs.get("indices", kwargs.get("block_indices"))


_ASSIGNING = re.compile(r"__(setitem|set|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor))__|[^_].*_|_foreach.*_")


class ReadOnly(torch.Tensor):
    """Decoded keys or values. Writing to them, or to a view of them, would not reach the cache, so it raises."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        assigns = _ASSIGNING.fullmatch(getattr(function, "__name__", "")) or kwargs.get("inplace")
        written = [kwargs.get("out"), (args[:1] or kwargs.get("tensor")) if assigns else None]
        if any(isinstance(tensor, cls) for tensor in compat.tree_leaves(written)):
            raise UnsupportedModelError(
                "a PagedCache's keys and values cannot be edited in place: edit those of cache.to_dynamic(), and pass"
                " that to the model"
            )
        sources = [tensor for tensor in compat.tree_leaves(args) if isinstance(tensor, cls)]

        def guarded(result: Any) -> Any:
            if isinstance(result, np.ndarray):
                result.flags.writeable = False
            elif any(result.untyped_storage().data_ptr() == own.untyped_storage().data_ptr() for own in sources):
                return result.as_subclass(cls)
            return result

        with compat.without_subclasses():
            result = function(*args, **kwargs)
            is_plain = not isinstance(result, torch.Tensor | np.ndarray | tuple | list) or isinstance(
                result, torch.Size
            )
            return result if is_plain else compat.tree_map_only((torch.Tensor, np.ndarray), guarded, result)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)
