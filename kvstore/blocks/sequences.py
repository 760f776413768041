"""Which blocks belong to which sequence: growing, sharing, copying on write and releasing."""

from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..errors import LONGEST_SEQUENCE, CacheFullError, checked_bool, checked_int
from ..native.formats import HEADER_TOKENS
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
        self._used = 0  # blocks, unless the allocator `spans_caches`
        self.changes = 0  # to any sequence
        self.has_holes = False  # some sequence has had a `hole_start`
        self.next_id = 0

    @property
    def used(self) -> int:
        """How many blocks the sequences have."""
        return self._used_after(Counter()) if self.allocator.spans_caches else self._used

    def _used_after(self, leaving: Counter[int]) -> int:
        """The same once blocks have lost these users, counted from the sequences' own tables."""
        tables = b"".join(sequence.blocks.tobytes() for sequence in self.live.values())
        users = np.bincount(np.frombuffer(tables, np.int32))
        return int(np.count_nonzero(users)) - sum(int(users[block]) == lost for block, lost in leaving.items())

    def needed_blocks(self, length: int) -> tuple[range, range]:
        """The numbers of the blocks that a sequence of that length needs to go on: the sinks', and the latest."""
        count = self.blocks_for(length)
        behind = 0 if self.window is None else (length - self.reach + 1) // self.block_size
        return range(min(self.sink_blocks, count)), range(max(behind, self.sink_blocks), count)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    @property
    def used_bytes(self) -> int:
        return self.used * self.pool.block_bytes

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

    def create(self) -> Sequence:
        sequence = self.live[self.next_id] = Sequence(self.next_id)
        self.next_id += 1
        return sequence

    def note_change(self, sequence: Sequence) -> None:
        sequence.version += 1
        self.changes += 1

    def released_tokens(self, sequence: Sequence) -> range:
        start = self.sink_blocks * self.block_size if sequence.hole_start is None else sequence.hole_start
        return range(start, (self.sink_blocks + sequence.released) * self.block_size)

    def _require_room(self, count: int, leaving: Counter[int]) -> None:
        """`leaving` has the users that blocks are about to lose."""
        left = [block for block, lost in leaving.items() if lost == self.allocator.users(block)]
        if self.max_blocks is not None:
            used = self._used_after(leaving) if self.allocator.spans_caches else self._used - len(left)
            if count > (free := self.max_blocks - used):
                raise CacheFullError(
                    f"{count} more blocks of {self.block_size} tokens are needed, but only {free} of the "
                    f"{self.max_blocks} that max_tokens allows are free"
                )
        self.pool.reserve(self.allocator.used + count - sum(not self.allocator.pins(block) for block in left))

    def _take(self, count: int) -> tuple["array[int]", int]:
        self._used += count
        return self.allocator.take(count)

    def _release(self, blocks: "array[int]") -> None:
        self._used -= self.allocator.release(blocks)

    def _is_tail_pinned(self, sequence: Sequence) -> bool:
        """Whether appending would harm a pin. The sequence's own ends before the new tokens, so that one is safe."""
        tail, own = sequence.blocks[-1], sequence.pinned
        return self.allocator.pins(tail) > bool(own and own.length <= sequence.length and tail in own.blocks[-1:])

    def _expired_blocks(self, sequence: Sequence) -> int:
        """How many blocks have fallen behind the window of the next query."""
        if self.window is None:
            return 0
        behind = (sequence.length - self.reach + 1 - ROLLBACK_TOKENS) // self.block_size
        return max(behind - self.sink_blocks - sequence.released, 0)

    def _expire(self, sequence: Sequence, blocks: int) -> None:
        self._release(sequence.blocks[self.sink_blocks : self.sink_blocks + blocks])
        del sequence.blocks[self.sink_blocks : self.sink_blocks + blocks]
        sequence.released += blocks

    def extend(self, growth: Growth, check_only: bool = False, keep_all: bool = False) -> None:
        """Give each sequence that many more slots, which hold zeros and are its own. All or nothing.

        Blocks behind the window are released first, unless `keep_all`.
        """
        plan = []
        leaving: Counter[int] = Counter()  # users that blocks are about to lose
        needed = 0
        expiring = [self._expired_blocks(sequence) if count and not keep_all else 0 for sequence, count in growth]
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
                copies |= self._is_tail_pinned(sequence)
                if copies:
                    leaving[tail] += 1
            added = self.blocks_for(sequence.length + count) - self.blocks_for(sequence.length)
            needed += added + copies
            plan.append((sequence, count, expired, copies, added))
        if needed:
            self._require_room(needed, leaving)
        if check_only:
            return

        for sequence, _, expired, _, _ in plan:
            if expired:
                self._expire(sequence, expired)
        self._copy_blocks([(sequence, len(sequence.blocks) - 1) for sequence, _, _, copies, _ in plan if copies])
        used_before: list[int] = []
        for sequence, count, _, _, added in plan:
            if count and sequence.stale_tail:
                self.pool.clear_after(sequence.blocks[-1], sequence.length, sequence.holds_first_key)
                sequence.stale_tail = False
            if added:
                blocks, recycled = self._take(added)
                sequence.blocks.extend(blocks)
                used_before.extend(blocks[:recycled])
            sequence.length += count
            self.note_change(sequence)
        if used_before:
            self.pool.clear_blocks(used_before)
        self.pool.trim()

    def _copy_blocks(self, places: list[tuple[Sequence, int]]) -> None:
        """Give each sequence a copy of the block in that column of its table. There is room."""
        if not places:
            return
        sources = block_ids(sequence.blocks[column] for sequence, column in places)
        targets, _ = self._take(len(places))
        try:
            self.pool.copy_blocks(sources, targets)
        except BaseException:
            self._release(targets)
            raise
        for (sequence, column), target in zip(places, targets, strict=True):
            self._release(sequence.blocks[column : column + 1])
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
        users, pins, blocks = self.allocator.users, self.allocator.pins, sequence.blocks
        shared = [(sequence, column) for column in columns if users(blocks[column]) + pins(blocks[column]) > 1]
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
        length, columns, released = self._prefix(parent, length)
        child = self.create()
        child.blocks, child.length, child.released = parent.blocks[:columns], length, released
        child.stale_tail = length % self.block_size != 0 and (parent.stale_tail or length < parent.length)
        if parent.hole_start is not None and length > parent.hole_start:
            child.hole_start = parent.hole_start
        child.holds_first_key, child.retrieval = parent.holds_first_key, _retrieval_of(parent, length)
        self._used += self.allocator.share(child.blocks)
        self.note_change(parent)
        return child

    def borrow(self, frozen: Sequence, length: int) -> Sequence:
        """Fork a sequence that another cache of the pool froze."""
        self.allocator.spans_caches = True
        return self.fork(frozen, length)

    def share_start(self, empty: Sequence, parent: Sequence, tokens: int) -> None:
        """Give an empty sequence the blocks with the first `tokens` that `parent` has kept."""
        empty.blocks, empty.length = parent.blocks[: self.blocks_for(tokens)], tokens
        self._used += self.allocator.share(empty.blocks)

    def truncate(self, sequence: Sequence, length: Any) -> None:
        length, columns, released = self._prefix(sequence, length)
        dropped = sequence.blocks[columns:]
        del sequence.blocks[columns:]
        sequence.stale_tail = length % self.block_size != 0 and (sequence.stale_tail or length < sequence.length)
        sequence.length, sequence.released, sequence.retrieval = length, released, _retrieval_of(sequence, length)
        if sequence.hole_start is not None and length <= sequence.hole_start:
            sequence.hole_start = None
        self._release(dropped)
        self.pool.trim()
        self.note_change(sequence)

    def free(self, sequence: Sequence) -> None:
        self.truncate(sequence, 0)
        del self.live[sequence.id]

    def pin(self, sequence: Sequence) -> Sequence:
        """Return a fork that serves only to `revive` the sequence. It counts toward no cap and makes no append copy."""
        fork = replace(sequence, blocks=sequence.blocks[:], pinned=None)
        fork.retrieval, sequence.pinned = _retrieval_of(sequence, sequence.length), fork
        self.allocator.pin(fork.blocks)
        return fork

    def unpin(self, fork: Sequence) -> None:
        if (sequence := self.live.get(fork.id)) is not None and sequence.pinned is fork:
            sequence.pinned = None
        self.allocator.unpin(fork.blocks)
        self.pool.trim()

    def freeze(self, sequence: Sequence, length: int) -> Sequence:
        """Return a pinned prefix, which serves to `fork` or `borrow` from until it is unpinned."""
        prefix = self.fork(sequence, length)
        for owner, part in self.parts(prefix):
            owner._expire(part, owner._expired_blocks(part))
            part.stale_tail = part.length % self.block_size != 0
        frozen = self.pin(prefix)
        self.free(prefix)
        return frozen

    def earliest(self, sequence: Sequence) -> int:
        """The shortest prefix from which every longer one goes on as if the rest had never been read."""
        gone = self.released_tokens(sequence)
        return min(gone.stop + self.reach - 1, sequence.length) if gone else 0

    def revive(self, fork: Sequence) -> None:
        """Make a pinned fork the sequence that it was taken from, which has been freed."""
        self.live[fork.id] = replace(fork, blocks=fork.blocks[:], stale_tail=fork.length % self.block_size != 0)
        self._used += self.allocator.share(fork.blocks)


def _retrieval_of(sequence: Sequence, length: int) -> Any:
    return sequence.retrieval and sequence.retrieval.prefix(length)
