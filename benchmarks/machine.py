"""This machine's limits: reading memory, and float32 matrix products."""

import ctypes
import functools
import itertools
import mmap
import os
import platform
import re
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

import kvstore

MIB = 2**20
MATMUL_SIZE = 1536
MATMUL_FLOPS = 2 * MATMUL_SIZE**3


@functools.cache
def l3_bytes() -> int:
    size = Path("/sys/devices/system/cpu/cpu0/cache/index3/size")
    return int(size.read_text().strip().removesuffix("K")) * 1024 if size.exists() else 64 * MIB


def description() -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cpu = model[1] if model else platform.machine()
    return {"cpu": cpu, "l3_bytes": l3_bytes(), "torch": torch.__version__, **kvstore.info()}


@functools.cache
def _read_bytes() -> Callable[..., int]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("read.cpp"), f"{folder}/read.so"
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        function = ctypes.CDLL(library).read_bytes
    function.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int, ctypes.c_bool]
    return function


def huge_page_buffer(size_bytes: int) -> torch.Tensor:
    """Resident bytes, mapped as the cache's pool is, so that no peer loses to it on TLB misses."""
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8).fill_(1)


def _read(buffer: torch.Tensor, streams: int, prefetch: bool) -> None:
    _read_bytes()(buffer.data_ptr(), buffer.numel(), torch.get_num_threads(), streams, prefetch)


@functools.cache
def _eviction_buffer() -> torch.Tensor:
    return huge_page_buffer(3 * l3_bytes())


def evict_caches() -> None:
    _read(_eviction_buffer(), 4, False)


@functools.cache
def _fastest_pattern() -> tuple[int, bool]:
    def seconds(pattern: tuple[int, bool]) -> float:
        return min(timeit.repeat(lambda: _read(_eviction_buffer(), *pattern), number=1, repeat=7))

    return min(itertools.product((1, 4, 8), (False, True)), key=seconds)


def reader(size_bytes: int) -> Callable[[], None]:
    """A call that reads `size_bytes` once, with the access pattern that is fastest here."""
    return functools.partial(_read, huge_page_buffer(size_bytes), *_fastest_pattern())


def matmul() -> Callable[[], object]:
    """A call that does `MATMUL_FLOPS` in one float32 matrix product."""
    a, b, out = torch.randn(3, MATMUL_SIZE, MATMUL_SIZE)
    return functools.partial(torch.mm, a, b, out=out)
