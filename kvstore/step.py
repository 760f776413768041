"""One forward pass's sequences, as the tensors that the operators take."""

from array import array
from itertools import accumulate
from typing import NamedTuple

import torch

from .allocator import block_ids
from .history import LayerChoice
from .pool import mark_dynamic
from .sequences import Sequence, Sequences


def int_tensor(values: "array[int] | list[int]", device: torch.device) -> torch.Tensor:
    if not values:
        return torch.empty(0, dtype=torch.int32, device=device)
    return torch.frombuffer(block_ids(values) if isinstance(values, list) else values, dtype=torch.int32).to(
        device, non_blocking=True
    )


class Row(NamedTuple):
    """A sequence as it was when the step was made."""

    sequence: Sequence
    version: int
    length: int
    count: int  # type: ignore[assignment]
    decode: bool


class SparseRows(NamedTuple):
    """Which of a step's queries read only what is selected for them."""

    sequences: torch.Tensor  # int32 [batch]
    tokens: torch.Tensor  # int32 [tokens]
    dense_keys: torch.Tensor  # float64 []: how many keys those queries have behind them

    @classmethod
    def of(cls, rows: list[Row], flags: list[bool], batch: int, tokens: int, device: torch.device) -> "SparseRows":
        by_token = block_ids()
        keys = 0
        for row, flag in zip(rows, flags, strict=True):
            by_token.extend(block_ids([flag]) * row.count)
            seen = min(row.count, row.length) * flag
            keys += seen * (2 * row.length - seen + 1) // 2
        by_token.extend(block_ids([0]) * (tokens - len(by_token)))
        return cls(
            int_tensor([int(flag) for flag in flags] + [0] * (batch - len(rows)), device),
            int_tensor(by_token, device),
            torch.tensor(keys, dtype=torch.float64, device=device),
        )


class Step:
    """The sequences of one forward pass. Made by `KVCache.extend`, `view` and `static_step`.

    Attributes, all int32 on the cache's device:
        block_table: [batch, blocks]
        cache_seqlens: [batch], the step's own tokens included
        cu_seqlens_q: [batch + 1]
        released_blocks: [batch] in a cache with a window, or else None: blocks left out of each row of the table
    """

    def __init__(
        self,
        owner: Sequences,
        rows: list[Row],
        device: torch.device,
        writes: bool,
        shape: tuple[int, int, int] | None = None,
    ) -> None:
        """`shape` is a static step's batch, tokens and table columns."""
        self._owner, self._rows, self._writes, self._static = owner, rows, writes, shape is not None
        self._checked_at = owner.changes
        starts = [0, *accumulate(row.count for row in rows)]
        # At least two columns, as torch.compile makes a special case of one.
        columns = max(2, max((len(row.sequence.blocks) for row in rows), default=0))
        batch, self._tokens, columns = shape or (len(rows), starts[-1], columns)
        unused = [0] * (batch - len(rows))
        table = block_ids()
        for blocks in [row.sequence.blocks for row in rows] + [block_ids()] * len(unused):
            table += blocks
            table += block_ids([0]) * (columns - len(blocks))
        self.block_table = int_tensor(table, device).view(batch, columns).detach()
        self.cache_seqlens = int_tensor([row.length for row in rows] + unused, device)
        self.cu_seqlens_q = int_tensor(starts + starts[-1:] * len(unused), device)
        self.released_blocks = (
            None if owner.window is None else int_tensor([row.sequence.released for row in rows] + unused, device)
        )
        self._sparse: SparseRows | None = None  # under the cache's own settings; None if all are dense
        self._choice: LayerChoice | None = None
        if shape is None:
            mark_dynamic(self.block_table, 0, 1)

    def _refill(self, other: "Step") -> None:
        """Take the contents of a step of the same shape, keeping every address."""
        pairs = [
            (self.block_table, other.block_table),
            (self.cache_seqlens, other.cache_seqlens),
            (self.cu_seqlens_q, other.cu_seqlens_q),
            (self.released_blocks, other.released_blocks),
            *zip(self._sparse or (), other._sparse or (), strict=True),
        ]
        for own, new in pairs:
            if own is not None and new is not None:
                own.copy_(new)
        self._rows, self._checked_at, self._choice = other._rows, other._checked_at, None

    def _require_fresh(self, owner: Sequences) -> None:
        if self._owner is not owner:
            raise ValueError("step was made by another cache")
        if self._checked_at == owner.changes:
            return
        for row in self._rows:
            if row.sequence.version != row.version:
                raise ValueError(
                    f"step is stale: sequence {row.sequence.id} has changed since; make a new one with extend or view"
                )
        self._checked_at = owner.changes

    @property
    def _longest(self) -> int:
        return max((row.length for row in self._rows), default=0)
