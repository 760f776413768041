"""One forward pass's sequences, as the tensors that the operators take."""

import weakref
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import LONGEST_SEQUENCE
from ..native.operators import mark_dynamic
from ..retrieval.settings import Sparse
from ..retrieval.state import LayerChoice, RetrievalState
from .allocator import block_ids
from .staging import Staging


class Freshness:
    """Compiled code can depend on a flag, where a version would recompile it at every step."""

    is_stale = False


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    blocks: "array[int]" = field(default_factory=block_ids)  # without the released ones
    length: int = 0
    released: int = 0  # blocks left out after those that hold sink tokens
    hole_start: int | None = None  # the sink blocks lack their tokens from here on: it was saved with smaller blocks
    stale_tail: bool = False  # the last block may hold tokens past `length`
    version: int = 0
    watchers: tuple[weakref.ref[Freshness], ...] = ()  # of the steps that its next change makes stale
    holds_first_key: bool = True  # False for a later shard of a sequence, whose key 0 is no attention sink
    retrieval: RetrievalState | None = None
    copy: "Sequence | None" = None  # with `exact_tokens`: its first and latest tokens, in the pool of copies
    gap: range = range(0)  # tokens that have no copy


def state_of(sequence: Sequence) -> RetrievalState:
    if sequence.retrieval is None:
        sequence.retrieval = RetrievalState()
    return sequence.retrieval


class Span(NamedTuple):
    """The last `tokens` of a sequence that had this length and version when the step was made."""

    sequence: Sequence
    version: int
    length: int
    tokens: int
    decode: bool = False
    dense_from: int = LONGEST_SEQUENCE  # the position at which sparse prefill ends

    @classmethod
    def at_end(
        cls, sequence: Sequence, tokens: int, decode: bool = False, dense_from: int = LONGEST_SEQUENCE
    ) -> "Span":
        return cls(sequence, sequence.version, sequence.length, tokens, decode, dense_from)

    @property
    def dense_keys(self) -> int:
        """How many keys its queries have behind them, in all."""
        count = min(self.tokens, self.length)
        return count * (2 * self.length - count + 1) // 2


class StepShape(NamedTuple):
    batch: int
    tokens: int
    columns: int


