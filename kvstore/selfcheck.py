"""Known-answer tests of the kernels on a device: `kvstore check`, and a short form before a GPU's first use."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from . import cuda
from .cache import KVCache
from .memory import HOST
from .merge import merge_states
from .sparse import Sparse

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
}
# Between them these use every instruction that the CUDA kernels spell out themselves.
SHORT_FORMATS = ("f16", "bf16", "q5_0", "rot4")
HEADS, KV_HEADS = 8, 2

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


def _filled(device: torch.device, tokens: torch.Tensor, **options: Any) -> tuple[KVCache, int]:
    """A cache whose one sequence has `tokens` [keys and values, length, kv_heads, head size]."""
    _, length, _, head_dim = tokens.shape
    cache = KVCache(1, KV_HEADS, head_dim, max_tokens=length + 32, device=device, **options)
    seq = cache.new_sequence()
    cache.update(0, cache.extend([seq], [length]), *tokens.to(device))
    return cache, seq


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Causal attention and its LSE, in float64 on the host."""
    k, v = (x.to(HOST, torch.float64).repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    scores = torch.einsum("qhc,khc->hqk", q.double(), k) * q.shape[-1] ** -0.5
    scores = scores + torch.full_like(scores[0], -torch.inf).triu(len(k) - len(q) + 1)
    return torch.einsum("hqk,khc->qhc", scores.softmax(-1), v), scores.logsumexp(-1).T


def _check_format(name: str, head_dim: int, device: torch.device) -> None:
    tokens = _normal(2, 200, KV_HEADS, head_dim, seed=1)
    cache, seq = _filled(device, tokens, kv_dtype=name)
    k, v = cache.get(0, seq)
    _require_close("what was stored", torch.stack([k, v]), tokens, STORAGE_ERRORS[name])
    if device != HOST:
        twin, twin_seq = _filled(HOST, tokens, kv_dtype=name)
        _require_close("what was stored, beside the CPU's,", torch.stack([k, v]), torch.stack(twin.get(0, twin_seq)), 0)

    dtype, bound = {"f32": (torch.float32, 1e-5), "f16": (torch.float16, 2e-3)}.get(name, (torch.bfloat16, 0.02))
    listed = torch.arange(0, 200, 3, dtype=torch.int32, device=device)
    for what, count, keys in (("decode", 1, None), ("prefill", 70, None), ("attention over a list", 1, listed)):
        q = _normal(count, HEADS, head_dim, seed=2).to(dtype)
        options: Any = {} if keys is None else {"visible": keys[None, None]}
        out, lse = cache.attend(0, cache.view([seq], [count]), q.to(device), return_lse=True, **options)
        expected, expected_lse = _attention(q, k, v) if keys is None else _attention(q, k[keys], v[keys])
        _require_close(what, out, expected, bound)
        _require_close(f"the LSE of {what}", lse, expected_lse, bound / 4)


def _check_retrieval(selector: str, device: torch.device) -> None:
    tokens, q = _normal(2, 640, KV_HEADS, 64, seed=3), _normal(1, HEADS, 64, seed=4)
    needles = 100 + 50 * torch.arange(HEADS, device=HOST)
    tokens[0, needles, torch.arange(HEADS, device=HOST) // (HEADS // KV_HEADS)] = 4 * q[0]
    sparse = Sparse(200, sink_tokens=4, local_tokens=32, selector=selector, dense_layers=0)
    cache, seq = _filled(device, tokens, kv_dtype="bf16", sparse=sparse)
    chosen = cache.select(0, cache.view([seq], [1]), q.to(device)).to(HOST)[0]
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


def report() -> int:
    """Check the CPU and every GPU, print the outcome for each, and return an exit status."""
    status = 0
    for device in [HOST, *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]:
        if device != HOST and (obstacle := cuda.obstacle(device)):
            print(f"{device}: not checked, as {obstacle}")
            continue
        try:
            wrong = list(failures(device))
        except RuntimeError as error:  # the short form has failed, or a kernel could not start
            wrong = [str(error)]
        print(f"{device}: {'FAILED' if wrong else f'all {len(checks(False))} checks passed'}")
        for failure in wrong:
            print(f"  {failure}")
        status |= bool(wrong)
    return status
