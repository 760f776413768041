"""Known-answer tests of the kernels on a device: `kvstore check`, and a short form before a GPU's first use.

Even the short form starts every CUDA kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import _C
from ..errors import CacheFullError
from .formats import RowLayout
from .fused import FEWEST_PLANNED, Result, can_fuse, fused_attention, ragged_attention
from .lending import Lender
from .memory import DeviceMemory
from .merge import merge_states
from .operators import call

HOST = torch.device("cpu")
# For each format, above the relative RMS error of storing unit-normal values, and below that of one bit less.
STORAGE_ERRORS = {
    "f32": 0.0,
    "f16": 3e-4,
    "bf16": 2.5e-3,
    "q8_0": 8e-3,
    "q5_1": 0.05,
    "q5_0": 0.06,
    "q4_1": 0.10,
    "q4_0": 0.12,
    "rot4": 0.13,
    "rot3": 0.24,
    "rot2": 0.45,
}
# On a GPU, 128 has a kernel for each format, and each of the others one for all formats.
OTHER_HEAD_DIMS = (64, 80, 256, 512)
HEADS, KV_HEADS, BLOCK_SIZE = 8, 2, 32

Check = Callable[[torch.device], None]


class WrongAnswerError(RuntimeError):
    pass


def _require_close(what: str, actual: torch.Tensor, expected: torch.Tensor, bound: float) -> None:
    error = float((actual.to(HOST, torch.float64) - expected).norm() / expected.double().norm())
    if not error <= bound:
        raise WrongAnswerError(f"{what} has a relative error of {error:.3g}, above {bound:g}")


def _normal(*shape: int, seed: int) -> torch.Tensor:
    generator = torch.Generator(HOST).manual_seed(seed)  # the caller's random numbers stay as they were
    return torch.randn(shape, generator=generator, dtype=torch.float32, device=HOST)


class _Stored:
    """One sequence of `tokens` [keys and values, length, kv_heads, head size], in pools of its own."""

    def __init__(
        self, device: torch.device, tokens: torch.Tensor, format: str, selector: str = "", **options: Any
    ) -> None:
        _, self.length, _, self.head_dim = tokens.shape
        self.device, self.formats, blocks = device, (format, format), self.length // BLOCK_SIZE + 1
        self.table = self.ints(list(range(blocks))[::-1])[None]
        self.pools = []
        for layout in (RowLayout.of(format, self.head_dim, keys=keys) for keys in (True, False)):
            quantized = layout.dtype == torch.uint8
            shape = (KV_HEADS, layout.head_bytes(BLOCK_SIZE)) if quantized else (BLOCK_SIZE, KV_HEADS, self.head_dim)
            self.pools.append(torch.zeros(blocks, *shape, dtype=layout.dtype, device=device))
        self.summaries = None
        if selector:
            size_bytes = _C.summary_bytes(selector, 4, self.head_dim, BLOCK_SIZE)
            self.summaries = torch.zeros(blocks, KV_HEADS, size_bytes, dtype=torch.uint8, device=device)
        stored = *self.pools, *tokens.to(device), *self.step(self.length), *self.formats
        call(torch.ops.kvstore.update, *stored, summaries=self.summaries, selector=selector, **options)

    def ints(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=HOST).to(self.device)

    def step(self, tokens: int) -> tuple[torch.Tensor, ...]:
        return self.table, self.ints([self.length]), self.ints([0, tokens])

    def get(self) -> torch.Tensor:
        sizes = *self.formats, self.head_dim, self.head_dim
        return torch.stack(call(torch.ops.kvstore.get, *self.pools, *self.step(0)[:2], 0, 0, self.length, *sizes))


def _attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float = 0.0, window: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Causal attention and its LSE, in float64 on the host."""
    k, v = (x.to(HOST, torch.float64).repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    scores = torch.einsum("qhc,khc->hqk", q.double(), k) * (scale or q.shape[-1] ** -0.5)
    hidden = torch.full_like(scores[0], -torch.inf)
    scores = scores + hidden.triu(len(k) - len(q) + 1) + hidden.tril(len(k) - len(q) - (window or len(k)))
    return torch.einsum("hqk,khc->qhc", scores.softmax(-1), v), scores.logsumexp(-1).T


def _require_attention(result: Result, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, window: int = 0) -> None:
    """In 16 bits. `q` may be only the last of the queries."""
    for what, actual, expected in zip(("the output", "the LSE"), result, _attention(q, k, v, 0, window), strict=True):
        _require_close(what, actual[-len(q) :], expected, 0.01)


def _check_format(name: str, head_dim: int, device: torch.device) -> None:
    tokens = _normal(2, 200, KV_HEADS, head_dim, seed=1)
    stored = _Stored(device, tokens, name)
    k, v = both = stored.get()
    _require_close("what was stored", both, tokens, STORAGE_ERRORS[name])
    if device != HOST:
        _require_close("what was stored, beside the CPU's,", both, _Stored(HOST, tokens, name).get(), 0)

    dtype, bound = {"f32": (torch.float32, 1e-5), "f16": (torch.float16, 2e-3)}.get(name, (torch.bfloat16, 0.02))
    listed = torch.arange(0, 200, 3, dtype=torch.int32, device=device)
    cases = ("decode", 1, None), ("speculation", 4, None), ("prefill", 70, None), ("attention over a list", 1, listed)
    for what, count, keys in cases:
        q = _normal(count, HEADS, head_dim, seed=2).to(dtype)
        arguments = q.to(device), *stored.pools, *stored.step(count), name, name, head_dim
        out, lse = call(torch.ops.kvstore.attend, *arguments, visible=None if keys is None else keys[None, None])
        expected, expected_lse = _attention(q, k, v) if keys is None else _attention(q, k[keys], v[keys])
        _require_close(what, out, expected, bound)
        _require_close(f"the LSE of {what}", lse, expected_lse, bound / 4)


def _check_few_queries(device: torch.device) -> None:
    tokens, q = _normal(2, 600, KV_HEADS, 32, seed=16).bfloat16(), _normal(70, HEADS, 32, seed=17).bfloat16()
    stored = _Stored(device, tokens, "bf16")
    _require_attention(call(torch.ops.kvstore.attend, q.to(device), *stored.pools, *stored.step(70)), q, *tokens)


def _check_exact_tokens(head_dim: int, device: torch.device) -> None:
    tokens, q = _normal(2, 200, KV_HEADS, head_dim, seed=7), _normal(1, HEADS, head_dim, seed=8).bfloat16()
    blank = _Stored(device, torch.zeros_like(tokens), "f16")
    copies = {"exact_k_pool": blank.pools[0], "exact_v_pool": blank.pools[1], "exact_table": blank.table}
    copies["exact_bounds"] = blank.ints([4, 0, 0])[None]
    stored = _Stored(device, tokens, "rot2", "", **copies)
    read = stored.get().to(HOST)
    read[:, :4], read[:, -100:] = tokens[:, :4], tokens[:, -100:]
    arguments = q.to(device), *stored.pools, *stored.step(1), *stored.formats, head_dim
    out, _ = call(torch.ops.kvstore.attend, *arguments, **copies, exact_tokens=stored.ints([100]))
    _require_close("decode", out, _attention(q, *read)[0], 0.02)


def _check_refine(name: str, head_dim: int, device: torch.device) -> None:
    tokens, q = _normal(2, 1000, KV_HEADS, head_dim, seed=22), _normal(1, HEADS, head_dim, seed=23).bfloat16()
    heads, toward = torch.arange(HEADS, device=HOST), q[0].float() / q[0].float().square().sum(-1, keepdim=True)
    for first in (50, 700):  # two keys for each head, which share nearly all its attention
        tokens[0, first + 30 * heads, heads // (HEADS // KV_HEADS)] = 12 * head_dim**0.5 * toward
    tokens = tokens.bfloat16()
    pools = _Stored(device, torch.zeros_like(tokens), "bf16").pools
    originals = {"exact_k_pool": pools[0], "exact_v_pool": pools[1]}
    stored = _Stored(device, tokens, name, "", **originals)
    arguments = q.to(device), *stored.pools, *stored.step(1), name, name, head_dim
    exact = {"exact_bounds": stored.ints([4, 0, 0])[None], "exact_tokens": stored.ints([16])}
    _require_attention(call(torch.ops.kvstore.attend, *arguments, **originals, **exact, refine=1 / 128), q, *tokens)


def _check_sparse_prefill(device: torch.device) -> None:
    tokens, q = _normal(2, 640, KV_HEADS, 64, seed=9), _normal(64, HEADS, 64, seed=10) / 4 + 1
    tokens[0, 64:192] -= 2  # two tiles that no query wants
    stored = _Stored(device, tokens, "f32")
    arguments = stored.ints([640]), 0.999, 4, 64, 0, q.to(device), *stored.pools, *stored.step(64)
    out, _, skipped, _ = call(torch.ops.kvstore._prefill, *arguments)
    _require_close("the output", out, _attention(q, *tokens)[0], 1e-3)
    if (counts := skipped.to(HOST).flatten().tolist()) != [2] * KV_HEADS:
        raise WrongAnswerError(f"the KV heads skipped {counts} tiles, and not 2 each")


def _check_importance(device: torch.device) -> None:
    tokens, q = _normal(2, 100, KV_HEADS, 64, seed=11), _normal(1, HEADS, 64, seed=12)
    stored, mass = _Stored(device, tokens, "f32"), torch.zeros(1, HEADS, 100, dtype=torch.float32, device=device)
    lse = _attention(q, *tokens)[1].float().contiguous()
    call(torch.ops.kvstore._mass, mass, q.to(device), stored.pools[0], lse.to(device), *stored.step(1))
    k = tokens[0].double().repeat_interleave(HEADS // KV_HEADS, 1)
    _require_close("the keys' mass", mass[0], (torch.einsum("hc,khc->hk", q[0].double(), k) / 8).softmax(-1), 1e-4)


def _check_anchors(device: torch.device) -> None:
    tokens = _normal(2, 2 * BLOCK_SIZE, KV_HEADS, 64, seed=13)
    stored = _Stored(device, tokens, "f32", "mean")
    assert stored.summaries is not None
    arguments = stored.pools[0], stored.summaries.zero_(), stored.table[:, :2], stored.step(0)[1], "mean", 4, "f32", 64
    call(torch.ops.kvstore._summarize, *arguments)
    means = tokens[0].double().unflatten(0, (2, 1, -1)).mean(2)
    _require_close("the blocks' means", call(torch.ops.kvstore._anchors, *arguments), means, 1e-5)


def _check_fused(queries: int, keys: int, head_dim: int, window: int, device: torch.device) -> None:
    tokens, q = (
        _normal(2, keys, KV_HEADS, head_dim, seed=14).bfloat16(),
        _normal(queries, HEADS, head_dim, seed=15).bfloat16(),
    )
    if can_fuse(there := q.to(device), head_dim, scale := head_dim**-0.5):
        k, v = tokens.to(device)
        _require_attention(fused_attention(there, k, v, True, scale, window), q[-64:], tokens[0], tokens[1], window)


def _check_ragged(device: torch.device) -> None:
    """The first sequence has 70 of its 96 keys, and 30 queries. The second has the rest."""
    tokens, q = _normal(2, 200, KV_HEADS, 64, seed=18).bfloat16(), _normal(80, HEADS, 64, seed=19).bfloat16()
    if can_fuse(there := q.to(device), 64, 1 / 8):
        bounds = torch.tensor([[0, 30, 80], [0, 96, 200], [70, 104, 0]], dtype=torch.int32, device=HOST)
        k, v = tokens.to(device)
        out, lse = ragged_attention(there, k, v, bounds.to(device), (50, 104), 1 / 8, 60)
        _require_attention((out[:30], lse[:30]), q[:30], tokens[0, :70], tokens[1, :70], 60)
        _require_attention((out, lse), q[30:], tokens[0, 96:], tokens[1, 96:], 60)


def _check_memory(pinned: bool, device: torch.device) -> None:
    """A pool's memory grows around its tokens, which the kernels then read where they lie."""
    tokens, q = _normal(2, 100, KV_HEADS, 128, seed=20).bfloat16(), _normal(1, HEADS, 128, seed=21).bfloat16()
    stored = _Stored(device, tokens, "bf16")
    (blocks, *shape), block_bytes = stored.pools[0].shape, stored.pools[0][0].nbytes
    memory = DeviceMemory([block_bytes] * 2 + [16], device, [pinned, pinned, False])

    def pools(count: int) -> list[torch.Tensor]:
        return [region.view(torch.bfloat16).view(-1, *shape) for region in memory.resize(count, count)[:2]]

    for pool, own in zip(pools(blocks), stored.pools, strict=True):
        pool.copy_(own)
    if any(pool[blocks:].any() for pool in pools(300)):  # past the first page
        raise WrongAnswerError("new blocks do not hold zeros")
    lent = Lender(device).gather(pools(blocks), [stored.ints(list(range(blocks)))], pinned)
    for read in (pools(blocks), lent):
        _require_attention(call(torch.ops.kvstore.attend, q.to(device), *read, *stored.step(1)), q, *tokens)


def _check_retrieval(selector: str, head_dim: int, device: torch.device) -> None:
    tokens, q = _normal(2, 4096, KV_HEADS, head_dim, seed=3), _normal(1, HEADS, head_dim, seed=4).bfloat16()
    needles = 100 + 50 * torch.arange(HEADS, device=HOST)
    tokens[0, needles, torch.arange(HEADS, device=HOST) // (HEADS // KV_HEADS)] = 4 * q[0].float()
    tokens[0, 128:160, :, 0] *= 30  # a wide channel, for which these keys and their needle get no sketch

    def retrieve(where: torch.device) -> list[torch.Tensor]:
        stored = _Stored(where, tokens, "bf16", selector)
        arguments = stored.summaries, selector, KV_HEADS, 420, 420, q.to(where), *stored.pools, *stored.step(1)
        results = call(torch.ops.kvstore._retrieve, *arguments, scale=0.01, keep_sink=4, keep_local=32)
        return [result.to(HOST)[0] for result in results[:3]]

    out, _, chosen = retrieve(device)
    found = (chosen[:, None] == needles.view(KV_HEADS, -1, 1)).any(-1)
    if not found.all():
        raise WrongAnswerError(f"select found {int(found.sum())} of the {HEADS} keys that match a query")
    if (fewest := int((chosen >= 0).sum(-1).min())) <= 420 - BLOCK_SIZE:
        raise WrongAnswerError(f"select chose {fewest} keys under a budget of 420")
    if device != HOST and (shared := (chosen[..., None] == retrieve(HOST)[2][:, None]).any(-1).float().mean()) < 0.8:
        raise WrongAnswerError(f"select chose only {float(shared):.0%} of the CPU's keys")
    k, v = tokens.bfloat16()[:, chosen[0][chosen[0] >= 0].unique()]
    expected = _attention(q, k, v, scale=0.01)[0]
    _require_close("attention over the chosen keys", out[: HEADS // KV_HEADS], expected[0, : HEADS // KV_HEADS], 0.02)


def _check_compensation(head_dim: int, device: torch.device) -> None:
    """Attention is nearly flat, so the keys that are read hold a tenth of the mass."""
    tokens, q = _normal(2, 4096, KV_HEADS, head_dim, seed=24), _normal(1, HEADS, head_dim, seed=25).bfloat16()
    stored = _Stored(device, tokens, "bf16", "sketch")
    arguments = stored.summaries, "sketch", KV_HEADS, 420, 420, q.to(device), *stored.pools, *stored.step(1)
    lse = call(torch.ops.kvstore._retrieve, *arguments, scale=0.01, keep_sink=4, keep_local=32, compensate=True)[1]
    _require_close("the LSE", lse, _attention(q, tokens[0], tokens[1], scale=0.01)[1], 0.005)


def _check_count(device: torch.device) -> None:
    chosen = torch.tensor([[[0, 5, 9], [4, -1, -1]]], dtype=torch.int32, device=HOST)
    counts = torch.ones(2, dtype=torch.float64, device=device)
    call(torch.ops.kvstore._count, counts, chosen.to(device), 10 * counts[:1])
    _require_close("the counts", counts, torch.tensor([3.0, 11.0], device=HOST), 0)


def _check_merge(device: torch.device) -> None:
    outs, lses = _normal(3, 5, HEADS, 40, seed=5), _normal(3, 5, HEADS, seed=6)
    out, lse = merge_states(outs.to(device), lses.to(device))
    _require_close("the merged output", out, (lses.double().softmax(0)[..., None] * outs).sum(0), 1e-5)
    _require_close("the merged LSE", lse, lses.double().logsumexp(0), 1e-5)


# Not in the short form: it is run when a GPU first gets such a pool.
PINNED: dict[str, Check] = {"a pool in pinned memory": partial(_check_memory, True)}


def checks(short: bool, gpu: bool) -> dict[str, Check]:
    """By name: those for the CUDA kernels, or for the CPU's."""
    found: dict[str, Check] = {}
    for head_dim in (128, *OTHER_HEAD_DIMS):
        for name in ("rot4",) if short and head_dim != 128 else STORAGE_ERRORS:
            found[f"{name} at head size {head_dim}"] = partial(_check_format, name, head_dim)
    for head_dim in (128, 80):
        found[f"exact tokens at head size {head_dim}"] = partial(_check_exact_tokens, head_dim)
    for name, head_dim in (*((name, 128) for name in STORAGE_ERRORS if "f" not in name), ("rot4", 64)):
        found[f"refined {name} at head size {head_dim}"] = partial(_check_refine, name, head_dim)
    for selector, head_dim in (("sketch", 128), ("sketch", 64), ("minmax", 64)):
        found[f"retrieval by {selector} at head size {head_dim}"] = partial(_check_retrieval, selector, head_dim)
    for head_dim in (128, 64):
        found[f"compensation at head size {head_dim}"] = partial(_check_compensation, head_dim)
    found["a few queries after many keys"] = _check_few_queries
    found["counting the keys read"] = _check_count
    found |= {"importance": _check_importance, "anchors": _check_anchors, "merge": _check_merge}
    if not gpu:
        return found | {"sparse prefill": _check_sparse_prefill}
    return found | {
        "torch's attention for a long prompt": partial(_check_fused, FEWEST_PLANNED, FEWEST_PLANNED, 64, 0),
        "torch's attention with a window, at head size 20": partial(_check_fused, 64, 150, 20, 50),
        "torch's attention for ragged prompts": _check_ragged,
        "a pool that grows": partial(_check_memory, False),
        **({} if short else PINNED),
    }


def fault_of(check: Check, device: torch.device) -> str | None:
    """What went wrong, if anything did. A full GPU says nothing about the kernels, so that is raised."""
    try:
        check(device)
    except (torch.OutOfMemoryError, CacheFullError):
        raise
    except RuntimeError as error:  # a wrong answer, or a kernel that could not run
        return str(error)
    return None


def require_right_answers(device: torch.device, named: dict[str, Check]) -> None:
    if wrong := [f"{name}: {fault}" for name, check in named.items() if (fault := fault_of(check, device))]:
        raise WrongAnswerError(
            f"kvstore's kernels give wrong answers on {device}, so it will not use them ({'; '.join(wrong)})"
        )
