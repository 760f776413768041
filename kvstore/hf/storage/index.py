"""An indexer's keys, between the tensors that the model wants and one stored row for each token."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvstore.blocks.staging import upload
from kvstore.engine.layout import Index, LayerSpec
from kvstore.engine.rows import Row


def token_rows(spec: LayerSpec, start: int, sources: Tensor, keys: Tensor) -> Tensor:
    """What is stored for the tokens from `start` on, given their sources and the keys of the groups that end."""
    assert spec.index is not None
    rows, group = pad(sources, (0, spec.kv_heads * spec.head_dim - sources.shape[1])).clone(), spec.index.tokens
    rows[group - 1 - start % group :: group, : keys.shape[1]] = keys
    return rows.unflatten(1, (spec.kv_heads, spec.head_dim))


class RowIndex:
    """One row's part of a cache, as an indexer uses it: first as of `length` tokens, and then as it reads on."""

    def __init__(self, row: Row, key: int, length: int) -> None:
        kind, layer = row.store.pools.places[key]
        self.spec, self.length = row.store.pools.kinds[kind].spec, length
        assert self.spec.index is not None
        self.index: Index = self.spec.index
        cache, size = row.store.caches[kind], self.index.tokens
        blocks, stored = row.tables[kind].blocks, cache.storage(layer).k_pool
        keys = stored[:, size - 1 :: size, 0, : self.index.key_dim].index_select(0, upload(blocks, cache.device))
        self.keys = keys.flatten(0, 1).to(self.spec.device)  # with room for those that the pass will add
        self.tail: Tensor | None = None  # [1, group, source_dim]: the sources of an unfinished group, then zeros
        self.added: list[Tensor] = []  # rows to store
        if size > 1 and length:
            block, slot = divmod(length - 1, cache.block_size)
            sources = stored[blocks[block], slot + 1 - length % size : slot + 1].flatten(1)[:, : self.index.source_dim]
            self.tail = pad(sources, (0, 0, 0, size - len(sources))).to(self.spec.device)[None]

    def held_keys(self) -> Tensor:
        """[1, groups, key_dim]. That of an unfinished group is zero."""
        whole, part = divmod(self.length, self.index.tokens)
        self.keys[whole : whole + bool(part)] = 0
        return self.keys[None, : whole + bool(part)]

    # The rest is the part of transformers' `Cache` interface that an indexer calls.

    def get_compression_tail(self, *_: Any, **__: Any) -> Tensor | None:
        return self.tail

    def update_compressed_states(
        self,
        states: Tensor,
        _layer: int,
        _mask: Any,
        count: int,
        *_: Any,
        tail: Any = None,
        groups: Any = None,
        **__: Any,
    ) -> Tensor:
        first, skipped = divmod(self.length, self.index.tokens)
        keys = sources = states[0, : (skipped + count) // self.index.tokens]
        if self.index.tokens > 1:
            sources = torch.cat([groups[0, : len(keys)].flatten(0, 1), tail[0]])[skipped : skipped + count]
        self.keys[first : first + len(keys)] = keys
        self.added.append(token_rows(self.spec, self.length, sources, keys))
        self.length, self.tail = self.length + count, tail
        return self.held_keys()
