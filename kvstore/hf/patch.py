"""`patch` and `unpatch`."""

import copy
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from kvstore.blocks.geometry import heavy_share
from kvstore.cache import require_no_budget
from kvstore.engine.layout import Layout, Options
from kvstore.engine.pools import Pools
from kvstore.engine.prefixes.cache import PrefixCache
from kvstore.errors import UnsupportedModelError, checked_bool
from kvstore.hf import compat
from kvstore.hf.generation import HOOKS, Hook
from kvstore.hf.model import latent, linears
from kvstore.hf.model.masks import describe_mask
from kvstore.hf.model.probe import probe, sample_inputs, trial
from kvstore.hf.model.rotary import ExactRotary, rotary_modules
from kvstore.hf.model.state import IMPLEMENTATION, PATCH_ATTRIBUTE, Patch, Runtime, unwrap
from kvstore.hf.step.attend import paged_attention
from kvstore.hf.step.forward import PagedForward
from kvstore.hf.step.indexer import PagedIndexer
from kvstore.hf.step.sharing import TokenDropper
from kvstore.options import Streaming
from kvstore.retrieval.settings import Sparse

Model = TypeVar("Model")

AttentionInterface.register(IMPLEMENTATION, paged_attention)
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)


def patch(
    model: Model,
    *,
    kv_dtype: Any = "auto",
    block_size: int = 32,
    max_tokens: int | None = None,
    sparse: Sparse | None = None,
    streaming: Streaming | None = None,
    offload: str | os.PathLike[str] | None = None,
    on_attend: Callable[..., torch.Tensor | None] | None = None,
    compile: bool = False,
    exact_tokens: int | None = None,
    prefix_cache: PrefixCache | None = None,
    cuda_graphs: bool = True,
    refine: bool | float = False,
) -> Model:
    """Make `model` keep its keys and values in a paged cache, in place, and return it.

    Patching again replaces the options. If the model or the options are refused, the model stays as it was.
    """
    for name, value, kind in (
        ("sparse", sparse, Sparse),
        ("streaming", streaming, Streaming),
        ("prefix_cache", prefix_cache, PrefixCache),
    ):
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name} is {value!r}, but it must be a kvstore.{kind.__name__} or None")
    if on_attend is not None and not callable(on_attend):
        raise TypeError(f"on_attend is {on_attend!r}, but it must be a function or None")
    if sparse is not None and streaming is not None:
        raise ValueError("sparse and streaming exclude each other: one keeps every token and the other drops them")
    if share := heavy_share(refine):
        require_no_budget(sparse)
    compile, cuda_graphs = checked_bool("compile", compile), checked_bool("cuda_graphs", cuda_graphs)
    options = Options(
        kv_dtype,
        block_size,
        max_tokens,
        sparse,
        streaming,
        offload,
        on_attend,
        compile,
        exact_tokens,
        cuda_graphs,
        share,
    )
    if compile and options.needs_python:
        raise ValueError(
            f"compile=True cannot be combined with {options.needs_python}, which needs Python inside a step: compile"
            " model.forward by hand instead"
        )
    target = unwrap(model)
    earlier: Patch | None = vars(target).get(PATCH_ATTRIBUTE)
    unpatch(target)
    try:
        _install(target, options, prefix_cache)
    except BaseException:
        if earlier is not None:
            _install(target, earlier.options, earlier.prefix_cache)
        raise
    return model


def unpatch(model: Model) -> Model:
    """Give `model` its stock attention and cache back, and return it. An unpatched model is left alone."""
    installed: Patch | None = vars(unwrap(model)).pop(PATCH_ATTRIBUTE, None)
    if installed is None:
        return model
    installed.active = False  # a wrapper that other code has since wrapped in turn stays, and passes calls through
    for module, name, before, ours in installed.overrides:
        if vars(module).get(name) is ours:
            del vars(module)[name]
            if before is not None:
                vars(module)[name] = before
    linears.remove(installed.model)
    for config, implementation in installed.configs:
        if compat.attention_of(config) == IMPLEMENTATION:
            compat.set_attention(config, "eager" if implementation == IMPLEMENTATION else implementation)
    return model


