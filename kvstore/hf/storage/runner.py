"""The rows of one `PagedCache`, and going back to them after a call of several passes."""

import _thread
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from kvstore.engine.layout import States
from kvstore.engine.pools import Pools, Store
from kvstore.engine.rows import Row, keep_states, release
from kvstore.engine.runner import Runner
from kvstore.hf import compat
from kvstore.hf.model.state import Patch
from kvstore.hf.reuse.digests import digests_of
from kvstore.hf.storage.states import put_states, states_of
from kvstore.interrupts import uninterrupted

MOST_UNREAD_STEPS = 1024  # each holds a few small tensors, and reading them makes a GPU wait

Result = TypeVar("Result")


class Unread(NamedTuple):
    """A decode step's inputs, which stay on their device until someone asks for the ids."""

    tensors: dict[str, torch.Tensor]  # `input_ids`, and those that enter its digest
    has_media: bool

    @property
    def form(self) -> Any:
        return self.has_media, [(name, tensor.shape, tensor.device) for name, tensor in self.tensors.items()]


class _CtrlC:
    """Python discards what a finalizer raises. Left behind by one, this raises in the code that follows instead."""

    __del__ = staticmethod(_thread.interrupt_main)


def _collect_at_the_end(pools: Pools, is_exiting: Callable[[], bool] = sys.is_finalizing) -> Iterator[None]:
    """Give memory back when this generator is dropped, unless that would wait or cut into work on the pools.

    Unlike `__del__`, it has no line outside its `try`. While Python exits, a module's names may be gone.
    """
    try:
        try:
            yield
        finally:
            if not is_exiting() and not compat.holds(pools.lock) and pools.lock.acquire(blocking=False):
                try:
                    pools.collect()
                finally:
                    pools.lock.release()
    except KeyboardInterrupt:
        _left_behind = _CtrlC()


class CacheRunner(Runner):
    """Rows of equally many slots. A scheduler's is `packed`, and has none of its own."""

    def __init__(self, store: Store, model: "weakref.ref[Any]", config: Any) -> None:
        super().__init__(store)
        self.model, self.config, self.packed = model, config, False
        self.recurrent: list[Any] = []  # weak proxies of those layers, as some refer to this
        self.rows: list[Row] = []
        self.slots = self.cross_slots = 0
        self.prompt_length: int | None = None
        self.unread: list[Unread] = []  # for the last slots, whose ids the rows still have as unknown
        self._collector = _collect_at_the_end(store.pools)  # after the rows, as attributes go in order
        next(self._collector)

    def check_serves(self, patch: Patch) -> bool:
        """Raise unless the keys mean the same under `patch`. False once the model has another dtype or device."""
        if id(self.model()) != id(patch.model):
            raise ValueError("this cache was made for another model")
        self.store.pools.check_serves(patch.options)
        return self.store.pools.layout.placement == (patch.model.dtype, patch.model.device)

    def get_states(self) -> States:
        return states_of(self.recurrent)

    def put_states(self, states: States, slots: int) -> None:
        own = self.get_states()
        if not states or any(own.get(name) is not x for name, x in states.items()) or self.recurrent[0].record_past:
            put_states(self.recurrent, states, slots)
        elif not self.packed:
            for layer in self.recurrent:
                layer.cumulative_length_linear.fill_(slots)

    @uninterrupted
    def replace(self, rows: list[Row], has_states: bool = False) -> None:
        """Make these the rows. With `has_states` they take their recurrent states from the layers."""
        old, self.rows, self.unread = set(self.rows) - set(rows), rows, []
        self.measure()
        with (pools := self.store.pools).lock:
            if has_states and pools.states and rows:
                keep_states(rows, self.get_states())
                self.loaded = [row.state for row in rows], torch.is_inference_mode_enabled()
            self.load_states(rows)
            release(pools, old)

    def measure(self) -> None:
        """Bring the lengths that the model reads up to date with the rows."""
        self.slots, self.cross_slots = (len(self.rows[0].ids), self.rows[0].cross_length) if self.rows else (0, 0)

    def read_ids(self) -> list[Row]:
        """Fetch the unread steps' ids, and return the rows."""
        if steps := self.unread:
            inputs = {name: torch.cat([step.tensors[name] for step in steps], -1).cpu() for name in steps[0].tensors}
            ids, start = inputs.pop("input_ids"), self.slots - len(steps)
            before = [row.length - len(steps) for row in self.rows]
            digests = digests_of(self.config, inputs, steps[0].has_media, ids, start, before)
            for row, own_ids, own in zip(self.rows, ids.tolist(), digests.tolist(), strict=True):
                uninterrupted(row.record)(start, own_ids, own)
            self.unread = []
        return self.rows

    def select(self, sources: Sequence[int]) -> None:
        """Make row `i` the present row `sources[i]`."""
        if present := self.read_ids():
            firsts = {source: number for number, source in enumerate(sources)}
            self.replace([present[own] if firsts[own] == n else present[own].fork() for n, own in enumerate(sources)])


class Snapshot:
    """A cache as it was before a call that may roll it back, or that has several passes. It counts toward no cap."""

    def __init__(self) -> None:
        self.runner: CacheRunner | None = None

    @uninterrupted
    def take(self, runner: CacheRunner) -> None:
        if self.runner is not runner:
            self._drop()  # Whisper's `generate` goes through several caches
            spare = Store(runner.store.pools, capped=False)
            self._rows = [row.fork(store=spare) for row in runner.read_ids()]
            self._fields, self.runner = (runner.store, runner.prompt_length, runner.read_counts), runner

    def run(self, work: Callable[[], Result]) -> Result:
        """Run `work`, which calls `take` before it changes anything that a failed pass does not undo by itself."""
        try:
            result = work()
            if self.runner:
                self._drop()
            return result
        except BaseException:
            self._drop(restore=True)
            raise

    @uninterrupted
    def _drop(self, restore: bool = False) -> None:
        runner, self.runner = self.runner, None
        if runner:
            if restore:
                runner.replace([])
                runner.store, runner.prompt_length, runner.read_counts = self._fields
                runner.replace([row.fork(store=runner.store) for row in self._rows])
            release(self._fields[0].pools, self._rows)
