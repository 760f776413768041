"""What one forward pass holds, and the host's arithmetic on its slots."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from kvstore.engine.identity import Identity
from kvstore.engine.layout import Options, Rule
from kvstore.engine.rows import PAD, Row
from kvstore.options import Streaming

FEWEST_COLUMNS = 64  # a decode step's tables double from here, so that a graph is seldom recorded again

Arrays = Mapping[str, np.ndarray]


def table_width(columns: int) -> int:
    return max(1 << (columns - 1).bit_length(), FEWEST_COLUMNS)


@dataclass(frozen=True, eq=False)
class Batch:
    """The next slots of some rows. In a `packed` batch they differ in number, and decodes come first."""

    rows: list[Row]
    ids: list[list[int]]  # each row's new slots
    prompt_ends: list[int]  # the slot from which a row decodes. Its new slots lie on one side of that.
    options: Options
    identity: Identity
    packed: bool = False
    graphed: bool = False  # a decode step that is to be compiled or recorded
    static_rows: int = 0  # of such a step if it can be one graph, unused ones included: no layer may depend on a length
    follows_rule: bool = True  # False under the caller's own 4D mask
    position_ids: torch.Tensor | None = None
    digests: torch.Tensor | None = None  # [rows, slots]
    inputs: Arrays = field(default_factory=dict)  # for the model, to upload with the tables
    sampling: Arrays = field(default_factory=dict)  # the same for what follows the model

    @cached_property
    def past(self) -> list[int]:
        """Each row's slots before the pass."""
        return [len(row.ids) for row in self.rows]

    @cached_property
    def counts(self) -> list[int]:
        """Each row's new tokens."""
        return [len(new) - new.count(PAD) for new in self.ids]

    @cached_property
    def lengths(self) -> list[int]:
        """Each row's tokens after the pass."""
        return [row.length + count for row, count in zip(self.rows, self.counts, strict=True)]

    @cached_property
    def slots(self) -> int:
        return self.static_rows or sum(map(len, self.ids))

    @cached_property
    def decodes(self) -> bool:
        return sum(map(len, self.ids)) == len(self.rows) == sum(self.counts) and all(self.past)

    @cached_property
    def has_padding(self) -> bool:
        return sum(self.lengths) < sum(self.past) + sum(map(len, self.ids))

    @cached_property
    def stored(self) -> np.ndarray:
        """bool [rows, all slots]"""
        return np.array([np.concatenate([row.ids, new]) for row, new in zip(self.rows, self.ids, strict=True)]) != PAD

    @cached_property
    def query_rows(self) -> np.ndarray:
        """[tokens]: the row of each query."""
        return np.arange(len(self.rows)).repeat(self.counts)

    @cached_property
    def query_places(self) -> np.ndarray:
        """[tokens]: the place of each query among its row's stored tokens."""
        return np.arange(sum(self.counts)) + (np.array(self.lengths) - np.cumsum(self.counts)).repeat(self.counts)

    @cached_property
    def origins(self) -> list[int]:
        """The position id of each row's first token, behind which streaming places its window."""
        origins, given, first = [row.origin for row in self.rows], self.position_ids, 0
        if all(row.length for row in self.rows) or (given is not None and given.numel() > self.slots):
            return origins
        positions = None if given is None else given.flatten().tolist()
        for number, (row, new) in enumerate(zip(self.rows, self.ids, strict=True)):
            if self.counts[number] and not row.length:
                slot = next(slot for slot, token in enumerate(new) if token != PAD)
                origins[number] = (
                    len(row.ids) + slot if positions is None else positions[(first + slot) % len(positions)]
                )
            first += len(new)
        return origins

    def padded(self, values: np.ndarray) -> np.ndarray:
        """`values` for each token, with zeros for a static step's unused rows."""
        unused = max(self.static_rows - len(values), 0)
        return np.concatenate([values, np.zeros((unused, *values.shape[1:]), values.dtype)]) if unused else values

    def arrays(self) -> dict[str, np.ndarray]:
        """What the layers need of the rows, beside their tables."""
        arrays = dict(self.inputs)
        if self.static_rows:
            arrays["past"] = np.array(self.past[0])
        elif sum(self.counts) < self.slots:
            arrays["real"] = np.flatnonzero(np.array(self.ids) != PAD)
        if not self.packed and any(row.mask is not None for row in self.rows):
            arrays["key_mask"] = np.ones((len(self.rows), table_width(max(self.lengths))), bool)
            for own, row, stored in zip(arrays["key_mask"], self.rows, self.stored, strict=True):
                if row.mask is not None:
                    own[: stored[: len(row.mask)].sum()] = row.mask[stored[: len(row.mask)]]
            arrays["query_rows"] = self.query_rows
        stream = self.options.streaming
        if stream and stream.sink_tokens and (self.static_rows or max(self.lengths) > stream.span):
            arrays = self._stream_arrays(stream) | arrays
        return arrays

    def _stream_arrays(self, stream: Streaming) -> dict[str, np.ndarray]:
        places, sinks = self.query_places, np.arange(stream.sink_tokens, dtype=np.int32)
        slots = [past + np.arange(len(new)) for past, new in zip(self.past, self.ids, strict=True)]
        return {
            "position_ids": np.concatenate(slots),  # unless the pass has its own
            "stream_positions": self.padded(np.array(self.origins)[self.query_rows] + places.clip(max=stream.span - 1)),
            "sinks": self.padded(np.where(sinks <= places[:, None, None] - stream.window, sinks, -1)),
        }

    def first_keys(self, rule: Rule) -> np.ndarray | None:
        """The first stored token that each query sees, unless a window says so. Models count slots, and not tokens."""
        if not rule.chunk:
            if not (rule.window and self.has_padding):
                return None
            if sum(self.counts) == self.slots and all(
                len(row.ids) == row.length + row.left_padding for row in self.rows
            ):
                return None
        reach, firsts = rule.chunk or rule.window or 0, []
        for row, past, new, length in zip(self.rows, self.past, self.ids, self.lengths, strict=True):
            base = max(past - reach, 0)
            real = np.concatenate([np.array(row.ids[base:], np.int32), new]) != PAD
            slots = past + np.flatnonzero(real[past - base :])
            if rule.chunk:  # chunks are counted from the first slot that the mask shows
                start = row.left_padding if row.length or not len(slots) else slots[0]
                starts = slots - (slots - (start if row.mask is None else row.mask.argmax())) % reach
            else:
                starts = slots - reach + 1
            tokens_before = length - real.sum() + real.cumsum() - real
            firsts.append(tokens_before[(starts - base).clip(min=0)])
        return self.padded(np.concatenate(firsts).astype(np.int32))
