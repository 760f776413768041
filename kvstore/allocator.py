"""Which blocks are free, and how many sequences share each of the others."""

from array import array

import torch

# From this many blocks on, one tensor operation counts them faster than a Python loop.
BULK_BLOCKS = 64


def block_ids(blocks: "list[int] | range | tuple[()]" = ()) -> "array[int]":
    return array("i", blocks)


class Allocator:
    def __init__(self) -> None:
        self._users = block_ids()  # for each block that was ever handed out
        self._free = block_ids()

    @property
    def used(self) -> int:
        return len(self._users) - len(self._free)

    @property
    def touched(self) -> int:
        """Blocks from this one on were never handed out, and hold zeros."""
        return len(self._users)

    def users(self, block: int) -> int:
        return self._users[block]

    def take(self, count: int) -> tuple["array[int]", int]:
        """Return `count` blocks, and how many of them, at the front, were used before."""
        recycled = min(count, len(self._free))
        blocks = self._free[len(self._free) - recycled :]
        del self._free[len(self._free) - recycled :]
        self.share(blocks)
        blocks.extend(range(self.touched, self.touched + count - recycled))
        self._users.extend(block_ids([1]) * (count - recycled))
        return blocks, recycled

    def share(self, blocks: "array[int]") -> None:
        """`blocks` are distinct."""
        if len(blocks) >= BULK_BLOCKS:
            self._count(blocks, 1)
            return
        for block in blocks:
            self._users[block] += 1

    def release(self, blocks: "array[int]") -> None:
        if len(blocks) >= BULK_BLOCKS:
            self._free.extend(self._count(blocks, -1))
            return
        for block in blocks:
            self._users[block] -= 1
            if self._users[block] == 0:
                self._free.append(block)

    def _count(self, blocks: "array[int]", change: int) -> list[int]:
        """Change each block's count and return those that are left with no user."""
        ids = torch.frombuffer(blocks, dtype=torch.int32)
        users = torch.frombuffer(self._users, dtype=torch.int32)
        counts = users[ids] + change
        users[ids] = counts
        return ids[counts == 0].tolist()
