"""The host's work for one pass. It reserves slots, chooses kernels, and uploads at once all that the layers need."""

from collections.abc import Hashable
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch

from kvstore.blocks.pool import Pool
from kvstore.blocks.staging import Staging
from kvstore.blocks.step import Span, Step, StepShape
from kvstore.engine.batch import FEWEST_COLUMNS, Arrays, Batch, table_width
from kvstore.gpu.prompts import FEWEST_QUERIES
from kvstore.native.operators import mark_dynamic
from kvstore.retrieval.settings import QUESTION_TOKENS, Sparse, uses_importance

_STAGING_BYTES = 1 << 20  # to begin with. When the buffer grows, its tensors move, and graphs are recorded again.


class Slice(NamedTuple):
    """Neighbouring queries of a pass that one kernel suits: decodes, short chunks or prompts."""

    tokens: slice
    step: Step


class Plan:
    """A batch as its layers see it. All lists and dicts are by kind of layer, unless they say otherwise."""

    def __init__(self, batch: Batch, extra: Arrays, is_alone: bool) -> None:
        """`extra` is uploaded too. Unless it `is_alone`, another pass is under way, and has the lasting buffers."""
        store = batch.rows[0].store
        self.batch, self.pools, self.caches, self.options = batch, store.pools, store.caches, batch.options
        self.static, self.slots, self.is_empty = bool(batch.static_rows), batch.slots, not any(batch.counts)
        self.reuses_buffers = batch.decodes and is_alone and self.options.on_attend is None  # that may keep a step
        self.sparse: list[Sparse | None] = []
        self.steps: dict[int, Step] = {}
        self.slices: dict[int, list[Slice]] = {}  # where the pass is of several sorts
        self.plain: dict[int, tuple[Pool, int, Step]] = {}  # by layer: those that decode in one call, with no option
        self.views: dict[tuple[int, int | None, int], Step] = {}  # that `view` has made
        self.encoded: dict[int, Step] = {}  # of an encoder's keys, in the pass that stores them
        self.key_slots: torch.Tensor | None = None  # [tokens, longest]: the slot of each key, for a dense mask
        self.arrived: dict[int, int] = {}  # by layer: the new slots, once the model has handed it its keys
        self.position_ids = batch.position_ids  # within a graph, its own copy
        self.past: torch.Tensor | None = None  # within a graph, stands in for the number of slots before the pass
        for index, (kind, cache) in enumerate(zip(self.pools.kinds, self.caches, strict=True)):
            sparse = self.pools.sparse_for(kind.keys[0], self.options.sparse)
            self.sparse.append(cache.retrieval.settings(sparse) if cache.retrieval and sparse else None)
            if kind.spec.rule or batch.rows[0].cross_length:
                self._reserve(index)
        self.tensors = self._upload(batch.arrays(), {**batch.sampling, **extra})
        for index, step in self.steps.items():
            if self._is_plain(index, step):
                pool, keys = self.caches[index].pool, self.pools.kinds[index].keys
                self.plain.update({key: (pool, layer, step) for layer, key in enumerate(keys)})

    def _reserve(self, index: int) -> None:
        batch, kind = self.batch, self.pools.kinds[index]
        tables = [row.tables[index] for row in batch.rows]
        if kind.spec.rule:
            self.caches[index].sequences.extend(list(zip(tables, batch.counts, strict=True)))
        spans = [
            # What the prompt has after this pass is taken to hold no padding.
            Span(
                table,
                table.version,
                table.length,
                count,
                past >= end,
                table.length + end - past - len(new) - QUESTION_TOKENS,
            )
            for table, count, end, past, new in zip(
                tables, batch.counts, batch.prompt_ends, batch.past, batch.ids, strict=True
            )
        ]
        rule = kind.spec.rule if batch.follows_rule and not kind.streaming else None
        first_keys, shape = batch.first_keys(rule) if rule else None, None
        if self.reuses_buffers or self.static:
            shape = StepShape(self.slots, self.slots, table_width(max([len(table.blocks) for table in tables])))
        self.steps[index] = self._step(index, spans, first_keys, shape)
        if batch.packed and not batch.decodes and first_keys is None and self.options.on_attend is None:
            sorts = [
                list(own) for _, own in groupby(spans, lambda span: (span.tokens > 1, span.tokens >= FEWEST_QUERIES))
            ]
            stops = list(accumulate(sum(span.tokens for span in own) for own in sorts))
            if len(sorts) > 1:
                self.slices[index] = [
                    Slice(slice(start, stop), self._step(index, own))
                    for own, start, stop in zip(sorts, [0, *stops], stops, strict=False)
                ]

    def _step(
        self, index: int, spans: list[Span], first_keys: np.ndarray | None = None, shape: StepShape | None = None
    ) -> Step:
        cache, sparse = self.caches[index], self.sparse[index]
        step = Step(cache.sequences, spans, True, shape)
        step.static = self.static
        if first_keys is not None:
            step.arrays["query_first_keys"] = first_keys
        return cache.retrieval.plan(step, sparse) if cache.retrieval and sparse else step

    def _upload(self, first: Arrays, last: Arrays) -> dict[Hashable, torch.Tensor]:
        """One copy to each device. The shapes of the `last` arrays move no address that a graph holds."""
        steps = {(index, None): step for index, step in self.steps.items()} | {
            (index, own.tokens.start): own.step for index, slices in self.slices.items() for own in slices
        }
        arrays: dict[torch.device, dict[Hashable, np.ndarray]] = {self.caches[0].device: dict(first.items())}
        for name, step in steps.items():
            arrays.setdefault(self.caches[name[0]].device, {}).update(step.named_arrays(name))
        arrays[self.caches[0].device].update(last)
        tensors: dict[Hashable, torch.Tensor] = {}
        lasting = self.pools.staging
        for device, own in arrays.items():
            if self.reuses_buffers and device not in lasting:
                lasting[device] = Staging(device, _STAGING_BYTES, static=True)
            tensors |= (lasting[device] if self.reuses_buffers else Staging(device)).fill(own)
        for name, step in steps.items():
            step.adopt(tensors, name)
        self.step_tensors = [tensor for name, tensor in tensors.items() if name not in last]  # that the model reads
        for tensor in self.step_tensors if self.static and self.options.compile else ():
            mark_dynamic(tensor, *[1] * (tensor.ndim == 2 and tensor.shape[1] >= FEWEST_COLUMNS))
        return tensors

    def _is_plain(self, index: int, step: Step) -> bool:
        kind, sparse = self.pools.kinds[index], self.sparse[index]
        is_dense = step.sparse_sequences is None and step.prefill_ends is None and not uses_importance(sparse)
        is_simple = kind.spec.rule and is_dense and not (kind.streaming or self.caches[index].sequences.has_holes)
        is_masked = "key_mask" in self.tensors or step.query_first_keys is not None
        is_direct = not ((self.pools.options.offload and not kind.cache.refine) or torch.is_grad_enabled())
        return bool(self.reuses_buffers and is_simple and is_direct and not is_masked)

    @property
    def may_drop_queries(self) -> bool:
        """Whether a layer that stores nothing may attend for each row's last slots alone."""
        options, by_token = self.options, any(step.query_first_keys is not None for step in self.steps.values())
        has_options = options.sparse or options.streaming or options.on_attend or not self.batch.follows_rule
        return not (has_options or by_token or self.batch.packed or {"real", "key_mask"} & self.tensors.keys())

    def view(self, index: int, row: int | None, count: int) -> Step:
        """A dense step of the last `count` queries of one row, or of each."""
        if (index, row, count) not in self.views:
            seqs = [own.tables[index].id for own in (self.batch.rows if row is None else [self.batch.rows[row]])]
            self.views[index, row, count] = self.caches[index].view(
                seqs, [count] * len(seqs), decode=[False] * len(seqs)
            )
        return self.views[index, row, count]

    def pack(self, states: torch.Tensor) -> torch.Tensor:
        """[batch, heads, slots, dim] -> [tokens, heads, dim]"""
        flat = states.squeeze(2) if states.shape[2] == 1 else states.transpose(1, 2).flatten(0, 1)
        return flat[self.tensors["real"].to(flat.device)] if "real" in self.tensors else flat

    def unpack(self, out: torch.Tensor, batch: int, slots: int) -> torch.Tensor:
        """[tokens, heads, dim] -> [batch, slots, heads, dim], with zeros for padding."""
        if "real" in self.tensors:
            out = out.new_zeros(batch * slots, *out.shape[1:]).index_copy(0, self.tensors["real"].to(out.device), out)
        return out.unsqueeze(1) if slots == 1 else out.unflatten(0, (batch, slots))
