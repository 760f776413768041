"""Conversion from and to the stock `DynamicCache`."""

from typing import Any

import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache, LinearAttentionLayer

from kvstore.cache import KVCache
from kvstore.engine.layout import cross_key, index_key
from kvstore.engine.pools import LayerKind
from kvstore.engine.rows import UNKNOWN, Row
from kvstore.hf.model.state import Patch
from kvstore.hf.reuse.digests import COPIED
from kvstore.hf.storage.index import RowIndex, token_rows
from kvstore.hf.storage.layers import PagedLayer
from kvstore.hf.storage.runner import CacheRunner
from kvstore.hf.storage.states import copy_layer

_COPY_TOKENS = 4096  # at a time, so that a window's pool never has to hold the whole past
_STREAM = "indexer"  # the name of its states in a stock layer


def fill(patch: Patch, runner: CacheRunner, layers: list[Any], source: Any) -> None:
    """Copy the stock cache `source` into an empty cache's layers."""
    halves = [source]
    if isinstance(source, EncoderDecoderCache):
        halves = [source.self_attention_cache, source.cross_attention_cache]
    if any(type(half) is not DynamicCache for half in halves):
        raise TypeError(f"dynamic_cache is a {type(source).__name__}, but it must be a DynamicCache")
    for stock, own in zip(halves[0].layers, layers, strict=False):
        if isinstance(stock, LinearAttentionLayer) and isinstance(own, LinearAttentionLayer):
            copy_layer(stock, own)
    filled = {
        cross_key(index) if number else index: layer
        for number, half in enumerate(halves)
        for index, layer in enumerate(half.layers)
        if getattr(layer, "keys", None) is not None and layer.get_seq_length()
    }
    if not filled:
        return
    store, places = runner.store, runner.store.pools.places
    has_cross = any(key < 0 for key in filled)
    attending = [key for key in places if not store.pools.layout.layers[key].index]
    if set(filled) != {key for key in attending if key >= 0 or has_cross}:
        raise ValueError(f"dynamic_cache has {len(filled)} attention layers, but the model has {len(attending)}")
    rows = [Row.empty(store) for _ in range(next(iter(filled.values())).keys.shape[0])]
    for index, kind in enumerate(store.pools.kinds):
        if kind.keys[0] in filled:
            _fill_kind(kind, store.caches[index], index, rows, [filled[key] for key in kind.keys])
        elif kind.spec.index:
            _fill_index(kind, store.caches[index], index, rows, [filled[key - index_key(0)] for key in kind.keys])
    identity = patch.identity(rows[0].length)  # a stock cache records none, so it is taken to be the present one
    for row in rows:
        row.record(0, [UNKNOWN] * row.length, [COPIED] * row.length)
        row.identity = identity
    runner.replace(rows, has_states=True)


def _fill_kind(kind: LayerKind, cache: KVCache, index: int, rows: list[Row], stock: list[Any]) -> None:
    spec, length = kind.spec, int(stock[0].get_seq_length())
    held = stock[0].keys.shape[2]
    wanted = [[len(rows), spec.kv_heads, held, dim] for dim in spec.stock_dims]
    for layer in stock:
        if (found := [list(layer.keys.shape), list(layer.values.shape)]) != wanted or layer.get_seq_length() != length:
            raise ValueError(f"dynamic_cache has keys and values of shapes {found}, but the model needs {wanted}")
    missing = length - held  # a stock sliding layer has dropped these; zeros that no query sees stand in for them
    if missing and (kind.streaming or held < (cache.window or length + 1) - 1):
        raise ValueError(f"dynamic_cache has dropped {missing} tokens that the model still attends to")
    for start in range(0, length, _COPY_TOKENS):
        stop = min(start + _COPY_TOKENS, length)
        step = cache.extend([row.tables[index].id for row in rows], [stop - start] * len(rows))
        for number, layer in enumerate(stock):
            parts = [x[:, :, max(start - missing, 0) : max(stop - missing, 0)] for x in (layer.keys, layer.values)]
            parts = [torch.nn.functional.pad(x.detach(), (0, 0, stop - start - x.shape[2], 0)) for x in parts]
            dtype = (
                spec.dtype if cache.pool.copies else None
            )  # another would widen the copies of all the model's caches
            k, v = (x.transpose(1, 2).flatten(0, 1).to(spec.device, dtype) for x in parts)
            cache.update(number, step, torch.cat((k, v), -1) if spec.latent else k, None if spec.latent else v)
    for row in rows:
        if spec.rule is None:
            row.cross_length = length
        else:
            row.length, row.floor = length, max(row.floor, length if missing else 0)


def _fill_index(kind: LayerKind, cache: KVCache, index: int, rows: list[Row], stock: list[Any]) -> None:
    """A stock cache has lost the sources of its finished groups, so the rows cannot be cut within those."""
    assert kind.spec.index is not None
    length, source_dim = rows[0].length, kind.spec.index.source_dim
    whole, part = divmod(length, kind.spec.index.tokens)
    for number, row in enumerate(rows):
        step, row.floor = (
            cache.extend([row.tables[index].id], [length]),
            max(row.floor, length - part if source_dim else 0),
        )
        for layer, own in enumerate(stock):
            keys = own.compressed_states[_STREAM][number, :whole].detach()
            sources = keys.new_zeros(length, source_dim)
            if part:
                sources[-part:] = own.compression_tails[_STREAM][number, :part].detach()
            cache.update(layer, step, token_rows(kind.spec, 0, sources, keys).to(kind.spec.device))


def _export_index(own: PagedLayer, stock: Any) -> None:
    if any(row.length < own.runner.slots for row in own.runner.rows):
        raise ValueError("the keys of an indexer have no stock form in a cache with padding")
    indexes = [RowIndex(row, index_key(own.key), row.length) for row in own.runner.rows]
    stock.compressed_states[_STREAM] = torch.cat([index.held_keys() for index in indexes])
    if tails := [index.tail for index in indexes if index.tail is not None]:
        stock.compression_tails[_STREAM] = torch.cat(tails)


def export(layers: list[Any], config: Any) -> DynamicCache:
    """Return a stock cache that holds what `layers` do."""
    cache = DynamicCache(config=config)
    stock: Any
    for own, stock in zip(layers, cache.layers, strict=True):
        if isinstance(own, PagedLayer) and own.get_seq_length():
            stock.update(*own.read())
            if index_key(own.key) in own.runner.store.pools.places:
                _export_index(own, stock)
            if own.is_sliding:
                stock.cumulative_length = own.get_seq_length()
        if isinstance(own, LinearAttentionLayer):
            copy_layer(own, stock)
    return cache
