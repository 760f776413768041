"""Which blocks belong to which sequence: growing, sharing, copying on write and releasing."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ..errors import LONGEST_SEQUENCE, CacheFullError, checked_bool, checked_int
from ..native.formats import HEADER_TOKENS
from ..retrieval.state import RetrievalState
from .allocator import block_ids
from .pool import Pool
from .staging import upload
from .step import Sequence, Span, Step, StepShape

ROLLBACK_TOKENS = 256  # kept behind a window, so that speculation can be undone

Growth = list[tuple[Sequence, int]]


def _as_list(name: str, values: Any) -> list[Any]:
    if hasattr(values, "tolist"):  # a tensor or an array
        values = values.tolist()
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} is {values!r}, but must be a list with an entry for each sequence")
    return list(values)


class Sequences:
    """One cache's sequences. `max_blocks` caps the blocks that they use, whoever else draws on the pool."""

    def __init__(self, pool: Pool, max_blocks: int | None, window: int | None, sink_tokens: int) -> None:
        self.pool, self.max_blocks, self.window, self.sink_tokens = pool, max_blocks, window, sink_tokens
        # The tokens, itself included, that a new one needs: a key's centre comes from the header before its own.
        self.reach = max(window or 1, HEADER_TOKENS + 1 if pool.layouts[0].header_bytes else 1)
        self.block_size, self.allocator = pool.block_size, pool.allocator
        self.sink_blocks = self.blocks_for(sink_tokens)
        self.live: dict[int, Sequence] = {}
        self.changes = 0  # to any sequence
        self.has_holes = False  # some sequence has had a `hole_start`
        self.next_id = 0

    @property
    def used(self) -> int:
        """How many blocks the sequences have."""
        return self._used_after(Counter())

    def _used_after(self, leaving: Counter[int]) -> int:
        """The same once blocks have lost these holders. Another thread may ask, so the tables are copied first."""
        tables = b"".join([sequence.blocks.tobytes() for sequence in list(self.live.values())])
        holders = np.bincount(np.frombuffer(tables, np.int32))
        return int(np.count_nonzero(holders)) - sum(int(holders[block]) == lost for block, lost in leaving.items())

    def needed_blocks(self, length: int) -> tuple[range, range]:
        """The numbers of the blocks that a sequence of that length needs to go on: the sinks', and the latest."""
        count = self.blocks_for(length)
        behind = 0 if self.window is None else (length - self.reach + 1) // self.block_size
        return range(min(self.sink_blocks, count)), range(max(behind, self.sink_blocks), count)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    @property
    def used_bytes(self) -> int:
        """Without the originals."""
        return self.used * self.pool.own_block_bytes

    @property
    def original_bytes(self) -> int:
        return self.used * self.pool.originals.block_bytes if self.pool.originals else 0

    def copy_arrays(self, spans: list[Span], shape: StepShape) -> dict[str, Any]:
        """What a step needs to find the exact copies, where there are any."""
        return {}

    def parts(self, sequence: Sequence) -> list[tuple["Sequences", Sequence]]:
        """The sequence, and whatever else has blocks for its tokens."""
        return [(self, sequence)]

    def overwrite(self, layer: int, sequence: Sequence, start: int, k: torch.Tensor, v: torch.Tensor | None) -> None:
        self.unshare(sequence, start, start + len(k))
        step = Step(self, [Span.at_end(sequence, len(k))]).send(self.pool.device)
        self.pool.write(layer, step, k, v, upload([start], self.pool.device))

    def find(self, seq: Any) -> Sequence:
        found = self.live.get(seq if type(seq) is int else checked_int("seq", seq, -(2**63), 2**63))
        if found is None:
            raise KeyError(f"seq is {seq}, but this cache has no such sequence (it may have been freed)")
        return found

    def checked_step(self, seqs: Any, counts: Any, decode: Any, writes: bool) -> tuple[Growth, list[bool]]:
        """Check the arguments of `extend` or `view`. Return each sequence with its count, and the decode flags."""
        sequences = [self.find(seq) for seq in _as_list("seqs", seqs)]
        counts = [checked_int("an entry of counts", count, 0) for count in _as_list("counts", counts)]
        checked_int("the sum of counts", sum(counts), 0)
        flags = [count == 1 for count in counts] if decode is None else _as_list("decode", decode)
        for name, values in (("counts", counts), ("decode", flags)):
            if len(values) != len(sequences):
                raise ValueError(f"{name} has {len(values)} entries, but seqs has {len(sequences)}")
        if writes and len(set(sequences)) < len(sequences):
            raise ValueError(f"seqs is {[sequence.id for sequence in sequences]}, but must not repeat a sequence")
        return list(zip(sequences, counts, strict=True)), [checked_bool("an entry of decode", flag) for flag in flags]

    def create(self, blocks: Iterable[int] = ()) -> Sequence:
        """Return a sequence that also holds `blocks`. The caller gives it their length."""
        sequence = self.live[self.next_id] = Sequence(self.next_id, block_ids(blocks))
        self.next_id += 1
        self.allocator.share(sequence.blocks)
        return sequence

    def note_change(self, sequence: Sequence) -> None:
        for watcher in sequence.watchers:
            if freshness := watcher():
                freshness.is_stale = True
        sequence.version, sequence.watchers = sequence.version + 1, ()
        self.changes += 1

    def released_tokens(self, sequence: Sequence) -> range:
        start = self.sink_blocks * self.block_size if sequence.hole_start is None else sequence.hole_start
        return range(start, (self.sink_blocks + sequence.released) * self.block_size)

    def _require_room(self, count: int, leaving: Counter[int]) -> None:
        """`leaving` has the holders that blocks are about to lose."""
        may_be_full = self.max_blocks is not None and self.allocator.used + count > self.max_blocks
        if may_be_full and count > (free := (self.max_blocks or 0) - self._used_after(leaving)):
            raise CacheFullError(
                f"{count} more blocks of {self.block_size} tokens are needed, but only {free} of the "
                f"{self.max_blocks} that max_tokens allows are free"
            )
        freed = sum(lost == self.allocator.holders[block] for block, lost in leaving.items())
        self.pool.reserve(self.allocator.used + count - freed)

    def _expired_blocks(self, sequence: Sequence) -> int:
        """How many blocks have fallen behind the window of the next query."""
        if self.window is None:
            return 0
        behind = (sequence.length - self.reach + 1 - ROLLBACK_TOKENS) // self.block_size
        return max(behind - self.sink_blocks - sequence.released, 0)

    def expire(self, sequence: Sequence) -> None:
        """Release the blocks that have fallen behind the window."""
        if blocks := self._expired_blocks(sequence):
            self.allocator.release(sequence.blocks[self.sink_blocks : self.sink_blocks + blocks])
            del sequence.blocks[self.sink_blocks : self.sink_blocks + blocks]
            sequence.released += blocks

    def extend(self, growth: Growth, check_only: bool = False, keep_all: bool = False) -> None:
        """Give each sequence that many more slots, which hold zeros and are its own. All or nothing.

        Blocks behind the window are released first, unless `keep_all`.
        """
        size, holders = self.block_size, self.allocator.holders
        expiring = [sequence for sequence, count in growth if count] if self.window and not keep_all else []
        leaving: Counter[int] = Counter()  # holders that blocks are about to lose
        for sequence in expiring:  # first, as one may be a fork's last block
            if expired := self._expired_blocks(sequence):
                leaving.update(sequence.blocks[self.sink_blocks : self.sink_blocks + expired])
        copied, added = [], []
        for sequence, count in growth:
            if sequence.length + count > LONGEST_SEQUENCE:
                raise ValueError(f"counts has {count}, which takes a sequence past {LONGEST_SEQUENCE} tokens")
            room = -sequence.length % size
            if count and room and holders[tail := sequence.blocks[-1]] - leaving.get(tail, 0) > 1:
                leaving[tail] += 1  # its last holder writes in place
                copied.append(sequence)
            if count > room:
                added.append((sequence, self.blocks_for(count - room)))
        if copied or added:
            self._require_room(len(copied) + sum(blocks for _, blocks in added), leaving)
        if check_only:
            return

        for sequence in expiring:
            self.expire(sequence)
        self._copy_blocks([(sequence, len(sequence.blocks) - 1) for sequence in copied])
        for sequence, count in growth:
            if count and sequence.stale_tail:
                for pool in self.pool.with_originals:
                    pool.clear_after(sequence.blocks[-1], sequence.length, sequence.holds_first_key)
                sequence.stale_tail = False
            sequence.length += count
            self.note_change(sequence)
        used_before: list[int] = []
        for sequence, count in added:
            blocks, recycled = self.allocator.take(count)
            sequence.blocks.extend(blocks)
            used_before.extend(blocks[:recycled])
        for pool in self.pool.with_originals if used_before else ():
            pool.clear_blocks(used_before)
        self.pool.trim()

    def _copy_blocks(self, places: list[tuple[Sequence, int]]) -> None:
        """Give each sequence a copy of the block in that column of its table. There is room."""
        if not places:
            return
        sources = block_ids(sequence.blocks[column] for sequence, column in places)
        targets, _ = self.allocator.take(len(places))
        try:
            for pool in self.pool.with_originals:
                pool.copy_blocks(sources, targets)
        except BaseException:
            self.allocator.release(targets)
            raise
        for (sequence, column), target in zip(places, targets, strict=True):
            self.allocator.release(sequence.blocks[column : column + 1])
            sequence.blocks[column] = target
            self.note_change(sequence)

    def require_kept(self, sequence: Sequence, start: int, stop: int) -> None:
        gone = self.released_tokens(sequence)
        if max(start, gone.start) < min(stop, gone.stop):
            raise ValueError(
                f"tokens {start} to {stop - 1} are needed, but {gone.start} to {gone.stop - 1} were released "
                "behind the window"
            )

    def require_no_hole(self, step: Step, arguments: dict[str, Any]) -> None:
        """Refuse to attend to tokens that are missing from a sink block. The kernels know only of whole blocks."""
        stop = 0
        for span in step.spans:
            stop += span.tokens
            if span.sequence.hole_start is None or not span.tokens:
                continue
            if "visible" in arguments:
                keys, gone = arguments["visible"][stop - span.tokens : stop], self.released_tokens(span.sequence)
                for key in keys[(keys >= gone.start) & (keys < gone.stop)][:1].tolist():
                    self.require_kept(span.sequence, key, key + 1)
            else:
                self.require_kept(span.sequence, 0, min(arguments.get("sink_tokens", 0), span.length))
                first = max(span.length - span.tokens - arguments["window"] + 1, 0)
                self.require_kept(span.sequence, first, span.length)

    def column_of(self, sequence: Sequence, token: int) -> int:
        block = token // self.block_size
        return block if block < self.sink_blocks else block - sequence.released

    def unshare(self, sequence: Sequence, start: int, stop: int, check_only: bool = False) -> bool:
        """Make the blocks of these tokens the sequence's own. Return whether any was shared."""
        self.require_kept(sequence, start, stop)
        if start == stop:
            return False
        columns = range(self.column_of(sequence, start), self.column_of(sequence, stop - 1) + 1)
        shared = [(sequence, column) for column in columns if self.allocator.holders[sequence.blocks[column]] > 1]
        self._require_room(len(shared), Counter())
        if not check_only:
            self._copy_blocks(shared)
        return bool(shared)

    def _prefix(self, sequence: Sequence, length: Any) -> tuple[int, int, int]:
        """Return the length, the number of table columns and the released blocks of a prefix that can go on."""
        length = checked_int("length", length, 0, sequence.length, IndexError)
        gone = self.released_tokens(sequence)
        if length <= gone.start or not gone:
            return length, self.blocks_for(length), 0
        if length - self.reach + 1 < gone.stop:
            raise ValueError(
                f"length is {length}, but the window of a query there reaches tokens {gone.start} to "
                f"{gone.stop - 1}, which were released"
            )
        return length, self.blocks_for(length) - sequence.released, sequence.released

    def fork(self, parent: Sequence, length: Any) -> Sequence:
        """`parent` may be of any cache that draws on the pool."""
        length, columns, released = self._prefix(parent, length)
        child = self.create(parent.blocks[:columns])
        child.length, child.released = length, released
        child.stale_tail = length % self.block_size != 0 and (parent.stale_tail or length < parent.length)
        if parent.hole_start is not None and length > parent.hole_start:
            child.hole_start, self.has_holes = parent.hole_start, True
        child.holds_first_key, child.retrieval = parent.holds_first_key, _retrieval_of(parent, length)
        self.note_change(parent)
        return child

    def share_start(self, empty: Sequence, parent: Sequence, tokens: int) -> None:
        """Give an empty sequence the blocks with the first `tokens` that `parent` has kept."""
        empty.blocks, empty.length = parent.blocks[: self.blocks_for(tokens)], tokens
        self.allocator.share(empty.blocks)

    def truncate(self, sequence: Sequence, length: Any) -> None:
        length, columns, released = self._prefix(sequence, length)
        dropped = sequence.blocks[columns:]
        del sequence.blocks[columns:]
        sequence.stale_tail = length % self.block_size != 0 and (sequence.stale_tail or length < sequence.length)
        sequence.length, sequence.released, sequence.retrieval = length, released, _retrieval_of(sequence, length)
        if sequence.hole_start is not None and length <= sequence.hole_start:
            sequence.hole_start = None
        self.pool.release(dropped)
        self.note_change(sequence)

    def free(self, sequence: Sequence) -> None:
        self.truncate(sequence, 0)
        del self.live[sequence.id]

    def earliest(self, sequence: Sequence) -> int:
        """The shortest prefix from which every longer one goes on as if the rest had never been read."""
        gone = self.released_tokens(sequence)
        return min(gone.stop + self.reach - 1, sequence.length) if gone else 0


def _retrieval_of(sequence: Sequence, length: int) -> RetrievalState | None:
    return sequence.retrieval and sequence.retrieval.prefix(length)
