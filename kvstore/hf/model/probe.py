"""Learn a model's layout by watching it read a few tokens, and refuse what the cache would get wrong."""

import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, EncoderDecoderCache, LinearAttentionLayer
from transformers.modeling_outputs import BaseModelOutput

from kvstore.blocks.geometry import BLOCK_SIZES
from kvstore.engine.layout import Index, LayerSpec, Layout, Rule, cross_key, index_key
from kvstore.engine.pools import Pools
from kvstore.errors import UnsupportedModelError
from kvstore.hf.model import latent
from kvstore.hf.model.handles import Handle, chosen_keys_of, sink_logits_of
from kvstore.hf.model.masks import CAUSAL
from kvstore.hf.model.rotary import ExactRotary, find_rotation, rope_limit, rotary_modules
from kvstore.hf.model.state import Patch
from kvstore.hf.storage.states import states_of

_FAR_POSITION = 1_000_003  # past every trained length at which a model starts to scale its queries
_KNOWN_TENSORS = {"position_bias", "s_aux", "sinks", "position_ids", "cache_position"}
_KNOWN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
    cache_utils.DynamicCompressedLayer,
)
_REASONS = {"DynamicSlidingWindowCompressedLayer": "it attends to compressed groups of tokens beside the tokens"}


@dataclass
class SeenLayer:
    """One layer of the cache, as the model used it."""

    cross: bool
    states: tuple[torch.Tensor, torch.Tensor]
    spec: LayerSpec
    choices: list[torch.Tensor]
    query: torch.Tensor | None = None  # [1, heads, dim] for the last token, once attention has run

    def slots(self) -> int:
        return self.states[0].shape[2]

    def attend(self, module: Any, query: Any, attention_mask: Any, kwargs: dict[str, Any]) -> Any:
        """Note what one attention call asks for, and answer it with the model's own eager code."""
        if (chosen := chosen_keys_of(kwargs)) is not None:
            if not any(chosen is own for own in self.choices):
                raise UnsupportedModelError(
                    f"{type(module).__name__} attends to keys that are not its indexer's choice"
                )
            self.spec, attention_mask = replace(self.spec, indexed=True), CAUSAL
        for name, argument in kwargs.items():
            if isinstance(argument, torch.Tensor) and name not in _KNOWN_TENSORS and argument is not chosen:
                raise UnsupportedModelError(f"{type(module).__name__} passes `{name}` to its attention")
        if attention_mask is None and not self.cross:
            raise UnsupportedModelError(f"{type(module).__name__} attends without a causal mask")
        rule = None if self.cross else attention_mask if isinstance(attention_mask, Rule) else CAUSAL
        if self.query is not None and rule != self.spec.rule:
            raise UnsupportedModelError("layers with different masks share their keys")
        self.spec = replace(self.spec, rule=rule)
        keys, values = self.states
        if latent.is_latent(module):
            rank = keys.shape[3]
            self.spec = replace(self.spec, head_dim=rank + values.shape[3], v_head_dim=rank, latent=True)
            keys, values = type(module).expand_kv(module, keys, values)
        self.query = (latent.absorb(module, query)[0] if self.spec.latent else query)[:, :, -1]

        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        if eager is None:
            raise UnsupportedModelError(f"{type(module).__name__} has no eager attention to compare with")
        _check_arithmetic(eager, module, (query, keys, values), kwargs)
        return eager(module, query, keys, values, None, **kwargs)


