"""What retrieval remembers about a sequence. It is the sequence's own, unlike blocks, which may be shared."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .settings import Sparse


class Choice(NamedTuple):
    """The keys retrieved for one query, without its sink and local tokens."""

    position: int
    sparse: Sparse
    keys: torch.Tensor  # int32 [lists, width], padded with -1


class LayerChoice(NamedTuple):
    """What one layer retrieved for a step, for the layers after it."""

    layer: int
    keys: torch.Tensor  # int32 [tokens, lists, width]
    overwrites: list[int]  # of each sequence in that layer, at the time


class Importance(NamedTuple):
    """The attention that each key has received. Keys past the end of these tensors have importance 0."""

    by_head: torch.Tensor  # [keys, heads]
    by_kv_head: torch.Tensor  # [keys, kv_heads]

    @classmethod
    def of(cls, by_head: torch.Tensor, kv_heads: int) -> "Importance":
        return cls(by_head, by_head.unflatten(1, (kv_heads, -1)).sum(2))


@dataclass
class RetrievalState:
    """By layer. Tensors are replaced and never changed, so that forks can share them."""

    importance: dict[int, Importance] = field(default_factory=dict)
    choices: dict[int, list[Choice]] = field(default_factory=dict)  # by rising position
    anchored_layers: frozenset[int] = frozenset()  # where the user has set anchors, which saving then keeps
    overwrites: Counter[int] = field(default_factory=Counter)  # tells a step that the choice it holds is out of date

    def prefix(self, length: int) -> "RetrievalState":
        """The state of the first `length` tokens."""
        return RetrievalState(
            {layer: Importance(a[:length], b[:length]) for layer, (a, b) in self.importance.items()},
            {layer: self.choices_before(layer, length) for layer in self.choices},
            self.anchored_layers,
        )

    def note_overwrite(self, layer: int, start: int) -> None:
        self.choices[layer] = self.choices_before(layer, start)
        self.overwrites[layer] += 1

    def choices_before(self, layer: int, position: int) -> list[Choice]:
        return [choice for choice in self.choices.get(layer, ()) if choice.position < position]
