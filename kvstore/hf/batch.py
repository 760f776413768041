"""The rows of one `PagedCache`, with the recurrent states of a hybrid model beside them."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

from kvstore.hf.identity import adapters_of, same_adapters
from kvstore.hf.interrupts import uninterrupted
from kvstore.hf.passes import OBSERVED_QUERIES
from kvstore.hf.pool import Pool, Row
from kvstore.hf.stamps import MEDIA, Prompt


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

    def plan_reuse(self, prompt: Prompt, most: int, observed: bool) -> tuple[list[int], int]:
        """For each text of `prompt` the cached row to go on from, and how many slots, up to `most`, all can keep."""
        (texts, slots), adapters = prompt.ids.shape, adapters_of(prompt.model)
        sources, kept, needed = [], most, 0
        for number in range(texts):
            found = [prompt.compare(number, row) for row in self.rows]
            own = number * len(self.rows) // texts
            usable = [same_adapters(row.adapters, adapters) for row in self.rows]
            best = max(range(len(found)), key=lambda row: (found[row][0] * usable[row], row == own))
            sources.append(best)
            kept, needed = min(kept, found[best][0] * usable[best]), max(needed, found[best][1])
        if observed:
            kept = min(kept, max(slots - OBSERVED_QUERIES, needed))
        limit = self.pool.layout.rope_limit
        if limit is not None and (self.slots > limit) != (slots > limit):
            kept = 0
        if kept < needed and any(MEDIA in self.rows[source].stamps[:needed] for source in sources):
            raise ValueError(
                f"the prompt must be read again from token {kept}, but the cache holds images or other inputs up to"
                f" token {needed} that did not come with it: pass them all again, or reset() the cache"
            )
        if 0 < kept < needed:
            raise ValueError(
                f"the cache holds {needed} tokens from a stock cache, and without their ids it cannot tell what they"
                " share with the prompt: pass a prompt that continues the cache, or reset() it"
            )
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
