"""Which blocks are free, and how many sequences share each of the others."""

from array import array
from collections.abc import Iterable

import numpy as np

BULK_BLOCKS = 32  # from this many on, NumPy counts blocks faster than a Python loop
# A block's count has its users in the low half. In the high half are its pins, which keep it for an undo.
_PIN = 1 << 32


def block_ids(blocks: Iterable[int] = ()) -> "array[int]":
    return array("i", blocks)


class Allocator:
    """Methods that take several blocks want them distinct."""

    def __init__(self) -> None:
        self._counts = array("q")  # for each block that was ever handed out
        self._free = block_ids()  # taken from the end
        self._given_back = 0  # of `_free`, at its start: blocks whose pages the system has
        self.spans_caches = False  # a block's users may be in several caches, so each must count its own blocks

    @property
    def used(self) -> int:
        return len(self._counts) - len(self._free)

    @property
    def idle(self) -> int:
        """Free blocks that still take up memory."""
        return len(self._free) - self._given_back

    def users(self, block: int) -> int:
        return self._counts[block] % _PIN

    def pins(self, block: int) -> int:
        return self._counts[block] // _PIN

    def take(self, count: int) -> tuple["array[int]", int]:
        """Return `count` blocks, and how many of them, at the front, were used before. The others hold zeros."""
        recycled = min(count, len(self._free))
        blocks = self._free[len(self._free) - recycled :]
        del self._free[len(self._free) - recycled :]
        self._given_back = min(self._given_back, len(self._free))
        self.share(blocks)
        blocks.extend(range(len(self._counts), len(self._counts) + count - recycled))
        self._counts.extend(array("q", [1]) * (count - recycled))
        return blocks, recycled

    def share(self, blocks: "array[int]") -> int:
        """Add a user to each block. Return how many had none."""
        return self._count(blocks, 1)

    def release(self, blocks: "array[int]") -> int:
        """Take a user from each block. Return how many are left with none."""
        return self._count(blocks, -1)

    def pin(self, blocks: "array[int]") -> None:
        self._count(blocks, _PIN)

    def unpin(self, blocks: "array[int]") -> None:
        self._count(blocks, -_PIN)

    def give_back(self) -> "array[int]":
        """Return the free blocks, in order, and count them as having no pages from now on."""
        self._free, self._given_back = block_ids(sorted(self._free)), len(self._free)
        return self._free

    def _count(self, blocks: "array[int]", change: int) -> int:
        """Change each block's count. Return how many have no user before a gain, or after a loss."""
        gained = max(change, 0)
        if len(blocks) >= BULK_BLOCKS:
            ids, counts = np.frombuffer(blocks, np.int32), np.frombuffer(self._counts, np.int64)
            counts[ids] = after = counts[ids] + change
            self._free.extend(ids[after == 0].tolist())
            return int(np.count_nonzero((after - gained) % _PIN == 0))
        unused = 0
        for block in blocks:
            self._counts[block] = count = self._counts[block] + change
            unused += (count - gained) % _PIN == 0
            if count == 0:
                self._free.append(block)
        return unused
