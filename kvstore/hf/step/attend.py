"""What a layer does in a planned pass: store its keys and values, and attend."""

from typing import Any

import torch

from kvstore.blocks import prompts
from kvstore.blocks.step import Step
from kvstore.errors import LONGEST_SEQUENCE, UnsupportedModelError
from kvstore.hf.model import latent
from kvstore.hf.model.handles import chosen_keys_of, handles_of, sink_logits_of
from kvstore.hf.model.masks import Rule
from kvstore.hf.model.probe import SeenLayer
from kvstore.hf.reuse.digests import mark_lookahead
from kvstore.hf.step.plan import RUNNING, Plan
from kvstore.hf.storage.store import PAD
from kvstore.native.merge import merge_states
from kvstore.native.operators import forbid_backward
from kvstore.options import moved, operator_arguments
from kvstore.retrieval.selection import Queries
from kvstore.retrieval.settings import QUESTION_TOKENS, uses_importance

Tensor = torch.Tensor


def paged_attention(
    module: torch.nn.Module, query: Tensor, key: Any, value: Any, attention_mask: Rule | Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """The attention function given to transformers: [batch, heads, tokens, dim] -> [batch, tokens, heads, dim]."""
    key, value = handles_of(key, value)
    if isinstance(layer := key.layer, SeenLayer):
        return layer.attend(module, query, attention_mask, kwargs)
    if kwargs.get("dropout"):
        raise UnsupportedModelError("attention dropout is not supported: call model.eval()")
    batch, spec, k, v = layer.batch, layer.spec, key.fresh, value.fresh
    key.fresh = None  # a later layer that shares these handles only reads
    value.fresh = None
    if isinstance(attention_mask, Rule):
        if attention_mask is not spec.rule and vars(attention_mask) != vars(spec.rule):
            raise UnsupportedModelError("the model's attention window has changed since it was patched: patch again")
        attention_mask = None
    if (chosen := chosen_keys_of(kwargs)) is not None:
        if attention_mask is not None and attention_mask.shape[-1]:
            raise UnsupportedModelError(f"{type(module).__name__} lays another mask over its indexer's choice")
        chosen, attention_mask = chosen if chosen.ndim == 4 else chosen[:, None], None
    scale = kwargs.get("scaling") or query.shape[3] ** -0.5
    if spec.latent:
        query, value_map = latent.absorb(module, query)
        if k is not None:
            k, v = torch.cat((k, v), dim=-1), None
    bias, softcap = kwargs.get("position_bias"), kwargs.get("softcap") or None
    extras = attention_mask, bias, sink_logits_of(kwargs), chosen, scale, softcap
    if not batch.in_pass:
        raise UnsupportedModelError("a layer used the paged cache outside a forward pass of the patched model")
    if torch.compiler.is_compiling() and batch.traced_slots is None:
        out = _attend_op(query, k, v, *extras, batch.model_id, layer.key, spec.v_head_dim)
    else:
        out = attend(batch.plan, layer.key, query, k, v, *extras)
    return (latent.expand_output(out, value_map) if spec.latent else out), None


# For a model that is compiled by hand, a layer's attention is one opaque call. Whatever needs Python, such as
# `on_attend`, then works inside a full graph. A CUDA graph could not replay it.
@torch.library.custom_op("kvstore_hf::attend", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _attend_op(
    query: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    sink_logits: Tensor | None,
    chosen: Tensor | None,
    scale: float,
    softcap: float | None,
    model_id: int,
    key: int,
    v_head_dim: int,
) -> Tensor:
    plan: Any = RUNNING[model_id]
    return attend(plan, key, query, k, v, mask, bias, sink_logits, chosen, scale, softcap).contiguous()


@_attend_op.register_fake
def _(query: Tensor, *rest: Any) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], rest[-1])


forbid_backward("kvstore_hf::attend")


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
    group, sparse = plan.pools.groups[index], plan.sparse[index]
    pool, (batch, heads, slots, _) = group.cache.pool, query.shape
    has_fewer = not plan.static and batch * slots != plan.slot_count
    if has_fewer and (k is not None or not plan.may_drop_queries):
        raise UnsupportedModelError(f"attention got {batch * slots} tokens for {plan.slot_count} inputs")
    crosses = query.device != pool.device  # under offload, or for keys that a layer on another device shares
    if k is not None and group.spec.rule is None:
        _store_encoded(plan, index, layer, k, v)
    elif k is not None:
        k, v = plan.pack(k), None if v is None else plan.pack(v)
        pool.write(layer, plan.steps[index], *(moved((k, v), pool.device) if crosses else (k, v)))
    if plan.is_empty:
        return query.new_zeros(batch, slots, heads, group.spec.v_head_dim)

    step, q = plan.last_queries(index, slots) if has_fewer else plan.steps[index], plan.pack(query)
    options: dict[str, Any] = {"scale": scale} if chosen is None else {"scale": scale, "visible": plan.pack(chosen)}
    if mask is not None or bias is not None or group.spec.rule is None or "shown" in plan.tensors:
        options |= _visibility(plan, index, mask, bias, batch, slots)
    if softcap is not None:
        options["softcap"] = softcap
    if sink_logits is not None:
        options["sink_logits"] = sink_logits.detach().float()
    if uses_importance(sparse):
        _observe_prompts(plan, index, layer, q, options)
    if plan.options.on_attend is not None:
        own = {} if sparse == group.cache.sparse else {"sparse": sparse or False}
        shown_q = q.to(group.spec.device)
        if (visible := plan.options.on_attend(plan.caches[index], layer, step, shown_q, **options, **own)) is not None:
            options["visible"], sparse = visible, None
    is_prompt = not group.streaming and prompts.suits(pool, layer, step, q, options)
    if is_prompt and (result := prompts.attend_prompts(pool, layer, step, q, scale)):
        return plan.unpack(result[0], batch, slots)
    if crosses:
        q, options = moved((q, options), pool.device)
    arguments = step.with_defaults(operator_arguments(options, pool.device) if len(options) > 1 else options)
    if not plan.static and plan.caches[index].sequences.has_holes:
        plan.caches[index].sequences.require_no_hole(step, arguments)
    if group.streaming and "sinks" in plan.tensors:
        out = _attend_stream(plan, key, q, arguments)
    elif sparse and group.cache.retrieval:
        out = group.cache.retrieval.attend(Queries(layer, step, q, sparse, arguments))[0]
    else:
        out = pool.attend(layer, step, q, arguments)[0]
    return plan.unpack(out.to(query.device) if crosses else out, batch, slots)


