"""Each feature through each interface that users call, small and large, beside the peers that have it."""

import copy
import math
import time
from functools import partial
from typing import Any

import torch

import kvstore
from benchmarks.model import load_model, patched, text_ids
from benchmarks.model_suites import TokenClock
from benchmarks.peers import ggml, vllm
from benchmarks.suite import Suite, fastest
from kvstore import flash_attn_3
from kvstore.bench.machine import huge_page_buffer
from kvstore.bench.timing import Case, Timing
from kvstore.bench.workload import Filled, Shape, sdpa
from kvstore.hf import PagedCache, Scheduler

MOST_GAP = 1.2
PAGE_TOKENS = 32
NEW_TOKENS = 7
# None of these shapes was tuned to.
FEATURES = {
    "decode, 96 tokens, 12 on 12 of 64": (Shape(96, heads=12, kv_heads=12, head_dim=64), "bf16"),
    "decode, 160 tokens, 28 on 4 of 128": (Shape(160, heads=28, kv_heads=4), "bf16"),
    "decode, 20,000 tokens": (Shape(20_000, heads=28, kv_heads=4), "bf16"),
    "decode, 20,000 tokens, 12 on 12 of 64": (Shape(20_000, heads=12, kv_heads=12, head_dim=64), "f16"),
    "q8_0 decode, 160 tokens": (Shape(160, heads=28, kv_heads=4), "q8_0"),
    "q4_0 decode, 20,000 tokens": (Shape(20_000, heads=28, kv_heads=4), "q4_0"),
    "prefill, 96 tokens": (Shape(96, queries=96, heads=14, kv_heads=2, head_dim=64), "bf16"),
    "prefill, 1,504 tokens": (Shape(1504, queries=1504, heads=14, kv_heads=2), "bf16"),
    "f16 prefill, 1,504 tokens": (Shape(1504, queries=1504, heads=14, kv_heads=2), "f16"),
}
SETTINGS: dict[str, dict[str, Any]] = {
    "exact": {},
    "rot4": {"kv_dtype": "rot4"},
    "refined": {"kv_dtype": "rot4", "refine": True},
    "sparse": {"sparse": kvstore.Sparse(1024)},
}


def _operator(filled: Filled) -> Case:
    step, formats = filled.step(), (*filled.cache.formats, filled.shape.head_dim)
    rest = step.block_table, step.cache_seqlens, step.cu_seqlens_q, *formats
    pools = [filled.cache.storage(layer)[:2] for layer in range(filled.layers)]
    return Case([partial(torch.ops.kvstore.attend.default, filled.q, *pair, *rest) for pair in pools])


def _drop_in(filled: Filled, paged: bool) -> Case:
    """flash-attn 3's on pages, or 2's on contiguous caches. Their memory has huge pages, as the peers' has."""
    shape, tokens = filled.shape, torch.stack(filled.cache.get(0, 0, dtype=filled.q.dtype))
    caches = huge_page_buffer(filled.layers * tokens.nbytes).view(tokens.dtype).view(-1, *tokens.shape).copy_(tokens)
    options = {"cache_seqlens": torch.tensor([shape.length], dtype=torch.int32), "causal": True}
    if paged:
        options["page_table"] = torch.arange(shape.length // PAGE_TOKENS, dtype=torch.int32)[None]
    call = (flash_attn_3 if paged else kvstore).flash_attn_with_kvcache
    layers = caches.unflatten(2, (-1, PAGE_TOKENS if paged else shape.length))
    return Case([partial(call, filled.q[None], k, v, **options) for k, v in layers])


def interfaces(suite: Suite) -> None:
    """One layer's attention through `KVCache`, the operator and both drop-ins."""
    for feature in filter(suite.wants, FEATURES):
        (shape, name), decodes = FEATURES[feature], FEATURES[feature][0].queries == 1
        filled = Filled(shape, name, None if decodes else 1)
        ours = {"KVCache": filled.case, "operator": partial(_operator, filled)}
        peers = {"ggml": partial(ggml.decode, shape, name.replace("bf16", "f16"))} if decodes else {}
        if not filled.cache.geometry.is_quantized:
            ours |= {"flash-attn 2": partial(_drop_in, filled, False), "flash-attn 3": partial(_drop_in, filled, True)}
            peers |= {"SDPA": partial(sdpa, shape, name, decodes), "vLLM": partial(vllm.attend, shape, name)}
        cases = ours | {f"peer {peer}": build for peer, build in peers.items()}
        found = suite.time(
            {f"{feature}: {way}": build for way, build in cases.items()}, 9, case_seconds=0.3, show=False
        )
        ms = dict(zip(cases, found.values(), strict=True))
        print(
            f"  {feature}, µs: " + ", ".join(f"{way} {1e3 * own:.0f}" for way, own in ms.items() if not math.isnan(own))
        )
        suite.at_most(
            f"{feature}: our slowest over the fastest peer", max(map(ms.get, ours)) / fastest(ms, "peer"), MOST_GAP
        )


def _generated_ms(model: Any, ids: torch.Tensor, cache: Any) -> list[float]:
    model.generate(ids, cache=copy.deepcopy(cache), max_new_tokens=NEW_TOKENS, streamer=(clock := TokenClock()))
    return clock.step_ms()


def _scheduled_ms(model: Any, ids: torch.Tensor, cache: Any) -> list[float]:
    (scheduler := Scheduler(model)).add(ids[0].tolist(), cache=cache, max_new_tokens=NEW_TOKENS)
    (clock := TokenClock()).times.append(time.perf_counter())
    while len(scheduler):
        clock.put(scheduler.step())
    return clock.step_ms()


def model_interfaces(suite: Suite) -> None:
    """A new token of SmolLM2-135M in bf16 through `generate` and the scheduler, beside the stock model's."""
    stock = load_model(torch.bfloat16)
    models = {name: patched(stock, **SETTINGS[name]) for name in filter(suite.wants, SETTINGS)}
    for context in (40, 3000):
        ids = text_ids(context)
        caches = {name: PagedCache(own).prefill(own, ids[:, :-1], progress=False) for name, own in models.items()}
        ways = {"stock": partial(_generated_ms, stock, ids, next(iter(caches.values())).to_dynamic())}
        for name, model in models.items():
            ways[f"{name}, generate"] = partial(_generated_ms, model, ids, caches[name])
            ways[f"{name}, scheduler"] = partial(_scheduled_ms, model, ids, caches[name])
        rounds = [[way() for way in ways.values()] for _ in range(1 + (suite.rounds or 3))][1:]
        samples = ([ms for each in own for ms in each] for own in zip(*rounds, strict=True))
        theirs, *ours = (
            suite.add(Timing.of(f"{x}, {context:,} tokens", ms)) for x, ms in zip(ways, samples, strict=True)
        )
        suite.at_most(f"{context:,} tokens: our slowest over stock", max(ours) / theirs, MOST_GAP)
