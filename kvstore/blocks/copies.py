"""`exact_tokens`: each sequence has a second one beside it, with float copies of its first and latest tokens."""

from typing import Any

import numpy as np
import torch

from .geometry import FIRST_TOKENS
from .originals import RefinedSequences
from .pool import Pool
from .sequences import ROLLBACK_TOKENS, Growth, Sequences
from .step import Sequence, Span, StepShape


def _hull(a: range, b: range) -> range:
    return range(min(a.start, b.start), max(a.stop, b.stop)) if a and b else a or b or range(0)


class _Copies(Sequences):
    """They are kept as a window is, but can be cut anywhere."""

    def _prefix(self, sequence: Sequence, length: Any) -> tuple[int, int, int]:
        """One that would end among the released blocks ends before that block, and catches up when it next grows."""
        length, gone = min(length, sequence.length), self.released_tokens(sequence)
        if length <= gone.start or not gone:
            return length, self.blocks_for(length), 0
        if length < gone.stop:
            return length - length % self.block_size, 1, length // self.block_size - 1
        return length, self.blocks_for(length) - sequence.released, sequence.released

    def stored(self, copy: Sequence, start: int, stop: int) -> list[range]:
        """Those of these tokens that have a slot."""
        gone, stop = self.released_tokens(copy), min(stop, copy.length)
        return [part for part in (range(start, min(stop, gone.start)), range(max(start, gone.stop), stop)) if part]


