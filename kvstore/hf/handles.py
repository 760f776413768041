"""What a model gets from the cache in place of its keys and values."""

from typing import Any

import torch

from kvstore.errors import UnsupportedModelError


class Handle:
    """Leads the attention function to a layer's keys or values, wherever the model carries it.

    `fresh` holds the states [batch, heads, tokens, dim] that attention has yet to store.
    """

    def __init__(self, layer: Any, is_value: bool, shape: tuple[int, ...], fresh: torch.Tensor | None = None) -> None:
        self.layer = layer
        self.is_value = is_value
        self.shape = shape
        self.fresh = fresh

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
        """Decode stored states, for code that looks into a cache between forward passes."""
        if isinstance(index, int):
            return self.layer.read([index])[self.is_value][0]
        return self.layer.read(range(self.shape[0]))[self.is_value][index]

    @classmethod
    def __torch_function__(cls, function: Any, *_args: Any, **_kwargs: Any) -> Any:
        raise UnsupportedModelError(
            f"{getattr(function, '__name__', function)} was applied to cached keys or values, which only attention"
            " can read; PagedCache.to_dynamic() makes tensors of them"
        )
