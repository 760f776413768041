"""The memory of a pool on a GPU. It grows and shrinks in place where the driver can, or else a region at a time."""

import contextlib
import os
import weakref
from collections.abc import Callable

import torch

from ..errors import CacheFullError
from . import pages

# It takes this part more than it needs. Each time that it grows in place takes a few milliseconds.
_SPARE_PART = 8
_FEWEST_SPARE_BLOCKS = 64


class CopiedRegion:
    """Memory from torch's allocators, which moves when its size changes."""

    def __init__(self, device: torch.device, pinned: bool) -> None:
        self._device, self._pinned, self._size_bytes = device, pinned, 0
        self._bytes = torch.empty(0, dtype=torch.uint8, device=device)

    def resize(self, size_bytes: int) -> None:
        """New bytes are zeros. torch rounds pinned memory up to a power of two, so that moves only when it doubles."""
        room = 1 << (size_bytes - 1).bit_length() if self._pinned and size_bytes else size_bytes
        kept = min(size_bytes, self._size_bytes)
        if room != len(self._bytes):
            try:
                moved = self._allocate(room)
            except torch.OutOfMemoryError:
                if room > len(self._bytes):
                    raise
            else:
                moved[:kept] = self._bytes[:kept]
                if self._pinned:  # torch knows of no kernel that reads it, and would keep it for good
                    torch.cuda.synchronize(self._device)
                    self._bytes = moved
                    torch._C._host_emptyCache()
                self._bytes = moved
        self._bytes[kept:size_bytes].zero_()
        self._size_bytes = size_bytes

    def fallback(self) -> Callable[[], None]:
        """Return a function that takes it back to its present memory, if somebody has kept that alive meanwhile."""
        held, size_bytes = weakref.ref(self._bytes.untyped_storage()), self._size_bytes

        def go_back() -> None:
            if (storage := held()) is not None:
                self._bytes, self._size_bytes = self._bytes.new_empty(0).set_(storage), size_bytes

        return go_back

    def _allocate(self, size_bytes: int) -> torch.Tensor:
        if not self._pinned or not size_bytes:
            return torch.empty(size_bytes, dtype=torch.uint8, device=self._device)
        try:
            host = torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError as error:
            raise torch.OutOfMemoryError(str(error)) from error
        return pages.tensor_at(host.data_ptr(), size_bytes, self._device, host)

    def tensor(self, size_bytes: int) -> torch.Tensor:
        return self._bytes[:size_bytes]


class DeviceMemory:
    """Regions that each hold the same number of blocks. The `pinned` ones lie on the host, where kernels read them."""

    def __init__(self, block_bytes: list[int], device: torch.device, pinned: list[bool] | None = None) -> None:
        self._block_bytes, self._pinned, self._device = block_bytes, pinned or [False] * len(block_bytes), device
        self._regions: list[pages.MappedRegion | CopiedRegion] = []
        self._blocks = 0
        self._most_blocks = 2**31 - 1

    def resize(self, wanted: int, needed: int) -> list[torch.Tensor]:
        """Hold from `needed` to `wanted` blocks, or stay as it is and raise. Return each region as flat bytes.

        A region that is copied is freed at once if the caller has no tensor of it left. It may then move in vain.
        """
        ample = min(wanted, needed + max(needed // _SPARE_PART, _FEWEST_SPARE_BLOCKS))
        fallbacks = [region.fallback() for region in self._regions if isinstance(region, CopiedRegion)]
        if needed != self._blocks and not self._try(ample, may_shrink=needed < self._blocks):
            torch.cuda.empty_cache()  # the driver cannot take pages from torch's allocator
            if not self._try(needed):
                for go_back in fallbacks:
                    go_back()
                self._try(self._blocks)
                on_host = f", {needed * self._bytes_on(True)} more of pinned memory" * any(self._pinned)
                raise CacheFullError(
                    f"{self._device} has no room for a pool of {needed} blocks: "
                    f"{needed * self._bytes_on(False)} bytes{on_host}"
                )
        return self._tensors(self._blocks)

    def discard(self, start: int, stop: int) -> None:
        """Pages go back only from the end, by `resize`: a tensor with a hole would not be safe to touch."""

    def reserved(self) -> list[torch.Tensor]:
        """Each region with all the blocks that it may ever have, most without pages. Empty if the regions can move."""
        in_place = all(isinstance(region, pages.MappedRegion) for region in self._regions)
        return self._tensors(self._most_blocks) if in_place else []

    def _tensors(self, blocks: int) -> list[torch.Tensor]:
        return [region.tensor(blocks * size) for region, size in zip(self._regions, self._block_bytes, strict=True)]

    def _bytes_on(self, host: bool) -> int:
        return sum(size for size, pinned in zip(self._block_bytes, self._pinned, strict=True) if pinned == host)

    def _try(self, blocks: int, may_shrink: bool = True) -> bool:
        try:
            self._regions = self._regions or self._new_regions()
            if blocks > self._most_blocks:
                return False
            if self._device.type == "cuda":  # either call also gives a new thread the context that the driver needs
                (torch.cuda.synchronize if may_shrink else torch.cuda.mem_get_info)(self._device)
            for region, size in zip(self._regions, self._block_bytes, strict=True):
                region.resize(blocks * size)
        except torch.OutOfMemoryError:
            return False
        self._blocks = blocks
        return True

    def _new_regions(self) -> list[pages.MappedRegion | CopiedRegion]:
        """Each has addresses for its share of all the memory that there is."""
        if any(self._pinned):
            host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            self._most_blocks = min(self._most_blocks, host_bytes // self._bytes_on(True))
        if pages.can_map(self._device, False):
            device_bytes = torch.cuda.get_device_properties(self._device).total_memory
            self._most_blocks = min(self._most_blocks, device_bytes // self._bytes_on(False))
        return [self._new_region(size, pinned) for size, pinned in zip(self._block_bytes, self._pinned, strict=True)]

    def _new_region(self, block_bytes: int, pinned: bool) -> pages.MappedRegion | CopiedRegion:
        if self._most_blocks and pages.can_map(self._device, pinned):
            with contextlib.suppress(torch.OutOfMemoryError):  # thousands of pools have used up the addresses
                return pages.MappedRegion(self._device, pinned, self._most_blocks * block_bytes)
        return CopiedRegion(self._device, pinned)
