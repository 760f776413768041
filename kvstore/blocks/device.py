"""A pool on a GPU."""

from array import array
from typing import Any

import torch

from ..interrupts import uninterrupted
from ..native.memory import DeviceMemory
from .geometry import Geometry
from .pool import FIRST_BLOCKS, Pool, Storage
from .staging import upload
from .step import Step


class DevicePool(Pool):
    """Treats many blocks in one launch for each tensor, where the host's pool takes them one by one."""

    memory: DeviceMemory

    def __init__(self, geometry: Geometry, device: torch.device, pinned: list[bool] | None = None) -> None:
        self.keeps_pages = self.is_of_copies = False
        self._reserved: list[Storage] = []
        super().__init__(geometry, DeviceMemory(geometry.region_bytes(), device, pinned), device, claims_copies=True)

    def beside(self, geometry: Geometry) -> Pool:
        copies = self.make_copies(geometry)
        copies.keeps_pages, copies.is_of_copies = self.keeps_pages, True
        return copies

    def make_copies(self, geometry: Geometry) -> "DevicePool":
        return DevicePool(geometry, self.device)

    @torch.inference_mode(False)
    def hold_shape(self) -> None:
        """Have `storage` span all the reserved addresses, so that a recorded graph outlives growth and shrinking."""
        self.reserve(1)
        self._reserved = [self.typed(layer, False) for layer in self.parts_of(self.memory.reserved())]
        self.storage = self._reserved or self.storage
        if isinstance(self.originals, DevicePool):
            self.originals.hold_shape()

    @uninterrupted
    def resize(self, wanted: int, needed: int, grows: bool) -> None:
        if not self.is_of_copies:  # a caller's graph may hold those, so a failure must not move them
            self.parts, self.storage = [], []  # or they would keep every region that is copied
        try:
            super().resize(wanted, needed, grows)
            for pool in () if grows else (self, self.copies):
                if isinstance(pool, DevicePool):
                    pool.keeps_pages = True
        finally:
            if self.blocks and not self.parts:
                super().resize(self.blocks, self.blocks, grows)
            self.storage = self._reserved or self.storage

    def lend(self, layer: int) -> Storage:
        self.keeps_pages = True  # a tensor that has lost its pages must not be touched
        return self.typed(self.parts[layer], True) if self._reserved else self.storage[layer]

    @uninterrupted
    def release(self, blocks: "array[int]") -> None:
        self.allocator.release(blocks)
        holders = self.allocator.holders
        if not self.keeps_pages and len(holders) - self.allocator.used >= FIRST_BLOCKS:
            kept = max(-(-len(holders.tobytes().rstrip(b"\0")) // holders.itemsize), 1)
            if len(holders) - kept >= max(FIRST_BLOCKS, kept // 4):
                for pool in self.with_originals:
                    if not (isinstance(pool, DevicePool) and pool.keeps_pages):
                        pool.resize(kept, kept, grows=True)
                self.allocator.shorten(kept)

    def attend(
        self, layer: int, step: Step, q: torch.Tensor, arguments: dict[str, Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Prompts go to the originals' own kernels."""
        is_known = not (step.static or torch.compiler.is_compiling() or "exact_tokens" in arguments)
        if self.originals and is_known and not (self.wants_grad[layer] or any(span.decode for span in step.spans)):
            return self.originals.attend(layer, step, q, arguments)
        return super().attend(layer, step, q, arguments)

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
