"""Cuts a step's queries into parts, each of which one kernel call can serve from a rank's share of the tokens.

A query in one of the rank's own runs is causal over the rank's tokens as they lie. Any other query sees all of them
up to some index. So each stretch of queries becomes a row of its own, with its own length.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from ..blocks.staging import upload
from ..blocks.step import Step
from ..cache import KVCache
from ..errors import LONGEST_SEQUENCE
from ..retrieval.settings import Sparse, budget_at, selector_of
from .runs import RUN_TOKENS, Deal, index_of, position_of
from .shards import ShardedStep

_POSITIONAL = ("alibi_slopes", "relative_buckets", "relative_keys", "rope_cos")


class Stretch(NamedTuple):
    """Neighbouring queries of one sequence."""

    row: int  # of the whole step
    deal: Deal
    first_token: int  # of the step's packed tokens
    position: int  # of the first query
    queries: int
    keys: int  # of this rank's, that the last query may see


def local_step(local: KVCache, step: ShardedStep, rows: list[tuple[int, int, int]], writes: bool = False) -> Step:
    """Each of `rows` is a row of `step`, a length and a number of tokens."""
    spans = [step.local.spans[row]._replace(length=length, tokens=count) for row, length, count in rows]
    spans = spans if local.refine else [span._replace(decode=False) for span in spans]
    return Step(local.sequences, spans, writes).send(local.device)


@dataclass
class Part:
    local: KVCache
    whole: ShardedStep
    stretches: list[Stretch]
    causal: bool
    budget: int | None  # this rank's share of retrieved keys, where the queries are sparse

    def __post_init__(self) -> None:
        self.ranks = self.stretches[0].deal.ranks
        self.step = local_step(self.local, self.whole, [(s.row, s.keys, s.queries) for s in self.stretches])
        self.retrieval_plan: Any = None

    def by_stretch(self, values: list[int]) -> torch.Tensor:
        return upload(values, self.local.device).long()

    @cached_property
    def stretch_of_token(self) -> torch.Tensor:
        return torch.repeat_interleave(self.by_stretch([stretch.queries for stretch in self.stretches]))

    def _counted_from(self, firsts: list[int]) -> torch.Tensor:
        return self.by_stretch(
            [first + i for first, s in zip(firsts, self.stretches, strict=True) for i in range(s.queries)]
        )

    @cached_property
    def tokens(self) -> torch.Tensor:
        return self._counted_from([stretch.first_token for stretch in self.stretches])

    @cached_property
    def positions(self) -> torch.Tensor:
        return self._counted_from([stretch.position for stretch in self.stretches])

    @cached_property
    def rows(self) -> torch.Tensor:
        return self.by_stretch([stretch.row for stretch in self.stretches])

    @cached_property
    def turns(self) -> torch.Tensor:
        """[tokens, 1, 1]"""
        return self.by_stretch([stretch.deal.turn for stretch in self.stretches])[self.stretch_of_token, None, None]

    @cached_property
    def key_positions(self) -> torch.Tensor:
        """[stretches, most keys]. Past a sequence's end, its last position."""
        index = torch.arange(max(stretch.keys for stretch in self.stretches), device=self.local.device)
        turns = self.by_stretch([stretch.deal.turn for stretch in self.stretches])
        lasts = self.by_stretch([max(self.whole.lengths[stretch.row] - 1, 0) for stretch in self.stretches])
        return position_of(index, turns[:, None], self.ranks).minimum(lasts[:, None])

    def _by_token(self) -> list[tuple[slice, slice]]:
        """For each stretch: its tokens in the whole step, and in this part."""
        stops = accumulate(stretch.queries for stretch in self.stretches)
        return [
            (slice(s.first_token, s.first_token + s.queries), slice(stop - s.queries, stop))
            for s, stop in zip(self.stretches, stops, strict=True)
        ]

    def arguments(self, whole: dict[str, Any]) -> dict[str, Any]:
        """Turn the attend operator's arguments for whole sequences into those for this part."""
        own = {**whole, "causal": self.causal}
        window, sink_tokens, tree = own.pop("window", None), own.pop("sink_tokens", 0), own.pop("tree_mask", None)
        positional = any(name in own for name in _POSITIONAL)
        q_positions, k_positions = own.pop("q_positions", None), own.pop("k_positions", None)
        if "mask" in own:
            own["mask"] = self._own_mask(own["mask"])
        if positional or window is not None or tree is not None:
            places, key_places, seen = self._places(tree)
            if tree is not None or window is not None:
                seen = self._seen(places, key_places, seen, whole.get("causal", True), window, sink_tokens)
                mask = own.get("mask", seen)
                own["mask"] = mask & seen if mask.dtype == torch.bool else mask.where(seen, -torch.inf)
            if positional:
                given = None if k_positions is None else k_positions[self.rows[:, None], self.key_positions]
                own["q_positions"] = places.int() if q_positions is None else q_positions[self.tokens]
                own["k_positions"] = key_places.int() if given is None else given
        if self.local.exact_tokens or self.local.refine:
            own["exact_tokens"] = self._exact_tokens if tree is None else self._exact_from(self._places(tree)[0])
        if "alibi_slopes" in own and len(own["alibi_slopes"]) > 1:
            own["alibi_slopes"] = own["alibi_slopes"][self.rows]
        if "visible" in own:
            index = index_of(own["visible"][self.tokens], self.turns, self.ranks)
            own["visible"] = index.where(index < self.step.cache_seqlens[self.stretch_of_token, None, None], -1).int()
        return own

    @cached_property
    def _exact_tokens(self) -> torch.Tensor:
        return self._exact_from(self.positions)

    def _exact_from(self, places: torch.Tensor) -> torch.Tensor:
        """For each query, how many of the rank's keys lie in its exact window, up to where the kernel places it."""
        earliest, turns = (places - self.local.exact_tokens + 1).clamp(min=0), self.turns.flatten()
        rounds, rest = earliest // (RUN_TOKENS * self.ranks), earliest % (RUN_TOKENS * self.ranks)
        first_index = rounds * RUN_TOKENS + (rest - turns * RUN_TOKENS).clamp(0, RUN_TOKENS)
        counts = (self._counted_from([s.keys - s.queries for s in self.stretches]) - first_index + 1).int()
        own = self.step.exact_tokens  # under `refine`, it marks the prompts
        return counts.where(own < LONGEST_SEQUENCE, own) if self.local.refine and own is not None else counts

    def _own_mask(self, mask: torch.Tensor) -> torch.Tensor:
        if mask.shape[2] == 1:
            return mask if len(mask) == 1 else mask[self.tokens]
        if len(mask) == 1 and len({stretch.deal for stretch in self.stretches}) == 1:
            return mask[..., self.key_positions.amax(0)]
        mask = mask.expand(sum(self.whole.counts), -1, -1)
        pairs = zip(self._by_token(), self.key_positions, strict=True)
        return torch.cat([mask[tokens][..., columns] for (tokens, _), columns in pairs])

    def _places(self, tree: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Where queries [tokens] and keys [stretches, keys] stand, and which keys a tree shows [tokens or 1, keys]."""
        if tree is None:
            return self.positions, self.key_positions, torch.ones(1, 1, dtype=torch.bool, device=self.local.device)
        places, key_places = self.positions.clone(), self.key_positions.clone()
        shown = tree.new_ones(len(places), key_places.shape[1])
        for number, (stretch, (tokens, own)) in enumerate(zip(self.stretches, self._by_token(), strict=True)):
            nodes = slice(stretch.deal.held(stretch.position), stretch.keys)  # here a stretch is a whole sequence's
            held = self.key_positions[number, nodes] - stretch.position
            places[own] = stretch.position + tree[tokens, : stretch.queries].sum(1) - 1
            key_places[number, nodes], shown[own, nodes] = places[own][held], tree[tokens][:, held]
        return places, key_places, shown

    def _seen(
        self,
        places: torch.Tensor,
        key_places: torch.Tensor,
        shown: torch.Tensor,
        causal: bool,
        window: int | None,
        sink_tokens: int,
    ) -> torch.Tensor:
        """Bool [tokens, 1, keys]."""
        seen = shown.expand(len(places), key_places.shape[1]).clone()
        for (_, own), keys in zip(self._by_token(), key_places, strict=True):
            if causal:
                seen[own] &= keys <= places[own, None]
            if window is not None:
                seen[own] &= (keys > places[own, None] - window) | (keys < sink_tokens)
        return seen[:, None]


def retrieved_share(sparse: Sparse, length: int, block_size: int, deal: Deal) -> int | None:
    """How many keys a rank retrieves for a query with `length` keys behind it, or None if it reads them all."""
    fixed = sparse.sink_tokens + sparse.local_tokens
    room = max(budget_at(sparse, length, block_size) - fixed, deal.ranks * block_size)
    if length <= fixed + room:
        return None
    unit = 1 if selector_of(sparse) == "sketch" else block_size
    return (room // unit + deal.ranks - 1 - deal.turn) // deal.ranks * unit


def cut(local: KVCache, step: ShardedStep, deals: list[Deal], in_order: bool, sparse: Sparse | None) -> list[Part]:
    """`in_order`: each query sees the keys up to its own. Otherwise a sequence's queries stay together."""
    groups: dict[tuple[bool, int | None], list[Stretch]] = {}
    stop = 0
    for row, (deal, length, count) in enumerate(zip(deals, step.lengths, step.counts, strict=True)):
        stop += count
        position, flagged = length - count, sparse if step.decode[row] else None
        while position < length:
            budget = retrieved_share(flagged, position + 1, local.block_size, deal) if flagged else None
            if not in_order:
                end = length
            elif flagged:
                end = position + 1
            else:
                end = min((position // RUN_TOKENS + 1) * RUN_TOKENS, length)
            causal = in_order and deal.holds(position) and end - position > 1
            stretch = Stretch(row, deal, stop - length + position, position, end - position, deal.held(end))
            groups.setdefault((causal, budget), []).append(stretch)
            position = end
    step = replace(step, plans={})  # the parts go among the plans, and a cycle would keep the cache alive
    return [Part(local, step, stretches, *kind) for kind, stretches in groups.items()]
