"""`kvstore bench`: decode, sparse decode and prefill beside torch's SDPA, on this machine's CPU."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

from kvstore.bench import machine
from kvstore.bench.timing import Case, Timing, measure
from kvstore.bench.workload import LARGEST_ERROR, Filled, Shape, arithmetic, attend, cold_bytes, read, sdpa
from kvstore.cache import KVCache
from kvstore.cli.arguments import at_least
from kvstore.retrieval.settings import Sparse

HELP = "time the CPU kernels beside torch's SDPA, within about a minute"
SPARSE = Sparse(4096, dense_layers=0)
ROUNDS = 31
CASE_SECONDS = 2.0  # after which a case sits out the remaining rounds; 15 cases then leave half a minute for set-up
SHORTEST_PREFILL, LONGEST_PREFILL = 256, 4096
PREFILL_ROUND_SECONDS = 8.0  # the default prefill is the longest whose cases should take this long together
READ, ARITHMETIC = "torch reading the bf16 bytes", "torch doing the arithmetic"
NOTES = """\
Times are medians, for one layer. A speed-up is over the fastest SDPA of its table.
The limit is the longer of reading the bytes and doing the arithmetic as a float32 matrix product.
An error is the relative RMS against float64, over the values that a case stores and reads.
It leaves out what quantizing or skipping keys costs a model."""

Builders = dict[str, Callable[[], Case]]


def _decode(shape: Shape) -> Builders:
    return {
        READ: lambda: read(shape.bf16_bytes, machine.torch_reader()),
        ARITHMETIC: partial(arithmetic, shape.decode_flops),
        "SDPA bf16, enable_gqa": partial(sdpa, shape, "bf16", folded=False),
        "SDPA bf16, folded heads": partial(sdpa, shape, "bf16", folded=True),
        **{f"kvstore {name}": partial(attend, shape, name) for name in ("bf16", "q8_0", "q4_0", "rot4")},
    }


def _sparse(shape: Shape) -> Builders:
    filled = Filled(shape, sparse=SPARSE)
    return {
        "SDPA bf16, folded heads": partial(sdpa, shape, "bf16", folded=True),
        "kvstore bf16": partial(filled.case, sparse=False),
        f"kvstore bf16, budget {SPARSE.budget:,}": partial(filled.case, sparse=SPARSE),
    }


def _prefill(shape: Shape) -> Builders:
    return {
        **{f"SDPA {name}": partial(sdpa, shape, name, folded=False) for name in ("f32", "bf16")},
        **{f"kvstore {name}": partial(attend, shape, name, 1) for name in ("bf16", "q8_0")},
    }


class Section(NamedTuple):
    title: str
    flag: str
    builders: Callable[[Shape], Builders]
    # Its peak memory, in bf16 caches and in float32 tensors of its queries.
    caches: float
    query_tensors: int


SECTIONS = {
    "decode": Section("decode", "--length", _decode, 7, 0),
    "sparse": Section("sparse decode", "--sparse-length", _sparse, 2.5, 0),
    "prefill": Section("causal prefill", "--prefill-length", _prefill, 5, 6),
}


def _require_memory(section: Section, shape: Shape) -> None:
    queries_bytes = shape.queries * shape.heads * shape.head_dim * 4
    data_bytes = section.caches * max(shape.bf16_bytes, cold_bytes()) + section.query_tensors * queries_bytes
    needed, available = data_bytes + machine.eviction_bytes(), machine.available_bytes()
    if available is not None and needed > available:
        raise ValueError(
            f"{section.title} at {shape.length:,} tokens needs about {needed / 1e9:.1f} GB of memory, but "
            f"{available / 1e9:.1f} GB are available: lower {section.flag}, or set it to 0 to leave that out"
        )


def _affordable_prefill(shape: Shape) -> Shape:
    """`shape`, or a shorter one: without bf16 instructions, a slow CPU can take minutes over SDPA's prefill."""
    length = SHORTEST_PREFILL
    while length < shape.length:
        trial = dataclasses.replace(shape, length=length, queries=length)
        timings = measure({name: build() for name, build in _prefill(trial).items()}, range(1), cold=False)
        if 4 * sum(timing.median_ms for timing in timings) / 1e3 > PREFILL_ROUND_SECONDS:
            return trial
        length *= 2
    return shape


