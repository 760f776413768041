"""Which blocks belong to which sequence: growing, sharing, copying on write and releasing."""

from array import array
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from .allocator import Allocator, block_ids
from .errors import LONGEST_SEQUENCE, CacheFullError, checked_int
from .formats import HEADER_TOKENS
from .pool import Pool

ROLLBACK_TOKENS = 256  # kept behind a window, so that speculation can be undone


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    blocks: "array[int]" = field(default_factory=block_ids)  # without the released ones
    length: int = 0
    released: int = 0  # blocks left out after those that hold sink tokens
    hole_start: int | None = None  # the sink blocks lack their tokens from here on: it was saved with smaller blocks
    stale_tail: bool = False  # the last block may hold tokens past `length`
    version: int = 0
    holds_first_key: bool = True  # False for a later shard of a sequence, whose key 0 is no attention sink


class Sequences:
    def __init__(self, pool: Pool, max_blocks: int | None, window: int | None, sink_tokens: int) -> None:
        self.pool, self.max_blocks, self.window = pool, max_blocks, window
        # The tokens, itself included, that a new one needs: a key's centre comes from the header before its own.
        self.reach = max(window or 1, HEADER_TOKENS + 1 if pool.layouts[0].header_bytes else 1)
        self.block_size = pool.block_size
        self.sink_blocks = self.blocks_for(sink_tokens)
        self.allocator = Allocator()
        self.live: dict[int, Sequence] = {}
        self.changes = 0  # to any sequence
        self.has_holes = False  # some sequence has had a `hole_start`
        self._next_id = 0

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def find(self, seq: Any) -> Sequence:
        found = self.live.get(seq if type(seq) is int else checked_int("seq", seq, -(2**63), 2**63))
        if found is None:
            raise KeyError(f"seq is {seq}, but this cache has no such sequence (it may have been freed)")
        return found

    def create(self) -> Sequence:
        sequence = self.live[self._next_id] = Sequence(self._next_id)
        self._next_id += 1
        return sequence

    def _changed(self, sequence: Sequence) -> None:
        sequence.version += 1
        self.changes += 1

    def released_tokens(self, sequence: Sequence) -> range:
        start = self.sink_blocks * self.block_size if sequence.hole_start is None else sequence.hole_start
        return range(start, (self.sink_blocks + sequence.released) * self.block_size)

    def _require_room(self, count: int, freed: int = 0) -> None:
        if self.max_blocks is not None and count > (free := self.max_blocks - self.allocator.used + freed):
            raise CacheFullError(
                f"{count} more blocks of {self.block_size} tokens are needed, but only {free} of the "
                f"{self.max_blocks} that max_tokens allows are free"
            )
        self.pool.reserve(self.allocator.used - freed + count)

    def _expired_blocks(self, sequence: Sequence) -> int:
        """How many blocks have fallen behind the window of the next query."""
        if self.window is None:
            return 0
        behind = (sequence.length - self.reach + 1 - ROLLBACK_TOKENS) // self.block_size
        return max(behind - self.sink_blocks - sequence.released, 0)

    def extend(self, growth: list[tuple[Sequence, int]], check_only: bool = False) -> None:
        """Give each sequence that many more slots, which hold zeros and are its own. All or nothing."""
        plan = []
        leaving: Counter[int] = Counter()  # users that blocks are about to lose
        needed = 0
        expiring = [self._expired_blocks(sequence) if count else 0 for sequence, count in growth]
        for (sequence, _), expired in zip(growth, expiring, strict=True):  # first, as one may be a fork's last block
            if expired:
                leaving.update(sequence.blocks[self.sink_blocks : self.sink_blocks + expired])
        for (sequence, count), expired in zip(growth, expiring, strict=True):
            if sequence.length + count > LONGEST_SEQUENCE:
                raise ValueError(f"counts has {count}, which takes a sequence past {LONGEST_SEQUENCE} tokens")
            copies = False
            if count and sequence.length % self.block_size:
                tail = sequence.blocks[-1]
                copies = self.allocator.users(tail) - leaving[tail] > 1  # its last user writes in place
                if copies:
                    leaving[tail] += 1
            added = self.blocks_for(sequence.length + count) - self.blocks_for(sequence.length)
            needed += added + copies
            plan.append((sequence, count, expired, copies, added))
        if needed:
            self._require_room(needed, sum(lost == self.allocator.users(block) for block, lost in leaving.items()))
        if check_only:
            return

        for sequence, _, expired, _, _ in plan:
            if expired:
                self.allocator.release(sequence.blocks[self.sink_blocks : self.sink_blocks + expired])
                del sequence.blocks[self.sink_blocks : self.sink_blocks + expired]
                sequence.released += expired
        self._copy_blocks([(sequence, len(sequence.blocks) - 1) for sequence, _, _, copies, _ in plan if copies])
        used_before: list[int] = []
        for sequence, count, _, _, added in plan:
            if count and sequence.stale_tail:
                self.pool.clear_after(sequence.blocks[-1], sequence.length, sequence.holds_first_key)
                sequence.stale_tail = False
            if added:
                blocks, recycled = self.allocator.take(added)
                sequence.blocks.extend(blocks)
                used_before.extend(blocks[:recycled])
            sequence.length += count
            self._changed(sequence)
        if used_before:
            self.pool.clear_blocks(used_before)

    def _copy_blocks(self, places: list[tuple[Sequence, int]]) -> None:
        """Give each sequence a copy of the block in that column of its table. There is room."""
        if not places:
            return
        sources = [sequence.blocks[column] for sequence, column in places]
        targets, _ = self.allocator.take(len(places))
        try:
            self.pool.copy_blocks(sources, targets.tolist())
        except BaseException:
            self.allocator.release(targets)
            raise
        for (sequence, column), target in zip(places, targets, strict=True):
            self.allocator.release(sequence.blocks[column : column + 1])
            sequence.blocks[column] = target
            self._changed(sequence)

    def require_kept(self, sequence: Sequence, start: int, stop: int) -> None:
        gone = self.released_tokens(sequence)
        if max(start, gone.start) < min(stop, gone.stop):
            raise ValueError(
                f"tokens {start} to {stop - 1} are needed, but {gone.start} to {gone.stop - 1} were released "
                "behind the window"
            )

    def column_of(self, sequence: Sequence, token: int) -> int:
        block = token // self.block_size
        return block if block < self.sink_blocks else block - sequence.released

    def unshare(self, sequence: Sequence, start: int, stop: int, check_only: bool = False) -> bool:
        """Make the blocks of these tokens the sequence's own. Return whether any was shared."""
        self.require_kept(sequence, start, stop)
        if start == stop:
            return False
        columns = range(self.column_of(sequence, start), self.column_of(sequence, stop - 1) + 1)
        shared = [(sequence, column) for column in columns if self.allocator.users(sequence.blocks[column]) > 1]
        self._require_room(len(shared))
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
        length, columns, released = self._prefix(parent, length)
        child = self.create()
        child.blocks, child.length, child.released = parent.blocks[:columns], length, released
        child.stale_tail = length % self.block_size != 0 and (parent.stale_tail or length < parent.length)
        if parent.hole_start is not None and length > parent.hole_start:
            child.hole_start = parent.hole_start
        child.holds_first_key = parent.holds_first_key
        self.allocator.share(child.blocks)
        self._changed(parent)
        return child

    def truncate(self, sequence: Sequence, length: Any) -> None:
        length, columns, released = self._prefix(sequence, length)
        dropped = sequence.blocks[columns:]
        del sequence.blocks[columns:]
        sequence.stale_tail = length % self.block_size != 0 and (sequence.stale_tail or length < sequence.length)
        sequence.length, sequence.released = length, released
        if sequence.hole_start is not None and length <= sequence.hole_start:
            sequence.hole_start = None
        self.allocator.release(dropped)
        self._changed(sequence)

    def free(self, sequence: Sequence) -> None:
        self.truncate(sequence, 0)
        del self.live[sequence.id]
