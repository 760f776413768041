"""Each rank holds every head of some runs of tokens. Partial results are merged by their log-sum-exp."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad

from ..blocks.copies import CopiedSequences
from ..blocks.geometry import dtype_of
from ..blocks.host import HOST
from ..blocks.step import Step
from ..cache import KVCache, retrieval_of, sparsity_of
from ..errors import LONGEST_SEQUENCE
from ..files.tokens import TOKENS_EACH
from ..native.merge import merge_states
from ..options import operator_arguments
from ..retrieval.selection import Queries
from ..retrieval.settings import Sparse, lists_of
from . import retrieval
from .copies import join_copies, split_copies
from .parts import Part, cut, local_step, retrieved_share
from .ranks import Ranks
from .runs import Deal, position_of
from .shards import Options, ShardedStep, Shards, Tensors


class TokenShards(Shards):
    def __init__(self, ranks: Ranks, layers: int, kv_heads: int, head_dim: int, options: dict[str, Any]) -> None:
        super().__init__(ranks, kv_heads)
        if options["window"] is not None:
            raise ValueError(
                "window cannot be combined with shard='tokens': a cache with a window does not grow, so shard its heads"
            )
        retrieval.check_sparse(options["sparse"])
        cap = options["max_tokens"] and Deal(0, ranks.count).held(options["max_tokens"])
        self.local = KVCache(layers, kv_heads, head_dim, **{**options, "max_tokens": cap})
        self._first_ranks: dict[int, int] = {}

    def _deal(self, seq: int, rank: int | None = None) -> Deal:
        # Sequences start on each rank in turn, or many short ones would all lie on the first.
        first = self._first_ranks.get(seq, seq)
        return Deal(((self.ranks.rank if rank is None else rank) - first) % self.ranks.count, self.ranks.count)

    def adopt(self, seq: int, parent: int | None) -> None:
        self._first_ranks[seq] = seq if parent is None else self._first_ranks[parent]
        self.local.sequences.find(seq).holds_first_key = self._deal(seq).turn == 0

    def forget(self, seq: int) -> None:
        del self._first_ranks[seq]

    def held(self, seq: int, length: int) -> int:
        return self._deal(seq).held(length)

    def update(self, layer: int, step: ShardedStep, k: torch.Tensor, v: torch.Tensor | None) -> None:
        self.local.pool.fit_copies(dtype_of(k, v))  # also where this rank gets none of the tokens
        if "writes" not in step.plans:
            step.plans["writes"] = self._writes(step)
        for own, tokens in step.plans["writes"]:
            self.local.update(layer, own, k[tokens], None if v is None else v[tokens])

    def _writes(self, step: ShardedStep) -> list[tuple[Step, torch.Tensor]]:
        """One call cannot write both sequences that start here and others, as centred formats set key 0 apart."""
        groups: dict[bool, list[tuple[tuple[int, int, int], torch.Tensor]]] = {}
        stop = 0
        for row, (seq, length, count) in enumerate(zip(step.seqs, step.lengths, step.counts, strict=True)):
            stop, deal = stop + count, self._deal(seq)
            if deal.held(length) > deal.held(length - count):
                tokens = deal.positions(length - count, length, HOST) + (stop - length)
                first = deal.turn == 0 or not self.local.pool.layouts[0].header_bytes
                groups.setdefault(first, []).append(((row, deal.held(length), len(tokens)), tokens))
        return [
            (
                local_step(self.local, step, [row for row, _ in members], writes=True),
                torch.cat([tokens for _, tokens in members]).to(self.local.device),
            )
            for members in groups.values()
        ]

    def overwrite(self, layer: int, seq: int, start: int, k: torch.Tensor, v: torch.Tensor | None) -> None:
        deal = self._deal(seq)
        tokens = deal.positions(start, start + len(k), k.device) - start
        self.local.overwrite(layer, seq, deal.held(start), k[tokens], None if v is None else v[tokens])

    def join_tokens(self, seq: int, start: int, stop: int, parts: list[torch.Tensor]) -> torch.Tensor:
        whole = parts[0].new_empty(stop - start, *parts[0].shape[1:])
        for rank, part in enumerate(parts):
            whole[self._deal(seq, rank).positions(start, stop, HOST) - start] = part
        return whole

    def _parts(self, layer: int, step: ShardedStep, options: Options) -> tuple[list[Part], Sparse | None]:
        sparse = sparsity_of(self.local, options)
        retrieval.check_sparse(sparse)
        if sparse is not None:
            lengths = [
                n for n, count, flag in zip(step.lengths, step.counts, step.decode, strict=True) if count and flag
            ]
            share = retrieved_share(sparse, max(lengths, default=0), self.local.block_size, Deal(0, self.ranks.count))
            sparse = None if layer < sparse.dense_layers or share is None else sparse
        in_order = options.get("causal") is not False and options.get("tree_mask") is None
        if sparse is not None and not in_order:
            name = "causal=False" if options.get("tree_mask") is None else "tree_mask"
            raise ValueError(f"{name} cannot be combined with retrieval under shard='tokens'; pass sparse=False")
        if (in_order, sparse) not in step.plans:
            deals = [self._deal(seq) for seq in step.seqs]
            step.plans[in_order, sparse] = cut(self.local, step, deals, in_order, sparse)
        return step.plans[in_order, sparse], sparse

    def _arguments(self, options: Options) -> dict[str, Any]:
        arguments = {"sink_tokens": self.local.sink_tokens, **operator_arguments(options, self.local.device)}
        if self.ranks.rank != 0:
            arguments.pop("sink_logits", None)
        return arguments

    def attend(
        self, layer: int, step: ShardedStep, q: torch.Tensor, options: Options
    ) -> tuple[torch.Tensor, torch.Tensor]:
        (parts, sparse), arguments = self._parts(layer, step, options), self._arguments(options)
        shape = len(q), q.shape[1], self.local.v_head_dim

        def attend_part(part: Part, queries: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            own = part.arguments(arguments)
            if sparse is not None and part.budget is not None:
                own |= retrieval.choose(part, layer, queries, sparse, own).arguments()
                self.local.pool.prefetch(layer, part.step, own["visible"])
            return self.local.pool.attend(layer, part.step, queries, own)

        def attend_all() -> tuple[torch.Tensor, torch.Tensor]:
            if len(parts) == 1:
                return attend_part(parts[0], q)
            out, lse = q.new_empty(shape), q.new_empty(shape[:2], dtype=torch.float32)
            for part in parts:
                out[part.tokens], lse[part.tokens] = attend_part(part, q[part.tokens])
            return out, lse

        outs, lses = self.ranks.gather_states(step.call(layer, options), attend_all, shape, q.dtype)
        out, lse = merge_states(outs.to(self.local.device), lses.to(self.local.device))
        return out.to(self.ranks.device), lse.to(self.ranks.device)

    def select(self, layer: int, step: ShardedStep, q: torch.Tensor, options: Options) -> torch.Tensor:
        (parts, sparse), arguments = self._parts(layer, step, options), self._arguments(options)
        known = retrieval_of(self.local, "select")
        settings = known.settings(options.get("sparse")) or known.sparse
        lists = lists_of(settings, self.kv_heads, q.shape[1])

        def choose(part: Part) -> torch.Tensor:
            own, queries = part.arguments(arguments), q[part.tokens]
            if sparse is not None and part.budget is not None:
                index = retrieval.choose(part, layer, queries, sparse, own).keys
            else:
                index = known.visible_keys(Queries(layer, part.step, queries, settings, own))
            return position_of(index, part.turns, self.ranks.count).where(index >= 0, LONGEST_SEQUENCE).int().cpu()

        every = torch.cat(self.ranks.gather(lambda: _by_token(parts, choose, len(q), lists)), 2).sort().values
        listed = every != LONGEST_SEQUENCE
        return every.where(listed, -1)[..., : int(listed.any(0).any(0).sum())]

    def _entries(self, seq: int, rank: int, length: int, tokens_each: int) -> torch.Tensor:
        return self._deal(seq, rank).positions(0, length, HOST)[::tokens_each] // tokens_each

    def join_saved(self, seq: int, length: int, parts: list[Tensors]) -> Tensors:
        whole = dict(parts[self._first_ranks[seq] % self.ranks.count])  # for its `first_key`
        for name in TOKENS_EACH.keys() & whole.keys():
            layers, heads, _, size = whole[name].shape
            entries = -(-length // TOKENS_EACH[name])
            whole[name] = self.local.pool.scratch((layers, heads, entries, size), whole[name].dtype)
            for rank, part in enumerate(parts):
                whole[name][:, :, self._entries(seq, rank, length, TOKENS_EACH[name])] = part[name]
        if isinstance(sequences := self.local.sequences, CopiedSequences):
            deals = [self._deal(seq, rank) for rank in range(self.ranks.count)]
            whole |= join_copies(parts, deals, length, sequences.unneeded(length))
        return whole

    def split_saved(self, seq: int, length: int, whole: Tensors) -> Tensors:
        own = {
            name: whole[name].index_select(2, self._entries(seq, self.ranks.rank, length, each))
            for name, each in TOKENS_EACH.items()
            if name in whole
        }
        if "centres" in own:  # in a later shard, key 0 has the centre of its neighbours
            own["first_key"] = whole["first_key"] if self._deal(seq).turn == 0 else own["centres"][:, :, :1]
        return own | split_copies(whole, self._deal(seq), length)


def _by_token(parts: list[Part], choose: Callable[[Part], torch.Tensor], tokens: int, lists: int) -> torch.Tensor:
    chosen = [choose(part) for part in parts]
    width = max((keys.shape[2] for keys in chosen), default=0)
    joined = torch.empty(tokens, lists, width, dtype=torch.int32, device=HOST)
    for part, keys in zip(parts, chosen, strict=True):
        joined[part.tokens.cpu()] = pad(keys, (0, width - keys.shape[2]), value=LONGEST_SEQUENCE)
    return joined
