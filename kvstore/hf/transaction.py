"""Runs the model so that a pass which fails, or is interrupted, leaves the cache as it was."""

from collections.abc import Callable
from typing import Any

import torch

from kvstore.hf.batch import copy_states
from kvstore.hf.cache import PagedCache
from kvstore.hf.interrupts import uninterrupted
from kvstore.hf.passes import Pass


class Transaction:
    """One pass over `cache`. Under `torch.compile` the model is compiled and none of this is."""

    def __init__(self, cache: PagedCache, current: Pass) -> None:
        self.cache, self.batch, self.current = cache, cache._batch, current
        self.states = [dict(vars(layer)) for layer in cache._recurrent]
        self.counts = (0, 0)

    @torch.compiler.disable(recursive=False)
    def run(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        with self.batch.pool.lock:
            try:
                self._begin()
                output = forward(**inputs)
                self._commit()
            except BaseException:
                self._abort()
                raise
        return output

    @torch.compiler.disable
    @uninterrupted
    def _begin(self) -> None:
        # Recurrent layers work on copies, which are also writable if the originals date from inference mode.
        for layer, state in zip(self.cache._recurrent, self.states, strict=True):
            vars(layer).update(copy_states(state))
        self.counts = self.batch.pool.read_counts()
        self.batch.in_pass = True
        self.current.begin()

    @torch.compiler.disable
    @uninterrupted
    def _commit(self) -> None:
        self.current.commit()
        (read, total), (own_read, own_total) = self.batch.pool.read_counts(), self.batch.read_counts
        self.batch.read_counts = own_read + read - self.counts[0], own_total + total - self.counts[1]
        self._end()

    @torch.compiler.disable
    @uninterrupted
    def _abort(self) -> None:
        self.current.abort()
        for layer, state in zip(self.cache._recurrent, self.states, strict=True):
            vars(layer).update(state)
        self._end()

    def _end(self) -> None:
        self.batch.in_pass = False
        self.current.end()
        self.batch.measure()
        for layer in self.cache._paged:
            layer.arriving = 0
