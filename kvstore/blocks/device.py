"""A pool on a GPU."""

from array import array

import torch

from ..errors import CacheFullError
from .geometry import Geometry
from .pool import Pool
from .staging import upload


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

    def discard(self, start: int, stop: int) -> None:
        """torch's allocator takes back only whole tensors, when the pool goes."""


def is_pinned(pool: Pool, layer: int) -> bool:
    return False


class DevicePool(Pool):
    """Treats many blocks in one launch for each tensor, where the host's pool takes them one by one."""

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        super().__init__(geometry, DeviceMemory(geometry.region_bytes(), device), device)

    def in_memory(self, geometry: Geometry) -> Pool:
        return DevicePool(geometry, self.device)

    def copy_blocks(self, sources: "array[int]", targets: "array[int]") -> None:
        if len(sources) == 1:  # needs no index on the device
            return super().copy_blocks(sources, targets)
        source, target = upload([sources, targets], self.device).long()
        for layer in self.parts:
            for part in layer:
                part.index_copy_(0, target, part.index_select(0, source))

    def clear_blocks(self, blocks: list[int]) -> None:
        if len(blocks) == 1:
            return super().clear_blocks(blocks)
        index = upload(blocks, self.device).long()
        for layer in self.parts:
            for part in layer:
                part.index_fill_(0, index, 0)
