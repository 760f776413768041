"""Plain decode and prefill, in every format."""

import dataclasses
from functools import partial

import torch

import kvstore
from benchmarks import machine, peers
from benchmarks.suite import Case, Suite
from benchmarks.workload import Filled, Shape, attend, matmul, read
from tests.accuracy import FORMATS, GGML_FORMATS, QUANTIZED_FORMATS

DECODE = Shape(32_768)
PREFILL = Shape(4096, queries=4096)


def limit_ms(shape: Shape, ms: dict[str, float], read_name: str = "read the bf16 cache") -> float:
    """The longer of reading the cache and doing the arithmetic at the rate of a float32 matrix product."""
    return max(ms["f32 matrix product"] * shape.decode_flops / machine.MATMUL_FLOPS, ms[read_name])


def decode(suite: Suite) -> None:
    """16-bit decode at 32,768 tokens, 32 heads on 8 of 128."""
    cases = {"read the bf16 cache": partial(read, DECODE.bf16_bytes), "f32 matrix product": matmul}
    for name in ("bf16", "f16"):
        cases[f"kvstore {name}"] = partial(attend, DECODE, name)
        cases[f"SDPA {name}, enable_gqa"] = partial(peers.sdpa, DECODE, name, folded=False)
        cases[f"SDPA {name}, folded heads"] = partial(peers.sdpa, DECODE, name, folded=True)
        cases[f"ggml {name}"] = partial(peers.ggml_decode, DECODE, name)
    ms = suite.time(cases, rounds=15)
    for name in ("bf16", "f16"):
        ours, sdpa = ms[f"kvstore {name}"], min(ms[f"SDPA {name}, enable_gqa"], ms[f"SDPA {name}, folded heads"])
        suite.at_most(f"{name} time over reading the cache", ours / ms["read the bf16 cache"], 2.0)
        suite.at_least(f"{name} speed over the faster SDPA", sdpa / ours, 2.2)
        suite.at_least(f"{name} speed over ggml", ms[f"ggml {name}"] / ours, 1.0)
        share = 0.8 if kvstore.info()["cpu_isa"].startswith("avx512") else 0.65
        suite.at_least(f"{name} share of the machine's limit", limit_ms(DECODE, ms) / ours, share)


def formats(suite: Suite) -> None:
    """Quantized decode at 32,768 tokens, 32 heads on 8 of 128."""
    cases = {"read the bf16 cache": partial(read, DECODE.bf16_bytes)}
    cases |= {f"kvstore {name}": partial(attend, DECODE, name) for name in ("bf16", *QUANTIZED_FORMATS)}
    cases |= {f"ggml {name}": partial(peers.ggml_decode, DECODE, name) for name in GGML_FORMATS}
    ms = suite.time(cases, rounds=15)
    for name in QUANTIZED_FORMATS:
        speed = ms["kvstore bf16"] / ms[f"kvstore {name}"]
        suite.at_least(f"{name} speed over bf16", speed, {"q8_0": 1.3, "q4_0": 1.7, "rot4": 1.7}.get(name, 1.0))
    for name in GGML_FORMATS:
        suite.at_least(f"{name} speed over ggml's {name}", ms[f"ggml {name}"] / ms[f"kvstore {name}"], 2.0)
    for name, bound in {"q8_0": 1.0, "q4_0": 0.75, "rot4": 0.75}.items():
        suite.at_most(f"{name} time over reading bf16", ms[f"kvstore {name}"] / ms["read the bf16 cache"], bound)


def pairs(suite: Suite) -> None:
    """Every pair of key and value formats, in decode at 32,768 tokens."""
    cases = {f"kvstore {k} keys, {v} values": partial(attend, DECODE, (k, v), 1) for k in FORMATS for v in FORMATS}
    ms = suite.time(cases, rounds=9)

    def ratio(k: str, v: str) -> float:
        return ms[f"kvstore {k} keys, {v} values"] / max(ms[f"kvstore {x} keys, {x} values"] for x in (k, v))

    for k in FORMATS:
        v = max((v for v in FORMATS if v != k), key=partial(ratio, k))
        suite.at_most(f"worst pair with {k} keys ({v} values), time over its slower format", ratio(k, v), 1.25)


