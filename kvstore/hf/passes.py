"""One forward pass over a pool: reserve slots, serve each layer's attention, then keep all of it or none."""

import threading
from typing import Any

import torch

from kvstore import Sparse, Step, merge_states
from kvstore.errors import LONGEST_SEQUENCE, UnsupportedModelError
from kvstore.hf.identity import MIXED_ADAPTERS, adapters_of
from kvstore.hf.layout import Patch
from kvstore.hf.packing import Packing
from kvstore.hf.pool import PAD, Group, Pool
from kvstore.hf.stamps import mark_lookahead

OBSERVED_QUERIES = 128  # the end of a prompt, where its question usually stands

_thread = threading.local()


def running_pass() -> "Pass":
    """The pass that this thread is in."""
    current: Pass | None = getattr(_thread, "current", None)
    if current is None:
        raise UnsupportedModelError("a layer used the paged cache outside a forward pass of the patched model")
    return current


def observes(sparse: Sparse | None) -> bool:
    """Whether retrieval under `sparse` draws on the attention of the prompt's last queries."""
    return sparse is not None and (sparse.preselect > 0 or sparse.selector == "important")


class Pass:
    """`begin`, run the model, `commit`; `abort` after any failure; `end` always."""

    def __init__(
        self,
        patch: Patch,
        pool: Pool,
        packing: Packing,
        prompt_ends: list[int],
        position_ids: torch.Tensor | None = None,
        stamps: torch.Tensor | None = None,
    ) -> None:
        """A row's slots from its `prompt_ends` on are decoded sparsely; a pass lies on one side of that mark."""
        self.patch, self.pool, self.packing, self.prompt_ends = patch, pool, packing, prompt_ends
        self.position_ids, self.stamps = position_ids, stamps
        self.rows = packing.rows
        self.steps: dict[int, Step] = {}
        self._before = [(row.length, row.cross_length, row.adapters) for row in self.rows]
        self._outer = getattr(_thread, "current", None)
        self._marked_masks: list[torch.Tensor] = []
        self._sink_plan: tuple[torch.Tensor, torch.Tensor] | None = None

    def begin(self) -> None:
        """Reserve the new tokens' slots in every layer."""
        _thread.current = self
        if self.pool.dropped:
            self.pool.collect()
        for index, group in enumerate(self.pool.groups):
            if group.spec.rule is None:
                continue
            flags: dict[str, Any] = {}
            if group.sparse:
                flags["decode"] = [past >= end for past, end in zip(self.packing.past, self.prompt_ends, strict=True)]
            self.steps[index] = group.cache.extend(self._seqs(index), self.packing.counts, **flags)
        one_each = self.position_ids is None or self.position_ids.numel() <= self.packing.slot_count
        if one_each and any(row.length == 0 for row in self.rows):
            firsts = self.packing.query_places == 0
            for row, origin in zip(self.packing.query_rows[firsts], self._positions()[firsts], strict=True):
                self.rows[row].origin = int(origin)

    def commit(self) -> None:
        adapters = adapters_of(self.patch.model)
        stamps = [[]] * len(self.rows) if self.stamps is None else self.stamps.tolist()
        for row, ids, own, length in zip(self.rows, self.packing.ids, stamps, self.packing.lengths, strict=True):
            row.adapters = adapters if row.length == 0 or row.adapters == adapters else MIXED_ADAPTERS
            row.append(ids, own)
            row.length = length

    def abort(self) -> None:
        """Put every row back as it was, wherever the pass stopped."""
        for row, slots, before in zip(self.rows, self.packing.past, self._before, strict=True):
            row.length, row.cross_length, row.adapters = before
            del row.ids[slots:], row.stamps[slots:]
            for group, seq in zip(self.pool.groups, row.seqs, strict=True):
                length = row.length if group.spec.rule else row.cross_length
                if group.cache.length(seq) > length:
                    group.cache.truncate(seq, length)

    def end(self) -> None:
        _thread.current = self._outer

    def _seqs(self, index: int) -> list[int]:
        return [row.seqs[index] for row in self.rows]

    def attend(
        self,
        key: int,
        query: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        mask: torch.Tensor | None,
        bias: torch.Tensor | None,
        sink_logits: torch.Tensor | None,
        scale: float,
        softcap: float | None,
    ) -> torch.Tensor:
        """Store `k` and `v` if given, and attend. All are [batch, heads, slots, dim]; `mask` overrules the rule."""
        index, layer = self.pool.places[key]
        group, packing = self.pool.groups[index], self.packing
        batch, heads, slots, _ = query.shape
        if batch * slots != packing.slot_count:
            raise UnsupportedModelError(f"attention got {batch * slots} tokens for {packing.slot_count} inputs")
        if v is not None and k is not None and v.dtype != k.dtype:  # autocast leaves rotated keys in float32
            v = v.to(k.dtype)
        if group.spec.rule is None:
            step = self._cross_step(index, layer, k, v)
        else:
            step = self.steps[index]
            if k is not None:
                group.cache.update(layer, step, packing.pack(k), None if v is None else packing.pack(v))
        if not any(packing.counts):
            return query.new_zeros(batch, slots, heads, group.spec.v_head_dim)

        q = packing.pack(query)
        if self.pool.spans_devices:
            q = q.to(group.spec.device)
        options = self._visibility(group, mask, bias, batch, slots)
        options["scale"] = scale
        if softcap is not None:
            options["softcap"] = softcap
        if sink_logits is not None:
            options["sink_logits"] = sink_logits.detach().float()
        if group.sparse:
            self._prepare_retrieval(index, layer, q, options)
        on_attend = self.patch.options.on_attend
        if on_attend is not None and (visible := on_attend(group.cache, layer, step, q, **options)) is not None:
            options["visible"] = visible
        if group.streaming and group.streaming.sink_tokens and max(packing.lengths) > group.streaming.span:
            out = self._attend_stream(key, q, options)
        else:
            out = group.cache.attend(layer, step, q, **options)
        return packing.unpack(out.to(query.device) if self.pool.spans_devices else out, batch, slots)

    def _visibility(
        self, group: Group, mask: torch.Tensor | None, bias: torch.Tensor | None, batch: int, slots: int
    ) -> dict[str, Any]:
        """The options that say which keys a query sees, and with what bias."""
        packing, rule = self.packing, group.spec.rule
        options: dict[str, Any] = {}
        if rule is None or mask is not None:
            options["causal"] = False
        if mask is not None:
            if group.streaming:
                raise UnsupportedModelError("streaming cannot be combined with a 4D attention mask")
            if group.window and packing.past[0] < group.window:  # a stock sliding cache still holds everything
                options["window"] = LONGEST_SEQUENCE
            given, mask = mask, packing.pack_mask(mask, batch, slots, cross=rule is None)
            self._note_lookahead(given, slots)
        elif rule is not None:
            mask = packing.rule_mask(rule, group.streaming is not None, group.spec.device)
        if bias is not None:
            bias = packing.pack_mask(bias.detach(), batch, slots, cross=rule is None)
            if mask is not None:
                bias = bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
            mask = bias
        if mask is not None:
            options["mask"] = mask
        return options

    def _note_lookahead(self, mask: torch.Tensor, slots: int) -> None:
        if self.stamps is not None and slots > 1 and not any(mask is known for known in self._marked_masks):
            self._marked_masks = [*self._marked_masks[-1:], mask]  # layers alternate between two at most
            real = torch.tensor(self.packing.ids, device="cpu") != PAD
            mark_lookahead(self.stamps, mask[..., self.packing.past[0] :][..., :slots].expand(-1, -1, slots, -1), real)

    def _cross_step(self, index: int, layer: int, k: torch.Tensor | None, v: torch.Tensor | None) -> Step:
        """Store the encoder's keys the first time, and return a step for the decoder's queries over them."""
        cache, seqs, length = self.pool.groups[index].cache, self._seqs(index), 0 if k is None else k.shape[2]
        if k is not None and v is not None:
            if cache.length(seqs[0]) == 0:
                self.steps[-1 - index] = cache.extend(seqs, [length] * len(seqs))
                for row in self.rows:
                    row.cross_length = length
            cache.update(layer, self.steps[-1 - index], *(x.transpose(1, 2).flatten(0, 1) for x in (k, v)))
        if index not in self.steps:
            self.steps[index] = cache.view(seqs, self.packing.counts)
        return self.steps[index]

    def _prepare_retrieval(self, index: int, layer: int, q: torch.Tensor, options: dict[str, Any]) -> None:
        """Observe the end of each prompt, and follow a patch that has changed `sparse` since the cache was made."""
        group, packing, sparse = self.pool.groups[index], self.packing, self.patch.options.sparse
        stop = 0
        for number, count in enumerate(packing.counts if observes(sparse) else ()):
            stop += count
            to_come = self.prompt_ends[number] - packing.past[number] - len(packing.ids[number])
            if to_come >= 0 and (seen := min(OBSERVED_QUERIES - to_come, count)) > 0:
                own = dict(options)
                if "mask" in own:
                    own["mask"] = own["mask"][stop - seen : stop, :, : packing.lengths[number]]
                step = group.cache.view([self.rows[number].seqs[index]], [seen], decode=[False])
                group.cache.observe(layer, step, q[stop - seen : stop], **own)
        if sparse is not self.pool.options.sparse:
            options["sparse"] = self.pool.sparse_for(group.keys[0], sparse) or False

    def _positions(self) -> torch.Tensor:
        """[tokens]: the positions by which the model rotated this pass's queries."""
        if self.position_ids is None:
            return self.packing.query_slots
        positions = self.position_ids.cpu().flatten()
        positions = positions.repeat(self.packing.slot_count // len(positions))
        return positions if self.packing.real is None else positions[self.packing.real]

    def _attend_stream(self, key: int, q: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        """Attend to the window as rotated, and to the sinks with queries turned back to just behind them."""
        index, layer = self.pool.places[key]
        group, step = self.pool.groups[index], self.steps[index]
        assert group.streaming is not None
        if self._sink_plan is None:
            places = self.packing.query_places
            origins = torch.tensor([row.origin for row in self.rows], device="cpu")[self.packing.query_rows]
            shift = origins + places.clamp(max=group.streaming.span - 1) - self._positions()
            sinks = torch.arange(group.streaming.sink_tokens, dtype=torch.int32, device="cpu")
            visible = sinks.where(sinks <= places[:, None, None] - group.streaming.window, -1)
            self._sink_plan = shift, visible
        shift, visible = self._sink_plan
        rotation = self.pool.layout.rotations[key]
        turned = q if rotation is None else rotation.turn(q, shift)
        near = group.cache.attend(layer, step, q, **options, sink_tokens=0, return_lse=True)
        options = {**options, "visible": visible.to(q.device), "sink_logits": None}
        far = group.cache.attend(layer, step, turned, **options, return_lse=True)
        return merge_states([near[0], far[0]], [near[1], far[1]])[0]
