"""Decides which queries are sparse, chooses their keys, and attends over those."""

import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from ..blocks.pool import Pool
from ..blocks.step import Span, Step, StepShape, state_of
from ..errors import LONGEST_SEQUENCE
from ..native.operators import call, mark_static
from ..options import scoring_arguments
from . import prefill
from .importance import importance_by_kv_head
from .settings import Sparse, budget_at, compensates, lists_of, reuses, selector_of, share_of, uses_importance
from .state import Choice, LayerChoice

SKIP, CHOOSE, REUSE = range(3)  # the select operator's modes
_BY_TOKEN = ("mask", "tree_mask", "q_positions")  # arguments with a row for each query


@dataclass
class Queries:
    """One layer's queries, with the settings and the attend operator's arguments that apply to them."""

    layer: int
    step: Step
    q: torch.Tensor
    sparse: Sparse
    arguments: dict[str, Any]


class Chosen(NamedTuple):
    """The keys that queries read, and under `compensate` what stands in for the others."""

    keys: torch.Tensor  # int32 [tokens, lists, width], padded with -1
    floors: torch.Tensor | None = None
    floored_keys: torch.Tensor | None = None

    def arguments(self) -> dict[str, Any]:
        """As the attend operator takes them."""
        floors = {} if self.floors is None else {"floors": self.floors, "floored_keys": self.floored_keys}
        return {"visible": self.keys, **floors}


def recall_of(dense_lse: torch.Tensor, kept_lse: torch.Tensor) -> torch.Tensor:
    """The share of dense attention's mass that lies on the kept keys."""
    return torch.where(dense_lse.isneginf(), 1.0, (kept_lse - dense_lse).exp().clamp(max=1.0))


