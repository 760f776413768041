"""Collectives that carry errors: what fails on one rank is raised on all, and no rank is left waiting."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..errors import CacheFullError, CorruptFileError

Result = TypeVar("Result")

REPORT_BYTES = 256  # ahead of each rank's data: 0, or which of `_KINDS` it raised, counted from 1, and the message
_KINDS = (CacheFullError, CorruptFileError, FileNotFoundError, OSError, ValueError, TypeError, IndexError, KeyError)


def _report(error: Exception) -> bytes:
    kind = next((index for index, kind in enumerate(_KINDS) if isinstance(error, kind)), len(_KINDS))
    return bytes([kind + 1]) + str(error).encode(errors="replace")


def _reported(rank: int, report: bytes) -> Exception:
    message = report[1:].rstrip(b"\0").decode(errors="replace")
    return (*_KINDS, RuntimeError)[report[0] - 1](f"on rank {rank}: {message}")


class Ranks:
    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError("ShardedKVCache needs a process group: call torch.distributed.init_process_group first")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group is {group!r}, but must be None or a process group that this rank belongs to")
        self.group, self.device = group, device
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)

    def agree(self, check: Callable[[], object]) -> None:
        """Return only if `check` returns on every rank."""
        self._gather_bytes(lambda _: check(), 0, wait=True)

    def gather_states(
        self, attend: Callable[[], tuple[torch.Tensor, torch.Tensor]], shape: tuple[int, int, int], dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return every rank's output [ranks, *shape] and LSE, in one collective. A rank may have fewer heads."""
        tokens, heads, channels = shape
        lse_bytes, out_bytes = tokens * heads * 4, tokens * heads * channels * dtype.itemsize

        def views(data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            out = data[..., lse_bytes : lse_bytes + out_bytes].view(dtype).unflatten(-1, shape)
            return out, data[..., :lse_bytes].view(torch.float32).unflatten(-1, (tokens, heads))

        def fill(data: torch.Tensor) -> None:
            for room, result in zip(views(data), attend(), strict=True):
                room[:, : result.shape[1]] = result

        # Reading the reports would stall a GPU in every layer. There, a rank that failed gives the others NaN.
        return views(self._gather_bytes(fill, lse_bytes + out_bytes + -out_bytes % 4, self.device.type == "cpu"))

    def _gather_bytes(self, fill: Callable[[torch.Tensor], object], size_bytes: int, wait: bool) -> torch.Tensor:
        own = torch.zeros(REPORT_BYTES + size_bytes, dtype=torch.uint8, device=self.device)
        every = own.new_empty(self.count, len(own))
        try:
            fill(own[REPORT_BYTES:])
        except Exception as error:
            report = _report(error)[:REPORT_BYTES]
            own[: len(report)], own[REPORT_BYTES:] = own.new_tensor(list(report)), 0xFF
            dist.all_gather(list(every), own, self.group)
            raise
        dist.all_gather(list(every), own, self.group)
        for rank, failed in enumerate(every[:, 0].tolist() if wait else ()):
            if failed:
                raise _reported(rank, bytes(every[rank, :REPORT_BYTES].tolist()))
        return every[:, REPORT_BYTES:]

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        """Return what `work` gives on each rank, whatever its size. Its tensors must be on the host."""
        every: list[Any] = [None] * self.count
        try:
            own = work()
        except Exception as error:
            with self._on_device():
                dist.all_gather_object(every, (_report(error), None), self.group)
            raise
        with self._on_device():
            dist.all_gather_object(every, (None, own), self.group)
        for rank, (report, _) in enumerate(every):
            if report is not None:
                raise _reported(rank, report)
        return [result for _, result in every]

    def gather_on_first(self, own: Result) -> list[Result] | None:
        every: list[Any] | None = [None] * self.count if self.rank == 0 else None
        with self._on_device():
            dist.gather_object(own, every, group=self.group, group_dst=0)
        return every

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        """NCCL sends objects through the current device."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()
