"""The rows of one `PagedCache`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kvstore.hf.reuse.digests import digests_of
from kvstore.hf.storage.store import Row, Store
from kvstore.interrupts import uninterrupted

MOST_UNREAD_STEPS = 1024  # each holds a few small tensors, and reading them makes a GPU wait


class Unread(NamedTuple):
    """A decode step's inputs, which stay on their device until someone asks for the ids."""

    tensors: dict[str, torch.Tensor]  # `input_ids`, and those that enter its digest
    has_media: bool

    @property
    def kind(self) -> Any:
        return self.has_media, [(name, tensor.shape, tensor.device) for name, tensor in self.tensors.items()]


class Batch:
    """Rows of equally many slots."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.model_id = id(store.pools.model())
        self.rows: list[Row] = []
        self.slots = 0
        self.cross_slots = 0
        self.prompt_length: int | None = None
        self.marks: dict[int, bool] = {}  # the slots at which checkpoints are due, and whether texts part there
        self.unread: list[Unread] = []  # for the last slots, whose ids the rows still have as unknown
        self.read_counts: dict[torch.device, torch.Tensor] = {}  # keys read by sparse steps, and by dense ones
        self.packed = False  # a scheduler's: the rows of a pass have different lengths
        self.undoable = False  # a call has begun that will be undone if it fails
        # During `generate`:
        self.generating = False
        self.identified = False  # the model's weights have been examined
        self.repeated = 0  # leading inputs of the next pass that are already stored
        # During a pass:
        self.in_pass = False
        self.plan: Any = None
        self.traced_slots: torch.Tensor | None = None  # stands in for `slots` where a graph must not depend on them

    @uninterrupted
    def replace(self, rows: list[Row]) -> None:
        old, self.rows, self.unread = self.rows, rows, []
        self.measure()
        self.store.release(set(old) - set(rows))

    def measure(self) -> None:
        """Bring the lengths that the model reads up to date with the rows."""
        self.slots = len(self.rows[0].ids) if self.rows else 0
        self.cross_slots = self.rows[0].cross_length if self.rows else 0

    @uninterrupted
    def read_ids(self) -> list[Row]:
        """Fetch the unread steps' ids, and return the rows."""
        if steps := self.unread:
            inputs = {name: torch.cat([step.tensors[name] for step in steps], -1).cpu() for name in steps[0].tensors}
            ids, start = inputs.pop("input_ids"), self.slots - len(steps)
            before = [row.length - len(steps) for row in self.rows]
            digests = digests_of(self.store.pools.config, inputs, steps[0].has_media, ids, start, before)
            for row, own_ids, own in zip(self.rows, ids.tolist(), digests.tolist(), strict=True):
                row.record(start, own_ids, own)
            self.unread = []
        return self.rows

    @uninterrupted
    def select(self, sources: Sequence[int], slots: int | None = None) -> None:
        """Make row `i` the first `slots` slots of the present row `sources[i]`. A failure changes nothing."""
        whole, present = slots is None or slots == self.slots, self.read_ids()
        rows: list[Row] = []
        taken: set[int] = set()
        for source in sources:
            rows.append(present[source] if whole and source not in taken else present[source].fork(slots))
            taken.add(source)
        self.replace(rows)
        if self.prompt_length is not None and not whole:
            self.prompt_length = min(self.prompt_length, self.slots)
