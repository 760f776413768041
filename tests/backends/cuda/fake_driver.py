"""The CUDA driver's virtual memory, on the host's own: an address without a page is one that cannot be touched."""

import contextlib
import ctypes
import mmap
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kvstore.native import pages

PAGE_BYTES = 64 << 10
_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_addresses = {}  # they outlive a driver, for tensors that do
NO_ACCESS, READ_WRITE = 0, mmap.PROT_READ | mmap.PROT_WRITE


class Driver:
    """Takes the real bindings' types, and asserts what their manual demands."""

    def __init__(self, room_bytes, maps):
        self.types = pytest.importorskip("cuda.bindings.driver", reason="needs a CUDA build of torch")
        self.room_bytes, self.maps = room_bytes, maps
        self.cached_bytes = 0  # that torch's allocator holds
        self.reserved, self.handles, self.mapped = {}, {}, {}  # by address, or by handle: (bytes, whether pinned)
        self.ok, self.peak_bytes = self.types.CUresult.CUDA_SUCCESS, 0

    def __getattr__(self, name):
        assert name.startswith("CU"), name
        return getattr(self.types, name)

    def used_bytes(self, pinned=False):
        return sum(size for size, on_host in self.mapped.values() if on_host == pinned)

    def is_pinned(self, address):
        return any(start <= address < start + size for start, (size, on_host) in self.mapped.items() if on_host)

    def cuMemGetAllocationGranularity(self, kind, option):
        return (self.ok, PAGE_BYTES) if self.maps else (self.CUresult.CUDA_ERROR_NOT_SUPPORTED, None)

    def cuMemAddressReserve(self, size, alignment, address, flags):
        assert size and size % PAGE_BYTES == 0
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)  # MAP_NORESERVE
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.reserved[address] = _addresses[address] = memory
        assert _libc.mprotect(address, size, NO_ACCESS) == 0
        return self.ok, self.CUdeviceptr(address)

    def cuMemAddressFree(self, address, size):
        del _addresses[address]
        assert len(self.reserved.pop(address)) == size and not any(0 <= at - address < size for at in self.mapped)
        return (self.ok,)

    def cuMemCreate(self, size, kind, flags):
        assert size and size % PAGE_BYTES == 0 and kind.type == self.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        pinned = kind.location.type == self.CUmemLocationType.CU_MEM_LOCATION_TYPE_HOST
        if not pinned and self.used_bytes() + self.cached_bytes + size > self.room_bytes:
            return self.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        self.handles[handle := object()] = size, pinned
        return self.ok, handle

    def cuMemRelease(self, handle):
        del self.handles[handle]
        return (self.ok,)

    def cuMemMap(self, address, size, offset, handle, flags):
        assert size == self.handles[handle][0] and offset == 0
        assert any(start <= address <= start + len(memory) - size for start, memory in self.reserved.items())
        assert not any(at < address + size and address < at + own for at, (own, _) in self.mapped.items())
        self.mapped[address] = self.handles[handle]
        self.peak_bytes = max(self.peak_bytes, self.used_bytes())
        return (self.ok,)

    def cuMemSetAccess(self, address, size, access, count):
        assert size == self.mapped[address][0] and len(access) == count
        assert access[0].location.type == self.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        assert _libc.mprotect(address, size, READ_WRITE) == 0
        ctypes.memset(address, 0xFF, size)  # new pages hold anything
        return (self.ok,)

    def cuMemUnmap(self, address, size):
        assert self.mapped.pop(address)[0] == size, "only a whole mapping can be unmapped"
        assert _libc.mprotect(address, size, NO_ACCESS) == 0
        return (self.ok,)


@contextlib.contextmanager
def active(room_bytes=1 << 30, maps=True):
    """Yields the driver of a GPU with that much memory, which unless it `maps` has no virtual memory."""
    driver, empty = Driver(room_bytes, maps), torch.empty
    finalizers = []

    def finalize(*arguments):
        finalizers.append(weakref.finalize(*arguments))
        return finalizers[-1]

    gpu = {
        "synchronize": lambda device=None: None,
        "is_current_stream_capturing": lambda: False,
        "empty_cache": lambda: setattr(driver, "cached_bytes", 0),
        "get_device_properties": lambda device: SimpleNamespace(total_memory=room_bytes),
    }
    pages.can_map.cache_clear()
    with (
        mock.patch.object(pages, "_driver", lambda: driver),
        mock.patch.object(pages, "weakref", SimpleNamespace(finalize=finalize)),
        mock.patch.multiple(torch.cuda, **gpu),
        mock.patch.object(torch, "empty", lambda *sizes, pin_memory=False, **more: empty(*sizes, **more)),
        mock.patch.object(torch._C, "_host_emptyCache", lambda: None),
    ):
        try:
            yield driver
        finally:
            for finalizer in finalizers:  # of regions that live on, which would call the real driver
                finalizer.detach()
            pages.can_map.cache_clear()
