"""The settings of retrieval-sparse attention."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..errors import checked_bool, checked_float, checked_int

SELECTORS = ("auto", "sketch", "minmax", "mean", "max", "strided", "important")
GRANULARITIES = ("layer", "kv_head", "q_head")
MOST_ANCHORS = 32
# The end of a patched model's prompt, where its question usually stands. It is read densely, and decides importance.
QUESTION_TOKENS = 128


@dataclass(frozen=True)
class Sparse:
    """Read only the keys that matter to each query. docs/sparse.md describes the fields."""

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
    prefill_mass: float | None = None
    compensate: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.budget, (float, np.floating)):
            self._make_share("budget", "a float is a share of the length,")
        else:
            self._make_int("budget", 1)
        for name in ("sink_tokens", "local_tokens", "dense_layers", "preselect"):
            self._make_int(name, 0, 2**29)
        object.__setattr__(self, "compensate", checked_bool("compensate", self.compensate))
        self._make_int("anchors", 1, MOST_ANCHORS)
        self._make_int("reuse_layers", 1)
        self._make_int("reuse_tokens", 1)
        if self.reuse_tokens > max(self.local_tokens, 1):
            raise ValueError(
                f"reuse_tokens is {self.reuse_tokens}, but must not exceed local_tokens = {self.local_tokens}"
            )
        for name in ("top_p", "prefill_mass"):
            if getattr(self, name) is not None:
                self._make_share(name, "must be")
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


def selector_of(sparse: Sparse) -> str:
    return "sketch" if sparse.selector == "auto" else sparse.selector


def share_of(sparse: Sparse) -> float:
    """The budget as a share of the length, or 0 if it is a number of keys."""
    return sparse.budget if isinstance(sparse.budget, float) else 0.0


def uses_importance(sparse: Sparse | None) -> bool:
    """Whether retrieval draws on the attention that earlier queries paid to each key."""
    return sparse is not None and (sparse.preselect > 0 or sparse.selector == "important")


def reads_sparsely(sparse: Sparse | None) -> bool:
    """Whether prompts are sparse too."""
    return sparse is not None and sparse.prefill_mass is not None


def reuses(sparse: Sparse) -> bool:
    return sparse.reuse_tokens > 1 or sparse.reuse_layers > 1


def compensates(sparse: Sparse) -> bool:
    """Only a scan of the sketches estimates what is skipped, and most queries that reuse a choice make none."""
    return sparse.compensate and selector_of(sparse) == "sketch" and not reuses(sparse)


def stateful_field(sparse: Sparse) -> str | None:
    """The first setting, as text, under which a sequence remembers something from one call to the next."""
    stateful = {"reuse_tokens": sparse.reuse_tokens > 1, "reuse_layers": sparse.reuse_layers > 1}
    stateful |= {"preselect": sparse.preselect > 0, "selector": sparse.selector == "important"}
    return next((f"{name}={getattr(sparse, name)!r}" for name, is_set in stateful.items() if is_set), None)


def budget_at(sparse: Sparse, length: int, block_size: int) -> int:
    """The most keys that a query with `length` keys behind it reads."""
    asked = int(sparse.budget * length) if share_of(sparse) else int(sparse.budget)
    return max(asked, sparse.sink_tokens + sparse.local_tokens + block_size)


def lists_of(sparse: Sparse, kv_heads: int, heads: int) -> int:
    """How many choices a query makes."""
    return {"layer": 1, "kv_head": kv_heads, "q_head": heads}[sparse.granularity]
