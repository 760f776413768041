"""Brings what the host has planned to a device, in one copy that nothing waits for."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..native.operators import mark_static

_ALIGNMENT_BYTES = 16  # Inductor copies a GPU tensor that is aligned to less


def _pinned(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """torch's pinned allocator hands a buffer out again only once the copy from it has run."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, device: torch.device) -> torch.Tensor:
    """Return nested lists of ints as an int32 tensor."""
    return _pinned(np.array(values, np.int32), device).to(device, non_blocking=True)


class Staging:
    """Named tensors in one buffer. They keep their addresses when arrays of the same shapes refill them."""

    def __init__(self, arrays: Mapping[Any, np.ndarray], device: torch.device, static: bool = False) -> None:
        self._device = device
        spans, size = {}, 0
        for name, values in arrays.items():
            spans[name] = slice(size, size + values.nbytes)
            size += values.nbytes + -values.nbytes % _ALIGNMENT_BYTES
        self._host = np.zeros(size, np.uint8)
        self._views = {name: self._host[spans[name]].view(x.dtype).reshape(x.shape) for name, x in arrays.items()}
        with torch.inference_mode(False):
            self.tensors = {name: torch.from_numpy(view) for name, view in self._views.items()}
            if device.type != "cpu":
                self._buffer = torch.empty(size, dtype=torch.uint8, device=device)
                for name, own in self.tensors.items():  # detached, or torch.compile would also trace their base
                    self.tensors[name] = self._buffer[spans[name]].view(own.dtype).view(own.shape).detach()
        for tensor in self.tensors.values() if static else ():
            mark_static(tensor)

    def fill(self, arrays: Mapping[Any, np.ndarray]) -> dict[Any, torch.Tensor]:
        for name, values in arrays.items():
            self._views[name][...] = values
        if self._device.type != "cpu":
            self._buffer.copy_(_pinned(self._host, self._device), non_blocking=True)
        return self.tensors