class RecordingCache(DynamicCache):
    def __init__(self, config: Any, seen: dict[int, SeenLayer], cross: bool = False) -> None:
        super().__init__(config=config)
        self.seen, self.cross = seen, cross
        self.indexes: dict[int, LayerSpec] = {}
        self.in_indexer, self.vocabulary = False, 0
        self.choices: list[torch.Tensor] = []  # that the indexers have made
        for layer in self.layers:
            if type(layer) not in _KNOWN_LAYERS:
                name = type(layer).__name__
                raise UnsupportedModelError(_REASONS.get(name, f"its cache has layers of type {name}"))

    def update_compressed_states(  # type: ignore[override]
        self, states: Any, layer_idx: int, mask: Any, length: int, group_size: int = 1, *args: Any, **kwargs: Any
    ) -> Any:
        if index_key(layer_idx) in self.indexes or args or not self.in_indexer or states.ndim != 3:
            raise UnsupportedModelError("it caches compressed states other than the keys of one indexer for a layer")
        if BLOCK_SIZES[0] % group_size:
            raise UnsupportedModelError(f"its indexer's groups of {group_size} tokens do not fit the cache's blocks")
        index = Index(group_size, states.shape[2], kwargs["tail"].shape[2] if group_size > 1 else 0)
        sizes = *index.row_shape(), 1
        self.indexes[index_key(layer_idx)] = LayerSpec(*sizes, True, CAUSAL, states.device, states.dtype, index=index)
        return super().update_compressed_states(states, layer_idx, mask, length, group_size, **kwargs)

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        key = cross_key(layer_idx) if self.cross else layer_idx
        if key in self.seen or layer_idx >= len(self.layers):
            raise UnsupportedModelError("it does not write each layer of its cache once per pass")
        if key_states.ndim != 4 or key_states.shape[:3] != value_states.shape[:3]:
            raise UnsupportedModelError(f"it caches keys {list(key_states.shape)}, values {list(value_states.shape)}")
        super().update(key_states, value_states, layer_idx, *args, **kwargs)
        _, heads, _, head_dim = key_states.shape
        spec = LayerSpec(heads, head_dim, value_states.shape[3], False, None, key_states.device, value_states.dtype)
        layer = self.seen[key] = SeenLayer(self.cross, (key_states, value_states), spec, self.choices)
        return Handle(layer, False, len(key_states)), Handle(layer, True, len(key_states))


def _check_arithmetic(eager: Any, module: Any, states: tuple[torch.Tensor, ...], kwargs: dict[str, Any]) -> None:
    """Refuse a model whose own attention is more than the scale, softcap, bias and sinks that it passes on."""
    generator = torch.Generator().manual_seed(0)
    query, keys, values = (torch.randn(x.shape, generator=generator).to(x.device) for x in states)
    scale = kwargs.get("scaling") or query.shape[3] ** -0.5
    query *= 4 / (scale * query.shape[3] ** 0.5)  # scores of about 4 expose a hidden cap or temperature
    group = query.shape[1] // keys.shape[1]
    scores = query @ keys.repeat_interleave(group, 1).mT * scale
    if softcap := kwargs.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    if (bias := kwargs.get("position_bias")) is not None:
        scores = scores + bias
    total = scores.logsumexp(-1, keepdim=True)
    if (sinks := sink_logits_of(kwargs)) is not None:
        total = torch.logaddexp(total, sinks.float().view(1, -1, 1, 1))
    expected = ((scores - total).exp() @ values.repeat_interleave(group, 1)).transpose(1, 2)
    found = eager(module, query, keys, values, None, **kwargs)[0]
    tolerance = 1e-3 if torch.get_float32_matmul_precision() == "highest" else 0.05
    if found.shape != expected.shape or not torch.allclose(found, expected, atol=tolerance):
        raise UnsupportedModelError(f"{type(module).__name__} computes attention in a way of its own")


def sample_inputs(model: Any, tokens: int) -> dict[str, Any]:
    """Arguments for a pass over `tokens` tokens of one row."""
    ids = torch.ones(1, tokens, dtype=torch.long, device=model.device)
    if not model.config.is_encoder_decoder:
        return {"input_ids": ids}
    width = model.get_encoder().config.hidden_size
    encoded: Any = torch.ones(1, 3, width, dtype=model.dtype, device=model.device)
    return {"decoder_input_ids": ids, "encoder_outputs": BaseModelOutput(last_hidden_state=encoded)}


