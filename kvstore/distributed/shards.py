"""What the two ways of sharding have in common: a rank's own cache, and steps that name whole sequences."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..blocks.step import Step
from ..cache import KVCache
from ..retrieval.settings import Sparse
from .ranks import Ranks

Options = Mapping[str, Any]
Tensors = dict[str, torch.Tensor]


@dataclass(eq=False)
class ShardedStep:
    """The sequences of one forward pass. Made by `ShardedKVCache.extend` and `view`."""

    local: Step  # this rank's part
    seqs: list[int]
    lengths: list[int]
    counts: list[int]
    decode: list[bool]
    plans: dict[Any, Any] = field(default_factory=dict)  # worked out in one layer, for the others

    def call(self, layer: int, options: Options) -> Any:
        """What must be the same on every rank that attends over this step. Tensors are not compared."""
        plain = sorted((name, str(value)) for name, value in options.items() if isinstance(value, int | float | Sparse))
        return {
            "layer": int(layer),
            "seqs": self.seqs,
            "lengths": self.lengths,
            "counts": self.counts,
            "options": plain,
        }


class Shards(ABC):
    """One rank's share. Arguments are whole, checked, and on `local.device`. Results are this rank's part."""

    local: KVCache

    def __init__(self, ranks: Ranks, kv_heads: int) -> None:
        self.ranks, self.kv_heads = ranks, kv_heads

    @abstractmethod
    def held(self, seq: int, length: int) -> int:
        """How many of a sequence's first `length` tokens this rank holds."""

    def adopt(self, seq: int, parent: int | None) -> None:  # noqa: B027 (optional)
        """Note a new sequence."""

    def forget(self, seq: int) -> None:  # noqa: B027 (optional)
        """Note that a sequence was freed."""

    @abstractmethod
    def update(self, layer: int, step: ShardedStep, k: torch.Tensor, v: torch.Tensor | None) -> None: ...

    @abstractmethod
    def overwrite(self, layer: int, seq: int, start: int, k: torch.Tensor, v: torch.Tensor | None) -> None: ...

    @abstractmethod
    def join_tokens(self, seq: int, start: int, stop: int, parts: list[torch.Tensor]) -> torch.Tensor:
        """Join each rank's keys, or values, from `start` to `stop`."""

    @abstractmethod
    def attend(
        self, layer: int, step: ShardedStep, q: torch.Tensor, options: Options
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the whole output and LSE, on `ranks.device`."""

    @abstractmethod
    def select(self, layer: int, step: ShardedStep, q: torch.Tensor, options: Options) -> torch.Tensor:
        """Return the whole choice, on the host."""

    @abstractmethod
    def join_saved(self, seq: int, length: int, parts: list[Tensors]) -> Tensors:
        """Join each rank's `export_sequence` into that of an ordinary cache. The description is the first rank's."""

    @abstractmethod
    def split_saved(self, seq: int, length: int, whole: Tensors) -> Tensors:
        """Return this rank's part of checked tensors, for a sequence about to be made."""
