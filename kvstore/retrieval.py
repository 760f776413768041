"""Decides which queries are sparse, and which of them choose their keys afresh."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from .errors import LONGEST_SEQUENCE
from .history import Choice, History, LayerChoice
from .ops import call
from .pool import Storage
from .sparse import Sparse
from .step import Row, SparseRows, Step, int_tensor

SKIP, CHOOSE, REUSE = range(3)  # the select operator's modes


@dataclass
class Request:
    """One layer's queries, and all that the select operator needs for them."""

    layer: int
    step: Step
    q: torch.Tensor
    storage: Storage
    sparse: Sparse
    scoring: dict[str, Any]


class Retrieval:
    def __init__(self, sparse: Sparse, kv_heads: int, block_size: int, k_format: str, device: torch.device) -> None:
        self.sparse, self._kv_heads, self._block_size = sparse, kv_heads, block_size
        self._k_format, self._device = k_format, device
        self.histories: defaultdict[int, History] = defaultdict(History)
        with torch.inference_mode(False):
            self.read_keys = torch.zeros((), dtype=torch.float64, device=device)
            self.dense_keys = torch.zeros((), dtype=torch.float64, device=device)

    def settings(self, override: Any) -> Sparse | None:
        """Those that a call's `sparse=` stands for; None for dense attention."""
        if override is None:
            return self.sparse
        if override is False:
            return None
        if not isinstance(override, Sparse):
            raise TypeError(f"sparse is {override!r}, but must be False or a kvstore.Sparse")
        if (override._selector, override.anchors) != (self.sparse._selector, self.sparse.anchors):
            raise ValueError(
                f"sparse has selector {override.selector!r} and {override.anchors} anchors, but the cache keeps "
                f"summaries for {self.sparse.selector!r} and {self.sparse.anchors}"
            )
        return override

    def _is_sparse(self, row: Row, sparse: Sparse) -> bool:
        return row.decode and row.count > 0 and row.length > sparse._budget_at(row.length, self._block_size)

    def sparse_rows(self, step: Step, sparse: Sparse) -> SparseRows | None:
        flags = [self._is_sparse(row, sparse) for row in step._rows]
        if not (any(flags) or step._static):
            return None
        return SparseRows.of(step._rows, flags, len(step.cache_seqlens), step._tokens, self._device)

    def count(self, rows: SparseRows, chosen: torch.Tensor | None) -> None:
        """Record one layer's reading; `chosen` is None in a dense layer."""
        self.dense_keys += rows.dense_keys
        self.read_keys += rows.dense_keys if chosen is None else (chosen >= 0).sum().double() / chosen.shape[1]

    def choose(self, request: Request, rows: SparseRows, remember: bool) -> torch.Tensor:
        """Return the sparse queries' keys, int32 [tokens, lists, width]. Other queries get none."""
        if not (request.sparse._reuses or request.sparse._uses_importance):
            return self._select(request, modes=rows.tokens)
        if torch.compiler.is_compiling():  # histories are Python objects
            return torch.compiler.disable(self._choose_with_history)(request, rows, remember)
        return self._choose_with_history(request, rows, remember)

    def visible_keys(self, request: Request, modes: torch.Tensor | None) -> torch.Tensor:
        """Return every key that the queries see, in the same form."""
        step = request.step
        width = min(step._longest, step.block_table.shape[1] * self._block_size)
        return self._select(request, modes=modes, budget=LONGEST_SEQUENCE, width=width)

    def importance(self, layer: int, seqs: list[int]) -> torch.Tensor | None:
        """[batch, keys, kv_heads]"""
        found = [self.histories[seq].importance.get(layer) if seq in self.histories else None for seq in seqs]
        if not any(found):
            return None
        none = torch.zeros(0, self._kv_heads, dtype=torch.float32, device=self._device)
        tensors = [importance.by_kv_head if importance else none for importance in found]
        return tensors[0][None] if len(tensors) == 1 else pad_sequence(tensors, batch_first=True)

    def _lists(self, request: Request) -> int:
        return request.sparse._lists(self._kv_heads, request.q.shape[1])

    def _select(self, request: Request, **arguments: Any) -> torch.Tensor:
        step, sparse = request.step, request.sparse
        budget = sparse._budget_at(0, self._block_size)
        capacity = step.block_table.shape[1] * self._block_size
        width: int | torch.SymInt
        if not sparse._share:
            width = budget
        elif step._static or torch.compiler.is_compiling():
            width = (
                capacity
                if step.released_blocks is not None
                else torch.sym_max(budget, capacity // int(min(1 / sparse._share, LONGEST_SEQUENCE)))
            )
        else:
            width = sparse._budget_at(step._longest, self._block_size)
        return call(
            torch.ops.kvstore.select.default,
            request.q.detach(),
            request.storage.k_pool,
            request.storage.summaries,
            step.block_table,
            step.cache_seqlens,
            step.cu_seqlens_q,
            sparse._selector,
            self._lists(request),
            k_format=self._k_format,
            anchors=sparse.anchors,
            keep_sink=sparse.sink_tokens,
            keep_local=sparse.local_tokens,
            budget_share=sparse._share,
            top_p=sparse.top_p or 0.0,
            preselect=sparse.preselect,
            **request.scoring,
            **{"budget": budget, "width": torch.sym_min(width, capacity), **arguments},
        )

    def _choose_with_history(self, request: Request, rows: SparseRows, remember: bool) -> torch.Tensor:
        step, sparse, layer = request.step, request.sparse, request.layer
        importance = None
        if sparse._uses_importance:
            unused = [-1] * (len(step.cache_seqlens) - len(step._rows))
            importance = self.importance(layer, [row.sequence.id for row in step._rows] + unused)
        if not sparse._reuses:
            return self._select(request, modes=rows.tokens, importance=importance)
        leader = layer - (layer - sparse.dense_layers) % sparse.reuse_layers
        if layer != leader:
            retrieved = self._follow(request, leader, importance, remember)
        else:
            retrieved = self._retrieve(request, importance, remember)
            if remember and sparse.reuse_layers > 1:
                step._choice = LayerChoice(layer, sparse, retrieved, self._overwrites(step, layer))
        return self._select(request, modes=rows.tokens * REUSE, reused=retrieved)

    def _overwrites(self, step: Step, layer: int) -> list[int]:
        return [self.histories[row.sequence.id].overwrites[layer] for row in step._rows]

    def _follow(self, request: Request, leader: int, importance: torch.Tensor | None, remember: bool) -> torch.Tensor:
        """Return what layer `leader` retrieved in this step. Where that does not apply, this layer chooses."""
        step, made = request.step, request.step._choice
        wanted = leader, request.sparse, self._lists(request)
        if made is None or (made.layer, made.sparse, made.keys.shape[1]) != wanted:
            return self._retrieve(request, importance, remember)
        holds = [then == now for then, now in zip(made.overwrites, self._overwrites(step, leader), strict=True)]
        if all(holds):
            return made.keys
        by_token = SparseRows.of(step._rows, holds, len(step._rows), step._tokens, self._device).tokens
        return made.keys.where(by_token[:, None, None].bool(), self._retrieve(request, importance, remember=False))

    def _retrieve(self, request: Request, importance: torch.Tensor | None, remember: bool) -> torch.Tensor:
        """Return each sparse query's keys without its sink and local tokens, choosing only where that is due."""
        step, sparse, layer = request.step, request.sparse, request.layer
        tree = request.scoring.get("tree_mask")
        modes = [SKIP] * step._tokens
        sources: dict[int, int | torch.Tensor] = {}  # for a query that reuses: an earlier query, or earlier keys
        made: dict[int, tuple[list[Choice], list[tuple[int, int]]]] = {}  # by sequence: kept, and (position, query)
        first = 0
        for row in step._rows:
            first += row.count
            if not self._is_sparse(row, sparse):
                continue
            tokens = range(first - row.count, first)
            start = row.length - row.count
            depths = range(row.count) if tree is None else (tree[tokens.start : first, : row.count].sum(1) - 1).tolist()
            kept = self.histories[row.sequence.id].choices_before(layer, start)[-1:]
            latest: dict[int, int | torch.Tensor] = {
                choice.position // sparse.reuse_tokens: choice.keys
                for choice in kept
                if choice.sparse == sparse and len(choice.keys) == self._lists(request)
            }
            fresh = []
            for token, depth in zip(tokens, depths, strict=True):
                position = start + depth
                if position // sparse.reuse_tokens in latest:
                    sources[token] = latest[position // sparse.reuse_tokens]
                    continue
                modes[token] = CHOOSE
                # A branch may be thrown away, and a query within the budget has chosen nothing.
                if tree is None and position >= sparse._budget_at(position + 1, self._block_size):
                    latest[position // sparse.reuse_tokens] = token
                    fresh.append((position, token))
            made[row.sequence.id] = kept, fresh
        retrieved = self._select(
            request, modes=int_tensor(modes, self._device), importance=importance, retrieved_only=True
        )
        for token, source in sources.items():
            keys = (retrieved[source] if isinstance(source, int) else source)[:, : retrieved.shape[2]]
            retrieved[token, :, : keys.shape[1]] = keys
        if remember and sparse.reuse_tokens > 1:
            # The choice before this step stays too: a rollback into the step returns to it.
            for seq, (kept, fresh) in made.items():
                new = [Choice(position, sparse, retrieved[token].clone()) for position, token in fresh]
                self.histories[seq].choices[layer] = kept + new
        return retrieved
