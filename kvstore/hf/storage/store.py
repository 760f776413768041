"""The pools that a patched model's caches share, one cache's part in them, and the rows that live there."""

import os
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from kvstore.blocks.copies import CopiedSequences
from kvstore.blocks.sequences import Sequences
from kvstore.blocks.staging import Staging
from kvstore.blocks.step import Sequence as Blocks
from kvstore.cache import KVCache, cache_beside
from kvstore.errors import checked_int
from kvstore.files.container import Tensors
from kvstore.hf import compat
from kvstore.hf.model.identity import Identity
from kvstore.hf.model.layout import LayerSpec, Options, Patch
from kvstore.hf.model.probe import current_layout
from kvstore.hf.storage.states import States, copied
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


class Pools:
    """One pool for each group of layers. They last as long as some cache draws on them."""

    def __init__(self, patch: Patch) -> None:
        self.model, self.config, self.lock = weakref.ref(patch.model), patch.model.config, patch.runtime.lock
        self.layout, self.options, self.process = patch.layout, patch.options, os.getpid()
        self.dropped: list[Callable[[], None]] = []  # each frees a sequence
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

    @property
    def forgets(self) -> bool:
        """Whether rolling back may need a checkpoint."""
        return bool(self.layout.recurrent_devices) or any(sequences.window for sequences in self.parts)

    @property
    def parts(self) -> list[Sequences]:
        """What a row has blocks in: each group, and its exact copies."""
        owners = [group.cache.sequences for group in self.groups]
        return [part for own in owners for part in ([own, own.copies] if isinstance(own, CopiedSequences) else [own])]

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
        retrieves = spec.rule and window is None and not (spec.indexed or spec.index)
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

    def drop(self, frees: list[Callable[[], None]]) -> None:
        """Free sequences: now, or at the next `collect` if the garbage collector has cut into work on the pools."""
        self.dropped.extend(frees)
        if frees and not compat.holds(self.lock) and self.lock.acquire(blocking=False):
            try:
                self.collect()
            finally:
                self.lock.release()

    @uninterrupted
    def collect(self) -> None:
        """Free the sequences of dropped rows and checkpoints."""
        with self.lock:
            while self.dropped:
                self.dropped.pop()()


def parts_of(sequences: Iterable[tuple[Sequences, Blocks]]) -> list[tuple[Sequences, Blocks]]:
    """A text's sequence in each of `Pools.parts`, given that in each group."""
    return [part for owner, sequence in sequences for part in owner.parts(sequence)]


