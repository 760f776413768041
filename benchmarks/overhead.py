"""What is not the kernels' own work: the cost of a call, Python's bookkeeping, and sharing work among threads."""

import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import kvstore
from benchmarks import limit
from benchmarks.dense import DECODE
from benchmarks.suite import Suite
from kvstore.bench.timing import Case
from kvstore.bench.workload import Filled, Shape

TWO_THREADS_SPEED = 1.8


def _short_step(shape: Shape) -> Case:
    layers = 32
    filled = Filled(dataclasses.replace(shape, length=shape.length - 1), layers=layers)
    cache, q, step = filled.cache, filled.q, filled.cache.extend(filled.seqs, [1])
    k = q[:, : shape.kv_heads]

    def run(layer: int) -> None:
        cache.update(layer, step, k, k)
        cache.attend(layer, step, q)

    return Case([partial(run, layer) for layer in range(layers)])


def _short_drop_in(shape: Shape) -> Case:
    caches = torch.randn(32, 2, 1, shape.length, shape.kv_heads, shape.head_dim, dtype=torch.bfloat16)
    q = torch.randn(1, 1, shape.heads, shape.head_dim, dtype=torch.bfloat16)
    k, lengths = q[:, :, : shape.kv_heads], torch.tensor([shape.length - 1], dtype=torch.int32)
    run = partial(kvstore.flash_attn_with_kvcache, k=k, v=k, cache_seqlens=lengths, causal=True)
    return Case([partial(run, q, *layer) for layer in caches])


def _python_lines(call: Callable[[], object]) -> int:
    lines = 0

    def trace(_frame: Any, event: str, _argument: Any) -> Callable[..., Any]:
        nonlocal lines
        lines += event == "line"
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return lines


def _bookkeeping(length: int) -> dict[str, Callable[[], object]]:
    filled = Filled(Shape(length + 1, heads=1, kv_heads=1, head_dim=32), layers=1)  # so that no block is begun
    cache, (seq,) = filled.cache, filled.seqs
    grown = cache.fork(seq)
    cache.extend([grown], [1])
    return {"extend": partial(cache.extend, [grown], [1]), "fork": partial(cache.fork, seq)}


def overhead(suite: Suite) -> None:
    """The fixed cost of a layer, and the Python work of `extend` and `fork`."""
    # With one small head, the arithmetic is next to nothing and the time is all overhead.
    shapes = {"1 head of 64": Shape(128, heads=1, kv_heads=1, head_dim=64), "32 heads on 8 of 128": Shape(128)}
    cases = {f"kvstore update + attend, 128 tokens, {name}": partial(_short_step, x) for name, x in shapes.items()}
    cases |= {f"kvstore drop-in, 128 tokens, {name}": partial(_short_drop_in, x) for name, x in shapes.items()}
    ms = list(suite.time(cases, rounds=101, cold=False).values())
    suite.judge("microseconds of overhead a layer", 1e3 * ms[0], "<", 40)
    for name, own, drop_in in zip(shapes, ms[:2], ms[2:], strict=True):
        suite.at_most(f"{name}: the drop-in's time over KVCache's", drop_in / own, 1.2)

    calls = {length: _bookkeeping(length) for length in (1024, 2**20)}
    for name in ("extend", "fork"):
        short, long = (_python_lines(own[name]) for own in calls.values())
        suite.at_most(f"{name}: lines of Python run at 1,048,576 tokens, against those at 1,024", long, short)
        cases = {f"kvstore {name}, {length:,} tokens": partial(Case, [own[name]]) for length, own in calls.items()}
        suite.time(cases, cold=False)


def _on_threads(count: int, build: Callable[[], Case]) -> Case:
    def run(call: Callable[[], object]) -> None:
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        call()
        torch.set_num_threads(before)

    case = build()
    return dataclasses.replace(case, calls=[partial(run, call) for call in case.calls])


def threads(suite: Suite) -> None:
    """Two threads beside one, wherever the bandwidth of memory allows a gain."""
    one_head, sparse = Shape(262_144, heads=8, kv_heads=1), kvstore.Sparse(4096, dense_layers=0)
    workloads = {
        "decode, one KV head": partial(Filled, one_head),
        "decode, one KV head, q4_0": partial(Filled, one_head, "q4_0"),
        "decode": partial(Filled, DECODE),
        "decode, q8_0": partial(Filled, DECODE, "q8_0"),
        "decode, 16 sequences": partial(Filled, Shape(2048, batch=16)),
        "prefill, one KV head": partial(Filled, Shape(2048, queries=2048, heads=4, kv_heads=1), layers=1),
        "sparse decode": partial(Filled, Shape(131_072), sparse=sparse),
    }
    for name in filter(suite.wants, workloads):
        filled = workloads[name]()
        stats, options = filled.cache.stats(), {"sparse": sparse} if name.startswith("sparse") else {}
        case = filled.case(**options)
        cases = {f"kvstore {name}, threads: {n}": partial(_on_threads, n, lambda case=case: case) for n in (1, 2)}
        read_bytes = stats.used_bytes // filled.layers
        if not options:  # retrieval reads far too little for bandwidth to matter
            cases[f"read {name}, threads: 2"] = partial(_on_threads, 2, partial(limit.read, read_bytes))
        one, two, *reading = suite.time(cases, rounds=15).values()
        if reading and (allowed := one / reading[0]) < TWO_THREADS_SPEED:
            print(f"  {name}: two threads are {one / two:.2f} times as fast; bandwidth allows only {allowed:.2f}")
        else:
            suite.at_least(f"{name}: speed of two threads over one", one / two, TWO_THREADS_SPEED)
