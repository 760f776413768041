"""Plain decode and prefill, in every format."""

from functools import partial

import kvstore
from benchmarks import limit
from benchmarks.asserted import attend
from benchmarks.limit import READ
from benchmarks.peers import ggml, vllm
from benchmarks.suite import Suite, fastest
from kvstore.bench.workload import Shape, sdpa
from tests.support.accuracy import FORMATS, GGML_FORMATS, QUANTIZED_FORMATS, ROTATED_FORMATS

DECODE = Shape(32_768)
PREFILL = Shape(4096, queries=4096)


def decode(suite: Suite) -> None:
    """16-bit decode at 32,768 tokens, 32 heads on 8 of 128."""
    cases = limit.cases(DECODE)
    for name in ("bf16", "f16"):
        cases[f"kvstore {name}"] = partial(attend, DECODE, name)
        cases[f"SDPA {name}, enable_gqa"] = partial(sdpa, DECODE, name, folded=False)
        cases[f"SDPA {name}, folded heads"] = partial(sdpa, DECODE, name, folded=True)
        cases[f"ggml {name}"] = partial(ggml.decode, DECODE, name)
        cases[f"vLLM {name}"] = partial(vllm.attend, DECODE, name)
    cases["SDPA f32, folded heads"] = partial(sdpa, DECODE, "f32", folded=True)
    ms = suite.time(cases, rounds=15, case_seconds=2)
    share = 0.8 if kvstore.info()["cpu_isa"] == "avx512" else 0.65
    for name in ("bf16", "f16"):
        ours = ms[f"kvstore {name}"]
        suite.at_least(f"{name} share of the machine's limit", limit.longer_ms(ms) / ours, share)
        suite.at_most(f"{name} time over reading the cache", ours / ms[READ], 2.0)
        suite.at_least(f"{name} speed over the faster SDPA in {name}", fastest(ms, f"SDPA {name}") / ours, 2.2)
        for peer in ("SDPA", "ggml", "vLLM"):
            suite.judge(f"{name} speed over {peer} in its fastest dtype", fastest(ms, peer) / ours, ">", 1)


def formats(suite: Suite) -> None:
    """Quantized decode at 32,768 tokens, 32 heads on 8 of 128, with 128 exact tokens below 8 bits."""
    cases = {READ: partial(limit.read, DECODE.bf16_bytes), "kvstore bf16": partial(attend, DECODE, "bf16")}
    for name in QUANTIZED_FORMATS:
        cases[f"kvstore {name}"] = partial(attend, DECODE, name, exact_tokens=0 if name == "q8_0" else 128)
    cases |= {f"ggml {name}": partial(ggml.decode, DECODE, name) for name in GGML_FORMATS}
    ms = suite.time(cases, rounds=15, case_seconds=2)
    has_vnni = kvstore.info()["cpu_variant"].startswith("avx512_")
    targets = dict.fromkeys(("q4_0", *ROTATED_FORMATS), 2.1 if has_vnni else 1.7) | {"q8_0": 1.5 if has_vnni else 1.3}
    for name in QUANTIZED_FORMATS:
        suite.at_least(f"{name} speed over bf16", ms["kvstore bf16"] / ms[f"kvstore {name}"], targets.get(name, 1.0))
    for name in GGML_FORMATS:
        suite.at_least(f"{name} speed over ggml's {name}", ms[f"ggml {name}"] / ms[f"kvstore {name}"], 2.0)
    for name, bound in {"q8_0": 1.0, "q4_0": 0.75, "rot4": 0.75}.items():
        suite.at_most(f"{name} time over reading bf16", ms[f"kvstore {name}"] / ms[READ], bound)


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
    cases = {f"SDPA {name}": partial(sdpa, PREFILL, name, folded=False) for name in ("f32", "bf16")}
    cases["vLLM bf16"] = partial(vllm.attend, PREFILL, "bf16")
    cases |= {f"kvstore {name}": partial(attend, PREFILL, name, 1) for name in FORMATS}
    ms = suite.time(cases, rounds=3, cold=False, case_seconds=5)
    for name in ("f32", "bf16"):
        suite.at_least(f"{name} speed over SDPA in its faster dtype", fastest(ms, "SDPA") / ms[f"kvstore {name}"], 1)
    if kvstore.info()["cpu_variant"] == "avx512_bf16":
        suite.at_least("bf16 speed over SDPA, with bf16 dot products", ms["SDPA bf16"] / ms["kvstore bf16"], 2)
    suite.judge("bf16 speed over vLLM", ms["vLLM bf16"] / ms["kvstore bf16"], ">", 1)
    for name in ("f16", *QUANTIZED_FORMATS):
        suite.at_most(f"{name} time over bf16", ms[f"kvstore {name}"] / ms["kvstore bf16"], 1.25)