def _visibility(
    plan: Plan, index: int, mask: Tensor | None, bias: Tensor | None, batch: int, slots: int
) -> dict[str, Any]:
    """The options that say which keys a query sees, and with what bias."""
    group = plan.pools.groups[index]
    cross, window = group.spec.rule is None, group.cache.window
    options: dict[str, Any] = {"causal": False} if cross or mask is not None else {}
    if mask is not None:
        if group.streaming:
            raise UnsupportedModelError("streaming cannot be combined with a 4D attention mask")
        if window and plan.past[0] < window:  # a stock sliding cache still holds everything
            options["window"] = LONGEST_SEQUENCE
        given, mask = mask, plan.pack_mask(mask, batch, slots, cross)
        marked = plan.notes.get("marked masks", [])
        if plan.digests is not None and slots > 1 and not any(given is known for known in marked):
            plan.notes["marked masks"] = [*marked[-1:], given]  # layers alternate between two at most
            real = torch.tensor(plan.ids, device="cpu") != PAD
            mark_lookahead(plan.digests, given[..., plan.past[0] :][..., :slots].expand(-1, -1, slots, -1), real)
    elif not cross and "shown" in plan.tensors:
        shown = plan.tensors["shown"][:, None]
        mask = (shown if batch == 1 else shown[plan.tensors["query_rows"]]).to(group.spec.device)
    if bias is not None:
        bias = plan.pack_mask(bias.detach(), batch, slots, cross)
        if mask is not None:
            mask = mask[..., : bias.shape[2]]
            bias = bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
        mask = bias
    return options if mask is None else {**options, "mask": mask}


def _store_encoded(plan: Plan, index: int, layer: int, k: Tensor, v: Any) -> None:
    """The first pass of an encoder-decoder stores the encoder's keys, whose number only a layer can tell."""
    cache, seqs = plan.caches[index], [row.seqs[index] for row in plan.rows]
    if index not in plan.steps:
        plan.notes[index] = cache.extend(seqs, [k.shape[2]] * len(seqs))
        plan.steps[index] = cache.view(seqs, plan.counts)
        for row in plan.rows:
            row.cross_length = k.shape[2]
    cache.update(layer, plan.notes[index], *(x.transpose(1, 2).flatten(0, 1) for x in (k, v)))


def _observe_prompts(plan: Plan, index: int, layer: int, q: Tensor, options: dict[str, Any]) -> None:
    """Let the last queries of each prompt add to the importance of its keys."""
    cache, stop = plan.caches[index], 0
    for number, count in enumerate(plan.counts):
        stop += count
        to_come = plan.prompt_ends[number] - plan.past[number] - len(plan.ids[number])
        if to_come >= 0 and (seen := min(QUESTION_TOKENS - to_come, count)) > 0:
            own = dict(options)
            if "mask" in own:
                own["mask"] = own["mask"].expand(len(q), -1, -1)[stop - seen : stop, :, : plan.lengths[number]]
            step: Step = plan.notes.get((index, number)) or cache.view(
                [plan.rows[number].seqs[index]], [seen], decode=[False]
            )
            plan.notes[index, number] = step
            cache.observe(layer, step, q[stop - seen : stop], **own)


def _attend_stream(plan: Plan, key: int, q: Tensor, arguments: dict[str, Any]) -> Tensor:
    """Attend to the window as rotated, and to the sinks with queries turned back to just behind them."""
    index, layer = plan.pools.places[key]
    pool, step, tensors = plan.pools.groups[index].cache.pool, plan.steps[index], plan.tensors
    turned, rotation = q, plan.pools.layout.rotations[key]
    if rotation is not None:
        positions = (tensors["position_ids"] if plan.position_ids is None else plan.position_ids).flatten()
        if "real" in tensors:
            positions = positions.repeat(plan.slot_count // len(positions))[tensors["real"].to(positions.device)]
        else:
            positions = positions.repeat(len(q) // len(positions))
        turned = rotation.turn(q, tensors["stream_positions"].to(q.device) - positions.to(q.device))
    near = pool.attend(layer, step, q, {**arguments, "sink_tokens": 0})
    far = pool.attend(layer, step, turned, {**arguments, "visible": tensors["sinks"].to(q.device), "sink_logits": None})
    return merge_states([near[0], far[0]], [near[1], far[1]])[0]
