"""The states of recurrent layers: a slot for each text, in one tensor for each state."""

from array import array
from collections.abc import Mapping

import torch

from kvstore.blocks.allocator import Allocator
from kvstore.blocks.host import HostMemory
from kvstore.blocks.pool import Memory, trim
from kvstore.engine.layout import States
from kvstore.native.memory import DeviceMemory


class StatePool:
    """A slot is written once, so texts share it as they share blocks. Slot 0 holds the zeros of an empty text."""

    def __init__(self, like: States) -> None:
        self.like, self.allocator = like, Allocator()
        self.tensors: States = {}  # each [slots, ...]
        self.slots, self._sizes = 0, {name: x.shape[1:].numel() * x.itemsize for name, x in like.items()}
        self.slot_bytes = sum(self._sizes.values())
        self._memories: list[tuple[list[str], Memory]] = []
        for device in {x.device for x in like.values()}:
            sizes = {name: size for name, size in self._sizes.items() if like[name].device == device}
            own = list(sizes.values())
            self._memories.append((list(sizes), HostMemory(own) if device.type == "cpu" else DeviceMemory(own, device)))
        self.take(1)

    def take(self, count: int) -> "array[int]":
        if (needed := self.allocator.used + count) > self.slots:
            self._grow(needed)
        slots = self.allocator.take(count)[0]
        trim(self.allocator, self._discard, self.slot_bytes)  # and not on release: the next pass takes as many again
        return slots

    @torch.inference_mode(False)
    def _grow(self, needed: int) -> None:
        for names, memory in self._memories:
            for name, region in zip(names, memory.resize(max(needed, self.slots * 3 // 2), needed), strict=True):
                self.tensors[name] = region.view(self.like[name].dtype).view(-1, *self.like[name].shape[1:])
        self.slots = min(map(len, self.tensors.values()))

    def _discard(self, start: int, stop: int) -> None:
        for _, memory in self._memories:
            memory.discard(start, stop)

    def gather(self, slots: torch.Tensor, out: States) -> States:
        """The states in `slots`, int64 [rows], in the tensors of `out` as far as it has any."""
        return {
            name: torch.index_select(x, 0, slots.to(x.device), out=out.get(name)) for name, x in self.tensors.items()
        }

    def scatter(self, slots: torch.Tensor, states: Mapping[str, torch.Tensor]) -> None:
        """Fill new `slots` from the first rows of `states`."""
        for name, tensor in self.tensors.items():
            tensor.index_copy_(0, slots.to(tensor.device), states[name].detach()[: len(slots)].to(tensor))
