"""One sequence as named tensors, and back into any cache of the same geometry. See docs/file-format.md."""

import json
from typing import TYPE_CHECKING, Any

import torch

from .errors import CorruptFileError, checked_int
from .formats import HEADER_TOKENS
from .ops import call
from .pool import Pool
from .saved_history import expect_tensor, export_history, read_history, restore_anchors
from .saved_tokens import Tensors, fields_of, flat_shape, gather_tokens, scatter_tokens
from .sequences import Sequence
from .step import Row, Step

if TYPE_CHECKING:
    from .paged import PagedStore


def geometry_of(cache: "PagedStore") -> dict[str, Any]:
    return {
        "num_layers": cache.num_layers,
        "num_kv_heads": cache.num_kv_heads,
        "head_dim": cache.head_dim,
        "v_head_dim": cache.v_head_dim,
        "v_from_k": cache.v_from_k,
        "kv_dtype": list(cache.formats),
    }


def encode_description(description: dict[str, Any]) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(description, sort_keys=True).encode()), dtype=torch.uint8)


def export_sequence(cache: "PagedStore", seq: int) -> dict[str, torch.Tensor]:
    sequence = cache._sequences.find(seq)
    gone = cache._sequences.released_tokens(sequence) or range(0)
    blocks = sequence.blocks
    if sequence.hole_start is None:
        key_zero = sequence.holds_first_key and 0 not in gone
        tensors = gather_tokens(cache._pool, blocks, sequence.length - len(gone), key_zero)
    else:
        sinks = gather_tokens(cache._pool, blocks, gone.start, key_zero=True)
        rest = gather_tokens(cache._pool, blocks[cache._sequences.sink_blocks :], sequence.length - gone.stop, False)
        tensors = {name: torch.cat([sinks[name], rest[name]], 2) for name in sinks}
    history, described = export_history(cache, sequence)
    description = {**geometry_of(cache), "length": sequence.length, "released": [gone.start, gone.stop], **described}
    return {"description": encode_description(description), **tensors, **history}


def import_sequence(cache: "PagedStore", tensors: Tensors) -> int:
    description, length, saved_gone = read_description(tensors, geometry_of(cache))
    flat = checked_tokens(cache._pool, tensors, length, saved_gone, cache.num_kv_heads)
    try:
        history, anchors = read_history(cache, tensors, description, length) if cache._retrieval else (None, {})
    except (KeyError, TypeError, ValueError) as error:
        raise CorruptFileError(f"the saved sequence's retrieval state is damaged: {error}") from error
    gone = _released_here(cache, length, saved_gone)

    sequences = cache._sequences
    sequence = sequences.create()
    try:
        sequences.extend([(sequence, length - len(gone))])
        sequence.length, sequence.released = length, len(gone) // cache.block_size
        if saved_gone:
            if saved_gone.start < gone.start:
                sequence.hole_start, sequences.has_holes = saved_gone.start, True
            scatter_tokens(cache._pool, sequence.blocks, flat, range(min(saved_gone.start, gone.start)))
        recent = sequence.blocks[gone.start // cache.block_size :]
        scatter_tokens(cache._pool, recent, flat, range(gone.stop - len(saved_gone), length - len(saved_gone)))
        if cache._retrieval and history:
            _summarize(cache, sequence)
            restore_anchors(cache, sequence, anchors)
            cache._retrieval.histories[sequence.id] = history
    except BaseException:
        sequences.free(sequence)
        raise
    return sequence.id


def read_description(tensors: Tensors, geometry: dict[str, Any]) -> tuple[dict[str, Any], int, range]:
    """Check a sequence's description against a cache's geometry. Return it, the length and the released tokens."""
    text = expect_tensor(tensors, "description", torch.uint8, (None,)).cpu().numpy().tobytes()
    try:
        description = json.loads(text)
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
    flat = {}
    for name, field in fields_of(pool).items():
        tokens = 0 if field.first_only and 0 in released else length - len(released)
        layers, _, entries, size = flat_shape(pool, field, tokens)
        flat[name] = expect_tensor(tensors, name, field.dtype, (layers, kv_heads, entries, size))
    return flat


def _released_here(cache: "PagedStore", length: int, saved: range) -> range:
    """The whole blocks that this cache leaves out of a sequence that was saved without the `saved` tokens."""
    if not saved:
        return range(0)
    start = cache._sequences.sink_blocks * cache.block_size
    stop = max(cache._sequences.blocks_for(saved.stop) * cache.block_size, start)
    if cache.window is None or cache.sink_tokens > saved.start or length - cache._sequences.reach + 1 < stop:
        raise ValueError(
            f"tokens {saved.start} to {saved.stop - 1} of {length} were released before saving, but a cache with "
            f"window = {cache.window}, sink_tokens = {cache.sink_tokens} and block_size = {cache.block_size} needs "
            "some of them"
        )
    return range(start, stop)


def require_no_hole(cache: "PagedStore", step: Step, arguments: dict[str, Any]) -> None:
    """Refuse to attend to tokens that are missing from a sink block. The kernels know only of whole blocks."""
    first = 0
    for row in step._rows:
        first += row.count
        if row.sequence.hole_start is None or not row.count:
            continue
        if "visible" in arguments:
            keys, gone = arguments["visible"][first - row.count : first], cache._sequences.released_tokens(row.sequence)
            spans = [(key, key + 1) for key in keys[(keys >= gone.start) & (keys < gone.stop)][:1].tolist()]
        else:
            sinks = min(arguments.get("sink_tokens", 0), row.length)
            spans = [(0, sinks), (max(row.length - row.count - arguments["window"] + 1, 0), row.length)]
        for start, stop in spans:
            cache._sequences.require_kept(row.sequence, start, stop)


def _summarize(cache: "PagedStore", sequence: Sequence) -> None:
    assert cache.sparse is not None
    step = Step(cache._sequences, [Row(sequence, sequence.version, sequence.length, 0, False)], cache.device, False)
    for storage in cache._pool.storage:
        call(
            torch.ops.kvstore._summarize.default,
            storage.k_pool,
            storage.summaries,
            step.block_table,
            step.cache_seqlens,
            cache.sparse._selector,
            cache.sparse.anchors,
            cache.formats[0],
            cache.head_dim,
            step.released_blocks,
            cache._sequences.sink_blocks,
        )
