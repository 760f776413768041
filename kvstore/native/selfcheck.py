"""Known-answer tests of the kernels on a device: `kvstore check`, and a short form before a GPU's first use."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from .. import _C
from .formats import RowLayout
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
# Between them these use every instruction that the CUDA kernels spell out themselves.
SHORT_FORMATS = ("f16", "bf16", "q5_0", "rot4")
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

    def __init__(self, device: torch.device, tokens: torch.Tensor, format: str, selector: str = "") -> None:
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
        call(torch.ops.kvstore.update, *stored, summaries=self.summaries, selector=selector)

    def ints(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=HOST).to(self.device)

    def step(self, tokens: int) -> tuple[torch.Tensor, ...]:
        return self.table, self.ints([self.length]), self.ints([0, tokens])

    def get(self) -> torch.Tensor:
        sizes = *self.formats, self.head_dim, self.head_dim
        return torch.stack(call(torch.ops.kvstore.get, *self.pools, *self.step(0)[:2], 0, 0, self.length, *sizes))


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Causal attention and its LSE, in float64 on the host."""
    k, v = (x.to(HOST, torch.float64).repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    scores = torch.einsum("qhc,khc->hqk", q.double(), k) * q.shape[-1] ** -0.5
    scores = scores + torch.full_like(scores[0], -torch.inf).triu(len(k) - len(q) + 1)
    return torch.einsum("hqk,khc->qhc", scores.softmax(-1), v), scores.logsumexp(-1).T


def _check_format(name: str, head_dim: int, device: torch.device) -> None:
    tokens = _normal(2, 200, KV_HEADS, head_dim, seed=1)
    stored = _Stored(device, tokens, name)
    k, v = both = stored.get()
    _require_close("what was stored", both, tokens, STORAGE_ERRORS[name])
    if device != HOST:
        _require_close("what was stored, beside the CPU's,", both, _Stored(HOST, tokens, name).get(), 0)

    dtype, bound = {"f32": (torch.float32, 1e-5), "f16": (torch.float16, 2e-3)}.get(name, (torch.bfloat16, 0.02))
    listed = torch.arange(0, 200, 3, dtype=torch.int32, device=device)
    for what, count, keys in (("decode", 1, None), ("prefill", 70, None), ("attention over a list", 1, listed)):
        q = _normal(count, HEADS, head_dim, seed=2).to(dtype)
        arguments = q.to(device), *stored.pools, *stored.step(count), name, name, head_dim
        out, lse = call(torch.ops.kvstore.attend, *arguments, visible=None if keys is None else keys[None, None])
        expected, expected_lse = _attention(q, k, v) if keys is None else _attention(q, k[keys], v[keys])
        _require_close(what, out, expected, bound)
        _require_close(f"the LSE of {what}", lse, expected_lse, bound / 4)


def _check_retrieval(selector: str, device: torch.device) -> None:
    tokens, q = _normal(2, 640, KV_HEADS, 64, seed=3), _normal(1, HEADS, 64, seed=4)
    needles = 100 + 50 * torch.arange(HEADS, device=HOST)
    tokens[0, needles, torch.arange(HEADS, device=HOST) // (HEADS // KV_HEADS)] = 4 * q[0]
    stored = _Stored(device, tokens, "bf16", selector)
    arguments = q.to(device), stored.pools[0], stored.summaries, *stored.step(1), selector, KV_HEADS, 200, 200
    chosen = call(torch.ops.kvstore.select, *arguments, keep_sink=4, keep_local=32).to(HOST)[0]
    found = (chosen[:, None] == needles.view(KV_HEADS, -1, 1)).any(-1)
    if not found.all() or (chosen >= 0).sum(-1).max() > 200:
        raise WrongAnswerError(f"select found {int(found.sum())} of the {HEADS} keys that match a query")


def _check_merge(device: torch.device) -> None:
    outs, lses = _normal(3, 5, HEADS, 40, seed=5), _normal(3, 5, HEADS, seed=6)
    out, lse = merge_states(outs.to(device), lses.to(device))
    _require_close("the merged output", out, (lses.double().softmax(0)[..., None] * outs).sum(0), 1e-5)
    _require_close("the merged LSE", lse, lses.double().logsumexp(0), 1e-5)


def checks(short: bool) -> dict[str, Check]:
    found: dict[str, Check] = {}
    for head_dim in (64,) if short else (128, 80, 256):
        for name in SHORT_FORMATS if short else STORAGE_ERRORS:
            found[f"{name} at head size {head_dim}"] = partial(_check_format, name, head_dim)
    for selector in ("sketch",) if short else ("sketch", "minmax"):
        found[f"retrieval by {selector}"] = partial(_check_retrieval, selector)
    return found if short else {**found, "merge": _check_merge}


def failures(device: torch.device, short: bool = False) -> Iterator[str]:
    for name, check in checks(short).items():
        try:
            check(device)
        except WrongAnswerError as error:
            yield f"{name}: {error}"


def require_right_answers(device: torch.device) -> None:
    wrong = list(failures(device, short=True))
    if wrong:
        raise WrongAnswerError(
            f"kvstore's kernels give wrong answers on {device}, so it will not use them ({'; '.join(wrong)})"
        )
