"""One sequence as named tensors, and back into any cache of the same geometry."""

import json
from typing import Any

import torch

from ..blocks.geometry import Geometry
from ..blocks.pool import Pool
from ..blocks.sequences import Sequences
from ..blocks.step import Sequence, Span, Step
from ..errors import CorruptFileError, checked_int
from ..native.formats import FLOAT_DTYPES, HEADER_TOKENS
from ..retrieval.importance import summarize
from .container import FilePath, Tensors, expect_tensor, read_file, write_file
from .copies import GAP, checked_gap, export_copies, import_copies, make_room, with_copies
from .retrieval import export_state, read_state, restore_anchors
from .tokens import ORIGINALS, fields_of, flat_shape, gather_tokens, scatter_tokens


def saved_geometry(geometry: Geometry) -> dict[str, Any]:
    """What must be the same in the cache that saves and the one that loads."""
    names = ("num_layers", "num_kv_heads", "head_dim", "v_head_dim", "v_from_k")
    return {**{name: getattr(geometry, name) for name in names}, "kv_dtype": list(geometry.formats)}


def encode_description(description: dict[str, Any]) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(description, sort_keys=True).encode()), dtype=torch.uint8)


def decode_description(tensors: Tensors) -> Any:
    return json.loads(expect_tensor(tensors, "description", torch.uint8, (None,)).cpu().numpy().tobytes())


def write_sequence_file(path: FilePath, tensors: Tensors) -> None:
    write_file(path, tensors, {}, 2 if GAP in tensors else 1)


def read_sequence_file(path: FilePath) -> dict[str, torch.Tensor]:
    tensors, metadata = read_file(path)
    if metadata:
        raise ValueError(f"{path} was not written by KVCache.save: it holds {', '.join(metadata)}")
    return tensors


def export_sequence(sequences: Sequences, sequence: Sequence, first_column: int = 0) -> dict[str, torch.Tensor]:
    """The tokens in the blocks before `first_column` are left out, for a caller who has saved them already."""
    pool, blocks, gone = sequences.pool, sequence.blocks, sequences.released_tokens(sequence) or range(0)
    pool.reserve(1)
    if sequence.hole_start is None:
        tokens = max(sequence.length - len(gone) - first_column * pool.block_size, 0)
        key_zero = sequence.holds_first_key and 0 not in gone and first_column == 0
        tensors = gather_tokens(pool, blocks[first_column:], tokens, key_zero)
    else:
        sinks = gather_tokens(pool, blocks, gone.start, key_zero=True)
        rest = gather_tokens(pool, blocks[sequences.sink_blocks :], sequence.length - gone.stop, False)
        tensors = {name: torch.cat([sinks[name], rest[name]], 2) for name in sinks}
    if "centres" in tensors and tensors["centres"].numel() and sequence.length % HEADER_TOKENS:
        _drop_unused_centres(sequences, sequence, tensors["centres"][:, :, -1])
    (state, described), copies = export_state(sequences, sequence), export_copies(sequences, sequence)
    description = {**saved_geometry(pool.geometry), "length": sequence.length, "released": [gone.start, gone.stop]}
    return {"description": encode_description(description | described), **tensors, **state, **copies}


def _drop_unused_centres(sequences: Sequences, sequence: Sequence, last: torch.Tensor) -> None:
    """A header's first finite key, other than key 0, sets its centre. If none is left, a truncated one did."""
    pool, length = sequences.pool, sequence.length
    start = max(length - length % HEADER_TOKENS, int(sequence.holds_first_key))
    step = Step(sequences, [Span.at_end(sequence, 0)]).send(pool.device)
    for layer, centres in enumerate(last):
        centres[pool.read(layer, step, start, length)[0][..., 0].isnan().all(0).cpu()] = 0


