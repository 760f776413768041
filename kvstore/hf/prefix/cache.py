"""`PrefixCache`: what earlier requests have read, for later ones to start from."""

import os
import threading
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kvstore.errors import UnsupportedModelError, checked_int
from kvstore.files.container import checked_path
from kvstore.hf.model.identity import Identity
from kvstore.hf.model.layout import Patch
from kvstore.hf.prefix.directory import Directory
from kvstore.hf.prefix.memory import Prefix, Resident
from kvstore.hf.prefix.runs import Stored
from kvstore.hf.storage.store import Checkpoint, Pools
from kvstore.interrupts import uninterrupted

_MOST_BYTES = 2**63
_MOST_LOADS = 3  # for one look-up: each that meets a damaged file is followed by one of a shorter prefix


@dataclass(frozen=True)
class PrefixStats:
    """The tokens are totals over all prompts, and the bytes are those of the moment."""

    hit_tokens: int
    missed_tokens: int
    used_bytes: int
    disk_bytes: int


class Hit(NamedTuple):
    checkpoint: Checkpoint | None
    length: int  # that it serves
    parting: int  # where the text parts from all that were read before


class PrefixCache:
    """For `patch(model, prefix_cache=...)`. Several threads and models may share one, and processes a directory."""

    def __init__(
        self, max_bytes: int, *, directory: str | os.PathLike[str] | None = None, max_disk_bytes: int | None = None
    ) -> None:
        """The least recently used prefixes leave memory past `max_bytes`, and `directory` past `max_disk_bytes`."""
        self._resident = Resident(_checked_bytes("max_bytes", max_bytes))
        if max_disk_bytes is not None:
            max_disk_bytes = _checked_bytes("max_disk_bytes", max_disk_bytes)
            if directory is None:
                raise ValueError("max_disk_bytes needs a directory")
        self._directory = None if directory is None else Directory(checked_path("directory", directory), max_disk_bytes)
        self._lock = threading.Lock()  # never held while waiting for a model or for the directory
        self._hit_tokens = self._missed_tokens = 0

    def stats(self) -> PrefixStats:
        disk_bytes = self._directory.used_bytes() if self._directory else 0
        with self._lock:
            return PrefixStats(self._hit_tokens, self._missed_tokens, self._resident.used_bytes, disk_bytes)

    def flush(self) -> bool:
        """Write what is in memory to the directory, if there is one, and keep it too. False if a write failed."""
        with self._lock:
            entries = list(self._resident.unsaved) if self._directory else []
        for entry in entries:
            with self._lock:
                prefix = self._resident.prefix_of(entry) if entry in self._resident.unsaved else None
            if prefix and not self._save(prefix):
                return False
            with self._lock:
                self._resident.unsaved.pop(entry, None)
        return True

    def clear(self) -> None:
        """Forget every prefix, in memory and in the directory."""
        with self._lock:
            uninterrupted(self._resident.clear)()
        if self._directory:
            self._directory.clear()

    def __deepcopy__(self, memo: Any) -> "PrefixCache":
        """A copy of a patched model shares its prefix cache, and so its limits."""
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle has the settings alone."""
        path, most = (self._directory.path, self._directory.max_bytes) if self._directory else (None, None)
        return partial(PrefixCache, directory=path, max_disk_bytes=most), (self._resident.max_bytes,)

    # The rest is for kvstore's own use.

    def check_serves(self, patch: Patch) -> None:
        if patch.model.config.is_encoder_decoder:
            raise UnsupportedModelError("prefix_cache needs a decoder-only model: these keys depend on the encoder")
        if self._directory and patch.options.on_attend is not None:
            raise ValueError("a prefix cache's directory cannot tell one on_attend from another, which may change keys")
        if self._directory and any(hasattr(weight, "to_local") for weight in patch.model.parameters()):
            raise UnsupportedModelError("under tensor parallelism all ranks must hit alike, so there is no directory")

    def count(self, hit_tokens: int, prompt_tokens: int) -> None:
        with self._lock:
            self._hit_tokens += hit_tokens
            self._missed_tokens += prompt_tokens - hit_tokens

    def find(self, pools: Pools, identity: Identity, key: str, symbols: np.ndarray, unit: int) -> Hit:
        """The longest prefix of `symbols` that can be read on from, of those whose length is a multiple of `unit`."""
        with self._lock:
            entry, length, parting = self._resident.find(pools, key, symbols, unit)
        twin = entry.value if entry else None
        for _ in range(_MOST_LOADS if length + unit <= len(symbols) else 0):
            if self._directory is None:
                break
            stored = Stored(self._directory, pools, key, symbols)
            longer, parting = stored.longest(unit, length), max(parting, stored.shared())
            if not longer:
                break
            if loaded := stored.load(longer, identity, twin, length):
                return Hit(loaded, longer, max(parting, longer))
        return Hit(twin, length, parting)

    def add(self, prefix: Prefix) -> None:
        """The caller must not hold a model's lock."""
        with self._lock:
            twin, shared = self._resident.nearest(prefix)
        if twin:  # requests that ran at the same time have each computed what they share
            prefix = prefix._replace(checkpoint=prefix.checkpoint.joined_to(twin.value, shared))
        with self._lock:
            evicted = uninterrupted(self._resident.add)(prefix)
        for each in evicted:
            self._save(each)

    def _save(self, prefix: Prefix) -> bool:
        """False if that failed. No answer depends on it, so a failure only warns."""
        directory, (key, symbols, checkpoint) = self._directory, prefix
        if directory is None or (directory.max_bytes is not None and checkpoint.nbytes > directory.max_bytes):
            return True
        try:
            with directory.locked():
                Stored(directory, checkpoint.pools, key, symbols).save(checkpoint)
        except OSError as error:
            warnings.warn(f"the prefix cache cannot write to {directory.path}: {error.strerror or error}", stacklevel=1)
            return False
        return True


def _checked_bytes(name: str, value: Any) -> int:
    """A float such as 2e9 will do."""
    return checked_int(name, int(value) if isinstance(value, float) and value.is_integer() else value, 0, _MOST_BYTES)
