"""Peak resident memory, each case in a fresh process. Linux only."""

import multiprocessing
import re
from collections.abc import Callable
from pathlib import Path

import torch

import kvstore
from benchmarks.suite import Suite
from kvstore.bench.machine import MIB


def status_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def _peak_bytes(work: Callable[[], object]) -> int:
    """How far resident memory rises during `work`."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = status_bytes("VmRSS")
    work()
    return status_bytes("VmHWM") - before


def _feed(cache: kvstore.KVCache, layers: int, seq: int, k: torch.Tensor, steps: int) -> None:
    for _ in range(steps):
        step = cache.extend([seq], [len(k)])
        for layer in range(layers):
            cache.update(layer, step, k, k)
    cache.attend(0, cache.view([seq], [1]), k[:1])


def _growth() -> tuple[int, int]:
    layers, k = 16, torch.randn(256, 8, 128).bfloat16()
    cache = kvstore.KVCache(layers, 8, 128)
    return _peak_bytes(lambda: _feed(cache, layers, cache.new_sequence(), k, 128)), cache.stats().used_bytes


def _prefill(tokens: int) -> int:
    cache, k, q = kvstore.KVCache(1, 1, 128), torch.randn(tokens, 1, 128), torch.randn(tokens, 4, 128)
    step = cache.extend([cache.new_sequence()], [tokens])
    cache.update(0, step, k, k)
    return _peak_bytes(lambda: cache.attend(0, step, q))


def _window() -> int:
    cache, k = kvstore.KVCache(1, 8, 128, window=1024), torch.randn(256, 8, 128).bfloat16()
    seq = cache.new_sequence()
    _feed(cache, 1, seq, k, 64)
    return _peak_bytes(lambda: _feed(cache, 1, seq, k, 4096))


def _block_bytes(kv_dtype: str, sparse: kvstore.Sparse | None = None) -> int:
    return kvstore.KVCache(1, 8, 128, kv_dtype=kv_dtype, sparse=sparse).stats().block_bytes


def memory(suite: Suite) -> None:
    """Memory: growth to 2 GB, prefill, a window fed a million tokens, and bytes a block."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        peak, stored = fresh.apply(_growth)
        suite.at_most("growing to 2 GiB: peak MiB", peak / MIB, round((1.1 * stored + 64e6) / MIB))
        short, long = (fresh.apply(_prefill, (tokens,)) for tokens in (4096, 16_384))
        suite.at_most("prefill: peak at 16,384 tokens over that at 4,096 (4 is linear)", long / short, 4.4)
        suite.at_most("a window of 1,024 fed a million tokens: MiB gained", fresh.apply(_window) / MIB, 1)
    suite.at_least("bf16 bytes over rot4's", _block_bytes("bf16") / _block_bytes("rot4"), 3.2)
    with_summaries = _block_bytes("bf16", kvstore.Sparse(dense_layers=0))
    suite.at_most("bytes with the default summaries over bf16's", with_summaries / _block_bytes("bf16"), 1.08)
