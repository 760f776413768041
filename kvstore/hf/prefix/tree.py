"""A radix tree that finds, in the time of one walk along a text, the entry which serves most of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    count = min(len(a), len(b))
    differing = np.flatnonzero(a[:count] != b[:count])
    return int(differing[0]) if len(differing) else count


@dataclass(eq=False)
class Entry:
    """Serves the prefixes of its text that are at least `earliest` long."""

    value: Any
    earliest: int
    node: "Node"  # where its text ends

    def symbols(self) -> np.ndarray:
        return np.concatenate([node.edge for node in self.node.path()][::-1])


@dataclass(eq=False)
class Node:
    """Stands for the prefixes that end on the edge into it."""

    edge: np.ndarray
    end: int
    parent: "Node | None"
    children: dict[int, "Node"] = field(default_factory=dict)  # by their edge's first symbol
    servers: dict[Entry, None] = field(default_factory=dict)  # of all those prefixes, the newest last
    endings: list[Entry] = field(default_factory=list)

    @property
    def start(self) -> int:
        return self.end - len(self.edge)

    def path(self) -> Iterator["Node"]:
        """Itself and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


class Found(NamedTuple):
    entry: Entry | None
    length: int  # that it serves
    shared: int  # with any entry's text


class PrefixTree:
    def __init__(self) -> None:
        self.root = Node(np.empty(0, np.int64), 0, None)

    def _walk(self, symbols: np.ndarray) -> Iterator[tuple[Node, int]]:
        """The nodes along `symbols`, each with the length up to which it agrees with them."""
        node, length = self.root, 0
        while length == node.end < len(symbols) and (child := node.children.get(int(symbols[length]))):
            node, length = child, length + common_length(child.edge, symbols[length:])
            yield node, length

    def find(self, symbols: np.ndarray, unit: int) -> Found:
        """The longest prefix that is served, of those whose length is a multiple of `unit`."""
        entry, served, shared = None, 0, 0
        for node, shared in self._walk(symbols):
            if node.servers and (length := shared - shared % unit) > node.start:
                entry, served = next(reversed(node.servers)), length
        return Found(entry, served, shared)

    def nearest(self, symbols: np.ndarray) -> tuple[Entry | None, int]:
        """An entry whose text shares most with `symbols`, and how much."""
        node, shared = [(self.root, 0), *self._walk(symbols)][-1]
        while shared and not node.endings:
            node = next(reversed(node.children.values()))
        return node.endings[-1] if shared else None, shared

    def _node_for(self, symbols: np.ndarray) -> Node:
        """The node at which `symbols` end, made if there is none."""
        node, length = [(self.root, 0), *self._walk(symbols)][-1]
        if length < node.end:
            assert node.parent is not None
            cut = length - node.start
            upper = Node(node.edge[:cut].copy(), length, node.parent, {int(node.edge[cut]): node}, dict(node.servers))
            node.parent.children[int(node.edge[0])] = upper
            node.edge, node.parent = node.edge[cut:].copy(), upper
            node = upper
        if length < len(symbols):
            node.children[int(symbols[length])] = leaf = Node(symbols[length:].copy(), len(symbols), node)
            return leaf
        return node

    def add(self, symbols: np.ndarray, earliest: int, value: Any) -> tuple[Entry, list[Entry]]:
        """Return the new entry and those that it makes needless, or else an entry that serves all that it would."""
        earliest, last = max(earliest, 1), self._node_for(symbols)
        if known := next((each for each in last.servers if each.earliest <= earliest), None):
            return known, []
        self._node_for(symbols[: earliest - 1])
        entry, needless = Entry(value, earliest, last), []
        for node in last.path():
            if node.end >= earliest:
                node.servers[entry] = None
                needless += [each for each in node.endings if each.earliest >= earliest]
        last.endings.append(entry)
        return entry, needless

    def remove(self, entry: Entry) -> None:
        entry.node.endings.remove(entry)
        for node in entry.node.path():
            node.servers.pop(entry, None)
            if node.parent and not (node.children or node.endings):
                del node.parent.children[int(node.edge[0])]
