"""The one way to undo a call: go back to a fork that was taken before it."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from kvstore.blocks.step import Sequence
from kvstore.hf.storage.batch import Batch
from kvstore.hf.storage.store import Row
from kvstore.interrupts import uninterrupted

Result = TypeVar("Result")


def copy_states(value: Any) -> Any:
    """Copy a recurrent layer's attributes: models write to its tensors in place."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: copy_states(item) for key, item in value.items()}
    return copy.copy(value) if isinstance(value, list) else value


class _SavedRow(NamedTuple):
    row: Row
    fields: dict[str, Any]
    slots: int
    forks: list[Sequence]


class Undo:
    """For one call. Within another call on the same batch it does nothing, as that one will be undone whole."""

    def __init__(self) -> None:
        self.batch: Batch | None = None

    def run(self, work: Callable[[], Result]) -> Result:
        """Run `work`, which calls `begin` before it changes anything."""
        try:
            result = work()
            self.keep()
            return result
        except BaseException:
            self._restore()
            raise

    @uninterrupted
    def begin(self, batch: Batch, recurrent: list[Any], rows: list[Row] | None = None) -> None:
        """Take the fork: of `rows`, which are the batch's by default, and of the `recurrent` layers' states."""
        if batch.undoable:
            return
        # The layers go on with copies, which are also writable if the originals date from inference mode.
        self._states = [(layer, dict(vars(layer)), copy_states(vars(layer))) for layer in recurrent]
        self._fields = {**vars(batch), "unread": list(batch.unread)}
        with batch.store.pools.lock:
            self._rows = [
                _SavedRow(row, dict(vars(row)), len(row.ids), [own.pin(own.find(seq)) for own, seq in _places(row)])
                for row in (batch.rows if rows is None else rows)
            ]
        for layer, _, copied in self._states:
            vars(layer).update(copied)
        self.batch, batch.undoable = batch, True

    @uninterrupted
    def keep(self) -> None:
        """Drop the fork."""
        batch, self.batch = self.batch, None
        if batch is None:
            return
        batch.undoable, batch.generating, batch.identified, batch.repeated = False, False, False, 0
        with self._fields["store"].pools.lock:
            for saved in self._rows:
                for cache, fork in zip(saved.row.store.caches, saved.forks, strict=True):
                    cache.sequences.unpin(fork)
        del self._rows, self._states, self._fields

    @uninterrupted
    def _restore(self) -> None:
        if (batch := self.batch) is None:
            return
        with self._fields["store"].pools.lock:
            batch.store.release(batch.rows)
            self._fields["store"].release(saved.row for saved in self._rows)
            for row, fields, slots, forks in self._rows:
                vars(row).update(fields)
                del row.ids[slots:], row.digests[slots:]
                for (sequences, _), fork in zip(_places(row), forks, strict=True):
                    sequences.revive(fork)
        vars(batch).update(self._fields)
        for layer, state, _ in self._states:
            vars(layer).clear()
            vars(layer).update(state)
        self.keep()


def _places(row: Row) -> list[tuple[Any, int]]:
    return [(cache.sequences, seq) for cache, seq in zip(row.store.caches, row.seqs, strict=True)]
