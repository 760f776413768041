"""A `PagedCache` as one file."""

import json
import os
from dataclasses import asdict
from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

from kvstore.errors import CorruptFileError
from kvstore.files import read_file, write_file
from kvstore.hf.batch import Batch
from kvstore.hf.identity import adapters_of, config_fingerprint, weights_fingerprint
from kvstore.hf.parallel import own_file
from kvstore.hf.pool import PAD, Pool, Row
from kvstore.saved_history import expect_tensor
from kvstore.saved_layers import join_layers

_ENTRY = "paged_cache"
_GROUPS = "layers per device"  # recorded with the model, but free to differ
_ROW_FIELDS = ("length", "cross_length", "floor", "origin", "adapters")


def _identity(pool: Pool) -> dict[str, Any]:
    """What must be the same for stored keys to mean the same, in the order in which a difference is reported."""
    model, streaming = pool.model(), pool.options.streaming
    if model is None:
        raise ValueError("the model that this cache belongs to no longer exists")
    return {
        "config": config_fingerprint(model),
        "adapters": adapters_of(model),
        "weights": weights_fingerprint(model),
        "kv_dtype": " and ".join(sorted({",".join(group.cache.formats) for group in pool.groups})),
        "streaming": streaming and asdict(streaming),
        _GROUPS: [group.keys for group in pool.groups],
    }


def save(batch: Batch, recurrent: list[Any], path: str | os.PathLike[str]) -> None:
    """Write the rows of `batch` and the states of its `recurrent` layers."""
    pool = batch.pool
    tensors: dict[str, torch.Tensor] = {}
    with pool.lock:
        for number, row in enumerate(batch.rows):
            tensors[f"row.{number}.ids"] = row.id_tensor()
            tensors[f"row.{number}.stamps"] = row.stamp_tensor()
            for index, (group, seq) in enumerate(zip(pool.groups, row.seqs, strict=True)):
                for name, tensor in group.cache.export_sequence(seq).items():
                    tensors[f"row.{number}.group.{index}.{name}"] = tensor
    for number, layer in enumerate(recurrent if batch.rows else ()):
        for state in range(layer.number_of_states):
            if (conv := layer.conv_states[state]) is not None:
                conv = torch.nn.functional.pad(conv, (layer.conv_kernel_size[state] - conv.shape[-1], 0))
                tensors[f"recurrent.{number}.{state}.conv"] = conv.detach().cpu().contiguous()
            if (memory := layer.recurrent_states[state]) is not None:
                tensors[f"recurrent.{number}.{state}.state"] = memory.detach().cpu().contiguous()
    identity = _identity(pool)
    if batch.rows:  # those in effect when the keys were made, whatever is active now
        identity["adapters"] = batch.rows[0].adapters
    entry = {
        "model": identity,
        "prompt_length": batch.prompt_length,
        "rows": [{name: getattr(row, name) for name in _ROW_FIELDS} for row in batch.rows],
    }
    write_file(own_file(pool.model(), path), tensors, {_ENTRY: json.dumps(entry)})


def load(batch: Batch, recurrent: list[Any], path: str | os.PathLike[str]) -> None:
    """Fill an empty `batch` and its `recurrent` layers from a file."""
    path = own_file(batch.pool.model(), path)
    tensors, metadata = read_file(path)
    if _ENTRY not in metadata:
        raise ValueError(f"{path} was not written by PagedCache.save")
    identity = _identity(batch.pool)
    try:
        entry = json.loads(metadata[_ENTRY])
        for name, current in identity.items():
            if (saved := entry["model"][name]) == current or name == _GROUPS:
                continue
            if name in ("config", "weights"):
                raise ValueError(f"{path} was saved from another model: the fingerprint of its {name} differs")
            raise ValueError(f"{path} was saved with {name} {saved or None}, but the model has {current or None}")
        groups = entry["model"][_GROUPS]
        batch.replace([_load_row(batch.pool, tensors, groups, number, row) for number, row in enumerate(entry["rows"])])
        batch.prompt_length = entry["prompt_length"]
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise CorruptFileError(f"{path} is not a whole PagedCache: {error!r}") from error
    for number, (layer, device) in enumerate(zip(recurrent, batch.pool.layout.recurrent_devices, strict=True)):
        for state in range(layer.number_of_states):
            if (conv := tensors.get(f"recurrent.{number}.{state}.conv")) is not None:
                LinearAttentionLayer.update_conv_state(layer, conv.to(device), state)
            if (memory := tensors.get(f"recurrent.{number}.{state}.state")) is not None:
                LinearAttentionLayer.update_recurrent_state(layer, memory.to(device), state)
                layer.has_previous_state[state] = True
        layer.cumulative_length_linear.fill_(batch.slots)


def _load_row(
    pool: Pool, tensors: dict[str, torch.Tensor], groups: list[list[int]], number: int, fields: dict[str, Any]
) -> Row:
    row = Row(pool)
    ids = expect_tensor(tensors, f"row.{number}.ids", torch.int32, (None,))
    row.append(ids.tolist(), expect_tensor(tensors, f"row.{number}.stamps", torch.int64, (len(ids),)).tolist())
    for name in _ROW_FIELDS:
        setattr(row, name, fields[name])
    saved = [
        {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        for prefix in (f"row.{number}.group.{index}." for index in range(len(groups)))
    ]
    places = {key: (saved[index], layer) for index, keys in enumerate(groups) for layer, key in enumerate(keys)}
    for group in pool.groups:
        moved = group.keys not in groups
        own = join_layers([places[key] for key in group.keys]) if moved else saved[groups.index(group.keys)]
        row.seqs.append(group.cache.import_sequence(own))
        expected = len(row.ids) - row.ids.count(PAD) if group.spec.rule else row.cross_length
        if group.cache.length(row.seqs[-1]) != expected:
            raise CorruptFileError(f"row {number} has {expected} tokens, but keys for another number")
    return row