@contextmanager
def trial(model: Any) -> Iterator[None]:
    """Run in eval mode, and report any failure as the model being unsupported."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = str(error)
        if not isinstance(error, UnsupportedModelError):
            reason = f"it uses its cache or mask outside the attention interface ({type(error).__name__}: {error})"
        raise UnsupportedModelError(f"{type(model).__name__} is not supported: {reason}") from error
    finally:
        for module in training:
            module.training = True


def _watch(model: Any, **inputs: Any) -> RecordingCache:
    seen: dict[int, SeenLayer] = {}
    own = RecordingCache(model.config, seen)
    cache: Any = own
    if model.config.is_encoder_decoder:
        cache = EncoderDecoderCache(cache, RecordingCache(model.config, seen, cross=True))
    output = type(model).forward(model, **inputs, cache=cache, use_cache=True, return_dict=True)
    own.vocabulary = output["logits"].shape[-1] if "logits" in output else 0
    if not seen:
        raise UnsupportedModelError("it keeps no keys and values in its cache")
    if any(layer.query is None for layer in seen.values()):
        raise UnsupportedModelError("it bypasses transformers' attention interface")
    if own.choices and not any(layer.spec.indexed for layer in seen.values()):
        raise UnsupportedModelError("its indexer's choice reaches attention only as a mask")
    return own


def probe(model: Any) -> Layout:
    with trial(model):
        return _observe_layout(model)


def _serves(patch: weakref.ref[Patch], pools: weakref.ref[Pools]) -> bool:
    own = patch()
    return own is not None and own.active and own.runtime.pools() is pools()


def current_pools(patch: Patch) -> Pools:
    """Those for the model as it now is. A forked child gets its own, as its parent's may lie in a shared file."""
    runtime, options = patch.runtime, patch.options
    with runtime.lock:
        if patch.layout.placement != (patch.model.dtype, patch.model.device):
            patch.layout = probe(patch.model)
        if not (pools := runtime.pools()) or pools.layout is not patch.layout or pools.process != os.getpid():
            pools = Pools(
                patch.layout, options, runtime.lock, patch.prefix_cache.max_bytes if patch.prefix_cache else 0
            )
            pools.has_model = partial(_serves, weakref.ref(patch), weakref.ref(pools))
            is_reserved = options.cuda_graphs and options.max_tokens and patch.model.device.type != "cpu"
            runtime.pools, runtime.kept_pools = weakref.ref(pools), pools if options.compile or is_reserved else None
        return pools


def _observe_layout(model: Any) -> Layout:
    cache = _watch(model, **sample_inputs(model, 3))
    specs = {key: layer.spec for key, layer in cache.seen.items()} | cache.indexes
    states = states_of([layer for layer in cache.layers if isinstance(layer, LinearAttentionLayer)])
    layout = Layout(specs, (model.dtype, model.device), rope_limit(model.config.get_text_config(decoder=True)))
    with torch.inference_mode(False):
        layout.states = {
            name: torch.empty(0, *x.shape[1:], dtype=x.dtype, device=x.device) for name, x in states.items()
        }
    layout.vocabulary = cache.vocabulary
    layout.scan_restarts = any(hasattr(module, "use_mambapy") for module in model.modules())
    forwards = [module.forward for module in rotary_modules(model.get_decoder())]
    if rotaries := [forward for forward in forwards if isinstance(forward, ExactRotary)]:
        # A lone token attends to itself wherever it stands, so moving it changes nothing but the rotations.
        near, far = (
            _watch(model, **sample_inputs(model, 1), position_ids=torch.tensor([[position]], device=model.device))
            for position in (0, _FAR_POSITION)
        )
        for key in cache.seen:
            queries: Any = near.seen[key].query, far.seen[key].query
            layout.rotations[key] = find_rotation(rotaries, queries[0], queries[1], _FAR_POSITION)
    return layout
