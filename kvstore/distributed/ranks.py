"""Collectives that carry errors: what fails on one rank is raised on all, and no rank is left waiting."""

import contextlib
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..errors import CacheFullError, CorruptFileError

Result = TypeVar("Result")

# Ahead of each rank's data: which of `_KINDS` it raised, counted from 1, and the message; or 0 and its call's digest.
REPORT_BYTES = 256
PIECE_BYTES = 64 << 20  # of a saved sequence at a time: under NCCL each piece goes through the GPUs
_KINDS = (CacheFullError, CorruptFileError, FileNotFoundError, OSError, ValueError, TypeError, IndexError, KeyError)


def _report(error: Exception) -> bytes:
    kind = next((index for index, kind in enumerate(_KINDS) if isinstance(error, kind)), len(_KINDS))
    return bytes([kind + 1]) + str(error).encode(errors="replace")


def _reported(rank: int, report: bytes) -> Exception:
    message = report[1:].rstrip(b"\0").decode(errors="replace")
    return (*_KINDS, RuntimeError)[report[0] - 1](f"on rank {rank}: {message}")


def _bytes_of(tensors: dict[str, torch.Tensor], name: str) -> torch.Tensor:
    return (
        tensors[name].view(-1).view(torch.uint8) if name in tensors else torch.empty(0, dtype=torch.uint8, device="cpu")
    )


def _require_same(calls: list[Any], own: object) -> None:
    if (rank := next((rank for rank, call in enumerate(calls) if call != calls[0]), None)) is not None:
        raise ValueError(f"every rank must make the same calls, but ranks 0 and {rank} differ; this one has {own}")


class Ranks:
    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError("ShardedKVCache needs a process group: call torch.distributed.init_process_group first")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group is {group!r}, but must be None or a process group that this rank belongs to")
        self.group, self.device = group, device
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)

    def agree(self, call: object, check: Callable[[], object] = lambda: None) -> None:
        """Return only if `check` returns on every rank, and all have the same description of the `call`."""
        self._gather_bytes(call, lambda _: check(), 0, wait=True)

    def checked(self, check: Callable[[], Result]) -> Result:
        """Return what `check` does, if it gives the same on every rank."""
        result: list[Result] = []
        self.agree(result, lambda: result.append(check()))
        return result[0]

    def gather_states(
        self,
        call: object,
        attend: Callable[[], tuple[torch.Tensor, torch.Tensor]],
        shape: tuple[int, int, int],
        dtype: torch.dtype,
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
        return views(self._gather_bytes(call, fill, lse_bytes + out_bytes + -out_bytes % 4, self.device.type == "cpu"))

    def _gather_bytes(
        self, call: object, fill: Callable[[torch.Tensor], object], size_bytes: int, wait: bool
    ) -> torch.Tensor:
        own = torch.zeros(REPORT_BYTES + size_bytes, dtype=torch.uint8, device=self.device)
        every = own.new_empty(self.count, len(own))
        try:
            fill(own[REPORT_BYTES:])
        except Exception as error:
            report = _report(error)[:REPORT_BYTES]
            own[: len(report)], own[REPORT_BYTES:] = own.new_tensor(list(report)), 0xFF
            dist.all_gather(list(every), own, self.group)
            raise
        if wait:
            own[1:5] = own.new_tensor(list(zlib.crc32(repr(call).encode()).to_bytes(4, "little")))
        dist.all_gather(list(every), own, self.group)
        reports = [bytes(report) for report in every[:, :REPORT_BYTES].tolist()] if wait else []
        for rank, report in enumerate(reports):
            if report[0]:
                raise _reported(rank, report)
        _require_same(reports, call)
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

    def gather_on_first(self, own: dict[str, torch.Tensor]) -> list[dict[str, torch.Tensor]] | None:
        """Return every rank's tensors on the first, and None on the others. All are on the host, and contiguous."""
        listed = self.gather(lambda: {name: (tensor.shape, tensor.dtype) for name, tensor in own.items()})
        every: list[dict[str, torch.Tensor]] = []

        def allocate() -> None:
            for kinds in listed if self.rank == 0 else ():
                every.append(
                    {name: torch.empty(size, dtype=kind, device="cpu") for name, (size, kind) in kinds.items()}
                )

        self.agree("save", allocate)
        for name in sorted({name for kinds in listed for name in kinds}):
            most_bytes = max(kinds[name][0].numel() * kinds[name][1].itemsize for kinds in listed if name in kinds)
            for start in range(0, most_bytes, each_bytes := PIECE_BYTES // self.count):
                pieces: Any = [None] * self.count if self.rank == 0 else None
                with self._on_device():
                    piece = _bytes_of(own, name)[start : start + each_bytes].clone()
                    dist.gather_object(piece, pieces, group=self.group, group_dst=0)
                for tensors, piece in zip(every, pieces or (), strict=True):
                    _bytes_of(tensors, name)[start : start + each_bytes] = piece
        return every or None

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        """NCCL sends objects through the current device."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()
