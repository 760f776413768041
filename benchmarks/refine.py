"""Refined decode on a real model's queries and keys. Linux only; TMPDIR chooses the disk."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import transformers

import kvstore
from benchmarks.disk import drop_pages, read_bytes
from benchmarks.documents import read_document, stored_anew
from benchmarks.footprint import status_bytes
from benchmarks.quality_long import MODEL
from benchmarks.suite import Suite
from kvstore.bench.timing import Case, Timing
from tests.support.reference import Exact
from tests.support.refine_rule import keys_from_originals

TOKENS = 32_768
STEPS = 8
EXACT_TOKENS = 128
Query = tuple[int, torch.Tensor, float]  # its layer, itself, and the scale


@torch.no_grad()
def _model_tokens() -> tuple[list[tuple[torch.Tensor, torch.Tensor]], list[Query]]:
    """Each layer's keys and values for the document, and the queries of the steps that follow it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="auto")
    tokenizer, queries = transformers.AutoTokenizer.from_pretrained(MODEL), []
    trial, document = read_document(model, tokenizer, TOKENS, 0, Path(__file__).with_name("results"))
    kvstore.patch(model, on_attend=lambda _, layer, __, q, scale: queries.append((layer, q.clone(), scale)))
    cache = stored_anew(model, trial, document)
    for token in trial.continuation[:STEPS]:
        model(torch.tensor([[token]]), cache=cache)
    return [(layer.keys[0].transpose(0, 1), layer.values[0].transpose(0, 1)) for layer in document.layers], queries


def _filled(layers: list[tuple[torch.Tensor, torch.Tensor]], kv_dtype: str, **options: Any) -> kvstore.KVCache:
    cache = kvstore.KVCache(len(layers), *layers[0][0].shape[1:], kv_dtype=kv_dtype, **options)
    seq = cache.new_sequence()
    for start in range(0, len(layers[0][0]), 512):
        step = cache.extend([seq], [len(layers[0][0][start : start + 512])])
        for layer, pair in enumerate(layers):
            cache.update(layer, step, *(x[start : start + 512] for x in pair))
    return cache


def _case(cache: kvstore.KVCache, queries: list[Query]) -> Case:
    step = cache.view([0], [1])
    return Case([partial(cache.attend, layer, step, q, scale=scale) for layer, q, scale in queries])


def refine(suite: Suite) -> None:
    """One layer of granite-4.0-350m at 32,768 tokens: 16 heads on 4 of 64. The first run reads the document."""
    layers, queries = _model_tokens()
    rot4 = partial(_filled, layers, "rot4", exact_tokens=EXACT_TOKENS)
    before, on_file = status_bytes("RssAnon"), rot4(refine=True, offload=tempfile.gettempdir())
    held, file = status_bytes("RssAnon") - before, on_file.pool.originals._file
    os.fsync(file._descriptor)
    caches = {"bf16": _filled(layers, "bf16"), "rot4": rot4(), "refined": rot4(refine=True), "over a file": on_file}
    ms = suite.time({name: partial(_case, cache, queries) for name, cache in caches.items()}, rounds=11)
    suite.at_most("refined time over rot4's", ms["refined"] / ms["rot4"], 1.15)
    suite.at_most("the same over a warm file", ms["over a file"] / ms["rot4"], 1.4)
    suite.at_most("anonymous memory over bf16's bytes", held / caches["bf16"].stats().used_bytes, 0.35)

    drop_pages(file)
    calls, steps_ms, first_read = _case(on_file, queries).calls, [], read_bytes()
    for first in range(0, len(calls), len(layers)):
        start = time.perf_counter()
        for call in calls[first : first + len(layers)]:
            call()
        steps_ms.append(1e3 * (time.perf_counter() - start) / len(layers))
    suite.add(Timing.of("over a cold file, first step", steps_ms[:1]))
    suite.add(Timing.of("over a cold file, later steps", steps_ms[1:]))
    heavy = []
    for layer, q, scale in queries[-len(layers) :]:
        codes, exact = on_file.get(layer, 0)[0], Exact(*layers[layer], EXACT_TOKENS)
        read = keys_from_originals(q, codes, exact, on_file.refine, scale=scale) & ~exact.read(1)
        heavy += read[0, :: q.shape[1] // on_file.num_kv_heads].sum(-1).tolist()
    print(f"  {STEPS} steps read {(read_bytes() - first_read) / 2**20:.0f} MiB of the cold file")
    print(f"  heavy keys for a KV head: {mean(heavy):.0f} on average, {max(heavy)} at most")
