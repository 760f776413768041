"""What retrieval knows about a sequence and cannot make again from its keys, as named tensors."""

from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from ..blocks.pool import Pool
from ..blocks.sequences import Sequences
from ..blocks.step import Sequence
from ..errors import CorruptFileError, checked_int
from ..retrieval.importance import write_anchors
from ..retrieval.settings import Sparse, budget_at
from ..retrieval.state import Choice, Importance, RetrievalState
from .container import Tensors, expect_tensor


class SavedAnchors(NamedTuple):
    blocks: list[int]  # counted from the sequence's start
    values: torch.Tensor  # [blocks, kv_heads, anchors, head_dim]


def export_state(sequences: Sequences, sequence: Sequence) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Return tensors, and entries for the description."""
    state, pool = sequence.retrieval, sequences.pool
    if state is None:
        return {}, {}
    tensors = {f"importance.{layer}": known.by_head for layer, known in state.importance.items()}
    choices = []
    for number, (layer, choice) in enumerate((n, c) for n in sorted(state.choices) for c in state.choices[n]):
        tensors[f"choice.{number}"] = choice.keys
        budget = budget_at(choice.sparse, choice.position + 1, pool.block_size)
        settings = {name: value for name, value in asdict(choice.sparse).items() if name != "compensate"}
        choices.append({"layer": layer, "position": choice.position, "budget": budget, "sparse": settings})
    described: dict[str, Any] = {"choices": choices} if choices else {}
    for layer in state.anchored_layers:
        described["anchors"] = _anchor_rule(pool)
        counts, anchors = pool.anchor_views(layer)
        numbers = torch.tensor(_block_numbers(sequences, sequence), dtype=torch.int64, device=counts.device)
        blocks = torch.tensor(sequence.blocks, dtype=torch.int64, device=counts.device)
        # Anchors made for another number of keys are out of date, and may tell of truncated tokens.
        current = counts[blocks, 0] == (sequence.length - numbers * pool.block_size).clamp(max=pool.block_size)
        tensors[f"anchor_blocks.{layer}"], tensors[f"anchors.{layer}"] = numbers[current], anchors[blocks[current]]
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}, described


def read_state(
    pool: Pool, tensors: Tensors, described: dict[str, Any], length: int
) -> tuple[RetrievalState, dict[int, SavedAnchors]]:
    """Check and return what applies to this cache, which has retrieval."""
    state, anchors = RetrievalState(), {}
    for layer in range(pool.geometry.num_layers):
        if (name := f"importance.{layer}") in tensors:
            values = expect_tensor(tensors, name, torch.float32, (None, None))
            if len(values) > length or not values.shape[1] or values.shape[1] % pool.heads:
                raise CorruptFileError(f"{name} has shape {list(values.shape)}, which does not fit the sequence")
            state.importance[layer] = Importance.of(values.to(pool.device, copy=True), pool.heads)
        if f"anchors.{layer}" in tensors and described.get("anchors") == _anchor_rule(pool):
            blocks = expect_tensor(tensors, f"anchor_blocks.{layer}", torch.int64, (None,))
            shape = len(blocks), *pool.anchor_views(layer)[1].shape[1:]
            anchors[layer] = SavedAnchors(
                blocks.tolist(), expect_tensor(tensors, f"anchors.{layer}", torch.float32, shape)
            )
    for number, entry in enumerate(described.get("choices", ())):
        layer = checked_int("a choice's layer", entry["layer"], 0, pool.geometry.num_layers - 1)
        position = checked_int("a choice's position", entry["position"], 0, length - 1)
        sparse = Sparse(**entry["sparse"])
        lists = {"layer": 1, "kv_head": pool.heads}.get(sparse.granularity)
        keys = expect_tensor(tensors, f"choice.{number}", torch.int32, (lists, None))
        if ((keys < -1) | (keys > position)).any():
            raise CorruptFileError(f"choice.{number} holds keys that its query at {position} could not see")
        if entry["budget"] == budget_at(sparse, position + 1, pool.block_size):
            state.choices.setdefault(layer, []).append(Choice(position, sparse, keys.to(pool.device, copy=True)))
    return state, anchors


def restore_anchors(sequences: Sequences, sequence: Sequence, saved: dict[int, SavedAnchors]) -> None:
    block_of = dict(zip(_block_numbers(sequences, sequence), sequence.blocks, strict=True)) if saved else {}
    for layer, (numbers, values) in saved.items():
        kept = {number: index for index, number in enumerate(numbers) if number in block_of}
        blocks = {number: block_of[number] for number in kept}
        write_anchors(sequences.pool, layer, sequence, blocks, values[list(kept.values())])


def _anchor_rule(pool: Pool) -> dict[str, Any]:
    return {name: getattr(pool.geometry, name) for name in ("selector", "anchors", "block_size")}


def _block_numbers(sequences: Sequences, sequence: Sequence) -> list[int]:
    return [column + sequence.released * (column >= sequences.sink_blocks) for column in range(len(sequence.blocks))]
