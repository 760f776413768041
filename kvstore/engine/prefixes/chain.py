"""The prefixes in memory: one link for each block of each text, under a limit on their bytes."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from kvstore.blocks.allocator import block_ids
from kvstore.blocks.copies import CopiedSequences
from kvstore.blocks.sequences import ROLLBACK_TOKENS
from kvstore.engine.pools import Hold, Pools, Store
from kvstore.engine.prefixes.text import Text, common_length, longest_start
from kvstore.engine.rows import Row
from kvstore.interrupts import uninterrupted

_BY_SYMBOLS = attrgetter("symbols")
_THINNED_FROM_TOKENS = 1024  # a shorter text is mostly exact copies anyway
_SPARE_COPIES = 16  # blocks, and one in so many besides: for a few branches, and for the spaced checkpoints
_MARGIN, _END, _BRANCH = range(3)  # why a link's exact copies are kept


@dataclass(eq=False)
class Link:
    """A block of a text, or its last and partial one. Before the first comes a root, which has no tokens."""

    pools: Pools
    key: str
    parent: "Link | None"
    symbols: bytes
    length: int  # of the text up to its end
    hash: bytes | None  # None for a partial block
    blocks: list[Hold | None]  # by part. A window's and the exact copies are there only near an end.
    state: Hold | None = None
    children: list["Link"] = field(default_factory=list)  # by their symbols
    is_end: bool = False  # of a text or a checkpoint
    worth: int = _MARGIN

    def nearest(self, symbols: bytes, complete: bool = True) -> tuple["Link | None", int]:
        """The child that shares most with `symbols`, and how many tokens. A `complete` one has a block in each part."""
        place, best, most = bisect_left(self.children, symbols, key=_BY_SYMBOLS), None, 0
        for side in (range(place, len(self.children)), range(place - 1, -1, -1)):
            children = map(self.children.__getitem__, side)
            if child := next((each for each in children if not complete or all(each.blocks)), None):
                shared = common_length(*(np.frombuffer(own, np.int64) for own in (child.symbols, symbols)))
                best, most = (child, shared) if shared > most else (best, most)
        return best, most

    def child(self, symbols: bytes) -> "Link | None":
        place = bisect_left(self.children, symbols, key=_BY_SYMBOLS)
        return next((each for each in self.children[place : place + 1] if each.symbols == symbols), None)

    def path(self) -> list["Link"]:
        """The links of its text."""
        links, link = [], self
        while link.parent:
            links.append(link)
            link = link.parent
        return links[::-1]

    def saved(self) -> "tuple[Text, Prefix] | None":
        """What there is to write of an end; None once it cannot be gone on from."""
        path, parts = self.path(), self.pools.parts
        needed = (
            (n, block) for n, part in enumerate(parts) for span in part.needed_blocks(self.length) for block in span
        )
        if not (self.is_end and all(path[block].blocks[number] for number, block in needed)):
            return None
        symbols = np.frombuffer(bytearray().join(link.symbols for link in path), np.int64)
        return Text(self.key, symbols, self.pools.options.block_size), Prefix.of(path, self.length)


class Prefix(NamedTuple):
    """The blocks of a text's first `length` tokens. They stay its own, whatever the chain drops meanwhile."""

    pools: Pools
    length: int
    tables: list[tuple[list[Hold], int]]  # by part: the blocks, and how many are left out after the sinks'
    state: Hold | None

    @classmethod
    def of(cls, path: list[Link], length: int) -> "Prefix":
        tables = []
        for number, part in enumerate(path[0].pools.parts):
            holds, (sinks, latest) = [link.blocks[number] for link in path], part.needed_blocks(length)
            first, least = latest.start, max(latest.start - part.blocks_for(ROLLBACK_TOKENS), sinks.stop)
            while latest and first > least and holds[first - 1]:
                first -= 1
            kept = [hold for hold in holds[: sinks.stop] + holds[first:] if hold]
            tables.append((kept, len(holds) - len(kept)))
        return cls(path[0].pools, length, tables, path[-1].state)

    @uninterrupted
    def row(self, store: Store) -> Row:
        with self.pools.lock:
            row = Row.empty(store)
            for (owner, table), (holds, released) in zip(row.parts(), self.tables, strict=True):
                table.blocks, table.released = block_ids(hold.number for hold in holds), released
                table.length, table.stale_tail = self.length, self.length % owner.block_size != 0
                owner.allocator.share(table.blocks)
        row.length, row.state = self.length, self.state
        return row


