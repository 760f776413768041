"""Decode at many shapes, each beside the machine's limit and every peer."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

from benchmarks import limit
from benchmarks.peers import ggml, vllm
from benchmarks.suite import Suite, fastest
from kvstore.bench.machine import MIB
from kvstore.bench.timing import Case
from kvstore.bench.workload import Shape, attend, sdpa

HEAD_DIMS, GROUPS, BATCHES = (64, 128, 256), (1, 3, 4, 7, 8), (1, 16)
PEERS = ("SDPA", "ggml", "vLLM")
LEAST_SHARE, FROM_TOKENS = 0.55, 8192
# A point has 8 KV heads, or fewer to stay within this. It keeps 2 if it can, as SDPA needs a head for each thread.
USUAL_BYTES, MOST_BYTES = 256 * MIB, 1024 * MIB
LARGEST_ERROR = 2**-8  # the most that rounding the output to bf16 can cause


def _shape(length: int, head_dim: int, group: int, batch: int) -> Shape:
    head_bytes = Shape(length, kv_heads=1, head_dim=head_dim, batch=batch).bf16_bytes
    least = 2 if batch == 1 and 2 * head_bytes <= MOST_BYTES else 1
    kv_heads = max(least, min(8, USUAL_BYTES // head_bytes))
    return Shape(length, heads=group * kv_heads, kv_heads=kv_heads, head_dim=head_dim, batch=batch)


def points() -> Iterator[Shape]:
    """Every head size meets every group and batch at the two cheapest lengths that have a target of their own.

    The other lengths have each group and each head size at least once. 16 sequences of a million would take 4 GiB or
    more for each contender, so that length has a batch of 1.
    """
    for turn, length in enumerate((128, 1024, 8192, 32_768, 131_072, 2**20)):
        if length in (128, FROM_TOKENS):
            for batch, head_dim, group in itertools.product(BATCHES, HEAD_DIMS, GROUPS):
                yield _shape(length, head_dim, group, batch)
            continue
        for index, group in enumerate(GROUPS, turn):
            shape = _shape(length, HEAD_DIMS[index % 3], group, BATCHES[index % 2])
            yield shape if shape.bf16_bytes <= MOST_BYTES else _shape(length, shape.head_dim, group, 1)


def _ours(shape: Shape) -> Case:
    case = attend(shape, "bf16")
    assert case.error <= LARGEST_ERROR, f"an error of {case.error:.2g} at {shape}"
    return case


def _time(suite: Suite, shape: Shape, label: str) -> dict[str, float]:
    cases = limit.cases(shape) | {
        "kvstore": partial(_ours, shape),
        "SDPA": partial(sdpa, shape, "bf16", folded=True),
        "ggml": partial(ggml.decode, shape, "f16"),
        "vLLM": partial(vllm.attend, shape, "bf16"),
    }
    ms = suite.time({f"{name}: {label}": build for name, build in cases.items()}, 7, case_seconds=0.4, show=False)
    return dict(zip(cases, ms.values(), strict=True))


def _judge_worst(suite: Suite, name: str, values: dict[str, float], relation: str, bound: float) -> None:
    worst = fastest(values, "")
    label = next((label for label, value in values.items() if value == worst), "no point")
    suite.judge(f"lowest {name}, at {label}", worst, relation, bound)


def shapes(suite: Suite) -> None:
    """bf16 decode across head sizes, groups, batches and lengths. Needs 6 GB of memory."""
    shares, speeds = {}, {peer: {} for peer in PEERS}
    columns = "".join(f"{f'over {peer}':>11}" for peer in PEERS)
    print(f"  {'batch x tokens, heads':<34}{'ms':>9}{'of limit':>10}{'':<12}{columns}")
    for shape in points():
        label = f"{shape.batch} x {shape.length}, {shape.heads} on {shape.kv_heads} of {shape.head_dim}"
        ms = _time(suite, shape, label)
        if math.isnan(ours := ms["kvstore"]):
            continue
        share, bound_by = (
            limit.longer_ms(ms) / ours,
            "memory" if ms[limit.READ] > ms[limit.ARITHMETIC] else "arithmetic",
        )
        if shape.length >= FROM_TOKENS:
            shares[label] = share
        for peer in PEERS:
            speeds[peer][label] = ms[peer] / ours
        ratios = "".join(f"{speeds[peer][label]:11.2f}" for peer in PEERS).replace("   nan", "absent")
        missed = shares.get(label, 1) < LEAST_SHARE or any(ms[peer] <= ours for peer in PEERS)
        print(f"  {label:<34}{ours:9.3f}{share:10.0%} {bound_by:<11}{ratios}{'  MISSED' * missed}", flush=True)
    _judge_worst(suite, f"share of the limit from {FROM_TOKENS:,} tokens up", shares, ">=", LEAST_SHARE)
    for peer in PEERS:
        _judge_worst(suite, f"speed over {peer}", speeds[peer], ">", 1)
