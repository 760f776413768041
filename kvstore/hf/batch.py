"""The rows of one `PagedCache`, with the recurrent states of a hybrid model beside them."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

from kvstore.hf.identity import same_adapters
from kvstore.hf.interrupts import uninterrupted
from kvstore.hf.passes import OBSERVED_QUERIES
from kvstore.hf.pool import UNKNOWN, Pool, Row


class Batch:
    """Rows of equally many slots. Every change builds its new rows first, so that a failure changes nothing."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.rows: list[Row] = []
        self.slots = 0
        self.cross_slots = 0
        self.prompt_length: int | None = None
        self.repeated = 0  # leading inputs of the next pass that are already stored
        self.read_counts = (0, 0)
        self.in_pass = False
        self.packed = False  # the model sees all rows end to end, as one

    @uninterrupted
    def replace(self, rows: list[Row]) -> None:
        old, self.rows = self.rows, rows
        self.measure()
        self.pool.release(set(old) - set(rows))

    def measure(self) -> None:
        """Bring the lengths that the model reads up to date with the rows."""
        self.slots = len(self.rows[0].ids) if self.rows else 0
        self.cross_slots = self.rows[0].cross_length if self.rows else 0

    @uninterrupted
    def select(self, sources: Sequence[int], slots: int | None = None) -> None:
        """Make row `i` the first `slots` slots of the present row `sources[i]`."""
        whole = slots is None or slots == self.slots
        rows: list[Row] = []
        taken: set[int] = set()
        with self.pool.lock:
            for source in sources:
                row = self.rows[source]
                rows.append(row if whole and source not in taken else row.fork(slots))
                taken.add(source)
            self.replace(rows)
        if self.prompt_length is not None and not whole:
            self.prompt_length = min(self.prompt_length, self.slots)

    def plan_reuse(
        self, ids: torch.Tensor, most: int, adapters: str, observed: bool, origins: list[int] | None
    ) -> tuple[list[int], int]:
        """For each row of `ids` [rows, slots] the cached row to go on from, and how many slots all can keep.

        `origins` are the position ids at which those rows start.
        """
        if most < self.slots and ((ids == UNKNOWN).any() or any(UNKNOWN in row.ids[most:] for row in self.rows)):
            raise ValueError(
                f"the cache holds {self.slots} tokens and the prompt {ids.shape[1]}, but without their ids it cannot"
                " tell what they share: pass a prompt that continues the cache"
            )
        sources, kept = [], most
        for number, wanted in enumerate(ids):
            shared = [
                row.shared_slots(wanted)
                if same_adapters(row.adapters, adapters)
                and (origins is None or row.origin == origins[number] or UNKNOWN in row.ids)
                else 0
                for row in self.rows
            ]
            own = number * len(self.rows) // len(ids)
            sources.append(own if shared[own] == max(shared) else shared.index(max(shared)))
            kept = min(kept, max(shared))
        if observed and UNKNOWN not in self.rows[0].ids:
            kept = min(kept, max(ids.shape[1] - OBSERVED_QUERIES, 0))
        limit = self.pool.layout.rope_limit
        if limit is not None and (self.slots > limit) != (ids.shape[1] > limit):
            kept = 0
        return sources, kept


def recurrent_layers(layers: list[Any]) -> list[Any]:
    return [layer for layer in layers if isinstance(layer, LinearAttentionLayer)]


def copy_states(value: Any) -> Any:
    """Copy a recurrent layer's attributes: models write to its tensors in place."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: copy_states(item) for key, item in value.items()}
    return copy.copy(value) if isinstance(value, list) else value
