"""Brings what the host has planned to a device, in one copy that nothing waits for."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from ..native.operators import mark_static

Name = TypeVar("Name", bound=Hashable)

_ALIGNMENT_BYTES = 16  # Inductor copies a GPU tensor that is aligned to less
_MOST_VIEWS = 4096  # that are kept for the next time


def _pinned(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """torch's pinned allocator hands a buffer out again only once the copy from it has run."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, device: torch.device) -> torch.Tensor:
    """Return nested lists of ints as an int32 tensor."""
    return _pinned(np.array(values, np.int32), device).to(device, non_blocking=True)


class Staging:
    """Tensors in one buffer. Each keeps its address while it and those before it keep their shapes."""

    def __init__(self, device: torch.device, size_bytes: int = 0, static: bool = False) -> None:
        self._device, self._static = device, static
        self._allocate(size_bytes)

    def _allocate(self, size_bytes: int) -> None:
        self._host = np.zeros(size_bytes, np.uint8)
        self._views: dict[Hashable, tuple[np.ndarray, torch.Tensor]] = {}
        if self._device.type != "cpu":
            with torch.inference_mode(False):
                self._buffer = torch.empty(size_bytes, dtype=torch.uint8, device=self._device)

    @torch.inference_mode(False)
    def _view(self, start: int, like: np.ndarray) -> tuple[np.ndarray, torch.Tensor]:
        host = self._host[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
        tensor = torch.from_numpy(host)
        if self._device.type != "cpu":  # detached, or torch.compile would also trace its base
            tensor = self._buffer[start : start + like.nbytes].view(tensor.dtype).view(tensor.shape).detach()
        if self._static:
            mark_static(tensor)
        return host, tensor

    def fill(self, arrays: Mapping[Name, np.ndarray]) -> dict[Name, torch.Tensor]:
        sizes = [values.nbytes + -values.nbytes % _ALIGNMENT_BYTES for values in arrays.values()]
        if sum(sizes) > len(self._host):
            self._allocate(max(sum(sizes), 2 * len(self._host)))
        elif len(self._views) > _MOST_VIEWS:
            self._views.clear()
        tensors, start = {}, 0
        for (name, values), size in zip(arrays.items(), sizes, strict=True):
            if (place := (start, values.shape, values.dtype)) not in self._views:
                self._views[place] = self._view(start, values)
            host, tensors[name] = self._views[place]
            host[...] = values
            start += size
        if self._device.type != "cpu":
            self._buffer[:start].copy_(_pinned(self._host[:start], self._device), non_blocking=True)
        return tensors
