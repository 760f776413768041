"""Several sequences of one cache, saved so that the blocks which they share are there once, and shared again."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

from ..blocks.sequences import Sequences
from ..blocks.step import Sequence
from ..errors import CorruptFileError
from .container import Tensors, expect_tensor
from .copies import COPIES, GAP
from .sequence import export_sequence, import_sequence
from .tokens import TOKENS_EACH

Saved = Mapping[tuple[str, str], Tensors]  # by the sequence's number, and by a part of its layers


def export_sequences(sequences: Sequences, members: list[Sequence]) -> Iterator[dict[str, torch.Tensor]]:
    """One that starts with an earlier one's blocks lacks their tokens, and has `shared`: [which one, how many]."""
    first_holders: dict[int, int] = {}
    gaps: list[list[int]] = []
    for number, sequence in enumerate(members):
        columns = next(
            (n for n, block in enumerate(sequence.blocks) if block not in first_holders), len(sequence.blocks)
        )
        twin = members[source := first_holders[sequence.blocks[columns - 1]] if columns else number]
        kept = sequence.length - sequence.released * sequences.block_size
        if twin.length != sequence.length:  # a block that either holds in part has other tokens for each
            columns = min(columns, (kept + min(twin.length - sequence.length, 0)) // sequences.block_size)
        alike = twin.released == sequence.released and twin.hole_start is None and sequence.hole_start is None
        if (
            twin is sequence
            or not alike
            or columns <= sequences.sink_blocks
            or twin.blocks[:columns] != sequence.blocks[:columns]
        ):
            columns = 0
        tensors = export_sequence(sequences, sequence, columns)
        gaps.append(tensors[GAP].tolist() if GAP in tensors else [])
        if columns:
            shared = min(columns * sequences.block_size, kept)
            tensors["shared"] = torch.tensor([source, shared], device="cpu")
            if gaps[number] and gaps[number] == gaps[source]:
                _leave_out_copies(tensors, shared + sequence.length - kept)
        for block in sequence.blocks[columns:]:
            first_holders.setdefault(block, number)
        yield tensors


def _leave_out_copies(tensors: dict[str, torch.Tensor], position: int) -> None:
    """Those before `position` are the source's. `exact_shared` says how many they are."""
    start, stop = tensors[GAP].tolist()
    count = max(position - (stop - start), min(start, position))
    tensors.update({name: tensors[name][:, :, count:] for name in COPIES if name in tensors})
    tensors["exact_shared"] = torch.tensor([count], device="cpu")


def _whole_copies(saved: Saved, number: int, part: str) -> dict[str, torch.Tensor]:
    tensors = saved[str(number), part]
    copies, stop = {name: tensors[name] for name in COPIES if name in tensors}, _shared_copies(tensors)
    while stop and (source := _shared(tensors, number))[1]:
        tensors = saved[str(number := source[0]), part]
        start = min(_shared_copies(tensors), stop)
        copies = {name: torch.cat([tensors[name][:, :, : stop - start], own], 2) for name, own in copies.items()}
        stop = start
    return copies


def _shared_copies(tensors: Tensors) -> int:
    return int(expect_tensor(tensors, "exact_shared", torch.int64, (1,))) if "exact_shared" in tensors else 0


def _shared(tensors: Tensors, number: int) -> tuple[int, int]:
    if "shared" not in tensors:
        return 0, 0
    source, tokens = expect_tensor(tensors, "shared", torch.int64, (2,)).tolist()
    if not 0 <= source < number or tokens < 1:
        raise CorruptFileError(f"sequence {number} shares {tokens} tokens with sequence {source}, which cannot be")
    return source, tokens


def _whole(saved: Saved, number: int, part: str) -> Tensors:
    """A sequence's tensors, with the tokens that it shares put back."""
    own = {**saved[str(number), part], **_whole_copies(saved, number, part)}
    pieces = {name: [own[name]] for name in TOKENS_EACH if name in own}
    tensors: Tensors = own
    number, stop = _shared(own, number)
    while stop:
        tensors = saved[str(number), part]
        number, start = _shared(tensors, number)
        for name, found in pieces.items():
            found.insert(0, tensors[name][:, :, : max(-((start - stop) // TOKENS_EACH[name]), 0)])
        stop = min(start, stop)
    own.update({name: torch.cat(found, 2) for name, found in pieces.items() if len(found) > 1})
    return own | {"first_key": tensors["first_key"]} if "first_key" in own else own


def import_sequences(
    sequences: Sequences, saved: Saved, count: int, join: Callable[[Callable[[str], Tensors]], Tensors]
) -> Iterator[Sequence]:
    """Yield `count` new sequences. `join` makes one's tensors, given a function that reads each part of its layers."""
    made: list[Sequence] = []
    for number in range(count):
        shares: set[tuple[int, int]] = set()

        def read(number: int, shares: set[tuple[int, int]], part: str) -> Tensors:
            shares.add(_shared(saved[str(number), part], number))
            return _whole(saved, number, part)

        tensors = join(partial(read, number, shares))
        source, tokens = shares.pop() if len(shares) == 1 else (0, 0)
        made.append(import_sequence(sequences, tensors, made[source] if tokens else None, tokens))
        yield made[-1]
