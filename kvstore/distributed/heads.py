"""Each rank holds some KV heads of every token, and attends for their query heads."""

from typing import Any

import torch

from ..cache import KVCache
from ..files.copies import COPIES
from ..files.tokens import ORIGINALS
from ..options import RelativeBias, RelativeKV
from ..retrieval.settings import Sparse
from .ranks import Ranks
from .shards import Options, ShardedStep, Shards, Tensors

# The dimension of a saved tensor that counts heads, by the first word of its name.
_HEAD_DIMS = {"keys": 1, "values": 1, "centres": 1, "first_key": 1, "importance": 1, "anchors": 1, "choice": 0}
_HEAD_DIMS |= dict.fromkeys(COPIES + ORIGINALS, 1)


def _check_sparse(sparse: Any) -> None:
    if isinstance(sparse, Sparse) and sparse.granularity == "layer":
        raise ValueError("granularity='layer' cannot be combined with shard='heads', where no rank sees every head")


class HeadShards(Shards):
    def __init__(self, ranks: Ranks, layers: int, kv_heads: int, head_dim: int, options: dict[str, Any]) -> None:
        super().__init__(ranks, kv_heads)
        _check_sparse(options["sparse"])
        # With more ranks than heads, the others repeat a head, so that all check and count alike.
        holders = min(ranks.count, kv_heads)
        bounds = [-(-kv_heads * rank // holders) for rank in range(holders + 1)]
        self._shares = [range(bounds[rank], bounds[rank + 1]) for rank in range(holders)]
        self._own = self._shares[ranks.rank % holders]
        self.local = KVCache(layers, len(self._own), head_dim, **options)

    def own_heads(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """`dim` counts KV heads or query heads, or has one entry for all."""
        group = tensor.shape[dim] // self.kv_heads
        return tensor.narrow(dim, self._own.start * group, len(self._own) * group) if group else tensor

    def join_heads(self, parts: list[torch.Tensor], dim: int) -> torch.Tensor:
        return torch.cat(parts[: len(self._shares)], dim)

    def held(self, seq: int, length: int) -> int:
        return length

    def update(self, layer: int, step: ShardedStep, k: torch.Tensor, v: torch.Tensor | None) -> None:
        self.local.update(layer, step.local, self.own_heads(k, 1), None if v is None else self.own_heads(v, 1))

    def overwrite(self, layer: int, seq: int, start: int, k: torch.Tensor, v: torch.Tensor | None) -> None:
        self.local.overwrite(layer, seq, start, self.own_heads(k, 1), None if v is None else self.own_heads(v, 1))

    def join_tokens(self, seq: int, start: int, stop: int, parts: list[torch.Tensor]) -> torch.Tensor:
        return self.join_heads(parts, 1)

    def attend(
        self, layer: int, step: ShardedStep, q: torch.Tensor, options: Options
    ) -> tuple[torch.Tensor, torch.Tensor]:
        own, group = self.own_options(options), q.shape[1] // self.kv_heads
        outs, lses = self.ranks.gather_states(
            step.call(layer, options),
            lambda: self.local.attend(layer, step.local, self.own_heads(q, 1), return_lse=True, **own),
            (len(q), len(self._shares[0]) * group, self.local.v_head_dim),  # no share is larger than the first
            q.dtype,
        )
        sizes = list(enumerate(len(share) * group for share in self._shares))
        return torch.cat([outs[r, :, :n] for r, n in sizes], 1), torch.cat([lses[r, :, :n] for r, n in sizes], 1)

    def select(self, layer: int, step: ShardedStep, q: torch.Tensor, options: Options) -> torch.Tensor:
        own = self.own_options(options)
        parts = self.ranks.gather(lambda: self.local.select(layer, step.local, self.own_heads(q, 1), **own).cpu())
        return self.join_heads(parts, 1)

    def own_options(self, options: Options) -> dict[str, Any]:
        _check_sparse(options.get("sparse"))
        own = {name: value for name, value in options.items() if value is not None}
        for name, dim in (("mask", -2), ("visible", -2), ("alibi_slopes", -1), ("sink_logits", -1)):
            if name in own and own[name].dim() >= -dim:
                own[name] = self.own_heads(own[name], dim)
        if bias := own.get("relative_bias"):
            own["relative_bias"] = RelativeBias(bias.buckets, self.own_heads(bias.table, 1))
        if tables := own.get("relative_kv"):
            own["relative_kv"] = RelativeKV(*(self.own_heads(table, 1) for table in tables if table is not None))
        return own

    def join_saved(self, seq: int, length: int, parts: list[Tensors]) -> Tensors:
        dims = {name: _HEAD_DIMS.get(name.partition(".")[0]) for name in parts[0]}
        return {
            name: parts[0][name] if dim is None else self.join_heads([part[name] for part in parts], dim)
            for name, dim in dims.items()
        }

    def split_saved(self, seq: int, length: int, whole: Tensors) -> Tensors:
        dims = {name: _HEAD_DIMS.get(name.partition(".")[0]) for name in whole}
        return {name: whole[name] if dim is None else self.own_heads(whole[name], dim) for name, dim in dims.items()}
