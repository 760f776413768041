"""A text as a chain of block hashes, and the one rule for how much of it some blocks can serve."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from kvstore.engine.pools import Pools


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    count = min(len(a), len(b))
    differing = np.flatnonzero(a[:count] != b[:count])
    return int(differing[0]) if len(differing) else count


class Text:
    def __init__(self, key: str, symbols: np.ndarray, block_size: int) -> None:
        """`key` is all that decides the keys beside the `symbols`: int64, each token's id mixed with its digest."""
        self.key, self.symbols, self.block_size = key, symbols, block_size
        self.hashes = [hashlib.sha256(key.encode()).digest()]  # of the text before each block
        for start in range(0, len(symbols) - block_size + 1, block_size):
            self.hashes.append(hashlib.sha256(self.hashes[-1] + symbols[start : start + block_size].tobytes()).digest())

    def tail(self, length: int) -> bytes:
        """The symbols in the last block of the first `length`, whole or not."""
        return self.symbols[(length - 1) // self.block_size * self.block_size : length].tobytes()

    def shared_blocks(self, other: "Text") -> int:
        count = min(len(self.hashes), len(other.hashes))
        if count < 2 or self.hashes[1] != other.hashes[1]:
            return 0
        return bisect_left(range(count), True, key=lambda n: self.hashes[n] != other.hashes[n]) - 1


def longest_start(pools: Pools, lengths: range, whole: list[list[bool]], has_end: Callable[[int], bool]) -> int:
    """The last of `lengths` that reading can go on from, or 0.

    `whole` says for each of `Pools.parts` which whole blocks there are. `has_end` says whether there is the rest of a
    length: its last, partial blocks, and its recurrent states.
    """
    gaps = [np.cumsum([0, *(not present for present in own)]).tolist() for own in whole]  # before each block
    for length in reversed(lengths):
        count, parts = length // pools.options.block_size, zip(pools.parts, gaps, strict=True)
        spans = ((own, span) for part, own in parts for span in part.needed_blocks(length))
        if all(own[min(span.start, count)] == own[min(span.stop, count)] for own, span in spans) and has_end(length):
            return length
    return 0
