"""Growable, zero-filled memory for a pool: several regions that each hold the same number of blocks."""

import contextlib
import mmap
import os
import sys
from typing import Protocol

import torch

from .errors import CacheFullError

HOST = torch.device("cpu")
HUGE_PAGE_BYTES = 2 << 20
# Python names this flag only from 3.13 on.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class Memory(Protocol):
    def resize(self, wanted: int, needed: int) -> list[torch.Tensor]:
        """Grow to `wanted` blocks, or at least `needed`. Return each region as flat bytes, with its own storage."""


class HostMemory:
    """Reserves addresses once, so that growing moves nothing and a page costs memory only when it is written."""

    def __init__(self, block_bytes: list[int], max_blocks: int | None) -> None:
        self._block_bytes = block_bytes
        # Twice the machine's memory leaves room for swap.
        machine_blocks = 2 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // sum(block_bytes)
        self._reserved = max_blocks or max(machine_blocks, 1)
        while True:
            self._starts = [0]
            for size in block_bytes:
                self._starts.append(self._starts[-1] - (-size * self._reserved // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES)
            try:
                self._map = mmap.mmap(-1, self._starts[-1], mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
                break
            except (OSError, OverflowError) as error:  # an address-space limit, or strict overcommit
                if max_blocks is not None or self._reserved == 1:
                    raise CacheFullError(f"cannot reserve {self._starts[-1]} bytes for the pool: {error}") from error
                self._reserved //= 2
        self._ask_for_huge_pages()

    def _ask_for_huge_pages(self) -> None:
        """Except at the start of each region: a small cache would pay for a whole huge page in every layer."""
        if not hasattr(mmap, "MADV_HUGEPAGE"):
            return
        with contextlib.suppress(OSError):  # a kernel built without them
            self._map.madvise(mmap.MADV_HUGEPAGE)
            for start in self._starts[:-1]:
                self._map.madvise(mmap.MADV_NOHUGEPAGE, start, HUGE_PAGE_BYTES)

    def resize(self, wanted: int, needed: int) -> list[torch.Tensor]:
        if needed > self._reserved:
            raise CacheFullError(f"the pool needs {needed} blocks, but this machine has room for {self._reserved}")
        blocks = min(wanted, self._reserved)
        return [
            torch.frombuffer(self._map, dtype=torch.uint8, count=blocks * size, offset=start)
            for start, size in zip(self._starts, self._block_bytes, strict=False)
        ]
