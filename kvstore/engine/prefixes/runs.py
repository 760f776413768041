"""Checkpoints as files that are named for their texts, so that what texts share is there once.

A *run* has neighbouring whole blocks of one part of a checkpoint, and is named for the text up to the end of the first.
An *end* has the rest of a checkpoint: each part's last, partial block, and the recurrent states.
"""

import hashlib
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch

from kvstore.engine.pools import Pools, Store
from kvstore.engine.prefixes.directory import Directory
from kvstore.engine.prefixes.text import Text, common_length, longest_start
from kvstore.engine.rows import Row, keep_states
from kvstore.files.blocks import Piece, export_piece, import_pieces
from kvstore.files.container import Tensors, within

RUN_TOKENS = 1024  # runs end at multiples of this. Longer ones keep more that no text needs; shorter are more files.


class Run(NamedTuple):
    name: str
    start: int
    stop: int  # up to which it agrees with the text


class Stored:
    """What a directory has of one text."""

    def __init__(self, directory: Directory, pools: Pools, text: Text) -> None:
        self.directory, self.pools, self.text = directory, pools, text
        self.symbols, self.block_size = text.symbols, text.block_size
        self.runs = [self._find_runs(part) for part in range(len(pools.parts))]  # for each part, by block

    def _name(self, kind: int | str, length: int) -> str:
        rest = self.symbols[length - length % self.block_size : length].tobytes()
        return hashlib.sha256(f"{kind}:".encode() + self.text.hashes[length // self.block_size] + rest).hexdigest()[:32]

    def _find_runs(self, part: int) -> dict[int, Run]:
        runs: dict[int, Run] = {}
        size = self.block_size
        for start in range(0, len(self.symbols) - size + 1, size):
            if self._has_whole(runs, start // size):
                continue
            if (own := self.directory.symbols(name := self._name(part, start + size))) is None:
                continue
            run = Run(name, start, start + common_length(own, self.symbols[start:]))
            if run.stop < start + size:
                self.directory.discard(name, "its tokens are not those that it is named for")
            else:
                runs.update(dict.fromkeys(range(start // size, -(-run.stop // size)), run))
        return runs

    @staticmethod
    def _reach(runs: dict[int, Run], block: int) -> int:
        return runs[block].stop if block in runs else 0

    def _has_whole(self, runs: dict[int, Run], block: int) -> bool:
        return self._reach(runs, block) >= (block + 1) * self.block_size

    def _needs_end(self, length: int) -> bool:
        lacks = (self._reach(runs, (length - 1) // self.block_size) < length for runs in self.runs)
        return bool(self.pools.states) or any(lacks)

    def shared(self) -> int:
        """How much of the text some run agrees with."""
        return max((run.stop for runs in self.runs for run in runs.values()), default=0)

    def longest(self, unit: int, beyond: int) -> int:
        """The longest prefix past `beyond`, and a multiple of `unit`, that the files make a checkpoint of; or 0."""
        size, count = self.block_size, len(self.symbols)
        whole = [[self._has_whole(runs, n) for n in range(count // size)] for runs in self.runs]
        most = min(count, *(max(runs, default=-1) * size + 2 * size - 1 for runs in self.runs))
        lengths = range(beyond + unit, most + 1, unit)
        return longest_start(
            self.pools, lengths, whole, lambda n: not self._needs_end(n) or self.directory.has(self._name("end", n))
        )

    def load(self, length: int, twin: Row) -> Row | None:
        """Return None if a file turns out damaged or gone. `twin` has fewer of the text's tokens, and lends them."""
        size, end, used = self.block_size, None, {run.name: run.start for runs in self.runs for run in runs.values()}
        if self._needs_end(length):
            used[name := self._name("end", length)] = length
            if (end := self.directory.read(name)) is None:
                return None
        lent = [twin.length // size if part.window is None else 0 for part in self.pools.parts]
        pieces: list[list[Piece]] = [[] for _ in lent]
        for part, (sequences, runs) in enumerate(zip(self.pools.parts, self.runs, strict=True)):
            for span in sequences.needed_blocks(length):
                blocks = range(
                    max(span.start, lent[part]), span.stop if end is None else min(span.stop, length // size)
                )
                for run, own in groupby(blocks, runs.__getitem__):
                    first, *rest = own
                    wanted = range(first * size, (first + len(rest) + 1) * size)
                    tensors = self.directory.read(run.name)
                    # Another process may have replaced it by a run that goes on otherwise.
                    if tensors is None or run.stop > run.start + common_length(
                        tensors["symbols"].numpy(), self.symbols[run.start :]
                    ):
                        return None
                    pieces[part].append(Piece(tensors, run.start, wanted))
            if end is not None and (rest_start := length - length % size) < length:
                pieces[part].append(Piece(within(end, f"part.{part}."), rest_start, range(rest_start, length)))
        self.directory.touch(used)
        with self.pools.lock:
            row = Row.empty(Store(self.pools, capped=False))
            for (owner, table), (_, lender), count, found in zip(row.parts(), twin.parts(), lent, pieces, strict=True):
                owner.share_start(table, lender, count * size)
                import_pieces(owner, table, length, found)
            row.record(0, [0] * length)
            row.length = length
            keep_states([row], within(end or {}, "recurrent."))
            return row.fork(store=twin.store)

    def save(self, checkpoint: Row) -> bool:
        """Write what the directory, which is locked, lacks of a checkpoint of the text. False if that does not fit."""
        size, length, end = self.block_size, checkpoint.length, self._name("end", checkpoint.length)
        kept = {run.name: run.start for runs in self.runs for run in runs.values()} | {end: length}

        def export(part: int, start: int, stop: int) -> dict[str, torch.Tensor]:
            with self.pools.lock:
                return export_piece(*checkpoint.parts()[part], start, stop)

        def files() -> Iterator[tuple[str, int, Tensors]]:
            for part, ((sequences, table), runs) in enumerate(zip(checkpoint.parts(), self.runs, strict=True)):
                gone = sequences.released_tokens(table)
                starts = [n * size for n in range(length // size) if not (n * size in gone or self._has_whole(runs, n))]
                for _, own in groupby(enumerate(starts), lambda x: (x[1] - x[0] * size, x[1] // RUN_TOKENS)):
                    (_, start), *rest = own
                    stop = start + (len(rest) + 1) * size
                    symbols = torch.from_numpy(self.symbols[start:stop])
                    yield self._name(part, start + size), start, {"symbols": symbols, **export(part, start, stop)}
            if (length % size or checkpoint.state) and not self.directory.has(end):
                tensors = {f"recurrent.{name}": tensor for name, tensor in checkpoint.states().items()}
                for part in range(len(self.runs) if length % size else 0):
                    rest_of_part = export(part, length - length % size, length)
                    tensors |= {f"part.{part}.{name}": tensor for name, tensor in rest_of_part.items()}
                yield end, length, tensors

        return self.directory.write(files(), kept)
