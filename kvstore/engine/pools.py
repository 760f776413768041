"""The memory that all of a model's caches draw on, and each cache's share in it."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from kvstore.blocks.allocator import block_ids
from kvstore.blocks.copies import CopiedSequences
from kvstore.blocks.device import DevicePool
from kvstore.blocks.pool import Pool
from kvstore.blocks.sequences import Sequences
from kvstore.blocks.staging import Staging
from kvstore.cache import KVCache, cache_beside
from kvstore.engine.graphs import Graphs
from kvstore.engine.layout import LayerSpec, Layout, Options
from kvstore.engine.states import StatePool
from kvstore.errors import CacheFullError, checked_int
from kvstore.gpu.pinned import pins
from kvstore.interrupts import uninterrupted
from kvstore.native.formats import FORMAT_BITS, parse_kv_dtype
from kvstore.options import Streaming
from kvstore.retrieval.settings import Sparse

DEFAULT_EXACT_TOKENS = 128  # below 8 bits. They cut the KL of `rot4` tenfold.


@dataclass(frozen=True)
class LayerKind:
    """Layers of one shape, retention and device."""

    spec: LayerSpec
    keys: list[int]
    cache: KVCache  # has the pool, and the sequences that count toward no cap
    streaming: Streaming | None  # set where the cache's window is the stream's rather than the model's own


@dataclass(eq=False)
class Hold:
    """One count on a block, or on a slot of recurrent states, for as long as this object lives."""

    number: int


def _formats(spec: LayerSpec, options: Options) -> tuple[str, str]:
    """An indexer's keys are never rounded, so that it chooses as in the stock model."""
    auto = isinstance(options.kv_dtype, str) and options.kv_dtype.lower() == "auto"
    return parse_kv_dtype(spec.dtype if auto or spec.index else options.kv_dtype)


def _exact_tokens(spec: LayerSpec, options: Options) -> int:
    """An encoder's keys have no latest ones."""
    if options.exact_tokens is None:
        count = DEFAULT_EXACT_TOKENS if min(FORMAT_BITS[name] for name in _formats(spec, options)) < 8 else 0
    else:
        count = checked_int("exact_tokens", options.exact_tokens, 0)
    return count if spec.rule and not spec.index else 0


def _refine(spec: LayerSpec, options: Options) -> float:
    return 0.0 if spec.index else options.refine


