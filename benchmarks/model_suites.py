"""Whole models, patched beside stock: decoding, prefill, continuous batching, beams, saved caches and streaming."""

import copy
import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

import kvstore
from benchmarks import quality
from benchmarks.model import LONG_MODEL, Steps, load_model, patched, text_ids
from benchmarks.suite import Suite
from kvstore.bench.timing import Case, Timing
from kvstore.hf import PagedCache, generate_batch
from kvstore.hf.model.linears import SLOW_DTYPES
from tests.support.accuracy import relative_rms

LONG_CONTEXT = 8000
LOSSY = {"q8_0": {"kv_dtype": "q8_0"}, "rot4": {"kv_dtype": "rot4"}, "sparse 1,024": {"sparse": kvstore.Sparse(1024)}}


def model_decode(suite: Suite) -> None:
    """One forward pass of SmolLM2-135M in bf16 after 8,000 tokens of text, with caches that lose something."""
    stock, ids = load_model(torch.bfloat16), text_ids(LONG_CONTEXT + 1)
    layers = stock(ids[:, :-1], use_cache=True, logits_to_keep=1).cache.layers
    steps = Steps(stock, [(layer.keys, layer.values) for layer in layers], ids[:, -1:])
    cases = {f"kvstore {name}": partial(steps.ours, **own) for name, own in {"bf16": {}, **LOSSY}.items()}
    suite.time({"stock": steps.stock, **cases}, rounds=41, cold=False, case_seconds=3)


