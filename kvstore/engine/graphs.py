"""`cuda_graphs`: decode steps that have come a few times are recorded, checked once, and from then on replayed."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.weak import WeakIdRef

from kvstore.errors import UnsupportedModelError
from kvstore.native.graphs import RECORDERS, DryRun, Recorder

EAGER_STEPS = 2  # before a shape is recorded, which costs about three more. They also warm the libraries up.
MOST_GRAPHS = 64

Tensors = dict[str, Tensor]


@dataclass
class _Graph:
    steps: int = 0
    inputs: Tensors = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)
    replay: Callable[[], None] | None = None
    is_checked: bool = False

    def replayed(self, inputs: Tensors) -> Tensors:
        assert self.replay is not None
        for name, tensor in inputs.items():
            self.inputs[name].copy_(tensor)
        self.replay()
        return {name: tensor.clone() for name, tensor in self.outputs.items()}


class Graphs:
    def __init__(self) -> None:
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()  # the least recently used first
        self._recorder: Recorder | None = None

    def run(
        self,
        step: Callable[[Tensors], Tensors],
        inputs: Tensors,
        read: list[Tensor],
        written: list[Tensor],
        setting: Hashable,
    ) -> Tensors:
        """Return `step(inputs)`. `UnsupportedModelError` says that the step cannot be a graph, and has been undone.

        A graph serves while the tensors that the step has `read` and `written` are the same objects, and the rest of
        its `setting` is equal. Storing the same keys twice changes nothing, so pools count as read.
        """
        key = setting, *[(name, x.shape) for name, x in inputs.items()], *map(WeakIdRef, read + written)
        graph = self._graphs[key] = self._graphs.pop(key, _Graph())
        if graph.is_checked:
            return graph.replayed(inputs)
        if len(self._graphs) > MOST_GRAPHS:
            self._graphs.popitem(last=False)
        before = [tensor.clone() for tensor in written]

        def undo() -> None:
            for tensor, values in zip(written, before, strict=True):
                tensor.copy_(values)

        try:
            graph.steps += 1
            if graph.steps <= EAGER_STEPS:
                return step(inputs)
            if graph.replay is None:
                return self._record(graph, step, inputs, read[0].device, undo)
            # With another token at another position, a number that Python has fixed in the graph shows.
            expected = step(inputs)
            undo()
            found = graph.replayed(inputs)
            if not all(torch.equal(found[name].nan_to_num(), tensor.nan_to_num()) for name, tensor in expected.items()):
                raise UnsupportedModelError("a replay of the step gives other logits")
            graph.is_checked = True
            return found
        except UnsupportedModelError:
            undo()
            del self._graphs[key]
            raise

    def _record(
        self,
        graph: _Graph,
        step: Callable[[Tensors], Tensors],
        inputs: Tensors,
        device: torch.device,
        undo: Callable[[], None],
    ) -> Tensors:
        with DryRun(device) as dry_run:
            step(inputs)
        if dry_run.obstacle:
            raise UnsupportedModelError(dry_run.obstacle)
        undo()
        self._recorder = self._recorder or RECORDERS[device.type](device)
        graph.inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        try:
            graph.outputs, graph.replay = self._recorder.record(lambda: step(graph.inputs))
        except RuntimeError as error:
            raise UnsupportedModelError(f"recording failed: {str(error).splitlines()[0]}") from error
        undo()
        return step(inputs)
