"""A `PagedCache` as one file. docs/file-format.md describes it."""

import json
import os
from dataclasses import asdict
from typing import Any

import torch

from kvstore.engine.checkpoints import worth_saving
from kvstore.engine.identity import OFFLOADED, PER_CALL, Identity
from kvstore.engine.pools import Pools, Store
from kvstore.engine.rows import PAD, UNKNOWN, Row, keep_states
from kvstore.errors import CacheFullError, CorruptFileError, checked_int
from kvstore.files.container import FilePath, Tensors, checked_path, expect_tensor, read_file, write_file
from kvstore.files.layers import join_layers
from kvstore.files.sharing import export_sequences, import_sequences
from kvstore.hf.model import settings
from kvstore.hf.model.state import Patch
from kvstore.hf.storage.runner import CacheRunner

_VERSION = 2
_ENTRY = "paged_cache"
_KINDS = "layers per device"  # recorded with the model, but free to differ
_ROW_FIELDS = ("length", "cross_length", "floor", "origin")


def _own_file(model: Any, path: FilePath) -> FilePath:
    """Under tensor parallelism each rank caches its own heads, so it needs its own file."""
    if not any(hasattr(weight, "to_local") for weight in model.parameters()):
        return path
    return f"{os.fspath(checked_path('path', path))}.rank{torch.distributed.get_rank()}"


def _described(pools: Pools, identity: Identity) -> dict[str, Any]:
    """What must be the same for stored keys to mean the same, in the order in which a difference is reported."""
    if identity.weights.endswith(OFFLOADED):
        raise ValueError("some of the model's weights are offloaded, so it cannot be fingerprinted")
    streaming = pools.options.streaming
    return {
        "dtype": identity.dtype,
        "adapters": identity.adapters,
        "kv_dtype": " and ".join(sorted({",".join(kind.cache.formats) for kind in pools.kinds})),
        "weights": identity.weights,
        "streaming": streaming and asdict(streaming),
    }


def save(patch: Patch | None, runner: CacheRunner, path: FilePath) -> None:
    """Write the rows, with the identity that their keys were computed under."""
    pools, rows = runner.store.pools, runner.read_ids()
    now = patch.identity(whole=True) if patch else None
    identity = next((row.identity for row in rows if row.identity and row.length), now)
    if (model := runner.model()) is None or identity is None:
        raise ValueError("the model that this cache belongs to no longer exists, or is no longer patched")
    if patch and identity.weights in patch.runtime.watcher.doubted:
        raise ValueError("a weight was written through `.data`, and maybe after these keys were computed")
    tensors: dict[str, torch.Tensor] = {}
    for number, row in enumerate(rows):
        tensors[f"row.{number}.ids"], tensors[f"row.{number}.stamps"] = row.id_tensor(), row.digest_tensor()
    checkpoints = [  # each is saved as one more row
        (number, checkpoint)
        for number, row in enumerate(rows)
        for checkpoint in worth_saving(row, (runner.prompt_length or runner.slots) - row.left_padding)
    ]
    for number, (_, checkpoint) in enumerate(checkpoints, len(rows)):
        tensors |= {f"row.{number}.recurrent.{name}": tensor for name, tensor in checkpoint.states().items()}
    with pools.lock:
        for index, owner in enumerate(runner.store.owners):
            tables = [row.tables[index] for row in (*rows, *(checkpoint for _, checkpoint in checkpoints))]
            for number, own in enumerate(export_sequences(owner, tables)):
                tensors |= {f"row.{number}.group.{index}.{name}": tensor for name, tensor in own.items()}
    tensors |= {f"recurrent.{name}": tensor for name, tensor in runner.get_states().items() if rows}
    entry = {
        "model": {**_described(pools, identity), _KINDS: [kind.keys for kind in pools.kinds]},
        "config": settings.plain_settings(model.config),
        "rotary_length": identity.rotary_length,
        "prompt_length": runner.prompt_length,
        "rows": [
            {"adapters": (row.identity or identity).adapters, **{name: getattr(row, name) for name in _ROW_FIELDS}}
            for row in rows
        ],
        "checkpoints": [{"row": row, "length": own.length, "parting": own.is_branch} for row, own in checkpoints],
    }
    write_file(_own_file(model, path), tensors, {_ENTRY: json.dumps(entry)}, _VERSION)


def _saved_identity(patch: Patch, pools: Pools, entry: dict[str, Any], path: FilePath, check_config: bool) -> Identity:
    """Raise unless the file's keys are the model's own."""
    now, saved = patch.identity(whole=True), entry["model"]
    wanted = _described(pools, now)
    if "config" in entry:
        difference, rotary_length = settings.difference(entry["config"], patch.model.config), entry["rotary_length"]
    else:  # version 1 has no dtype, and records nothing of rotary scaling but the length
        wanted = {name: value for name, value in wanted.items() if name != "dtype"}
        wanted |= patch.runtime.watcher.as_in_version_1(patch.model)
        same = saved["config"] == settings.version_1_fingerprint(patch.model.config)
        difference = None if same else "the fingerprint of its config differs (check_config=False overlooks that)"
        rotary_length = patch.identity(max((row["length"] for row in entry["rows"]), default=0)).rotary_length
    if difference and check_config:
        raise ValueError(f"{path} was saved from another model: {difference}")
    for name, current in wanted.items():
        # Adapters that were chosen for each row apply again only in a call that chooses them.
        if (then := saved[name].partition(PER_CALL)[0] if name == "adapters" else saved[name]) == current:
            continue
        if name == "weights":
            raise ValueError(f"{path} was saved from another model: the fingerprint of its weights differs")
        raise ValueError(f"{path} was saved with {name} {then or None}, but the model has {current or None}")
    return now._replace(rotary_length=rotary_length)


