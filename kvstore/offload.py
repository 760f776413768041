"""A cache whose blocks and kernels are on the host, while its caller works on another device."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from .cache import KVCache
from .memory import HOST


def moved(value: Any, device: torch.device) -> Any:
    """Return a tensor, or a tuple with tensors in it, on `device`. Anything else is returned as it is."""
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, tuple):
        items = [moved(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def usable_device(device: Any) -> torch.device:
    """Return `device`, with its index, if torch can put a tensor there."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:  # each is how torch reports some missing back end
        raise ValueError(f"device is {device!r}, which torch cannot use here: {error}") from error


def _across_the_bus(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def call(self: "OffloadedKVCache", *args: Any, **kwargs: Any) -> Any:
        result = method(self, *moved(args, HOST), **{name: moved(value, HOST) for name, value in kwargs.items()})
        return moved(result, self._caller_device)

    return call


class OffloadedKVCache(KVCache):
    """What `KVCache(device=<a GPU>, offload=...)` makes. Its `device`, its steps and its storage are the host's."""

    def __init__(self, *args: Any, device: torch.device | str, offload: str | os.PathLike[str], **options: Any) -> None:
        self._caller_device = usable_device(device)
        super().__init__(*args, device=HOST, offload=offload, **options)

    update = _across_the_bus(KVCache.update)
    overwrite = _across_the_bus(KVCache.overwrite)
    get = _across_the_bus(KVCache.get)
    attend = _across_the_bus(KVCache.attend)
    select = _across_the_bus(KVCache.select)
    recall = _across_the_bus(KVCache.recall)
    observe = _across_the_bus(KVCache.observe)
    importance = _across_the_bus(KVCache.importance)
    set_importance = _across_the_bus(KVCache.set_importance)
    anchors = _across_the_bus(KVCache.anchors)
    set_anchors = _across_the_bus(KVCache.set_anchors)
