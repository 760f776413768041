"""The pools that a patched model's caches share, one cache's part in them, and the rows that live there."""

import os
import weakref
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from kvstore.blocks.staging import Staging
from kvstore.cache import KVCache, cache_beside
from kvstore.errors import checked_int
from kvstore.hf import compat
from kvstore.hf.model.identity import Identity
from kvstore.hf.model.layout import LayerSpec, Options, Patch
from kvstore.hf.model.probe import current_layout
from kvstore.interrupts import uninterrupted
from kvstore.native.formats import FORMAT_BITS, parse_kv_dtype
from kvstore.options import Streaming
from kvstore.retrieval.settings import Sparse

PAD = -2  # in `Row.ids`: a padded slot, for which nothing is stored
UNKNOWN = -1  # in `Row.ids`: a stored token that came without its id
DEFAULT_EXACT_TOKENS = 128  # below 8 bits. They cut the KL of `rot4` tenfold.


@dataclass(frozen=True)
class Group:
    """Layers of one shape, retention and device."""

    spec: LayerSpec
    keys: list[int]
    cache: KVCache  # holds the pool, and no sequence
    streaming: Streaming | None  # set where the cache's window is the stream's rather than the model's own


def _formats(spec: LayerSpec, options: Options) -> tuple[str, str]:
    auto = isinstance(options.kv_dtype, str) and options.kv_dtype.lower() == "auto"
    return parse_kv_dtype(spec.dtype if auto else options.kv_dtype)


def _exact_tokens(spec: LayerSpec, options: Options) -> int:
    """An encoder's keys have no latest ones."""
    if options.exact_tokens is None:
        count = DEFAULT_EXACT_TOKENS if min(FORMAT_BITS[name] for name in _formats(spec, options)) < 8 else 0
    else:
        count = checked_int("exact_tokens", options.exact_tokens, 0)
    return count if spec.rule else 0


class Pools:
    """One pool for each group of layers. They last as long as some cache draws on them."""

    def __init__(self, patch: Patch) -> None:
        self.model, self.config, self.lock = weakref.ref(patch.model), patch.model.config, patch.runtime.lock
        self.layout, self.options, self.process = patch.layout, patch.options, os.getpid()
        self.dropped: list[tuple[KVCache, int]] = []  # sequences that wait to be freed
        self.static_steps: dict[Any, Staging] = {}  # of compiled passes, by the shapes of their tensors
        members: dict[LayerSpec, list[int]] = {}
        for key, spec in self.layout.layers.items():
            members.setdefault(spec, []).append(key)
        self.groups: list[Group] = []
        for spec, keys in members.items():
            self.groups.append(self._make_group(spec, keys))
        self.places = {
            key: (index, layer) for index, group in enumerate(self.groups) for layer, key in enumerate(group.keys)
        }

    @classmethod
    def of(cls, patch: Patch) -> "Pools":
        """Those for the model as it now is. A forked child gets its own, as its parent's may lie in a shared file."""
        runtime = patch.runtime
        with runtime.lock:
            layout, pools = current_layout(patch), runtime.pools and runtime.pools()
            if not pools or pools.layout is not layout or pools.process != os.getpid():
                pools = cls(patch)
                runtime.pools, runtime.compiled_pools = weakref.ref(pools), patch.options.compile and pools
        return pools

    def _make_group(self, spec: LayerSpec, keys: list[int]) -> Group:
        options = self.options
        window = (spec.rule.window or spec.rule.chunk) if spec.rule else None
        streaming = options.streaming
        if streaming is not None and (window is None or window >= streaming.span):
            window = streaming.window
        else:
            streaming = None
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
            sparse=self.sparse_for(keys[0], options.sparse) if spec.rule and window is None else None,
            offload=options.offload,
            exact_tokens=_exact_tokens(spec, options),
        )
        if options.max_tokens is not None:  # so that one cache alone never makes the pool grow
            most = checked_int("max_tokens", options.max_tokens, 1, 2**35)
            cache.pool.reserve(cache.sequences.blocks_for(most), exactly=True)
        cache.pool.reserve(1)
        return Group(spec, keys, cache, streaming)

    def sparse_for(self, first_key: int, sparse: Sparse | None) -> Sparse | None:
        """`sparse` for the group that starts at `first_key`: its dense layers are counted over all devices."""
        earlier = sum(key < first_key for group in self.groups if group.cache.sparse for key in group.keys)
        return replace(sparse, dense_layers=max(sparse.dense_layers - earlier, 0)) if sparse and earlier else sparse

    def check_serves(self, patch: Patch) -> None:
        """Raise unless what is stored here means the same under the options that the model is now patched with."""
        if self.model() is not patch.model:
            raise ValueError("this cache was made for another model")
        old, new = self.options, patch.options
        if old is new:
            return
        if any(_formats(group.spec, new) != group.cache.formats for group in self.groups):
            raise ValueError(f"this cache was made with kv_dtype={old.kv_dtype!r}, not {new.kv_dtype!r}")
        if any(_exact_tokens(group.spec, old) != _exact_tokens(group.spec, new) for group in self.groups):
            raise ValueError(f"this cache was made with exact_tokens={old.exact_tokens}, not {new.exact_tokens}")
        if old.streaming != new.streaming:
            raise ValueError(f"this cache was made with streaming={old.streaming}, not {new.streaming}")
        if old.sparse is None and new.sparse is not None:
            raise ValueError("this cache was made without `sparse`, so it has no summaries to retrieve by")

    def fits(self, patch: Patch) -> bool:
        """False once the model has moved to another dtype or device."""
        return self.layout.placement == (patch.model.dtype, patch.model.device)

    @uninterrupted
    def collect(self) -> None:
        """Free the sequences of dropped rows."""
        with self.lock:
            while self.dropped:
                cache, seq = self.dropped.pop()
                cache.free(seq)


