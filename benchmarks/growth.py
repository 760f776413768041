"""Time and peak memory of jobs of the usual size and of ten times that, on a tiny model, where bookkeeping shows."""

import copy
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import kvstore
from benchmarks.suite import Suite
from kvstore.hf import PagedCache, generate_batch
from tests.hf.models import build, patched, tokens

FACTOR = 10
MOST_GROWTH = 15  # a quadratic job would show 100
LEAST_MEGABYTES = 8  # a smaller peak is the allocator's noise

Job = Callable[[], Any]


def _rows(count: int) -> Job:
    model, prompts = patched("llama"), tokens(count, 40)
    cache = PagedCache(model).prefill(model, prompts[:, :32])
    return lambda: model.generate(prompts.flip(0), cache=copy.deepcopy(cache), max_new_tokens=4)


def _saved_rows(count: int) -> Job:
    model = patched("llama")
    cache = PagedCache(model).prefill(model, tokens(1000), progress=False)
    cache.batch_repeat_interleave(count)

    def job() -> PagedCache:
        with tempfile.TemporaryDirectory() as folder:
            cache.save(Path(folder, "saved"))
            return PagedCache.load(Path(folder, "saved"), model)

    return job


def _copies(count: int) -> Job:
    model, prompt = patched("llama"), tokens(1, 1000)
    cache = PagedCache(model).prefill(model, prompt[:, :-2], progress=False)
    return lambda: [model(prompt[:, -2:], cache=own) for own in [copy.deepcopy(cache) for _ in range(count)]]


def _requests(count: int) -> Job:
    model = patched("llama")
    prompts = [tokens(200).tolist() + tokens(20, seed=seed).tolist() for seed in range(count)]
    return lambda: generate_batch(model, prompts, 4, progress=False)


def _streamed_tokens(count: int) -> Job:
    model = patched("llama", streaming=kvstore.Streaming(128))
    return lambda: model.generate(tokens(1, count), max_new_tokens=4)


def _padded_tokens(count: int) -> Job:
    model, mask = patched("mistral"), torch.ones(2, count, dtype=torch.long)
    mask[0, 50:60] = 0
    return lambda: model.generate(tokens(2, count), attention_mask=mask, max_new_tokens=4)


def _new_tokens(count: int) -> Job:
    model = patched("mistral")
    return lambda: model.generate(tokens(1, 8), max_new_tokens=count).tolist()


def _entries(count: int) -> Job:
    """Half of them are evicted to the directory one by one, and the rest flushed."""

    def job() -> bool:
        with tempfile.TemporaryDirectory() as folder:
            prefixes = kvstore.PrefixCache(count * 16384, directory=folder, max_disk_bytes=1e10)
            generate_batch(patched("llama", prefix_cache=prefixes), tokens(count, 40).tolist(), 2, progress=False)
            return prefixes.flush()

    return job


def _chat(kv_dtype: str, turns: int) -> int:
    """The prefix cache's bytes after that many turns of 50 tokens."""
    prefixes, text = kvstore.PrefixCache(1e9), tokens(1, 500)
    model = kvstore.patch(build("llama", head_dim=64).bfloat16(), kv_dtype=kv_dtype, prefix_cache=prefixes)
    for turn in range(turns):
        text = torch.cat([text, tokens(1, 46, seed=turn)], 1)
        text = model.generate(text, attention_mask=torch.ones_like(text), max_new_tokens=4)
    return prefixes.stats().used_bytes


CHAT_FORMATS = ("bf16", "q8_0", "rot4")
JOBS = {
    "rows": (_rows, 64),
    "saved rows": (_saved_rows, 32),
    "copies": (_copies, 100),
    "requests": (_requests, 100),
    "streamed tokens": (_streamed_tokens, 8000),
    "padded tokens under a window": (_padded_tokens, 8000),
    "new tokens": (_new_tokens, 200),
    "entries of a directory": (_entries, 100),
    **{f"turns in {name}": (lambda turns, name=name: partial(_chat, name, turns), 20) for name in CHAT_FORMATS},
}


def _megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) / 1024


@torch.no_grad()
def _measure(name: str, count: int) -> tuple[float, float]:
    """Seconds at best, and megabytes at the first run's peak."""
    torch.set_num_threads(1)
    JOBS[name][0](64)()
    job, seconds = JOBS[name][0](count), []
    Path("/proc/self/clear_refs").write_text("5")
    before, peak = _megabytes("VmRSS:"), 0.0
    for _ in range(3):
        start = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - start)
        peak = peak or _megabytes("VmHWM:")
    return min(seconds), peak - before


@torch.no_grad()
def _resident_share(max_bytes: int) -> float:
    """The growth of the process over `max_bytes`, once a hybrid with states of 1 MB has filled that three times."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 16}
    model, prefixes = build("qwen3_5_text", **sizes), kvstore.PrefixCache(max_bytes)
    kvstore.patch(model).generate(tokens(1, 40), max_new_tokens=2)
    before = _megabytes("VmRSS:")
    kvstore.patch(model, prefix_cache=prefixes)
    for seed in range(3 * max_bytes >> 22):  # a request leaves four
        model.generate(tokens(1, 40, seed=seed), max_new_tokens=2)
    return (_megabytes("VmRSS:") - before) * 2**20 / max_bytes


def growth(suite: Suite) -> None:
    """Time and peak memory at 1 and 10 times the usual number of rows, copies, requests, tokens, files and turns."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
        for name in filter(suite.wants, JOBS):
            counts = [JOBS[name][1], JOBS[name][1] * FACTOR]
            (seconds, peak), (more_seconds, higher) = results = [processes.apply(_measure, (name, n)) for n in counts]
            for count, (own_seconds, megabytes) in zip(counts, results, strict=True):
                print(f"  {count:7,} {name}: {own_seconds:.3f} s, {megabytes:.0f} MB", flush=True)
            suite.at_most(f"{name}: growth of the time", more_seconds / seconds, MOST_GROWTH)
            suite.at_most(f"{name}: growth of the peak", higher / max(peak, LEAST_MEGABYTES), MOST_GROWTH)
        for turns in (20, 20 * FACTOR) if suite.wants("turns") else ():
            wide, narrow, four = (processes.apply(_chat, (name, turns)) for name in CHAT_FORMATS)
            print(f"  {turns} turns: rot4 takes {four / wide:.2f} of bf16's bytes")
            suite.at_most(f"{turns} turns: rot4's bytes over q8_0's", four / narrow, 1)
        for megabytes in (100, 100 * FACTOR) if suite.wants("hybrid") else ():
            share = processes.apply(_resident_share, (megabytes << 20,))
            suite.at_most(f"a hybrid's prefix cache of {megabytes} MB: resident memory over that", share, 1.25)