class Step:
    """The sequences of one forward pass. Made by `KVCache.extend`, `view` and `static_step`.

    Attributes, all int32 on the cache's device:
        block_table: [batch, blocks]
        cache_seqlens: [batch], the step's own tokens included
        cu_seqlens_q: [batch + 1]
        released_blocks: [batch] in a cache with a window, or else None: blocks left out of each row of the table
        exact_table, exact_bounds, exact_tokens: the operators' arguments in a cache with exact copies, or else None
    """

    block_table: torch.Tensor
    cache_seqlens: torch.Tensor
    cu_seqlens_q: torch.Tensor
    released_blocks: torch.Tensor | None = None
    exact_table: torch.Tensor | None = None
    exact_bounds: torch.Tensor | None = None
    exact_tokens: torch.Tensor | None = None
    query_first_keys: torch.Tensor | None = None  # [tokens], where padding or chunks shorten the window
    freshness = Freshness()
    copy_blocks = 0  # of the pool of exact copies, when a static step was made
    writes_copies = True
    sparse: Sparse | None = None  # the settings that it was planned under
    layer_choice: LayerChoice | None = None  # the latest, under `reuse_layers`
    # Set where some queries read only what is selected for them:
    sparse_sequences: torch.Tensor | None = None  # [batch]: 1 for their sequences
    sparse_tokens: torch.Tensor  # [tokens]: 1 for them
    dense_keys: torch.Tensor  # float64 [1]: how many keys they have behind them
    sparse_part: "Step | None" = None  # beside a prompt: a step of those queries alone
    sparse_places: torch.Tensor  # int64: the places of that step's queries in this one
    # Set where prompts are read under `prefill_mass`:
    prefill_ends: torch.Tensor | None = None  # [batch]: where a prompt's sparse queries end; 0 for other sequences
    prompt_keys: torch.Tensor  # float64 [1]: how many keys the prompts' queries have behind them

    def __init__(self, owner: Any, spans: list[Span], writes: bool = False, shape: StepShape | None = None) -> None:
        """Plan a step of the `Sequences` `owner` on the host, with unused rows up to `shape`. `send` completes it."""
        self.owner, self.spans, self.writes = owner, spans, writes
        self.static = False  # nothing that a layer does may depend on its contents
        self.staging: Staging | None = None
        self.under: dict[Sparse, Step] = {}  # itself, as planned under other settings than `sparse`
        self.window, self.sink_tokens, self.sink_blocks = owner.window, owner.sink_tokens, owner.sink_blocks
        self.holds_first_key = False not in [span.sequence.holds_first_key for span in spans]
        self._checked_at = owner.changes
        tables, lengths = [span.sequence.blocks for span in spans], [span.length for span in spans]
        self.longest, starts = max(lengths, default=0), [0, *accumulate([span.tokens for span in spans])]
        # At least two columns, as torch.compile makes a special case of one.
        self.shape = shape or StepShape(len(spans), starts[-1], max([2, *map(len, tables)]))
        unused, row_bytes = [0] * (self.shape.batch - len(spans)), 4 * self.shape.columns
        table = b"".join([blocks.tobytes().ljust(row_bytes, b"\0") for blocks in tables + [block_ids()] * len(unused)])
        self.arrays: dict[str, np.ndarray] = {
            "block_table": np.frombuffer(table, np.int32).reshape(-1, self.shape.columns),
            "cache_seqlens": np.array(lengths + unused, np.int32),
            "cu_seqlens_q": np.array(starts + starts[-1:] * len(unused), np.int32),
        }
        if self.window is not None:
            self.arrays["released_blocks"] = np.array([span.sequence.released for span in spans] + unused, np.int32)
        self.arrays.update(owner.copy_arrays(spans, self.shape))

    def named_arrays(self, key: Any = None) -> dict[Any, np.ndarray]:
        """What must be on the device, under names that start with `key`."""
        own = {(key, name): values for name, values in self.arrays.items()}
        return own | (self.sparse_part.named_arrays((key,)) if self.sparse_part else {})

    def adopt(self, tensors: Mapping[Any, torch.Tensor], key: Any = None) -> None:
        """Take the tensors that were made of `named_arrays`."""
        for name in self.arrays:
            setattr(self, name, tensors[key, name])
        if self.sparse_part:
            self.sparse_part.adopt(tensors, (key,))

    def send(self, device: torch.device, staging: Staging | None = None) -> "Step":
        """Put the step on the device by itself: in new tensors, or in those of `staging`."""
        self.staging = staging or Staging(device, static=self.static)
        self.adopt(self.staging.fill(self.named_arrays()))
        if not self.static:
            mark_dynamic(self.block_table, 0, 1)
            if self.exact_table is not None:
                mark_dynamic(self.exact_table, 0, 1)
        return self

    def require_fresh(self, owner: Any) -> None:
        if self.owner is not owner:
            raise ValueError("step was made by another cache")
        if self._checked_at == owner.changes:
            return
        for span in self.spans:
            if span.sequence.version != span.version:
                raise ValueError(
                    f"step is stale: sequence {span.sequence.id} has changed since; make a new one with extend or view"
                )
        self._checked_at = owner.changes

    def require_writable(self) -> None:
        if not self.writes:
            raise ValueError("step came from view, which reserves no slots; use extend, or overwrite")

    def with_defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The attend operator's `arguments`, with what the cache's window and sink tokens add to them."""
        defaults: dict[str, Any] = {"sink_tokens": self.sink_tokens} if self.sink_tokens else {}
        if self.window is not None:
            defaults.update(window=self.window, released_blocks=self.released_blocks, sink_blocks=self.sink_blocks)
            if self.query_first_keys is not None and "window" not in arguments:
                defaults["query_first_keys"] = self.query_first_keys
        return {**defaults, **arguments}