class TokenClock:
    """A streamer that notes when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def step_ms(self) -> list[float]:
        """The first two times are the prompt's, and the token's that follows from it."""
        return [1e3 * (later - earlier) for earlier, later in pairwise(self.times[1:])]


def generate(suite: Suite) -> None:
    """A new token of SmolLM2-135M in bf16 through `generate`, after 16 and 8,000 tokens of text."""
    stock = load_model(torch.bfloat16)
    models = {"stock": stock, "patched": patched(stock), "compile=True": patched(stock, compile=True)}
    for context, rounds in ((16, 60), (LONG_CONTEXT, 12)):
        ids, reader = text_ids(context), models["patched"]
        caches = {"stock": PagedCache(reader).prefill(reader, ids[:, :-1], progress=False).to_dynamic()}
        caches |= {name: PagedCache.from_dynamic(caches["stock"], models[name]) for name in list(models)[1:]}
        times: dict[str, list[float]] = {name: [] for name in models}
        for number in range(1 + (suite.rounds or rounds)):  # short turns, so that all meet the same noise
            for name, model in models.items():
                clock = TokenClock()
                model.generate(ids, cache=copy.deepcopy(caches[name]), max_new_tokens=7, streamer=clock)
                times[name] += clock.step_ms() if number else []
        theirs, eager, compiled = (suite.add(Timing.of(f"{x}, {context:,} tokens", ms)) for x, ms in times.items())
        suite.at_least(f"{context:,} tokens: patched speed over stock's", theirs / eager, 1 if context == 16 else 3)
        suite.at_least(
            f"{context:,} tokens: compiled speed over stock's", theirs / compiled, 1.5 if context == 16 else 5
        )


def _prompt(model: Any, ids: torch.Tensor, stock: Any) -> Case:
    def logits(of: Any) -> torch.Tensor:
        return of(ids, use_cache=True, logits_to_keep=1).logits

    error = None if model is stock else relative_rms(logits(model), logits(stock).double())
    return Case([partial(logits, model)], error)


def model_prefill(suite: Suite) -> None:
    """SmolLM2-135M in float32 reading a prompt of 16 to 1,024 tokens into a new cache."""
    stock = load_model(torch.float32)
    models = {"stock": stock, "kvstore": patched(stock)}
    for tokens in (16, 256, 1024):
        ids = text_ids(tokens)
        cases = {f"{name}, {tokens:,} tokens": partial(_prompt, model, ids, stock) for name, model in models.items()}
        theirs, ours = suite.time(cases, cold=False, case_seconds=5).values()
        suite.at_most(f"{tokens:,} tokens: time over stock's", ours / theirs, 1)


def bf16_prefill(suite: Suite) -> None:
    """SmolLM2-135M and granite-4.0-350m reading 1,024 tokens, with bf16 weights and with float32 ones."""
    print(f"  kvstore multiplies bf16 weights in {'float32' if torch.bfloat16 in SLOW_DTYPES else 'bf16'} here")

    def case(name: str, dtype: torch.dtype, prepare: Callable[[Any], Any]) -> Case:
        model, ids = prepare(load_model(dtype, name)), text_ids(1024, name)
        model(ids[:, :16])
        return Case([partial(model, ids, use_cache=True, logits_to_keep=1)])

    for label, name in (("SmolLM2", quality.MODEL), ("granite", LONG_MODEL)):
        cases = {
            f"kvstore float32, {label}": partial(case, name, torch.float32, kvstore.patch),
            f"kvstore bf16, {label}": partial(case, name, torch.bfloat16, kvstore.patch),
            f"stock bf16, {label}": partial(case, name, torch.bfloat16, lambda model: model),
        }
        wide, narrow, _ = suite.time(cases, rounds=5, cold=False, case_seconds=20).values()
        suite.at_most(f"{label}: bf16's time over float32's", narrow / wide, 1.3)


def batch(suite: Suite) -> None:
    """32 prompts of 8 to 256 tokens, 32 new tokens each, in float32."""
    stock, new_tokens = load_model(torch.float32), 32
    model = patched(stock)
    lengths = torch.logspace(3, 8, 32, base=2).round().long()[torch.randperm(32)]
    prompts = [part.tolist() for part in text_ids(int(lengths.sum()))[0].split(lengths.tolist())]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), batch_first=True, padding_side="left")
    mask = torch.arange(ids.shape[1]) >= ids.shape[1] - lengths[:, None]
    answers: dict[str, list[list[int]]] = {}

    def padded() -> list[list[int]]:
        return stock.generate(ids, attention_mask=mask.long(), max_new_tokens=new_tokens)[:, -new_tokens:].tolist()

    def theirs() -> list[list[int]]:
        config = transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
        bounds = transformers.ContinuousBatchingConfig(page_size=32, num_blocks=512, max_batch_tokens=512)
        return [own.generated_tokens for own in stock.generate_batch(prompts, config, bounds, warmup=False).values()]

    runs = {
        "kvstore generate_batch": lambda: generate_batch(model, prompts, new_tokens, progress=False),
        "stock padded generate": padded,
        "transformers generate_batch": theirs,
    }
    builders = {
        name: lambda name=name, run=run: Case([lambda: answers.update({name: run()})]) for name, run in runs.items()
    }
    ours, padded_ms, theirs_ms = suite.time(builders, rounds=1, cold=False).values()
    first, *others = answers.values()
    assert all([len(answer) for answer in own] == [new_tokens] * 32 for own in answers.values())
    for name, own in zip(list(answers)[1:], others, strict=True):
        print(f"  {sum(a == b for a, b in zip(first, own, strict=True))} of 32 answers equal those of {name}")
    suite.at_least("throughput over padded generate's", padded_ms / ours, 2)
    suite.at_least("throughput over transformers' generate_batch's", theirs_ms / ours, 1)


def beams(suite: Suite) -> None:
    """Peak cache bytes of four beams and of one, over 4,096 tokens and 32 new ones."""
    peaks: list[int] = []
    model = kvstore.patch(
        load_model(torch.float32), on_attend=lambda cache, *_, **__: peaks.append(cache.stats().used_bytes)
    )
    most = {}
    for count in (1, 4):
        peaks.clear()
        model.generate(text_ids(4096), max_new_tokens=32, num_beams=count)
        most[count] = max(peaks)
        print(f"  {count} beams: {most[count] / 1e6:.1f} MB")
    suite.at_most("four beams' bytes over one's", most[4] / most[1], 1.2)


def load(suite: Suite) -> None:
    """Loading 8,000 saved tokens beside prefilling them, in float32. The file is in the page cache."""
    model, text = kvstore.patch(load_model(torch.float32)), text_ids(8008)
    caches = {}

    def prefill() -> None:
        caches["read"] = PagedCache(model).prefill(model, text[:, :8000], progress=False)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "document.kv")
        (reading,) = suite.time({"prefill": lambda: Case([prefill])}, rounds=1, cold=False).values()
        cases = {
            "save": lambda: Case([lambda: caches["read"].save(path)]),
            "load": lambda: Case([lambda: caches.update(loaded=PagedCache.load(path, model))]),
        }
        loading = suite.time(cases, rounds=3, cold=False)["load"]
    assert torch.equal(*(model(text[:, 8000:], cache=cache).logits for cache in caches.values()))
    suite.at_least("loading's speed over prefill's, continuing bit for bit", reading / loading, 20)


def stream(suite: Suite) -> None:
    """Streaming through 4 times the trained length, beside stock passes over each of the last windows afresh."""
    stock, streaming = load_model(torch.float32), kvstore.Streaming()
    model = patched(stock, streaming=streaming)
    total, scored, stride = 4 * stock.config.max_position_embeddings, 512, 16
    text, cache = text_ids(total + 1), PagedCache(model)
    assert text.shape[1] == total + 1
    used, start = [], time.perf_counter()
    for stop in (*range(total // 8, total, total // 8), total - scored):
        used.append(cache.prefill(model, text[:, :stop], progress=False).stats().used_bytes)
        resident = psutil.Process().memory_info().rss
        print(f"  {stop:6,} tokens: cache {used[-1] / 1e6:.1f} MB, process {resident / 1e6:.0f} MB", flush=True)
    print(f"  {stop / (time.perf_counter() - start):.0f} tokens/s")
    streamed = model(text[:, total - scored : total], cache=cache).logits
    # Each fresh window scores its last `stride` tokens, whose context is at most 15 tokens short of a full one.
    ends = range(total - scored + stride, total + 1, stride)
    fresh = torch.cat([stock(text[:, end - streaming.span : end], logits_to_keep=stride).logits for end in ends], 1)
    ours, theirs = (math.exp(torch.nn.functional.cross_entropy(x[0], text[0, -scored:])) for x in (streamed, fresh))
    print(f"  perplexity of the last {scored} tokens: {ours:.3f} streamed, {theirs:.3f} afresh")
    suite.at_most("cache bytes at the end over those after an eighth", used[-1] / used[0], 1)
    suite.at_most("perplexity over that of fresh windows", ours / theirs, 1.05)
