"""A recorder for any device that does what a CUDA graph does: no Python, and only the tensors that it first saw."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        for operator, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)


class TapeRecorder:
    def __init__(self):
        self.recordings = self.replays = 0

    def record(self, work):
        self.recordings += 1
        with Tape() as tape:
            output = work()

        def replay():
            self.replays += 1
            tape.replay()

        return output, replay
