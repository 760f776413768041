"""The checkpoints that a prefix cache holds in memory, under a limit on their bytes."""

from collections import OrderedDict
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from kvstore.blocks.pool import Pool
from kvstore.hf.prefix.tree import Entry, Found, PrefixTree
from kvstore.hf.storage.store import Checkpoint, Pools


class Prefix(NamedTuple):
    """A checkpoint, with all that its keys were computed from."""

    key: str  # the model and its settings
    symbols: np.ndarray  # int64: a token's id, mixed with the digest of its other inputs
    checkpoint: Checkpoint


class Resident:
    """One thread uses it at a time."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.used_bytes = max_bytes, 0
        self.unsaved: dict[Entry, None] = {}  # used since they were last written out
        self._trees: dict[tuple[Pools, str], PrefixTree] = {}
        self._keys: OrderedDict[Entry, str] = OrderedDict()  # the least recently used first
        self._holders: WeakKeyDictionary[Pool, np.ndarray] = WeakKeyDictionary()  # how many entries have each block

    def find(self, pools: Pools, key: str, symbols: np.ndarray, unit: int) -> Found:
        found = self._trees.get((pools, key), PrefixTree()).find(symbols, unit)
        if found.entry:
            self._use(found.entry)
        return found

    def nearest(self, prefix: Prefix) -> tuple[Entry | None, int]:
        return self._trees.get((prefix.checkpoint.pools, prefix.key), PrefixTree()).nearest(prefix.symbols)

    def _use(self, entry: Entry) -> None:
        self._keys.move_to_end(entry)
        self.unsaved.pop(entry, None)
        self.unsaved[entry] = None

    def prefix_of(self, entry: Entry) -> Prefix:
        return Prefix(self._keys[entry], entry.symbols(), entry.value)

    def add(self, prefix: Prefix) -> list[Prefix]:
        """Return those that have to go to make room."""
        key, symbols, checkpoint = prefix
        if checkpoint.nbytes > self.max_bytes:
            return [prefix]
        tree = self._trees.setdefault((checkpoint.pools, key), PrefixTree())
        entry, needless = tree.add(symbols, checkpoint.earliest, checkpoint)
        if entry not in self._keys:
            self._keys[entry] = key
            self._count(checkpoint, 1)
        self._use(entry)
        for each in needless:
            self._remove(each)
        evicted = []
        while self.used_bytes > self.max_bytes:
            evicted.append(self.prefix_of(oldest := next(iter(self._keys))))
            self._remove(oldest)
        return evicted

    def clear(self) -> None:
        while self._keys:
            self._remove(next(iter(self._keys)))

    def _remove(self, entry: Entry) -> None:
        space = entry.value.pools, self._keys.pop(entry)
        self._trees[space].remove(entry)
        if not self._trees[space].root.children:
            del self._trees[space]
        self.unsaved.pop(entry, None)
        self._count(entry.value, -1)

    def _count(self, checkpoint: Checkpoint, change: int) -> None:
        """A block counts once, however many entries have it."""
        self.used_bytes += change * checkpoint.state_bytes
        for sequences, frozen in checkpoint.parts():
            pool, blocks = sequences.pool, np.array(frozen.blocks, np.int64)
            holders = self._holders.get(pool, np.zeros(0, np.int32))
            if blocks.max(initial=-1) >= len(holders):
                holders = self._holders[pool] = np.pad(holders, (0, int(blocks.max()) + 1))
            holders[blocks] += change
            self.used_bytes += change * pool.block_bytes * int(np.count_nonzero(holders[blocks] == max(change, 0)))
