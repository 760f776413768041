"""What a layer does in a planned pass: store its keys and values, and attend."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvstore.blocks.step import Step
from kvstore.engine.plan import Plan
from kvstore.errors import LONGEST_SEQUENCE, UnsupportedModelError
from kvstore.gpu import prompts
from kvstore.native.merge import merge_states
from kvstore.options import moved, operator_arguments
from kvstore.retrieval.selection import Queries
from kvstore.retrieval.settings import QUESTION_TOKENS, Sparse, uses_importance


def attend(
    plan: Plan,
    key: int,
    query: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    sink_logits: Tensor | None,
    chosen: Tensor | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """Store `k` and `v` if given, and attend. All are [batch, heads, slots, dim]; `mask` overrules the layer's rule."""
    is_plain = mask is None and bias is None and sink_logits is None and softcap is None and key in plan.plain
    if is_plain and chosen is None and k is not None and query.shape[2] == 1:
        pool, layer, step = plan.plain[key]
        return pool.decode(layer, step, query, k, v, scale)
    index, layer = plan.pools.places[key]
    kind, sparse, (batch, heads, slots, _) = plan.pools.kinds[index], plan.sparse[index], query.shape
    has_fewer = not plan.static and batch * slots != plan.slots
    if has_fewer and (k is not None or not plan.may_drop_queries):
        raise UnsupportedModelError(f"attention got {batch * slots} tokens for {plan.slots} inputs")
    stored = None
    if k is not None and kind.spec.rule is None:
        _store_encoded(plan, index, layer, k, v)
    elif k is not None:
        stored = plan.pack(k), None if v is None else plan.pack(v)
        kind.cache.pool.write(layer, plan.steps[index], *_beside_pool(plan, index, query, stored))
    if plan.is_empty:
        return query.new_zeros(batch, slots, heads, kind.spec.v_head_dim)

    step, q = plan.view(index, None, slots) if has_fewer else plan.steps[index], plan.pack(query)
    options: dict[str, Any] = {"scale": scale} if chosen is None else {"scale": scale, "visible": plan.pack(chosen)}
    if mask is not None or bias is not None or kind.spec.rule is None or "key_mask" in plan.tensors:
        options |= _visibility(plan, index, mask, bias, batch, slots)
    if softcap is not None:
        options["softcap"] = softcap
    if sink_logits is not None:
        options["sink_logits"] = sink_logits.detach().float()
    if uses_importance(sparse):
        _observe_prompts(plan, index, layer, q, options)
    if plan.options.on_attend is not None:
        own = {} if sparse == kind.cache.sparse else {"sparse": sparse or False}
        visible = plan.options.on_attend(plan.caches[index], layer, step, q.to(kind.spec.device), **options, **own)
        if visible is not None:
            options["visible"], sparse = visible, None
        stored = None  # it may have overwritten them
    if index not in plan.slices:
        return plan.unpack(_attend_slice(plan, key, slice(None), step, q, options, sparse, stored), batch, slots)
    outs = [_attend_slice(plan, key, at, own, q[at], options, sparse, stored) for at, own in plan.slices[index]]
    return plan.unpack(torch.cat(outs), batch, slots)


def _beside_pool(plan: Plan, index: int, query: Tensor, values: Any) -> Any:
    """They cross under offload, or for keys that a layer on another device shares."""
    device = plan.pools.kinds[index].cache.pool.device
    return values if query.device == device else moved(values, device)


def _attend_slice(
    plan: Plan, key: int, tokens: slice, step: Step, query: Tensor, options: Any, sparse: Sparse | None, stored: Any
) -> Tensor:
    index, layer = plan.pools.places[key]
    kind = plan.pools.kinds[index]
    pool = kind.cache.pool
    if "visible" in options and index in plan.slices:
        options = {**options, "visible": options["visible"][tokens]}
    options = _beside_pool(plan, index, query, options)
    arguments = step.with_defaults(operator_arguments(options, pool.device) if len(options) > 1 else options)
    if kind.streaming is None and prompts.suits(pool, layer, step, query, arguments):
        return prompts.attend_prompts(pool, layer, step, query, arguments, stored, tokens)[0]
    q = _beside_pool(plan, index, query, query)
    if not plan.static and plan.caches[index].sequences.has_holes:
        plan.caches[index].sequences.require_no_hole(step, arguments)
    if kind.streaming is not None and "sinks" in plan.tensors:
        # The window is read as it was rotated, and the sinks with queries turned back to just behind them.
        sinks = {"visible": plan.tensors["sinks"][tokens].to(q.device), "sink_logits": None}
        near = pool.attend(layer, step, q, {**arguments, "sink_tokens": 0})
        far = pool.attend(layer, step, _turned_back(plan, key, tokens, q), {**arguments, **sinks})
        out = merge_states([near[0], far[0]], [near[1], far[1]])[0]
    elif sparse is not None and kind.cache.retrieval is not None:
        out = kind.cache.retrieval.attend(Queries(layer, step, q, sparse, arguments))[0]
    else:
        out = pool.attend(layer, step, q, arguments)[0]
    return out if q is query else out.to(query.device)


