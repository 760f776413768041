"""Checks whole arguments. Once a rank has cut out its share, a wrong shape may no longer show."""

from collections.abc import Container
from typing import Any

import torch

from ..native.formats import FLOAT_DTYPES
from ..options import operator_arguments
from .shards import Options, ShardedStep

_ANY = range(2**63)


def _at_least(size: int) -> range:
    return range(size, _ANY.stop)


def _require_shape(name: str, tensor: torch.Tensor, meaning: str, *sizes: Container[int]) -> None:
    if tensor.dim() != len(sizes) or not all(
        size in allowed for size, allowed in zip(tensor.shape, sizes, strict=True)
    ):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be [{meaning}]")


def check_options(options: Options, step: ShardedStep, q: torch.Tensor, kv_heads: int) -> None:
    tokens, heads, _ = q.shape
    arguments = operator_arguments(options, q.device) if options else {}
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    if not tensors:
        return
    batch, most = len(step.seqs), max(step.counts, default=0)
    longest = max((length for length, count in zip(step.lengths, step.counts, strict=True) if count), default=0)
    columns = [1] if "mask" in tensors and tensors["mask"].shape[-1] == 1 else _at_least(longest)
    shapes: dict[str, tuple[Any, ...]] = {
        "mask": (
            f"1 or tokens = {tokens}, 1 or heads = {heads}, longest = {longest}",
            (1, tokens),
            (1, heads),
            columns,
        ),
        "tree_mask": (f"tokens = {tokens}, largest count = {most}", [tokens], _at_least(most)),
        "visible": (f"tokens = {tokens}, 1 or {kv_heads} or {heads}, keys", [tokens], (1, kv_heads, heads), _ANY),
        "alibi_slopes": (f"1 or batch = {batch}, heads = {heads}", (1, batch), [heads]),
        "relative_table": (f"buckets, heads = {heads}", _ANY, [heads]),
        "relative_keys": (f"distances, 1 or heads = {heads}, head size", _ANY, (1, heads), _ANY),
        "relative_values": (f"distances, 1 or heads = {heads}, head size", _ANY, (1, heads), _ANY),
        "q_positions": (f"tokens = {tokens}", [tokens]),
        "k_positions": (f"batch = {batch}, longest = {longest}", [batch], _at_least(longest)),
        "sink_logits": (f"heads = {heads}", [heads]),
    }
    for name in sorted(tensors.keys() & shapes.keys()):
        _require_shape(name, tensors[name], *shapes[name])
    if "mask" in tensors and tensors["mask"].dtype not in (torch.bool, *FLOAT_DTYPES.values()):
        raise TypeError(f"mask is {tensors['mask'].dtype}, but must be bool or a float")
    if "tree_mask" in tensors or "visible" in tensors:
        _check_contents(tensors.get("tree_mask"), tensors.get("visible"), step)


def _check_contents(tree: torch.Tensor | None, visible: torch.Tensor | None, step: ShardedStep) -> None:
    if tree is not None and tree.dtype != torch.bool:
        raise TypeError(f"tree_mask is {tree.dtype}, but must be bool")
    stop = 0
    for seq, length, count in zip(step.seqs, step.lengths, step.counts, strict=True):
        stop += count
        if tree is not None and (count > length or not tree[stop - count : stop].diagonal().all()):
            raise ValueError(f"tree_mask is wrong for sequence {seq}: each node must be a stored token, and see itself")
        if visible is not None and ((keys := visible[stop - count : stop]).lt(-1) | keys.ge(length)).any():
            raise ValueError(f"visible holds a key outside the {length} tokens of sequence {seq} (pad with -1)")
