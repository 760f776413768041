"""The host's work for one forward pass. It reserves slots and uploads, at once, all that the layers will need."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from kvstore.blocks.pool import Pool
from kvstore.blocks.staging import Staging
from kvstore.blocks.step import Span, Step, StepShape
from kvstore.errors import UnsupportedModelError
from kvstore.hf.model.identity import Identity
from kvstore.hf.model.layout import Options
from kvstore.hf.model.masks import Rule
from kvstore.hf.storage.batch import Batch, Unread
from kvstore.hf.storage.store import PAD, Row
from kvstore.interrupts import uninterrupted
from kvstore.native.operators import mark_dynamic
from kvstore.retrieval.settings import QUESTION_TOKENS, Sparse, uses_importance

_FEWEST_STATIC_COLUMNS = 64  # a static step's table doubles from here, so that a CUDA graph is seldom recorded again
_MOST_STATIC_STEPS = 256

# By the id of the model, whose passes take turns. An operator has only numbers and tensors to find its plan by.
RUNNING: dict[int, "Plan | None"] = {}


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


class Plan:
    """One forward pass over some rows.

    The model counts *slots*, padding included. The cache holds real tokens only, so that padding costs nothing and a
    row's first key is its first token whatever the rest of the batch is.
    """

    def __init__(
        self, batch: Batch, options: Options, rows: list[Row], ids: list[list[int]], prompt_ends: list[int]
    ) -> None:
        """`ids` are each row's new slots. Those from its `prompt_ends` on are sparse; a pass lies on one side of it."""
        self.batch, self.options, self.rows, self.ids, self.prompt_ends = batch, options, rows, ids, prompt_ends
        self.pools, self.caches = batch.store.pools, batch.store.caches
        self.counts = [len(new) - new.count(PAD) for new in ids]
        self.lengths = [row.length + count for row, count in zip(rows, self.counts, strict=True)]
        self.past = [len(row.ids) for row in rows]
        self.slot_count = sum(map(len, ids))
        self.has_padding = sum(self.lengths) < sum(self.past) + self.slot_count
        self.is_empty = not any(self.counts)
        self.decodes = self.slot_count == len(rows) == sum(self.counts) and all(self.past)
        # What the caller may add before `run`:
        self.compiles = False  # it is a decode step under `compile=True`
        self.static = False  # the layers must not depend on lengths, and there may be more slots than rows
        self.follows_rule = True  # False under the caller's own 4D mask
        self.position_ids: torch.Tensor | None = None
        self.digests: torch.Tensor | None = None  # [rows, slots]
        self.unread: Unread | None = None  # the inputs, where `ids` are not known yet
        self.arrays: dict[Any, np.ndarray] = {}  # to upload beside the steps
        # What `run` prepares:
        self.steps: dict[int, Step] = {}  # by group
        self.sparse: list[Sparse | None] = []  # by group
        self.plain: dict[int, tuple[Pool, int, Step]] = {}  # by key: layers whose attention needs no option
        self.tensors: dict[Any, torch.Tensor] = {}  # `arrays` on the device
        self.notes: dict[Any, Any] = {}  # what one layer has worked out for the others

    def run(self, identity: Identity, forward: Callable[[], Any], layers: list[Any]) -> Any:
        """Reserve the slots, run `forward` over the cache's `layers`, and record the tokens. The caller undoes."""
        outer = RUNNING.get(self.batch.model_id)
        try:
            self._begin(reuses_buffers=outer is None and self.options.on_attend is None)
            output = forward()
            self._commit(identity)
            self._end(outer, layers)
        except BaseException:
            self._end(outer, layers)
            raise
        return output

    @uninterrupted
    def _begin(self, reuses_buffers: bool) -> None:
        if self.pools.dropped:
            self.pools.collect()
        self.decodes &= reuses_buffers  # whoever is shown a step may keep it
        self._note_origins()
        arrays: dict[torch.device, dict[Any, np.ndarray]] = {self.caches[0].device: self._row_arrays()}
        for index, (group, cache) in enumerate(zip(self.pools.groups, self.caches, strict=True)):
            sparse = self.pools.sparse_for(group.keys[0], self.options.sparse)
            self.sparse.append(cache.retrieval.settings(sparse) if cache.retrieval and sparse else None)
            if group.spec.rule or self.rows[0].cross_length:
                self.steps[index] = self._step(index)
                arrays.setdefault(cache.device, {}).update(self.steps[index].named_arrays(index))
        for device, own in arrays.items():
            self.tensors.update(self._staging(own, device).fill(own))
        for index, step in self.steps.items():
            step.adopt(self.tensors, index)
            if self._is_plain(index, step):
                pool, keys = self.caches[index].pool, self.pools.groups[index].keys
                self.plain.update({key: (pool, layer, step) for layer, key in enumerate(keys)})
        counters = [cache.retrieval.counts for cache in self.caches if cache.retrieval]
        self._counts_before = [(counts, counts.clone()) for counts in counters]
        self.batch.in_pass, self.batch.plan, RUNNING[self.batch.model_id] = True, self, self

    def _is_plain(self, index: int, step: Step) -> bool:
        group, cache = self.pools.groups[index], self.caches[index]
        is_dense = (
            step.sparse_sequences is None and step.prefill_ends is None and not uses_importance(self.sparse[index])
        )
        simple = group.spec.rule and is_dense and not (group.streaming or cache.sequences.has_holes)
        masked = "shown" in self.tensors or step.query_first_keys is not None
        return bool(self.decodes and simple and not (masked or self.pools.options.offload or torch.is_grad_enabled()))

    def _step(self, index: int) -> Step:
        group, cache, sparse = self.pools.groups[index], self.caches[index], self.sparse[index]
        sequences = [cache.sequences.live[row.seqs[index]] for row in self.rows]
        if group.spec.rule:
            cache.sequences.extend(list(zip(sequences, self.counts, strict=True)))
        spans = [
            # What the prompt has after this pass is taken to hold no padding.
            Span.at_end(sequence, count, past >= end, sequence.length + end - past - len(new) - QUESTION_TOKENS)
            for sequence, count, end, (past, new) in zip(
                sequences, self.counts, self.prompt_ends, self._news(), strict=True
            )
        ]
        columns = _power_of_two(max(_FEWEST_STATIC_COLUMNS, *(len(sequence.blocks) for sequence in sequences)))
        shape = StepShape(self.slot_count, self.slot_count, columns) if self.decodes or self.static else None
        step = Step(cache.sequences, spans, True, shape)
        step.static = self.static
        rule = group.spec.rule if self.follows_rule and not group.streaming else None
        if rule and (rule.chunk or (rule.window and self._has_inner_padding())):
            step.arrays["query_first_keys"] = self._padded(self._first_keys(rule))
        return cache.retrieval.plan(step, sparse) if cache.retrieval and sparse else step

    def _staging(self, arrays: dict[Any, np.ndarray], device: torch.device) -> Staging:
        """Decode steps of the same shapes refill the same tensors."""
        if not (self.decodes or self.static):
            return Staging(arrays, device)
        known = self.pools.static_steps if self.static else self.batch.store.static_steps
        shapes = device, *((name, values.shape) for name, values in arrays.items())
        if shapes not in known:
            if len(known) >= (_MOST_STATIC_STEPS if self.static else len(self.caches)):
                known.clear()
            known[shapes] = Staging(arrays, device, static=True)
            for tensor in known[shapes].tensors.values():
                mark_dynamic(tensor, *[1] * (tensor.ndim == 2 and tensor.shape[1] >= _FEWEST_STATIC_COLUMNS))
        return known[shapes]

    def _padded(self, values: np.ndarray) -> np.ndarray:
        """`values` for each token, with zeros for a static step's unused slots."""
        unused = self.slot_count - len(values) if self.static else 0
        return np.concatenate([values, np.zeros((unused, *values.shape[1:]), values.dtype)]) if unused else values

    def _row_arrays(self) -> dict[Any, np.ndarray]:
        arrays = self.arrays
        if self.static:
            arrays["past"] = np.array(self.past[0])
        elif sum(self.counts) < self.slot_count:
            arrays["real"] = np.flatnonzero(np.array(self.ids) != PAD)
        if any(row.shown is not None for row in self.rows):
            shown = arrays["shown"] = np.ones((len(self.rows), _power_of_two(max(64, *self.lengths))), bool)
            for own, row, stored in zip(shown, self.rows, self.stored, strict=True):
                if row.shown is not None:
                    own[: stored[: len(row.shown)].sum()] = row.shown[stored[: len(row.shown)]]
            arrays["query_rows"] = self.query_rows
        streaming = self.options.streaming
        if streaming and streaming.sink_tokens and (self.static or max(self.lengths) > streaming.span):
            places, sinks = self.query_places, np.arange(streaming.sink_tokens, dtype=np.int32)
            origins = np.array([row.origin for row in self.rows])[self.query_rows]
            arrays["stream_positions"] = self._padded(origins + places.clip(max=streaming.span - 1))
            arrays["sinks"] = self._padded(np.where(sinks <= places[:, None, None] - streaming.window, sinks, -1))
            if self.position_ids is None and "position_ids" not in arrays:
                arrays["position_ids"] = np.concatenate([past + np.arange(len(new)) for past, new in self._news()])
        return arrays

    def _news(self) -> "zip[tuple[int, list[int]]]":
        return zip(self.past, self.ids, strict=True)

    def _note_origins(self) -> None:
        """Streaming places its window behind each row's first position."""
        given, first = self.position_ids, 0
        if all(row.length for row in self.rows) or (given is not None and given.numel() > self.slot_count):
            return
        positions = None if given is None else given.flatten().tolist()
        for row, (past, new), count in zip(self.rows, self._news(), self.counts, strict=True):
            if count and not row.length:
                slot = next(slot for slot, token in enumerate(new) if token != PAD)
                row.origin = past + slot if positions is None else positions[(first + slot) % len(positions)]
            first += len(new)

    def _has_inner_padding(self) -> bool:
        return self.has_padding and (
            sum(self.counts) < self.slot_count or any(len(row.ids) > row.length + row.left_padding for row in self.rows)
        )

    def _first_keys(self, rule: Rule) -> np.ndarray:
        """The first stored token that each query sees. Models measure windows and chunks in slots, not tokens."""
        reach, firsts = rule.chunk or rule.window or 0, []
        for row, (past, new), length in zip(self.rows, self._news(), self.lengths, strict=True):
            base = max(past - reach, 0)
            real = np.concatenate([np.array(row.ids[base:], np.int32), new]) != PAD
            slots = past + np.flatnonzero(real[past - base :])
            if rule.chunk:  # chunks are counted from the first slot that the mask shows
                start = row.left_padding if row.length or not len(slots) else slots[0]
                starts = slots - (slots - (start if row.shown is None else row.shown.argmax())) % reach
            else:
                starts = slots - reach + 1
            tokens_before = length - real.sum() + real.cumsum() - real
            firsts.append(tokens_before[(starts - base).clip(min=0)])
        return np.concatenate(firsts).astype(np.int32)

    @cached_property
    def stored(self) -> np.ndarray:
        """bool [rows, all slots]"""
        return np.array([np.concatenate([row.ids, new]) for row, new in zip(self.rows, self.ids, strict=True)]) != PAD

    @cached_property
    def query_rows(self) -> np.ndarray:
        """[tokens]: the row of each query."""
        return np.arange(len(self.rows)).repeat(self.counts)

    @cached_property
    def query_places(self) -> np.ndarray:
        """[tokens]: the place of each query among its row's stored tokens."""
        return np.concatenate(
            [np.arange(stop - count, stop) for stop, count in zip(self.lengths, self.counts, strict=True)]
        )

    @property
    def may_drop_queries(self) -> bool:
        """Whether a layer that stores nothing may attend for each row's last slots alone."""
        options, by_token = self.options, any(step.query_first_keys is not None for step in self.steps.values())
        has_options = options.sparse or options.streaming or options.on_attend or not self.follows_rule
        return not (has_options or by_token or self.batch.packed or {"real", "shown"} & self.tensors.keys())

    def last_queries(self, index: int, count: int) -> Step:
        if ("last", index, count) not in self.notes:
            seqs = [row.seqs[index] for row in self.rows]
            self.notes["last", index, count] = self.caches[index].view(seqs, [count] * len(seqs))
        return self.notes["last", index, count]

    def pack(self, states: torch.Tensor) -> torch.Tensor:
        """[batch, heads, slots, dim] -> [tokens, heads, dim]"""
        flat = states.squeeze(2) if states.shape[2] == 1 else states.transpose(1, 2).flatten(0, 1)
        return flat[self.tensors["real"].to(flat.device)] if "real" in self.tensors else flat

    def unpack(self, out: torch.Tensor, batch: int, slots: int) -> torch.Tensor:
        """[tokens, heads, dim] -> [batch, slots, heads, dim], with zeros for padding."""
        if "real" in self.tensors:
            out = out.new_zeros(batch * slots, *out.shape[1:]).index_copy(0, self.tensors["real"].to(out.device), out)
        return out.unsqueeze(1) if slots == 1 else out.unflatten(0, (batch, slots))

    def pack_mask(self, mask: torch.Tensor, batch: int, slots: int, cross: bool) -> torch.Tensor:
        """A mask or bias [batch or 1, heads or 1, slots or 1, all slots] -> [tokens, heads or 1, longest]."""
        if batch != len(self.rows):
            raise UnsupportedModelError("a model that builds a dense attention mask or bias cannot be scheduled")
        total = self.rows[0].cross_length if cross else self.past[0] + slots
        if mask.ndim != 4 or mask.shape[3] < total:
            raise ValueError(f"the attention mask has shape {list(mask.shape)}, but it must cover {total} keys")
        packed = self.pack(mask[..., :total].expand(batch, -1, slots, -1))
        if cross or not self.has_padding:
            return packed
        if "key_slots" not in self.notes:  # the slot of each stored token; what follows a short row's end is not read
            key_slots = np.argsort(~self.stored, axis=1, kind="stable")[self.query_rows, : max(self.lengths)]
            self.notes["key_slots"] = torch.from_numpy(key_slots).to(packed.device, non_blocking=True)
        return packed.gather(2, self.notes["key_slots"].to(packed.device)[:, None].expand(-1, packed.shape[1], -1))

    @uninterrupted
    def _commit(self, identity: Identity) -> None:
        digests = [[]] * len(self.rows) if self.digests is None else self.digests.tolist()
        for number, row in enumerate(self.rows):
            own = identity.of_row(number)
            row.identity = row.identity.joined(own) if row.identity and row.length else own
            row.record(self.past[number], self.ids[number], digests[number])
            row.length = self.lengths[number]
        batch = self.batch
        if self.unread:
            batch.unread.append(self.unread)
        for counts, before in self._counts_before:
            total = batch.read_counts.get(counts.device, 0) + (counts - before)
            batch.read_counts = {**batch.read_counts, counts.device: total}

    @uninterrupted
    def _end(self, outer: "Plan | None", layers: list[Any]) -> None:
        self.batch.in_pass, self.batch.plan, self.batch.traced_slots = False, None, None
        RUNNING[self.batch.model_id] = outer
        self.batch.measure()
        for layer in layers:
            layer.arriving = 0
