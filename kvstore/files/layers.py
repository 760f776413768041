"""Rearranges saved sequences by layer, for a model whose layers have since moved between devices."""

from typing import Any

import torch

from .container import Tensors
from .copies import COPIES, GAP
from .sequence import decode_description, encode_description
from .tokens import ORIGINALS

_STACKED = ("keys", "values", "centres", "first_key", *COPIES, *ORIGINALS)
_BY_LAYER = ("importance", "anchors", "anchor_blocks")


def join_layers(layers: list[tuple[Tensors, int]]) -> dict[str, torch.Tensor]:
    """Return a saved sequence whose layers are each one layer of another saved sequence, of the same tokens."""
    gaps = {tuple(source[GAP].tolist()) if GAP in source else None for source, _ in layers}
    if len(gaps) > 1:
        raise ValueError("layers that now share a device were saved with exact copies of different tokens")
    joined = {
        name: torch.stack([source[name][layer] for source, layer in layers])
        for name in _STACKED
        if name in layers[0][0]
    }
    if GAP in layers[0][0]:
        joined[GAP] = layers[0][0][GAP]
    description: dict[str, Any] = {}
    choices: list[dict[str, Any]] = []
    for place, (source, layer) in enumerate(layers):
        described = decode_description(source)
        if any(described[name] != description.get(name, described[name]) for name in ("length", "released")):
            raise ValueError("layers that now share a device were saved with different tokens")
        description.update(described)
        joined.update(
            {f"{kind}.{place}": source[f"{kind}.{layer}"] for kind in _BY_LAYER if f"{kind}.{layer}" in source}
        )
        for number, choice in enumerate(described.get("choices", ())):
            if choice["layer"] == layer:
                joined[f"choice.{len(choices)}"] = source[f"choice.{number}"]
                choices.append({**choice, "layer": place})
    return {**joined, "description": encode_description({**description, "num_layers": len(layers), "choices": choices})}