def _install(model: Any, options: Options, prefix_cache: PrefixCache | None) -> None:
    if not (hasattr(model, "get_decoder") and isinstance(decoder := model.get_decoder(), torch.nn.Module)):
        raise UnsupportedModelError(f"{type(model).__name__} is not supported: it has no decoder")
    compat.require(model)
    shared = _unshare_configs(model)
    configs = list({id(config): config for _, config in _configs_in(decoder)}.values())
    unprobed = Layout({}, (model.dtype, model.device))
    installed = Patch(
        model, options, prefix_cache, unprobed, [(config, compat.attention_of(config)) for config in configs]
    )
    vars(model)[PATCH_ATTRIBUTE] = installed
    try:
        for config in configs:
            compat.set_attention(config, IMPLEMENTATION)
        for module in filter(latent.is_latent, decoder.modules()):
            _override(installed, module, "expand_kv", latent.keep_latent)
        for module in decoder.modules():
            if hasattr(module, compat.DROPS_TOKENS):
                _override(installed, module, compat.DROPS_TOKENS, TokenDropper(getattr(module, compat.DROPS_TOKENS)))
            if hasattr(indexer := getattr(module, "indexer", None), "layer_idx"):
                ours = PagedIndexer(indexer)
                installed.indexers[ours.layer] = ours
                _override(installed, indexer, "forward", ours)
        if options.streaming is not None:
            if installed.indexers:
                raise UnsupportedModelError("streaming would drop the tokens that this model's indexer chooses among")
            with trial(model):
                _make_rotary_exact(installed, decoder)
        installed.layout = probe(model)
        _check_options(installed)
        _rehearse(installed)
        for module in {model, decoder}:
            _override(installed, module, "forward", PagedForward(installed, module, module.forward, module is model))
        _override(installed, model, compat.CALL, PagedForward(installed, model, getattr(model, compat.CALL)))
        for name in HOOKS if compat.generates(model) else ():
            _override(installed, model, name, Hook(installed, name))
        linears.install(model)
    except BaseException:
        unpatch(model)
        for module, config in shared:
            module.config = config
        raise


def _configs_in(root: torch.nn.Module) -> list[tuple[Any, Any]]:
    found = ((module, vars(module).get("config")) for module in root.modules())
    return [(module, config) for module, config in found if isinstance(config, PreTrainedConfig)]


def _unshare_configs(model: Any) -> list[tuple[Any, Any]]:
    """Give the model configs that no other model has, nor its own encoder, and return those it had."""
    encoder = set(model.get_encoder().modules()) if model.config.is_encoder_decoder else set()
    shared = [(module, config) for module, config in _configs_in(model) if module not in encoder]
    copies: dict[int, Any] = {}
    for module, config in shared:
        module.config = copy.deepcopy(config, copies)
    return shared


def _override(installed: Patch, module: Any, name: str, ours: Any) -> None:
    installed.overrides.append((module, name, vars(module).get(name), ours))
    vars(module)[name] = ours


def _make_rotary_exact(installed: Patch, decoder: torch.nn.Module) -> None:
    modules = rotary_modules(decoder)
    if not modules or installed.model.config.is_encoder_decoder:
        raise UnsupportedModelError("streaming needs a decoder-only model with rotary position embeddings")
    for module in modules:
        _override(installed, module, "forward", ExactRotary(module))


def _check_options(installed: Patch) -> None:
    options, layout = installed.options, installed.layout
    kinds = Pools(layout, options, installed.runtime.lock).kinds  # `KVCache` checks the rest
    if options.sparse is not None and not any(kind.cache.sparse for kind in kinds):
        raise ValueError(
            "sparse has nothing to do: every layer of this model attends within a window, or by its indexer"
        )
    if installed.prefix_cache and installed.model.config.is_encoder_decoder:
        raise UnsupportedModelError("prefix_cache needs a decoder-only model: these keys depend on the encoder")
    if installed.prefix_cache and installed.prefix_cache.directory:
        if options.on_attend is not None:
            raise ValueError("a prefix cache's directory cannot tell one on_attend from another, which may change keys")
        if any(hasattr(weight, "to_local") for weight in installed.model.parameters()):
            raise UnsupportedModelError("under tensor parallelism all ranks must hit alike, so there is no directory")
    if options.streaming is not None and layout.rope_limit and options.streaming.span > layout.rope_limit:
        raise ValueError(
            f"streaming keeps {options.streaming.span} tokens, but this model changes its rotary frequencies past"
            f" {layout.rope_limit}"
        )


def _rehearse(installed: Patch) -> None:
    """Run a prompt and one more token on the real cache, so that a model that cannot is refused now."""
    model, options = installed.model, installed.options
    plain = replace(
        options, kv_dtype="auto", max_tokens=None, sparse=None, offload=None, on_attend=None, compile=False, refine=0.0
    )
    forward = PagedForward(installed, model, type(model).forward.__get__(model))
    installed.options = plain
    try:
        with trial(model):
            common = {"use_cache": True, "return_dict": True, "output_attentions": False}
            output = forward(**sample_inputs(model, 2), **common)
            forward(**sample_inputs(model, 1), cache=output.cache, **common)
    finally:
        installed.options, installed.runtime = options, Runtime()
