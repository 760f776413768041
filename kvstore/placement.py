"""Which kind of pool a cache gets, from its device and its `offload`."""

from typing import Any

import torch

from .blocks.device import DevicePool
from .blocks.disk import DiskPool
from .blocks.geometry import Geometry
from .blocks.originals import PoolOverFile
from .blocks.pool import Pool
from .gpu import pinned
from .native import backends
from .retrieval.settings import Sparse


def make_pool(
    geometry: Geometry, device: torch.device | str, offload: Any, sparse: Sparse | None, max_blocks: int | None
) -> Pool:
    if geometry.refine:
        return _refined_pool(geometry, backends.kernel_device(device), offload, max_blocks)
    if sparse and pinned.pins(offload, sparse, device):
        local = pinned.with_local_tokens(geometry, sparse)
        return pinned.PinnedPool(local, backends.kernel_device(device), sparse.dense_layers)
    if offload is not None:
        return Pool(geometry) if offload == "cpu" else DiskPool(geometry, offload, max_blocks)
    device = backends.kernel_device(device)
    return Pool(geometry) if device.type == "cpu" else DevicePool(geometry, device)


def _refined_pool(geometry: Geometry, device: torch.device, offload: Any, max_blocks: int | None) -> Pool:
    """The codes stay on the device, and `offload` says where the originals go."""
    if device.type == "cpu":
        return Pool(geometry) if offload in (None, "cpu") else PoolOverFile(geometry, offload, max_blocks)
    if offload not in (None, "cpu"):
        raise ValueError(f"offload is {offload!r}, but a GPU cannot read originals in a file: use offload='cpu'")
    return DevicePool(geometry, device) if offload is None else pinned.PoolOverPinned(geometry, device)