def import_sequence(sequences: Sequences, tensors: Tensors, twin: Sequence | None = None, shared: int = 0) -> Sequence:
    """`twin` was imported from tensors whose first `shared` tokens were these too, and shares their blocks."""
    pool = sequences.pool
    pool.reserve(1)
    description, length, saved_gone = read_description(tensors, saved_geometry(pool.geometry))
    flat = checked_tokens(pool, tensors, length, saved_gone, pool.heads)
    tensors = with_copies(sequences, tensors, length, saved_gone)
    gap = checked_gap(tensors, pool.geometry, length, pool.heads)
    try:
        state, anchors = read_state(pool, tensors, description, length) if pool.geometry.selector else (None, {})
    except (KeyError, TypeError, ValueError) as error:
        raise CorruptFileError(f"the saved sequence's retrieval state is damaged: {error}") from error
    gone = _released_here(sequences, length, saved_gone)
    # The position up to which the twin's blocks serve.
    start = shared + len(saved_gone)
    start -= 0 if twin and start == length == twin.length else start % pool.block_size
    start = start if twin and start > gone.stop else 0

    sequence = sequences.create()
    try:
        if twin and start:
            sequences.share_start(sequence, twin, start - len(gone))
        sequences.extend([(sequence, length - len(gone) - sequence.length)], keep_all=True)
        sequence.length, sequence.released = length, len(gone) // pool.block_size
        if saved_gone and saved_gone.start < gone.start:
            sequence.hole_start, sequences.has_holes = saved_gone.start, True
        if pool.copies and length:
            make_room(pool, tensors)
        import_copies(sequences, sequence, tensors, gap, twin, start)
        if not start:
            scatter_tokens(pool, sequence.blocks, flat, range(min(saved_gone.start, gone.start)))
        if (start := max(start, gone.stop)) < length:
            recent = sequence.blocks[(start - len(gone)) // pool.block_size :]
            scatter_tokens(pool, recent, flat, range(start - len(saved_gone), length - len(saved_gone)))
        if state:
            sequence.retrieval = state
            summarize(pool, Step(sequences, [Span.at_end(sequence, 0)]).send(pool.device))
            restore_anchors(sequences, sequence, anchors)
    except BaseException:
        sequences.free(sequence)
        raise
    return sequence


def read_description(tensors: Tensors, geometry: dict[str, Any]) -> tuple[dict[str, Any], int, range]:
    """Check a sequence's description against a cache's geometry. Return it, the length and the released tokens."""
    try:
        description = decode_description(tensors)
        saved = {name: description[name] for name in geometry}
        length = checked_int("length", description["length"], 0)
        start, stop = (checked_int("a released token", end, 0, length) for end in description["released"])
        if start > stop or start % HEADER_TOKENS or stop % HEADER_TOKENS:
            raise ValueError(f"released is {[start, stop]}, but must be rising multiples of {HEADER_TOKENS}")
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise CorruptFileError(f"the saved sequence's description is damaged: {error!r}") from error
    for name, own in geometry.items():
        if saved[name] != own:
            raise ValueError(f"the sequence was saved with {name} = {saved[name]}, but this cache has {own}")
    return description, length, range(start, stop) or range(0)


def checked_tokens(pool: Pool, tensors: Tensors, length: int, released: range, kv_heads: int) -> Tensors:
    if pool.originals and ORIGINALS[0] not in tensors:
        raise ValueError(
            "the sequence was saved without refine, so it has no originals, and its codes cannot give them back: load "
            "it into a cache without refine, or read the text again"
        )
    flat = {}
    for name, field in fields_of(pool).items():
        tokens = 0 if field.first_only and 0 in released else length - len(released)
        layers, _, entries, size = flat_shape(pool, field, tokens)
        saved = getattr(tensors.get(name), "dtype", None)
        dtype = saved if field.of_originals and saved in FLOAT_DTYPES.values() else field.dtype
        flat[name] = expect_tensor(tensors, name, dtype, (layers, kv_heads, entries, size))
    return flat


def _released_here(sequences: Sequences, length: int, saved: range) -> range:
    """The whole blocks that this cache leaves out of a sequence that was saved without the `saved` tokens."""
    if not saved:
        return range(0)
    start = sequences.sink_blocks * sequences.block_size
    stop = max(sequences.blocks_for(saved.stop) * sequences.block_size, start)
    if sequences.window is None or sequences.sink_tokens > saved.start or length - sequences.reach + 1 < stop:
        raise ValueError(
            f"tokens {saved.start} to {saved.stop - 1} of {length} were released before saving, but a cache with "
            f"window = {sequences.window}, sink_tokens = {sequences.sink_tokens} and block_size = "
            f"{sequences.block_size} needs some of them"
        )
    return range(start, stop)
