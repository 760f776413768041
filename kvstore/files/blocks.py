"""Ranges of a sequence's blocks as named tensors, and a sequence that is put together from such pieces."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from ..blocks.sequences import Sequences
from ..blocks.step import Sequence, Span, Step
from ..retrieval.importance import summarize
from .container import Tensors
from .tokens import gather_tokens, scatter_tokens


class Piece(NamedTuple):
    tensors: Tensors  # from `export_piece`
    first: int  # the position of their first token
    wanted: range  # the positions to take from them, from the start of a block


def export_piece(sequences: Sequences, sequence: Sequence, start: int, stop: int) -> dict[str, torch.Tensor]:
    """The tokens from the start of a block to `stop`, none of which has been released."""
    blocks = sequence.blocks[sequences.column_of(sequence, start) :]
    return gather_tokens(sequences.pool, blocks, stop - start, key_zero=start == 0)


def import_pieces(sequences: Sequences, sequence: Sequence, length: int, pieces: Iterable[Piece]) -> None:
    """Bring a sequence of whole blocks to `length`. The pieces hold the blocks that it then lacks and needs."""
    pool, (sinks, latest) = sequences.pool, sequences.needed_blocks(length)
    released = max(latest.start - sinks.stop, 0) if latest else 0
    sequences.extend([(sequence, length - released * pool.block_size - sequence.length)], keep_all=True)
    sequence.length, sequence.released, sequence.stale_tail = length, released, length % pool.block_size != 0
    for tensors, first, wanted in pieces:
        blocks = sequence.blocks[sequences.column_of(sequence, wanted.start) :]
        scatter_tokens(pool, blocks, tensors, range(wanted.start - first, wanted.stop - first))
    if pool.geometry.selector:
        summarize(pool, Step(sequences, [Span.at_end(sequence, 0)]).send(pool.device))
