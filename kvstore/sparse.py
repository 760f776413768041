"""The settings of retrieval-sparse attention."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from .errors import checked_float, checked_int

SELECTORS = ("auto", "sketch", "minmax", "mean", "max", "strided", "important")
GRANULARITIES = ("layer", "kv_head", "q_head")
MOST_ANCHORS = 32


@dataclass(frozen=True)
class Sparse:
    """Read only the keys that matter to each decoding query. docs/sparse.md describes the fields."""

    budget: int | float = 4096
    _: KW_ONLY
    sink_tokens: int = 64
    local_tokens: int = 256
    top_p: float | None = None
    selector: str = "auto"
    anchors: int = 4
    granularity: str = "kv_head"
    dense_layers: int = 2
    reuse_tokens: int = 1
    reuse_layers: int = 1
    preselect: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.budget, (float, np.floating)):
            self._make_share("budget", "a float is a share of the length,")
        else:
            self._make_int("budget", 1)
        for name in ("sink_tokens", "local_tokens", "dense_layers", "preselect"):
            self._make_int(name, 0, 2**29)
        self._make_int("anchors", 1, MOST_ANCHORS)
        self._make_int("reuse_layers", 1)
        self._make_int("reuse_tokens", 1)
        if self.reuse_tokens > max(self.local_tokens, 1):
            raise ValueError(
                f"reuse_tokens is {self.reuse_tokens}, but must not exceed local_tokens = {self.local_tokens}"
            )
        if self.top_p is not None:
            self._make_share("top_p", "must be")
        for name, allowed in (("selector", SELECTORS), ("granularity", GRANULARITIES)):
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} is {getattr(self, name)!r}, but must be one of {', '.join(allowed)}")

    def _make_int(self, name: str, *limits: Any) -> None:
        """NumPy's integers would overflow in arithmetic on lengths, and could not be saved."""
        object.__setattr__(self, name, checked_int(name, getattr(self, name), *limits))

    def _make_share(self, name: str, rule: str) -> None:
        share = checked_float(name, getattr(self, name))
        if not 0 < share <= 1:
            raise ValueError(f"{name} is {share}, but {rule} above 0 and at most 1")
        object.__setattr__(self, name, share)

    @property
    def _selector(self) -> str:
        return "sketch" if self.selector == "auto" else self.selector

    @property
    def _share(self) -> float:
        return self.budget if isinstance(self.budget, float) else 0.0

    @property
    def _uses_importance(self) -> bool:
        return self.preselect > 0 or self.selector == "important"

    @property
    def _reuses(self) -> bool:
        return self.reuse_tokens > 1 or self.reuse_layers > 1

    def _budget_at(self, length: int, block_size: int) -> int:
        """The most keys that a query with `length` keys behind it reads."""
        asked = int(self._share * length) if self._share else int(self.budget)
        return max(asked, self.sink_tokens + self.local_tokens + block_size)

    def _lists(self, kv_heads: int, heads: int) -> int:
        """How many choices a query makes."""
        return {"layer": 1, "kv_head": kv_heads, "q_head": heads}[self.granularity]
