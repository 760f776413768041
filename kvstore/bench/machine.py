"""This machine: what it is, how much memory it has left, and how fast torch reads that memory."""

import contextlib
import functools
import mmap
import platform
import re
import timeit
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from kvstore.native.backends import info

MIB = 2**20
UNKNOWN_L3_BYTES = 64 * MIB  # more than most have, as too small a guess would leave data in the cache
# Four of these make a normal float, whose products do not underflow and so slow the CPU down.
FILLER_BYTE = 0x3C

Reader = Callable[[torch.Tensor], object]


def _find(pattern: str, path: str | Path) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return match[1] if match else None


@functools.cache
def l3_bytes() -> int:
    """Of all its L3 caches: a server has one for each socket or chiplet, and threads spread data over them."""
    caches = Path("/sys/devices/system/cpu").glob("cpu*/cache/index3")
    sizes = {_find("(.+)", cache / "shared_cpu_list"): _find(r"(\d+)K", cache / "size") for cache in caches}
    return sum(1024 * int(size) for size in sizes.values() if size) or UNKNOWN_L3_BYTES


def available_bytes() -> int | None:
    """The memory that a process can still take, within a container's limit. None if the system does not say."""
    free_kib, limit = _find(r"MemAvailable: *(\d+)", "/proc/meminfo"), _find(r"(\d+)", "/sys/fs/cgroup/memory.max")
    return min((int(count) * unit for count, unit in ((free_kib, 1024), (limit, 1)) if count), default=None)


def description() -> dict[str, Any]:
    cpu = _find(r"model name\s*: (.*)", "/proc/cpuinfo") or platform.machine()
    return {"cpu": cpu, "l3_bytes": l3_bytes(), "torch": torch.__version__, **info()}


def huge_page_buffer(size_bytes: int) -> torch.Tensor:
    """Resident bytes, mapped as the cache's pool is, so that no peer loses to it on TLB misses."""
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8).fill_(FILLER_BYTE)


def eviction_bytes() -> int:
    return 3 * l3_bytes()


@functools.cache
def _eviction_buffer() -> torch.Tensor:
    return huge_page_buffer(eviction_bytes())


def evict_caches() -> None:
    _sum(_eviction_buffer())


def fastest_reader(readers: Iterable[Reader]) -> Reader:
    return min(readers, key=lambda read: min(timeit.repeat(lambda: read(_eviction_buffer()), number=1, repeat=7)))


def _sum(buffer: torch.Tensor) -> torch.Tensor:
    return buffer.view(torch.float32).sum()


def _dot(buffer: torch.Tensor) -> torch.Tensor:
    return torch.dot(*buffer.view(torch.float32).chunk(2))


def _matrix_times_vector(buffer: torch.Tensor) -> torch.Tensor:
    rows = buffer.view(torch.float32).view(-1, 4096)
    return rows @ rows[0]


@functools.cache
def torch_reader() -> Reader:
    """The torch operation that reads whole MiB fastest here. They differ in how many runs a thread walks at once."""
    return fastest_reader((_sum, _dot, _matrix_times_vector))
