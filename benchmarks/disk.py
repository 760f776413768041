"""A sparse cache in a mapped file, beside the same cache in memory. Linux only; TMPDIR chooses the disk."""

import mmap
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

import kvstore
from benchmarks.footprint import status_bytes
from benchmarks.suite import Suite
from kvstore.bench.machine import MIB
from kvstore.bench.timing import Timing
from kvstore.bench.workload import Shape
from kvstore.blocks.disk import FileMemory

SHAPE = Shape(2**20)


class Run(NamedTuple):
    outputs: list[bytes]
    step_ms: dict[str, list[float]]
    stored_bytes: int
    anonymous_bytes: int
    cold_read_bytes: float  # by a step


def read_bytes() -> int:
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["read_bytes"])


def drop_pages(file: FileMemory) -> None:
    """Evict this file from memory, and nothing else."""
    file._map.madvise(mmap.MADV_DONTNEED)
    os.fsync(file._descriptor)
    os.posix_fadvise(file._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _decode(directory: str | None, rounds: int, threads: int) -> Run:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    before = status_bytes("RssAnon")
    sparse = kvstore.Sparse(4096, dense_layers=0)
    cache = kvstore.KVCache(1, SHAPE.kv_heads, SHAPE.head_dim, sparse=sparse, offload=directory)
    seq, outputs = cache.new_sequence(), []
    for k, v in SHAPE.chunks():
        cache.update(0, cache.extend([seq], [len(k)]), k, v)
    if directory is not None:
        os.fsync(cache.pool._file._descriptor)  # or writing the prompt back would compete with the timed steps

    def step_ms() -> float:
        """Each step has a new query, and so reads other keys."""
        q, k, v = (torch.randn(1, heads, SHAPE.head_dim).bfloat16() for heads in (SHAPE.heads, *[SHAPE.kv_heads] * 2))
        start = time.perf_counter()
        step = cache.extend([seq], [1])
        cache.update(0, step, k, v)
        out = cache.attend(0, step, q)
        elapsed = time.perf_counter() - start
        outputs.append(out.float().numpy().tobytes())
        return elapsed * 1e3

    times = {"warm": [step_ms() for _ in range(rounds)], "cold": []}
    read_before = read_bytes()
    for _ in range(rounds):
        if directory is not None:
            drop_pages(cache.pool._file)
        times["cold"].append(step_ms())
    anonymous = status_bytes("RssAnon") - before
    return Run(outputs, times, cache.stats().used_bytes, anonymous, (read_bytes() - read_before) / rounds)


def disk(suite: Suite) -> None:
    """Sparse decode of 1,048,576 tokens from a file, warm and with its pages dropped. Needs 5 GB of disk."""
    settings = suite.rounds or 7, torch.get_num_threads()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        in_memory = fresh.apply(_decode, (None, *settings))
        on_disk = fresh.apply(_decode, (tempfile.gettempdir(), *settings))
    for name, samples in (
        ("kvstore in memory", in_memory.step_ms["warm"]),
        ("kvstore on disk, warm", on_disk.step_ms["warm"]),
        ("kvstore on disk, pages dropped", on_disk.step_ms["cold"]),
    ):
        suite.add(Timing.of(name, samples))
    read, stored = on_disk.cold_read_bytes / MIB, on_disk.stored_bytes / MIB
    print(f"  with its pages dropped, a step reads {read:.0f} of {stored:.0f} MiB")
    if not on_disk.cold_read_bytes:
        print(f"  {tempfile.gettempdir()} is in memory: set TMPDIR to a directory on a disk")
    differing = sum(a != b for a, b in zip(in_memory.outputs, on_disk.outputs, strict=True))
    suite.at_most("steps whose bits differ from those in memory", differing, 0)
    suite.at_most("anonymous memory over the cache's size", on_disk.anonymous_bytes / on_disk.stored_bytes, 0.15)
