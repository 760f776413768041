"""The CUDA back end's Python side: loading its library, vetting a GPU before its first use, and pools on a GPU."""

import functools
import importlib.util
import threading

import torch

from .errors import CacheFullError
from .pool import Geometry, Pool

_lock = threading.RLock()
_working: set[torch.device] = set()
_under_check: set[torch.device] = set()


@functools.cache
def load() -> str | None:
    """Register the operators' CUDA kernels. Return None, or why there are none."""
    found = importlib.util.find_spec("kvstore._cuda")
    if found is None or found.origin is None:
        return "this build of kvstore has kernels only for 'cpu'; install it again with nvcc and KVSTORE_CUDA=1"
    if torch.version.cuda is None:
        return "this build of torch has no CUDA support"
    try:
        torch.ops.load_library(found.origin)
    except OSError as error:  # built for another major version of CUDA, say; the CPU back end still works
        return f"kvstore's CUDA library did not load: {error.__cause__ or error}"
    return None


def obstacle(device: torch.device) -> str | None:
    """Return why the kernels cannot run on a CUDA device, or None."""
    if load() is not None:
        return load()
    if (device.index or 0) >= torch.cuda.device_count():
        return f"torch finds {torch.cuda.device_count()} GPUs"
    major, minor = torch.cuda.get_device_capability(device)
    return f"its compute capability is {major}.{minor}, and kvstore needs 8.0 or higher" if major < 8 else None


def usable_device(device: torch.device) -> torch.device:
    """Return a CUDA device with its index, once the kernels have given right answers on it."""
    if device in _working:
        return device
    if (problem := obstacle(device)) is not None:
        raise ValueError(f"device is '{device}', but {problem}")
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if not torch.cuda.is_current_stream_capturing():  # the check reads results back, which a capture forbids
        _check_once(device)
    return device


def _check_once(device: torch.device) -> None:
    from . import selfcheck  # it makes caches, which come back here

    with _lock:
        if device in _working or device in _under_check:
            return
        _under_check.add(device)
        try:
            selfcheck.require_right_answers(device)
            _working.add(device)
        finally:
            _under_check.discard(device)


def vet(tensor: torch.Tensor) -> None:
    """For calls that take their device from a tensor. Compiled code cannot stop for the check."""
    if tensor.is_cuda and not torch.compiler.is_compiling():
        usable_device(tensor.device)


class DeviceMemory:
    """Memory from torch's allocator, which grows by copying."""

    def __init__(self, block_bytes: list[int], device: torch.device) -> None:
        self._block_bytes, self._device = block_bytes, device
        self._regions: list[torch.Tensor] = []

    def _allocate(self, blocks: int) -> list[torch.Tensor] | None:
        try:
            return [torch.zeros(blocks * size, dtype=torch.uint8, device=self._device) for size in self._block_bytes]
        except torch.OutOfMemoryError:
            return None

    def resize(self, wanted: int, needed: int) -> list[torch.Tensor]:
        regions = self._allocate(wanted) or (self._allocate(needed) if needed < wanted else None)
        if regions is None:
            advice = "; growing needs room for a copy, which max_tokens avoids" if self._regions else ""
            raise CacheFullError(
                f"{self._device} has no room for a pool of {needed} blocks, "
                f"{needed * sum(self._block_bytes)} bytes{advice}"
            )
        for region, old in zip(regions, self._regions, strict=False):
            region[: len(old)] = old
        self._regions = regions
        return regions


class DevicePool(Pool):
    """Treats many blocks in one launch for each tensor, where the host's pool takes them one by one."""

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        super().__init__(geometry, DeviceMemory(geometry.region_bytes(), device))
        self._device = device

    def _indices(self, blocks: list[int]) -> torch.Tensor:
        return torch.tensor(blocks, dtype=torch.int64, device="cpu").to(self._device, non_blocking=True)

    def copy_blocks(self, sources: list[int], targets: list[int]) -> None:
        if not sources:
            return
        source, target = self._indices(sources), self._indices(targets)
        for layer in self.parts:
            for part in layer:
                part.index_copy_(0, target, part.index_select(0, source))

    def clear_blocks(self, blocks: list[int]) -> None:
        if not blocks:
            return
        index = self._indices(blocks)
        for layer in self.parts:
            for part in layer:
                part.index_fill_(0, index, 0)