class Retrieval:
    def __init__(self, sparse: Sparse, pool: Pool, on_gpu: bool) -> None:
        self.sparse, self.pool, self.on_gpu = sparse, pool, on_gpu  # `on_gpu`: its caller is, under offload too
        self.settings(sparse)
        with torch.inference_mode(False):
            # Keys that sparse decoding has read and that dense attention would have; then the same for prompts.
            self.counts = torch.zeros(4, dtype=torch.float64, device=pool.device)
        mark_static(self.counts)

    def settings(self, override: Any) -> Sparse | None:
        """Those that a call's `sparse=` stands for; None for dense attention."""
        if override is None or override is False:
            return self.sparse if override is None else None
        if not isinstance(override, Sparse):
            raise TypeError(f"sparse is {override!r}, but must be False or a kvstore.Sparse")
        if (selector_of(override), override.anchors) != (selector_of(self.sparse), self.sparse.anchors):
            raise ValueError(
                f"sparse has selector {override.selector!r} and {override.anchors} anchors, but the cache keeps "
                f"summaries for {self.sparse.selector!r} and {self.sparse.anchors}"
            )
        return override

    def _is_sparse(self, span: Span, sparse: Sparse) -> bool:
        return span.decode and span.tokens > 0 and span.length > budget_at(sparse, span.length, self.pool.block_size)

    def plan(self, step: Step, sparse: Sparse) -> Step:
        """Mark the sparse queries of a step that has not been sent yet."""
        flags = [self._is_sparse(span, sparse) for span in step.spans]
        self.pool.expect_reads(any(flags), sparse.dense_layers)
        step.sparse = sparse
        if sparse.prefill_mass is not None:
            prefill.mark_prompts(step, self.on_gpu)
        if not (any(flags) or (step.static and share_of(sparse) < 1)):
            return step
        listed = [span._replace(tokens=span.tokens * flag) for span, flag in zip(step.spans, flags, strict=True)]
        by_token = np.zeros(step.shape.tokens, np.int32)
        used = np.repeat(flags, [span.tokens for span in step.spans])
        by_token[: len(used)] = used
        step.arrays["sparse_sequences"] = np.array(flags + [0] * (step.shape.batch - len(flags)), np.int32)
        step.arrays["sparse_tokens"] = by_token
        step.arrays["dense_keys"] = np.array([sum(span.dense_keys for span in listed)], np.float64)
        # Lists are as wide as the budget for every query, so a prompt's tokens must stay out of them.
        if not step.static and any(span.tokens > own.tokens + 1 for span, own in zip(step.spans, listed, strict=True)):
            places = step.arrays["sparse_places"] = by_token.nonzero()[0]
            shape = StepShape(step.shape.batch, len(places), step.shape.columns)
            step.sparse_part = self.plan(Step(step.owner, listed, shape=shape), sparse)
        return step

    def step_under(self, step: Step, sparse: Sparse) -> Step:
        """`step` as it would have been planned under other settings."""
        if sparse == step.sparse:
            return step
        if sparse not in step.under:
            other = copy.copy(step)
            other.arrays, other.under, other.layer_choice = {}, {}, None
            other.sparse_sequences = other.sparse_part = other.prefill_ends = None
            step.under[sparse] = self.plan(other, sparse).send(self.pool.device)
        return step.under[sparse]

    def attend(self, queries: Queries, remember: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the output and the LSE.

        Without `remember` they are of the chosen keys alone, the call is not counted, and no later one draws on it.
        """
        layer, step = queries.layer, queries.step
        if step.sparse_sequences is None or layer < queries.sparse.dense_layers:
            if remember and step.sparse_sequences is not None:
                self.counts[:2] += step.dense_keys
            return self._attend_over(queries, None, remember)
        if step.sparse_part is not None and not torch.compiler.is_compiling():
            out, lse = self._attend_over(queries, Chosen(step.sparse_tokens.new_empty(len(queries.q), 1, 0)), remember)
            out[step.sparse_places], lse[step.sparse_places] = self.attend(_sparse_part(queries), remember)
            return out, lse
        if step.prefill_ends is not None or self.pool.prefetches or _has_state(queries.sparse) or not remember:
            chosen = self.choose(queries, remember)
            self.pool.prefetch(layer, step, keys := chosen.keys)
            out, lse = self._attend_over(queries, chosen if remember else Chosen(keys), remember)
        else:
            out, lse, keys = self._choose_and_attend(queries)[:3]
        if remember:
            call(torch.ops.kvstore._count.default, self.counts, keys, step.dense_keys)
        return out, lse

    def _attend_over(
        self, queries: Queries, chosen: Chosen | None, remember: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Attend with the `chosen` keys for sparse decoding queries, and under `prefill_mass` for prompts."""
        layer, step, arguments = queries.layer, queries.step, queries.arguments
        if chosen is not None:
            arguments = {**arguments, **chosen.arguments(), "use_visible": step.sparse_sequences}
        if step.prefill_ends is None:
            return self.pool.attend(layer, step, queries.q, arguments)
        out, lse, skipped, _ = prefill.attend(self.pool, layer, step, queries.q, queries.sparse, arguments)
        if remember:
            unread = skipped.sum().double() * (prefill.TILE_TOKENS**2 / self.pool.heads)
            self.counts[2:] += torch.cat([step.prompt_keys - unread, step.prompt_keys])
        return out, lse

    def _choose_and_attend(self, queries: Queries) -> tuple[torch.Tensor, ...]:
        """Return the output, the LSE and the choice, from one operator."""
        step, rule = queries.step, self._choice_rule(queries)
        leading = [rule.pop(name) for name in ("summaries", "selector", "lists", "budget", "width")]
        arguments = {**rule, "modes": step.sparse_tokens, "use_visible": step.sparse_sequences, **queries.arguments}
        arguments["compensate"] = compensates(queries.sparse)
        operator = torch.ops.kvstore._retrieve.default
        return self.pool.run_attention(operator, leading, queries.layer, step, queries.q, arguments)

    def select(self, queries: Queries) -> torch.Tensor:
        """Return the keys that `attend` would read for every query."""
        step, keys = queries.step, self._listed_keys(queries)
        if step.prefill_ends is None:
            return keys
        width = step.block_table.shape[1] * self.pool.block_size // prefill.TILE_TOKENS
        inputs = self.pool, queries.layer, step, queries.q.detach(), queries.sparse, queries.arguments
        return prefill.without_skipped(keys, step, prefill.attend(*inputs, width)[3])

    def _listed_keys(self, queries: Queries) -> torch.Tensor:
        """The chosen keys of decoding queries, and all that the others see."""
        step = queries.step
        if step.sparse_sequences is None or queries.layer < queries.sparse.dense_layers:
            return self.visible_keys(queries)
        if step.sparse_part is None or torch.compiler.is_compiling():
            chosen = self.choose(queries, remember=False).keys
        else:
            own = self.choose(_sparse_part(queries), remember=False).keys
            chosen = own.new_full((len(queries.q), *own.shape[1:]), -1).index_copy(0, step.sparse_places, own)
        if step.sparse_tokens.all():
            return chosen
        others = self.visible_keys(queries, 1 - step.sparse_tokens)
        width = max(chosen.shape[2], others.shape[2])
        return torch.maximum(*(pad(keys, (0, width - keys.shape[2]), value=-1) for keys in (chosen, others)))

    def choose(self, queries: Queries, remember: bool) -> Chosen:
        """Return the sparse queries' keys. Other queries get none."""
        if not _has_state(queries.sparse):
            return self.choose_afresh(queries, modes=queries.step.sparse_tokens)
        if torch.compiler.is_compiling():  # what sequences remember is in Python objects
            return torch.compiler.disable(self._choose_with_state)(queries, remember)
        return self._choose_with_state(queries, remember)

    def visible_keys(self, queries: Queries, modes: torch.Tensor | None = None) -> torch.Tensor:
        """Return every key that the queries see, in the same form."""
        return self.best_keys(queries, modes=modes, budget=LONGEST_SEQUENCE, width=queries.step.longest)

    def _lists(self, queries: Queries) -> int:
        return lists_of(queries.sparse, self.pool.heads, queries.q.shape[1])

    def _choice_rule(self, queries: Queries, width: Any = None) -> dict[str, Any]:
        """The settings as the select operator's arguments."""
        step, sparse, block_size = queries.step, queries.sparse, self.pool.block_size
        budget, share = budget_at(sparse, 0, block_size), share_of(sparse)
        capacity = step.block_table.shape[1] * block_size
        if width is None and share and (step.static or torch.compiler.is_compiling()):  # the lengths are not known
            most = torch.sym_max(budget, capacity // int(min(1 / share, LONGEST_SEQUENCE)))
            width = most if step.released_blocks is None else capacity
        elif width is None:
            width = budget_at(sparse, step.longest, block_size) if share else budget
        return {
            "summaries": self.pool.storage[queries.layer].summaries,
            "selector": selector_of(sparse),
            "lists": self._lists(queries),
            "budget": budget,
            "width": torch.sym_min(width, capacity),
            "anchors": sparse.anchors,
            "keep_sink": sparse.sink_tokens,
            "keep_local": sparse.local_tokens,
            "budget_share": share,
            "top_p": sparse.top_p or 0.0,
            "preselect": sparse.preselect,
        }

    def best_keys(self, queries: Queries, width: Any = None, **arguments: Any) -> torch.Tensor:
        """Run the select operator, with these `arguments` beside the queries' own."""
        return self._run_choice(torch.ops.kvstore.select.default, queries, width, arguments)

    def choose_afresh(self, queries: Queries, **arguments: Any) -> Chosen:
        """`best_keys`, with their floors if the settings compensate."""
        if not compensates(queries.sparse):
            return Chosen(self.best_keys(queries, **arguments))
        return Chosen(*self._run_choice(torch.ops.kvstore._choose.default, queries, None, arguments))

    def _run_choice(self, operator: Any, queries: Queries, width: Any, arguments: dict[str, Any]) -> Any:
        step = queries.step
        return call(
            operator,
            queries.q.detach(),
            self.pool.storage[queries.layer].k_pool,
            block_table=step.block_table,
            cache_seqlens=step.cache_seqlens,
            cu_seqlens_q=step.cu_seqlens_q,
            k_format=self.pool.geometry.formats[0],
            **{**self._choice_rule(queries, width), **scoring_arguments(queries.arguments), **arguments},
        )

    def _choose_with_state(self, queries: Queries, remember: bool) -> Chosen:
        step, sparse, layer = queries.step, queries.sparse, queries.layer
        importance = importance_by_kv_head(self.pool, layer, step) if uses_importance(sparse) else None
        if not reuses(sparse):
            return self.choose_afresh(queries, modes=step.sparse_tokens, importance=importance)
        leader = layer - (layer - sparse.dense_layers) % sparse.reuse_layers
        if layer != leader:
            retrieved = self._follow(queries, leader, importance, remember)
        else:
            retrieved = self._retrieve(queries, importance, remember)
            if remember and sparse.reuse_layers > 1:
                step.layer_choice = LayerChoice(layer, retrieved, _overwrites(step, layer))
        return Chosen(self.best_keys(queries, modes=step.sparse_tokens * REUSE, reused=retrieved))

    def _follow(self, queries: Queries, leader: int, importance: torch.Tensor | None, remember: bool) -> torch.Tensor:
        """Return what layer `leader` retrieved in this step. Where that does not apply, this layer chooses."""
        step, made = queries.step, queries.step.layer_choice
        if made is None or (made.layer, made.keys.shape[1]) != (leader, self._lists(queries)):
            return self._retrieve(queries, importance, remember)
        if made.overwrites == (overwrites := _overwrites(step, leader)):
            return made.keys
        keys, stop = self._retrieve(queries, importance, remember=False), 0
        for span, then, now in zip(step.spans, made.overwrites, overwrites, strict=True):
            stop += span.tokens
            if then == now:
                keys[stop - span.tokens : stop] = made.keys[stop - span.tokens : stop]
        return keys

    def _retrieve(self, queries: Queries, importance: torch.Tensor | None, remember: bool) -> torch.Tensor:
        """Return each sparse query's keys without its sink and local tokens, choosing only where that is due."""
        step, layer = queries.step, queries.layer
        sparse = replace(queries.sparse, compensate=True)  # which has no say here, and which files leave out
        tree = queries.arguments.get("tree_mask")
        sources: dict[int, int | torch.Tensor] = {}  # for a query that reuses: an earlier query, or earlier keys
        made = []  # for each sequence: its state, the choice that it keeps, and (position, query) of its new ones
        stop = 0
        for span in step.spans:
            stop += span.tokens
            if not self._is_sparse(span, sparse):
                continue
            tokens, start, state = range(stop - span.tokens, stop), span.length - span.tokens, state_of(span.sequence)
            depths = range(len(tokens)) if tree is None else (tree[tokens, : len(tokens)].sum(1) - 1).tolist()
            kept = state.choices_before(layer, start)[-1:]
            latest: dict[int, int | torch.Tensor] = {
                choice.position // sparse.reuse_tokens: choice.keys
                for choice in kept
                if choice.sparse == sparse and len(choice.keys) == self._lists(queries)
            }
            fresh = []
            for token, depth in zip(tokens, depths, strict=True):
                position = start + depth
                if position // sparse.reuse_tokens in latest:
                    sources[token] = latest[position // sparse.reuse_tokens]
                # A branch may be thrown away, and a query within the budget has chosen nothing.
                elif tree is None and position >= budget_at(sparse, position + 1, self.pool.block_size):
                    latest[position // sparse.reuse_tokens] = token
                    fresh.append((position, token))
            made.append((state, kept, fresh))
        modes = step.sparse_tokens * CHOOSE
        for token in sources:
            modes[token].fill_(SKIP)
        retrieved = self.best_keys(queries, modes=modes, importance=importance, retrieved_only=True)
        for token, source in sources.items():
            keys = (retrieved[source] if isinstance(source, int) else source)[:, : retrieved.shape[2]]
            retrieved[token, :, : keys.shape[1]] = keys
        # The choice before this step stays too: a rollback into the step returns to it.
        for state, kept, fresh in made if remember and sparse.reuse_tokens > 1 else ():
            state.choices[layer] = kept + [Choice(place, sparse, retrieved[token].clone()) for place, token in fresh]
        return retrieved


def _has_state(sparse: Sparse) -> bool:
    return reuses(sparse) or uses_importance(sparse)


def _overwrites(step: Step, layer: int) -> list[int]:
    return [state_of(span.sequence).overwrites[layer] for span in step.spans]


def _sparse_part(queries: Queries) -> Queries:
    step, places = queries.step, queries.step.sparse_places
    assert step.sparse_part is not None
    arguments = {
        name: value[places] if name in _BY_TOKEN and len(value) == len(queries.q) else value
        for name, value in queries.arguments.items()
    }
    return replace(queries, step=step.sparse_part, q=queries.q[places], arguments=arguments)