class Chain:
    """One thread uses it at a time. Only `add` needs the lock of a model's pools, and only of its own."""

    def __init__(self) -> None:
        self.used_bytes = 0
        self._pools = WeakSet[Pools]()  # that links are of
        self._links: dict[tuple[Pools, bytes], Link] = {}  # roots and whole blocks, by their hash
        # Ends, and links with blocks that only an end needs. Any other link goes with its last child.
        self._used: OrderedDict[Link, None] = OrderedDict()  # the least recently used first

    def find(self, pools: Pools, text: Text, unit: int) -> tuple[Prefix | None, int]:
        """The longest start whose length is a multiple of `unit`, and how much of the text some other one has."""
        links, size = list[Link](), text.block_size
        while len(links) < len(text.hashes) and (link := self._links.get((pools, text.hashes[len(links)]))):
            links.append(link)
        if not links:
            return None, 0
        shared = links[-1].length + links[-1].nearest(text.symbols[links[-1].length :][:size].tobytes(), False)[1]
        whole = [[bool(link.blocks[number]) for link in links[1:]] for number in range(len(pools.parts))]

        def end_of(length: int) -> Link | None:
            return self._end(links[(length - 1) // size], text.tail(length))

        if not (length := longest_start(pools, range(unit, shared + 1, unit), whole, lambda n: bool(end_of(n)))):
            return None, shared
        path = [*links[1 : (length - 1) // size + 1], *filter(None, [end_of(length)])]
        self._use(path)
        return Prefix.of(path, length), shared

    @staticmethod
    def _end(parent: Link, tail: bytes) -> Link | None:
        """The link from which a text that ends in `tail` goes on."""
        if parent.pools.states:
            return link if (link := parent.child(tail)) and link.state and all(link.blocks) else None
        link, shared = parent.nearest(tail)
        return link if shared * 8 == len(tail) else None

    def _use(self, path: list[Link]) -> None:
        """The end comes first, so that it is saved before it loses a block."""
        windows = [part for part in path[0].pools.parts if part.window]
        near = path[-max((part.blocks_for(part.reach + ROLLBACK_TOKENS) + 1 for part in windows), default=1) :]
        sinks = path[: max((part.sink_blocks for part in windows), default=0)]
        for link in dict.fromkeys(near[::-1] + sinks):
            self._used[link] = None
            self._used.move_to_end(link)

    @uninterrupted
    def add(self, text: Text, checkpoints: list[Row]) -> None:
        """Link the blocks of some checkpoints of the text, where the chain has none yet."""
        paths = {each.length: self._add(text, each) for each in sorted(checkpoints, key=attrgetter("is_branch"))}
        if (length := max(paths, default=0)) >= _THINNED_FROM_TOKENS:
            self._thin_copies(paths[length], length)

    def _add(self, text: Text, checkpoint: Row) -> list[Link]:
        pools, size, length = checkpoint.store.pools, text.block_size, checkpoint.length
        self._pools.add(pools)
        path, fresh = [self._link(pools, text, None, 0)], []
        for stop in [*range(size, length, size), length]:
            partial = self._end(path[-1], text.tail(stop)) if stop % size else None
            path.append(partial or self._link(pools, text, path[-1], stop))
        del path[0]
        for number, (owner, table) in enumerate(checkpoint.parts()):
            for column, block in enumerate(table.blocks):
                if not (link := path[column + table.released * (column >= owner.sink_blocks)]).blocks[number]:
                    link.blocks[number] = pools.hold_block(owner.pool, block)
                    self.used_bytes += owner.pool.block_bytes
                    fresh.append(link)
        if pools.states and not path[-1].state:
            path[-1].state, self.used_bytes = checkpoint.state, self.used_bytes + pools.states.slot_bytes
        path[-1].is_end = True
        self._use(path)
        for link in () if pools.states else dict.fromkeys(fresh):
            self._drop_covered(link)
        exact_tokens = max(kind.cache.exact_tokens for kind in pools.kinds)
        branches = path[-1].parent and len(path[-1].parent.children + path[-1].children[1:]) > 1
        for link in path[max(length - exact_tokens, 0) // size :]:
            link.worth = max(link.worth, _BRANCH if branches else _END)
        return path

    def _link(self, pools: Pools, text: Text, parent: Link | None, length: int) -> Link:
        name = None if length % text.block_size else text.hashes[length // text.block_size]
        link = self._links.get((pools, name)) if name else parent and parent.child(text.tail(length))
        if not link:
            link = Link(pools, text.key, parent, text.tail(length), length, name, [None] * len(pools.parts))
            if parent:
                insort(parent.children, link, key=_BY_SYMBOLS)
            if name:
                self._links[pools, name] = link
        return link

    def _drop_covered(self, link: Link) -> None:
        """Remove the partial blocks that this one goes on from."""
        if link.parent and len(link.parent.children) > 1 and all(link.blocks):
            for stop in range(8, len(link.symbols), 8):
                if shorter := link.parent.child(link.symbols[:stop]):
                    self._drop(shorter)

    def _thin_copies(self, path: list[Link], length: int) -> None:
        """Beyond the exact copies that its end needs, a text keeps few: if it can, so few that 8 bits take more."""
        parts = path[0].pools.parts
        for number, owner in enumerate(parts, 1):
            if not isinstance(owner, CopiedSequences):
                continue
            saved = sum(replace(owner.pool.geometry, formats=("q8_0", "q8_0")).region_bytes()) - owner.pool.block_bytes
            copy_bytes, first = parts[number].pool.block_bytes, parts[number].needed_blocks(length - 1)[1].start
            room, most = (
                len(path) * saved // copy_bytes - 1 - len(path[first:]),
                _SPARE_COPIES + len(path) // _SPARE_COPIES,
            )
            others = sorted((link for link in path[1:first] if link.blocks[number]), key=attrgetter("worth"))
            for link in others[: -(room if 0 < room < most else most)]:
                link.blocks[number], self.used_bytes = None, self.used_bytes - copy_bytes

    def ends(self) -> list[Link]:
        return [link for link in self._used if link.is_end]

    def overflow(self, max_bytes: int) -> Iterator[Link]:
        """Drop links until the rest fit, and yield each just before it goes."""
        if orphans := {pools for pools in self._pools if not pools.has_model()}:  # one link would keep all their memory
            self._pools -= orphans
            for link in [link for link in self._used if link.pools in orphans]:
                yield link
                self._drop(link)
        is_due = False  # an end takes along the links that only it needed
        while self._used:
            link = next(iter(self._used))
            if self.used_bytes <= max_bytes and (link.is_end or not is_due):
                return
            yield link
            is_due = link.pools.needs_checkpoints
            self._drop(link)

    def _drop(self, link: Link) -> None:
        """Take from it all that only an end needs. Without children it goes, with the links that only led to it."""
        self._used.pop(link, None)
        self._release(link, only_windows=True)
        if link.state and link.pools.states:
            link.state, self.used_bytes = None, self.used_bytes - link.pools.states.slot_bytes
        link.is_end = False
        while not link.children and link not in self._used:
            self._release(link, only_windows=False)
            if link.hash:
                del self._links[link.pools, link.hash]
            if not link.parent:
                break
            del link.parent.children[bisect_left(link.parent.children, link.symbols, key=_BY_SYMBOLS)]
            link = link.parent

    def _release(self, link: Link, only_windows: bool) -> None:
        for number, part in enumerate(link.pools.parts):
            if link.blocks[number] and (part.window or not only_windows):
                link.blocks[number], self.used_bytes = None, self.used_bytes - part.pool.block_bytes