def prefill(suite: Suite) -> None:
    """Causal prefill of 4,096 tokens, 32 heads on 8 of 128."""
    cases = {f"SDPA {name}": partial(peers.sdpa, PREFILL, name, folded=False) for name in ("f32", "bf16")}
    cases |= {f"kvstore {name}": partial(attend, PREFILL, name, 1) for name in FORMATS}
    ms = suite.time(cases, rounds=3, cold=False)
    for name in ("f32", "bf16"):
        suite.at_least(f"{name} speed over SDPA", ms[f"SDPA {name}"] / ms[f"kvstore {name}"], 0.8)
    for name in ("f16", *QUANTIZED_FORMATS):
        suite.at_most(f"{name} time over bf16", ms[f"kvstore {name}"] / ms["kvstore bf16"], 1.25)


def shapes(suite: Suite) -> None:
    """bf16 decode across head sizes, groups, batches and lengths."""
    variants = [Shape(32_768, heads=8 * group) for group in (1, 3, 7, 8)]
    variants += [dataclasses.replace(DECODE, head_dim=size) for size in (64, 256)]
    variants += [Shape(8192, heads=9, kv_heads=3, head_dim=64), Shape(8192, batch=16)]
    variants += [Shape(length) for length in (128, 1024, 8192, 131_072)]
    for shape in variants:
        label = f"{shape.batch} x {shape.length}, {shape.heads} on {shape.kv_heads} of {shape.head_dim}"
        cases = {
            f"read {label}": partial(read, shape.bf16_bytes),
            f"kvstore {label}": partial(attend, shape, "bf16"),
            f"SDPA {label}": partial(peers.sdpa, shape, "bf16", folded=True),
            f"ggml f16 {label}": partial(peers.ggml_decode, shape, "f16"),
        }
        ms = suite.time(cases | {"f32 matrix product": matmul}, rounds=5)
        ours, peer = ms[f"kvstore {label}"], min(ms[f"SDPA {label}"], ms[f"ggml f16 {label}"])
        suite.at_least(f"{label}: speed over the faster peer", peer / ours, 1.0)
        if shape.length >= 8192:
            suite.at_least(f"{label}: share of the limit", limit_ms(shape, ms, f"read {label}") / ours, 0.55)


def _on_threads(threads: int, case: Case) -> Case:
    def run(call: partial[object]) -> None:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        call()
        torch.set_num_threads(before)

    return Case([partial(run, call) for call in case.calls], case.error)


def _short_step() -> Case:
    layers = 32
    filled = Filled(Shape(127, heads=1, kv_heads=1, head_dim=64), layers=layers)
    cache, q, step = filled.cache, filled.q, filled.cache.extend(filled.seqs, [1])

    def run(layer: int) -> None:
        cache.update(layer, step, q, q)
        cache.attend(layer, step, q)

    return Case([partial(run, layer) for layer in range(layers)])


def overhead(suite: Suite) -> None:
    """The fixed cost of a layer, and one sequence with one KV head on two threads."""
    ms = suite.time({"kvstore update + attend, 128 tokens, 1 head": _short_step}, rounds=101, cold=False)
    suite.at_most("microseconds a layer", 1e3 * ms["kvstore update + attend, 128 tokens, 1 head"], 40)
    case = attend(Shape(262_144, heads=8, kv_heads=1), "bf16")
    ms = suite.time({f"kvstore one KV head, {n} threads": partial(_on_threads, n, case) for n in (1, 2)})
    speed = ms["kvstore one KV head, 1 threads"] / ms["kvstore one KV head, 2 threads"]
    suite.at_least("speed of two threads over one", speed, 1.8)
