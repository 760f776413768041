"""The `KVCache`s beneath one model, and the rows that live in all of them at once."""

import threading
import weakref
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from kvstore import KVCache, Sparse
from kvstore.formats import parse_kv_dtype
from kvstore.hf.interrupts import uninterrupted
from kvstore.hf.layout import LayerSpec, Options, Patch
from kvstore.streaming import Streaming

PAD = -2  # in `Row.ids`: a padded slot, for which nothing is stored
UNKNOWN = -1  # in `Row.ids`: a stored token that came without its id


@dataclass(frozen=True)
class Group:
    """Layers of one shape, retention and device."""

    spec: LayerSpec
    keys: list[int]
    cache: KVCache
    window: int | None
    streaming: Streaming | None  # set where `window` is the stream's rather than the model's own
    sparse: Sparse | None


def _formats(spec: LayerSpec, options: Options) -> tuple[str, str]:
    auto = isinstance(options.kv_dtype, str) and options.kv_dtype.lower() == "auto"
    return parse_kv_dtype(spec.dtype if auto else options.kv_dtype)


class Pool:
    """Owns the blocks that a cache and its copies, or a scheduler, draw from."""

    def __init__(self, patch: Patch) -> None:
        self.model = weakref.ref(patch.model)
        self.layout, self.options = patch.layout, patch.options
        self.lock = threading.RLock()  # copies of one cache may run in different threads
        self.dropped: list[list[int]] = []
        members: dict[LayerSpec, list[int]] = {}
        for key, spec in self.layout.layers.items():
            members.setdefault(spec, []).append(key)
        self.groups: list[Group] = []
        for spec, keys in members.items():
            self.groups.append(self._make_group(spec, keys))
        # A layer that shares another's keys may then run elsewhere.
        self.spans_devices = len(set(getattr(patch.model, "hf_device_map", {}).values())) > 1
        self.places = {
            key: (index, layer) for index, group in enumerate(self.groups) for layer, key in enumerate(group.keys)
        }

    def _make_group(self, spec: LayerSpec, keys: list[int]) -> Group:
        options = self.options
        window = (spec.rule.window or spec.rule.chunk) if spec.rule else None
        streaming = options.streaming
        if streaming is not None and (window is None or window >= streaming.span):
            window = streaming.window
        else:
            streaming = None
        sparse = self.sparse_for(keys[0], options.sparse) if spec.rule and window is None else None
        cache = KVCache(
            len(keys),
            spec.kv_heads,
            spec.head_dim,
            v_head_dim=spec.v_head_dim,
            v_from_k=spec.latent,
            kv_dtype=_formats(spec, options),
            block_size=options.block_size,
            max_tokens=options.max_tokens,
            device=spec.device,
            window=window,
            sink_tokens=streaming.sink_tokens if streaming else 0,
            sparse=sparse,
            offload=options.offload,
        )
        return Group(spec, keys, cache, window, streaming, sparse)

    def sparse_for(self, first_key: int, sparse: Sparse | None) -> Sparse | None:
        """`sparse` for the group that starts at `first_key`: its dense layers are counted over all devices."""
        if sparse is None:
            return None
        earlier = sum(key < first_key for group in self.groups if group.sparse for key in group.keys)
        return replace(sparse, dense_layers=max(sparse.dense_layers - earlier, 0)) if earlier else sparse

    def check_serves(self, patch: Patch) -> None:
        """Raise unless what is stored here means the same to the model as it is now patched."""
        if self.model() is not patch.model:
            raise ValueError("this cache was made for another model")
        old, new = self.options, patch.options
        if old is new:
            return
        if any(_formats(group.spec, new) != group.cache.formats for group in self.groups):
            raise ValueError(f"this cache was made with kv_dtype={old.kv_dtype!r}, not {new.kv_dtype!r}")
        if old.streaming != new.streaming:
            raise ValueError(f"this cache was made with streaming={old.streaming}, not {new.streaming}")
        if old.sparse is None and new.sparse is not None:
            raise ValueError("this cache was made without `sparse`, so it has no summaries to retrieve by")

    @uninterrupted
    def collect(self) -> None:
        """Free the sequences of released rows."""
        with self.lock:
            while self.dropped:
                seqs = self.dropped[-1]
                if seqs:
                    self.groups[len(seqs) - 1].cache.free(seqs.pop())
                else:
                    self.dropped.remove(seqs)

    @uninterrupted
    def release(self, rows: Iterable["Row"]) -> None:
        """Give back the blocks of `rows`."""
        for row in rows:
            row.drop()
        self.collect()

    def used_bytes(self) -> int:
        with self.lock:
            self.collect()
            return sum(group.cache.stats().used_bytes for group in self.groups)

    def read_counts(self) -> tuple[int, int]:
        """Keys read by sparse steps, and keys that dense attention would have read."""
        counts = [group.cache.read_counts() for group in self.groups if group.sparse]
        return sum(read for read, _ in counts), sum(total for _, total in counts)

    @uninterrupted
    def new_row(self) -> "Row":
        row = Row(self)
        for group in self.groups:
            row.seqs.append(group.cache.new_sequence())
        return row


