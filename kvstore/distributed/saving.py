"""A sharded sequence to and from the file of an ordinary cache."""

from typing import Any

from ..files.container import FilePath
from ..files.copies import checked_gap, with_copies
from ..files.sequence import (
    checked_tokens,
    decode_description,
    encode_description,
    read_description,
    read_sequence_file,
    saved_geometry,
    write_sequence_file,
)
from .heads import HeadShards
from .shards import Shards, Tensors


def whole_geometry(shards: Shards) -> dict[str, Any]:
    return {**saved_geometry(shards.local.geometry), "num_kv_heads": shards.kv_heads}


def save(shards: Shards, path: FilePath, seq: int, length: int) -> None:
    own: Tensors = {}
    shards.ranks.agree(("save", seq, length), lambda: own.update(shards.local.export_sequence(seq)))
    parts = shards.ranks.gather_on_first(own)

    def write() -> None:
        if parts is not None:
            description = decode_description(own)
            description.update(num_kv_heads=shards.kv_heads, length=length)
            whole = shards.join_saved(seq, length, parts)
            write_sequence_file(path, whole | {"description": encode_description(description)})

    shards.ranks.gather(write)


def load(shards: Shards, path: FilePath) -> tuple[int, int]:
    """Return the new sequence and its length. If any rank fails, none keeps it."""
    sequences = shards.local.sequences
    seq = sequences.next_id

    def read() -> int:
        whole = read_sequence_file(path)
        description, length, released = read_description(whole, whole_geometry(shards))
        checked_tokens(shards.local.pool, whole, length, released, shards.kv_heads)
        whole = dict(with_copies(sequences, whole, length, released))
        checked_gap(whole, shards.local.geometry, length, shards.kv_heads)
        if not isinstance(shards, HeadShards):
            if released:
                raise ValueError(f"{path} lacks tokens released behind a window, which shard='tokens' cannot have")
            description["choices"] = []
        elif any(choice["sparse"]["granularity"] == "layer" for choice in description.get("choices", ())):
            description["choices"] = []
        description.update(saved_geometry(shards.local.geometry), length=shards.held(seq, length))
        shards.local.import_sequence(
            shards.split_saved(seq, length, whole) | {"description": encode_description(description)}
        )
        return length

    try:
        lengths = shards.ranks.gather(read)
        if len(set(lengths)) > 1:
            raise ValueError(f"{path} is not the same file on every rank: they read {lengths} tokens")
    except BaseException:
        if seq in sequences.live:
            shards.local.free(seq)
        sequences.next_id = seq  # it was never handed out, and every rank must give the next sequence the same id
        raise
    return seq, lengths[0]