def load(patch: Patch, runner: CacheRunner, path: FilePath, check_config: bool) -> None:
    """Fill an empty cache from a file."""
    path, pools = _own_file(patch.model, path), runner.store.pools
    tensors, metadata = read_file(path)
    if _ENTRY not in metadata:
        raise ValueError(f"{path} was not written by PagedCache.save")
    try:
        entry = json.loads(metadata[_ENTRY])
        with patch.runtime.lock, pools.lock:
            identity = _saved_identity(patch, pools, entry, path, check_config)
            runner.replace(_load_rows(runner.store, tensors, entry, identity))
            pools.collect()
        runner.prompt_length = entry["prompt_length"]
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise CorruptFileError(f"{path} is not a whole PagedCache: {error!r}") from error


def _load_rows(store: Store, tensors: Tensors, entry: dict[str, Any], identity: Identity) -> list[Row]:
    """They are loaded beside their checkpoints, which count toward no cap, and then forked into the `store`."""
    spare, checkpoints = Store(store.pools, capped=False), entry.get("checkpoints", [])
    rows, groups = [Row(spare) for _ in entry["rows"]], entry["model"][_KINDS]
    for number, (row, fields) in enumerate(zip(rows, entry["rows"], strict=True)):
        ids = expect_tensor(tensors, f"row.{number}.ids", torch.int32, (None,))
        row.record(0, ids.tolist(), expect_tensor(tensors, f"row.{number}.stamps", torch.int64, (len(ids),)).tolist())
        vars(row).update({name: checked_int(name, fields[name], -(2**63), 2**63) for name in _ROW_FIELDS})
        row.identity = identity._replace(adapters=str(fields["adapters"])) if "config" in entry else identity
    earlier = [_row_at(checkpoint, rows) for checkpoint in checkpoints]
    saved: dict[tuple[str, str], dict[str, torch.Tensor]] = {}  # by row and group
    for name, tensor in tensors.items():
        if len(parts := name.split(".", 4)) == 5 and parts[2] == "group":
            saved.setdefault((parts[1], parts[3]), {})[parts[4]] = tensor
    places = {key: (str(index), layer) for index, keys in enumerate(groups) for layer, key in enumerate(keys)}
    for kind, owner in zip(store.pools.kinds, spare.owners, strict=True):

        def whole(read: Any, keys: list[int] = kind.keys) -> Tensors:
            """The row's tensors for this kind, though its layers may have been saved in others."""
            if keys in groups:
                return read(places[keys[0]][0])
            parts = {index: read(index) for index in {places[key][0] for key in keys}}
            return join_layers([(parts[places[key][0]], places[key][1]) for key in keys])

        sequences = import_sequences(owner, saved, len(rows) + len(earlier), whole)
        for row, sequence in zip(rows + earlier, sequences, strict=True):
            row.tables.append(sequence)
            expected = len(row.ids) - row.ids.count(PAD) if kind.spec.rule else row.cross_length
            if sequence.length != expected:
                raise CorruptFileError(f"a row has {expected} tokens, but keys for {sequence.length}")
    for number, row in enumerate(rows + earlier):
        prefix, count, place = ("", len(rows), number) if number < len(rows) else (f"row.{number}.", 1, 0)
        if row.length and (states := store.pools.layout.states):
            keep_states(
                [row],
                {
                    name: _state(tensors, f"{prefix}recurrent.{name}", count, like)[place:]
                    for name, like in states.items()
                },
            )
    for row, fields in zip(earlier, checkpoints, strict=True):
        row.is_branch = bool(fields["parting"])
        rows[fields["row"]].checkpoints += (row,)
    rows = [row.fork(store=store) for row in rows]
    for owner in store.owners:
        if owner.used > (owner.max_blocks or owner.used):
            raise CacheFullError(f"the file needs {owner.used} blocks, but max_tokens allows {owner.max_blocks}")
    return rows


def _state(tensors: Tensors, name: str, rows: int, like: torch.Tensor) -> torch.Tensor:
    """Under autocast it has another dtype than the model's."""
    return expect_tensor(tensors, name, tensors[name].dtype, (rows, *like.shape[1:]))


def _row_at(checkpoint: dict[str, Any], rows: list[Row]) -> Row:
    """A row to load a saved checkpoint into."""
    number, length = checkpoint["row"], checkpoint["length"]
    if number not in range(len(rows)) or not 0 < length <= rows[number].length:
        raise CorruptFileError(f"a checkpoint is at token {length} of row {number}, which the file does not have")
    row = Row(rows[number].store)
    row.record(0, [UNKNOWN] * length)
    row.length, row.identity, row.floor = length, rows[number].identity, rows[number].floor
    return row
