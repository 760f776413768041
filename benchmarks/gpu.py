"""The CUDA kernels beside SDPA's flash and cuDNN back ends and a device copy: `python -m benchmarks.gpu`.

Each case is checked against float64 attention, captured in a CUDA graph and replayed, so times leave out Python.
"""

import argparse
import functools
import json
import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import kvstore
from benchmarks.suite import Suite
from kvstore.bench.timing import Timing
from tests.support import reference
from tests.support.accuracy import INTEGER_RMS_ERROR, relative_rms

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
GROUP = HEADS // KV_HEADS
CHECKED_QUERIES = 32
PEERS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}

Call = Callable[[], torch.Tensor]


def replayed_ms(call: Call, rounds: int) -> list[float]:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return [events[index].elapsed_time(events[index + 1]) for index in range(rounds)]


class Workload:
    """`batch` sequences with the same unit-normal tokens, each in its own memory."""

    def __init__(self, suite: Suite, batch: int, length: int, queries: int, device: str = "cuda") -> None:
        self.suite, self.batch, self.length, self.queries, self.device = suite, batch, length, queries, device
        self.k, self.v = torch.randn(2, length, KV_HEADS, HEAD_DIM, dtype=torch.bfloat16, device=device)
        self.q = torch.randn(batch * queries, HEADS, HEAD_DIM, dtype=torch.bfloat16, device=device)
        self.bf16_bytes = 2 * batch * self.k.nbytes

    def time(self, name: str, call: Call, error: float | None = None) -> float:
        return self.suite.add(Timing.of(name, replayed_ms(call, self.suite.rounds or 30), error))

    def error(self, out: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> float:
        """Of the last queries of the first KV head."""
        rows = slice(-min(self.queries, CHECKED_QUERIES), None), slice(GROUP)
        with torch.device(self.device):
            error = relative_rms(out[rows], reference.attention(self.q[rows], k[:, :1], v[:, :1], **options)[0])
        assert error <= INTEGER_RMS_ERROR, f"a relative error of {error:.3g}"
        return error

    def ours(self, kv_dtype: str, sparse: kvstore.Sparse | None = None) -> float:
        options = {"kv_dtype": kv_dtype, "max_tokens": self.batch * self.length, "sparse": sparse}
        cache = kvstore.KVCache(1, KV_HEADS, HEAD_DIM, device=self.device, **options)
        seqs = [cache.new_sequence() for _ in range(self.batch)]
        for seq in seqs:
            cache.update(0, cache.extend([seq], [self.length]), self.k, self.v)
        step = cache.view(seqs, [self.queries] * self.batch)
        call = functools.partial(cache.attend, 0, step, self.q)
        chosen = {"visible": cache.select(0, step, self.q)[-1:, :1]} if sparse else {}
        error = self.error(call(), *cache.get(0, seqs[-1]), **chosen)
        return self.time(f"kvstore {kv_dtype}{' sparse' if sparse else ''}", call, error)

    def sdpa(self, name: str, folded: bool = False) -> float:
        """NaN where the back end refuses. `folded` passes a group's heads as rows, which suits decode."""
        k, v = (x.transpose(0, 1).expand(self.batch, -1, -1, -1).contiguous() for x in (self.k, self.v))
        q = self.q.view(self.batch, self.queries, HEADS, HEAD_DIM).transpose(1, 2).contiguous()
        q = q.view(self.batch, KV_HEADS, GROUP, HEAD_DIM) if folded else q
        label = f"SDPA {name}{', heads folded' if folded else ''}"
        call = functools.partial(
            scaled_dot_product_attention, q, k, v, is_causal=self.queries > 1, enable_gqa=not folded
        )
        try:
            with sdpa_kernel(PEERS[name]):
                out = call().reshape(self.batch, HEADS, self.queries, HEAD_DIM).transpose(1, 2).flatten(0, 1)
                return self.time(label, call, self.error(out, self.k, self.v))
        except RuntimeError as error:
            print(f"  {label} did not run: {str(error).splitlines()[0]}")
            return math.nan

    def copy(self) -> float:
        """Reads half of the cache's bytes and writes the other half."""
        source, target = torch.zeros(2, self.bf16_bytes // 2, dtype=torch.uint8, device=self.device)
        return self.time("device copy, as many bytes moved", lambda: target.copy_(source))


def decode(work: Workload) -> None:
    copy = work.copy()
    peers = [work.sdpa(name, folded) for name in PEERS for folded in (False, True)]
    ours = {kv_dtype: work.ours(kv_dtype) for kv_dtype in ("bf16", "f16", "q8_0", "q5_1", "q4_0", "rot4")}
    fastest = min((ms for ms in peers if not math.isnan(ms)), default=math.nan)
    work.suite.at_least("bf16 decode's share of copy bandwidth", copy / ours["bf16"], 0.85)
    work.suite.at_least("bf16 decode's speed over the fastest SDPA", fastest / ours["bf16"], 1)
    work.suite.at_least("rot4 decode's speed over bf16", ours["bf16"] / ours["rot4"], 2.5)


def sparse(work: Workload) -> None:
    speed = work.ours("bf16") / work.ours("bf16", kvstore.Sparse(min(4096, work.length // 2), dense_layers=0))
    work.suite.at_least("sparse decode's speed over dense", speed, 5)


def prefill(work: Workload) -> None:
    peers = {name: work.sdpa(name) for name in PEERS}
    ours = {kv_dtype: work.ours(kv_dtype) for kv_dtype in ("bf16", "q8_0", "rot4")}
    work.suite.at_least("bf16 prefill's speed over SDPA flash", peers["flash"] / ours["bf16"], 0.8)


# With each one's batch, length and queries.
SUITES = {decode: (8, 32_768, 1), sparse: (8, 131_072, 1), prefill: (1, 4096, 4096)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/gpu.json"))
    out = parser.parse_args().out
    if not (torch.cuda.is_available() and kvstore.info()["cuda"]):
        raise SystemExit("this benchmark needs a GPU, and kvstore built with nvcc")
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(machine)
    suites = []
    for run, shape in SUITES.items():
        print(f"{run.__name__}: batch {shape[0]}, {shape[1]} tokens, {HEADS} heads on {KV_HEADS} of {HEAD_DIM}")
        suites.append(Suite(run.__name__))
        run(Workload(suites[-1], *shape))
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps({**machine, "suites": [asdict(suite) for suite in suites]}, indent=1))


if __name__ == "__main__":
    main()