def _time(section: Section, shape: Shape) -> list[Timing]:
    bar = partial(tqdm, leave=False, disable=None, bar_format="{desc} |{bar:30}| {n}/{total}")
    builders = section.builders(shape).items()
    cases = {name: build() for name, build in bar(builders, f"{section.title}: filling and checking")}
    rounds = bar(range(ROUNDS), f"{section.title}: timing")
    return measure(cases, rounds, cold=shape.queries == 1, case_seconds=CASE_SECONDS)


def _table(section: Section, shape: Shape, timings: list[Timing]) -> str:
    peer_ms = min(timing.median_ms for timing in timings if timing.name.startswith("SDPA"))
    lines = [f"{f'{section.title}, {shape.length:,} tokens':<34}{'ms':>10}{'speed-up':>10}{'error':>10}"]
    for timing in timings:
        error = "" if timing.error is None else f"{timing.error:10.1e}"
        lines.append(f"  {timing.name:<32}{timing.median_ms:10.3f}{peer_ms / timing.median_ms:10.2f}{error}")
    if READ in (ms := {timing.name: timing.median_ms for timing in timings}):
        lines.append(f"  kvstore bf16 runs at {max(ms[READ], ms[ARITHMETIC]) / ms['kvstore bf16']:.0%} of the limit")
    return "\n".join(lines)


def _shapes(arguments: argparse.Namespace) -> dict[str, Shape]:
    """Each section that was asked for. What is wrong with any is said before the first starts."""
    heads, kv_heads, head_dim = arguments.heads, arguments.kv_heads, arguments.head_dim
    if heads % kv_heads:
        raise ValueError(f"--heads is {heads}, but it must be a multiple of --kv-heads, which is {kv_heads}")
    KVCache(1, kv_heads, head_dim, kv_dtype="q8_0")  # refuses a head size that the formats cannot hold
    shape = partial(Shape, heads=heads, kv_heads=kv_heads, head_dim=head_dim)
    prefill = LONGEST_PREFILL if arguments.prefill_length is None else arguments.prefill_length
    asked = shape(arguments.length), shape(arguments.sparse_length), shape(prefill, prefill)
    shapes = {name: each for name, each in zip(SECTIONS, asked, strict=True) if each.length}
    if not shapes:
        raise ValueError("all three lengths are 0, which leaves nothing to time")
    for name, each in shapes.items():
        _require_memory(SECTIONS[name], each)
    return shapes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def number(flag: str, least: int, default: int | None, about: str) -> None:
        about += "" if default is None else f" (default: {default})"
        parser.add_argument(flag, type=at_least(least), default=default, metavar="N", help=about)

    number("--heads", 1, 32, "query heads")
    number("--kv-heads", 1, 8, "key and value heads")
    number("--head-dim", 1, 128, "channels of a head")
    number("--length", 0, 32_768, "tokens for decode; 0 leaves it out")
    number("--sparse-length", 0, 131_072, "tokens for sparse decode; 0 leaves it out")
    number("--prefill-length", 0, None, "tokens for prefill; 0 leaves it out (default: 4096, fewer on a slow CPU)")
    number("--threads", 1, None, "default: torch's")
    parser.add_argument("--json", action="store_true", help="print JSON, and the tables to standard error")


def run(arguments: argparse.Namespace) -> int:
    """Print the comparison, and return an exit status."""
    shapes = _shapes(arguments)
    if arguments.threads is not None:
        torch.set_num_threads(arguments.threads)
    setup = machine.description()
    say = partial(print, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    say("kvstore {version}, torch {torch}; {cpu}, {cpu_variant}, threads: {threads}".format(**setup))
    say(f"One sequence, {arguments.heads} heads on {arguments.kv_heads} of {arguments.head_dim} channels")

    record, wrong = {"machine": setup}, []
    for name, shape in shapes.items():
        if name == "prefill" and arguments.prefill_length is None:
            shape = _affordable_prefill(shape)
        timings = _time(SECTIONS[name], shape)
        say(f"\n{_table(SECTIONS[name], shape, timings)}")
        record[name] = {"shape": dataclasses.asdict(shape), "timings": [dataclasses.asdict(each) for each in timings]}
        ours = (each for each in timings if each.name.startswith("kvstore"))
        wrong += [f"{each.name} in {name}" for each in ours if each.error is None or not each.error <= LARGEST_ERROR]
    say(f"\n{NOTES}")
    if arguments.json:
        print(json.dumps(record, indent=1))
    if wrong:
        print(f"kvstore: error: wrong answers from {'; '.join(wrong)}: run `kvstore check`", file=sys.stderr)
    return int(bool(wrong))
