"""The attention function given to transformers."""

from typing import Any

import torch

from kvstore.errors import UnsupportedModelError
from kvstore.hf import latent
from kvstore.hf.handles import Handle
from kvstore.hf.masks import Rule
from kvstore.hf.passes import running_pass
from kvstore.ops import forbid_backward

IMPLEMENTATION = "kvstore"


def handles_of(key: Any, value: Any) -> tuple[Handle, Handle]:
    """Check that attention was given one layer's keys and values as the cache returned them."""
    if not (isinstance(key, Handle) and isinstance(value, Handle)):
        raise UnsupportedModelError(
            "attention was given keys and values that did not come from the paged cache (as happens in training with"
            " checkpoints, and in an unpatched model built from a patched one's config)"
        )
    if key.layer is not value.layer or key.is_value or not value.is_value:
        raise UnsupportedModelError("attention mixes the keys and values of different layers")
    return key, value


def sink_logits_of(kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The per-head logits that models pass under either of two names."""
    return kwargs.get("s_aux", kwargs.get("sinks"))


def paged_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: Any,
    value: Any,
    attention_mask: Rule | torch.Tensor | None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Store a layer's new keys and values, and attend: [batch, heads, tokens, dim] -> [batch, tokens, heads, dim]."""
    key, value = handles_of(key, value)
    if kwargs.get("dropout"):
        raise UnsupportedModelError("attention dropout is not supported: call model.eval()")
    layer, k, v = key.layer, key.fresh, value.fresh
    key.fresh = None  # a later layer that shares these handles only reads
    value.fresh = None
    if isinstance(attention_mask, Rule):
        if attention_mask is not layer.spec.rule and vars(attention_mask) != vars(layer.spec.rule):
            raise UnsupportedModelError("the model's attention window has changed since it was patched: patch again")
        attention_mask = None
    scale = kwargs.get("scaling") or query.shape[3] ** -0.5
    if layer.spec.latent:
        query, value_map = latent.absorb(module, query)
        if k is not None:
            k, v = torch.cat((k, v), dim=-1), None
    extras = attention_mask, kwargs.get("position_bias"), sink_logits_of(kwargs), scale, kwargs.get("softcap") or None
    if torch.compiler.is_compiling():
        out = _attend_op(query, k, v, *extras, layer.key, layer.spec.v_head_dim)
    else:
        out = running_pass().attend(layer.key, query, k, v, *extras)
    return (latent.expand_output(out, value_map) if layer.spec.latent else out), None


# To the compiler a layer's attention is one opaque call. Block tables, lengths and `on_attend` stay in Python, so a
# graph holds no pool and no length, and serves every step. A CUDA graph could not replay that Python.
@torch.library.custom_op("kvstore_hf::attend", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _attend_op(
    query: torch.Tensor,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    mask: torch.Tensor | None,
    bias: torch.Tensor | None,
    sink_logits: torch.Tensor | None,
    scale: float,
    softcap: float | None,
    key: int,
    v_head_dim: int,
) -> torch.Tensor:
    return running_pass().attend(key, query, k, v, mask, bias, sink_logits, scale, softcap).contiguous()


@_attend_op.register_fake
def _(query: torch.Tensor, *rest: Any) -> torch.Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], rest[-1])


forbid_backward("kvstore_hf::attend")
