"""A pool whose keys and values lie in a mapped file, and whose summaries stay in memory."""

import contextlib
import errno
import mmap
import os
import resource
import shutil
import tempfile
import weakref
from itertools import accumulate
from pathlib import Path
from typing import Any, NoReturn

import torch

from ..errors import CacheFullError
from .geometry import Geometry
from .host import HUGE_PAGE_BYTES, HostMemory
from .pool import FIRST_BLOCKS, Memory, Pool
from .step import Step

# The kernel writes back whole folios, and needs room for all of one as soon as a byte of it is written.
CLAIM_BYTES = HUGE_PAGE_BYTES
SPARE_SHARE = 8  # a file that grows claims one part in this many more than it needs, so that it grows seldom
ADDRESS_SHARE = 4  # under a limit on addresses, a file without a cap maps one part in this many of those left
# Asking for a page costs a few percent of waiting for it, so it pays once about one key in this many needs the disk.
COLD_SHARE = 16


def _pages_read() -> int:
    """From any disk, by this process so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512 // mmap.PAGESIZE


def _whole_claims(size_bytes: int) -> int:
    return -(-size_bytes // CLAIM_BYTES) * CLAIM_BYTES


class FileMemory:
    """Regions of a sparse file that has no name. Tensors cover only space that the file system has granted."""

    def __init__(self, block_bytes: list[int], max_blocks: int | None, directory: Path) -> None:
        """Without `max_blocks` the file may grow to the size of the disk."""
        self._block_bytes, self._directory = block_bytes, directory
        self._claimed = [0] * len(block_bytes)  # bytes of each region
        with tempfile.TemporaryFile(dir=directory) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        room_bytes = shutil.disk_usage(directory).total or 2**40  # an unlimited tmpfs reports none
        if (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
            room_bytes = min(room_bytes, limit - len(block_bytes) * CLAIM_BYTES)
        self._reserved = max_blocks or max(room_bytes // sum(block_bytes), 1)
        while True:
            try:
                self._map_file(self._reserved)
                break
            except (OSError, OverflowError) as error:  # a limit on a file's size or on addresses
                if max_blocks is not None or self._reserved == 1:
                    raise CacheFullError(f"cannot map {self._starts[-1]} bytes in {directory}: {error}") from error
                self._reserved //= 2
        if max_blocks is None and resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            self._map.close()  # it may have taken nearly all the addresses that the process has left
            self._map_file(max(self._reserved // ADDRESS_SHARE, 1))

    def _map_file(self, blocks: int) -> None:
        self._reserved = blocks
        self._starts = [0, *accumulate(_whole_claims(size * blocks) for size in self._block_bytes)]
        os.ftruncate(self._descriptor, self._starts[-1])
        self._map = mmap.mmap(self._descriptor, self._starts[-1])

    def resize(self, wanted: int, needed: int) -> list[torch.Tensor]:
        usage = shutil.disk_usage(self._directory)
        missing_bytes = self._missing_bytes(needed)
        # Asking for more than there is would fill the disk, for everyone, before it failed.
        if needed > self._reserved or (usage.total and missing_bytes > usage.free):
            raise CacheFullError(
                f"the pool needs {missing_bytes} more bytes in {self._directory}, where {usage.free} are free and its "
                f"file can have {self._starts[-1]} in all"
            )
        blocks = min(wanted, self._reserved, needed + max(needed // SPARE_SHARE, FIRST_BLOCKS))
        if usage.total and 2 * self._missing_bytes(blocks) > usage.free:
            blocks = needed
        self._claim(blocks)
        return [
            torch.frombuffer(self._map, dtype=torch.uint8, count=blocks * size, offset=start)
            for start, size in zip(self._starts, self._block_bytes, strict=False)
        ]

    def discard(self, start: int, stop: int) -> None:
        """The system writes a file's pages out by itself, and their space must stay claimed."""

    def _missing_bytes(self, blocks: int) -> int:
        pairs = zip(self._block_bytes, self._claimed, strict=True)
        return sum(max(_whole_claims(size * blocks) - claimed, 0) for size, claimed in pairs)

    def _claim(self, blocks: int) -> None:
        """Without this, writing to a page of a full disk would end the process with SIGBUS."""
        for region, size in enumerate(self._block_bytes):
            claimed, wanted = self._claimed[region], _whole_claims(size * blocks)
            if wanted <= claimed:
                continue
            try:
                _allocate(self._descriptor, self._starts[region] + claimed, wanted - claimed)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
                raise CacheFullError(f"the pool cannot grow in {self._directory}: {error.strerror}") from error
            self._claimed[region] = wanted

    def advise(self, first_region: int, advice: int) -> None:
        if first_region < len(self._block_bytes):
            self._map.madvise(advice, self._starts[first_region])

    def fetch(self, region: int, offsets: torch.Tensor, size_bytes: int) -> None:
        """Start reading `size_bytes`, at most a page, from each of a region's `offsets`."""
        pages = (torch.cat([offsets, offsets + (size_bytes - 1)]) // mmap.PAGESIZE).unique()
        lengths = (pages - torch.arange(len(pages), device=pages.device)).unique_consecutive(return_counts=True)[1]
        for first, length in zip(pages[lengths.cumsum(0) - lengths].tolist(), lengths.tolist(), strict=True):
            self._map.madvise(mmap.MADV_WILLNEED, self._starts[region] + first * mmap.PAGESIZE, length * mmap.PAGESIZE)


def _allocate(descriptor: int, start: int, size_bytes: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, start, size_bytes)
        return
    zeros, stop = bytes(CLAIM_BYTES), start + size_bytes
    while start < stop:
        start += os.pwrite(descriptor, zeros[: stop - start], start)


class _SplitMemory:
    """Of each layer's regions, the last is in memory and the others are in a file."""

    def __init__(self, file: FileMemory, host: HostMemory, layers: int) -> None:
        self._file, self._host, self._layers = file, host, layers

    def resize(self, wanted: int, needed: int) -> list[torch.Tensor]:
        tokens = self._file.resize(wanted, needed)  # first, as it moves nothing
        blocks = len(tokens[0]) // self._file._block_bytes[0]
        summaries, each = self._host.resize(blocks, blocks), len(tokens) // self._layers
        return [part for layer, last in enumerate(summaries) for part in (*tokens[layer * each :][:each], last)]

    def discard(self, start: int, stop: int) -> None:
        self._host.discard(start, stop)


class _Disowned:
    """Stands in for a pool's tensors in a forked child, whose writes would land in its parent's cache."""

    def __getitem__(self, _: Any) -> NoReturn:
        raise RuntimeError("a cache with offload=<directory> cannot be used in a forked child process")

    __getattr__ = __getitem__


def checked_directory(offload: Any) -> Path:
    if not isinstance(offload, (str, os.PathLike)):
        raise TypeError(f"offload is {offload!r}, but must be None, 'cpu' or the path of a directory")
    if not os.path.isdir(offload):
        raise ValueError(f"offload is {offload!r}, but must be None, 'cpu' or a directory that exists")
    return Path(offload).absolute()


class DiskPool(Pool):
    prefetches = True

    def __init__(self, geometry: Geometry, directory: Any, max_blocks: int | None) -> None:
        self._directory, on_disk = checked_directory(directory), len(geometry.layouts)
        self._file = FileMemory(geometry.region_bytes(slice(on_disk)), max_blocks, self._directory)
        memory: Memory = self._file
        if geometry.selector:
            summaries = HostMemory(geometry.region_bytes(slice(on_disk, None)))
            memory = _SplitMemory(self._file, summaries, geometry.num_layers)
        super().__init__(geometry, memory)
        self._scattered, self._pages_read = False, _pages_read()
        _pools.add(self)

    def expect_reads(self, scattered: bool, first_layer: int) -> None:
        """Reading ahead suits dense attention. Around each retrieved key, it would fetch the whole file."""
        if scattered != self._scattered:
            self._scattered = scattered
            self._file.advise(first_layer * len(self.layouts), mmap.MADV_RANDOM if scattered else mmap.MADV_NORMAL)

    def _new_pages(self) -> int:
        """How many were read from a disk since the last call."""
        before, self._pages_read = self._pages_read, _pages_read()
        return self._pages_read - before

    def should_fetch(self, step: Step) -> bool:
        """Asking for pages that are in memory only costs time, so it goes by whether the last layer's were."""
        if torch.compiler.is_compiling():
            return True
        self.expect_reads(all(span.decode for span in step.spans), 0)
        return self._new_pages() > 0

    def prefetch(self, layer: int, step: Step, keys: torch.Tensor) -> None:
        """If the last layer went to the disk, ask for all pages at once. The kernel would wait for each in turn."""
        if torch.compiler.is_compiling():
            return
        if self._new_pages() * COLD_SHARE < keys.numel() or step.released_blocks is not None:
            return
        lists = max(keys.shape[1], self.heads)
        keys = keys.expand(-1, lists, -1)
        token, listed, _ = (keys >= 0).nonzero().unbind(1)
        keys, rows = keys[keys >= 0], torch.bucketize(token, step.cu_seqlens_q[1:], right=True)
        heads = step.block_table[rows, keys // self.block_size].long() * self.heads + listed // (lists // self.heads)
        for index, layout in enumerate(self.layouts):
            region, starts = layer * len(self.layouts) + index, heads * layout.head_bytes(self.block_size)
            self._file.fetch(region, starts + keys % self.block_size * layout.row_bytes, layout.row_bytes)

    def scratch(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size_bytes = torch.Size(shape).numel() * dtype.itemsize
        if size_bytes >= CLAIM_BYTES:
            with contextlib.suppress(CacheFullError):  # a full disk is the time to save, and memory may have room
                return FileMemory([size_bytes], 1, self._directory).resize(1, 1)[0].view(dtype).view(shape)
        return super().scratch(shape, dtype)


_pools: weakref.WeakSet[DiskPool] = weakref.WeakSet()


def _disown_pools() -> None:
    for pool in _pools:
        vars(pool).update(dict.fromkeys(("storage", "parts", "memory", "_file"), _Disowned()))


os.register_at_fork(after_in_child=_disown_pools)