class Row:
    """One text: a sequence in every group, and the ids of its slots."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.seqs: list[int] = []
        self.ids = array("i")  # one per slot of the model's batch, padding included
        self.stamps = array("q")  # of the first slots; the others have 0. See stamps.py.
        self.length = 0  # stored tokens
        self.cross_length = 0
        self.floor = 0  # the fewest slots it can be cut to
        self.origin = 0  # the position id of its first token
        self.adapters = ""

    def drop(self) -> None:
        """Hand the sequences to the pool, which frees them at its next `collect`."""
        seqs, self.seqs = self.seqs, []
        self.pool.dropped.append(seqs)

    # The garbage collector may run in the middle of an operation on the pool, so nothing is freed from here.
    __del__ = drop

    def id_tensor(self) -> torch.Tensor:
        """A copy of `ids`, int32 [slots]."""
        if not self.ids:
            return torch.empty(0, dtype=torch.int32, device="cpu")
        return torch.frombuffer(self.ids[:], dtype=torch.int32)

    def stamp_tensor(self) -> torch.Tensor:
        """The stamp of every slot, int64 [slots]."""
        stamps = torch.zeros(len(self.ids), dtype=torch.int64, device="cpu")
        if self.stamps:
            stamps[: len(self.stamps)] = torch.frombuffer(self.stamps[:], dtype=torch.int64)
        return stamps

    def append(self, ids: list[int], stamps: Sequence[int]) -> None:
        """Record new slots. No `stamps` stands for zeros."""
        if any(stamps):
            self.stamps.extend([0] * (len(self.ids) - len(self.stamps)) + list(stamps))
        self.ids.extend(ids)

    @uninterrupted
    def fork(self, slots: int | None = None) -> "Row":
        """Return a row that shares the first `slots` slots; `ValueError` if a window has moved past them."""
        slots = len(self.ids) if slots is None else slots
        if 0 < slots < self.floor:
            raise ValueError(f"the sliding layers hold nothing that is needed to go on from before token {self.floor}")
        row = Row(self.pool)
        row.ids, row.stamps = self.ids[:slots], self.stamps[:slots]
        row.length = self.length - (len(self.ids) - slots) + self.ids[slots:].count(PAD)
        row.cross_length, row.origin, row.adapters = self.cross_length, self.origin, self.adapters
        row.floor = min(self.floor, slots)
        for group, seq in zip(self.pool.groups, self.seqs, strict=True):
            length = row.length if group.spec.rule else row.cross_length
            row.seqs.append(group.cache.fork(seq, length) if length else group.cache.new_sequence())
        return row

    def forget_importance(self) -> None:
        """Clear what earlier queries made of the keys, so that a new prompt is judged as in a fresh cache."""
        for group, seq in zip(self.pool.groups, self.seqs, strict=True):
            for layer in range(len(group.keys)) if group.sparse and self.length else ():
                group.cache.set_importance(layer, seq, torch.zeros_like(group.cache.importance(layer, seq)))
