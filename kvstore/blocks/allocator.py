"""Which blocks are free, and how many sequences hold each of the others."""

from array import array
from collections.abc import Iterable

import numpy as np

BULK_BLOCKS = 32  # from this many on, NumPy counts blocks faster than a Python loop


def block_ids(blocks: Iterable[int] = ()) -> "array[int]":
    return array("i", blocks)


class Allocator:
    """Methods that take several blocks want them distinct."""

    def __init__(self) -> None:
        self.holders = array("i")  # for each block that was ever handed out
        self._free = block_ids()  # taken from the end
        self._given_back = 0  # of `_free`, at its start: blocks whose pages the system has

    @property
    def used(self) -> int:
        return len(self.holders) - len(self._free)

    @property
    def idle(self) -> int:
        """Free blocks that still take up memory."""
        return len(self._free) - self._given_back

    def take(self, count: int) -> tuple["array[int]", int]:
        """Return `count` blocks, and how many of them, at the front, were used before. The others hold zeros."""
        recycled = min(count, len(self._free))
        blocks = self._free[len(self._free) - recycled :]
        del self._free[len(self._free) - recycled :]
        self._given_back = min(self._given_back, len(self._free))
        self.share(blocks)
        blocks.extend(range(len(self.holders), len(self.holders) + count - recycled))
        self.holders.extend(array("i", [1]) * (count - recycled))
        return blocks, recycled

    def share(self, blocks: "array[int]") -> None:
        self._count(blocks, 1)

    def release(self, blocks: "array[int]") -> None:
        self._count(blocks, -1)

    def give_back(self) -> "array[int]":
        """Return the free blocks, in order, and count them as having no pages from now on."""
        self._free, self._given_back = block_ids(sorted(self._free)), len(self._free)
        return self._free

    def shorten(self, count: int) -> None:
        """Forget the blocks from `count` on, which are free."""
        del self.holders[count:]
        self._free, self._given_back = block_ids(block for block in self._free if block < count), 0

    def _count(self, blocks: "array[int]", change: int) -> None:
        if len(blocks) >= BULK_BLOCKS:
            ids, holders = np.frombuffer(blocks, np.int32), np.frombuffer(self.holders, np.int32)
            holders[ids] = after = holders[ids] + change
            self._free.extend(ids[after == 0].tolist())
            return
        for block in blocks:
            self.holders[block] += change
            if not self.holders[block]:
                self._free.append(block)
