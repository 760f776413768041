"""Models that choose their keys with an indexer: one attention layer in a decode step, patched beside stock."""

import contextlib
import copy
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import kvstore
from benchmarks.suite import Suite
from kvstore.bench.timing import Timing
from kvstore.hf import PagedCache
from tests.support.accuracy import relative_rms

TOKENS, SEED_TOKENS = 32_768, 128
# Attention and the indexer keep the sizes of transformers' default configs. The rest of the model is made small.
REST = {"num_hidden_layers": 1, "vocab_size": 256, "intermediate_size": 64, "pad_token_id": None}
REST |= {"bos_token_id": None, "eos_token_id": None, "max_position_embeddings": 2 * TOKENS}
FAMILIES: dict[str, dict[str, Any]] = {
    "deepseek_v32": {},
    "glm_moe_dsa": {},
    "qwen4_text": {"layer_types": ["full_attention"]},
    "minimax_m3_vl_text": {"layer_types": ["minimax_m3_sparse"], "mlp_layer_types": ["dense"]},
}


def _long_cache(model: Any) -> Any:
    """A stock cache of random states. Reading so long a prompt would take hours."""
    cache = model(torch.randint(256, (1, SEED_TOKENS)), use_cache=True).cache
    (layer,) = cache.layers

    def longer(x: torch.Tensor) -> torch.Tensor:
        return x.std() * torch.randn(*x.shape[:-2], x.shape[-2] * TOKENS // SEED_TOKENS, x.shape[-1], dtype=x.dtype)

    layer.keys, layer.values = longer(layer.keys), longer(layer.values)
    layer.compressed_states["indexer"] = longer(layer.compressed_states["indexer"])
    return cache


def _step(model: Any, cache: Any) -> tuple[float, float, torch.Tensor]:
    """The ms that the attention module takes, the same less the new token's projections, and what it returns."""
    attention, starts, ms, outputs = model.get_decoder().layers[0].self_attn, {}, {}, []
    linears = [own for name, own in attention.named_modules() if type(own) is torch.nn.Linear and name != "kv_b_proj"]
    with contextlib.ExitStack() as hooks:
        for module in (attention, *linears):
            before = module.register_forward_pre_hook(lambda own, _: starts.update({own: time.perf_counter()}))
            after = module.register_forward_hook(
                lambda own, *_: ms.update({own: 1e3 * (time.perf_counter() - starts[own])})
            )
            hooks.enter_context(before), hooks.enter_context(after)
        hooks.enter_context(attention.register_forward_hook(lambda _, __, out: outputs.append(out[0])))
        model(torch.tensor([[7]]), cache=cache)
    whole = ms.pop(attention)
    return whole, whole - sum(ms.values()), outputs[0]


def indexers(suite: Suite) -> None:
    """The attention module of one layer with an indexer, in bf16, in a decode step after 32,768 tokens."""
    for family in filter(suite.wants, FAMILIES):
        config = AutoConfig.for_model(family, **REST, **FAMILIES[family])
        stock = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        model, past = kvstore.patch(copy.deepcopy(stock)), _long_cache(stock)
        runs = (stock, past), (model, PagedCache.from_dynamic(past, model))
        expected, found = (_step(*run)[2] for run in runs)
        rounds = [[_step(*run) for run in runs] for _ in range(suite.rounds or 7)]
        for part, name in enumerate((f"{family} with projections", f"{family} without")):
            theirs, ours = ([steps[side][part] for steps in rounds] for side in (0, 1))
            stock_ms = suite.add(Timing.of(f"{name}: stock", theirs))
            own_ms = suite.add(Timing.of(f"{name}: kvstore", ours, relative_rms(found, expected.double())))
            suite.at_least(f"{name}: speed over stock's", stock_ms / own_ms, 3)
