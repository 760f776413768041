"""The attention function that transformers calls, and the operator that stands for it in a caller's own graph."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import torch

from kvstore.engine.attention import attend
from kvstore.engine.layout import Rule
from kvstore.engine.rows import PAD
from kvstore.errors import UnsupportedModelError
from kvstore.hf.model import latent
from kvstore.hf.model.handles import chosen_keys_of, handles_of, sink_logits_of
from kvstore.hf.model.probe import SeenLayer
from kvstore.hf.reuse.digests import mark_lookahead
from kvstore.hf.storage.runner import CacheRunner
from kvstore.native.operators import forbid_backward

Tensor = torch.Tensor


class Running(NamedTuple):
    runner: CacheRunner
    masks: list[Tensor]  # the latest dense ones, which the digests have seen


running: ContextVar[Running] = ContextVar("running")  # an operator has only numbers and tensors for arguments


def run_model(runner: CacheRunner, forward: Callable[[], Any]) -> Any:
    context = copy_context()
    context.run(running.set, Running(runner, []))
    return context.run(forward)


def paged_attention(
    module: torch.nn.Module, query: Tensor, key: Any, value: Any, attention_mask: Rule | Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """The attention function given to transformers: [batch, heads, tokens, dim] -> [batch, tokens, heads, dim]."""
    key, value = handles_of(key, value)
    if isinstance(layer := key.layer, SeenLayer):
        return layer.attend(module, query, attention_mask, kwargs)
    if kwargs.get("dropout"):
        raise UnsupportedModelError("attention dropout is not supported: call model.eval()")
    plan, spec, k, v = layer.runner.plan, layer.spec, key.fresh, value.fresh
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
    if plan is None:
        raise UnsupportedModelError("a layer used the paged cache outside a forward pass of the patched model")
    if torch.compiler.is_compiling() and plan.past is None:
        out = _attend_op(query, k, v, *extras, layer.key, spec.v_head_dim)
    else:
        out = _attend(plan, layer.key, query, k, v, *extras)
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
    key: int,
    v_head_dim: int,
) -> Tensor:
    return _attend(
        running.get().runner.plan, key, query, k, v, mask, bias, sink_logits, chosen, scale, softcap
    ).contiguous()


@_attend_op.register_fake
def _(query: Tensor, *rest: Any) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], rest[-1])


forbid_backward("kvstore_hf::attend")


def _attend(plan: Any, key: int, query: Tensor, k: Any, v: Any, mask: Tensor | None, *rest: Any) -> Tensor:
    out = attend(plan, key, query, k, v, mask, *rest)
    if mask is not None and (slots := query.shape[2]) > 1 and plan.batch.digests is not None:
        batch, seen = plan.batch, running.get().masks
        if not any(mask is known for known in seen):
            seen[:] = *seen[-1:], mask  # layers alternate between two at most
            real = torch.tensor(batch.ids, device="cpu") != PAD
            mark_lookahead(batch.digests, mask[..., batch.past[0] :][..., :slots].expand(-1, -1, slots, -1), real)
    return out
