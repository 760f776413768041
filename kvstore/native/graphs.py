"""Recording a device's work as a graph, and finding out beforehand whether that can be done."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Output = TypeVar("Output")

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Recorder(Protocol):
    def record(self, work: Callable[[], Output]) -> tuple[Output, Callable[[], None]]:
        """Return the tensors that `work` gives, and a function that does its operators again, on the same memory."""


class CudaRecorder:
    """Its graphs share their memory, so an output must be copied before any of them is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._memory = device, torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], Output]) -> tuple[Output, Callable[[], None]]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self._device)
        # Other threads may use the GPU meanwhile.
        with torch.cuda.device(self._device), torch.cuda.graph(graph, self._memory, stream, "thread_local"):
            output = work()
        return output, graph.replay


RECORDERS: dict[str, Callable[[torch.device], Recorder]] = {"cuda": CudaRecorder}  # by type of device


class DryRun(TorchDispatchMode):
    """Notes the first operator that makes the host wait for `device`, or that brings it data from elsewhere."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.obstacle = device, ""

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        if not self.obstacle and any(x.device == self.device for x in tensors):
            if operator.overloadpacket in _INDEXING:  # only a mask of bools makes a shape depend on data
                waits = any(index is not None and index.dtype == torch.bool for index in args[1])
            else:
                waits = not _WAITING.isdisjoint(operator.tags) and (kwargs or {}).get("output_size") is None
            is_copy = operator.overloadpacket in (_aten.copy_, _aten._to_copy)
            if waits or any(x.device != self.device and (x.ndim or is_copy) for x in tensors):
                self.obstacle = f"{operator} {'waits for the GPU' if waits else 'crosses between devices'}"
        return result