class Pools:
    """One pool for each kind of layer, and one of recurrent states. Threads take turns at them, under `lock`."""

    def __init__(self, layout: Layout, options: Options, lock: threading.RLock, prefix_bytes: int = 0) -> None:
        self.layout, self.options, self.lock, self.process = layout, options, lock, os.getpid()
        members: dict[LayerSpec, list[int]] = {}
        for key, spec in layout.layers.items():
            members.setdefault(spec, []).append(key)
        self.kinds: list[LayerKind] = []
        for spec, keys in members.items():
            self.kinds.append(self._make_kind(spec, keys))
        self.places = {key: (n, layer) for n, kind in enumerate(self.kinds) for layer, key in enumerate(kind.keys)}
        self.parts: list[Sequences] = []  # what a text has blocks in: each kind, and its exact copies
        for own in (kind.cache.sequences for kind in self.kinds):
            self.parts += [own, own.copies] if isinstance(own, CopiedSequences) else [own]
        self.states = StatePool(layout.states) if layout.states else None
        self.needs_checkpoints = bool(self.states) or any(part.window for part in self.parts)  # to roll back far
        self._reserve(prefix_bytes)
        self.staging: dict[torch.device, Staging] = {}  # of decode steps, whose addresses a graph holds
        self.has_model: Callable[[], bool] = lambda: True  # without one, no request can come for their prefixes
        self.in_pass, self.graphs = False, Graphs()
        self._frees: dict[weakref.ref[object], Callable[[], None]] = {}
        self.dropped: list[weakref.ref[object]] = []

    def _make_kind(self, spec: LayerSpec, keys: list[int]) -> LayerKind:
        options, window = self.options, (spec.rule.window or spec.rule.chunk) if spec.rule else None
        streaming = (
            options.streaming if options.streaming and (not window or window >= options.streaming.span) else None
        )
        window = streaming.window if streaming else window
        retrieves = spec.rule and window is None and not (spec.indexed or spec.index)
        stays = spec.index if options.refine else window and pins(options.offload, options.sparse, spec.device)
        cache = KVCache(
            len(keys),
            spec.kv_heads,
            spec.head_dim,
            v_head_dim=spec.v_head_dim,
            v_from_k=spec.latent,
            kv_dtype=_formats(spec, options),
            block_size=options.block_size,
            device=spec.device,
            window=window,
            sink_tokens=streaming.sink_tokens if streaming else 0,
            sparse=self.sparse_for(keys[0], options.sparse) if retrieves else None,
            offload=None if stays else options.offload,
            exact_tokens=_exact_tokens(spec, options),
            refine=_refine(spec, options) or False,
        )
        cache.pool.fit_copies(spec.dtype)
        return LayerKind(spec, keys, cache, streaming)

    def _reserve(self, prefix_bytes: int) -> None:
        """Under `max_tokens`, one cache and a full prefix cache never make a pool grow."""
        most = self.options.max_tokens
        for cache in (kind.cache for kind in self.kinds):
            if most is not None:
                blocks = cache.sequences.blocks_for(checked_int("max_tokens", most, 1, 2**35))
                cached = prefix_bytes // sum(kind.cache.pool.block_bytes for kind in self.kinds)
                with contextlib.suppress(CacheFullError):  # a limit that is meant never to be reached
                    cache.pool.reserve(min(blocks + cached, 2**30), exactly=True)
                cache.pool.reserve(blocks, exactly=True)
            cache.pool.reserve(1)
        for pool in (part.pool for part in self.parts):
            if isinstance(pool, DevicePool) and not self.options.compile:  # a compiler may read a tensor whole
                pool.hold_shape()

    def sparse_for(self, first_key: int, sparse: Sparse | None) -> Sparse | None:
        """`sparse` for the kind that starts at `first_key`: its dense layers are counted over all devices."""
        earlier = sum(key < first_key for kind in self.kinds if kind.cache.sparse for key in kind.keys)
        return replace(sparse, dense_layers=max(sparse.dense_layers - earlier, 0)) if sparse and earlier else sparse

    def check_serves(self, new: Options) -> None:
        """Raise unless what is stored here means the same under other options."""
        if (old := self.options) is new:
            return
        if any(_formats(kind.spec, new) != kind.cache.formats for kind in self.kinds):
            raise ValueError(f"this cache was made with kv_dtype={old.kv_dtype!r}, not {new.kv_dtype!r}")
        if any(_exact_tokens(kind.spec, old) != _exact_tokens(kind.spec, new) for kind in self.kinds):
            raise ValueError(f"this cache was made with exact_tokens={old.exact_tokens}, not {new.exact_tokens}")
        if old.refine != new.refine:
            raise ValueError(f"this cache was made with refine={old.refine or False}, not {new.refine or False}")
        if old.streaming != new.streaming:
            raise ValueError(f"this cache was made with streaming={old.streaming}, not {new.streaming}")
        if old.sparse is None and new.sparse is not None:
            raise ValueError("this cache was made without `sparse`, so it has no summaries to retrieve by")

    def free_with(self, owner: object, free: Callable[[], None]) -> None:
        """Have `collect` call `free` once `owner` is gone. No Python runs as it goes, so any thread may drop it."""
        self._frees[weakref.ref(owner, self.dropped.append)] = free

    def hold_block(self, pool: Pool, block: int) -> Hold:
        pool.allocator.share(blocks := block_ids([block]))
        self.free_with(hold := Hold(block), partial(pool.release, blocks))
        return hold

    @uninterrupted
    def new_slots(self, count: int) -> list[Hold]:
        assert self.states is not None
        holds = [Hold(slot) for slot in self.states.take(count)]
        for hold in holds:
            self.free_with(hold, partial(self.states.allocator.release, block_ids([hold.number])))
        return holds

    @uninterrupted
    def collect(self) -> None:
        with self.lock:
            while self.dropped:
                self._frees.pop(self.dropped.pop())()


class Store:
    """What one cache with its copies, or one scheduler, holds of the pools. `max_tokens` caps it.

    Checkpoints and snapshots lie in the store that is not `capped`.
    """

    def __init__(self, pools: Pools, capped: bool = True) -> None:
        self.pools, most = pools, pools.options.max_tokens
        self.caches = [cache_beside(kind.cache, most) if capped else kind.cache for kind in pools.kinds]
        self.owners = [cache.sequences for cache in self.caches]

    def used_bytes(self) -> int:
        """Any thread may ask, without the lock."""
        return sum(owner.used_bytes for owner in self.owners)

    def original_bytes(self) -> int:
        return sum(owner.original_bytes for owner in self.owners)