def _turned_back(plan: Plan, key: int, tokens: slice, q: Tensor) -> Tensor:
    tensors, given, rotation = plan.tensors, plan.position_ids, plan.pools.layout.rotations[key]
    if rotation is None:
        return q
    positions = (tensors["position_ids"] if given is None else given).flatten().to(q.device)
    positions = positions.repeat(plan.slots // len(positions))
    positions = positions[tensors["real"].to(q.device)] if "real" in tensors else positions
    return rotation.turn(q, (tensors["stream_positions"].to(q.device) - positions)[tokens])


def _visibility(
    plan: Plan, index: int, mask: Tensor | None, bias: Tensor | None, batch: int, slots: int
) -> dict[str, Any]:
    """The options that say which keys a query sees, and with what bias."""
    kind = plan.pools.kinds[index]
    cross, window = kind.spec.rule is None, kind.cache.window
    options: dict[str, Any] = {"causal": False} if cross or mask is not None else {}
    if mask is not None:
        if kind.streaming:
            raise UnsupportedModelError("streaming cannot be combined with a 4D attention mask")
        if window and plan.batch.past[0] < window:  # a stock sliding cache still holds everything
            options["window"] = LONGEST_SEQUENCE
        mask = _pack_mask(plan, index, mask, batch, slots)
    elif not cross and "key_mask" in plan.tensors:
        mask = plan.tensors["key_mask"][:, None]
        mask = (mask if batch == 1 else mask[plan.tensors["query_rows"]]).to(kind.spec.device)
    if bias is not None:
        bias = _pack_mask(plan, index, bias.detach(), batch, slots)
        if mask is not None:
            mask = mask[..., : bias.shape[2]]
            bias = bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
        mask = bias
    return options if mask is None else {**options, "mask": mask}


def _pack_mask(plan: Plan, index: int, mask: Tensor, rows: int, slots: int) -> Tensor:
    """A mask or bias [rows or 1, heads or 1, slots or 1, all slots] -> [tokens, heads or 1, longest]."""
    batch, cross = plan.batch, plan.pools.kinds[index].spec.rule is None
    if batch.packed:
        raise UnsupportedModelError("a model that builds a dense attention mask or bias cannot be scheduled")
    total = plan.steps[index].longest if cross else batch.past[0] + slots
    if mask.ndim != 4 or mask.shape[3] < total:
        raise ValueError(f"the attention mask has shape {list(mask.shape)}, but it must cover {total} keys")
    packed = plan.pack(mask[..., :total].expand(rows, -1, slots, -1))
    if cross or not batch.has_padding:
        return packed
    if plan.key_slots is None:  # the slot of each stored token; what follows a short row's end is not read
        key_slots = np.argsort(~batch.stored, axis=1, kind="stable")[batch.query_rows, : max(batch.lengths)]
        plan.key_slots = torch.from_numpy(key_slots).to(packed.device, non_blocking=True)
    return packed.gather(2, plan.key_slots.to(packed.device)[:, None].expand(-1, packed.shape[1], -1))


def _store_encoded(plan: Plan, index: int, layer: int, k: Tensor, v: Any) -> None:
    """The first pass of an encoder-decoder stores the encoder's keys, whose number only a layer can tell."""
    cache, seqs = plan.caches[index], [row.tables[index].id for row in plan.batch.rows]
    if index not in plan.steps:
        plan.encoded[index] = cache.extend(seqs, [k.shape[2]] * len(seqs))
        decode = [past >= end for past, end in zip(plan.batch.past, plan.batch.prompt_ends, strict=True)]
        plan.steps[index] = cache.view(seqs, plan.batch.counts, decode=decode)
    cache.update(layer, plan.encoded[index], *(x.transpose(1, 2).flatten(0, 1) for x in (k, v)))


def _observe_prompts(plan: Plan, index: int, layer: int, q: Tensor, options: dict[str, Any]) -> None:
    """Let the last queries of each prompt add to the importance of its keys."""
    batch, stop = plan.batch, 0
    for row, count in enumerate(batch.counts):
        stop += count
        to_come = batch.prompt_ends[row] - batch.past[row] - len(batch.ids[row])
        if to_come >= 0 and (seen := min(QUESTION_TOKENS - to_come, count)) > 0:
            own = dict(options)
            if "mask" in own:
                own["mask"] = own["mask"].expand(len(q), -1, -1)[stop - seen : stop, :, : batch.lengths[row]]
            plan.caches[index].observe(layer, plan.view(index, row, seen), q[stop - seen : stop], **own)