class CopiedSequences(Sequences):
    """Whatever is done to a sequence is done to its copy, which it gets with its first token."""

    def __init__(self, pool: Pool, max_blocks: int | None, window: int | None, sink_tokens: int) -> None:
        super().__init__(pool, max_blocks, window, sink_tokens)
        assert pool.copies is not None
        self.exact_tokens = pool.geometry.exact_tokens
        self.copies = _Copies(pool.copies, None, self.exact_tokens, FIRST_TOKENS)

    @property
    def used_bytes(self) -> int:
        return super().used_bytes + self.copies.used_bytes

    def copy_of(self, sequence: Sequence) -> Sequence:
        if sequence.copy is None:
            sequence.copy = self.copies.create()
        return sequence.copy

    def parts(self, sequence: Sequence) -> list[tuple[Sequences, Sequence]]:
        return [(self, sequence), (self.copies, self.copy_of(sequence))]

    def earliest(self, sequence: Sequence) -> int:
        """One without copies of its first tokens, as from a file that had none, was not read exactly anyway."""
        gone = self.missing(sequence, sequence.length)
        own = min(gone.stop + self.exact_tokens - 1, sequence.length) if gone.start >= FIRST_TOKENS else 0
        return max(super().earliest(sequence), own)

    def missing(self, sequence: Sequence, length: int) -> range:
        """Those of the first `length` tokens that are not read from a copy."""
        gone = _hull(sequence.gap, self.copies.released_tokens(sequence.copy) if sequence.copy else range(0))
        return range(gone.start, min(gone.stop, length)) or range(0)

    def unneeded(self, length: int) -> range:
        """The tokens whose copies a sequence of that length can do without, even if it is rolled back a little."""
        return range(FIRST_TOKENS, length - self.exact_tokens + 1 - ROLLBACK_TOKENS)

    def saved_gap(self, sequence: Sequence) -> range:
        """The tokens whose copies a file leaves out. It depends neither on the block size nor on the last step."""
        gap = _hull(self.missing(sequence, sequence.length), self.unneeded(sequence.length))
        return range(min(gap.start, FIRST_TOKENS), gap.stop)

    def give_copy(self, sequence: Sequence, gap: range, twin: Sequence | None, shared: int) -> int:
        """Give a sequence that was extended with `keep_all` slots for its copies outside `gap`.

        Return how many of its first `shared` tokens, which are also the twin's, have their copies already.
        """
        copy, sequence.gap = self.copy_of(sequence), gap
        released = max(gap.stop // self.block_size - 1, 0)
        if twin and twin.copy and twin.gap == gap and shared > gap.stop:
            self.copies.share_start(copy, twin.copy, shared - released * self.block_size)
        else:
            shared = 0
        self.copies.extend([(copy, sequence.length - released * self.block_size - copy.length)], keep_all=True)
        copy.length, copy.released = sequence.length, released
        return shared

    def slots(self, sequence: Sequence, gap: range) -> tuple[torch.Tensor, torch.Tensor]:
        """The block and the slot of the copy of each token outside `gap`."""
        copy, tokens = self.copy_of(sequence), np.r_[: gap.start, gap.stop : sequence.length]
        columns = np.maximum(tokens // self.block_size - copy.released, 0)
        blocks, slots = torch.from_numpy(np.stack([np.array(copy.blocks, np.int64)[columns], tokens % self.block_size]))
        return blocks.to(self.pool.device), slots.to(self.pool.device)

    def reserve_copies(self, shape: StepShape) -> None:
        """Have room for the copies of a batch that grows by steps of this shape."""
        each = self.blocks_for(self.exact_tokens + ROLLBACK_TOKENS + shape.tokens) + 2
        self.copies.pool.reserve(self.copies.allocator.used + min(shape.batch * each, self.max_blocks or 0))

    def copy_arrays(self, spans: list[Span], shape: StepShape) -> dict[str, Any]:
        """The table has each sequence's first block, and then only those that the step reads."""
        self.copies.pool.reserve(1)
        table = np.zeros((shape.batch, self.blocks_for(shape.tokens + self.exact_tokens) + 2), np.int32)
        bounds = np.zeros((shape.batch, 3), np.int32)
        for row, span in enumerate(spans):
            if (copy := span.sequence.copy) is None:
                continue
            gap = self.missing(span.sequence, span.sequence.length)
            start = max(span.length - span.tokens - self.exact_tokens + 1, gap.stop)
            skipped = max(start // self.block_size - 1, 0)
            first_end = min(gap.start if gap else FIRST_TOKENS, FIRST_TOKENS) * span.sequence.holds_first_key
            blocks = copy.blocks[:1] + copy.blocks[1 + skipped - copy.released :][: table.shape[1] - 1]
            table[row, : len(blocks)], bounds[row] = blocks, (first_end, start, skipped)
        return {"exact_table": table, "exact_bounds": bounds, "exact_tokens": np.array([self.exact_tokens], np.int32)}

    def extend(self, growth: Growth, check_only: bool = False, keep_all: bool = False) -> None:
        """With `keep_all`, the caller goes on to `give_copy`."""
        copies = [(self.copy_of(sequence), sequence.length + count) for sequence, count in growth if count]
        own = [] if keep_all else [(copy, length - copy.length) for copy, length in copies]
        super().extend(growth, check_only=True, keep_all=keep_all)
        self.copies.extend(own, check_only)
        if not check_only:
            super().extend(growth, keep_all=keep_all)

    def unshare(self, sequence: Sequence, start: int, stop: int, check_only: bool = False) -> bool:
        shared, copy = super().unshare(sequence, start, stop, check_only), self.copy_of(sequence)
        for part in self.copies.stored(copy, start, stop):
            shared |= self.copies.unshare(copy, part.start, part.stop, check_only)
        if shared and not check_only:
            self.note_change(sequence)
        return shared

    def overwrite(self, layer: int, sequence: Sequence, start: int, k: torch.Tensor, v: torch.Tensor | None) -> None:
        super().overwrite(layer, sequence, start, k, v)
        for part in self.copies.stored(copy := self.copy_of(sequence), start, start + len(k)):
            own = slice(part.start - start, part.stop - start)
            self.copies.overwrite(layer, copy, part.start, k[own], None if v is None else v[own])

    def fork(self, parent: Sequence, length: Any) -> Sequence:
        child = super().fork(parent, length)
        child.gap = self.missing(parent, child.length)
        child.copy = parent.copy and self.copies.fork(parent.copy, child.length)
        return child

    def truncate(self, sequence: Sequence, length: Any) -> None:
        super().truncate(sequence, length)
        sequence.gap = self.missing(sequence, sequence.length)
        if sequence.copy:
            self.copies.truncate(sequence.copy, sequence.length)

    def free(self, sequence: Sequence) -> None:
        super().free(sequence)
        if sequence.copy:
            self.copies.free(sequence.copy)


def sequences_on(pool: Pool, max_blocks: int | None, window: int | None, sink_tokens: int) -> Sequences:
    kind = RefinedSequences if pool.originals else CopiedSequences if pool.copies else Sequences
    return kind(pool, max_blocks, window, sink_tokens)
