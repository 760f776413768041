"""The back ends that the `backend` fixture runs each case on."""

import contextlib
from dataclasses import dataclass

import torch

import kvstore
from kvstore import _C
from kvstore.native.backends import obstacle


@dataclass(frozen=True)
class Backend:
    """Where a test's kernels run. A subclass says in `active` how calls get there."""

    name: str
    device: str = "cpu"
    cuda_kernels = False  # whether those are what runs, on a real GPU or a simulated one

    def active(self):
        return contextlib.nullcontext()

    def cache(self, *args, **options):
        return kvstore.KVCache(*args, device=self.device, **options)


class NativeCpu(Backend):
    @contextlib.contextmanager
    def active(self):
        previous = _C.variant()
        _C.use_variant(self.name)
        try:
            yield
        finally:
            _C.use_variant(previous)


class Gpu(Backend):
    cuda_kernels = True

    def active(self):
        return torch.device(self.device)


GPU = Gpu("cuda", "cuda")
NO_GPU = obstacle(torch.device("cuda")) if torch.cuda.is_available() else "there is none"
DEFAULT = Backend("default")


def available():
    return [NativeCpu(name) for name in _C.variants()] + ([] if NO_GPU else [GPU])