class Store:
    """What one cache with its copies, or one scheduler, holds of the pools. `max_tokens` caps it."""

    def __init__(self, pools: Pools) -> None:
        self.pools, self.groups = pools, pools.groups
        self.caches = [cache_beside(group.cache, pools.options.max_tokens) for group in pools.groups]
        self.static_steps: dict[Any, Staging] = {}  # of the latest eager decode step

    @uninterrupted
    def release(self, rows: Iterable["Row"]) -> None:
        """Give back the blocks of `rows`."""
        with self.pools.lock:
            for row in rows:
                row.drop()
            self.pools.collect()

    def used_bytes(self) -> int:
        with self.pools.lock:
            self.pools.collect()
            return sum(cache.sequences.used_bytes for cache in self.caches)

    @uninterrupted
    def new_row(self) -> "Row":
        row = Row(self)
        with self.pools.lock:
            row.seqs = [cache.new_sequence() for cache in self.caches]
        return row


class Row:
    """One text: a sequence in every group, and the ids of its slots. Slots are only ever added; `fork` cuts."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.seqs: list[int] = []
        self.ids = array("i")  # one per slot of the model's batch, padding included
        self.digests = array("q")  # of the first slots' other inputs; the rest have 0. See reuse/digests.py.
        self.length = 0  # stored tokens
        self.cross_length = 0
        self.left_padding = 0  # slots
        self.shown: np.ndarray | None = None  # the latest attention mask, if it hid stored tokens
        self.floor = 0  # the fewest slots it can be cut to
        self.origin = 0  # the position id of its first token
        self.identity: Identity | None = None  # None while it is empty

    def drop(self) -> None:
        """Free the sequences: now, or at the next `collect` if the garbage collector has cut into work on the pools."""
        seqs, self.seqs, pools = self.seqs, [], self.store.pools
        pools.dropped.extend(zip(self.store.caches, seqs, strict=False))
        if seqs and not compat.holds(pools.lock) and pools.lock.acquire(blocking=False):
            try:
                pools.collect()
            finally:
                pools.lock.release()

    __del__ = drop

    def id_tensor(self) -> torch.Tensor:
        """A copy of `ids`, int32 [slots]."""
        return torch.from_numpy(np.array(self.ids, np.int32))

    def digest_tensor(self) -> torch.Tensor:
        """The digest of every slot, int64 [slots]."""
        return torch.from_numpy(np.pad(np.array(self.digests, np.int64), (0, len(self.ids) - len(self.digests))))

    def record(self, start: int, ids: list[int], digests: Sequence[int] = ()) -> None:
        """Note what the slots from `start` on hold. No `digests` stands for zeros."""
        del self.ids[start:], self.digests[start:]
        if any(digests):
            self.digests.extend([0] * (start - len(self.digests)) + list(digests))
        self.ids.extend(ids)
        if self.left_padding >= start:
            self.left_padding = start + next((slot for slot, token in enumerate(ids) if token != PAD), len(ids))

    @uninterrupted
    def fork(self, slots: int | None = None) -> "Row":
        """Return a row that shares the first `slots` slots; `ValueError` if a window has moved past them."""
        slots = len(self.ids) if slots is None else slots
        if 0 < slots < self.floor:
            raise ValueError(f"the sliding layers hold nothing that is needed to go on from before token {self.floor}")
        row = Row(self.store)
        cut: dict[str, Any] = {"seqs": [], "ids": self.ids[:slots], "digests": self.digests[:slots]}
        vars(row).update(vars(self), **cut, floor=min(self.floor, slots), left_padding=min(self.left_padding, slots))
        row.length = self.length - (len(self.ids) - slots) + self.ids[slots:].count(PAD)
        row.shown = None if self.shown is None else self.shown[:slots]
        with self.store.pools.lock:
            for group, cache, seq in zip(self.store.groups, self.store.caches, self.seqs, strict=True):
                length = row.length if group.spec.rule else row.cross_length
                row.seqs.append(cache.fork(seq, length) if length else cache.new_sequence())
        return row

    def forget_importance(self) -> None:
        """Clear what earlier queries made of the keys, so that a new prompt is judged as in a fresh cache."""
        for cache, seq in zip(self.store.caches, self.seqs, strict=True):
            if state := cache.sequences.find(seq).retrieval:
                state.importance.clear()