class Checkpoint:
    """A row as it was after `length` tokens. It pins its blocks, so it counts toward no cache's `max_tokens`."""

    def __init__(
        self, pools: Pools, sources: list[tuple[Sequences, Blocks]], length: int, states: Tensors, identity: Any
    ) -> None:
        """`sources` has a sequence for each group. The caller holds the pools' lock."""
        self.pools, self.length, self.identity = pools, length, identity
        self.frozen: list[Blocks] = []  # by group
        self._unpins: list[Callable[[], None]] = []
        self.states = copied(states, pools.layout.recurrent_devices)
        self.is_parting = False  # texts have parted here
        for sequences, sequence in sources:
            self.frozen.append(frozen := sequences.freeze(sequence, length))
            self._unpins.append(partial(sequences.unpin, frozen))
            if frozen.retrieval:
                frozen.retrieval.importance.clear()
        # Reading can go on from any length between this and `length`.
        self.earliest = length if states else max(own.earliest(frozen) for own, frozen in self.sequences())
        self.state_bytes = sum(tensor.nbytes for tensor in states.values())
        sizes = [(own.window, len(frozen.blocks) * own.pool.block_bytes) for own, frozen in self.parts()]
        self.nbytes = self.state_bytes + sum(size for _, size in sizes)
        self.own_bytes = self.state_bytes + sum(size for window, size in sizes if window)  # that a longer row lacks

    def parts(self) -> list[tuple[Sequences, Blocks]]:
        return parts_of(self.sequences())

    def sequences(self) -> list[tuple[Sequences, Blocks]]:
        """By group."""
        return [(group.cache.sequences, frozen) for group, frozen in zip(self.pools.groups, self.frozen, strict=True)]

    @uninterrupted
    def joined_to(self, twin: "Checkpoint", tokens: int) -> "Checkpoint":
        """Itself, in the blocks of a `twin` that has the same first `tokens`. Windows keep their own."""
        count, sources = tokens // self.pools.options.block_size, []
        for (sequences, own), other in zip(self.sequences(), twin.frozen, strict=True):
            differs = not sequences.window and own.blocks[:count] != other.blocks[:count]
            sources.append(
                (sequences, replace(own, blocks=other.blocks[:count] + own.blocks[count:]) if differs else own)
            )
        if sources == self.sequences():
            return self
        with self.pools.lock:
            return Checkpoint(self.pools, sources, self.length, self.states, self.identity)

    def drop(self) -> None:
        unpins, self._unpins = self._unpins, []
        self.pools.drop(unpins)

    __del__ = drop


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

    @uninterrupted
    def resumed(self, checkpoint: Checkpoint, ids: list[int], digests: Sequence[int] = ()) -> "Row":
        """A row that holds `ids`, from another store's checkpoint of those tokens."""
        row = Row(self)
        row.record(0, ids, digests)
        row.length, row.states, row.identity = len(ids), checkpoint.states, checkpoint.identity
        with self.pools.lock:
            for cache, frozen in zip(self.caches, checkpoint.frozen, strict=True):
                row.seqs.append(cache.sequences.borrow(frozen, row.length).id)
        row.checkpoints = (checkpoint,) if self.pools.forgets and checkpoint.length == row.length else ()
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
        self.checkpoints: tuple[Checkpoint, ...] = ()  # by rising length
        self.states: States = {}  # never written to. A `PagedCache` keeps its rows' in its layers instead.

    def drop(self) -> None:
        seqs, self.seqs, self.checkpoints, self.states = self.seqs, [], (), {}
        self.store.pools.drop([partial(cache.free, seq) for cache, seq in zip(self.store.caches, seqs, strict=False)])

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

    def sequences(self) -> list[tuple[Sequences, Blocks]]:
        """By group."""
        pairs = zip(self.store.caches, self.seqs, strict=True)
        return [(cache.sequences, cache.sequences.find(seq)) for cache, seq in pairs]

    def tokens_in(self, slots: int) -> int:
        """How many tokens the first `slots` slots hold."""
        return self.length - (len(self.ids) - slots) + self.ids[slots:].count(PAD)

    def earliest(self) -> int:
        """The fewest tokens that its own sequences can be cut to without a loss."""
        return max(self.floor, *(sequences.earliest(sequence) for sequences, sequence in self.sequences()))

    def checkpoint_for(self, length: int) -> Checkpoint | None:
        return next((each for each in self.checkpoints if each.earliest <= length <= each.length), None)

    def latest_start(self, most: int) -> int:
        """The most tokens, up to `most`, that a fork can be cut to and go on from exactly."""
        if not self.store.pools.layout.recurrent_devices and most >= self.earliest():
            return most
        return max((min(each.length, most) for each in self.checkpoints if each.earliest <= most), default=0)

    @uninterrupted
    def checkpoint(self, length: int, states: States) -> Checkpoint:
        with self.store.pools.lock:
            checkpoint = Checkpoint(self.store.pools, self.sequences(), length, states, self.identity)
        checkpoint.earliest = max(checkpoint.earliest, self.floor)
        return checkpoint

    @uninterrupted
    def fork(self, slots: int | None = None) -> "Row":
        """Return a row that shares the first `slots` slots; `ValueError` if a window has moved past them."""
        slots = len(self.ids) if slots is None else slots
        if 0 < slots < self.floor:
            raise ValueError(f"the sliding layers hold nothing that is needed to go on from before token {self.floor}")
        row = Row(self.store)
        cut: dict[str, Any] = {"seqs": [], "ids": self.ids[:slots], "digests": self.digests[:slots]}
        vars(row).update(vars(self), **cut, floor=min(self.floor, slots), left_padding=min(self.left_padding, slots))
        row.length = self.tokens_in(slots)
        row.shown = None if self.shown is None else self.shown[:slots]
        row.checkpoints = tuple(each for each in self.checkpoints if each.length <= row.length)
        source = None
        if row.length < self.length and (self.states or row.length < self.earliest()):
            source = self.checkpoint_for(row.length)
            row.states = source.states if source else {}
        with self.store.pools.lock:
            for index, (sequences, own) in enumerate(self.sequences()):
                length = row.length if self.store.groups[index].spec.rule else row.cross_length
                parent = source.frozen[index] if source else own
                row.seqs.append((sequences.fork(parent, length) if length else sequences.create()).id)
        return row

    def forget_importance(self) -> None:
        """Clear what earlier queries made of the keys, so that a new prompt is judged as in a fresh cache."""
        for _, sequence in self.sequences():
            if sequence.retrieval:
                sequence.retrieval.importance.clear()
