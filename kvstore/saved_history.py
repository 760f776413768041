"""What retrieval knows about a sequence and cannot make again from its keys, as named tensors."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .errors import CorruptFileError, checked_int
from .history import Choice, History, Importance
from .saved_tokens import Tensors
from .sequences import Sequence
from .sparse import Sparse

if TYPE_CHECKING:
    from .paged import PagedStore


class SavedAnchors(NamedTuple):
    blocks: list[int]  # counted from the sequence's start
    values: torch.Tensor  # [blocks, kv_heads, anchors, head_dim]


def expect_tensor(tensors: Tensors, name: str, dtype: torch.dtype, shape: tuple[int | None, ...]) -> torch.Tensor:
    """`None` in `shape` stands for any size."""
    tensor = tensors.get(name)
    if not isinstance(tensor, torch.Tensor):
        raise CorruptFileError(f"the saved sequence has no tensor {name!r}")
    fits = tensor.dim() == len(shape) and all(
        size in (None, got) for size, got in zip(shape, tensor.shape, strict=True)
    )
    if tensor.dtype != dtype or not fits:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise CorruptFileError(f"{name} is {tensor.dtype} {list(tensor.shape)}, but must be {dtype} [{wanted}]")
    return tensor.detach()


def export_history(cache: "PagedStore", sequence: Sequence) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Return tensors, and entries for the description."""
    history = cache._retrieval.histories.get(sequence.id) if cache._retrieval else None
    if history is None:
        return {}, {}
    tensors = {f"importance.{layer}": known.by_head for layer, known in history.importance.items()}
    choices = []
    for number, (layer, choice) in enumerate((n, c) for n in sorted(history.choices) for c in history.choices[n]):
        tensors[f"choice.{number}"] = choice.keys
        budget = choice.sparse._budget_at(choice.position + 1, cache.block_size)
        choices.append({"layer": layer, "position": choice.position, "budget": budget, "sparse": asdict(choice.sparse)})
    described: dict[str, Any] = {"choices": choices} if choices else {}
    for layer in history.anchored_layers:
        described["anchors"] = _anchor_rule(cache)
        counts, anchors = cache._pool.anchor_views(layer, cache.head_dim)
        numbers = torch.tensor(_block_numbers(cache, sequence), dtype=torch.int64, device=counts.device)
        blocks = torch.tensor(sequence.blocks, dtype=torch.int64, device=counts.device)
        # Anchors made for another number of keys are out of date, and may tell of truncated tokens.
        current = counts[blocks, 0] == (sequence.length - numbers * cache.block_size).clamp(max=cache.block_size)
        tensors[f"anchor_blocks.{layer}"], tensors[f"anchors.{layer}"] = numbers[current], anchors[blocks[current]]
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}, described


def read_history(
    cache: "PagedStore", tensors: Tensors, described: dict[str, Any], length: int
) -> tuple[History, dict[int, SavedAnchors]]:
    """Check and return what applies to this cache, which has retrieval."""
    history, anchors = History(), {}
    for layer in range(cache.num_layers):
        if (name := f"importance.{layer}") in tensors:
            values = expect_tensor(tensors, name, torch.float32, (None, None))
            if len(values) > length or not values.shape[1] or values.shape[1] % cache.num_kv_heads:
                raise CorruptFileError(f"{name} has shape {list(values.shape)}, which does not fit the sequence")
            history.importance[layer] = Importance.of(values.to(cache.device, copy=True), cache.num_kv_heads)
        if f"anchors.{layer}" in tensors and described.get("anchors") == _anchor_rule(cache):
            blocks = expect_tensor(tensors, f"anchor_blocks.{layer}", torch.int64, (None,))
            shape = len(blocks), *cache._pool.anchor_views(layer, cache.head_dim)[1].shape[1:]
            anchors[layer] = SavedAnchors(
                blocks.tolist(), expect_tensor(tensors, f"anchors.{layer}", torch.float32, shape)
            )
    history.anchored_layers = frozenset(anchors)
    for number, entry in enumerate(described.get("choices", ())):
        layer = checked_int("a choice's layer", entry["layer"], 0, cache.num_layers - 1)
        position = checked_int("a choice's position", entry["position"], 0, length - 1)
        sparse = Sparse(**entry["sparse"])
        lists = {"layer": 1, "kv_head": cache.num_kv_heads}.get(sparse.granularity)
        keys = expect_tensor(tensors, f"choice.{number}", torch.int32, (lists, None))
        if ((keys < -1) | (keys > position)).any():
            raise CorruptFileError(f"choice.{number} holds keys that its query at {position} could not see")
        if entry["budget"] == sparse._budget_at(position + 1, cache.block_size):
            history.choices.setdefault(layer, []).append(Choice(position, sparse, keys.to(cache.device, copy=True)))
    return history, anchors


def restore_anchors(cache: "PagedStore", sequence: Sequence, saved: dict[int, SavedAnchors]) -> None:
    block_of = dict(zip(_block_numbers(cache, sequence), sequence.blocks, strict=True)) if saved else {}
    for layer, (numbers, values) in saved.items():
        counts, anchors = cache._pool.anchor_views(layer, cache.head_dim)
        kept = [index for index, number in enumerate(numbers) if number in block_of]
        blocks = [block_of[numbers[index]] for index in kept]
        keys = [min(sequence.length - numbers[index] * cache.block_size, cache.block_size) for index in kept]
        counts[blocks], anchors[blocks] = counts.new_tensor(keys)[:, None], values[kept].to(anchors.device)


def _anchor_rule(cache: "PagedStore") -> dict[str, Any]:
    assert cache.sparse is not None
    return {"selector": cache.sparse._selector, "anchors": cache.sparse.anchors, "block_size": cache.block_size}


def _block_numbers(cache: "PagedStore", sequence: Sequence) -> list[int]:
    sinks = cache._sequences.sink_blocks
    return [column + sequence.released * (column >= sinks) for column in range(len(sequence.blocks))]
