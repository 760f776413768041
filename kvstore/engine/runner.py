"""Runs one pass, all or nothing: reserve, run, commit. A pass that fails is truncated."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

import torch

from kvstore.blocks.staging import upload
from kvstore.engine.batch import Batch
from kvstore.engine.checkpoints import take_due
from kvstore.engine.layout import States
from kvstore.engine.plan import Plan
from kvstore.engine.pools import Hold, Store
from kvstore.engine.rows import Row, slots_of
from kvstore.interrupts import uninterrupted
from kvstore.retrieval.state import RetrievalState

Output = TypeVar("Output")


class Runner(ABC):
    """For one cache or scheduler. A subclass connects it to the buffers in which the model's recurrent layers work."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.plan: Plan | None = None  # during a pass
        self.read_counts: dict[torch.device, torch.Tensor] = {}  # keys read by sparse steps, and by dense ones
        self.loaded: tuple[list[Hold | None], bool] | None = None  # the slots in the buffers, and in which grad mode

    @abstractmethod
    def get_states(self) -> States:
        """The buffers."""

    @abstractmethod
    def put_states(self, states: States, slots: int) -> None:
        """Have the buffers hold `states`, which may be themselves, after that many slots. Empty texts have none."""

    def load_states(self, rows: list[Row], unused: int = 0, slots: torch.Tensor | None = None) -> None:
        """Have the buffers hold the states of `rows`, from those `slots`. In place if they fit, for graphs."""
        wanted = [row.state for row in rows] + [None] * unused, torch.is_inference_mode_enabled()
        if (pool := self.store.pools.states) is None or self.loaded == wanted:
            return
        self.loaded, buffers = None, self.get_states()
        if not any(wanted[0]):
            self.put_states({}, 0)
        else:
            slots = upload(slots_of(wanted[0]), self.store.caches[0].device).long() if slots is None else slots
            fits = all(
                (len(own), own.dtype) == (len(slots), pool.like[name].dtype)
                and not (own.is_inference() or own.requires_grad)
                for name, own in buffers.items()
            )
            self.put_states(pool.gather(slots, buffers if fits else {}), len(rows[0].ids))
        self.loaded = wanted

    def run(
        self, batch: Batch, forward: Callable[[Plan], Output], accept: Callable[[Output], None] | None = None
    ) -> Output:
        """Return what `forward` gives. `accept` gets it too, in one go with the commit. The caller holds the lock."""
        pools, is_alone = self.store.pools, not self.store.pools.in_pass
        remembered = [
            [table.retrieval and table.retrieval.prefix(table.length) for table in row.tables]
            for row in (batch.rows if batch.options.sparse else ())
        ]
        counters = [
            (cache.retrieval.counts, cache.retrieval.counts.clone()) for cache in self.store.caches if cache.retrieval
        ]
        try:
            plan, holds = self._reserve(batch, is_alone)
            if pools.states:
                self.load_states(batch.rows, max(batch.static_rows - len(holds), 0), plan.tensors["old_states"])
                self.loaded = None
            output = forward(plan)
            if pools.states:
                pools.states.scatter(plan.tensors["new_states"], self.get_states())
            self._commit(batch, holds, counters, is_alone, lambda: accept and accept(output))
        except BaseException:
            self._rewind(batch, remembered, is_alone)
            raise
        return output

    @uninterrupted
    def _reserve(self, batch: Batch, is_alone: bool) -> tuple[Plan, list[Hold]]:
        pools, holds, slots = self.store.pools, [], {}
        if pools.dropped:
            pools.collect()
        if pools.states:
            holds, old = pools.new_slots(len(batch.rows)), slots_of(row.state for row in batch.rows)
            slots = {"old_states": batch.padded(old), "new_states": slots_of(holds)}
        self.plan, pools.in_pass = Plan(batch, slots, is_alone), True
        return self.plan, holds

    @uninterrupted
    def _commit(
        self,
        batch: Batch,
        holds: list[Hold],
        counters: list[tuple[torch.Tensor, torch.Tensor]],
        is_alone: bool,
        accept: Callable[[], object],
    ) -> None:
        assert self.plan is not None
        digests = [()] * len(batch.rows) if batch.digests is None else batch.digests.tolist()
        for index in self.plan.encoded:
            for row in batch.rows:
                row.cross_length = row.tables[index].length
        changes = zip(batch.rows, batch.past, batch.ids, digests, batch.lengths, batch.origins, strict=True)
        for number, (row, past, ids, own_digests, length, origin) in enumerate(changes):
            if row.identity is not batch.identity:
                own = batch.identity.of_row(number)
                row.identity = own.joined(row.identity) if row.identity and row.length else own
            row.record(past, ids, own_digests)
            row.length, row.origin = length, origin
        if holds:
            for row, hold in zip(batch.rows, holds, strict=True):
                row.state = hold
            self.loaded = [*holds, *[None] * (batch.static_rows - len(holds))], torch.is_inference_mode_enabled()
        for counts, before in counters:
            self.read_counts = self.read_counts | {
                counts.device: self.read_counts.get(counts.device, 0) + (counts - before)
            }
        self.plan, self.store.pools.in_pass = None, not is_alone
        for row in batch.rows:
            if row.due:
                take_due(row, 1 if batch.packed else len(batch.rows))
        accept()

    @uninterrupted
    def _rewind(self, batch: Batch, remembered: list[list[RetrievalState | None]], is_alone: bool) -> None:
        """Cut each table back to its row. After a commit there is nothing to cut."""
        self.plan, self.store.pools.in_pass = None, not is_alone
        for number, row in enumerate(batch.rows):
            for index, (kind, table) in enumerate(zip(self.store.pools.kinds, row.tables, strict=False)):
                if table.length > (length := row.length if kind.spec.rule else row.cross_length):
                    row.store.owners[index].truncate(table, length)
                    table.retrieval = remembered[number][index] if remembered else table.retrieval
        if not batch.packed:
            self.load_states(batch.rows)
