"""A pool's memory on the host: it reserves few addresses, grows by moving pages, and gives free ones back."""

import contextlib
import ctypes
import functools
import mmap
import resource
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import CacheFullError

HOST = torch.device("cpu")
HUGE_PAGE_BYTES = 2 << 20
# Addresses are reserved ahead, so that a pool seldom moves. Of these, a process has room for half a million.
FIRST_RESERVED_BYTES = 256 << 20
RESERVED_GROWTH = 8
# Writable pages count toward a limit on data even if unwritten. Past this size, at most half of them are spare.
FIRST_WRITABLE_BYTES = 2 << 20
_WRITABLE = mmap.PROT_READ | mmap.PROT_WRITE
# Python names this flag only from 3.13 on.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
# mremap's MAYMOVE, FIXED and DONTUNMAP. With the last, a tensor from before the move reads zeros and cannot crash.
_MOVE_FLAGS = 1 | 2 | 4


def _addresses(size_bytes: int, access: int) -> mmap.mmap:
    """Addresses that hold zeros. A page costs memory only once it is written."""
    return mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE, access)


@functools.cache
def _has_huge_pages() -> bool:
    """Only those of 2 MiB are worth asking for: under 64 KiB pages a huge one has 512 MiB."""
    size = Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
    return size.exists() and int(size.read_text()) == HUGE_PAGE_BYTES


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _move_pages(source: int, target: int, size_bytes: int) -> bool:
    """Hand pages to another address without copying them, where the system can (Linux 5.7 and later)."""
    if sys.platform != "linux":
        return False
    size = ctypes.c_size_t(size_bytes)
    return bool(_libc().mremap(ctypes.c_void_p(source), size, size, _MOVE_FLAGS, ctypes.c_void_p(target)) != -1)


class _Region:
    """One part of one layer, for every block."""

    def __init__(self, size_bytes: int, small_bytes: int) -> None:
        self.small_bytes = small_bytes
        unit = HUGE_PAGE_BYTES if size_bytes > HUGE_PAGE_BYTES else mmap.PAGESIZE
        self.size_bytes, self.used_bytes = size_bytes + -size_bytes % unit, 0
        self.map = _addresses(self.size_bytes + unit - mmap.PAGESIZE, access=0)
        self.start = -(mapped := np.frombuffer(self.map, np.uint8).ctypes.data) % unit
        self.address = mapped + self.start
        self.cuts = {0, small_bytes}  # where the system's mappings may end. One move cannot span two.
        if _has_huge_pages():  # a short text would pay for a whole one in every layer
            self.map.madvise(mmap.MADV_NOHUGEPAGE)

    def take_over(self, old: "_Region") -> None:
        """Move the contents of a smaller region here."""
        self.cuts |= old.cuts
        for start, end in pairwise(sorted(cut for cut in old.cuts if cut <= old.used_bytes)):
            if not _move_pages(old.address + start, self.address + start, end - start):
                ctypes.memmove(self.address + start, old.address + start, end - start)

    def use(self, size_bytes: int) -> torch.Tensor:
        """Return the first `size_bytes`, with a storage of their own."""
        if self.used_bytes <= self.small_bytes < size_bytes and _has_huge_pages():
            self.map.madvise(mmap.MADV_HUGEPAGE, self.start + self.small_bytes)
        used_bytes = size_bytes + -size_bytes % (HUGE_PAGE_BYTES if size_bytes > HUGE_PAGE_BYTES else mmap.PAGESIZE)
        if _libc().mprotect(ctypes.c_void_p(self.address), ctypes.c_size_t(used_bytes), _WRITABLE):
            raise OSError("the system refuses more writable pages")
        self.used_bytes, self.cuts = used_bytes, self.cuts | {used_bytes}
        memory: Any = (ctypes.c_char * size_bytes).from_address(self.address)
        memory.owner = self.map
        return torch.frombuffer(memory, dtype=torch.uint8)

    def discard(self, start: int, stop: int) -> None:
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if start < stop:
            with contextlib.suppress(OSError):  # the process has locked its pages
                self.map.madvise(mmap.MADV_DONTNEED, self.start + start, stop - start)


class HostMemory:
    def __init__(self, block_bytes: list[int], small_bytes: int = HUGE_PAGE_BYTES) -> None:
        """Each region has huge pages after its first `small_bytes`. They are faster, but the last is partly wasted."""
        self._block_bytes, self._small_bytes = block_bytes, small_bytes
        self._regions: list[_Region] = []
        self._blocks = 0  # that have addresses

    def resize(self, wanted: int, needed: int) -> list[torch.Tensor]:
        block_bytes = sum(self._block_bytes)
        is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
        ample = (
            0 if is_limited or wanted == needed else max(FIRST_RESERVED_BYTES // block_bytes, RESERVED_GROWTH * needed)
        )
        wanted = min(wanted, max(2 * needed, FIRST_WRITABLE_BYTES // block_bytes))
        while True:
            try:
                _addresses(wanted * block_bytes, _WRITABLE).close()  # so that no region grows unless all can
                return self._grow(wanted, needed, max(ample, wanted))
            except (OSError, OverflowError) as error:  # a limit on addresses or data, or strict overcommit
                if wanted == needed:
                    raise CacheFullError(
                        f"cannot reserve {needed * block_bytes} bytes for the pool: {error}"
                    ) from error
                wanted, ample = (wanted + needed) // 2, 0

    def _grow(self, wanted: int, needed: int, ample: int) -> list[torch.Tensor]:
        moves = needed > self._blocks
        blocks = ample if moves else self._blocks
        regions = [_Region(size * ample, self._small_bytes) for size in self._block_bytes] if moves else self._regions
        tensors = [
            region.use(size * min(wanted, blocks)) for size, region in zip(self._block_bytes, regions, strict=True)
        ]
        for region, old in zip(regions, self._regions if moves else (), strict=False):
            region.take_over(old)
        self._blocks, self._regions = blocks, regions
        return tensors

    def discard(self, start: int, stop: int) -> None:
        for size, region in zip(self._block_bytes, self._regions, strict=True):
            region.discard(start * size, stop * size)
