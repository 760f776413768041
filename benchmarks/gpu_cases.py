"""Attention on a GPU. Each case is checked against float64 and replayed as a CUDA graph, so times leave out Python."""

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import kvstore
from benchmarks.peers import flashinfer
from benchmarks.suite import AbsentError, Suite
from kvstore.bench.timing import Timing
from tests.support import reference
from tests.support.accuracy import INTEGER_RMS_ERROR, relative_rms
from tests.support.retrieval import reading

CHECKED_QUERIES, CHECKED_HEADS = 32, 4
HEAVY_KEYS = 16
COLD_BYTES = 1 << 30  # of bf16 tokens over all layers: even in two bits they pass through any GPU's L2 cache
PEERS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}

Call = Callable[[], torch.Tensor]


def queued_ms(run: Callable[[], Any], rounds: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for event in events:
        run()
        event.record()
    torch.cuda.synchronize()
    return [events[index].elapsed_time(events[index + 1]) for index in range(rounds)]


def times_ms(calls: Sequence[Call], rounds: int, replayed: bool) -> list[float]:
    def run() -> None:
        for call in calls:
            call()

    run()
    if replayed:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
    return [ms / len(calls) for ms in queued_ms(graph.replay if replayed else run, rounds)]


class Workload:
    """`batch` sequences with the same unit-normal tokens, each in its own memory: 32 heads on 8 of 128, or latent."""

    def __init__(
        self, suite: Suite, batch: int, length: int, queries: int, latent_heads: int = 0, device: str = "cuda"
    ) -> None:
        self.suite, self.batch, self.length, self.queries, self.device = suite, batch, length, queries, device
        self.heads, self.kv_heads, self.head_dim = (latent_heads, 1, 576) if latent_heads else (32, 8, 128)
        self.shape: dict[str, Any] = {"v_head_dim": 512, "v_from_k": True} if latent_heads else {}
        self.k, self.v = torch.randn(2, length, self.kv_heads, self.head_dim, dtype=torch.bfloat16, device=device)
        self.q = torch.randn(batch * queries, self.heads, self.head_dim, dtype=torch.bfloat16, device=device)
        self.bf16_bytes = batch * self.k.nbytes * (1 if latent_heads else 2)
        self.layers = -(-COLD_BYTES // self.bf16_bytes) if queries == 1 else 1

    def plant_heavy_keys(self) -> None:
        """Give most of each head's attention to a few keys anywhere, as many as `refine` reads in a real model."""
        self.q[..., 0] = 4
        score = math.log(self.length) + 1
        self.k[torch.randperm(self.length)[:HEAVY_KEYS], :, 0] = score * self.head_dim**0.5 / 4

    def time(self, name: str, calls: Sequence[Call], error: float | None = None, replayed: bool | None = None) -> float:
        """Prompts run eagerly, as they do in a model."""
        replayed = self.queries == 1 if replayed is None else replayed
        return self.suite.add(
            Timing.of(name, times_ms(calls, self.suite.rounds or (20 if replayed else 8), replayed), error)
        )

    def error(self, out: torch.Tensor, k: torch.Tensor, v: torch.Tensor, queries: int = 0, **options: Any) -> float:
        """Of the last sequence's last `queries`, for the first KV head."""
        rows = slice(-min(queries or self.queries, CHECKED_QUERIES), None), slice(CHECKED_HEADS)
        with torch.device(self.device):
            error = relative_rms(out[rows], reference.attention(self.q[rows], k[:, :1], v[:, :1], **options)[0])
        assert error <= INTEGER_RMS_ERROR, f"a relative error of {error:.3g}"
        return error

    def filled(self, kv_dtype: str, **options: Any) -> tuple[kvstore.KVCache, list[int]]:
        sizes = {"kv_dtype": kv_dtype, "max_tokens": self.batch * (self.length + -self.length % 32), **self.shape}
        cache = kvstore.KVCache(self.layers, self.kv_heads, self.head_dim, device=self.device, **sizes, **options)
        seqs = [cache.new_sequence() for _ in range(self.batch)]
        for seq in seqs:
            step = cache.extend([seq], [self.length])
            for layer in range(self.layers):
                cache.update(layer, step, self.k, None if self.shape else self.v)
        return cache, seqs

    def ours(
        self, kv_dtype: str, counts: Sequence[int] = (), call: dict[str, Any] | None = None, **options: Any
    ) -> float:
        """`counts` are the last sequences' queries. `call` has options of `attend`, and the rest are the cache's."""
        (cache, seqs), call = self.filled(kv_dtype, **options), call or {}
        named = [f"{name}={value}" if type(value) is int else name for name, value in options.items()]
        label = ", ".join([f"kvstore {kv_dtype}", *named, *call, *[f"{sum(counts)} queries"] * bool(counts)])
        counts = counts or [self.queries] * self.batch
        step, q = cache.view(seqs[-len(counts) :], counts), self.q[-sum(counts) :]
        calls = [functools.partial(cache.attend, layer, step, q, **call) for layer in range(self.layers)]
        checked = call | reading(cache, 0, step, q) if cache.sparse and max(counts) == 1 else dict(call)
        if "visible" in checked:
            checked["visible"] = checked["visible"][-1:, :1]
        if "floors" in checked:
            checked["floors"] = checked["floors"][-1:, :CHECKED_HEADS]
        k, v = cache.get(0, seqs[-1])
        if "refine" in options:
            k, v = self.k, self.v
        elif latest := cache.exact_tokens:
            k[:4], v[:4], k[-latest:], v[-latest:] = self.k[:4], self.v[:4], self.k[-latest:], self.v[-latest:]
        return self.time(label, calls, self.error(calls[0](), k, v, counts[-1], **checked), max(counts) == 1)

    def sdpa(self, name: str, folded: bool = False) -> float:
        """NaN where the back end refuses. `folded` passes a group's heads as rows, which suits decode."""
        k, v = (x.transpose(0, 1).expand(self.layers, self.batch, -1, -1, -1).contiguous() for x in (self.k, self.v))
        q = self.q.view(self.batch, self.queries, self.heads, -1).transpose(1, 2).contiguous()
        q = q.view(self.batch, self.kv_heads, -1, self.head_dim) if folded else q
        label = f"SDPA {name}{', heads folded' if folded else ''}"
        attend = functools.partial(scaled_dot_product_attention, q, is_causal=self.queries > 1, enable_gqa=not folded)
        calls = [functools.partial(attend, *layer) for layer in zip(k, v, strict=True)]
        try:
            with sdpa_kernel(PEERS[name]):
                out = calls[0]().reshape(self.batch, self.heads, self.queries, -1).transpose(1, 2).flatten(0, 1)
                return self.time(label, calls, self.error(out, self.k, self.v))
        except RuntimeError as error:
            self.suite.note_absent(label, AbsentError(f"{label}: {str(error).splitlines()[0]}"))
            return math.nan

    def flashinfer(self, dtype: torch.dtype) -> float:
        """NaN where it is not installed, or cannot build its kernel."""
        label, (k, v) = f"FlashInfer {str(dtype).removeprefix('torch.')}", (self.k.to(dtype), self.v.to(dtype))
        try:
            if not importlib.util.find_spec("flashinfer"):
                raise RuntimeError("it is not installed")
            calls = flashinfer.decode_calls(self.q, k, v, self.layers)
            return self.time(label, calls, self.error(calls[0](), k.float(), v.float()))
        except RuntimeError as error:
            self.suite.note_absent(label, AbsentError(f"FlashInfer: {str(error).splitlines()[0]}"))
            return math.nan

    def copy(self) -> float:
        """Reads half of the cache's bytes and writes the other half."""
        halves = torch.zeros(self.layers, 2, self.bf16_bytes // 2, dtype=torch.uint8, device=self.device)
        return self.time("device copy, as many bytes moved", [functools.partial(a.copy_, b) for a, b in halves])
