"""Runs a model's own indexer on each row alone, without padding, over keys that lie in the paged cache.

It then names keys by their place among the row's stored tokens, which is how attention takes them as `visible`.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvstore.engine.layout import index_key
from kvstore.engine.plan import Plan
from kvstore.errors import UnsupportedModelError
from kvstore.hf.cache import PagedCache
from kvstore.hf.model.probe import RecordingCache
from kvstore.hf.model.state import patch_of
from kvstore.hf.step.attend import running
from kvstore.hf.storage.index import RowIndex

# Pairs of a query and a key that are scored at once. An indexer holds several floats for each and each of its heads.
_MOST_PAIRS = 1 << 20
_FEWEST_QUERIES = 16


class PagedIndexer:
    """Stands in for an indexer's `forward`."""

    def __init__(self, module: Any) -> None:
        self.module, self.func, self.layer = module, module.forward, int(module.layer_idx)
        parameters = inspect.signature(type(module).forward).parameters
        self.names = [name for name, own in parameters.items() if own.kind != own.VAR_KEYWORD][1:]
        self.per_token = [name for name in self.names if name not in ("attention_mask", "cache")]
        # What the probe finds:
        self.lists = self.width = 0
        self.block_tokens = 0  # where it chooses blocks, for each of its heads

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(zip(self.names, args, strict=False), **kwargs)
        if isinstance(cache := inputs.get("cache"), RecordingCache):
            return self._observe(cache, inputs)
        if not isinstance(cache, PagedCache):
            return self.func(*args, **kwargs)
        values = [inputs[name] if isinstance(inputs[name], tuple) else (inputs[name],) for name in self.per_token]
        tensors, sizes = [x.detach() for value in values for x in value], [len(value) for value in values]
        if torch.compiler.is_compiling():
            chosen = _choose_op(tensors, sizes, self.layer, self.lists, self.width)
        else:
            chosen = self.choose(cache.runner.plan, tensors, sizes)
        return (chosen, None) if self.block_tokens else chosen[:, 0]

    def _observe(self, cache: RecordingCache, inputs: dict[str, Any]) -> Any:
        cache.in_indexer = True
        output = self.func(**inputs)
        cache.in_indexer = False
        if index_key(self.layer) not in cache.indexes:
            raise UnsupportedModelError(f"{type(self.module).__name__} does not cache its keys as compressed states")
        if isinstance(output, Tensor) and output.ndim == 3:
            self.lists, self.width = 1, output.shape[2]
        elif isinstance(output, tuple) and len(output) == 2 and output[1] is None:
            self.block_tokens = self.module.block_size
            self.lists, self.width = output[0].shape[1], self.module.topk_blocks * self.block_tokens
        else:
            raise UnsupportedModelError(f"{type(self.module).__name__} returns neither tokens nor blocks")
        cache.choices.append(output[0] if self.block_tokens else output)
        return output

    @torch.no_grad()
    def choose(self, plan: Plan | None, tensors: list[Tensor], sizes: list[int]) -> Tensor:
        """Store the pass's keys, and return int32 [batch, lists, slots, width]. `sizes` are the arguments'."""
        assert plan is not None
        if "key_mask" in plan.tensors or not plan.batch.follows_rule:
            raise UnsupportedModelError(
                "a model with an indexer takes neither a 4D mask nor one that hides cached tokens"
            )
        batch, slots = tensors[0].shape[:2]
        packed = [plan.pack(x.expand(batch, slots, *x.shape[2:])[:, None])[:, 0] for x in tensors]
        chosen = torch.full((len(packed[0]), self.lists, self.width), -1, dtype=torch.int32, device=packed[0].device)
        added, done = [], 0
        for row, count, length in zip(plan.batch.rows, plan.batch.counts, plan.batch.lengths, strict=True):
            index = RowIndex(row, index_key(self.layer), length - count)
            while step := min(length - index.length, max(_MOST_PAIRS // max(length, 1), _FEWEST_QUERIES)):
                own = self._choose_in_row(index, [x[None, done : done + step] for x in packed], sizes)
                chosen[done : done + step, :, : own.shape[2]] = own
                done += step
            added += index.added
        if added:
            kind, layer = plan.pools.places[index_key(self.layer)]
            pool, rows = plan.caches[kind].pool, pad(torch.cat(added), (0, 0, 0, 0, 0, len(chosen) - done))
            pool.write(layer, plan.steps[kind], rows.to(pool.device), None)
        return plan.unpack(chosen, batch, slots).transpose(1, 2)

    def _choose_in_row(self, index: RowIndex, tensors: list[Tensor], sizes: list[int]) -> Tensor:
        """[tokens, lists, n], for the row's next tokens."""
        rest, start, device = iter(tensors), index.length, tensors[0].device
        values = [next(rest) if size == 1 else tuple(next(rest) for _ in range(size)) for size in sizes]
        counts = torch.arange(start + tensors[0].shape[1] + 1, device=device)  # of the real tokens before each slot
        output = self.func(**dict(zip(self.per_token, values, strict=True)), attention_mask=counts[None], cache=index)
        if not self.block_tokens:
            return output[0, :, None]
        blocks = output[0][0].transpose(0, 1)
        keys = (blocks[..., None] * self.block_tokens + torch.arange(self.block_tokens, device=device)).flatten(2)
        return keys.where((keys >= 0) & (keys < counts[start + 1 :, None, None]), -1)


# In a compiled graph the indexer is one opaque call, as the lengths that it works with change at every step.
@torch.library.custom_op("kvstore_hf::choose", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _choose_op(tensors: list[Tensor], sizes: list[int], layer: int, lists: int, width: int) -> Tensor:
    runner = running.get().runner
    return patch_of(runner.model()).indexers[layer].choose(runner.plan, tensors, sizes).contiguous()


@_choose_op.register_fake
def _(tensors: list[Tensor], sizes: list[int], layer: int, lists: int, width: int) -> Tensor:
    return tensors[0].new_empty(len(tensors[0]), lists, tensors[0].shape[1], width, dtype=torch.int32)
