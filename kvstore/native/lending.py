"""Brings blocks to the device that is about to read them. From host memory they cross in a stream of their own."""

import functools
from collections import deque
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_UNDER_WAY = 2  # gathers: one is read while the next is copied


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _joined(runs: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(runs)) if len(runs) > 1 else runs[0]


def _from_pinned(pool: Tensor, blocks: Tensor) -> Tensor:
    """A thread reads one element, and the bus wants wide ones."""
    words = pool.view(torch.int64) if pool.shape[-1] * pool.itemsize % 8 == 0 else pool
    return words.index_select(0, blocks).view(pool.dtype)


class Lender:
    """For one call, whose blocks have all been written when it starts."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._under_way: deque[torch.cuda.Event] = deque()

    def gather(self, pools: Iterable[Tensor | None], runs: Sequence[Tensor], pinned: bool) -> list[Tensor]:
        """Return the blocks that `runs` list, of each pool. A `pinned` one is the GPU's tensor in the host's memory."""
        sources = [pool for pool in pools if pool is not None]
        if self._device.type != "cuda" or not (pinned or runs[0].device != self._device):
            blocks = _joined(runs)
            return [source.index_select(0, blocks).to(self._device) for source in sources]
        reading, copying = torch.cuda.current_stream(self._device), _copy_stream(self._device)
        if pinned and not self._under_way:
            copying.wait_stream(reading)
        self._under_way.append(reading.record_event())
        if len(self._under_way) >= _UNDER_WAY:
            self._under_way.popleft().synchronize()
        with torch.cuda.stream(copying):
            blocks = _joined(runs)
            gathered = [(_from_pinned if pinned else self._from_host)(source, blocks) for source in sources]
        for each in gathered:
            each.record_stream(reading)
        reading.wait_stream(copying)
        return gathered

    def _from_host(self, pool: Tensor, blocks: Tensor) -> Tensor:
        staged = pool.new_empty((len(blocks), *pool.shape[1:]), pin_memory=True)
        return torch.index_select(pool, 0, blocks, out=staged).to(self._device, non_blocking=True)
