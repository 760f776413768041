"""A row: one text, with a block table for each kind of layer and a slot of recurrent states."""

from array import array
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Numbers
from functools import partial

import numpy as np
import torch

from kvstore.blocks.sequences import Sequences
from kvstore.blocks.step import Sequence
from kvstore.engine.identity import Identity
from kvstore.engine.pools import Hold, Pools, Store
from kvstore.interrupts import uninterrupted

PAD = -2  # in `Row.ids`: a padded slot, for which nothing is stored
UNKNOWN = -1  # in `Row.ids`: a stored token that came without its id


def _free(owners: list[Sequences], tables: list[Sequence]) -> None:
    while tables:
        owners[len(tables) - 1].free(tables.pop())


def slots_of(holds: Iterable[Hold | None]) -> np.ndarray:
    return np.array([hold.number if hold else 0 for hold in holds], np.int64)


class Row:
    """The model counts *slots*, padding included. The tables hold real tokens only, so padding costs nothing.

    Slots are only ever added; `fork` cuts. A *checkpoint* is a fork that stays as it is, to go back to.
    """

    def __init__(self, store: Store) -> None:
        """The caller adds the tables."""
        self.store = store
        self.tables: list[Sequence] = []  # by kind
        self.state: Hold | None = None
        self.ids = array("i")  # for each slot
        self.digests = array("q")  # of the first slots' other inputs, such as unusual positions; the rest have 0
        self.length = self.cross_length = 0  # stored tokens: its own, and an encoder's
        self.left_padding = 0  # slots
        self.mask: np.ndarray | None = None  # the latest attention mask, if it hid stored tokens
        self.floor = 0  # the fewest slots it can be cut to
        self.origin = 0  # the position id of its first token
        self.identity: Identity | None = None  # None while it is empty
        self.checkpoints: tuple[Row, ...] = ()  # by rising length
        self.due: Mapping[int, bool] = {}  # the slots at which it takes more, and whether texts branch there
        self.is_branch = False  # of a checkpoint
        store.pools.free_with(self, partial(_free, store.owners, self.tables))

    @classmethod
    @uninterrupted
    def empty(cls, store: Store) -> "Row":
        with store.pools.lock:
            row = cls(store)
            row.tables += [owner.create() for owner in store.owners]
        return row

    def id_tensor(self) -> torch.Tensor:
        """A copy of `ids`, int32 [slots]."""
        return torch.from_numpy(np.array(self.ids, np.int32))

    def digest_tensor(self) -> torch.Tensor:
        """The digest of every slot, int64 [slots]."""
        return torch.from_numpy(np.pad(np.array(self.digests, np.int64), (0, len(self.ids) - len(self.digests))))

    def record(self, start: int, ids: list[int], digests: Numbers[int] = ()) -> None:
        """Note what the slots from `start` on hold. No `digests` stands for zeros."""
        del self.ids[start:], self.digests[start:]
        if any(digests):
            self.digests.extend([0] * (start - len(self.digests)) + list(digests))
        self.ids.extend(ids)
        if self.left_padding >= start:
            self.left_padding = start + next((slot for slot, token in enumerate(ids) if token != PAD), len(ids))

    def states(self) -> dict[str, torch.Tensor]:
        """A copy of its recurrent states, each [1, ...]."""
        with self.store.pools.lock:
            pool = self.store.pools.states
            return pool.gather(torch.from_numpy(slots_of([self.state])), {}) if pool else {}

    def parts(self) -> list[tuple[Sequences, Sequence]]:
        """Its table in each of `Pools.parts`."""
        return [
            part for owner, table in zip(self.store.owners, self.tables, strict=True) for part in owner.parts(table)
        ]

    def size_bytes(self, only_windows: bool = False) -> int:
        """With its states. A longer text has the same blocks, but for those of windows."""
        parts = [(owner, table) for owner, table in self.parts() if owner.window or not only_windows]
        states = self.store.pools.states
        return sum(len(table.blocks) * owner.pool.block_bytes for owner, table in parts) + (
            states.slot_bytes if states else 0
        )

    def _earliest_table(self) -> int:
        return max(
            self.floor, *(owner.earliest(table) for owner, table in zip(self.store.owners, self.tables, strict=True))
        )

    def earliest(self) -> int:
        """The fewest tokens that it can be cut to without a checkpoint, and go on exactly."""
        return self.length if self.store.pools.states else self._earliest_table()

    def latest_start(self, most: int) -> int:
        """The most tokens, up to `most`, that a fork can be cut to and go on from exactly."""
        sources = (self, *self.checkpoints)
        return max((min(each.length, most) for each in sources if each.earliest() <= most), default=0)

    def tokens_in(self, slots: int) -> int:
        """How many tokens the first `slots` slots hold."""
        return self.length - (len(self.ids) - slots) + self.ids[slots:].count(PAD)

    @uninterrupted
    def fork(self, slots: int | None = None, store: Store | None = None) -> "Row":
        """Return a row that shares the first `slots` slots, in any store of the pools."""
        slots, store = len(self.ids) if slots is None else slots, store or self.store
        length, source = self.tokens_in(slots), self
        if length < self.length:
            source = next(
                (each for each in (self, *self.checkpoints) if each.earliest() <= length <= each.length), self
            )
        # Every table keeps its first block, unless it is a window's without sink tokens, which refuses by itself.
        if 0 < slots < self.floor or store.pools.options.block_size < length < source._earliest_table():
            raise ValueError(
                f"the cache cannot go back to token {length}: its windows or exact copies have released what is needed"
                f" to go on from before token {self._earliest_table()}"
            )
        with store.pools.lock:
            row = Row(store)
            vars(row).update(vars(self), store=store, tables=row.tables, length=length, is_branch=False)
            for kind, owner, table in zip(store.pools.kinds, store.owners, source.tables, strict=True):
                kept = length if kind.spec.rule else self.cross_length
                row.tables.append(owner.fork(table, kept) if kept else owner.create())
        row.ids, row.digests, row.mask = (
            self.ids[:slots],
            self.digests[:slots],
            None if self.mask is None else self.mask[:slots],
        )
        row.floor, row.left_padding = min(self.floor, slots), min(self.left_padding, slots)
        row.state = source.state if source.length == length else None
        row.checkpoints = tuple(each for each in self.checkpoints if each.length <= length)
        return row

    @uninterrupted
    def checkpoint(self, slots: int | None = None) -> "Row":
        """A fork that counts toward no cap, and has only what going on from there needs."""
        with self.store.pools.lock:
            row = self.fork(slots, Store(self.store.pools, capped=False))
            for owner, table in row.parts():
                owner.expire(table)
        row.checkpoints, row.due = (), {}
        row.forget_importance()
        return row

    def forget_importance(self) -> None:
        """Clear what earlier queries made of the keys, so that a new prompt is judged as in a fresh cache."""
        for table in self.tables:
            if table.retrieval:
                table.retrieval.importance.clear()


def keep_states(rows: list[Row], states: Mapping[str, torch.Tensor]) -> None:
    """Give each row a copy of its recurrent `states`, each [rows, ...], if the model has any."""
    if pool := (pools := rows[0].store.pools).states:
        holds = pools.new_slots(len(rows))
        pool.scatter(torch.from_numpy(slots_of(holds)), states)
        for row, hold in zip(rows, holds, strict=True):
            row.state = hold


@uninterrupted
def release(pools: Pools, rows: Iterable[Row]) -> None:
    """Give back the blocks of `rows` now, whoever still refers to them."""
    with pools.lock:
        for row in rows:
            _free(row.store.owners, row.tables)
            row.checkpoints, row.state = (), None
        pools.collect()
