"""`PrefixCache`: what earlier requests have read, for later ones to start from."""

import atexit
import os
import threading
import warnings
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from kvstore.engine.checkpoints import reusable_tokens, unit_of
from kvstore.engine.pools import Pools, Store
from kvstore.engine.prefixes.chain import Chain, Prefix
from kvstore.engine.prefixes.directory import Directory
from kvstore.engine.prefixes.runs import Stored
from kvstore.engine.prefixes.text import Text
from kvstore.engine.rows import PAD, Row
from kvstore.errors import checked_int
from kvstore.files.container import checked_path
from kvstore.interrupts import uninterrupted
from kvstore.retrieval.settings import reads_sparsely

_MOST_BYTES = 2**63
_MOST_LOADS = 3  # for one look-up: each that meets a damaged file is followed by one of a shorter prefix


@dataclass(frozen=True)
class PrefixStats:
    """The tokens are totals over all prompts, and the bytes are those of the moment."""

    hit_tokens: int
    missed_tokens: int
    used_bytes: int
    disk_bytes: int


class PrefixCache:
    """For `patch(model, prefix_cache=...)`. Several threads and models may share one, and processes a directory."""

    def __init__(
        self, max_bytes: int, *, directory: str | os.PathLike[str] | None = None, max_disk_bytes: int | None = None
    ) -> None:
        """The least recently used prefixes leave memory past `max_bytes`, and `directory` past `max_disk_bytes`."""
        self.max_bytes = _checked_bytes("max_bytes", max_bytes)
        if max_disk_bytes is not None:
            max_disk_bytes = _checked_bytes("max_disk_bytes", max_disk_bytes)
            if directory is None:
                raise ValueError("max_disk_bytes needs a directory")
        self.directory = None if directory is None else Directory(checked_path("directory", directory), max_disk_bytes)
        self._chain, self._lock = Chain(), threading.RLock()  # never held while waiting for a model or the directory
        self._hit_tokens = self._missed_tokens = 0
        _LIVING.add(self)

    def stats(self) -> PrefixStats:
        disk_bytes = self.directory.used_bytes() if self.directory else 0
        with self._lock:
            return PrefixStats(self._hit_tokens, self._missed_tokens, self._chain.used_bytes, disk_bytes)

    def flush(self) -> bool:
        """Write what is in memory to the directory, if there is one, and keep it too. False if any was not written."""
        with self._lock:
            ends = self._chain.ends() if self.directory else []

        def prefixes() -> Iterable[tuple[Text, Prefix] | None]:
            for end in ends:
                with self._lock:
                    saved = end.saved()
                yield saved

        return not ends or self._save(_as_row(*saved) for saved in prefixes() if saved)

    def clear(self) -> None:
        """Forget every prefix, in memory and in the directory."""
        for pools in self._evict(0, saves=False)[1]:
            pools.collect()
        if self.directory:
            self.directory.clear()

    def __deepcopy__(self, memo: Any) -> "PrefixCache":
        """A copy of a patched model shares its prefix cache, and so its limits."""
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle has the settings alone."""
        path, most = (self.directory.path, self.directory.max_bytes) if self.directory else (None, None)
        return partial(PrefixCache, directory=path, max_disk_bytes=most), (self.max_bytes,)

    # The rest is for kvstore's own use. A `key` is all that decides a text's keys, beside the text.

    def count(self, hit_tokens: int, prompt_tokens: int) -> None:
        with self._lock:
            self._hit_tokens += hit_tokens
            self._missed_tokens += prompt_tokens - hit_tokens

    def resume(self, store: Store, key: str, ids: torch.Tensor, digests: torch.Tensor, most: int) -> tuple[Row, int]:
        """Return a row with up to `most` tokens of a prompt, and where that branches from all that were read before."""
        pools, sparse = store.pools, store.pools.options.sparse
        symbols, unit = _symbols(ids, digests)[: min(most, reusable_tokens(sparse, len(ids)))], unit_of(sparse)
        text = Text(key, symbols, pools.options.block_size)
        with self._lock:
            prefix, branch = self._chain.find(pools, text, unit)
        row = prefix.row(store) if prefix else Row.empty(store)
        for _ in range(_MOST_LOADS):
            if self.directory is None or row.length + unit > len(symbols):
                break
            stored = Stored(self.directory, pools, text)
            longer, branch = stored.longest(unit, row.length), max(branch, stored.shared())
            if loaded := stored.load(longer, row) if longer else row:  # or a file was damaged, and is now gone
                row = loaded
                break
        row.record(0, ids[: row.length].tolist(), digests[: row.length].tolist())
        pools.collect()
        return row, max(branch, row.length)

    def publish(self, key: str, row: Row, prompt_tokens: int) -> None:
        """Take a row and its checkpoints. The caller must not hold a model's lock."""
        for pools in self._take(key, row, prompt_tokens):
            pools.collect()

    def _take(self, key: str, row: Row, prompt_tokens: int) -> set[Pools]:
        """As far as any prompt would have computed the same keys. Return the pools that have blocks to collect."""
        pools, sparse = row.store.pools, row.store.pools.options.sparse
        if pools.options.streaming and row.origin:
            return set()
        symbols = _symbols(row.id_tensor()[row.left_padding :], row.digest_tensor()[row.left_padding :])
        if pools.options.decodes_differently:  # under sparse prefill, so does the prompt's end, which is dense
            symbols = symbols[: reusable_tokens(sparse, prompt_tokens) if reads_sparsely(sparse) else prompt_tokens]
        text = Text(key, symbols, pools.options.block_size)
        checkpoints = [each for each in row.checkpoints if each.length <= len(symbols)]
        if len(symbols) >= max(row.earliest(), 1) and all(each.length < len(symbols) for each in checkpoints):
            checkpoints.append(row.checkpoint(row.left_padding + len(symbols)))
        too_large = [each for each in checkpoints if each.size_bytes() > self.max_bytes]
        with pools.lock, self._lock:
            self._chain.add(text, [each for each in checkpoints if each not in too_large])
            evicted, owners = self._evict(self.max_bytes, saves=bool(self.directory))
        if evicted or too_large:
            self._save([*(_as_row(*each) for each in evicted), *((text, each) for each in too_large)])
        return {pools, *owners}

    @uninterrupted
    def _evict(self, max_bytes: int, saves: bool) -> tuple[list[tuple[Text, Prefix]], set[Pools]]:
        """Return what is to be saved of the prefixes that go, and the pools that have blocks to collect."""
        evicted, owners = list[tuple[Text, Prefix]](), set()
        with self._lock:
            for link in self._chain.overflow(max_bytes):
                owners.add(link.pools)
                evicted += filter(None, [link.saved()] if saves and link.is_end else [])
        return evicted, owners

    def _save(self, checkpoints: Iterable[tuple[Text, Row]]) -> bool:
        """False unless all were written. No answer depends on it, so a failure only warns."""
        if self.directory is None:
            return True
        try:
            with self.directory.locked():
                return False not in [Stored(self.directory, row.store.pools, own).save(row) for own, row in checkpoints]
        except OSError as error:
            reason = error.strerror or error
            warnings.warn(f"the prefix cache cannot write to {self.directory.path}: {reason}", stacklevel=1)
            return False


_LIVING: "weakref.WeakSet[PrefixCache]" = weakref.WeakSet()


@atexit.register
def _flush_at_exit() -> None:
    for cache in list(_LIVING):
        if cache.directory and cache.directory.path.is_dir():  # a temporary one stays deleted
            cache.flush()


def _as_row(text: Text, prefix: Prefix) -> tuple[Text, Row]:
    return text, prefix.row(Store(prefix.pools, capped=False))


def _symbols(ids: torch.Tensor, digests: torch.Tensor) -> np.ndarray:
    """A number for each token of a text without left padding, as far as its inputs can be compared."""
    unknown = ((ids == PAD) | (digests < 0)).nonzero()
    return (ids.long() ^ digests)[: int(unknown[0]) if len(unknown) else None].numpy()


def _checked_bytes(name: str, value: Any) -> int:
    """A float such as 2e9 will do."""
    return checked_int(name, int(value) if isinstance(value, float) and value.is_integer() else value, 0, _MOST_BYTES)
