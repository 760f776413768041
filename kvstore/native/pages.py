"""Addresses that a GPU reserves at once, and pages that the CUDA driver maps there later: its own, or pinned ones."""

import functools
import importlib
import weakref
from typing import Any

import torch

_released: list[tuple[torch.device, int, int, list[int]]] = []  # what `_release` could not free yet


def _driver() -> Any:
    return importlib.import_module("cuda.bindings.driver")  # it comes with a CUDA build of torch


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), name)(*arguments)
    if status.name != "CUDA_SUCCESS":
        kind = torch.OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        raise kind(f"{name} failed with {status.name}")
    return results[0] if results else None


def tensor_at(address: int, size_bytes: int, device: torch.device, owner: object) -> torch.Tensor:
    """Those bytes as a tensor of `device`, which keeps their `owner` alive."""
    storage: Any = torch._C._construct_storage_from_data_pointer(address, device, size_bytes)
    storage.owner = owner
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def _unmap(address: int, ends: list[int], kept_bytes: int) -> None:
    """Unmap the extents that lie wholly after the first `kept_bytes`. No kernel may still use them."""
    while len(ends) > 1 and ends[-2] >= kept_bytes:
        _call("cuMemUnmap", address + ends[-2], ends[-1] - ends[-2])
        ends.pop()


def _release(*region: Any) -> None:
    """It waits for the GPU, which a graph's capture forbids. Then it is left to the next region that goes."""
    _released.append(region)
    while _released and not torch.cuda.is_current_stream_capturing():
        device, address, size_bytes, ends = _released.pop()
        torch.cuda.synchronize(device)
        _unmap(address, ends, 0)
        _call("cuMemAddressFree", address, size_bytes)


class MappedRegion:
    """Up to `most_bytes` that never move. Its pages come in *extents*, each of which can only be unmapped whole."""

    def __init__(self, device: torch.device, pinned: bool, most_bytes: int) -> None:
        driver, places = _driver(), _driver().CUmemLocationType
        self._device, self._kind, self._access = device, driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._kind.location.type = places.CU_MEM_LOCATION_TYPE_HOST if pinned else places.CU_MEM_LOCATION_TYPE_DEVICE
        self._kind.location.id = 0 if pinned else device.index or 0
        self._access.location.type, self._access.location.id = places.CU_MEM_LOCATION_TYPE_DEVICE, device.index or 0
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._page_bytes = int(_call("cuMemGetAllocationGranularity", self._kind, least))
        reserved_bytes = most_bytes + -most_bytes % self._page_bytes
        self._address = int(_call("cuMemAddressReserve", reserved_bytes, 0, 0, 0))
        self._ends, self._size_bytes = [0], 0
        weakref.finalize(self, _release, device, self._address, reserved_bytes, self._ends).atexit = False

    def resize(self, size_bytes: int) -> None:
        """New bytes are zeros. No kernel may still use those that it loses."""
        try:
            while (mapped := self._ends[-1]) < size_bytes:
                # An extent at most doubles the region, so that shrinking never keeps more than twice what it must.
                self._map(min(size_bytes + -size_bytes % self._page_bytes - mapped, mapped or self._page_bytes))
            self.tensor(size_bytes)[self._size_bytes :].zero_()
            self._size_bytes = size_bytes
        finally:
            _unmap(self._address, self._ends, self._size_bytes)

    def _map(self, size_bytes: int) -> None:
        start, handle = self._address + self._ends[-1], _call("cuMemCreate", size_bytes, self._kind, 0)
        try:
            _call("cuMemMap", start, size_bytes, 0, handle, 0)
        finally:
            _call("cuMemRelease", handle)  # the mapping alone now holds the pages
        self._ends.append(self._ends[-1] + size_bytes)
        _call("cuMemSetAccess", start, size_bytes, [self._access], 1)

    def tensor(self, size_bytes: int) -> torch.Tensor:
        """The first `size_bytes`. Touching those past its size would end the process's use of the GPU."""
        return tensor_at(self._address, size_bytes, self._device, self)


@functools.cache
def can_map(device: torch.device, pinned: bool) -> bool:
    """Some virtual GPUs map no pages, and drivers before CUDA 13 no pinned ones."""
    try:
        torch.cuda.synchronize(device)  # gives the thread its context
        MappedRegion(device, pinned, 1).resize(1)
    except torch.OutOfMemoryError:
        raise
    except (ImportError, RuntimeError, ValueError):
        return False
    return True
